"""The best answers to a batch of queries. Their scores come from `TripleScorer`, with or without a shortlist."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bigkge.inference.candidate_table import CandidateTable
from bigkge.scoring.candidates import Candidates, group_by_candidates
from bigkge.scoring.filter_index import (
    HEAD_COLUMN,
    MISSING,
    RELATION_COLUMN,
    TAIL_COLUMN,
    FilterIndex,
    find_sorted_indices,
)
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.storage.chunk_reader import ChunkReader
from bigkge.utils.arrays import compute_offsets
from bigkge.utils.parallel import get_thread_count, map_in_order, use_one_torch_thread
from bigkge.utils.partitioning import get_partition
lazy from bigkge.inference.shortlist import create_shortlister

# Sizes of a search, in queries * candidates * dim.
VALUES_PER_TASK = 1 << 23  # less work than this does not repay the cost of a thread
MIN_SHORTLIST_VALUES = 1 << 16  # a smaller search takes less time than preparing a shortlist
NUMPY_VALUE_BUDGET = 1 << 27  # numpy scores this many in less time than importing torch takes
QUERY_OVERHEAD_VALUES = 1 << 15  # the fixed cost of scoring every candidate of one query

MAX_SHORTLIST_TOP = 4096  # for a larger `top`, every candidate is scored
DIRECTION_BY_COLUMN = {HEAD_COLUMN: -1, RELATION_COLUMN: None, TAIL_COLUMN: 1}


class TopKResult(NamedTuple):
    """Three arrays with an element for each answer."""

    query_ids: np.ndarray
    answer_ids: np.ndarray
    scores: np.ndarray

    def select_answers(self, indices: np.ndarray) -> TopKResult:
        return TopKResult(self.query_ids[indices], self.answer_ids[indices], self.scores[indices])


EMPTY_RESULT = TopKResult(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


class TopKSearcher:
    def __init__(
        self, scorer: TripleScorer, entities: ChunkReader, entity_mask: np.ndarray, relation_mask: np.ndarray
    ) -> None:
        """The masks are true for the entities and the relations that may be answers."""
        self._scorer = scorer
        self._entities = entities
        self._entity_mask = entity_mask
        self._allowed_relation_ids = np.flatnonzero(relation_mask)
        self._all_entities = CandidateTable(entities, entity_mask)
        self._remaining_numpy_values = 0 if scorer.uses_torch or "torch" in sys.modules else NUMPY_VALUE_BUDGET

    def search(
        self, queries: np.ndarray, filter_index: FilterIndex, top: int, candidates: Candidates | None = None
    ) -> TopKResult:
        """Return the `top` best answers to each of `queries` (n, 3), in the order of `merge_top_k`.

        The answers in `filter_index` are excluded. `candidates` restricts the queries for an entity.
        """
        unique_queries, first_indices, inverse_indices = np.unique(
            queries, axis=0, return_index=True, return_inverse=True
        )
        results = []
        for query_ids, table in self._group_queries(unique_queries, candidates):
            group_filter = filter_index.select_queries(first_indices[query_ids])
            group_results = self._search_group(unique_queries[query_ids], table, group_filter, top)
            results += [result._replace(query_ids=query_ids[result.query_ids]) for result in group_results]
        return _expand_duplicate_queries(merge_top_k(results, top), inverse_indices)

    def _group_queries(
        self, queries: np.ndarray, candidates: Candidates | None
    ) -> Iterator[tuple[np.ndarray, CandidateTable | None]]:
        """Yield the ids of queries that share their candidates, and those candidates, or None for the relations."""
        predicts_relation = queries[:, RELATION_COLUMN] == MISSING
        if predicts_relation.any():
            yield np.flatnonzero(predicts_relation), None
        query_ids = np.flatnonzero(~predicts_relation)
        if not len(query_ids):
            return
        if candidates is None:
            yield query_ids, self._all_entities
            return
        predicts_tail = queries[query_ids, TAIL_COLUMN] == MISSING
        for group in group_by_candidates(candidates, queries[query_ids, RELATION_COLUMN], predicts_tail):
            yield query_ids[group.query_ids], CandidateTable(self._entities, self._entity_mask, group.entity_ids)

    def _search_group(
        self, queries: np.ndarray, table: CandidateTable | None, filter_index: FilterIndex, top: int
    ) -> list[TopKResult]:
        """Return unsorted results that include the `top` best answers to distinct `queries`."""
        if table is not None and self._should_use_shortlist(len(queries), table.row_count, top):
            with use_one_torch_thread():
                results = self._search_with_shortlist(queries, table, filter_index, top)
            if results is not None:
                return results
        answer_ids = self._allowed_relation_ids if table is None else table.list_allowed_ids()
        with self._scorer.limit_threads():
            return [
                self._search_exhaustively(queries, query_id, answer_ids, filter_index, top)
                for query_id in range(len(queries))
            ]

    def _should_use_shortlist(self, query_count: int, candidate_count: int, top: int) -> bool:
        """A shortlist needs torch, which is imported only once the searches so far would have repaid that."""
        if top > MAX_SHORTLIST_TOP or not candidate_count:
            return False
        values_per_query = candidate_count * self._scorer.model.dim
        if self._scorer.model.groups_by_relation:  # its shortlists take one call of `Model.score` for each query too
            return values_per_query >= MIN_SHORTLIST_VALUES
        value_count = query_count * (values_per_query + QUERY_OVERHEAD_VALUES)
        self._remaining_numpy_values -= value_count
        return self._remaining_numpy_values < 0 and value_count >= MIN_SHORTLIST_VALUES

    def _search_with_shortlist(
        self, queries: np.ndarray, table: CandidateTable, filter_index: FilterIndex, top: int
    ) -> list[TopKResult] | None:
        """Return None if no float32 scan applies to `queries`."""
        predicts_tail = queries[:, TAIL_COLUMN] == MISSING
        anchors = self._entities.gather_rows(np.where(predicts_tail, queries[:, HEAD_COLUMN], queries[:, TAIL_COLUMN]))
        shortlister = create_shortlister(self._scorer, anchors, queries[:, RELATION_COLUMN], predicts_tail, table)
        if shortlister is None:
            return None
        value_count = len(queries) * table.row_count * self._scorer.model.dim
        task_count = min(get_thread_count(), table.block_count, value_count // VALUES_PER_TASK + 1)

        def search_partition(index: int) -> list[TopKResult]:
            block_indices = get_partition(range(table.block_count), index, task_count)
            results: list[TopKResult] = []
            for query_ids, answer_ids in shortlister.iterate_shortlists(block_indices, filter_index, top):
                if results:  # many ties produce several long shortlists, whose results must not accumulate
                    results = [merge_top_k(results, top)]
                results.append(self._score_shortlist(queries, query_ids, answer_ids))
            return results

        partition_results = map_in_order(search_partition, range(task_count), task_count)
        return [result for results in partition_results for result in results]

    def _score_shortlist(self, queries: np.ndarray, query_ids: np.ndarray, answer_ids: np.ndarray) -> TopKResult:
        scores = np.empty(len(answer_ids))
        if self._scorer.model.groups_by_relation:
            # Grouping would change the order of summation, so a score would depend on the other queries in the batch.
            for query_id in np.unique(query_ids):
                indices = np.flatnonzero(query_ids == query_id)
                scores[indices] = self._score_answers(queries[[query_id]], answer_ids[indices])
        else:
            for column in (HEAD_COLUMN, TAIL_COLUMN):
                indices = np.flatnonzero(queries[query_ids, column] == MISSING)
                if len(indices):
                    scores[indices] = self._score_answers(queries[query_ids[indices]], answer_ids[indices])
        return TopKResult(query_ids, answer_ids, scores)

    def _search_exhaustively(
        self, queries: np.ndarray, query_id: int, answer_ids: np.ndarray, filter_index: FilterIndex, top: int
    ) -> TopKResult:
        """Return the `top` best answers to one query, unsorted, by scoring all of the ascending `answer_ids`."""
        known_indices, is_present = find_sorted_indices(answer_ids, filter_index.get_answers(query_id))
        answer_ids = np.delete(answer_ids, known_indices[is_present])
        task_count = len(answer_ids) * self._scorer.model.dim // VALUES_PER_TASK + 1

        def search_partition(partition_ids: np.ndarray) -> TopKResult:
            scores = self._score_answers(queries[[query_id]], partition_ids)
            return _select_best(TopKResult(np.full(len(scores), query_id), partition_ids, scores), top)

        partitions = np.array_split(answer_ids, task_count)
        results = map_in_order(search_partition, partitions, min(get_thread_count(), task_count))
        return _select_best(_concatenate_results(list(results)), top)

    def _score_answers(self, queries: np.ndarray, answer_ids: np.ndarray) -> np.ndarray:
        """Score n answers to `queries`, which are (n, 3) or (1, 3), and all lack the same column."""
        column = queries[0].tolist().index(MISSING)
        id_columns = list(queries.T)
        id_columns[column] = answer_ids
        head_ids, relation_ids, tail_ids = id_columns
        return self._scorer.score_triples(head_ids, relation_ids, tail_ids, DIRECTION_BY_COLUMN[column])


def merge_top_k(results: list[TopKResult], top: int) -> TopKResult:
    """Return each query's `top` best answers, sorted by query, then by descending score, then by answer id."""
    merged = _concatenate_results(results)
    order = np.lexsort((merged.answer_ids, -merged.scores, merged.query_ids))
    sorted_query_ids = merged.query_ids[order]
    indices_in_query = np.arange(len(order)) - np.searchsorted(sorted_query_ids, sorted_query_ids)
    return merged.select_answers(order[indices_in_query < top])


def _select_best(result: TopKResult, top: int) -> TopKResult:
    """Return the `top` best answers to a single query, in their given order. Of tied answers, the first are kept."""
    if len(result.scores) <= top:
        return result
    cutoff = np.partition(result.scores, -top)[-top]
    is_kept = result.scores > cutoff
    tied_indices = np.flatnonzero(result.scores == cutoff)
    is_kept[tied_indices[: top - np.count_nonzero(is_kept)]] = True
    return result.select_answers(np.flatnonzero(is_kept))


def _concatenate_results(results: list[TopKResult]) -> TopKResult:
    results = [EMPTY_RESULT, *results]
    return TopKResult(
        query_ids=np.concatenate([result.query_ids for result in results]),
        answer_ids=np.concatenate([result.answer_ids for result in results]),
        scores=np.concatenate([result.scores for result in results]),
    )


def _expand_duplicate_queries(result: TopKResult, inverse_indices: np.ndarray) -> TopKResult:
    """Give query i the answers of unique query `inverse_indices[i]`. `result` is sorted by query."""
    starts = np.searchsorted(result.query_ids, inverse_indices)
    answer_counts = np.searchsorted(result.query_ids, inverse_indices, side="right") - starts
    query_ids = np.arange(len(inverse_indices)).repeat(answer_counts)
    indices_in_query = np.arange(len(query_ids)) - compute_offsets(answer_counts)[query_ids]
    return result.select_answers(starts[query_ids] + indices_in_query)._replace(query_ids=query_ids)
