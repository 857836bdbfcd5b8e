"""The known answers of queries, which filtered ranking and `predict` exclude and `extract` looks up.

A query is a row of head, relation and tail ids in which one id is MISSING. This module uses only numpy, so that
`predict` waits for no compilation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bigkge.graph.dataset import Dataset
from bigkge.utils.arrays import compute_offsets, find_run_starts
from bigkge.utils.parallel import map_in_order

MISSING = -1
HEAD_COLUMN, RELATION_COLUMN, TAIL_COLUMN = range(3)

EMPTY_BUCKET = -1
COLLIDING_BUCKET = -2
MIN_BUCKET_BITS = 16
MAX_BUCKET_BITS = 26
FIRST_MULTIPLIER = np.uint32(0x9E3779B1)
SECOND_MULTIPLIER = np.uint32(0x85EBCA77)

type TripleColumns = tuple[np.ndarray, ...]  # the int32 ids of n heads, n relations and n tails


@dataclass(frozen=True)
class FilterIndex:
    """One ascending list of answers for each query. Equal queries share a list, so a hub's answers are stored once."""

    list_ids: np.ndarray  # (queries,): the list of each query
    list_offsets: np.ndarray  # (lists + 1,): list i is answer_ids[list_offsets[i] : list_offsets[i + 1]]
    answer_ids: np.ndarray  # (pairs,) int32

    @classmethod
    def create_empty(cls, query_count: int) -> FilterIndex:
        return cls(np.zeros(query_count, np.int64), np.zeros(2, np.int64), np.empty(0, np.int32))

    @classmethod
    def from_pairs(cls, list_ids: np.ndarray, list_count: int, pairs: np.ndarray) -> FilterIndex:
        """`pairs` has `list_id << 32 | answer_id` for each answer, possibly repeated. It is sorted in place."""
        pairs.sort()
        pairs = pairs[find_run_starts(pairs)]
        list_offsets = np.searchsorted(pairs, np.arange(list_count + 1) << 32)
        return cls(list_ids, list_offsets, pairs.astype(np.int32))

    def get_answers(self, query_id: int) -> np.ndarray:
        list_id = self.list_ids[query_id]
        return self.answer_ids[self.list_offsets[list_id] : self.list_offsets[list_id + 1]]

    def get_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `query_ids` and `answer_ids`, both (pairs,). A shared list appears once, under one of its queries."""
        query_by_list = np.zeros(len(self.list_offsets) - 1, np.int32)
        query_by_list[self.list_ids] = np.arange(len(self.list_ids))
        return query_by_list.repeat(np.diff(self.list_offsets)), self.answer_ids

    def add_answers(self, query_ids: np.ndarray, answer_ids: np.ndarray) -> FilterIndex:
        """Return the index with `answer_ids[i]` added to the list of query `query_ids[i]`."""
        list_count = len(self.list_offsets) - 1
        pair_list_ids = np.arange(list_count).repeat(np.diff(self.list_offsets))
        existing_pairs = pack_ids(pair_list_ids, self.answer_ids)
        added_pairs = pack_ids(self.list_ids[query_ids], answer_ids)
        return FilterIndex.from_pairs(self.list_ids, list_count, np.concatenate([existing_pairs, added_pairs]))

    def select_queries(self, query_ids: np.ndarray) -> FilterIndex:
        """Return the index of these queries alone, renumbered from 0."""
        selected_lists, list_ids = np.unique(self.list_ids[query_ids], return_inverse=True)
        starts = self.list_offsets[selected_lists]
        list_sizes = self.list_offsets[selected_lists + 1] - starts
        list_offsets = compute_offsets(list_sizes)
        pair_indices = np.arange(list_offsets[-1]) + (starts - list_offsets[:-1]).repeat(list_sizes)
        return FilterIndex(list_ids, list_offsets, self.answer_ids[pair_indices])

    def select_answers(self, answer_ids: np.ndarray) -> FilterIndex:
        """Return the index of the ascending `answer_ids` alone, each replaced by its index among them."""
        indices, is_selected = find_sorted_indices(answer_ids, self.answer_ids)
        list_offsets = compute_offsets(is_selected)[self.list_offsets]
        return FilterIndex(self.list_ids, list_offsets, indices[is_selected].astype(np.int32))


def find_sorted_indices(sorted_ids: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each of `ids` in the ascending, distinct `sorted_ids`, and whether it is present."""
    indices = np.searchsorted(sorted_ids, ids)
    return indices, np.searchsorted(sorted_ids, ids, side="right") > indices


def read_training_windows(dataset: Dataset, thread_count: int | None = None) -> Iterator[TripleColumns]:
    return map_in_order(dataset.read_window, range(dataset.window_count), thread_count)


def select_relations(window: TripleColumns, relation_ids: np.ndarray) -> TripleColumns:
    """Return the triples of `window` that have one of `relation_ids`."""
    rows = np.flatnonzero(np.isin(window[RELATION_COLUMN], relation_ids, kind="table"))
    return tuple(column.take(rows) for column in window)


def build_filter_index(
    queries: np.ndarray,
    windows: Iterable[TripleColumns],
    answer_range: range | None = None,
    thread_count: int | None = None,
) -> FilterIndex:
    """Find the answers of `queries` (n, 3) in one pass over `windows`, holding only the matches in memory.

    With `answer_range`, the index has only the answers in that range, as offsets from its start.
    """
    if not len(queries):
        return FilterIndex.create_empty(0)
    list_ids = np.empty(len(queries), np.int64)
    list_count = 0
    matchers = []
    for column in get_missing_columns(queries):
        is_in_column = queries[:, column] == MISSING
        matcher = _QueryMatcher(queries[is_in_column], column, list_count)
        list_ids[is_in_column] = matcher.list_ids
        list_count += matcher.list_count
        matchers.append(matcher)

    def find_pairs(window: TripleColumns) -> np.ndarray:
        return np.concatenate([matcher.find_pairs(window, answer_range) for matcher in matchers])

    pairs = np.concatenate(list(map_in_order(find_pairs, windows, thread_count)))
    return FilterIndex.from_pairs(list_ids, list_count, pairs)


def get_missing_columns(queries: np.ndarray) -> list[int]:
    """Return the columns that are MISSING in at least one of `queries` (n, 3)."""
    return np.flatnonzero((queries == MISSING).any(axis=0)).tolist()


class _QueryMatcher:
    """Joins triples with queries that all lack `answer_column`. A query's key is its two other ids.

    A hash table without probing holds the index of each bucket's only key. Binary search resolves the few buckets
    that have several keys.
    """

    def __init__(self, queries: np.ndarray, answer_column: int, first_list_id: int) -> None:
        self._answer_column = answer_column
        self._first_list_id = first_list_id
        self._first_column = TAIL_COLUMN if answer_column == HEAD_COLUMN else HEAD_COLUMN
        self._second_column = TAIL_COLUMN if answer_column == RELATION_COLUMN else RELATION_COLUMN
        query_keys = pack_ids(queries[:, self._first_column], queries[:, self._second_column])
        self._keys, key_indices = np.unique(query_keys, return_inverse=True)
        self.list_ids = first_list_id + key_indices
        self.list_count = len(self._keys)

        self._bucket_bits = min(max(self.list_count.bit_length() + 4, MIN_BUCKET_BITS), MAX_BUCKET_BITS)
        buckets = self._compute_buckets((self._keys >> 32).astype(np.int32), self._keys.astype(np.int32))
        self._hash_table = np.full(1 << self._bucket_bits, EMPTY_BUCKET, np.int32)
        self._hash_table[buckets] = np.arange(self.list_count)
        is_overwritten = self._hash_table[buckets] != np.arange(self.list_count)
        self._hash_table[buckets[is_overwritten]] = COLLIDING_BUCKET

    def find_pairs(self, window: TripleColumns, answer_range: range | None) -> np.ndarray:
        """Return `list_id << 32 | answer_id` for each triple of `window` that answers a query."""
        rows, key_indices = self._match_keys(window[self._first_column], window[self._second_column])
        answer_ids = window[self._answer_column].take(rows)
        pairs = pack_ids(self._first_list_id + key_indices, answer_ids)
        if answer_range is None:
            return pairs
        is_in_range = (answer_ids >= answer_range.start) & (answer_ids < answer_range.stop)
        return pairs[is_in_range] - answer_range.start

    def _match_keys(self, first_ids: np.ndarray, second_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows whose two ids form a query's key, and the index of each one's key."""
        if self.list_count == 1:  # for a single `predict`, one comparison is ten times as fast as hashing
            rows = np.flatnonzero(first_ids == int(self._keys[0] >> 32))
            key_indices = np.zeros(len(rows), np.int32)
        else:
            entries = self._hash_table.take(self._compute_buckets(first_ids, second_ids))
            rows = np.flatnonzero(entries != EMPTY_BUCKET)
            key_indices = entries.take(rows)
        keys = pack_ids(first_ids.take(rows), second_ids.take(rows))
        collisions = np.flatnonzero(key_indices == COLLIDING_BUCKET)
        key_indices[collisions] = np.searchsorted(self._keys, keys[collisions]).clip(max=self.list_count - 1)
        matches = np.flatnonzero(self._keys.take(key_indices) == keys)
        return rows.take(matches), key_indices.take(matches)

    def _compute_buckets(self, first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
        hashes = first_ids.view(np.uint32) * FIRST_MULTIPLIER
        hashes += second_ids.view(np.uint32) * SECOND_MULTIPLIER
        hashes >>= 32 - self._bucket_bits
        return hashes


def pack_ids(high_ids: np.ndarray, low_ids: np.ndarray) -> np.ndarray:
    return high_ids.astype(np.int64) << 32 | low_ids
