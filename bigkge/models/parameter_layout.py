"""The packing of named parameters into a stack of vectors (..., vector_count, dim).

Parameters are stored in the order of their declaration. Each is flattened and padded with zeros to a multiple of `dim`.
"""

from collections.abc import Mapping
from math import prod

import numpy as np

from bigkge.models.functional import Array, split_axis
from bigkge.utils.partitioning import ceil_div

# The axis names of each parameter, such as {"left": "slice dim"}. The axis "slice" has length `slice_count`,
# "complex_dim" has length dim / 2, and every other axis has length `dim`.
ParameterAxes = dict[str, str]


class ParameterLayout:
    def __init__(self, parameter_axes: ParameterAxes, dim: int, slice_count: int) -> None:
        self._dim = dim
        axis_lengths = {"slice": slice_count, "complex_dim": dim // 2}
        self._shapes = {
            name: [axis_lengths.get(axis, dim) for axis in axes.split()] for name, axes in parameter_axes.items()
        }
        self._vector_counts = [ceil_div(prod(shape), dim) for shape in self._shapes.values()]
        self.vector_count = sum(self._vector_counts)

    def unpack_parameters(self, packed: Array) -> dict[str, Array]:
        """Return each parameter (..., *shape) of `packed` (..., at least vector_count, dim)."""
        unused_count = packed.shape[-2] - self.vector_count
        *blocks, _ = split_axis(packed, [*self._vector_counts, unused_count], -2)
        leading_shape = packed.shape[:-2]
        parameters = {}
        for (name, shape), block in zip(self._shapes.items(), blocks, strict=True):
            values = block.reshape(*leading_shape, block.shape[-2] * block.shape[-1])
            if values.shape[-1] != prod(shape):  # a redundant slice would cost a copy in the backward pass
                values = values[..., : prod(shape)]
            parameters[name] = values.reshape(*leading_shape, *shape)
        return parameters

    def pack_parameters(self, parameters: Mapping[str, np.ndarray], stack_count: int, stack_size: int) -> np.ndarray:
        """Return (stack_count, stack_size, dim), with stack_size >= vector_count. Unused values are zero."""
        dtype = np.result_type(np.float32, *(parameters[name] for name in self._shapes))
        packed = np.zeros((stack_count, stack_size * self._dim), dtype)
        start = 0
        for (name, shape), vector_count in zip(self._shapes.items(), self._vector_counts, strict=True):
            packed[:, start : start + prod(shape)] = parameters[name].reshape(stack_count, prod(shape))
            start += vector_count * self._dim
        return packed.reshape(stack_count, stack_size, self._dim)
