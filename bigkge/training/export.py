"""A run's export, which is a copy of its best checkpoint, and the files for TensorBoard's embedding projector."""

import time
from itertools import compress

import numpy as np

from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.storage.labels import Labels, open_run_labels
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.storage.snapshot_writer import write_export
from bigkge.training.checkpointing import load_checkpoint, load_tables, resume_or_initialize
from bigkge.training.metrics_logger import format_epochs_trained
from bigkge.training.state import TrainingState, read_training_state
from bigkge.training.trainer import Trainer
from bigkge.utils.arrays import create_string_array
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.partitioning import get_shard_range

MIN_PROJECTOR_ROWS = 100
MAX_PROJECTOR_ROWS = 5000
MAX_PROJECTOR_VALUES = 1 << 19
PROJECTOR_CONFIG = 'embeddings { tensor_name: "entities" tensor_path: "vectors.tsv" metadata_path: "entities.tsv" }\n'


def export_best_model(trainer: Trainer, run: RunDirectory, state: TrainingState, resume_position: int) -> None:
    """Leave the best model in the trainer's tables and in the export. Every rank must call this.

    `resume_position` is where this job started. An export from a later position is of training that has been repeated.
    """
    exported_position = _verify_existing_export(trainer.context, run)
    if exported_position is not None and exported_position > resume_position:
        exported_position = None
    position = _load_best_model(trainer, run, state, exported_position)
    if position != exported_position:
        export_checkpoint(trainer.context, run, position)
    else:
        _update_export_labels(trainer.context, run)


def load_export(trainer: Trainer, run: RunDirectory) -> None:
    """Load the run's export into the trainer's tables, and update its labels. Every rank must call this."""
    _update_export_labels(trainer.context, run)
    trainer.transport.set_relations(load_tables(trainer, Snapshot(run.export_path)))


def export_checkpoint(context: DistributedContext, run: RunDirectory, position: int) -> None:
    """Replace the run's export with a copy of the checkpoint at `position`. Every rank must call this."""
    _replace_export(context, run, Snapshot(run.get_checkpoint_path(position)))


def _update_export_labels(context: DistributedContext, run: RunDirectory) -> None:
    """Rewrite the run's export if the run's labels have changed since it was written. Every rank must call this."""

    def is_outdated() -> bool:
        labels = open_run_labels(run)
        return bool(labels) and not labels.is_stored_in(Snapshot(run.export_path))

    if context.run_on_rank_zero(is_outdated):
        _replace_export(context, run, Snapshot(run.export_path))


def _replace_export(context: DistributedContext, run: RunDirectory, source: Snapshot) -> None:
    start_time = time.monotonic()
    labels = open_run_labels(run) if context.rank == 0 else Labels()
    if labels and not labels.matches_any_name(source):
        context.log_on_rank_zero("--labels labels none of the graph's names: repeat the command with another file")
    write_export(context, source, run.export_path, labels=labels)
    context.log_on_rank_zero(f"Exported {run.export_path} in {time.monotonic() - start_time:.1f} s")
    context.run_on_rank_zero(lambda: _write_projector_files(run, labels))


def _verify_existing_export(context: DistributedContext, run: RunDirectory) -> int | None:
    """Return the position of the run's export, or None if the export is missing or corrupt."""
    if not context.run_on_rank_zero(run.export_path.exists):
        return None
    position = None
    error_message = ""
    try:
        snapshot = Snapshot(run.export_path)
        position = read_training_state(snapshot).triples_trained
        snapshot.verify_checksums(get_shard_range(snapshot.entity_count, context.rank, context.world_size))
    except InputError as error:
        error_message = str(error)
    error_message = context.broadcast_first_error(error_message)
    if error_message:
        context.log_on_rank_zero(f"{error_message}. Writing it again.")
        return None
    return position


def _load_best_model(trainer: Trainer, run: RunDirectory, state: TrainingState, exported_position: int | None) -> int:
    """Load the model that validated best, or the last one if that is corrupt. Return the loaded model's position."""
    best_position = state.best_position
    if best_position is None or best_position == state.triples_trained:
        return state.triples_trained

    if best_position == exported_position:
        load_export(trainer, run)
    elif load_checkpoint(trainer, run, best_position, "It validated best; the last state is exported instead.") is None:
        resume_or_initialize(trainer, run)  # the failed load has overwritten some rows
        return state.triples_trained
    epochs_trained = format_epochs_trained(trainer, best_position)
    trainer.context.log_on_rank_zero(f"Keeping the model that validated best, after {epochs_trained}")
    return best_position


def _write_projector_files(run: RunDirectory, labels: Labels) -> None:
    """Write the trained entities among the first rows. Ids are in hashed order, so those are a random sample."""
    export = Snapshot(run.export_path)
    max_row_count = min(MAX_PROJECTOR_ROWS, max(MIN_PROJECTOR_ROWS, MAX_PROJECTOR_VALUES // export.dim))
    rows = range(min(export.entity_count, max_row_count))
    names = export.read_array("entity", rows)
    degrees = export.read_array("entity_degree", rows)
    embeddings = export.read_array("entity_embedding", rows)

    columns = {"entity": names.tolist(), "degree": degrees.tolist()}
    if labels:
        # The projector labels its points with the first column, and misreads an empty field.
        entity_labels = labels.lookup_labels(create_string_array(columns["entity"]), "entity").to_pylist()
        columns = {"label": [label or name for label, name in zip(entity_labels, names, strict=True)]} | columns

    lines = ["\t".join(columns) + "\n"]
    for fields in compress(zip(*columns.values(), strict=True), degrees):
        lines.append("\t".join(map(escape_control_characters, fields)) + "\n")
    directory = run.tensorboard_directory
    directory.mkdir(exist_ok=True)
    (directory / "entities.tsv").write_text("".join(lines))
    np.savetxt(directory / "vectors.tsv", embeddings[degrees > 0], fmt="%.6g", delimiter="\t")
    (directory / "projector_config.pbtxt").write_text(PROJECTOR_CONFIG)
