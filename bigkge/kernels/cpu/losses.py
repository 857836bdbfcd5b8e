"""The softmax and sigmoid losses of one triple over shared negatives. `bigkge.training.losses` defines them."""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import (
    LANES,
    Float32,
    Pointer,
    Vector,
    absolute,
    exp,
    load,
    maximum,
    reduce_sum,
    store,
    zeros,
)
from bigkge.kernels.cpu.vector_ops import ZERO

MASKED_DISTANCE = np.float32(1e18)  # of a negative that is excluded from the loss


class TripleDistances(NamedTuple):
    positive: Float32
    self_loop: Float32
    self_loop_weight: Float32
    negatives: Pointer  # to negative_count distances
    min_negative: Float32


class TripleLoss(NamedTuple):
    """A loss, and its derivatives with respect to the distances."""

    value: Float32
    positive_grad: Float32
    self_loop_grad: Float32
    negative_grad_factor: Float32  # the derivative for negative j is this factor times exp_logits[j]


@jit_inline
def scale_loss(loss: TripleLoss, weight: Float32) -> TripleLoss:
    return TripleLoss(
        value=weight * loss.value,
        positive_grad=weight * loss.positive_grad,
        self_loop_grad=weight * loss.self_loop_grad,
        negative_grad_factor=weight * loss.negative_grad_factor,
    )


@jit_inline
def _compute_exp_logits(
    negative_count: int, distances: TripleDistances, shift: Float32, temperature: Float32, exp_logits: Pointer
) -> tuple[Float32, Float32]:
    """Store exp(temperature * (shift - distance)) for each negative.

    Return the same quantity for the self-loop, times its weight, and the sum over the negatives and the self-loop.
    """
    sums = zeros(LANES)
    for j in range(0, negative_count, LANES):
        store(exp_logits, j, exp((load(distances.negatives, j) - shift) * -temperature))
        sums = sums + load(exp_logits, j)
    self_loop_exp = ZERO
    if distances.self_loop < MASKED_DISTANCE:
        self_loop_exp = distances.self_loop_weight * np.exp((shift - distances.self_loop) * temperature)
    return self_loop_exp, reduce_sum(sums) + self_loop_exp


@jit_inline
def compute_softmax_loss(
    negative_count: int, distances: TripleDistances, temperature: Float32, exp_logits: Pointer
) -> TripleLoss:
    """Return the cross-entropy of the positive. It overwrites `exp_logits` (negative_count,)."""
    shift = min(distances.min_negative, distances.self_loop, distances.positive)
    self_loop_exp, negative_sum = _compute_exp_logits(negative_count, distances, shift, temperature, exp_logits)
    normalizer = np.exp((shift - distances.positive) * temperature) + negative_sum
    factor = temperature / normalizer
    return TripleLoss(
        value=np.log(normalizer) + (distances.positive - shift) * temperature,
        positive_grad=factor * negative_sum,
        self_loop_grad=-factor * self_loop_exp,
        negative_grad_factor=-factor,
    )


@jit_inline
def _compute_softplus(z: Vector) -> tuple[Vector, Vector]:
    """Return softplus(z) = log(1 + e^z) and its derivative, sigmoid(z).

    softplus(z) = max(z, 0) + 2 atanh(x), with x = e^-|z| / (e^-|z| + 2). The atanh is computed by its Taylor series.
    """
    exp_term = exp(absolute(z) * -1)
    x = exp_term / (exp_term + 2)
    square = x * x
    series = ((((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2) * x
    return maximum(z, 0) + series, exp(maximum(z * -1, 0) * -1) / (exp_term + 1)


@jit_inline
def compute_sigmoid_loss(
    negative_count: int, distances: TripleDistances, temperature: Float32, exp_logits: Pointer, margin: Float32
) -> TripleLoss:
    """Return the self-adversarial loss. It overwrites `exp_logits` (negative_count,)."""
    shift = min(distances.min_negative, distances.self_loop)
    self_loop_exp, normalizer = _compute_exp_logits(negative_count, distances, shift, temperature, exp_logits)
    weighted_losses = zeros(LANES)
    for j in range(0, negative_count, LANES):
        losses, derivatives = _compute_softplus((load(distances.negatives, j) - margin) * -temperature)
        weighted_losses = weighted_losses + losses * load(exp_logits, j)
        store(exp_logits, j, derivatives * load(exp_logits, j))

    # These are vectors of length 1, which `reduce_sum` converts to scalars.
    positive_loss, positive_derivative = _compute_softplus(zeros(1) + (distances.positive - margin) * temperature)
    self_loop_loss, self_loop_derivative = _compute_softplus(zeros(1) + (margin - distances.self_loop) * temperature)
    factor = temperature / normalizer
    positive_term = reduce_sum(positive_loss)
    negative_term = (reduce_sum(weighted_losses) + reduce_sum(self_loop_loss) * self_loop_exp) / normalizer
    return TripleLoss(
        value=positive_term + negative_term,
        positive_grad=temperature * reduce_sum(positive_derivative),
        self_loop_grad=-factor * self_loop_exp * reduce_sum(self_loop_derivative),
        negative_grad_factor=-factor,
    )
