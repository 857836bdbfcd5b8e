"""The tables of `predict`: the best answers to queries that are given by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.errors import InputError
from bigkge.inference.candidate_names import CandidateSource, resolve_candidates
from bigkge.inference.name_index import replace_surrogates
from bigkge.inference.query_encoding import Query, encode_queries
from bigkge.inference.self_loops import exclude_self_loops, find_self_loop_relations
from bigkge.inference.statuses import UNKNOWN_STATUS, create_status_column
from bigkge.inference.stored_model import StoredModel
from bigkge.inference.top_k import TopKResult, TopKSearcher
from bigkge.models.unstructured import Unstructured
from bigkge.readers.batch import TRIPLE_ROLES
from bigkge.scoring.filter_index import (
    HEAD_COLUMN,
    MISSING,
    RELATION_COLUMN,
    FilterIndex,
    TripleColumns,
    build_filter_index,
    select_relations,
)
from bigkge.scoring.observed_entities import find_observed_entities
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.utils.arrays import TEXT, to_arrow
from bigkge.utils.partitioning import split_range, to_slice
from bigkge.utils.progress import show_progress

QUERIES_PER_BATCH = 2048
ANSWERS_PER_BATCH = 1 << 20

type SearchFunction = Callable[[np.ndarray], TopKResult]


@dataclass(frozen=True)
class SearchOptions:
    """`read_options` applies to a file of `candidates`. Each other field is the flag of the same name."""

    top: int
    keep_known: bool = False
    candidates: CandidateSource | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS


class Predictor:
    def __init__(self, model: StoredModel) -> None:
        self.model = model

    def answer_query(self, query: Query, options: SearchOptions) -> pa.Table:
        """Unlike `answer_queries`, this reads only the chunks of names that it needs."""
        columns = zip(self.model.vocabularies, query, strict=True)
        query_ids = np.array([[MISSING if name is None else names.resolve_name(name) for names, name in columns]])
        return self._build_table(query_ids, self._create_search(query_ids, options)(query_ids))

    def answer_queries(
        self, queries: Sequence[Query], options: SearchOptions, mark_unknown: bool, advance: Callable[[int], None]
    ) -> Iterator[pa.Table]:
        """Validate all `queries`, then yield at least one table. `advance` receives each one's number of queries.

        With `mark_unknown` there is a column `status`, and a query with an unknown name has one row without an answer.
        """
        query_ids, statuses = encode_queries(queries, self.model.vocabularies, mark_unknown)
        search = self._create_search(query_ids[statuses != UNKNOWN_STATUS], options)

        def answer_batch(indices: np.ndarray) -> pa.Table:
            is_known = statuses[indices] != UNKNOWN_STATUS
            known_indices = indices[is_known]
            result = search(query_ids[known_indices])
            table = self._build_table(query_ids[known_indices], result)
            row_indices = known_indices[result.query_ids]
            if not is_known.all():
                table = _append_unanswered_rows(table, [queries[index] for index in indices[~is_known].tolist()])
                row_indices = np.concatenate([row_indices, indices[~is_known]])
                table = table.take(to_arrow(np.argsort(row_indices, kind="stable")))
                row_indices.sort()
            if mark_unknown:
                table = table.append_column("status", create_status_column(statuses[row_indices]))
            return table.add_column(0, "query", to_arrow(row_indices + 1))

        def iterate_tables() -> Iterator[pa.Table]:
            for batch in _split_into_batches(len(queries), options.top):
                yield answer_batch(np.arange(batch.start, batch.stop))
                advance(len(batch))

        return iterate_tables()

    def answer_every_head(self, relation: Any, options: SearchOptions) -> Iterator[pa.Table]:
        """Yield the best tails of each head that `relation` has in training, in at least one table."""
        relation_id = self.model.relations.resolve_name(relation)
        relation_count = self.model.snapshot.relation_count
        observed = find_observed_entities(self.model.training_windows, relation_count, np.array([relation_id]))
        head_ids = observed.get_entity_ids(relation_id, HEAD_COLUMN)
        query_ids = np.full((len(head_ids), 3), MISSING)
        query_ids[:, HEAD_COLUMN] = head_ids
        query_ids[:, RELATION_COLUMN] = relation_id
        search = self._create_search(query_ids, options)
        with show_progress("predicting", len(query_ids), "queries") as progress_bar:
            for batch in _split_into_batches(len(query_ids), options.top):
                yield self._build_table(query_ids[to_slice(batch)], search(query_ids[to_slice(batch)]))
                progress_bar.advance(len(batch))

    def find_neighbours(self, name: Any, top: int) -> pa.Table:
        entity_id = self.model.entities.resolve_name(name)
        self_filter = FilterIndex(
            list_ids=np.array([0]), list_offsets=np.array([0, 1]), answer_ids=np.array([entity_id], np.int32)
        )
        result = self._euclidean_searcher.search(np.array([[entity_id, 0, MISSING]]), self_filter, top)
        columns = [self.model.entities.get_names(result.answer_ids), to_arrow(-result.scores)]
        return self.model.labels.add_columns(pa.Table.from_arrays(columns, ["entity", "distance"]))

    def _create_search(self, queries: np.ndarray, options: SearchOptions) -> SearchFunction:
        """Return the function that answers any batch of `queries` (n, 3)."""
        relation_ids = np.unique(queries[:, RELATION_COLUMN])
        predicts_relation = MISSING in relation_ids
        if predicts_relation and options.candidates is not None:
            raise InputError("--candidates restricts the entities, so it cannot be used in a query for a relation")
        candidates = resolve_candidates(self.model, options.candidates, relation_ids, options.read_options)
        windows = [] if options.keep_known or not len(queries) else self._get_filter_windows()
        if len(queries) > QUERIES_PER_BATCH and windows and not predicts_relation:
            windows = [select_relations(window, relation_ids) for window in windows]

        def search(batch: np.ndarray) -> TopKResult:
            filter_index = FilterIndex.create_empty(len(batch))
            if windows and len(batch):
                # Matching one query with a window takes too little time to repay a thread.
                filter_index = build_filter_index(batch, windows, thread_count=1 if len(batch) == 1 else None)
                filter_index = exclude_self_loops(filter_index, batch, self._self_loop_relation_ids)
            return self._searcher.search(batch, filter_index, options.top, candidates)

        return search

    def _build_table(self, queries: np.ndarray, result: TopKResult) -> pa.Table:
        given_ids = queries[result.query_ids]
        id_columns = np.where(given_ids == MISSING, result.answer_ids[:, None], given_ids).T
        columns = {
            role: vocabulary.get_names(ids)
            for role, vocabulary, ids in zip(TRIPLE_ROLES, self.model.vocabularies, id_columns, strict=True)
        }
        columns["score"] = to_arrow(result.scores)
        if calibration := self.model.calibration:
            head_ids, relation_ids, tail_ids = id_columns
            scorer = self.model.scorer
            with scorer.limit_threads():  # a probability is a function of the mean score of both directions
                scores = (
                    scorer.score_triples(head_ids, relation_ids, tail_ids) if scorer.model.reciprocal else result.scores
                )
            columns["probability"] = to_arrow(
                calibration.compute_probabilities(head_ids, relation_ids, tail_ids, scores)
            )
        return self.model.labels.add_columns(pa.Table.from_arrays(list(columns.values()), list(columns)))

    def _get_filter_windows(self) -> list[TripleColumns]:
        try:
            return self.model.training_windows
        except InputError as error:
            raise type(error)(f"{error}. With --keep-known, predict needs no dataset") from None

    def _create_searcher(self, scorer: TripleScorer) -> TopKSearcher:
        model = self.model
        return TopKSearcher(scorer, model.embeddings, model.entities.trained_mask, model.relations.trained_mask)

    @cached_property
    def _searcher(self) -> TopKSearcher:
        return self._create_searcher(self.model.scorer)

    @cached_property
    def _euclidean_searcher(self) -> TopKSearcher:
        """The score of the Unstructured model is the negated distance between head and tail."""
        model = Unstructured("l2", self.model.snapshot.dim)
        relation_table = model.pack_arrays({}, relation_count=1)
        return self._create_searcher(TripleScorer(model, self.model.embeddings, relation_table, self.model.device))

    @cached_property
    def _self_loop_relation_ids(self) -> np.ndarray:
        return find_self_loop_relations(self.model.training_windows)


def _split_into_batches(query_count: int, top: int) -> list[range]:
    """Return at least one range of queries."""
    batch_size = max(1, min(QUERIES_PER_BATCH, ANSWERS_PER_BATCH // top))
    return list(split_range(range(query_count), batch_size)) or [range(0)]


def _append_unanswered_rows(table: pa.Table, queries: Sequence[Query]) -> pa.Table:
    """Add a row for each query, with its given names and null in every other column."""
    columns = {}
    for role, names in zip(TRIPLE_ROLES, zip(*queries, strict=True), strict=True):
        columns[role] = pa.array([None if name is None else replace_surrogates(str(name)) for name in names], TEXT)
    return pa.concat_tables([table, pa.table(columns)], promote_options="default")
