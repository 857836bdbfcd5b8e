"""SGD and Adagrad. Under row-wise Adagrad, a step updates the state for all its gradients before it applies any."""

import numpy as np

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import LANES, Float32, Pointer, load, offset_pointer, sqrt, store
from bigkge.kernels.cpu.structures import TableArrays
from bigkge.kernels.cpu.vector_ops import EPSILON_FP32, add_scaled, dot, get_row


@jit_inline
def update_adagrad_state(config: KernelConfig, table: TableArrays, index: int, gradient: Pointer) -> float:
    """Add the mean square of `gradient` to the state of row `index`, and return that mean square (0 under SGD)."""
    if not config.use_adagrad:
        return 0.0
    mean_square = dot(config, gradient, gradient) * np.float32(1 / config.dim)
    offset_pointer(table.optimizer_state, 0)[index] += mean_square
    return mean_square


@jit_inline
def apply_update(
    config: KernelConfig, table: TableArrays, index: int, gradient: Pointer, mean_square: float, learning_rate: Float32
) -> None:
    """Subtract the scaled `gradient` from row `index`. `mean_square` is the result of `update_adagrad_state`."""
    step_size = learning_rate
    if config.use_adagrad:
        # Another thread may have overwritten this gradient's contribution to the state. The maximum bounds the step.
        state = max(offset_pointer(table.optimizer_state, 0)[index], np.float32(mean_square))
        step_size = learning_rate / np.sqrt(state + EPSILON_FP32)
    add_scaled(config, get_row(config, table.values, index), gradient, -step_size)


@jit_inline
def apply_elementwise_update(
    config: KernelConfig, table: TableArrays, index: int, gradient: Pointer, learning_rate: Float32
) -> None:
    """Take one step of element-wise Adagrad on row `index`."""
    values = get_row(config, table.values, index)
    state = get_row(config, table.optimizer_state, index)
    for k in range(0, config.padded_dim, LANES):
        grad = load(gradient, k)
        squared_sum = load(state, k) + grad * grad
        store(state, k, squared_sum)
        store(values, k, load(values, k) - grad * learning_rate / sqrt(squared_sum + EPSILON_FP32))
