"""The observed domain and range of each relation: the heads and the tails of its training triples."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bigkge.scoring.filter_index import TAIL_COLUMN, TripleColumns, pack_ids, select_relations
from bigkge.utils.arrays import find_run_starts


@dataclass(frozen=True)
class ObservedEntities:
    """One ascending list of entities for each side of each relation. List 2r has r's heads, and 2r + 1 its tails."""

    list_offsets: np.ndarray  # (2 * relations + 1,): list i is entity_ids[list_offsets[i] : list_offsets[i + 1]]
    entity_ids: np.ndarray  # (pairs,) int32
    triple_counts: np.ndarray  # (pairs,) int32: the number of triples that have the entity on that side

    def get_entity_ids(self, relation_id: int, column: int) -> np.ndarray:
        """Return the domain of a relation if `column` is HEAD_COLUMN, and its range if it is TAIL_COLUMN."""
        return self.entity_ids[self._get_list_slice(relation_id, column)]

    def get_triple_counts(self, relation_id: int, column: int) -> np.ndarray:
        """Return a count for each entity of `get_entity_ids`."""
        return self.triple_counts[self._get_list_slice(relation_id, column)]

    def _get_list_slice(self, relation_id: int, column: int) -> slice:
        list_id = 2 * relation_id + (column == TAIL_COLUMN)
        return slice(self.list_offsets[list_id], self.list_offsets[list_id + 1])


def find_observed_entities(
    windows: Iterable[TripleColumns], relation_count: int, relation_ids: np.ndarray | None = None
) -> ObservedEntities:
    """Find the lists in one pass over `windows`. With `relation_ids`, those of the other relations are empty."""
    if relation_ids is not None:
        windows = map(partial(select_relations, relation_ids=np.unique(relation_ids)), windows)
    pair_arrays = [np.empty(0, np.int64)]
    for heads, relations, tails in windows:
        head_list_ids = 2 * relations.astype(np.int64)
        pair_arrays += [pack_ids(head_list_ids, heads), pack_ids(head_list_ids + 1, tails)]
    pairs = np.concatenate(pair_arrays)
    pair_arrays.clear()
    pairs.sort()
    run_starts = np.flatnonzero(find_run_starts(pairs))
    unique_pairs = pairs[run_starts]
    return ObservedEntities(
        list_offsets=np.searchsorted(unique_pairs, np.arange(2 * relation_count + 1) << 32),
        entity_ids=unique_pairs.astype(np.int32),
        triple_counts=np.diff(run_starts, append=len(pairs)).astype(np.int32),
    )
