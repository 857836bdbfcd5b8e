"""Register-tiled matrix products, generalized to the term kinds of `bigkge.kernels.config` for the L1 distance."""

from typing import NamedTuple

from bigkge.kernels.config import ABS_DIFF, MULTIPLY
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import (
    LANES,
    PANEL_WIDTH,
    Float32,
    Pointer,
    Vector,
    absolute,
    load_like,
    multiply_by_sign,
    offset_pointer,
    store,
    transpose_square,
    zeros,
)

TILE_ROWS = 4  # the number of result rows that are accumulated in registers


class StridedMatrix(NamedTuple):
    """A left operand, whose element [i, k] is data[i * row_stride + k * column_stride]."""

    data: Pointer
    row_stride: int
    column_stride: int


class MatmulOperands(NamedTuple):
    """The operands of out[i, j] = sum over k of term(left[i, k], right[k, j])."""

    out: Pointer  # (row_count rounded up to TILE_ROWS, column_count)
    left: StridedMatrix  # (row_count rounded up to TILE_ROWS, depth)
    right: Pointer  # (depth, column_count)
    centers: Pointer  # shaped as `out`, and read only by SIGN_GRAD
    row_count: int
    depth: int
    column_count: int
    stride: int  # between the rows of `out`, of `right` and of `centers`


@jit_inline
def _compute_term(term_kind: int, left: Float32, right: Vector, centers: Pointer) -> Vector:
    if term_kind == MULTIPLY:
        return right * left
    if term_kind == ABS_DIFF:
        return absolute(right - left)
    return multiply_by_sign(left, load_like(right, centers, 0) - right)


@jit_inline
def multiply_tile(
    term_kind: int,
    initial: Vector,
    left: Pointer,
    row_stride: int,
    column_stride: int,
    panel: Pointer,
    depth: int,
    centers: Pointer,
    stride: int,
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the TILE_ROWS rows of `initial` + left x panel, each a vector of the same length as `initial`.

    `left` is (TILE_ROWS, depth) and `panel` is (depth, PANEL_WIDTH). The rows of `centers` are `stride` apart.
    The strides of `left` are separate arguments so that numba specializes the loop for constant ones.
    """
    row_0 = row_1 = row_2 = row_3 = initial
    for k in range(depth):
        column = offset_pointer(left, k * column_stride)
        right = load_like(initial, panel, k * PANEL_WIDTH)
        row_0 = row_0 + _compute_term(term_kind, column[0], right, centers)
        row_1 = row_1 + _compute_term(term_kind, column[row_stride], right, offset_pointer(centers, stride))
        row_2 = row_2 + _compute_term(term_kind, column[2 * row_stride], right, offset_pointer(centers, 2 * stride))
        row_3 = row_3 + _compute_term(term_kind, column[3 * row_stride], right, offset_pointer(centers, 3 * stride))
    return row_0, row_1, row_2, row_3


@jit_inline
def _multiply_strip(term_kind: int, zero: Vector, operands: MatmulOperands, first_column: int, panel: Pointer) -> None:
    """Compute as many columns of the product, from `first_column` on, as the vector `zero` has."""
    left = operands.left
    stride = operands.stride
    out = offset_pointer(operands.out, first_column)
    right = offset_pointer(operands.right, first_column)
    centers = offset_pointer(operands.centers, first_column)
    # The strip is copied because rows that are a power of two apart would map to only a few cache sets.
    for k in range(operands.depth):
        store(panel, k * PANEL_WIDTH, load_like(zero, right, k * stride))
    for i in range(0, operands.row_count, TILE_ROWS):
        left_tile = offset_pointer(left.data, i * left.row_stride)
        tile_centers = offset_pointer(centers, i * stride)
        row_0, row_1, row_2, row_3 = multiply_tile(
            term_kind, zero, left_tile, left.row_stride, left.column_stride, panel, operands.depth, tile_centers, stride
        )
        store(out, i * stride, row_0)
        store(out, (i + 1) * stride, row_1)
        store(out, (i + 2) * stride, row_2)
        store(out, (i + 3) * stride, row_3)


def get_last_strip_width(column_count: int) -> int:
    """Return the width, from 1 to PANEL_WIDTH, of the last strip of a product."""
    return column_count % PANEL_WIDTH or PANEL_WIDTH


@jit_inline
def multiply_matrices(term_kind: int, last_strip: Vector, operands: MatmulOperands, panel: Pointer) -> None:
    """Fill `operands.out`, in strips of PANEL_WIDTH columns.

    `last_strip` is `zeros(get_last_strip_width(column_count))`, since a vector's length must be known at compile time.
    `panel` is a buffer of (depth, PANEL_WIDTH) floats.
    """
    last_strip_start = (operands.column_count - 1) // PANEL_WIDTH * PANEL_WIDTH
    for first_column in range(0, last_strip_start, PANEL_WIDTH):
        _multiply_strip(term_kind, zeros(PANEL_WIDTH), operands, first_column, panel)
    _multiply_strip(term_kind, last_strip, operands, last_strip_start, panel)


@jit_inline
def transpose_matrix(source: Pointer, row_count: int, column_count: int, out: Pointer, out_stride: int) -> None:
    """Transpose the contiguous matrix `source`. `row_count` and `column_count` are multiples of LANES."""
    for i in range(0, row_count, LANES):
        for j in range(0, column_count, LANES):
            source_block = offset_pointer(source, i * column_count + j)
            out_block = offset_pointer(out, j * out_stride + i)
            transpose_square(source_block, column_count, out_block, out_stride)
