"""Link prediction metrics: mean rank, mean reciprocal rank and hits@k."""

from typing import Any

import numpy as np
import pyarrow as pa

from bigkge.evaluation.ranker import Ranks
from bigkge.graph.dataset import CATEGORIES

Report = dict[str, Any]

HITS_CUTOFFS = (1, 3, 10)
HEAD_SIDE, TAIL_SIDE = range(2)  # the columns of `Ranks`


def compute_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Return the metrics of all `ranks`, whatever their shape."""
    return _compute_group_metrics(ranks.reshape(-1, 1), np.zeros(ranks.size, int))[0]


def build_report(ranks: Ranks, relation_ids: np.ndarray, relation_table: pa.Table) -> Report:
    """Return the metrics overall and by side, and the same for each category and each relation that has triples."""
    relation_names = relation_table["name"].to_pylist()
    category_ids = np.array([CATEGORIES.index(category) for category in relation_table["category"].to_pylist()])
    overall_summary = _summarize_by_key(ranks, np.zeros_like(relation_ids))[0]
    category_summaries = _summarize_by_key(ranks, category_ids[relation_ids])
    relation_summaries = _summarize_by_key(ranks, relation_ids)
    return {
        **overall_summary,
        "categories": {CATEGORIES[category_id]: summary for category_id, summary in category_summaries.items()},
        "relations": {relation_names[relation_id]: summary for relation_id, summary in relation_summaries.items()},
    }


def _summarize_by_key(ranks: Ranks, keys: np.ndarray) -> dict[int, Report]:
    """Summarize the triples that share a value of `keys` (triples,), on both sides together and on each."""
    unique_keys, group_ids = np.unique(keys, return_inverse=True)
    summaries = _summarize_sides(ranks, group_ids, [HEAD_SIDE, TAIL_SIDE])
    head_summaries = _summarize_sides(ranks, group_ids, [HEAD_SIDE])
    tail_summaries = _summarize_sides(ranks, group_ids, [TAIL_SIDE])
    return {
        key: summaries[i] | {"head": head_summaries[i], "tail": tail_summaries[i]}
        for i, key in enumerate(unique_keys.tolist())
    }


def _summarize_sides(ranks: Ranks, group_ids: np.ndarray, sides: list[int]) -> list[Report]:
    query_counts = (len(sides) * np.bincount(group_ids)).tolist()
    filtered_metrics = _compute_group_metrics(ranks.filtered[:, sides], group_ids)
    raw_metrics = _compute_group_metrics(ranks.raw[:, sides], group_ids)
    return [
        {"queries": query_count, "filtered": filtered, "raw": raw}
        for query_count, filtered, raw in zip(query_counts, filtered_metrics, raw_metrics, strict=True)
    ]


def _compute_group_metrics(ranks: np.ndarray, group_ids: np.ndarray) -> list[dict[str, float]]:
    """Return the metrics of each group of rows of `ranks` (n, sides). `group_ids` start at 0 and have no gaps."""
    terms = {"mr": ranks, "mrr": 1 / ranks} | {f"hits@{cutoff}": ranks <= cutoff for cutoff in HITS_CUTOFFS}
    group_sizes = np.bincount(group_ids)
    means = {name: (np.bincount(group_ids, values.mean(1)) / group_sizes).tolist() for name, values in terms.items()}
    return [{name: means[name][group_id] for name in terms} for group_id in range(len(group_sizes))]
