"""A second regression for the shortlist, with features that are too costly to compute for every pair."""

import numpy as np

from bigkge.discovery.linear_fit import fit_curve
from bigkge.discovery.path_features import Adjacency, compute_alternating_path_weights, compute_shared_neighbor_weights
from bigkge.discovery.regression import (
    COEFFICIENT_DEVIATION,
    INTERCEPT_DEVIATION,
    Feature,
    compute_sigmoid,
    cross_fit_by_relation,
    sum_terms,
)
from bigkge.scoring.filter_index import pack_ids

DEVIATION_FACTOR = 1.6  # relations differ more among their best candidates than overall
CURVATURE_DEVIATION = 0.03
MIN_PATH_WEIGHT = 1e-2
MIN_EXPECTED_COUNT = 1e-2


def compute_path_features(triples: np.ndarray, training_triples: np.ndarray, entity_count: int) -> list[Feature]:
    """`triples` (n, 3) are observed candidates, in ascending order of relation."""
    head_ids, relation_ids, tail_ids = triples.T
    sources, relations, targets = training_triples.T
    graph = Adjacency(np.append(sources, targets), np.append(targets, sources), entity_count)
    has_reverse = np.zeros(len(triples))
    path_weights = np.zeros(len(triples))
    order = np.argsort(relations, kind="stable")
    sorted_relations = relations[order]
    for relation_id in np.unique(relation_ids):
        rows = slice(*relation_ids.searchsorted([relation_id, relation_id + 1]))
        edges = order[slice(*sorted_relations.searchsorted([relation_id, relation_id + 1]))]
        forward = Adjacency(sources[edges], targets[edges], entity_count)
        backward = Adjacency(targets[edges], sources[edges], entity_count)
        has_reverse[rows] = forward.contains_edges(tail_ids[rows], head_ids[rows])
        path_weights[rows] = compute_alternating_path_weights(forward, backward, head_ids[rows], tail_ids[rows])
    neighbor_weights = compute_shared_neighbor_weights(graph, head_ids, tail_ids)
    return [
        Feature(graph.contains_edges(head_ids, tail_ids).astype(float), INTERCEPT_DEVIATION),
        Feature((head_ids == tail_ids).astype(float), INTERCEPT_DEVIATION),
        Feature(has_reverse, INTERCEPT_DEVIATION),
        *_create_log_features(neighbor_weights, MIN_PATH_WEIGHT),
        *_create_log_features(path_weights, MIN_PATH_WEIGHT),
    ]


def compute_competition_features(triples: np.ndarray, log_odds: np.ndarray) -> list[Feature]:
    """Return the log of the expected number of valid triples among the other candidates that share two ids."""
    head_ids, relation_ids, tail_ids = triples.T
    probabilities = compute_sigmoid(log_odds)
    group_keys = (
        pack_ids(relation_ids, head_ids),
        pack_ids(relation_ids, tail_ids),
        pack_ids(np.minimum(head_ids, tail_ids), np.maximum(head_ids, tail_ids)),
    )
    features = []
    for keys in group_keys:
        _, groups = np.unique(keys, return_inverse=True)
        other_sums = np.bincount(groups, probabilities)[groups] - probabilities
        features += _create_log_features(other_sums, MIN_EXPECTED_COUNT)
    return features


def fit_refined_log_odds(
    features: list[Feature], labels: np.ndarray, relation_ids: np.ndarray, base_log_odds: np.ndarray
) -> np.ndarray:
    """Return the (n,) log odds of `labels`. The rows are in ascending order of relation."""
    features = [Feature(values, DEVIATION_FACTOR * scale) for values, scale in features if values.any()]
    offsets = base_log_odds[relation_ids]
    weights = np.ones(len(labels))
    coefficients, held_out_values = cross_fit_by_relation(
        features, labels, weights, offsets, relation_ids, relation_count=len(base_log_odds)
    )
    curve = fit_curve(held_out_values, labels, weights)
    return curve.compute_log_odds(offsets + sum_terms(features, coefficients, relation_ids))


def _create_log_features(values: np.ndarray, floor: float) -> list[Feature]:
    logs = np.log(values + floor)
    logs -= logs.mean()
    return [Feature(logs, COEFFICIENT_DEVIATION), Feature(np.square(logs) / 2, CURVATURE_DEVIATION)]
