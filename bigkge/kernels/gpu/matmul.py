"""A matrix product that one program computes alone, and its two counterparts for the L1 distance."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels import config as kernel_config
from bigkge.kernels.gpu.vector_ops import multiply_by_sign

MULTIPLY = constexpr(kernel_config.MULTIPLY)
ABS_DIFF = constexpr(kernel_config.ABS_DIFF)
SIGN_GRAD = constexpr(kernel_config.SIGN_GRAD)

BLOCK_ROWS = constexpr(128)
BLOCK_COLUMNS = constexpr(64)
BLOCK_INNER = constexpr(32)


class StridedMatrix(NamedTuple):
    data: tensor
    row_stride: tensor
    column_stride: tensor


@triton.jit
def transpose_matrix(matrix: StridedMatrix) -> StridedMatrix:
    return StridedMatrix(matrix.data, matrix.column_stride, matrix.row_stride)


@triton.jit
def _load_block(matrix: StridedMatrix, rows: tensor, columns: tensor, mask: tensor) -> tensor:
    return tl.load(matrix.data + rows * matrix.row_stride + columns * matrix.column_stride, mask, 0.0)


@triton.jit
def matmul(
    TERM: constexpr,
    output: tensor,
    left: StridedMatrix,
    right: StridedMatrix,
    centers: tensor,
    row_count: tensor,
    inner_count: tensor,
    COLUMN_COUNT: constexpr,
) -> None:
    """Set output[i, j] to the sum over k < inner_count of TERM, which `bigkge.kernels.config` defines.

    `output` and `centers` are row-major, (row_count, COLUMN_COUNT). Only SIGN_GRAD reads `centers`.
    """
    for first_row in range(0, row_count, BLOCK_ROWS):
        for first_column in range(0, COLUMN_COUNT, BLOCK_COLUMNS):
            i = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
            j = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
            row_mask = i < row_count
            column_mask = j < COLUMN_COUNT
            sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
            if TERM == MULTIPLY:
                for first_inner in range(0, inner_count, BLOCK_INNER):
                    k = first_inner + tl.arange(0, BLOCK_INNER)
                    left_block = _load_block(left, i, k[None, :], row_mask & (k[None, :] < inner_count))
                    right_block = _load_block(right, k[:, None], j, (k[:, None] < inner_count) & column_mask)
                    sums = tl.dot(left_block, right_block, sums, input_precision="tf32x3")
            else:
                if TERM == SIGN_GRAD:
                    center_block = tl.load(centers + i * COLUMN_COUNT + j, row_mask & column_mask, 0.0)
                for inner in range(inner_count):
                    left_column = _load_block(left, i, inner, row_mask)
                    right_row = _load_block(right, inner, j, column_mask)
                    if TERM == ABS_DIFF:
                        sums += tl.abs(left_column - right_row)
                    else:
                        sums += multiply_by_sign(left_column, center_block - right_row)
            tl.store(output + i * COLUMN_COUNT + j, sums, row_mask & column_mask)
