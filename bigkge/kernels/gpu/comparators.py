"""The distance of the translational models, and its gradients, on tiles of rows.

For a difference x of two entities, a translation d and a unit normal w, the residual is x - (w.x) w + d. A model with
one vector for each relation has no projection: w = 0. `translation` is always multiplied by the triple's direction.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels import config as kernel_config
from bigkge.kernels.gpu.vector_ops import EPSILON, dot, multiply_by_sign

L1 = constexpr(kernel_config.L1)
L2 = constexpr(kernel_config.L2)


@triton.jit
def compute_residual(config: constexpr, difference: tensor, translation: tensor, normal: tensor) -> tensor:
    residual = difference + translation
    if config.vectors_per_relation == 2:
        residual -= dot(difference, normal) * normal
    return residual


@triton.jit
def compute_distance(config: constexpr, residual: tensor) -> tensor:
    if config.distance == L1:
        distance = tl.sum(tl.abs(residual), 1, keep_dims=True)
    elif config.distance == L2:
        distance = tl.sqrt(dot(residual, residual))
    else:
        distance = dot(residual, residual)
    return distance


@triton.jit
def compute_distance_grad(config: constexpr, residual: tensor, distance: tensor, weight: tensor) -> tensor:
    """Return the gradient of weight * distance with respect to the residual."""
    if config.distance == L1:
        residual_grad = multiply_by_sign(weight, residual)
    elif config.distance == L2:
        residual_grad = residual * (weight / tl.maximum(distance, EPSILON))
    else:
        residual_grad = residual * (weight * 2)
    return residual_grad


@triton.jit
def backpropagate_residual(
    config: constexpr, difference: tensor, normal: tensor, residual_grad: tensor
) -> tuple[tensor, tensor]:
    """Return the gradients of the difference and of the normal. The translation's is `residual_grad` itself."""
    if config.vectors_per_relation == 2:
        normal_dot_grad = dot(residual_grad, normal)
        difference_grad = residual_grad - normal * normal_dot_grad
        normal_grad = -(residual_grad * dot(difference, normal) + difference * normal_dot_grad)
    else:
        difference_grad = residual_grad
        normal_grad = tl.zeros_like(normal)
    return difference_grad, normal_grad
