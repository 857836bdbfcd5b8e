"""Weighted logistic regression in which each group of rows has its own deviation from shared coefficients."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bigkge.utils.parallel import map_in_order

MAX_ITERATIONS = 50
MAX_STEP_HALVINGS = 30
RELATIVE_TOLERANCE = 1e-4
FOLD_COUNT = 3
SHARED_SCALE = 2.0
INTERCEPT_DEVIATION = 0.5
COEFFICIENT_DEVIATION = 0.2
MIN_LOG_ODDS = -700  # float64 holds the inverse of these odds


class Feature(NamedTuple):
    values: np.ndarray  # (n,)
    deviation_scale: float  # how far a relation's coefficient is expected to be from the shared one


class Coefficients(NamedTuple):
    shared: np.ndarray  # (k,)
    by_group: np.ndarray  # (groups, k): shared + deviations


def compute_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(log_odds, MIN_LOG_ODDS)))


class LogisticRegression:
    """Minimizes, over `shared` (k,) and `deviations` (groups, k), by Newton's method:

        sum of weight * log_loss(label, offset + features . (shared + deviations[group]))
        + |shared / shared_scales|^2 / 2 + |deviations / deviation_scales|^2 / 2

    features: (n, k). labels, weights, offsets: (n,). Group g is the rows from group_offsets[g] to group_offsets[g + 1].
    The scales (k,) are the standard deviations of normal priors. A deviation with a scale of 0 stays 0.
    """

    def __init__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        *,
        shared_scales: np.ndarray,
        offsets: np.ndarray | float = 0.0,
        group_offsets: np.ndarray | None = None,
        deviation_scales: np.ndarray | None = None,
    ) -> None:
        self._features = features
        self._labels = labels
        self._weights = weights
        self._offsets = offsets
        if group_offsets is None:
            group_offsets = np.array([0, len(labels)])
        self._groups = [slice(start, stop) for start, stop in pairwise(group_offsets.tolist())]
        self._shared_scales = shared_scales
        self._deviation_scales = np.zeros_like(shared_scales) if deviation_scales is None else deviation_scales

    def fit_coefficients(self, start: Coefficients | None = None) -> Coefficients:
        """The optimum is unique, so `start` affects only the number of iterations."""
        # Row 0 is `shared` and the others are `deviations`, each divided by its scales, so every prior is standard.
        parameters = np.zeros((1 + len(self._groups), len(self._shared_scales)))
        if start is not None:
            parameters[0] = start.shared / self._shared_scales
            scales = self._deviation_scales
            np.divide(start.by_group - start.shared, scales, out=parameters[1:], where=scales > 0)
        log_odds, loss = self._evaluate(parameters)
        for _ in range(MAX_ITERATIONS):
            step = self._compute_newton_step(parameters, log_odds)
            previous_loss = loss
            for _ in range(MAX_STEP_HALVINGS):
                log_odds, loss = self._evaluate(parameters - step)
                if loss <= previous_loss:
                    break
                step /= 2
            parameters -= step
            if previous_loss - loss <= RELATIVE_TOLERANCE * loss:
                break
        return Coefficients(parameters[0] * self._shared_scales, self._get_group_coefficients(parameters))

    def _get_group_coefficients(self, parameters: np.ndarray) -> np.ndarray:
        return parameters[0] * self._shared_scales + parameters[1:] * self._deviation_scales

    def _evaluate(self, parameters: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the (n,) log odds and the loss."""
        log_odds = np.empty(len(self._labels))
        for rows, coefficients in zip(self._groups, self._get_group_coefficients(parameters), strict=True):
            log_odds[rows] = self._features[rows] @ coefficients
        log_odds += self._offsets
        row_losses = np.log1p(np.exp(-np.abs(log_odds))) + np.maximum(log_odds, 0) - self._labels * log_odds
        return log_odds, float(self._weights @ row_losses + np.square(parameters).sum() / 2)

    def _compute_newton_step(self, parameters: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        """The Hessian is block-diagonal but for the shared coefficients, which its Schur complement solves first."""
        probabilities = compute_sigmoid(log_odds)
        residuals = self._weights * (probabilities - self._labels)
        curvatures = self._weights * probabilities * (1 - probabilities)
        features = self._features
        gradients = np.array([residuals[rows] @ features[rows] for rows in self._groups])
        hessians = np.array([(features[rows].T * curvatures[rows]) @ features[rows] for rows in self._groups])

        shared_scales = self._shared_scales
        deviation_scales = self._deviation_scales
        identity = np.eye(len(shared_scales))
        group_gradients = (gradients * deviation_scales + parameters[1:])[..., None]
        group_hessians = hessians * np.outer(deviation_scales, deviation_scales) + identity
        couplings = hessians * np.outer(deviation_scales, shared_scales)
        solved_couplings = np.linalg.solve(group_hessians, couplings)
        shared_gradient = gradients.sum(0) * shared_scales + parameters[0]
        shared_gradient -= (solved_couplings.mT @ group_gradients).sum(0)[:, 0]
        shared_hessian = hessians.sum(0) * np.outer(shared_scales, shared_scales) + identity
        shared_hessian -= (couplings.mT @ solved_couplings).sum(0)
        shared_step = np.linalg.solve(shared_hessian, shared_gradient)
        group_steps = np.linalg.solve(group_hessians, group_gradients)[..., 0] - solved_couplings @ shared_step
        return np.vstack([shared_step, group_steps])


def fit_by_relation(
    features: list[Feature],
    labels: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    relation_ids: np.ndarray,
    relation_count: int,
    start: Coefficients | None = None,
) -> Coefficients:
    """Return coefficients with a group for each relation. The n rows are in ascending order of `relation_ids`."""
    if not len(labels):
        return Coefficients(np.zeros(len(features)), np.zeros((relation_count, len(features))))
    fitted_ids, starts = np.unique(relation_ids, return_index=True)
    regression = LogisticRegression(
        np.stack([feature.values for feature in features], axis=1),
        labels,
        weights,
        shared_scales=np.full(len(features), SHARED_SCALE),
        offsets=offsets,
        group_offsets=np.append(starts, len(labels)),
        deviation_scales=np.array([feature.deviation_scale for feature in features]),
    )
    shared_coefficients, fitted_coefficients = regression.fit_coefficients(
        start and start._replace(by_group=start.by_group[fitted_ids])
    )
    coefficients = np.tile(shared_coefficients, (relation_count, 1))
    coefficients[fitted_ids] = fitted_coefficients
    return Coefficients(shared_coefficients, coefficients)


def cross_fit_by_relation(
    features: list[Feature],
    labels: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    relation_ids: np.ndarray,
    relation_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Run `fit_by_relation` without each fold. Return the mean coefficients, and each row's held-out log odds.

    A relation's coefficients overfit its few positives, so only held-out predictions show how far to trust them.
    """
    folds = np.random.default_rng(0).integers(FOLD_COUNT, size=len(labels))

    def fit_without_fold(fold: int, start: Coefficients | None = None) -> Coefficients:
        rows = np.flatnonzero(folds != fold)
        fold_features = select_rows(features, rows)
        return fit_by_relation(
            fold_features, labels[rows], weights[rows], offsets[rows], relation_ids[rows], relation_count, start
        )

    first_fit = fit_without_fold(0)
    fits = [first_fit, *map_in_order(partial(fit_without_fold, start=first_fit), range(1, FOLD_COUNT))]
    held_out_log_odds = offsets.copy()
    for fold, fit in enumerate(fits):
        rows = np.flatnonzero(folds == fold)
        held_out_log_odds[rows] += sum_terms(select_rows(features, rows), fit.by_group, relation_ids[rows])
    return np.mean([fit.by_group for fit in fits], axis=0), held_out_log_odds


def select_rows(features: list[Feature], rows: np.ndarray) -> list[Feature]:
    return [feature._replace(values=feature.values[rows]) for feature in features]


def sum_terms(features: list[Feature], coefficients: np.ndarray, relation_ids: np.ndarray) -> np.ndarray:
    """Return the (n,) products of each row's features and its relation's row of `coefficients`."""
    sums = np.zeros(len(relation_ids))
    for feature, column in zip(features, coefficients.T, strict=True):
        sums += feature.values * column[relation_ids]
    return sums
