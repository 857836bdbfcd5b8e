"""The state of a training run, apart from its tables."""

import msgspec
from msgspec import UNSET, UnsetType, field

from bigkge.config.training_config import TrainingConfig
from bigkge.storage.snapshot_reader import Snapshot


class ColdSchedule(msgspec.Struct, frozen=True):
    """The schedule of the run from random values that a warm-started model descends from.

    Every `--init` derives its schedule from this one, so that a chain of them does not compound their factors.
    inherited_state_epochs: the epochs that the optimizer state had accumulated when this run started.
    """

    epochs: int
    learning_rate: float = field(name="rate")
    inherited_state_epochs: int = 0


class TrainingState(msgspec.Struct, frozen=True):
    """A snapshot stores this as its attribute `progress`, with the keys given by `field(name=...)`.

    triples_trained: the position in the triple stream, which also names the checkpoint.
    best_position: the position of the checkpoint with the best validation score, if early stopping is on.
    validation_sample_size: the number of triples on which `best_validation_score` was measured.
    cold_schedule: only in a model that descends from another by `--init`.
    """

    triples_trained: int = field(default=0, name="position")
    best_position: int | None = field(default=None, name="best")
    best_validation_score: float = field(default=0.0, name="best_merit")
    validations_without_improvement: int = field(default=0, name="stale")
    validation_sample_size: int = field(default=0, name="sample")
    cold_schedule: ColdSchedule | UnsetType = UNSET

    def is_final(self, total_triples: int, early_stopping_rounds: int) -> bool:
        """Return whether `total_triples` are trained, or early stopping has ended the run. 0 rounds disable it."""
        stopped_early = 0 < early_stopping_rounds <= self.validations_without_improvement
        return self.triples_trained >= total_triples or stopped_early

    def get_cold_schedule(self, config: TrainingConfig) -> ColdSchedule:
        """Return `cold_schedule`, which for a cold run is that of its own `config`."""
        return self.cold_schedule or ColdSchedule(config.epochs, config.learning_rate)

    def reset_validation(self) -> TrainingState:
        """Return this state without the results of its validations."""
        return TrainingState(triples_trained=self.triples_trained, cold_schedule=self.cold_schedule)


def read_training_state(snapshot: Snapshot) -> TrainingState:
    return msgspec.convert(snapshot.attributes["progress"], TrainingState)
