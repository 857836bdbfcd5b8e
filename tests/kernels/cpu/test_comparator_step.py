"""The comparator steps against the autograd step. Each case compiles a kernel, so it combines several features."""

import pytest
import torch

from bigkge.distributed.context import CPU
from bigkge.training.steps.comparator import ComparatorStep, TorchTransformStep
from bigkge.training.steps.selection import select_step
from tests.support.steps import (
    assert_constant_weights_are_exact,
    assert_step_matches_autograd,
    copy_table,
    create_config_and_model,
    create_random_batch,
    create_random_tables,
)

ENTITY_COUNT = 70
RELATION_COUNT = 5
BASE_SETTINGS = {
    "dim": 20,
    "chunk": 56,  # more than one block of queries
    "negatives": 48,
    "loss": "softmax",
    "optimizer": "elementwise-adagrad",
    "temperature": 2.0,
    "reciprocal": False,
    "loop_weight": 0.5,
    "n3": 0.05,
    "relation_weight": 0.0,
    "degree_fraction": 0.5,
    "gradient_samples": 0,
}
FUSED_CASES = {
    "complex": {"model": "complex", "relation_weight": 0.7},
    "complex with 16-bit products": {"model": "complex", "relation_weight": 0.7, "dim": 70},
    "complex over all entities": {"model": "complex", "relation_weight": 0.7, "loss": "full-softmax"},
    "distmult": {"model": "distmult", "relation_weight": 0.7, "optimizer": "adagrad", "loss": "sigmoid"},
    "rotate l1": {"model": "rotate", "distance": "l1", "loss": "sigmoid"},
    "pairre l2": {"model": "pairre", "distance": "l2"},
    "transh l1": {"model": "transh", "distance": "l1", "optimizer": "sgd"},
    "transe squared l2": {"model": "transe", "distance": "squared_l2"},
}
TORCH_TRANSFORM_CASES = {
    "rescal": {"model": "rescal", "loss": "sigmoid"},
    "lfm": {"model": "lfm", "slices": 7, "loss": "sigmoid"},
    "pairre with relation prediction": {"model": "pairre", "distance": "l1", "relation_weight": 0.7},
}


def create_step_and_batch(settings, triple_count=150):
    config, model = create_config_and_model(**BASE_SETTINGS | settings)
    torch.manual_seed(0)
    batch = create_random_batch(config, triple_count, ENTITY_COUNT, RELATION_COUNT)
    row_ids = torch.arange(model.count_table_rows(RELATION_COUNT), dtype=torch.int32)
    candidate_ids = row_ids[: RELATION_COUNT if config.relation_weight else 0]
    _, _, negative_ids = batch.split_entity_ids()
    batch = batch._replace(
        relation_ids=torch.cat([batch.relation_ids, row_ids[RELATION_COUNT:], candidate_ids]),
        negative_log_counts=torch.randn(len(negative_ids)) if config.corrects_sampling else None,
        rate_factor=0.8,
    )
    return select_step(model, config, CPU, ENTITY_COUNT, RELATION_COUNT), config, model, batch


@pytest.mark.parametrize("case", FUSED_CASES)
def test_fused_step_matches_autograd(case):
    step, config, model, batch = create_step_and_batch(FUSED_CASES[case])
    assert isinstance(step, ComparatorStep)
    assert_step_matches_autograd(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT, tolerance=1e-4)
    assert_constant_weights_are_exact(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)


@pytest.mark.parametrize("case", TORCH_TRANSFORM_CASES)
def test_torch_transform_step_matches_autograd(case):
    step, config, model, batch = create_step_and_batch(TORCH_TRANSFORM_CASES[case])
    assert isinstance(step, TorchTransformStep)
    assert_step_matches_autograd(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT, tolerance=1e-4)


def test_sampled_gradients_are_unbiased():
    """One SGD update is linear in the gradient, so its mean over many positions converges to the exact update."""
    settings = FUSED_CASES["transh l1"]
    exact_step, config, model, batch = create_step_and_batch(settings, triple_count=20)
    sampled_step, *_ = create_step_and_batch(settings | {"gradient_samples": 4}, triple_count=20)
    entities, relations = create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)

    def compute_update(step, position):
        updated_entities = copy_table(entities, CPU)
        step(updated_entities, copy_table(relations, CPU), batch._replace(position=position))
        return updated_entities.values - entities.values

    exact_update = compute_update(exact_step, 0)
    sampled_updates = torch.stack([compute_update(sampled_step, position) for position in range(2000)])
    single_error = (sampled_updates[0] - exact_update).norm()
    assert single_error > 0.05 * exact_update.norm()
    assert (sampled_updates.mean(0) - exact_update).norm() < 2 * single_error / len(sampled_updates) ** 0.5
