"""The built-in query transforms, forward and backward. `Model.transform_query` defines each in torch.

A query is two vectors: the query vector q, then the parameter c of the candidate transform. `direction` is 1 where the
candidates are tails and -1 where they are heads. The loops are scalar, because the imaginary parts of a complex vector
need not be aligned; LLVM vectorizes them.
"""

from typing import Any, NamedTuple

import numpy as np

from bigkge.kernels.config import (
    COMPLEX_PRODUCT,
    ELEMENTWISE_PRODUCT,
    PAIRED_PRODUCT,
    PROJECTED_TRANSLATION,
    ROTATION,
    TRANSLATION_TRANSFORMS,
    KernelConfig,
)
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import Pointer, offset_pointer
from bigkge.kernels.cpu.vector_ops import ONE, TWO, add_scaled, dot, store_scaled

FULL_TURN = np.float32(2 * np.pi)
# The Taylor coefficients of sin(x) / x and of cos(x) in x^2, highest first. The error is below 1e-7 for |x| <= pi / 2.
SINE_SERIES = tuple(np.float32(value) for value in (-1 / 39916800, 1 / 362880, -1 / 5040, 1 / 120, -1 / 6, 1))
COSINE_SERIES = tuple(
    np.float32(value) for value in (1 / 479001600, -1 / 3628800, 1 / 40320, -1 / 720, 1 / 24, -0.5, 1)
)


class QueryInputs(NamedTuple):
    """Pointers to an anchor and a relation, or to their gradients."""

    anchor: Pointer
    relation: Pointer


@jit_inline
def _evaluate_polynomial(coefficients: Any, x: Any) -> Any:
    value = np.float32(0)
    for index in range(len(coefficients)):
        value = value * x + coefficients[index]
    return value


@jit_inline
def _compute_rotation(config: KernelConfig, phases: Pointer, rotation: Pointer) -> None:
    """Store the complex vector exp(i phases), by the double-angle formulas. LLVM cannot vectorize `np.sin`."""
    half = config.dim // 2
    for k in range(half):
        half_angle = (phases[k] - FULL_TURN * np.rint(phases[k] / FULL_TURN)) / TWO
        sine = half_angle * _evaluate_polynomial(SINE_SERIES, half_angle * half_angle)
        cosine = _evaluate_polynomial(COSINE_SERIES, half_angle * half_angle)
        rotation[k] = ONE - TWO * sine * sine
        rotation[half + k] = TWO * sine * cosine


@jit_inline
def _add_complex_product(config: KernelConfig, out: Pointer, left: Pointer, right: Pointer, sign: Any) -> None:
    """out += left right if `sign` is 1, and out += left conj(right) if it is -1."""
    half = config.dim // 2
    for k in range(half):
        left_real = left[k]
        left_imag = left[half + k]
        right_real = right[k]
        right_imag = sign * right[half + k]
        out[k] += left_real * right_real - left_imag * right_imag
        out[half + k] += left_real * right_imag + left_imag * right_real


@jit_inline
def _add_product(config: KernelConfig, out: Pointer, left: Pointer, right: Pointer) -> None:
    for k in range(config.padded_dim):
        out[k] += left[k] * right[k]


@jit_inline
def _get_pair_offsets(config: KernelConfig, direction: Any) -> tuple[int, int]:
    """Return the offsets in a relation of the anchor's scale and of the candidate's."""
    anchor_offset = 0 if direction > 0 else config.padded_dim
    return anchor_offset, config.padded_dim - anchor_offset


@jit_inline
def add_query(config: KernelConfig, inputs: QueryInputs, direction: Any, query: Pointer) -> None:
    """Add the transform of `inputs` to `query`. A rotation keeps exp(i phases) in place of the unused c."""
    anchor = inputs.anchor
    relation = inputs.relation
    parameter = offset_pointer(query, config.padded_dim)
    if config.query_transform in TRANSLATION_TRANSFORMS:
        add_scaled(config, query, anchor, ONE)
        add_scaled(config, query, relation, direction)
    if config.query_transform == PROJECTED_TRANSLATION:
        normal = offset_pointer(relation, config.padded_dim)
        add_scaled(config, query, normal, -dot(config, normal, anchor))
        store_scaled(config, parameter, normal, ONE)
    if config.query_transform == ELEMENTWISE_PRODUCT:
        _add_product(config, query, anchor, relation)
    if config.query_transform == COMPLEX_PRODUCT:
        _add_complex_product(config, query, anchor, relation, direction)
    if config.query_transform == ROTATION:
        _compute_rotation(config, relation, parameter)
        _add_complex_product(config, query, anchor, parameter, direction)
    if config.query_transform == PAIRED_PRODUCT:
        anchor_offset, candidate_offset = _get_pair_offsets(config, direction)
        _add_product(config, query, anchor, offset_pointer(relation, anchor_offset))
        store_scaled(config, parameter, offset_pointer(relation, candidate_offset), ONE)


@jit_inline
def backpropagate_query(
    config: KernelConfig,
    inputs: QueryInputs,
    direction: Any,
    query: Pointer,
    query_grad: Pointer,
    input_grads: QueryInputs,
) -> None:
    """Add to `input_grads` the gradients that follow from `query_grad`. `query` is the result of `add_query`."""
    anchor = inputs.anchor
    relation = inputs.relation
    parameter = offset_pointer(query, config.padded_dim)
    parameter_grad = offset_pointer(query_grad, config.padded_dim)
    if config.query_transform in TRANSLATION_TRANSFORMS:
        add_scaled(config, input_grads.anchor, query_grad, ONE)
        add_scaled(config, input_grads.relation, query_grad, direction)
    if config.query_transform == PROJECTED_TRANSLATION:
        normal_grad = offset_pointer(input_grads.relation, config.padded_dim)
        normal_dot_grad = dot(config, parameter, query_grad)
        add_scaled(config, input_grads.anchor, parameter, -normal_dot_grad)
        add_scaled(config, normal_grad, parameter_grad, ONE)
        add_scaled(config, normal_grad, query_grad, -dot(config, parameter, anchor))
        add_scaled(config, normal_grad, anchor, -normal_dot_grad)
    if config.query_transform == ELEMENTWISE_PRODUCT:
        _add_product(config, input_grads.anchor, query_grad, relation)
        _add_product(config, input_grads.relation, query_grad, anchor)
    if config.query_transform == COMPLEX_PRODUCT:
        _add_complex_product(config, input_grads.anchor, query_grad, relation, -direction)
        if direction > 0:
            _add_complex_product(config, input_grads.relation, query_grad, anchor, -ONE)
        else:
            _add_complex_product(config, input_grads.relation, anchor, query_grad, -ONE)
    if config.query_transform == ROTATION:
        _add_complex_product(config, input_grads.anchor, query_grad, parameter, -direction)
        half = config.dim // 2
        for k in range(half):  # d q / d phase = i direction q
            input_grads.relation[k] += direction * (query_grad[half + k] * query[k] - query_grad[k] * query[half + k])
    if config.query_transform == PAIRED_PRODUCT:
        anchor_offset, candidate_offset = _get_pair_offsets(config, direction)
        _add_product(config, input_grads.anchor, query_grad, offset_pointer(relation, anchor_offset))
        _add_product(config, offset_pointer(input_grads.relation, anchor_offset), query_grad, anchor)
        add_scaled(config, offset_pointer(input_grads.relation, candidate_offset), parameter_grad, ONE)
