from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.graph.dataset import Dataset, DatasetSubset
from bigkge.graph.preprocessing.merge import merge_datasets
from bigkge.graph.symmetry import find_symmetric_relations
from bigkge.training.defaults import resolve_config
from bigkge.training.replay import ReplayTrainer, plan_replay
from tests.support.configs import SETTINGS_BY_LOSS, SOFTMAX_SETTINGS
from tests.support.graphs import create_dataset, generate_random_triples

BASE_ENTITY_COUNT = 200


@pytest.mark.parametrize("new_entity_count", [1, 20, 300])
@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_new_entities_are_negatives_as_often_as_in_retraining(tmp_path, loss, new_entity_count):
    base_dataset = create_dataset(tmp_path / "base", train=generate_random_triples(4000, BASE_ENTITY_COUNT, 3))
    new_entity_ids = torch.arange(new_entity_count) + BASE_ENTITY_COUNT
    added_dataset = create_dataset(tmp_path / "added", train=[(head, 3, 0) for head in new_entity_ids.tolist()])
    merged_path = tmp_path / "merged"
    merged_path.mkdir()
    subset = DatasetSubset(merged_path, merge_datasets(base_dataset, added_dataset, merged_path, "signature"))
    config = resolve_config(SETTINGS_BY_LOSS[loss] | {"epochs": 40}, subset.entity_count, new_entity_count)
    plan = plan_replay(base_dataset, subset.entity_count, new_entity_ids, config)
    trainer = ReplayTrainer(DistributedContext(), subset, config, plan, find_symmetric_relations)

    chunk_size, negative_count = config.get_negative_sharing(subset.entity_count)
    occurrence_counts = np.zeros(subset.entity_count)
    for batch in trainer.sample_batches(range(trainer.total_triples), 1024):
        _, _, negative_ids = batch.split_entity_ids()
        chunk_indices = np.arange(len(batch.directions)) // chunk_size
        triple_negative_ids = negative_ids.view(-1, negative_count).numpy()[chunk_indices]
        occurrence_counts += np.bincount(triple_negative_ids.flatten(), minlength=subset.entity_count)

    merged_triple_count = Dataset(merged_path).count_triples("train")
    expected_count = config.epochs * merged_triple_count * negative_count / subset.entity_count
    new_counts = occurrence_counts[BASE_ENTITY_COUNT:]
    assert new_counts.mean() == pytest.approx(expected_count, rel=0.02)
    assert new_counts == pytest.approx(expected_count, rel=0.3)


def test_replayed_triple_count_does_not_depend_on_the_graph_size():
    def count_replayed_triples(entity_count, new_entity_count):
        base_dataset = SimpleNamespace(count_triples=lambda _: 4 * entity_count)
        config = resolve_config(SOFTMAX_SETTINGS, entity_count, 4 * entity_count)
        return plan_replay(base_dataset, entity_count, torch.arange(new_entity_count), config).triples_per_epoch

    assert count_replayed_triples(5_000_000, 3) == pytest.approx(count_replayed_triples(5000, 3))
    assert count_replayed_triples(5_000_000, 1000) == pytest.approx(10 * count_replayed_triples(5000, 100))
    assert count_replayed_triples(5000, 0) == 0
