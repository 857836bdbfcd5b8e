"""Validation on a sample of the valid split: its size, its schedule, and the state of early stopping."""

from msgspec.structs import replace

from bigkge.evaluation.link_prediction import estimate_ranking_seconds, sample_split
from bigkge.evaluation.metrics import compute_metrics
from bigkge.evaluation.ranker import Ranker
from bigkge.storage.run_directory import RunDirectory
from bigkge.training.checkpointing import load_checkpoint, resume_or_initialize
from bigkge.training.cost_model import estimate_checkpoint_seconds, estimate_seconds_per_triple
from bigkge.training.state import TrainingState
from bigkge.training.trainer import Trainer

VALIDATION_COST_FRACTION = 0.07  # of the cost of training; the estimates may be off by half
TARGET_VALIDATION_COUNT = 8
MAX_VALIDATION_COUNT = 10
MIN_SAMPLE_SIZE = 100
MAX_SAMPLE_SIZE = 5000


def plan_validation(training_seconds: float, ranking_seconds: float, checkpoint_seconds: float) -> tuple[int, int]:
    """Return the number of validations and their sample size.

    The arguments are the estimated costs of the complete training, of ranking one triple, and of one checkpoint.
    """
    budget_seconds = VALIDATION_COST_FRACTION * training_seconds
    sample_size = int(budget_seconds / TARGET_VALIDATION_COUNT / ranking_seconds)
    sample_size = min(MAX_SAMPLE_SIZE, max(MIN_SAMPLE_SIZE, sample_size))
    validation_count = int(budget_seconds / (sample_size * ranking_seconds + checkpoint_seconds))
    validation_count = min(MAX_VALIDATION_COUNT, max(1, validation_count))
    return validation_count, sample_size


class Validator:
    """Validates at evenly spaced positions of the stream, the last of which is its end."""

    def __init__(self, trainer: Trainer) -> None:
        dataset = trainer.dataset
        validation_count, sample_size = plan_validation(
            trainer.total_triples
            * estimate_seconds_per_triple(trainer.config, dataset.entity_count, dataset.relation_count),
            estimate_ranking_seconds(trainer.model, dataset.entity_count),
            estimate_checkpoint_seconds(trainer.config, dataset.entity_count),
        )
        triples = sample_split(dataset, "valid", sample_size)
        self._trainer = trainer
        self._ranker = Ranker(trainer.context, dataset, triples)
        self._sample_size = len(triples)
        self._positions = [trainer.total_triples * (index + 1) // validation_count for index in range(validation_count)]

    def get_next_position(self, position: int) -> int:
        """Return the position of the first validation after `position`."""
        return min(candidate for candidate in self._positions if candidate > position)

    def validate_model(self, state: TrainingState) -> tuple[TrainingState, dict[str, float]]:
        """Rank the sample with the trainer's current tables. Return the updated state and the filtered metrics."""
        trainer = self._trainer
        metrics = compute_metrics(self._ranker.compute_ranks(trainer.get_embeddings(), trainer.model).filtered)
        if not trainer.config.patience:
            return state, metrics

        # The mean rank is included since, on a large sparse graph, it still halves after the MRR has converged.
        validation_score = metrics["mrr"] + 1 - metrics["mr"] / trainer.dataset.entity_count
        if state.best_position is None or validation_score > state.best_validation_score:
            state = replace(
                state.reset_validation(),
                best_position=state.triples_trained,
                best_validation_score=validation_score,
                validation_sample_size=self._sample_size,
            )
        else:
            state = replace(state, validations_without_improvement=state.validations_without_improvement + 1)
        return state, metrics

    def revalidate_best(self, run: RunDirectory, state: TrainingState) -> TrainingState:
        """Score the best checkpoint again if the sample size has changed, as it does when `epochs` is changed."""
        if state.best_position is None or state.validation_sample_size == self._sample_size:
            return state
        fallback_message = "It validated best; the earlier validation scores are discarded."
        revalidated_state = state.reset_validation()
        if load_checkpoint(self._trainer, run, state.best_position, fallback_message) is not None:
            revalidated_state, _ = self.validate_model(replace(revalidated_state, triples_trained=state.best_position))
        newest_state = resume_or_initialize(self._trainer, run)
        return replace(revalidated_state, triples_trained=newest_state.triples_trained)
