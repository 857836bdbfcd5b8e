"""Which step a GPU gets."""

import pytest
import torch

from bigkge.training.steps.gpu import GpuMarginStep, GpuSharedNegativeStep
from bigkge.training.steps.selection import select_step
from bigkge.training.steps.torch_gpu import ConcurrentMarginStep, MatmulStep, UngroupedStep
from tests.support.gpus import GPU, simulate_gpu
from tests.support.steps import create_config_and_model


def select_gpu_step(settings, entity_count=10**4, **gpu_properties):
    config, model = create_config_and_model(**settings)
    with simulate_gpu(**gpu_properties):
        return select_step(model, config, GPU, entity_count, relation_count=100)


@pytest.mark.parametrize(
    ("settings", "class_with_triton", "class_without_triton"),
    [
        ({"loss": "margin"}, GpuMarginStep, ConcurrentMarginStep),
        ({"negatives": 256}, GpuSharedNegativeStep, MatmulStep),
        ({"negatives": 1024}, MatmulStep, MatmulStep),
        ({"model": "transe", "distance": "l1", "negatives": 1024}, GpuSharedNegativeStep, UngroupedStep),
        ({"model": "complex"}, MatmulStep, MatmulStep),
        ({"model": "complex", "loss": "margin"}, UngroupedStep, UngroupedStep),
        ({"model": "rotate", "distance": "l1"}, UngroupedStep, UngroupedStep),
        ({"model": "ntn"}, UngroupedStep, UngroupedStep),
    ],
)
def test_step_class_depends_on_config_and_triton(settings, class_with_triton, class_without_triton):
    assert type(select_gpu_step(settings)) is class_with_triton
    assert type(select_gpu_step(settings, has_triton=False)) is class_without_triton


@pytest.mark.parametrize(
    ("settings", "capability", "expected_dtype"),
    [
        ({"loss": "softmax", "negatives": 1024}, (8, 0), torch.bfloat16),
        ({"loss": "full-softmax", "negatives": 16}, (9, 0), torch.bfloat16),
        ({"loss": "softmax", "negatives": 512}, (9, 0), torch.float32),
        ({"loss": "softmax", "negatives": 1024}, (7, 5), torch.float32),
    ],
)
def test_bfloat16_needs_many_negatives_and_a_recent_gpu(settings, capability, expected_dtype):
    step = select_gpu_step({"model": "complex"} | settings, capability=capability)
    assert step.logit_settings.operand_dtype == expected_dtype


def test_chunks_in_an_update_are_limited_by_graph_memory_and_optimizer():
    settings = {"model": "complex", "loss": "softmax", "dim": 128, "negatives": 8192, "chunk": 1024}
    small_gpu_count = select_gpu_step(settings, 10**7, memory_bytes=16 * 10**9).max_chunk_count
    assert 1 < small_gpu_count < select_gpu_step(settings, 10**7).max_chunk_count
    assert select_gpu_step(settings, 10**4).max_chunk_count == 1
    assert select_gpu_step(settings | {"optimizer": "sgd"}, 10**7).max_chunk_count == 1
