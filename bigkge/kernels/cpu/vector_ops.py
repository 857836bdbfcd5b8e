"""Operations on rows. A row is a pointer to `config.padded_dim` floats."""

from typing import Any

import numpy as np

from bigkge.kernels.config import EPSILON, KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import LANES, Float32, Pointer, load, offset_pointer, prefetch, reduce_sum, store, zeros
from bigkge.kernels.cpu.structures import TableArrays

# Python's float literals would promote float32 expressions to float64.
ZERO = np.float32(0)
ONE = np.float32(1)
TWO = np.float32(2)
EPSILON_FP32 = np.float32(EPSILON)


@jit_inline
def get_row(config: KernelConfig, rows: Any, index: int) -> Pointer:
    """Return row `index` of an array of rows, or of a pointer to rows."""
    return offset_pointer(rows, index * config.padded_dim)


@jit_inline
def get_normal(config: KernelConfig, relation: Pointer) -> Pointer:
    """Return the second vector of a relation or of its gradient, which exists if `vectors_per_relation` is 2."""
    return offset_pointer(relation, config.padded_dim)


@jit_inline
def prefetch_vector(config: KernelConfig, rows: Any, index: int) -> None:
    for k in range(0, config.padded_dim, LANES):
        prefetch(offset_pointer(rows, index * config.padded_dim), k)


@jit_inline
def prefetch_row(config: KernelConfig, table: TableArrays, index: int) -> None:
    """Prefetch a row and its optimizer state."""
    prefetch_vector(config, table.values, index)
    if config.use_elementwise_adagrad:
        prefetch_vector(config, table.optimizer_state, index)
    if config.use_adagrad:
        prefetch(offset_pointer(table.optimizer_state, 0), index)


@jit_inline
def dot(config: KernelConfig, left: Pointer, right: Pointer) -> Float32:
    sums = zeros(LANES)
    for k in range(0, config.padded_dim, LANES):
        sums = sums + load(left, k) * load(right, k)
    return reduce_sum(sums)


@jit_inline
def fill_zeros(out: Pointer, length: int) -> None:
    for k in range(0, length, LANES):
        store(out, k, zeros(LANES))


@jit_inline
def store_scaled(config: KernelConfig, out: Pointer, row: Pointer, factor: Float32) -> None:
    """out = factor * row"""
    for k in range(0, config.padded_dim, LANES):
        store(out, k, load(row, k) * factor)


@jit_inline
def add_scaled(config: KernelConfig, out: Pointer, row: Pointer, factor: Float32) -> None:
    """out += factor * row"""
    for k in range(0, config.padded_dim, LANES):
        store(out, k, load(out, k) + load(row, k) * factor)


@jit_inline
def normalize_row(config: KernelConfig, row: Pointer) -> None:
    squared_norm = max(dot(config, row, row), EPSILON_FP32 * EPSILON_FP32)
    store_scaled(config, row, row, ONE / np.sqrt(squared_norm))
