"""Exclusion of a query's own entity, which a translation model ranks first for a symmetric relation."""

from collections.abc import Iterable

import numpy as np

from bigkge.scoring.filter_index import HEAD_COLUMN, MISSING, RELATION_COLUMN, TAIL_COLUMN, FilterIndex, TripleColumns


def find_self_loop_relations(windows: Iterable[TripleColumns]) -> np.ndarray:
    """Return the ids of the relations that have a triple whose head is its tail."""
    relation_ids = [relations[heads == tails] for heads, relations, tails in windows]
    return np.unique(np.concatenate(relation_ids))


def exclude_self_loops(filter_index: FilterIndex, queries: np.ndarray, allowed_relation_ids: np.ndarray) -> FilterIndex:
    """Add the given entity of each head or tail query in `queries` (n, 3), unless its relation is allowed."""
    relation_ids = queries[:, RELATION_COLUMN]
    query_ids = np.flatnonzero((relation_ids != MISSING) & ~np.isin(relation_ids, allowed_relation_ids))
    head_ids = queries[query_ids, HEAD_COLUMN]
    anchor_ids = np.where(head_ids == MISSING, queries[query_ids, TAIL_COLUMN], head_ids)
    return filter_index.add_answers(query_ids, anchor_ids)
