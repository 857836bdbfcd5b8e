"""The parts of discovery, each against a direct computation."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bigkge.discovery.block_scorer import BlockScorer
from bigkge.discovery.known_triples import KnownTriples
from bigkge.discovery.linear_fit import fit_curve
from bigkge.discovery.path_features import Adjacency, compute_alternating_path_weights, compute_shared_neighbor_weights
from bigkge.discovery.regression import SHARED_SCALE, Coefficients, Feature, compute_sigmoid, fit_by_relation, sum_terms
from bigkge.discovery.sampling import TripleSample, thin_by_score
from bigkge.discovery.search import Candidates, TopCollector
from bigkge.discovery.thresholds import fit_shortlist_thresholds
from bigkge.models.registry import MODELS
from bigkge.storage.snapshot_reader import Snapshot
from tests.support.custom_models import CUSTOM_MODELS
from tests.support.exports import write_test_export
from tests.support.graphs import generate_random_triples

MODEL_CASES = [
    *((name, "l2", True) for name in MODELS | CUSTOM_MODELS),
    ("transh", "l1", False),
    ("transe", "squared_l2", False),
    ("rotate", "l1", False),
    ("complex", "l2", False),
]


@pytest.mark.parametrize(("model", "distance", "reciprocal"), MODEL_CASES)
def test_block_scores_equal_triple_scores(tmp_path, monkeypatch, model, distance, reciprocal):
    for name, model_class in CUSTOM_MODELS.items():
        monkeypatch.setitem(MODELS, name, model_class)
    vectors = np.random.default_rng(0).normal(size=(90, 12))
    path = write_test_export(tmp_path / "model.zarr", vectors, model, distance, reciprocal=reciprocal)
    scorer = BlockScorer(Snapshot(path), torch.device("cpu"))
    scorer.block_side = 30
    head_ids = np.arange(50)
    tail_ids = np.arange(50, 90)
    scores = np.full((50, 40), np.nan)
    for block in scorer.iterate_blocks(1, head_ids, tail_ids):
        scores[block.heads, block.tails] = block.scores.numpy()
    expected_scores = scorer.triple_scorer.score_triples(head_ids.repeat(40), 1, np.tile(tail_ids, 50))
    np.testing.assert_allclose(scores.ravel(), expected_scores, atol=1e-4)


def test_known_triples_equal_a_set():
    triples = generate_random_triples(300, 12, 4).astype(np.int32)
    known = KnownTriples([tuple(triples[:100].T), tuple(triples[100:150].T)], relation_count=5)
    expected_set = set(map(tuple, triples[:150].tolist()))
    queries = np.vstack([triples, [0, 4, 0]])
    assert known.contains_triples(queries).tolist() == [tuple(row) in expected_set for row in queries.tolist()]
    assert set(map(tuple, known.sample_triples(3).tolist())) < expected_set


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.lists(st.integers(-9, 9))), st.integers(1, 6))
def test_collector_keeps_the_highest_values(batches, top):
    collector = TopCollector(top)
    for batch in batches:
        values = np.array([value for value in batch if value > collector.cutoff], np.float32)
        collector.add_candidates(Candidates(values[:, None].repeat(3, axis=1).astype(np.int32), values))
    triples, values = collector.select_top()
    assert sorted(values) == sorted(value for batch in batches for value in batch)[-top:]
    assert triples[:, 0].tolist() == values.tolist()


def test_thinned_sample_keeps_the_top_and_estimates_tail_counts():
    generator = np.random.default_rng(0)
    scores = generator.normal(size=200_000)
    indices, weights = thin_by_score(scores, 500, generator)
    assert len(indices) < 3000
    assert set(np.argsort(scores)[-100:]) < set(indices)
    for threshold in (-9, 0, 1, 2, 3):
        assert weights[scores[indices] > threshold].sum() == pytest.approx((scores > threshold).sum(), rel=0.1)


def test_regression_is_stationary_and_gives_other_relations_the_shared_coefficients():
    generator = np.random.default_rng(0)
    relation_ids = np.arange(3).repeat(400)
    values = generator.normal(size=len(relation_ids))
    labels = generator.random(len(values)) < compute_sigmoid((1 + relation_ids) * values - 1)
    weights = generator.uniform(1, 2, len(values))
    features = [Feature(np.ones(len(values)), 0), Feature(values, 0.5)]
    fit = partial(fit_by_relation, features, labels, weights, np.full(len(values), -2.0), relation_ids, 4)
    coefficients = fit().by_group
    distant_start = Coefficients(np.array([1.0, -1.0]), np.tile([1.0, 2.0], (4, 1)))
    assert fit(distant_start).by_group == pytest.approx(coefficients, abs=0.01)

    shared = coefficients[3]
    residuals = weights * (labels - compute_sigmoid(sum_terms(features, coefficients, relation_ids) - 2))
    assert [residuals.sum(), residuals @ values] == pytest.approx(shared / SHARED_SCALE**2, abs=0.02)
    deviations = coefficients[:3, 1] - shared[1]
    assert np.bincount(relation_ids, residuals * values) == pytest.approx(deviations / 0.5**2, abs=0.02)
    assert coefficients[:, 0].tolist() == [shared[0]] * 4


def test_curve_corrects_overconfident_values():
    generator = np.random.default_rng(0)
    values = generator.uniform(-6, 4, 20_000)
    true_log_odds = np.minimum(values, -2 + 0.2 * (values + 2))
    labels = generator.random(len(values)) < compute_sigmoid(true_log_odds)
    curve = fit_curve(values, labels, np.ones(len(values)))
    assert np.abs(curve.compute_log_odds(values) - true_log_odds).mean() < 0.2
    assert curve.compute_log_odds(np.array([100.0])) < 0


def test_path_weights_equal_matrix_products():
    matrix = np.random.default_rng(0).random((12, 12)) < 0.3
    matrix |= np.eye(12, dtype=bool)
    sources, targets = matrix.nonzero()
    forward = Adjacency(sources, targets, 12)
    backward = Adjacency(targets, sources, 12)
    head_ids, tail_ids = np.divmod(np.arange(144), 12)
    out_degrees = matrix.sum(axis=1, keepdims=True)
    in_degrees = matrix.sum(axis=0, keepdims=True)
    expected_weights = (matrix / in_degrees) @ matrix.T @ (matrix / out_degrees) / np.sqrt(out_degrees * in_degrees)
    weights = compute_alternating_path_weights(forward, backward, head_ids, tail_ids)
    assert weights == pytest.approx(expected_weights.ravel())

    symmetric = matrix | matrix.T
    graph = Adjacency(*symmetric.nonzero(), 12)
    expected_weights = (symmetric / symmetric.sum(axis=0)) @ symmetric
    assert compute_shared_neighbor_weights(graph, head_ids, tail_ids) == pytest.approx(expected_weights.ravel())


def test_shortlist_threshold_gives_up_a_fact_that_costs_many_false_positives():
    rows = [(0, 9, True, 1), (0, 8, False, 2), (0, 7, True, 1), (0, 6, False, 500), (0, 5, True, 1)]
    rows += [(1, 9, False, 4), (1, 8, False, 6), (1, 7, False, 50)]
    relation_ids, scores, labels, weights = map(np.array, zip(*rows, strict=True))
    sample = TripleSample(relation_ids[:, None].repeat(3, axis=1), scores.astype(float), labels, weights)
    thresholds = fit_shortlist_thresholds(sample, np.array([30, 10, 10]), fallbacks=np.full(3, -1.0))
    assert thresholds == pytest.approx([7, 8, -1])
    assert (thresholds[:2] < [7, 8]).all()
