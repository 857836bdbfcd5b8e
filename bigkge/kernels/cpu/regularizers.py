"""The N3 regularizer of one row. `Model.compute_n3` defines it in torch."""

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.pair_distance import compute_modulus
from bigkge.kernels.cpu.simd import Float32, Pointer
from bigkge.kernels.cpu.vector_ops import ONE, TWO, ZERO


@jit_inline
def backpropagate_n3(config: KernelConfig, row: Pointer, weight: Float32, gradient: Pointer) -> Float32:
    """Return weight * sum(|z|^3) over the real or complex coordinates z of `row`, and add its gradient."""
    grad_factor = weight * (ONE + TWO)
    cube_sum = ZERO
    if config.is_complex:
        half = config.dim // 2
        for k in range(half):
            modulus = compute_modulus(config, row, k)
            cube_sum += modulus * modulus * modulus
            gradient[k] += grad_factor * modulus * row[k]
            gradient[half + k] += grad_factor * modulus * row[half + k]
    else:
        for k in range(config.padded_dim):
            modulus = abs(row[k])
            cube_sum += modulus * modulus * modulus
            gradient[k] += grad_factor * modulus * row[k]
    return weight * cube_sum
