"""Decorators that compile the CPU kernels with numba, and cache them on disk."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from llvmlite import binding
from numba.extending import register_jitable

CPU_FEATURES: str = (
    binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
_JIT_OPTIONS = {"fastmath": True, "nogil": True, "error_model": "numpy", "_nrt": False}
_PACKAGE_DIRECTORY = Path(__file__).parent
_SOURCE_PATHS = [_PACKAGE_DIRECTORY.parent / "config.py", *sorted(_PACKAGE_DIRECTORY.glob("*.py"))]
_SOURCE_BYTES = b"".join(path.read_bytes() for path in _SOURCE_PATHS)
_LOCK_PATH = Path(tempfile.gettempdir()) / f"bigkge-compiler-{os.getuid()}.lock"


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is inlined, so the kernel's constants fold into it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)(function)


def jit_stage(function: Callable[..., Any]) -> Any:
    """Mark a stage of a kernel. numba substitutes its body for the call, as if it were written there.

    LLVM optimizes a `jit_inline` function on its own first, which can change how fast-math reorders its callees' sums.
    """
    return numba.njit(inline="always", no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)(function)


def jit_portable(function: Callable[..., Any]) -> Any:
    """Inline a function into kernels, and leave it callable from Python, uncompiled, on arrays or tensors."""
    return register_jitable(forceinline=True, **_JIT_OPTIONS)(function)


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that releases the GIL, allocates nothing and is cached on disk.

    `function` may close over constants that have a stable `repr`. The compiled code assumes that no value is NaN.
    """
    # numba names its cache files after the function, and does not detect edits to inlined functions in other files.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    digest = hashlib.sha256(_SOURCE_BYTES + repr((constants, CPU_FEATURES)).encode()).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:16]}"
    dispatcher = numba.njit(no_cfunc_wrapper=True, **_JIT_OPTIONS)(function)
    with suppress(RuntimeError):  # in a container, the package and the home directory may both be read-only
        dispatcher.enable_caching()
    compile_or_load = dispatcher.compile

    def compile_under_lock(signature: Any) -> Any:
        # The first rank on a host compiles, and the others then load its result from the cache.
        with FileLock(_LOCK_PATH, is_singleton=True):
            return compile_or_load(signature)

    dispatcher.compile = compile_under_lock
    return dispatcher
