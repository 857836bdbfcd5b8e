"""Conversion between a snapshot's arrays and the padded tables that the kernels use."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bigkge.distributed.context import DistributedContext
from bigkge.kernels.config import get_padded_dim
from bigkge.models.base import Model
from bigkge.models.registry import create_model
from bigkge.parameter_server.allocation import allocate_private
from bigkge.parameter_server.table import ShardedEmbeddings
from bigkge.storage.array_writer import NamedArrays, NamedAxes
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.partitioning import get_shard_range, split_range, to_slice
lazy from bigkge.parameter_server.planner import select_storage_device


def create_model_from_snapshot(snapshot: Snapshot) -> Model:
    return create_model(snapshot.config)


def load_embeddings(context: DistributedContext, snapshot: Snapshot) -> ShardedEmbeddings:
    """Load this rank's entity shard and the complete relation table. Every rank must call this."""
    model = create_model_from_snapshot(snapshot)
    relation_vector_count = model.count_table_rows(snapshot.relation_count) * model.vectors_per_relation
    device = select_storage_device(context, snapshot.entity_count, relation_vector_count, snapshot.dim)
    shard_range = get_shard_range(snapshot.entity_count, context.rank, context.world_size)
    entity_shard = allocate_private((len(shard_range), 1, get_padded_dim(snapshot.dim)), device)
    read_entity_shard(context, snapshot, shard_range, entity_shard)
    return ShardedEmbeddings(entity_shard, read_relation_table(snapshot))


def read_entity_shard(context: DistributedContext, snapshot: Snapshot, shard_range: range, values: Tensor) -> None:
    """Read the entity embeddings in `shard_range` into the first rows of `values`, (rows, 1, padded_dim)."""
    embeddings = snapshot.arrays["entity_embedding"]

    def read_rows(rows: range) -> None:
        block = torch.from_numpy(embeddings.read_rows(rows)).to(values.device)
        values[to_slice(rows, shard_range.start), 0, : snapshot.dim] = block

    list(context.map_on_threads(read_rows, split_range(shard_range, embeddings.chunk_row_count)))


def read_relation_table(snapshot: Snapshot, read_array: Callable[[str], np.ndarray] | None = None) -> Tensor:
    """Return the (rows, vectors_per_relation, padded_dim) table.

    `read_array` replaces `snapshot.read_array`, for a caller that has the arrays in memory.
    """
    model = create_model_from_snapshot(snapshot)
    read_array = read_array or snapshot.read_array
    parameters = {name: torch.from_numpy(read_array(_get_array_name(name))) for name in model.array_axes}
    table = model.pack_table(parameters, snapshot.relation_count)
    return pad(table, (0, get_padded_dim(model.dim) - model.dim))


def unpack_relation_table(model: Model, table: Tensor) -> tuple[NamedArrays, NamedAxes]:
    """Return the arrays that `read_relation_table` reads, and their axis names."""
    arrays = {_get_array_name(name): values.numpy() for name, values in model.unpack_table(table).items()}
    axes = {_get_array_name(name): axis_names for name, axis_names in model.array_axes.items()}
    return arrays, axes


def unpad_optimizer_state(state: Tensor, dim: int) -> np.ndarray:
    """Return a table's accumulators as stored: (rows, vectors) or, element-wise, (rows, vectors, dim)."""
    return (state if state.ndim == 2 else state[..., :dim]).contiguous().cpu().numpy()


def read_entity_state(snapshot: Snapshot, rows: range, state: Tensor) -> None:
    """Read the accumulators of the entities `rows` into the first rows of `state`, a chunk at a time."""
    for chunk_rows in split_range(rows, snapshot.arrays["entity_state"].chunk_row_count):
        stored_state = snapshot.read_array("entity_state", chunk_rows)[:, None]
        state[to_slice(chunk_rows, rows.start)] = _pad_optimizer_state(stored_state)


def read_relation_state(snapshot: Snapshot) -> Tensor:
    return _pad_optimizer_state(snapshot.read_array("relation_state"))


def _pad_optimizer_state(stored_state: np.ndarray) -> Tensor:
    state = torch.from_numpy(stored_state)
    return state if state.ndim == 2 else pad(state, (0, get_padded_dim(state.shape[-1]) - state.shape[-1]))


def _get_array_name(parameter_name: str) -> str:
    return f"relation_{parameter_name}"
