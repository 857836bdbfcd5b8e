"""Wall-clock timing of function calls."""

import time
from collections.abc import Callable

import torch


def time_call[**Parameters, Result](
    function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> tuple[Result, float]:
    """Return the result of the call and its duration in seconds, including the CUDA kernels that it launched."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start_time


def measure_seconds[**Parameters](
    function: Callable[Parameters, object], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> float:
    """Return the duration of the call in seconds."""
    _, seconds = time_call(function, *args, **kwargs)
    return seconds
