"""The CPU kernel of filtered ranking: it counts the known targets that outrank a query's own."""

import numpy as np

from bigkge.kernels.cpu.jit import jit_kernel


@jit_kernel
def count_below(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray, limits: np.ndarray, counts: np.ndarray
) -> None:
    """Set counts[i, j] to the number of values[starts[i] : stops[i]] below limits[i, j], for j = 0 and 1."""
    for i in range(len(starts)):
        segment = values[starts[i] : stops[i]]
        first_count = 0
        second_count = 0
        for k in range(len(segment)):
            first_count += segment[k] < limits[i, 0]
            second_count += segment[k] < limits[i, 1]
        counts[i, 0] = first_count
        counts[i, 1] = second_count
