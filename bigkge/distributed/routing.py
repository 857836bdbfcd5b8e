"""Sending rows to the ranks that they belong to. Every function is a collective."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from bigkge.distributed.context import AllToAllMessage, DistributedContext
from bigkge.errors import InputError
from bigkge.utils.arrays import create_string_array_from_buffers, get_byte_lengths, get_string_buffers, to_arrow
from bigkge.utils.partitioning import get_shard_range


def find_owner_ranks(context: DistributedContext, row_count: int, row_ids: np.ndarray) -> np.ndarray:
    """Return the rank whose shard of a table of `row_count` rows has each of `row_ids`. This does not communicate."""
    shard_stops = [get_shard_range(row_count, rank, context.world_size).stop for rank in range(context.world_size)]
    return np.searchsorted(shard_stops, row_ids, side="right")


def route_rows(context: DistributedContext, destination_ranks: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """Send row i of each array to `destination_ranks[i]`. Return the received rows, ordered by source rank and i."""
    if context.world_size == 1:
        return list(arrays)
    order = np.argsort(destination_ranks, kind="stable")
    send_counts = np.bincount(destination_ranks, minlength=context.world_size)
    return _exchange_arrays(context, send_counts, [array[order] for array in arrays])


def route_strings(context: DistributedContext, destination_ranks: np.ndarray, strings: pa.Array) -> pa.Array:
    """Like `route_rows`, for strings of type TEXT."""
    if context.world_size == 1:
        return strings
    byte_lengths = get_byte_lengths(strings)
    [received_lengths] = route_rows(context, destination_ranks, byte_lengths)
    _, data = get_string_buffers(strings.take(to_arrow(np.argsort(destination_ranks, kind="stable"))))
    byte_counts = np.bincount(destination_ranks, byte_lengths, minlength=context.world_size).astype(np.int64)
    [received_data] = _exchange_arrays(context, byte_counts, [data.copy()])  # torch rejects a read-only array
    return create_string_array_from_buffers(received_lengths, received_data)


def iterate_in_lockstep[Item](context: DistributedContext, items: Iterator[Item], empty_item: Item) -> Iterator[Item]:
    """Yield this rank's `items`, then `empty_item` until no rank has any, so that the loop's body may be a collective.

    If `items` raises InputError on one rank, every rank raises it.
    """
    while True:
        item = None
        error_message = ""
        try:
            item = next(items, None)
        except InputError as error:
            error_message = str(error)
        has_item, has_error = context.all_reduce_any(item is not None, bool(error_message))
        if has_error:
            raise InputError(context.broadcast_first_error(error_message))
        if not has_item:
            return
        yield empty_item if item is None else item


def _exchange_arrays(
    context: DistributedContext, send_counts: np.ndarray, arrays: list[np.ndarray]
) -> list[np.ndarray]:
    """`arrays` are ordered by destination rank."""
    one_per_rank = [1] * context.world_size
    receive_counts = context.all_to_all(AllToAllMessage(torch.from_numpy(send_counts), one_per_rank, one_per_rank))
    received_arrays = []
    for array in arrays:
        message = AllToAllMessage(torch.from_numpy(array), send_counts.tolist(), receive_counts.tolist())
        rows = context.all_to_all(message)
        received_arrays.append(rows.numpy())
    return received_arrays
