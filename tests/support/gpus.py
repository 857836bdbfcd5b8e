"""The devices of tests that also run on a GPU, and the properties of a GPU for those that do not."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

GPU = torch.device("cuda", 0)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
H100_MEMORY_BYTES = 85 * 10**9
H100_MULTIPROCESSOR_COUNT = 132


@contextmanager
def simulate_gpu(has_triton=True, memory_bytes=H100_MEMORY_BYTES, capability=(9, 0)):
    """Make torch report the properties of one GPU, by which steps and defaults are selected."""
    properties = SimpleNamespace(total_memory=memory_bytes, multi_processor_count=H100_MULTIPROCESSOR_COUNT)
    with (
        patch("torch.cuda.device_count", return_value=1),
        patch("torch.cuda.get_device_properties", return_value=properties),
        patch("torch.cuda.get_device_capability", return_value=capability),
        patch("bigkge.training.steps.selection.is_triton_usable", return_value=has_triton),
    ):
        yield
