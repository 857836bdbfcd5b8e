"""The triples' weights in the autograd step, which is the reference for all other steps."""

import pytest
import torch

from bigkge.training.steps.autograd import AutogradStep
from tests.support.steps import copy_table, create_config_and_model, create_random_batch, create_random_tables

ENTITY_COUNT = 20
RELATION_COUNT = 3
TRIPLE_COUNT = 8
ONE_SGD_UPDATE = {"dim": 6, "optimizer": "sgd", "chunk": 32, "batch": 32, "negatives": 16, "reciprocal": False}


@pytest.mark.parametrize("loss", ["softmax", "sigmoid", "margin"])
@pytest.mark.parametrize("model_name", ["transh", "complex"])
def test_integer_weight_equals_repeating_the_triple(model_name, loss):
    config, model = create_config_and_model(
        **ONE_SGD_UPDATE, model=model_name, loss=loss, n3=0.1, relation_weight=0.5, loop_weight=0.5
    )
    torch.manual_seed(0)
    batch = create_random_batch(config, TRIPLE_COUNT, ENTITY_COUNT, RELATION_COUNT)
    tables = create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)
    weights = torch.arange(TRIPLE_COUNT) % 4
    indices = torch.repeat_interleave(weights)
    anchor_ids, target_ids, negative_ids = batch.split_entity_ids()
    repeated_negative_ids = negative_ids[indices] if loss == "margin" else negative_ids
    repeated_batch = batch._replace(
        entity_ids=torch.cat([anchor_ids[indices], target_ids[indices], repeated_negative_ids]),
        relation_ids=batch.relation_ids[indices],
        directions=batch.directions[indices],
        self_loop_weights=batch.self_loop_weights[indices],
    )

    def train_batch(batch):
        entities, relations = (copy_table(table, torch.float64) for table in tables)
        relation_ids = torch.cat([batch.relation_ids, torch.arange(RELATION_COUNT, dtype=torch.int32)])
        loss_sum = AutogradStep(model, config)(entities, relations, batch._replace(relation_ids=relation_ids))
        return loss_sum, entities.values, relations.values

    torch.testing.assert_close(train_batch(batch._replace(weights=weights.float())), train_batch(repeated_batch))
