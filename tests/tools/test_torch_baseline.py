import torch

from bigkge.training.steps.autograd import AutogradStep
from tests.support.steps import create_config_and_model, create_random_batch, create_random_tables
from tools.benchmark_gpu import RECORD_OVERRIDES
from tools.torch_baseline import PlainComplEx


def test_plain_complex_computes_the_loss_of_the_record_recipe():
    entity_count = 30
    relation_count = 4
    config, model = create_config_and_model(**RECORD_OVERRIDES["fb15k-237"] | {"dim": 16})
    torch.manual_seed(0)
    entities, relations = create_random_tables(config, model, entity_count, relation_count)
    row_count = len(relations.values)
    batch = create_random_batch(config, 20, entity_count, row_count)
    _, _, negative_ids = batch.split_entity_ids()
    negative_ids.copy_(torch.arange(entity_count))
    batch = batch._replace(
        relation_ids=torch.cat([batch.relation_ids, torch.arange(row_count, dtype=torch.int32)]),
        directions=torch.ones_like(batch.directions),
    )
    baseline = PlainComplEx(entity_count, row_count, config)
    baseline.load_state_dict({"entities": entities.values[:, 0], "relations": relations.values[:, 0]})
    torch.testing.assert_close(baseline(batch).detach(), AutogradStep(model, config)(entities, relations, batch))
