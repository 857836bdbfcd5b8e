"""Thresholds for classifying all of a relation's pairs, of which few are true."""

import numpy as np

from bigkge.discovery.sampling import TripleSample


def fit_shortlist_thresholds(sample: TripleSample, fact_counts: np.ndarray, fallbacks: np.ndarray) -> np.ndarray:
    """Return (relations,) thresholds that maximize each relation's estimated F1 over the pairs of `sample`.

    `fact_counts` has each relation's number of known facts. A relation that `sample` lacks keeps its `fallbacks`.
    """
    thresholds = fallbacks.copy()
    relation_ids, starts = np.unique(sample.triples[:, 1], return_index=True)
    for relation_id, rows in zip(relation_ids, np.split(np.arange(len(sample.scores)), starts)[1:], strict=True):
        rows = rows[np.argsort(-sample.scores[rows])]
        thresholds[relation_id] = _find_best_f1_threshold(sample.select_rows(rows), fact_counts[relation_id])
    return thresholds


def _find_best_f1_threshold(sample: TripleSample, fact_count: int) -> float:
    """F1 = 2 TP / (TP + FP + fact_count), with TP = fact_count * (the recall of valid triples).

    `sample` is in descending order of score. Without valid triples, FP is limited to `fact_count` instead.
    """
    false_positive_counts = np.cumsum(sample.weights * ~sample.labels)
    if sample.labels.any():
        true_positive_counts = fact_count * np.cumsum(sample.labels) / np.count_nonzero(sample.labels)
        last_row = np.argmax(true_positive_counts / (true_positive_counts + false_positive_counts + fact_count))
    else:
        last_row = np.argmin(np.abs(false_positive_counts - fact_count))
    return float(np.nextafter(sample.scores[last_row], -np.inf))
