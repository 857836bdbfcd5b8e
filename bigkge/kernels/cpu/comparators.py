"""The distance of a triple under a translational model, and its gradient.

The residual is r = x - (w.x) w + direction * d, with x = anchor - target, the relation's translation d and its normal
w. A model without a normal omits that term.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import L1, L2, KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import LANES, Float32, Pointer, absolute, load, multiply_by_sign, reduce_sum, store, zeros
from bigkge.kernels.cpu.vector_ops import EPSILON_FP32, TWO, ZERO, dot, get_normal


class TripleRows(NamedTuple):
    anchor: Pointer
    target: Pointer
    relation: Pointer
    direction: Float32


class TripleGradients(NamedTuple):
    anchor: Pointer
    target: Pointer  # holds the residual, then the residual's gradient, and finally the target's gradient
    relation: Pointer


@jit_inline
def compute_distance(config: KernelConfig, triple: TripleRows, residual: Pointer) -> tuple[Float32, Float32]:
    """Store r in `residual`. Return its distance from zero, and w.x."""
    normal = get_normal(config, triple.relation)
    normal_dot_x = ZERO
    if config.vectors_per_relation == 2:
        sums = zeros(LANES)
        for k in range(0, config.padded_dim, LANES):
            sums = sums + (load(triple.anchor, k) - load(triple.target, k)) * load(normal, k)
        normal_dot_x = reduce_sum(sums)
    sums = zeros(LANES)
    for k in range(0, config.padded_dim, LANES):
        r = load(triple.anchor, k) - load(triple.target, k) + load(triple.relation, k) * triple.direction
        if config.vectors_per_relation == 2:
            r = r - load(normal, k) * normal_dot_x
        store(residual, k, r)
        sums = sums + (absolute(r) if config.distance == L1 else r * r)
    distance = np.sqrt(reduce_sum(sums)) if config.distance == L2 else reduce_sum(sums)
    return distance, normal_dot_x


@jit_inline
def compute_norm(config: KernelConfig, row: Pointer, residual: Pointer) -> Float32:
    """Copy `row` to `residual`, and return its distance from zero."""
    sums = zeros(LANES)
    for k in range(0, config.padded_dim, LANES):
        r = load(row, k)
        store(residual, k, r)
        sums = sums + (absolute(r) if config.distance == L1 else r * r)
    return np.sqrt(reduce_sum(sums)) if config.distance == L2 else reduce_sum(sums)


@jit_inline
def compute_distance_grad(config: KernelConfig, residual: Pointer, distance: Float32, weight: Float32) -> None:
    """Replace `residual` by the gradient of weight * distance with respect to it."""
    factor = weight / max(distance, EPSILON_FP32) if config.distance == L2 else weight * TWO
    for k in range(0, config.padded_dim, LANES):
        r = load(residual, k)
        store(residual, k, multiply_by_sign(weight, r) if config.distance == L1 else r * factor)


@jit_inline
def backpropagate_residual(
    config: KernelConfig, triple: TripleRows, normal_dot_x: Float32, gradients: TripleGradients
) -> None:
    """Backpropagate the residual's gradient, which is in `gradients.target`, to the triple's rows.

    It adds to `gradients.anchor` and `gradients.relation`, and overwrites `gradients.target`.
    """
    normal = get_normal(config, triple.relation)
    normal_grad = get_normal(config, gradients.relation)
    normal_dot_grad = dot(config, gradients.target, normal) if config.vectors_per_relation == 2 else ZERO
    for k in range(0, config.padded_dim, LANES):
        grad = load(gradients.target, k)
        store(gradients.relation, k, load(gradients.relation, k) + grad * triple.direction)
        if config.vectors_per_relation == 2:
            partial_sum = load(normal_grad, k) - grad * normal_dot_x
            x = load(triple.anchor, k) - load(triple.target, k)
            store(normal_grad, k, partial_sum - x * normal_dot_grad)
            grad = grad - load(normal, k) * normal_dot_grad
        store(gradients.anchor, k, load(gradients.anchor, k) + grad)
        store(gradients.target, k, grad * -1)
