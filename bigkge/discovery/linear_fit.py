"""Fitting the `LinearPredictor` and its curves to a sample.

Each relation has its own coefficients, which a prior pulls towards shared ones. A relation without valid triples so
gets the shared coefficients, applied to its own statistics in train.
"""

import numpy as np

from bigkge.discovery.calibration import LinearPredictor, LogOddsCurve
from bigkge.discovery.features import TripleFeatures
from bigkge.discovery.regression import LogisticRegression, cross_fit_by_relation
from bigkge.discovery.sampling import TripleSample
from bigkge.utils.partitioning import split_range, to_slice

MIN_NORMALIZED_SLOPE = 0.05  # a higher score always raises the value
ENTRIES_PER_BATCH = 1 << 16
POSITIVES_ABOVE_LAST_KNOT = 2
NEGATIVES_ABOVE_LAST_KNOT = 20
POSITIVES_IN_END_SEGMENT = 30
POSITIVES_GROWTH_PER_SEGMENT = 3
CURVE_DEVIATION = 0.5


def fit_predictor(
    sample: TripleSample, features: TripleFeatures, self_loop_counts: np.ndarray
) -> tuple[LinearPredictor, np.ndarray]:
    """Fit the regression, and sum all its terms but the score's into one bias for each side.

    Also return the (n,) held-out values of the sample.
    """
    relation_ids = sample.triples[:, 1]
    coefficients, held_out_values = cross_fit_by_relation(
        features.compute_features(sample.triples, sample.scores),
        sample.labels,
        sample.weights,
        features.base_log_odds[relation_ids],
        relation_ids,
        relation_count=len(self_loop_counts),
    )
    slopes = np.maximum(coefficients[:, 1], MIN_NORMALIZED_SLOPE) / features.normalizer.scale
    relation_coefficients, side_coefficients = np.hsplit(coefficients[:, 2:], [features.relation_features.shape[1]])
    intercepts = features.base_log_odds + coefficients[:, 0] - slopes * features.normalizer.centers
    intercepts += (relation_coefficients * features.relation_features).sum(axis=1)

    list_intercepts = intercepts.repeat(2) / 2
    list_count = len(list_intercepts)
    observed_coefficients, unobserved_coefficients = np.split(side_coefficients.reshape(list_count, -1).T, 2)
    observed_biases = np.empty(len(features.keys), np.float32)
    for rows in map(to_slice, split_range(range(len(observed_biases)), ENTRIES_PER_BATCH)):
        list_ids = features.keys[rows] >> 32
        terms = observed_coefficients.take(list_ids, axis=1) * features.get_observed_columns(rows)
        observed_biases[rows] = list_intercepts[list_ids] + terms.sum(axis=0)
    unobserved_terms = unobserved_coefficients * features.get_unobserved_columns(np.arange(list_count))
    # Translation models score every self-loop highly, so its odds are scaled by the share of entities that have one.
    with np.errstate(divide="ignore"):
        self_loop_biases = np.log(np.minimum(1, self_loop_counts / features.side_sizes.min(axis=1)))
    predictor = LinearPredictor(
        slopes=slopes,
        self_loop_biases=self_loop_biases,
        observed_keys=features.keys,
        observed_biases=observed_biases,
        unobserved_biases=list_intercepts + unobserved_terms.sum(axis=0),
    )
    return predictor, held_out_values


def fit_curve(values: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> LogOddsCurve:
    """Fit the log odds of `labels` as a function of `values`, with a prior against each change of slope."""
    positive_values = np.sort(values[labels])[::-1]
    positive_count = len(positive_values)
    if not positive_count:
        return LogOddsCurve(np.zeros(1), np.zeros(1))
    indices = [min(POSITIVES_ABOVE_LAST_KNOT, positive_count - 1), positive_count - 1]
    index = POSITIVES_IN_END_SEGMENT
    while index < positive_count / 2:
        indices += [index, positive_count - index]
        index *= POSITIVES_GROWTH_PER_SEGMENT
    # Above the sampled negatives, the odds would be extrapolated from positives alone.
    highest_negatives = np.sort(values[~labels])[-NEGATIVES_ABOVE_LAST_KNOT:]
    knots = np.unique(np.minimum(positive_values[indices], highest_negatives.min(initial=np.inf)))

    def compute_basis(points: np.ndarray) -> np.ndarray:
        hinges = np.maximum(0, np.minimum(points, knots[-1])[:, None] - knots[:-1])
        return np.column_stack([np.ones(len(points)), hinges])

    scales = np.full(len(knots), CURVE_DEVIATION)
    offsets = np.minimum(values, knots[-1])
    regression = LogisticRegression(compute_basis(values), labels, weights, shared_scales=scales, offsets=offsets)
    coefficients, _ = regression.fit_coefficients()
    return LogOddsCurve(knots, np.maximum.accumulate(knots + compute_basis(knots) @ coefficients))
