"""Returning freed memory to the operating system."""

import ctypes

import pyarrow as pa


def release_free_memory() -> None:
    """Release the free pages that Arrow's allocator and malloc retain. Call it after a stage with large temporaries."""
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
