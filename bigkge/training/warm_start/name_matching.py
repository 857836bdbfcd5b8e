"""Matching a source's entities to a dataset's by name: a hash join in which each rank holds its share of the names."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.distributed.routing import find_owner_ranks, iterate_in_lockstep, route_rows, route_strings
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.training.warm_start.sources import InitSource, NameBlock
from bigkge.utils.arrays import combine_chunks, create_string_array, to_numpy
from bigkge.utils.formatting import quote_value
from bigkge.utils.hashing import hash_names
from bigkge.utils.partitioning import get_shard_range

DROPPED = -1


class MatchCounts(NamedTuple):
    kept: int
    added: int
    dropped: int


class EntityMatch(NamedTuple):
    """added_degree_fraction: the sum of max(0, new degree - old degree) over the sum of the new degrees."""

    source_rows: range  # the rows of the source that this rank reads
    entity_ids: np.ndarray  # (len(source_rows),): the id in the dataset of each of them, or DROPPED
    counts: MatchCounts
    added_degree_fraction: float


class _Partition(NamedTuple):
    """The entities of one side of the join whose names hash to this rank."""

    names: pa.Array
    degrees: np.ndarray
    rows: np.ndarray


def match_names(
    old_names: pa.Array, old_degrees: np.ndarray, new_names: pa.Array, new_degrees: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into the old and the new names of those to keep.

    A row that is getting its first training triples is not kept, since its old value says nothing about it.
    """
    matches = to_numpy(pc.index_in(old_names, new_names).fill_null(DROPPED))
    old_indices = np.flatnonzero(matches != DROPPED)
    new_indices = matches[old_indices]
    is_kept = (old_degrees[old_indices] > 0) | (new_degrees[new_indices] == 0)
    return old_indices[is_kept], new_indices[is_kept]


def match_entities(context: DistributedContext, source: InitSource, dataset: Dataset) -> EntityMatch:
    """Every rank must call this."""
    source_rows = get_shard_range(source.entity_count, context.rank, context.world_size)
    empty_block = NameBlock(create_string_array([]), np.zeros(0, np.int64))
    source_blocks = list(iterate_in_lockstep(context, source.iterate_names(source_rows), empty_block))
    old = _partition_by_hash(context, source_rows, source_blocks)
    del source_blocks
    _require_unique_names(context, source, old.names)

    shard_range = get_shard_range(dataset.entity_count, context.rank, context.world_size)
    vocabulary = dataset.entity_table(shard_range.start, shard_range.stop)
    shard_block = NameBlock(combine_chunks(vocabulary["name"]), to_numpy(vocabulary["degree"]).astype(np.int64))
    new = _partition_by_hash(context, shard_range, [shard_block])

    old_indices, new_indices = match_names(old.names, old.degrees, new.names, new.degrees)
    kept_degree = np.minimum(old.degrees[old_indices], new.degrees[new_indices]).sum()
    local_totals = torch.tensor([len(old_indices), kept_degree, new.degrees.sum()])
    kept_count, total_kept_degree, total_degree = context.all_reduce_sum(local_totals).tolist()

    reader_ranks = find_owner_ranks(context, source.entity_count, old.rows[old_indices])
    kept_rows, kept_ids = route_rows(context, reader_ranks, old.rows[old_indices], new.rows[new_indices])
    entity_ids = np.full(len(source_rows), DROPPED)
    entity_ids[kept_rows - source_rows.start] = kept_ids
    counts = MatchCounts(kept_count, dataset.entity_count - kept_count, source.entity_count - kept_count)
    return EntityMatch(source_rows, entity_ids, counts, 1 - total_kept_degree / total_degree)


def _partition_by_hash(context: DistributedContext, rows: range, blocks: list[NameBlock]) -> _Partition:
    names = pa.concat_arrays([block.names for block in blocks])
    degrees = np.concatenate([block.degrees for block in blocks])
    ranks = (hash_names(names) % context.world_size).astype(np.int64)
    received_degrees, received_rows = route_rows(context, ranks, degrees, np.arange(rows.start, rows.stop))
    return _Partition(route_strings(context, ranks, names), received_degrees, received_rows)


def _require_unique_names(context: DistributedContext, source: InitSource, names: pa.Array) -> None:
    name_counts = pc.value_counts(names)
    repeated_names = name_counts.field("values").filter(pc.greater(name_counts.field("counts"), 1))
    repeated_name = context.broadcast_first_error(quote_value(repeated_names[0].as_py()) if len(repeated_names) else "")
    if repeated_name:
        raise InputError(f"--init {source.path} has several rows for the name {repeated_name}: keep one")
