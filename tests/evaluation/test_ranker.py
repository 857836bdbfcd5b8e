from unittest.mock import patch

import numpy as np
import pytest
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.evaluation.link_prediction import evaluate_link_prediction, sample_split
from bigkge.evaluation.rank_counters import GenericRankCounter, StructuredEmbeddingRankCounter
from bigkge.kernels.config import get_padded_dim
from bigkge.models.registry import MODELS
from bigkge.scoring.scanner import CpuScanner
from tests.support.custom_models import CUSTOM_MODELS
from tests.support.graphs import create_dataset, generate_random_triples, split_triples
from tests.support.process_groups import WORLD_SIZES, run_on_ranks
from tests.support.ranks import (
    compute_expected_ranks,
    generate_adversarial_tables,
    generate_random_tables,
    rank_test_split,
    shard_tables,
)

MODEL_CONFIGS = [
    ("transh", "l2", 20),
    ("transh", "l1", 7),
    ("transh", "squared_l2", 50),
    ("transe", "l1", 20),
    ("transe", "l2", 1),
    ("transe", "squared_l2", 131),
    ("complex", "l2", 34),
    ("distmult", "l2", 20),
    ("rotate", "l1", 20),
    ("rotate", "l2", 20),
    ("pairre", "l1", 20),
    ("pairre", "l2", 33),
    ("pairre", "squared_l2", 7),
    ("se", "l1", 20),
    ("se", "l2", 7),
    ("affine", "l1", 20),
    ("gated", "l2", 20),
    ("hyperplane", "l2", 20),
]
MODEL_CLASSES = MODELS | CUSTOM_MODELS
TRANSH = MODELS["transh"]("l2", 20)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """It has enough entities for eight shards, and several windows. A fifth of the triples touch one of two hubs."""
    triples = generate_random_triples(5000, 2200, 5)
    triples[:500, :2] = (0, 0)
    triples[500:1000, 1:] = (1, 1)
    return create_dataset(tmp_path_factory.mktemp("hubs"), **split_triples(triples, 30))


@pytest.mark.parametrize(("name", "distance", "dim"), MODEL_CONFIGS)
def test_ranks_equal_brute_force(dataset, name, distance, dim):
    model = MODEL_CLASSES[name](distance, dim)
    for case, tables in generate_adversarial_tables(dataset, model, dim).items():
        expected_raw, expected_filtered = compute_expected_ranks(dataset, model, tables)
        assert (expected_raw - expected_filtered).max() > 100, "no query has a hub as its anchor"
        ranks = rank_test_split(DistributedContext(), dataset.path, model, tables)
        np.testing.assert_array_equal(ranks.raw, expected_raw, case)
        np.testing.assert_array_equal(ranks.filtered, expected_filtered, case)


@pytest.mark.parametrize("reciprocal", [False, True])
@pytest.mark.parametrize(("name", "distance", "dim"), MODEL_CONFIGS)
def test_every_comparator_ranks_by_a_scan(dataset, name, distance, dim, reciprocal, monkeypatch):
    model = MODEL_CLASSES[name](distance, dim, reciprocal=reciprocal)
    tables = generate_adversarial_tables(dataset, model, dim)["near-duplicate rows"]
    monkeypatch.setattr(StructuredEmbeddingRankCounter, "min_scanned_queries", 1)
    with patch.object(GenericRankCounter, "_count_for_group") as count_for_group:
        ranks = rank_test_split(DistributedContext(), dataset.path, model, tables)
    count_for_group.assert_not_called()
    np.testing.assert_array_equal(ranks, compute_expected_ranks(dataset, model, tables))


@pytest.mark.parametrize("name", ["rotate", "pairre"])
def test_ranks_are_exact_on_a_device_without_a_scan(dataset, name, monkeypatch):
    monkeypatch.setattr("bigkge.evaluation.rank_counters.create_scanner", lambda *_: None)
    model = MODELS[name]("l1", 20, reciprocal=True)
    tables = generate_adversarial_tables(dataset, model, model.dim)["duplicate rows"]
    ranks = rank_test_split(DistributedContext(), dataset.path, model, tables)
    np.testing.assert_array_equal(ranks, compute_expected_ranks(dataset, model, tables))


def test_ranks_are_exact_for_normals_that_the_scan_does_not_permit(dataset):
    model = CUSTOM_MODELS["hyperplane"]("l2", 20)
    entities, relations = generate_random_tables(dataset, model, model.dim)
    tables = (entities, 3 * relations)
    ranks = rank_test_split(DistributedContext(), dataset.path, model, tables)
    np.testing.assert_array_equal(ranks, compute_expected_ranks(dataset, model, tables))


@pytest.mark.parametrize("world_size", WORLD_SIZES)
@pytest.mark.parametrize(("name", "distance", "dim"), MODEL_CONFIGS[:2])
def test_ranks_are_independent_of_shards_blocks_and_threads(dataset, name, distance, dim, world_size):
    model = MODELS[name](distance, dim)
    tables = generate_adversarial_tables(dataset, model, dim)["near-duplicate rows"]
    expected = compute_expected_ranks(dataset, model, tables)
    for block_size, thread_count in [(None, 1), (None, 3), (7, 1), (65, 2), (10_000, 2)]:
        results = run_on_ranks(
            world_size, rank_test_split, dataset.path, model, tables, block_size, thread_count=thread_count
        )
        for ranks in results:
            np.testing.assert_array_equal(ranks, expected, f"{block_size=}, {thread_count=}")


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_ranks_with_more_processes_than_entities(tmp_path, world_size):
    dataset = create_dataset(tmp_path, train=[(0, 0, 1), (1, 0, 2)], test=[(0, 0, 2), (2, 0, 2), (3, 1, 0)])
    tables = generate_random_tables(dataset, TRANSH, TRANSH.dim)
    assert dataset.count_triples("test") == 3, "a triple with an untrained name is ranked too"
    for ranks in run_on_ranks(world_size, rank_test_split, dataset.path, TRANSH, tables):
        np.testing.assert_array_equal(ranks, compute_expected_ranks(dataset, TRANSH, tables))


@pytest.mark.parametrize("constant", [0.0, 0.3])
def test_constant_model_gets_the_mean_rank(dataset, constant, monkeypatch):
    monkeypatch.setattr(CpuScanner, "pair_capacity", 4096)  # every candidate ties, so the ambiguous pairs overflow
    tables = [torch.full_like(table, constant) for table in generate_random_tables(dataset, TRANSH, TRANSH.dim)]
    ranks = rank_test_split(DistributedContext(), dataset.path, TRANSH, tables)
    _, expected_filtered = compute_expected_ranks(dataset, TRANSH, tables)
    assert (ranks.raw == (dataset.entity_count + 1) / 2).all()
    np.testing.assert_array_equal(ranks.filtered, expected_filtered)


def get_ranking_error(context, dataset_path, tables):
    with pytest.raises(InputError) as error_info:
        rank_test_split(context, dataset_path, TRANSH, tables)
    return str(error_info.value)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("bad_value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("table_name", ["entities", "relations"])
def test_one_diverged_value_raises_on_every_rank(dataset, table_name, bad_value, world_size):
    tables = generate_random_tables(dataset, TRANSH, TRANSH.dim)
    getattr(tables, table_name).view(-1)[-1] = bad_value
    messages = run_on_ranks(world_size, get_ranking_error, dataset.path, tables)
    assert ["NaN" in message for message in messages] == [True] * world_size


def test_batches_give_the_same_report_and_read_each_window_once(dataset, monkeypatch):
    context = DistributedContext()
    tables = generate_random_tables(dataset, TRANSH, TRANSH.dim)
    embeddings = shard_tables(context, tables)
    single_batch_report = evaluate_link_prediction(context, embeddings, TRANSH, dataset, "test")
    _, expected_filtered = compute_expected_ranks(dataset, TRANSH, tables)
    assert single_batch_report["filtered"]["mr"] == pytest.approx(expected_filtered.mean())

    monkeypatch.setattr("bigkge.evaluation.ranker.QUERY_VALUES_PER_BATCH", 7 * get_padded_dim(TRANSH.dim))
    with patch.object(dataset, "read_window", wraps=dataset.read_window) as read_window:
        assert evaluate_link_prediction(context, embeddings, TRANSH, dataset, "test") == single_batch_report
    assert read_window.call_count == dataset.window_count > 1


def test_limit_takes_a_seeded_sample(dataset):
    sample = sample_split(dataset, "test", 10).tolist()
    all_triples = sample_split(dataset, "test", 1000).tolist()
    assert sample == sample_split(dataset, "test", 10).tolist()
    assert len({tuple(triple) for triple in sample if triple in all_triples}) == 10
    assert sorted(all_triples) == sorted(dataset.read_triples("test").tolist())
