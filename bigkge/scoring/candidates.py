"""The restriction of a search, or of a ranking, to some entities."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bigkge.scoring.filter_index import HEAD_COLUMN, TAIL_COLUMN
from bigkge.scoring.observed_entities import ObservedEntities
from bigkge.utils.arrays import find_run_starts

type Candidates = np.ndarray | ObservedEntities  # an array has ascending entity ids, which serve every query


class CandidateGroup(NamedTuple):
    query_ids: np.ndarray
    entity_ids: np.ndarray  # ascending


def group_by_candidates(
    candidates: Candidates, relation_ids: np.ndarray, predicts_tail: np.ndarray
) -> Iterator[CandidateGroup]:
    """Partition n > 0 queries for an entity, given by two (n,) arrays, into groups that share their candidates."""
    if isinstance(candidates, np.ndarray):
        yield CandidateGroup(np.arange(len(relation_ids)), candidates)
        return
    keys = 2 * relation_ids.astype(np.int64) + predicts_tail
    order = np.argsort(keys, kind="stable")
    for query_ids in np.split(order, np.flatnonzero(find_run_starts(keys[order]))[1:]):
        column = TAIL_COLUMN if predicts_tail[query_ids[0]] else HEAD_COLUMN
        yield CandidateGroup(query_ids, candidates.get_entity_ids(relation_ids[query_ids[0]], column))
