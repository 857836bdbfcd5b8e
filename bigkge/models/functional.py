"""Operations on vectors, whose leading dimensions broadcast. An argument of type `Array` may be a numpy array.

`einsum` reduces each product to one matmul, without expanding an operand.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor

type Array = Any  # a torch tensor or a numpy array


def get_array_module(values: Array) -> Any:
    """Return numpy or torch. Where both have a function, torch also accepts numpy's `axis` and `keepdims`."""
    return np if isinstance(values, np.ndarray | np.generic) else torch


def unstack_vectors(stack: Array) -> Sequence[Array]:
    """Return the n vectors (..., dim) of `stack` (..., n, dim)."""
    return np.unstack(stack, axis=-2) if isinstance(stack, np.ndarray) else stack.unbind(-2)


def split_axis(values: Array, sizes: list[int], axis: int) -> Sequence[Array]:
    """Return consecutive slices of `values` along `axis`, whose length is the sum of `sizes`."""
    if isinstance(values, np.ndarray):
        return np.split(values, np.cumsum(sizes[:-1]), axis)
    return values.split(sizes, axis)


def split_complex(values: Array) -> Sequence[Array]:
    """Return the real parts and the imaginary parts, each (..., dim / 2), of complex vectors (..., dim)."""
    return split_axis(values, [values.shape[-1] // 2] * 2, -1)


def dot(left: Array, right: Array) -> Array:
    """Return the dot products (...) of vectors (..., dim)."""
    if isinstance(left, np.ndarray):
        return np.einsum("...i,...i->...", left, right)
    if left.shape == right.shape:  # a batched matmul with 1 x 1 results is much slower
        return (left * right).sum(-1)
    return torch.einsum("...i,...i->...", left, right)


def compute_norms(values: Array, order: int) -> Array:
    """Return the L1 or L2 norms (...) of vectors (..., dim)."""
    if isinstance(values, np.ndarray) and order == 2:  # three times as fast as numpy's `vector_norm`
        return np.sqrt(dot(values, values))
    return get_array_module(values).linalg.vector_norm(values, ord=order, axis=-1)


def matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    """Return the products (..., row_count) of matrices (..., row_count, dim) and vectors (..., dim)."""
    return torch.einsum("...ij,...j->...i", matrix, vector)


def vecmat(vector: Tensor, matrix: Tensor) -> Tensor:
    """Return the products (..., dim) of vectors (..., row_count) and matrices (..., row_count, dim)."""
    return torch.einsum("...ij,...i->...j", matrix, vector)


def bilinear(head: Tensor, matrices: Tensor, tail: Tensor) -> Tensor:
    """Return h' W t, of shape (..., slice_count), for each W in `matrices` (..., slice_count, dim, dim)."""
    head_count = torch.broadcast_shapes(head.shape[:-1], matrices.shape[:-3]).numel()
    tail_count = torch.broadcast_shapes(tail.shape[:-1], matrices.shape[:-3]).numel()
    # The matrix products dominate the cost, so they are applied to the side with fewer vectors.
    if head_count <= tail_count:
        return dot(torch.einsum("...sij,...i->...sj", matrices, head), tail[..., None, :])
    return dot(torch.einsum("...sij,...j->...si", matrices, tail), head[..., None, :])


def multiply_complex(left: Array, right: Array, sign: int = 1) -> Array:
    """Return left * right if `sign` is 1, and left * conj(right) if it is -1. Real parts precede imaginary parts."""
    left_real, left_imag = split_complex(left)
    right_real, right_imag = split_complex(right)
    right_imag = sign * right_imag
    real = left_real * right_real - left_imag * right_imag
    imag = left_real * right_imag + left_imag * right_real
    return get_array_module(real).concatenate([real, imag], -1)


def compute_moduli(values: Array) -> Array:
    """Return the moduli (..., dim / 2) of complex vectors (..., dim). The gradient at zero is zero."""
    real, imag = split_complex(values)
    module = get_array_module(values)
    squared_moduli = module.square(real) + module.square(imag)
    return module.sqrt(squared_moduli.clip(min=module.finfo(values.dtype).tiny))


def get_sides(direction: int) -> tuple[str, str]:
    """Return the anchor's and the candidate's side of a triple, as they occur in parameter names."""
    return ("left", "right") if direction > 0 else ("right", "left")
