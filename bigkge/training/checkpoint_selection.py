"""Which of a run's checkpoints a job resumes from, and which it keeps.

`epochs` may change between jobs. A final checkpoint is one at which training ended under the `epochs` of its own job.
The newest is kept until a later job ends too, so that a job with too many epochs can be abandoned.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from bigkge.config.training_config import load_stored_config
from bigkge.errors import CorruptDataError, InputError
from bigkge.storage.run_directory import RunDirectory, find_run
from bigkge.storage.snapshot_metadata import read_group_metadata
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.training.state import TrainingState, read_training_state
from bigkge.utils.locations import Location


class CheckpointSummary(NamedTuple):
    position: int
    best_position: int | None
    epochs: int
    is_final: bool


def list_resumable_checkpoints(run: RunDirectory, epochs: int, triples_per_epoch: int) -> list[int] | None:
    """Return the positions from which a job of `epochs` may resume, newest first.

    Return None if the job must keep the export instead, because the finished model has no checkpoint any more. Raise
    InputError if the run has never finished, and is past `epochs`.
    """
    positions = run.list_checkpoints()
    summaries = _summarize_checkpoints(run, positions, triples_per_epoch)
    if all(summary.epochs <= epochs for summary in summaries):
        return positions

    end_position = epochs * triples_per_epoch
    final = next((summary for summary in summaries if summary.is_final), None)
    if final is not None:
        max_position = final.position if epochs <= final.epochs else max(final.position, end_position - 1)
        return [position for position in positions if position <= max_position]

    earlier_positions = [position for position in positions if position < end_position]
    with suppress(CorruptDataError):
        if run.export_path.exists():
            is_continued = epochs > Snapshot(run.export_path).config.epochs and bool(earlier_positions)
            return earlier_positions if is_continued else None
    if earlier_positions != positions:
        trained_epochs = positions[0] // triples_per_epoch
        raise InputError(
            f"{run.path} has completed {trained_epochs} epochs, so --epochs {epochs} is too few: "
            f"give --epochs {trained_epochs + 1} or more, or choose another --out"
        )
    return positions


def prune_checkpoints(run: RunDirectory, state: TrainingState, triples_per_epoch: int) -> None:
    """Keep the checkpoint of `state`, the previous one as a fallback, the newest final one, and the best as of each."""
    positions = run.list_checkpoints()
    earlier_positions = [position for position in positions if position < state.triples_trained]
    summaries = _summarize_checkpoints(run, positions, triples_per_epoch)
    final_positions = [
        summary.position for summary in summaries if summary.is_final and summary.position <= state.triples_trained
    ]
    kept_positions = [state.triples_trained, *earlier_positions[:1], *final_positions[:1]]
    best_positions = [summary.best_position for summary in summaries if summary.position in kept_positions]
    run.prune_checkpoints([*kept_positions, *best_positions, state.best_position])


def prefer_checkpoint(snapshot: Snapshot, model_path: Location) -> Snapshot:
    """Return the checkpoint of `snapshot`, if `model_path` is a run that has it: an export has no optimizer state."""
    run = find_run(model_path)
    if run is None:
        return snapshot
    checkpoint_path = run.get_checkpoint_path(read_training_state(snapshot).triples_trained)
    return Snapshot(checkpoint_path) if checkpoint_path.exists() else snapshot


def _summarize_checkpoints(run: RunDirectory, positions: list[int], triples_per_epoch: int) -> list[CheckpointSummary]:
    """Summarize those of `positions` whose metadata is valid. Opening their arrays would be much slower."""
    summaries = []
    for position in positions:
        path = run.get_checkpoint_path(position)
        with suppress(CorruptDataError):
            _, attributes = read_group_metadata(path)
            config = load_stored_config(attributes["recipe"], path)
            state = msgspec.convert(attributes["progress"], TrainingState)
            is_final = state.is_final(config.epochs * triples_per_epoch, config.patience)
            summaries.append(CheckpointSummary(position, state.best_position, config.epochs, is_final))
    return summaries
