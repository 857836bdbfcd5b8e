"""The distance between one query and one candidate, and its gradient. `Model.compare` defines it in torch.

A query is two vectors: the query vector q, then the parameter c of the candidate transform T. The distance is a norm of
the residual q - T(candidate), or minus the dot product of q and the candidate.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import COMPLEX_L1, DOT, PROJECTION, SCALING, KernelConfig
from bigkge.kernels.cpu.comparators import compute_distance_grad, compute_norm
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import LANES, Float32, Pointer, load, offset_pointer, store
from bigkge.kernels.cpu.vector_ops import EPSILON_FP32, ONE, ZERO, add_scaled, dot


class Pair(NamedTuple):
    """Pointers to a query and a candidate, or to their gradients."""

    query: Pointer
    candidate: Pointer


@jit_inline
def compute_modulus(config: KernelConfig, row: Pointer, index: int) -> Float32:
    """Return the modulus of coordinate `index` of a complex vector."""
    real = row[index]
    imag = row[config.dim // 2 + index]
    return np.sqrt(real * real + imag * imag)


@jit_inline
def compute_pair_distance(config: KernelConfig, pair: Pair, residual: Pointer) -> Float32:
    """Return the distance. It overwrites `residual` (padded_dim,)."""
    if config.distance == DOT:
        return -dot(config, pair.query, pair.candidate)
    parameter = offset_pointer(pair.query, config.padded_dim)
    for k in range(0, config.padded_dim, LANES):
        candidate = load(pair.candidate, k)
        if config.candidate_transform == SCALING:
            candidate = candidate * load(parameter, k)
        store(residual, k, load(pair.query, k) - candidate)
    if config.candidate_transform == PROJECTION:
        add_scaled(config, residual, parameter, dot(config, parameter, pair.candidate))
    if config.distance != COMPLEX_L1:
        return compute_norm(config, residual, residual)
    distance = ZERO
    for k in range(config.dim // 2):
        distance += compute_modulus(config, residual, k)
    return distance


@jit_inline
def backpropagate_pair(config: KernelConfig, pair: Pair, weight: Float32, grads: Pair, residual: Pointer) -> None:
    """Add the gradients of weight * distance to `grads`. It overwrites `residual` (padded_dim,)."""
    if config.distance == DOT:
        add_scaled(config, grads.query, pair.candidate, -weight)
        add_scaled(config, grads.candidate, pair.query, -weight)
        return

    distance = compute_pair_distance(config, pair, residual)
    if config.distance == COMPLEX_L1:
        for k in range(config.dim // 2):
            factor = weight / max(compute_modulus(config, residual, k), EPSILON_FP32)
            residual[k] *= factor
            residual[config.dim // 2 + k] *= factor
    else:
        compute_distance_grad(config, residual, distance, weight)
    residual_grad = residual
    add_scaled(config, grads.query, residual_grad, ONE)

    parameter = offset_pointer(pair.query, config.padded_dim)
    parameter_grad = offset_pointer(grads.query, config.padded_dim)
    if config.candidate_transform == SCALING:
        for k in range(0, config.padded_dim, LANES):
            store(grads.candidate, k, load(grads.candidate, k) - load(residual_grad, k) * load(parameter, k))
            store(parameter_grad, k, load(parameter_grad, k) - load(residual_grad, k) * load(pair.candidate, k))
        return
    add_scaled(config, grads.candidate, residual_grad, -ONE)
    if config.candidate_transform == PROJECTION:
        normal_dot_grad = dot(config, parameter, residual_grad)
        add_scaled(config, grads.candidate, parameter, normal_dot_grad)
        add_scaled(config, parameter_grad, residual_grad, dot(config, parameter, pair.candidate))
        add_scaled(config, parameter_grad, pair.candidate, normal_dot_grad)
