"""Whether the Triton kernels can run on this host."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
lazy import triton

MIN_COMPUTE_CAPABILITY = (8, 0)  # for TF32 and bfloat16 on the tensor cores


def has_bfloat16_tensor_cores(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY


@cache
def is_triton_usable(device: torch.device) -> bool:
    """Return whether Triton can compile for a GPU. If it cannot, print why, once for each host."""
    reason = _find_failure_reason(device)
    if reason and not device.index:
        print(f"Using torch instead of the faster Triton kernels, since {reason}", file=sys.stderr, flush=True)
    return not reason


def _find_failure_reason(device: torch.device) -> str:
    if not has_bfloat16_tensor_cores(device):
        major, minor = torch.cuda.get_device_capability(device)
        return f"the GPU has compute capability {major}.{minor}, and they need {MIN_COMPUTE_CAPABILITY[0]}.0."
    try:
        cache_directory = Path(triton.knobs.cache.dir)
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
    except OSError as error:
        return f"Triton's cache {cache_directory} is not writable ({error.strerror}): set TRITON_CACHE_DIR."
    try:
        triton.runtime.driver.active.get_current_target()  # builds the driver's C module, unless that is cached
    except (AssertionError, ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        summary = "the compiler failed" if isinstance(error, subprocess.CalledProcessError) else str(error)
        return f"Triton cannot build its driver, which needs a C compiler and Python.h: {' '.join(summary.split())}"
    return ""
