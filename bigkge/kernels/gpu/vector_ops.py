"""Loads, stores and reductions on tiles of rows.

A tile has the shape (rows, block), where block is the row length rounded up to a power of two. The extra columns, and
the rows that `valid_mask` excludes, load as zero. A reduction over a tile's columns has the shape (rows, 1).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels import config as kernel_config

EPSILON = constexpr(kernel_config.EPSILON)


@triton.jit
def get_row_pointers(
    matrix: tensor, row_indices: tensor, valid_mask: tensor, ROW_LENGTH: constexpr
) -> tuple[tensor, tensor]:
    """Return a tile of pointers to rows of a row-major matrix, and the mask of the elements that exist."""
    columns = tl.arange(0, triton.next_power_of_2(ROW_LENGTH))[None, :]
    pointers = matrix + row_indices.to(tl.int64)[:, None] * ROW_LENGTH + columns
    return pointers, valid_mask[:, None] & (columns < ROW_LENGTH)


@triton.jit
def load_rows(matrix: tensor, row_indices: tensor, valid_mask: tensor, ROW_LENGTH: constexpr) -> tensor:
    pointers, mask = get_row_pointers(matrix, row_indices, valid_mask, ROW_LENGTH)
    # ".cg" bypasses the multiprocessor's L1 cache, which is not coherent with the writes of other programs.
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg")


@triton.jit
def store_rows(matrix: tensor, row_indices: tensor, valid_mask: tensor, ROW_LENGTH: constexpr, rows: tensor) -> None:
    pointers, mask = get_row_pointers(matrix, row_indices, valid_mask, ROW_LENGTH)
    tl.store(pointers, rows, mask)


@triton.jit
def load_stacked_rows(
    config: constexpr, matrix: tensor, indices: tensor, valid_mask: tensor, ROW_LENGTH: constexpr
) -> tuple[tensor, tensor]:
    """Load from a matrix with `vectors_per_relation` rows for each index, such as a translation and a normal.

    The second tile is zero if there is one row for each index.
    """
    first_rows = load_rows(matrix, indices * config.vectors_per_relation, valid_mask, ROW_LENGTH)
    if config.vectors_per_relation == 2:
        second_rows = load_rows(matrix, indices * 2 + 1, valid_mask, ROW_LENGTH)
    else:
        second_rows = tl.zeros_like(first_rows)
    return first_rows, second_rows


@triton.jit
def dot(left: tensor, right: tensor) -> tensor:
    return tl.sum(left * right, 1, keep_dims=True)


@triton.jit
def normalize_rows(rows: tensor) -> tensor:
    return rows * tl.rsqrt(tl.maximum(dot(rows, rows), EPSILON * EPSILON))


@triton.jit
def multiply_by_sign(factor: tensor, values: tensor) -> tensor:
    """Return factor * sign(values), with sign(0) = 0."""
    return tl.where(values > 0, factor, tl.where(values < 0, -factor, 0.0))
