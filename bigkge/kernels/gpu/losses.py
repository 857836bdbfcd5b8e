"""The losses over shared negatives, and the soft constraints of the margin loss, on tiles of triples."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels.gpu.vector_ops import EPSILON, dot

MASKED_DISTANCE = constexpr(1e18)  # of a negative that does not count: its exponential is zero


class Distances(NamedTuple):
    """The distances of a tile of triples, or the gradients of the loss with respect to them."""

    positive: tensor  # (triples, 1)
    negatives: tensor  # (triples, negatives)
    self_loop: tensor  # (triples, 1), of the anchor itself as a negative


@triton.jit
def _compute_softplus(logits: tensor) -> tuple[tensor, tensor]:
    """Return log(1 + exp(logits)) and its derivative, without overflow."""
    denominator = 1 + tl.exp(-tl.abs(logits))
    softplus = tl.maximum(logits, 0.0) + tl.log(denominator)
    return softplus, tl.exp(tl.minimum(logits, 0.0)) / denominator


@triton.jit
def compute_shared_negative_loss(
    config: constexpr,
    distances: Distances,
    self_loop_weight: tensor,
    triple_weight: tensor,
    valid_mask: tensor,
    temperature: tensor,
    margin: tensor,
) -> tuple[tensor, Distances]:
    """Return each triple's weighted loss, (triples, 1), and its gradients. Both are zero outside `valid_mask`.

    With the temperature T, the positive distance p and the negatives' distances n, let u = exp(-T n), times
    `self_loop_weight` for the self-loop. Then

        softmax loss = log(exp(-T p) + sum u) + T p
        sigmoid loss = softplus(T (p - margin)) + sum u softplus(T (margin - n)) / sum u

    The sigmoid loss treats the self-adversarial weights u as constants.
    """
    min_distance = tl.minimum(distances.self_loop, tl.min(distances.negatives, 1, keep_dims=True))
    if not config.use_sigmoid_loss:
        min_distance = tl.minimum(min_distance, distances.positive)
    exp_logits = tl.exp((min_distance - distances.negatives) * temperature)
    self_loop_exp_logit = self_loop_weight * tl.exp((min_distance - distances.self_loop) * temperature)
    negative_sum = tl.sum(exp_logits, 1, keep_dims=True) + self_loop_exp_logit

    # Each gradient is a numerator times temperature / normalizer.
    if config.use_sigmoid_loss:
        positive_loss, positive_derivative = _compute_softplus((distances.positive - margin) * temperature)
        negative_losses, negative_derivatives = _compute_softplus((margin - distances.negatives) * temperature)
        self_loop_loss, self_loop_derivative = _compute_softplus((margin - distances.self_loop) * temperature)
        normalizer = negative_sum
        loss = positive_loss + (dot(exp_logits, negative_losses) + self_loop_exp_logit * self_loop_loss) / normalizer
        numerators = Distances(
            positive=normalizer * positive_derivative,
            negatives=exp_logits * negative_derivatives,
            self_loop=self_loop_exp_logit * self_loop_derivative,
        )
    else:
        normalizer = tl.exp((min_distance - distances.positive) * temperature) + negative_sum
        loss = tl.log(normalizer) + (distances.positive - min_distance) * temperature
        numerators = Distances(positive=negative_sum, negatives=exp_logits, self_loop=self_loop_exp_logit)

    scale = tl.where(valid_mask[:, None], triple_weight * temperature / normalizer, 0.0)
    distance_grads = Distances(
        positive=scale * numerators.positive,
        negatives=numerators.negatives * -scale,
        self_loop=-scale * numerators.self_loop,
    )
    return tl.where(valid_mask[:, None], triple_weight * loss, 0.0), distance_grads


@triton.jit
def add_norm_penalty(entity: tensor, entity_grad: tensor, loss: tensor, penalty: tensor) -> tuple[tensor, tensor]:
    """Add penalty * max(0, |e|^2 - 1) for the entity e. Return the new `entity_grad` and `loss`."""
    excess = dot(entity, entity) - 1
    entity_grad += entity * tl.where(excess > 0, 2 * penalty, 0.0)
    return entity_grad, loss + penalty * tl.maximum(excess, 0.0)


@triton.jit
def compute_orthogonality_penalty(
    translation: tensor, normal: tensor, penalty: tensor, epsilon: tensor
) -> tuple[tensor, tensor, tensor]:
    """Return penalty * max(0, (w.d)^2 / |d|^2 - epsilon^2), and its gradients for the translation d and normal w."""
    normal_dot_translation = dot(normal, translation)
    ratio = normal_dot_translation / (dot(translation, translation) + EPSILON)
    excess = normal_dot_translation * ratio - epsilon * epsilon
    scale = tl.where(excess > 0, 2 * penalty * ratio, 0.0)
    translation_grad = (normal - translation * ratio) * scale
    normal_grad = translation * scale
    return penalty * tl.maximum(excess, 0.0), translation_grad, normal_grad
