"""Triple classification: a triple is predicted to be true if its score exceeds its relation's threshold."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.labelled_triples import LabelledTriples, load_labelled_splits
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.storage.snapshot_reader import Snapshot


def find_best_threshold(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the threshold with the best accuracy, halfway between two scores. Of several, return the middle one."""
    unique_scores, inverse_indices = np.unique(scores, return_inverse=True)
    below_all_scores = np.nextafter(unique_scores[0], -np.inf)
    midpoints = (unique_scores[:-1] + unique_scores[1:]) / 2
    thresholds = np.concatenate([[below_all_scores], midpoints, unique_scores[-1:]])
    # Raising the threshold past a score makes its negative triples correct and its positive triples incorrect.
    correct_count_changes = np.bincount(inverse_indices, np.where(labels, -1, 1))
    gains = np.concatenate([[0], correct_count_changes.cumsum()])
    best_indices = np.flatnonzero(gains == gains.max())
    return float(thresholds[best_indices[(len(best_indices) - 1) // 2]])


def fit_thresholds(scores: np.ndarray, labelled_triples: LabelledTriples, relation_count: int) -> np.ndarray:
    """Return (relation_count,) thresholds. A relation without triples gets the best threshold for all triples."""
    labels = labelled_triples.labels
    relation_ids = labelled_triples.triples[:, 1]
    thresholds = np.full(relation_count, find_best_threshold(scores, labels))
    order = np.argsort(relation_ids)
    unique_relation_ids, starts = np.unique(relation_ids[order], return_index=True)
    for relation_id, indices in zip(unique_relation_ids, np.split(order, starts[1:]), strict=True):
        thresholds[relation_id] = find_best_threshold(scores[indices], labels[indices])
    return thresholds


def classify_triples(
    snapshot: Snapshot,
    dataset: Dataset,
    split: str,
    adjust_thresholds: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return thresholds fitted on the valid split, and a report of their accuracy on `split`.

    `adjust_thresholds` maps the most accurate thresholds to those that are reported and returned.
    """
    if not dataset.count_triples("valid"):
        raise InputError(f"{dataset.path} has no valid triples to set thresholds on: train with --holdout 0.05")
    scorer = TripleScorer.from_snapshot(snapshot)
    splits = load_labelled_splits(dataset, ["valid", split])
    scores = {name: scorer.score_triples(*labelled.triples.T) for name, labelled in splits.items()}
    thresholds = fit_thresholds(scores["valid"], splits["valid"], dataset.relation_count)
    if adjust_thresholds:
        thresholds = adjust_thresholds(thresholds)

    evaluated = splits[split]
    relation_ids = evaluated.triples[:, 1]
    is_correct = (scores[split] > thresholds[relation_ids]) == evaluated.labels
    triple_counts = np.bincount(relation_ids)
    correct_counts = np.bincount(relation_ids, is_correct)
    fitted_relation_ids = set(splits["valid"].triples[:, 1].tolist())
    relation_names = dataset.relation_table["name"].to_pylist()
    relation_reports = {
        relation_names[relation_id]: {
            "triples": int(triple_counts[relation_id]),
            "accuracy": float(correct_counts[relation_id] / triple_counts[relation_id]),
            "threshold": float(thresholds[relation_id]),
            "own_threshold": relation_id in fitted_relation_ids,
        }
        for relation_id in np.flatnonzero(triple_counts).tolist()
    }
    report = {
        "accuracy": float(is_correct.mean()),
        "split": split,
        "triples": len(relation_ids),
        "true": int(evaluated.labels.sum()),
        "made": evaluated.generated_negative_count,
        "relations": relation_reports,
    }
    return thresholds, report
