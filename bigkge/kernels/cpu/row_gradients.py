"""The gradients of the rows that one chunk uses, and the optimizer step that applies them."""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.optimizer import apply_elementwise_update, apply_update, update_adagrad_state
from bigkge.kernels.cpu.simd import Float32, Pointer
from bigkge.kernels.cpu.structures import TableArrays, allocate_aligned
from bigkge.kernels.cpu.vector_ops import ONE, add_scaled, fill_zeros, get_row, normalize_row, prefetch_row

EMPTY_SLOT = -1
PREFETCH_DISTANCE = 2


class RowGradients(NamedTuple):
    """One gradient for each use of a row. Between chunks, all gradients are zero and none is active."""

    ids: np.ndarray  # (use_count,) int32: the row of each use, as a flat index of vectors
    values: np.ndarray  # (use_count, padded_dim)
    is_active: np.ndarray  # (use_count,) bool: whether the use has a gradient
    active_uses: np.ndarray  # (use_count,) int32 workspace
    mean_squares: np.ndarray  # (use_count,) workspace of row-wise Adagrad
    hash_table: np.ndarray  # int32 workspace, whose length is a power of two: the first use of each row


def allocate_row_gradients(config: KernelConfig, use_count: int) -> RowGradients:
    return RowGradients(
        ids=np.zeros(use_count, np.int32),
        values=allocate_aligned(use_count, config.padded_dim),
        is_active=np.zeros(use_count, bool),
        active_uses=np.zeros(use_count, np.int32),
        mean_squares=np.zeros(use_count, np.float32),
        hash_table=np.zeros(2 << use_count.bit_length(), np.int32),
    )


@jit_inline
def activate_gradient(config: KernelConfig, grads: RowGradients, use: int) -> Pointer:
    """Return the gradient of `use`, to be added to."""
    grads.is_active[use] = True
    return get_row(config, grads.values, use)


@jit_inline
def _find_first_use(grads: RowGradients, use: int) -> int:
    """Return the first use of the same row that was passed to this function since the hash table was cleared."""
    mask = len(grads.hash_table) - 1
    slot = (grads.ids[use] * 0x9E3779B1 >> 15) & mask
    while grads.hash_table[slot] != EMPTY_SLOT and grads.ids[grads.hash_table[slot]] != grads.ids[use]:
        slot = (slot + 1) & mask
    if grads.hash_table[slot] == EMPTY_SLOT:
        grads.hash_table[slot] = use
    return grads.hash_table[slot]


@jit_inline
def _list_active_uses(config: KernelConfig, grads: RowGradients) -> int:
    """Fill `grads.active_uses`, and return their count. Element-wise Adagrad sums a row's gradients into one use."""
    if config.use_elementwise_adagrad:
        grads.hash_table.fill(EMPTY_SLOT)
    active_count = 0
    for use in range(len(grads.ids)):
        if not grads.is_active[use]:
            continue
        grads.is_active[use] = False
        first_use = _find_first_use(grads, use) if config.use_elementwise_adagrad else use
        if first_use == use:
            grads.active_uses[active_count] = use
            active_count += 1
        else:
            gradient = get_row(config, grads.values, use)
            add_scaled(config, get_row(config, grads.values, first_use), gradient, ONE)
            fill_zeros(gradient, config.padded_dim)
    return active_count


@jit_inline
def apply_row_gradients(
    config: KernelConfig, table: TableArrays, grads: RowGradients, learning_rate: Float32, unit_period: int
) -> None:
    """Update `table` and reset `grads`. Then normalize each updated row that is the last of `unit_period`, if not 0."""
    active_count = _list_active_uses(config, grads)
    for n in range(active_count):
        use = grads.active_uses[n]
        grads.mean_squares[n] = update_adagrad_state(config, table, grads.ids[use], get_row(config, grads.values, use))

    for n in range(active_count):
        prefetch_row(config, table, grads.ids[grads.active_uses[min(n + PREFETCH_DISTANCE, active_count - 1)]])
        use = grads.active_uses[n]
        gradient = get_row(config, grads.values, use)
        if config.use_elementwise_adagrad:
            apply_elementwise_update(config, table, grads.ids[use], gradient, learning_rate)
        else:
            apply_update(config, table, grads.ids[use], gradient, grads.mean_squares[n], learning_rate)
        fill_zeros(gradient, config.padded_dim)

    if unit_period:
        for n in range(active_count):
            row_id = grads.ids[grads.active_uses[n]]
            if row_id % unit_period == unit_period - 1:
                normalize_row(config, get_row(config, table.values, row_id))
