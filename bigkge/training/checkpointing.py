"""Saving a trainer's tables and state, and loading them on any world size. Every rank calls each public function."""

import time

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from bigkge.config.training_config import TrainingConfig
from bigkge.distributed.context import require_finite
from bigkge.errors import CorruptDataError
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import OPTIMIZER_STATE_ARRAYS, Snapshot, get_format_version
from bigkge.storage.snapshot_writer import NamedArrays, SnapshotContents, write_snapshot
from bigkge.storage.table_io import (
    read_entity_shard,
    read_entity_state,
    read_relation_state,
    read_relation_table,
    unpack_relation_table,
    unpad_optimizer_state,
)
from bigkge.training.checkpoint_selection import list_resumable_checkpoints, prune_checkpoints
from bigkge.training.resume import check_resume_compatible
from bigkge.training.state import TrainingState, read_training_state
from bigkge.training.trainer import Trainer
from bigkge.utils.arrays import to_numpy
from bigkge.utils.partitioning import to_slice


class Checkpointer:
    """Saves the training loop's checkpoints. One is due `interval_seconds` after the previous one."""

    def __init__(self, trainer: Trainer, run: RunDirectory, interval_seconds: float) -> None:
        self._trainer = trainer
        self._run = run
        self._interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._last_save_time > self._interval_seconds

    def save_state(self, state: TrainingState) -> None:
        save_checkpoint(self._trainer, self._run, state, self._trainer.config)
        self._last_save_time = time.monotonic()


def save_checkpoint(trainer: Trainer, run: RunDirectory, state: TrainingState, config: TrainingConfig) -> None:
    """Write the trainer's tables with `state` and the run's `config`, then delete the checkpoints no longer needed."""
    context = trainer.context
    gathered = trainer.transport.gather_relations()
    relations = EmbeddingTable(gathered.values.cpu(), gathered.optimizer_state.cpu())
    require_finite(context, [float(relations.values.norm()), float(trainer.transport.shard.values.norm())])

    existing_positions = run.list_checkpoints()
    previous_path = run.get_checkpoint_path(existing_positions[0]) if existing_positions else None
    contents = _create_snapshot_contents(trainer, relations, state, config)
    write_snapshot(context, run.get_checkpoint_path(state.triples_trained), contents, previous_path)
    if context.rank == 0:
        prune_checkpoints(run, state, trainer.dataset.count_triples("train"))


def find_resume_positions(trainer: Trainer, run: RunDirectory) -> list[int] | None:
    """Return the result of `list_resumable_checkpoints` on every rank."""
    triple_count = trainer.dataset.count_triples("train")
    return trainer.context.run_on_rank_zero(
        lambda: list_resumable_checkpoints(run, trainer.config.epochs, triple_count)
    )


def resume_or_initialize(trainer: Trainer, run: RunDirectory) -> TrainingState:
    """Like `load_newest_checkpoint`, but if there is none, initialize the tables with random values."""
    state = load_newest_checkpoint(trainer, run)
    if state is None:
        trainer.initialize_tables()
    return state or TrainingState()


def load_newest_checkpoint(trainer: Trainer, run: RunDirectory) -> TrainingState | None:
    """Load the newest valid checkpoint that the trainer's `epochs` allows, if there is one."""
    positions = find_resume_positions(trainer, run) or []
    for position in positions:
        fallback = "the start" if position == positions[-1] else "the checkpoint before it"
        state = load_checkpoint(trainer, run, position, f"Falling back to {fallback}.")
        if state is not None:
            return state
    return None


def load_checkpoint(trainer: Trainer, run: RunDirectory, position: int, fallback_message: str) -> TrainingState | None:
    """Load a checkpoint into the tables. If it is corrupt, quarantine it, log `fallback_message`, and return None."""
    context = trainer.context
    error_message = ""
    try:
        snapshot = run.open_checkpoint(position)
        # run.json was checked already, but only the checkpoint has a checksum.
        check_resume_compatible(snapshot.path, snapshot.config, snapshot.fingerprint, trainer.config, trainer.dataset)
        relations = load_tables(trainer, snapshot)
    except CorruptDataError as error:
        error_message = str(error)
    error_message = context.broadcast_first_error(error_message)
    if error_message:
        context.log_on_rank_zero(f"{error_message}. {fallback_message}")
        context.run_on_rank_zero(lambda: run.quarantine_checkpoint(position))
        return None

    trainer.transport.set_relations(relations)
    state = read_training_state(snapshot)
    if snapshot.config.epochs < trainer.config.epochs:  # a run that stopped early may train the added epochs
        state = replace(state, validations_without_improvement=0)
    return state


def load_tables(trainer: Trainer, snapshot: Snapshot) -> EmbeddingTable:
    """Read this rank's entities into its shard, and return the relation table. An export has zero optimizer state.

    This does not communicate, so it may fail on one rank alone. The caller passes the result to `set_relations`.
    """
    shard = trainer.transport.shard
    shard_range = trainer.transport.shard_range
    read_entity_shard(trainer.context, snapshot, shard_range, shard.values)
    relation_values = read_relation_table(snapshot)
    # Training does not read the other arrays, but the export is copied from them.
    snapshot.verify_checksums(shard_range, skip=("entity_embedding", *OPTIMIZER_STATE_ARRAYS))

    if "entity_state" not in snapshot.arrays:
        shard.optimizer_state.zero_()
        return EmbeddingTable(relation_values, torch.zeros(relation_values.shape[: shard.optimizer_state.ndim]))
    read_entity_state(snapshot, shard_range, shard.optimizer_state)
    return EmbeddingTable(relation_values, read_relation_state(snapshot))


def _create_snapshot_contents(
    trainer: Trainer, relations: EmbeddingTable, state: TrainingState, config: TrainingConfig
) -> SnapshotContents:
    dataset = trainer.dataset
    transport = trainer.transport

    def read_entity_arrays(rows: range) -> NamedArrays:
        entities = transport.shard.select_rows(to_slice(rows, transport.shard_range.start))
        return {
            "entity_embedding": entities.values[:, 0, : config.dim].contiguous().cpu().numpy(),
            "entity_state": unpad_optimizer_state(entities.optimizer_state, config.dim)[:, 0],
        }

    parameter_arrays, parameter_axes = unpack_relation_table(trainer.model, relations.values)
    has_extra_rows = len(relations.values) > dataset.relation_count
    state_axes = ("table_row" if has_extra_rows else "relation", "part", "dim")[: relations.optimizer_state.ndim]
    return SnapshotContents(
        attributes={
            "format_version": get_format_version(config),
            "model": config.model,
            "distance": config.distance,
            "recipe": config.to_dict(),
            "progress": msgspec.to_builtins(state),
            "fingerprint": dataset.fingerprint,
        },
        entity_count=dataset.entity_count,
        read_vocabulary=dataset.entity_table,
        read_entity_arrays=read_entity_arrays,
        relation_arrays={
            "relation": np.array(dataset.relation_table["name"].to_pylist(), object),
            "relation_count": to_numpy(dataset.relation_table["count"]),
            **parameter_arrays,
            "relation_state": unpad_optimizer_state(relations.optimizer_state, config.dim),
        },
        relation_axes={**parameter_axes, "relation_state": state_axes},
    )
