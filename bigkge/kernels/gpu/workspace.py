"""The memory in which the stages of the shared-negative step pass their results on. Each program has its own."""

from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels.config import KernelConfig

# Offsets in a triple's row of `row_stats`. `shared_negative_step` defines the symbols.
QUERY_SQUARED_NORM = constexpr(0)
POSITIVE_DISTANCE = constexpr(1)
SELF_LOOP_DISTANCE = constexpr(2)
POSITIVE_DISTANCE_GRAD = constexpr(3)
SELF_LOOP_DISTANCE_GRAD = constexpr(4)
SUM_C = constexpr(5)
SUM_CS = constexpr(6)
SUM_CS2 = constexpr(7)
ROW_STATS_STRIDE = constexpr(16)  # like every other row length, so that all programs' buffers are aligned


class WorkspaceBuffers(NamedTuple):
    """A size, an offset or a pointer for each float32 buffer. `stacked` is chunk_size * vectors_per_relation."""

    negative_rows: tensor  # (negative_count, padded_dim)
    queries: tensor  # (stacked, padded_dim): [p; w]
    weights: tensor  # (stacked, negative_count): [p; w] times the negatives, and later [c; c s]
    weighted_negative_sums: tensor  # (stacked, padded_dim): [c; c s] times the negatives
    anchor_grads: tensor  # (chunk_size, padded_dim)
    target_grads: tensor  # (chunk_size, padded_dim)
    relation_grads: tensor  # (stacked, padded_dim)
    negative_grads: tensor  # (negative_count, padded_dim)
    negative_squared_norms: tensor  # (negative_count,)
    column_sums: tensor  # (negative_count,): c, summed over the triples
    row_stats: tensor  # (chunk_size, ROW_STATS_STRIDE)


def plan_workspace(config: KernelConfig, chunk_size: int, negative_count: int) -> tuple[WorkspaceBuffers, int]:
    """Return the offsets of the buffers and the size of one program's workspace, in floats."""
    stacked_row_count = chunk_size * config.vectors_per_relation
    sizes = WorkspaceBuffers(
        negative_rows=negative_count * config.padded_dim,
        queries=stacked_row_count * config.padded_dim,
        weights=stacked_row_count * negative_count,
        weighted_negative_sums=stacked_row_count * config.padded_dim,
        anchor_grads=chunk_size * config.padded_dim,
        target_grads=chunk_size * config.padded_dim,
        relation_grads=stacked_row_count * config.padded_dim,
        negative_grads=negative_count * config.padded_dim,
        negative_squared_norms=negative_count,
        column_sums=negative_count,
        row_stats=chunk_size * ROW_STATS_STRIDE.value,
    )
    *offsets, total_size = accumulate(sizes, initial=0)
    return WorkspaceBuffers._make(offsets), total_size


@triton.jit
def get_buffer_pointers(workspace: tensor, offsets: constexpr) -> WorkspaceBuffers:
    return WorkspaceBuffers(
        negative_rows=workspace + offsets.negative_rows,
        queries=workspace + offsets.queries,
        weights=workspace + offsets.weights,
        weighted_negative_sums=workspace + offsets.weighted_negative_sums,
        anchor_grads=workspace + offsets.anchor_grads,
        target_grads=workspace + offsets.target_grads,
        relation_grads=workspace + offsets.relation_grads,
        negative_grads=workspace + offsets.negative_grads,
        negative_squared_norms=workspace + offsets.negative_squared_norms,
        column_sums=workspace + offsets.column_sums,
        row_stats=workspace + offsets.row_stats,
    )


@triton.jit
def store_row_stat(
    buffers: WorkspaceBuffers, triple_indices: tensor, valid_mask: tensor, OFFSET: constexpr, stat: tensor
) -> None:
    tl.store((buffers.row_stats + triple_indices * ROW_STATS_STRIDE + OFFSET)[:, None], stat, valid_mask[:, None])


@triton.jit
def load_row_stat(buffers: WorkspaceBuffers, triple_indices: tensor, valid_mask: tensor, OFFSET: constexpr) -> tensor:
    """Return one statistic of these triples, with the shape (triples, 1)."""
    return tl.load((buffers.row_stats + triple_indices * ROW_STATS_STRIDE + OFFSET)[:, None], valid_mask[:, None], 0.0)
