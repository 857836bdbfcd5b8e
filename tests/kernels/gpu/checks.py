"""Assertions on the Triton kernels. `device` is "cuda", or "cpu" in a process that runs Triton's interpreter."""

from unittest.mock import patch

import numpy as np
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.graph.dataset import Dataset
from bigkge.models.registry import MODELS
from bigkge.scoring.gpu_scanner import GpuScanner
from bigkge.training.steps.gpu import GpuMarginStep, GpuSharedNegativeStep
from bigkge.training.steps.selection import create_kernel_config
from tests.support.custom_models import CUSTOM_MODELS
from tests.support.gpus import H100_MULTIPROCESSOR_COUNT
from tests.support.ranks import compute_expected_ranks, generate_adversarial_tables, rank_test_split
from tests.support.steps import (
    assert_step_matches_autograd,
    assert_zero_weight_self_loop_is_ignored,
    create_config_and_model,
    create_random_batch,
)

TOLERANCE = 5e-5


def create_gpu_step(config, model, entity_count, multiprocessor_count=H100_MULTIPROCESSOR_COUNT):
    step_class = GpuMarginStep if config.loss == "margin" else GpuSharedNegativeStep
    return step_class(create_kernel_config(model, config), config, entity_count, multiprocessor_count)


def check_sequential_step(device, settings):
    """With few entities there is one program, so its updates are in the same order as autograd's."""
    entity_count = 6
    relation_count = 3
    config, model = create_config_and_model(**settings)
    step = create_gpu_step(config, model, entity_count)
    triple_count = 20 if config.loss == "margin" else 2 * config.chunk_size + 3
    for seed in range(2):
        torch.manual_seed(seed)
        batch = create_random_batch(config, triple_count, entity_count, relation_count)
        assert_step_matches_autograd(step, config, model, batch, entity_count, relation_count, device, TOLERANCE)


def check_parallel_step(device, settings):
    """Triples that share no row give autograd's result in any order."""
    config, model = create_config_and_model(**settings)
    step = create_gpu_step(config, model, entity_count=10**6, multiprocessor_count=3)
    torch.manual_seed(0)
    triple_count = 300 if config.loss == "margin" else 7 * config.chunk_size + 1
    batch = create_random_batch(config, triple_count, entity_count=1, relation_count=1)
    entity_count = len(batch.entity_ids)
    relation_count = len(batch.relation_ids)
    batch = batch._replace(
        position=10**6,  # past the warm-up
        entity_ids=torch.randperm(entity_count, dtype=torch.int32),
        relation_ids=torch.randperm(relation_count, dtype=torch.int32),
    )
    assert_step_matches_autograd(step, config, model, batch, entity_count, relation_count, device, TOLERANCE)


def check_zero_weight_self_loop(device):
    def create_step(kernel_config, config):
        return GpuSharedNegativeStep(kernel_config, config, entity_count=3, multiprocessor_count=1)

    assert_zero_weight_self_loop_is_ignored(create_step, device)


def check_ranks(device, dataset_path, model_name, distance, dim):
    dataset = Dataset(dataset_path)
    model = (MODELS | CUSTOM_MODELS)[model_name](distance, dim)
    context = DistributedContext(device=torch.device(device))
    # The interpreter has no bfloat16 product, so it gets the same values as float32.
    operand_dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with (
        patch("bigkge.evaluation.rank_counters.create_scanner", lambda kernel_config, _: GpuScanner(kernel_config)),
        patch.object(GpuScanner, "operand_dtype", operand_dtype),
    ):
        for case_name, tables in generate_adversarial_tables(dataset, model, dim).items():
            ranks = rank_test_split(context, dataset_path, model, tables, block_size=200)
            np.testing.assert_array_equal(ranks, compute_expected_ranks(dataset, model, tables), case_name)
