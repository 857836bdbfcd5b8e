import math

import pytest
import torch

from bigkge.training.losses import compute_shared_negative_loss
from bigkge.training.steps.cpu import MarginStep, SharedNegativeStep
from bigkge.training.steps.selection import create_kernel_config
from tests.support.steps import (
    assert_constant_weights_are_exact,
    assert_step_matches_autograd,
    assert_zero_weight_self_loop_is_ignored,
    create_config_and_model,
    create_random_batch,
)

# With so few entities, rows repeat within a triple and within a chunk, and targets occur among the negatives.
ENTITY_COUNT = 12
RELATION_COUNT = 3
SEEDS = range(4)


@pytest.mark.parametrize(
    ("model_name", "distance", "dim", "optimizer", "penalty", "unit_entities"),
    [
        ("transh", "squared_l2", 50, "sgd", 0.25, False),
        ("transh", "l2", 7, "adagrad", 0.5, False),
        ("transh", "l1", 200, "sgd", 0.0, True),
        ("transe", "l1", 20, "sgd", 0.0, True),
        ("transe", "l2", 1000, "adagrad", 0.0, False),
        ("transe", "squared_l2", 1, "adagrad", 0.25, False),
        ("unstructured", "squared_l2", 20, "adagrad", 0.25, False),
    ],
)
def test_margin_kernel_matches_autograd(model_name, distance, dim, optimizer, penalty, unit_entities):
    config, model = create_config_and_model(
        loss="margin",
        model=model_name,
        distance=distance,
        dim=dim,
        optimizer=optimizer,
        penalty=penalty,
        unit_entities=unit_entities,
        margin=0.3,
        epsilon=0.1,
    )
    step = MarginStep(create_kernel_config(model, config), config)
    for seed in SEEDS:
        torch.manual_seed(seed)
        batch = create_random_batch(config, 30, ENTITY_COUNT, RELATION_COUNT)
        assert_step_matches_autograd(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)
    assert_constant_weights_are_exact(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)


@pytest.mark.parametrize(
    ("model_name", "distance", "dim", "optimizer", "chunk_size", "negative_count", "unit_entities"),
    [
        ("transh", "l2", 100, "adagrad", 32, 80, False),
        ("transh", "squared_l2", 7, "sgd", 5, 16, True),
        ("transe", "l2", 200, "adagrad", 13, 128, False),
        ("transe", "l1", 70, "adagrad", 16, 32, False),
        ("unstructured", "squared_l2", 20, "adagrad", 16, 32, False),
    ],
)
def test_softmax_kernel_matches_autograd(
    model_name, distance, dim, optimizer, chunk_size, negative_count, unit_entities
):
    config, model = create_config_and_model(
        loss="softmax",
        model=model_name,
        distance=distance,
        dim=dim,
        optimizer=optimizer,
        chunk=chunk_size,
        negatives=negative_count,
        unit_entities=unit_entities,
        temperature=2.0,
        loop_weight=0.5,
    )
    step = SharedNegativeStep(create_kernel_config(model, config), config)
    for seed in SEEDS:
        torch.manual_seed(seed)
        batch = create_random_batch(config, 2 * chunk_size + 3, ENTITY_COUNT, RELATION_COUNT)
        assert_step_matches_autograd(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)
    assert_constant_weights_are_exact(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)


@pytest.mark.parametrize(("model_name", "distance", "margin"), [("transe", "l1", 5.0), ("transh", "l2", 1.5)])
@pytest.mark.parametrize("all_negatives_masked", [True, False])
def test_sigmoid_kernel_matches_autograd(model_name, distance, margin, all_negatives_masked):
    config, model = create_config_and_model(
        loss="sigmoid",
        model=model_name,
        distance=distance,
        dim=20,
        chunk=16,
        negatives=32,
        margin=margin,
        loop_weight=0.5,
    )
    step = SharedNegativeStep(create_kernel_config(model, config), config)
    for seed in SEEDS:
        torch.manual_seed(seed)
        batch = create_random_batch(config, 35, ENTITY_COUNT, RELATION_COUNT)
        if all_negatives_masked:
            anchor_ids, target_ids, negative_ids = batch.split_entity_ids()
            anchor_ids.fill_(1)
            target_ids.fill_(0)
            negative_ids.fill_(0)
        assert_step_matches_autograd(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)
    assert_constant_weights_are_exact(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)


def test_sigmoid_loss_matches_a_worked_example():
    """The target is at distance 1, and two negatives at 2 and 4. A third equals the target and is excluded."""
    temperature = 2.0
    margin = 3.0
    self_loop_weight = 0.5
    config, model = create_config_and_model(
        model="transe", loss="sigmoid", dim=1, temperature=temperature, margin=margin
    )
    anchor = torch.zeros(1, 1, dtype=torch.float64)
    relation = torch.zeros(1, 1, 1, dtype=torch.float64)
    negatives = torch.tensor([[2.0], [-4.0], [1.0]], dtype=torch.float64)
    excluded_mask = torch.tensor([[False, False, True]])

    def score_targets(targets):
        return model.score(anchor, relation, targets).view(1, -1)

    def softplus(logit):
        return math.log1p(math.exp(logit))

    loss = compute_shared_negative_loss(
        config, score_targets, anchor, anchor + 1, negatives, excluded_mask, torch.tensor([self_loop_weight])
    )

    weight_by_distance = {2: math.exp(-2 * temperature), 4: math.exp(-4 * temperature), 0: self_loop_weight}
    positive_loss = softplus(temperature * (1 - margin))
    weighted_negative_loss = sum(
        weight * softplus(temperature * (margin - distance)) for distance, weight in weight_by_distance.items()
    )
    assert float(loss) == pytest.approx(positive_loss + weighted_negative_loss / sum(weight_by_distance.values()))


def test_zero_weight_self_loop_does_not_underflow_softmax():
    assert_zero_weight_self_loop_is_ignored(SharedNegativeStep)
