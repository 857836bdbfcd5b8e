"""The training loop, for every job, model, device, transport and world size."""

import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from bigkge.distributed.context import require_finite
from bigkge.training.checkpointing import Checkpointer
from bigkge.training.metrics_logger import MetricsLogger
from bigkge.training.state import TrainingState
from bigkge.training.trainer import Trainer
from bigkge.training.validator import Validator
from bigkge.utils.partitioning import ceil_div

MIN_LOG_COUNT = 20  # so that even a short run has a loss curve


def run_training_loop(
    trainer: Trainer,
    state: TrainingState,
    sync_interval: int,
    logger: MetricsLogger,
    is_stop_requested: Callable[[], bool],
    validator: Validator | None = None,
    checkpointer: Checkpointer | None = None,
) -> TrainingState:
    """Train from `state` until training is done or any rank requests a stop. `checkpointer` saves the final state."""
    is_done = is_training_done(trainer, state)
    stop_requested = False
    while not (is_done or stop_requested):
        # Train up to `sync_interval` triples: sample, pull, update, push.
        start = state.triples_trained
        validation_position = validator.get_next_position(start) if validator else trainer.total_triples
        positions = range(start, trainer.align_position(min(start + sync_interval, validation_position)))
        start_time = time.monotonic()
        loss = trainer.train_range(positions)
        if not math.isfinite(loss):
            require_finite(trainer.context, [loss])
        logger.log_training(positions, loss, time.monotonic() - start_time)
        state = replace(state, triples_trained=positions.stop)

        if validator and state.triples_trained >= validation_position:
            state, metrics = validator.validate_model(state)
            logger.log_validation(state.triples_trained, metrics)

        # Clocks and signals differ between ranks, and all must take the same branch.
        checkpoint_due = checkpointer is not None and checkpointer.is_due()
        checkpoint_due, stop_requested = trainer.context.all_reduce_any(checkpoint_due, is_stop_requested())
        is_done = is_training_done(trainer, state)
        is_best = state.best_position == state.triples_trained
        if checkpointer and (checkpoint_due or stop_requested or is_best or is_done):
            checkpointer.save_state(state)
    return state


def is_training_done(trainer: Trainer, state: TrainingState) -> bool:
    return state.is_final(trainer.total_triples, trainer.config.patience)


def get_sync_interval(trainer: Trainer) -> int:
    """Return the transport's preferred number of triples between synchronizations, reduced for a short run."""
    return min(trainer.transport.sync_interval, ceil_div(trainer.total_triples, MIN_LOG_COUNT))
