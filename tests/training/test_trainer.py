from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.evaluation.metrics import compute_metrics
from bigkge.evaluation.ranker import Ranker
from bigkge.graph.dataset import Dataset
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.training.trainer import Trainer
from bigkge.utils.partitioning import split_range
from tests.support.configs import MARGIN_SETTINGS, SETTINGS_BY_LOSS, SOFTMAX_SETTINGS
from tests.support.graphs import create_dataset, generate_grid_triples, generate_random_triples, split_triples
from tests.support.process_groups import WORLD_SIZES, run_on_ranks
from tests.support.steps import create_config_and_model

TRANSPORT_NAMES = ("shared", "exchange")


class RankTables(NamedTuple):
    entities: EmbeddingTable
    relations: EmbeddingTable


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    skewed_triples = generate_random_triples(3001, 4000, 200)
    skewed_triples[::2, 1] %= 3  # so that three relations are frequent enough to be replicated
    splits_by_name = {
        "skewed": {"train": skewed_triples},
        "two triples": {"train": [(0, 0, 1), (1, 0, 2)]},
        "grid": split_triples(generate_grid_triples(24), 100),
    }
    return {name: create_dataset(tmp_path_factory.mktemp("graph"), **splits) for name, splits in splits_by_name.items()}


def create_trainer(context, dataset_path, settings, transport_name, step_size=None, **options):
    config, _ = create_config_and_model(**settings)
    trainer = Trainer(context, Dataset(dataset_path), config, transport_name, step_size, **options)
    trainer.initialize_tables()
    return trainer


def copy_tables(trainer):
    return RankTables(trainer.transport.shard.clone(), trainer.transport.gather_relations().clone())


def get_initial_tables(context, *arguments):
    return copy_tables(create_trainer(context, *arguments))


def get_trained_tables(context, *arguments):
    trainer = create_trainer(context, *arguments)
    trainer.train_range(range(480))
    return copy_tables(trainer)


def record_trained_triples(context, dataset_path, settings, transport_name):
    """Return each [epoch, head, relation, tail] that the step receives. A row's optimizer state is set to its id."""
    trainer = create_trainer(context, dataset_path, settings | {"epochs": 2}, transport_name, step_size=100)
    transport = trainer.transport
    transport.shard.optimizer_state[:, 0] = torch.tensor(transport.shard_range)
    relations = transport.gather_relations()
    relations.optimizer_state[:, 0] = torch.arange(len(relations.values))
    transport.set_relations(relations)
    records = []

    def record_batch(entity_table, relation_table, batch):
        anchor_rows, target_rows, _ = batch.split_entity_ids()
        anchor_ids = entity_table.optimizer_state[anchor_rows, 0]
        target_ids = entity_table.optimizer_state[target_rows, 0]
        relation_ids = relation_table.optimizer_state[batch.relation_ids, 0]
        heads = anchor_ids.where(batch.directions > 0, target_ids)
        tails = target_ids.where(batch.directions > 0, anchor_ids)
        triples = torch.stack([heads, relation_ids, tails], 1).int().tolist()
        epoch = batch.position // trainer.dataset.count_triples("train")
        records.extend([epoch, *triple] for triple in triples)
        return float(len(triples))

    trainer.step = record_batch
    losses = {trainer.train_range(positions) for positions in split_range(range(trainer.total_triples), 1777)}
    assert losses == {1.0}, "the loss is a mean"
    return records


@pytest.mark.parametrize("world_size", WORLD_SIZES)
@pytest.mark.parametrize("transport_name", TRANSPORT_NAMES)
@pytest.mark.parametrize("dataset_name", ["skewed", "two triples"])
def test_every_triple_is_trained_once_per_epoch(datasets, dataset_name, transport_name, world_size):
    dataset = datasets[dataset_name]
    expected = sorted([epoch, *triple] for epoch in range(2) for triple in dataset.read_training_triples().tolist())
    for settings, thread_count in ((SOFTMAX_SETTINGS, 1), (MARGIN_SETTINGS, 2)):
        records_by_rank = run_on_ranks(
            world_size, record_trained_triples, dataset.path, settings, transport_name, thread_count=thread_count
        )
        assert sorted(record for records in records_by_rank for record in records) == expected
        assert max(map(len, records_by_rank)) <= len(expected) / world_size + 20


@pytest.mark.parametrize("world_size", WORLD_SIZES[1:])
@pytest.mark.parametrize("transport_name", TRANSPORT_NAMES)
def test_initial_values_do_not_depend_on_the_world_size(datasets, transport_name, world_size):
    path = datasets["skewed"].path
    expected = get_initial_tables(DistributedContext(), path, SOFTMAX_SETTINGS, "shared")
    rank_tables = run_on_ranks(world_size, get_initial_tables, path, SOFTMAX_SETTINGS, transport_name, thread_count=2)
    assert torch.equal(torch.cat([tables.entities.values for tables in rank_tables]), expected.entities.values)
    assert all(torch.equal(tables.relations.values, expected.relations.values) for tables in rank_tables)


def test_initial_values_have_the_initial_norm_and_depend_on_the_seed(datasets):
    tables_by_seed = [
        get_initial_tables(DistributedContext(), datasets["skewed"].path, SOFTMAX_SETTINGS | {"seed": seed}, "shared")
        for seed in (0, 1)
    ]
    entities = torch.cat([tables.entities.values for tables in tables_by_seed])
    normals = tables_by_seed[0].relations.values[:, 1]
    assert len(entities.unique(dim=0)) == len(entities)
    np.testing.assert_allclose(entities.norm(dim=2), SOFTMAX_SETTINGS["initial_norm"], rtol=1e-5)
    np.testing.assert_allclose(normals.norm(dim=1), 1, rtol=1e-5)


@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_transports_agree_in_a_single_process(datasets, loss):
    arguments = (DistributedContext(), datasets["grid"].path, SETTINGS_BY_LOSS[loss])
    initial = get_initial_tables(*arguments, "shared")
    expected = get_trained_tables(*arguments, "shared")
    assert (expected.entities.values - initial.entities.values).abs().max() > 0.01
    torch.testing.assert_close(get_trained_tables(*arguments, "exchange", 96), expected, atol=1e-4, rtol=1e-4)


def test_all_to_all_transport_is_deterministic(datasets):
    arguments = (datasets["grid"].path, SOFTMAX_SETTINGS, "exchange", 32)
    first_tables = run_on_ranks(3, get_trained_tables, *arguments)
    second_tables = run_on_ranks(3, get_trained_tables, *arguments)
    torch.testing.assert_close(first_tables, second_tables, atol=0, rtol=0)


def record_symmetry_calls(context, dataset_path):
    """Return the finder's call count before and after training, and the relations that have no self-loop negative."""
    symmetric_mask = np.arange(Dataset(dataset_path).relation_count) == 2
    find_symmetric = Mock(return_value=symmetric_mask)
    settings = SOFTMAX_SETTINGS | {"loop_weight": 0.5}
    trainer = create_trainer(context, dataset_path, settings, "shared", find_symmetric=find_symmetric)
    initial_call_count = find_symmetric.call_count
    trainer.train_range(range(100))
    trainer.train_range(range(100, 200))
    [batch] = trainer.sample_batches(range(400), 400)
    symmetric_ids = batch.relation_ids[batch.self_loop_weights == 0].unique().tolist()
    return initial_call_count, find_symmetric.call_count, symmetric_ids


def test_rank_zero_finds_symmetric_relations_once_when_training_starts(datasets):
    results = run_on_ranks(2, record_symmetry_calls, datasets["grid"].path, thread_count=2)
    assert results == [(0, 1, [2]), (0, 0, [2])]


def train_and_rank(context, dataset_path, settings, transport_name):
    trainer = create_trainer(context, dataset_path, settings | {"epochs": 30}, transport_name, step_size=96)
    epochs = split_range(range(trainer.total_triples), trainer.dataset.count_triples("train"))
    losses = [trainer.train_range(positions) for positions in epochs]
    ranker = Ranker(context, trainer.dataset, trainer.dataset.read_triples("test"))
    return losses, compute_metrics(ranker.compute_ranks(trainer.get_embeddings(), trainer.model).filtered)


@pytest.mark.parametrize(("world_size", "thread_count"), [(1, 1), (2, 2), (8, 1)])
@pytest.mark.parametrize("transport_name", TRANSPORT_NAMES)
@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_training_reduces_loss_and_mean_rank(datasets, loss, transport_name, world_size, thread_count):
    dataset = datasets["grid"]
    results = run_on_ranks(
        world_size, train_and_rank, dataset.path, SETTINGS_BY_LOSS[loss], transport_name, thread_count=thread_count
    )
    losses, metrics = results[0]
    assert losses[-1] < losses[0] / 2
    assert metrics["mr"] < dataset.entity_count / 10  # a random model has half the entity count
