"""SGD and row-wise Adagrad on tiles of rows.

Adagrad adds mean(g^2) to a row's state s, and then subtracts learning_rate * g / sqrt(s + EPSILON) from the row.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels.gpu.vector_ops import EPSILON, get_row_pointers, normalize_rows, store_rows


class TablePointers(NamedTuple):
    """An embedding table with one row for each vector: a relation has `vectors_per_relation` consecutive rows."""

    embeddings: tensor  # (rows, padded_dim)
    optimizer_state: tensor  # (rows,)


class RowGradient(NamedTuple):
    gradient: tensor  # a tile
    mean_square: tensor  # (rows,) the increment of the Adagrad state


@triton.jit
def compute_mean_square(config: constexpr, gradient: tensor) -> tensor:
    return tl.sum(gradient * gradient, 1) / config.dim


@triton.jit
def overwrite_with_update(
    config: constexpr,
    table: TablePointers,
    row_indices: tensor,
    update_mask: tensor,
    rows: tensor,
    update: RowGradient,
    learning_rate: tensor,
    NORMALIZE: constexpr,
) -> None:
    """Update `rows`, loaded earlier, and store them. Another program's update in the meantime is lost."""
    gradient = update.gradient
    if config.use_adagrad:
        state = tl.load(table.optimizer_state + row_indices, update_mask, 0.0, cache_modifier=".cg")
        state += update.mean_square
        tl.debug_barrier()  # several warps may hold one row, and each must read its state before any writes it
        tl.store(table.optimizer_state + row_indices, state, update_mask)
        gradient *= tl.rsqrt(state + EPSILON)[:, None]
    rows -= learning_rate * gradient
    if NORMALIZE:
        rows = normalize_rows(rows)
    store_rows(table.embeddings, row_indices, update_mask, config.padded_dim, rows)


@triton.jit
def update_adagrad_state(
    config: constexpr, table: TablePointers, row_indices: tensor, update_mask: tensor, gradient: tensor
) -> None:
    """Add the gradient's mean square to the rows' state, atomically. SGD has no state."""
    if config.use_adagrad:
        mean_square = compute_mean_square(config, gradient)
        tl.atomic_add(table.optimizer_state + row_indices, mean_square, update_mask, sem="relaxed")


@triton.jit
def apply_atomic_update(
    config: constexpr,
    table: TablePointers,
    row_indices: tensor,
    update_mask: tensor,
    gradient: tensor,
    learning_rate: tensor,
) -> None:
    """Subtract the update from the rows, atomically. `update_adagrad_state` has already counted `gradient`."""
    if config.use_adagrad:
        state = tl.load(table.optimizer_state + row_indices, update_mask, 1.0, cache_modifier=".cg")
        gradient *= tl.rsqrt(state + EPSILON)[:, None]
    pointers, mask = get_row_pointers(table.embeddings, row_indices, update_mask, config.padded_dim)
    tl.atomic_add(pointers, gradient * -learning_rate, mask, sem="relaxed")
