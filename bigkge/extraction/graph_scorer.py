"""Queries about named pairs, answered by a trained model and by its training triples."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigkge.discovery.calibration import load_calibration
from bigkge.graph.dataset import Dataset
from bigkge.inference.name_index import UNKNOWN
from bigkge.inference.vocabulary import SnapshotVocabulary
from bigkge.scoring.filter_index import MISSING, build_filter_index, read_training_windows
from bigkge.scoring.triple_scorer import VALUES_PER_SCORE_CALL, TripleScorer
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.parallel import map_in_order
from bigkge.utils.partitioning import split_range, to_slice

SCORES_PER_BATCH = 1 << 22


class GraphEvidence(NamedTuple):
    """Arrays with an element for each fact, which is NaN if the fact has an unknown name."""

    scores: np.ndarray
    relation_ranks: np.ndarray  # 1 + (candidates that score higher) + (other candidates that score the same) / 2
    log_odds: np.ndarray  # of the model's calibration; all NaN if it has none


class GraphScorer:
    """A name that is in no training triple is treated as unknown."""

    def __init__(self, snapshot: Snapshot, open_dataset: Callable[[], Dataset]) -> None:
        self._entities = SnapshotVocabulary(snapshot, "entity")
        self._relations = SnapshotVocabulary(snapshot, "relation")
        self._triple_scorer = TripleScorer.from_snapshot(snapshot)
        self._calibration = load_calibration(snapshot)
        self._open_dataset = open_dataset

    @property
    def has_padded_names(self) -> bool:
        return self._entities.has_padded_names or self._relations.has_padded_names

    @cached_property
    def dataset(self) -> Dataset:
        """The training data. Scoring does not need it, so it is opened on first use."""
        return self._open_dataset()

    def is_pair_covered(self, pairs: pa.Table) -> np.ndarray:
        """Return whether the model knows both entities of each row."""
        head_ids, tail_ids = self._lookup_pair_ids(pairs)
        return (head_ids != UNKNOWN) & (tail_ids != UNKNOWN)

    def is_pair_linked(self, pairs: pa.Table) -> np.ndarray:
        """Return whether a training triple links each pair, in either direction."""
        head_ids, tail_ids = self._lookup_pair_ids(pairs)
        query_indices, _ = self._find_relations(np.append(head_ids, tail_ids), np.append(tail_ids, head_ids))
        is_linked = np.zeros(len(pairs), bool)
        is_linked[query_indices % len(pairs)] = True
        return is_linked

    def find_linking_triples(self, pairs: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return (pair index, relation id) for each training triple from a pair's head to its tail."""
        head_ids, tail_ids = self._lookup_pair_ids(pairs)
        return self._find_relations(head_ids, tail_ids)

    def score_facts(self, facts: pa.Table, candidate_relations: pa.ChunkedArray) -> GraphEvidence:
        """A fact's relation is ranked among `candidate_relations` for the same pair."""
        head_ids, tail_ids = self._lookup_pair_ids(facts)
        relation_ids = self._relations.lookup_trained_ids(facts["relation"])
        is_covered = (head_ids != UNKNOWN) & (relation_ids != UNKNOWN) & (tail_ids != UNKNOWN)
        evidence = GraphEvidence(*np.full((len(GraphEvidence._fields), len(facts)), np.nan))
        if not is_covered.any():
            return evidence

        head_ids = head_ids[is_covered]
        relation_ids = relation_ids[is_covered]
        tail_ids = tail_ids[is_covered]
        covered_scores = self._triple_scorer.score_triples(head_ids, relation_ids, tail_ids)
        candidate_ids = np.setdiff1d(self._relations.lookup_trained_ids(candidate_relations), [UNKNOWN])

        def rank_relations(rows: slice) -> np.ndarray:
            candidate_scores = self._triple_scorer.score_pairs(head_ids[rows], candidate_ids, tail_ids[rows])
            scores = covered_scores[rows, None]
            rank_increments = (candidate_scores > scores) + (candidate_scores == scores) / 2
            return 1 + rank_increments.sum(axis=1, where=relation_ids[rows, None] != candidate_ids)

        batch_size = min(VALUES_PER_SCORE_CALL // self._triple_scorer.model.dim, SCORES_PER_BATCH // len(candidate_ids))
        batches = map(to_slice, split_range(range(len(head_ids)), batch_size))
        with self._triple_scorer.limit_threads():
            covered_ranks = np.concatenate(list(map_in_order(rank_relations, batches)))
        evidence.scores[is_covered] = covered_scores
        evidence.relation_ranks[is_covered] = covered_ranks
        if self._calibration:
            log_odds = self._calibration.compute_log_odds(head_ids, relation_ids, tail_ids, covered_scores)
            evidence.log_odds[is_covered] = log_odds
        return evidence

    def _lookup_pair_ids(self, pairs: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        return self._entities.lookup_trained_ids(pairs["head"]), self._entities.lookup_trained_ids(pairs["tail"])

    def _find_relations(self, head_ids: np.ndarray, tail_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (index into `head_ids`, relation id) for each training triple with such a head and tail."""
        known_indices = np.flatnonzero((head_ids != UNKNOWN) & (tail_ids != UNKNOWN))
        missing_relations = np.full(len(known_indices), MISSING)
        queries = np.stack([head_ids[known_indices], missing_relations, tail_ids[known_indices]], axis=1)
        query_ids, relation_ids = build_filter_index(queries, read_training_windows(self.dataset)).get_pairs()
        return known_indices[query_ids], relation_ids
