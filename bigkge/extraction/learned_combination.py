"""A logistic regression that combines the text and the graph, fitted on labelled facts."""

import numpy as np
import pyarrow as pa

from bigkge.discovery.regression import (
    COEFFICIENT_DEVIATION,
    INTERCEPT_DEVIATION,
    Feature,
    compute_sigmoid,
    fit_by_relation,
    select_rows,
    sum_terms,
)
from bigkge.errors import InputError
from bigkge.extraction.graph_scorer import GraphEvidence
from bigkge.utils.arrays import combine_chunks, dictionary_encode, to_numpy

MIN_LOG_ODDS = -30  # replaces the -inf of a self-loop


def learn_probabilities(facts: pa.Table, evidence: GraphEvidence, labels: pa.Array) -> np.ndarray:
    """Return the (n,) probability that each of `facts` is true, fitted on those whose `labels` are not null."""
    relation_names, relation_ids = dictionary_encode(combine_chunks(facts["relation"]))
    rows = np.flatnonzero(to_numpy(labels.is_valid()))
    rows = rows[np.argsort(relation_ids[rows], kind="stable")]
    is_true = to_numpy(labels.take(rows))
    if is_true.all() or not is_true.any():
        raise InputError(
            f"--valid-labels must label both true and false facts among those extracted, "
            f"but labels {is_true.sum():,} true and {(~is_true).sum():,} false"
        )
    text_scores = to_numpy(facts["text"])
    # A sum over mentions has a long tail, which would dominate a linear term.
    text_scale = np.median(np.abs(text_scores)) or 1
    features = [
        Feature(np.ones(len(facts)), INTERCEPT_DEVIATION),
        Feature(_standardize(np.arcsinh(text_scores / text_scale)), COEFFICIENT_DEVIATION),
        Feature(np.isnan(evidence.scores).astype(float), 0),
        Feature(_standardize(evidence.scores), COEFFICIENT_DEVIATION),
        Feature(_standardize(np.maximum(evidence.log_odds, MIN_LOG_ODDS)), COEFFICIENT_DEVIATION),
        Feature(_standardize(np.log(evidence.relation_ranks)), 0),
    ]
    coefficients = fit_by_relation(
        select_rows(features, rows),
        labels=is_true,
        weights=np.ones(len(rows)),
        offsets=np.zeros(len(rows)),
        relation_ids=relation_ids[rows],
        relation_count=len(relation_names),
    )
    return compute_sigmoid(sum_terms(features, coefficients.by_group, relation_ids))


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return values of mean 0 and variance 1. NaN, which marks a missing value, becomes 0."""
    present_values = values[~np.isnan(values)]
    if not len(present_values):
        return np.zeros(len(values))
    return np.nan_to_num((values - present_values.mean()) / (present_values.std() or 1))
