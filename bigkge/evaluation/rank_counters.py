"""Counting the candidates that score better than, or the same as, each query's target.

A counter compares float64 values that decrease as scores increase, such as distances.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from bigkge.kernels.config import DOT, KernelConfig
from bigkge.models.base import Model
from bigkge.models.functional import get_sides
from bigkge.models.structured_embedding import StructuredEmbeddings
from bigkge.scoring.queries import PackedQueries, Queries, TransformedQueries
from bigkge.scoring.query_builder import ComparatorQueries, build_comparator_queries, orient_queries
from bigkge.scoring.scanner import CpuScanner, Scanner, create_scanner
from bigkge.scoring.triple_scorer import score_embeddings

RELATIVE_TIE_TOLERANCE = 1e-13  # values this close, relative to their terms, differ only by float64 summation order
ABSOLUTE_TIE_TOLERANCE = 1e-300  # makes a value of zero tie with itself
CPU_VALUES_PER_BATCH = 1 << 18  # keeps float64 temporaries in cache
GPU_SCORE_VALUES_PER_BATCH = 1 << 26


class RankCounter(ABC):
    """`thresholds` is (queries, 2). Values below the first are better than the target's, and those below the second
    are better or tied.
    """

    block_size: int  # the maximum number of rows in one call of `count_candidates`
    pairs_per_batch: int  # the number of pairs to give to one call of `score_pairs_fp64`

    def __init__(self, targets: Tensor) -> None:
        """`targets` (queries, padded_dim) are the embeddings of the true answers."""
        query_ids = torch.arange(len(targets), device=targets.device)
        self._target_values = self.score_pairs_fp64(targets, query_ids, query_ids)
        tolerances = RELATIVE_TIE_TOLERANCE * self._estimate_term_magnitudes(targets)
        better_thresholds = self._target_values - tolerances
        tie_thresholds = self._target_values + tolerances + ABSOLUTE_TIE_TOLERANCE
        self.thresholds = torch.stack([better_thresholds, tie_thresholds], 1)

    @abstractmethod
    def score_pairs_fp64(self, rows: Tensor, query_ids: Tensor, row_ids: Tensor) -> Tensor:
        """Return the value of each pair of a query and one of `rows` (n, padded_dim), which may be in host memory."""

    @abstractmethod
    def count_candidates(self, rows: Tensor, max_norm: float) -> Tensor:
        """Return (queries, 2): how many of `rows`, whose norms are at most `max_norm`, are below each threshold."""

    @abstractmethod
    def _estimate_term_magnitudes(self, targets: Tensor) -> Tensor:
        """Return (queries,): the magnitude of the terms that were summed for each target's value."""


class ScanningRankCounter(RankCounter):
    """A float32 scan counts the rows that are certainly better, and only the ambiguous ones are scored in float64."""

    def __init__(self, targets: Tensor, comparator_queries: ComparatorQueries, scanner: Scanner) -> None:
        kernel_config = comparator_queries.kernel_config
        self._comparator = kernel_config.distance
        self._queries = comparator_queries.queries
        self._scanner = scanner
        self.block_size = self._scanner.block_size
        self.pairs_per_batch = self._scanner.pair_capacity // 8
        super().__init__(targets)
        self._packed_queries = PackedQueries(kernel_config, self._queries, self._target_values, self._scanner.tile_size)

    def count_candidates(self, rows: Tensor, max_norm: float) -> Tensor:
        score_pairs = partial(self.score_pairs_fp64, rows)
        return _count_by_scan(self._scanner, self._packed_queries, self.thresholds, rows, max_norm, score_pairs)

    def score_pairs_fp64(self, rows: Tensor, query_ids: Tensor, row_ids: Tensor) -> Tensor:
        if isinstance(self._queries, TransformedQueries):
            return self._scanner.compare_pairs_fp64(self._queries, rows, query_ids, row_ids)
        return self._scanner.score_pairs_fp64(self._queries, rows, query_ids, row_ids)

    def _estimate_term_magnitudes(self, targets: Tensor) -> Tensor:
        if self._comparator == DOT:  # the query vectors have norms of at most 1
            return torch.linalg.vector_norm(targets, dim=1, dtype=torch.float64)
        return self._target_values


class GenericRankCounter(RankCounter):
    """A value is the negated `Model.score`, computed for one relation and direction at a time."""

    block_size = 1 << 12
    pairs_per_batch = 1 << 16
    queries_per_batch = 64

    def __init__(self, model: Model, queries: Queries, targets: Tensor) -> None:
        self._model = model.bind_shared_parameters(queries.relation_table, torch.float64)
        self._anchors = queries.anchors[:, : model.dim]
        self._relation_table = queries.relation_table[..., : model.dim]
        self._relation_ids = queries.relation_ids
        self._predicts_tail = queries.directions > 0
        super().__init__(targets)
        sorted_keys, query_order = (2 * self._relation_ids + self._predicts_tail).sort()
        group_keys, group_sizes = sorted_keys.unique_consecutive(return_counts=True)
        self._query_ids_by_key = dict(zip(group_keys.tolist(), query_order.split(group_sizes.tolist()), strict=True))

    def score_pairs_fp64(self, rows: Tensor, query_ids: Tensor, row_ids: Tensor) -> Tensor:
        anchors = self._anchors[query_ids]
        candidates = rows[row_ids, : self._model.dim].to(anchors.device)
        predicts_tail = self._predicts_tail[query_ids, None]
        heads = torch.where(predicts_tail, anchors, candidates)
        tails = torch.where(predicts_tail, candidates, anchors)
        return -score_embeddings(self._model, self._relation_table, heads, self._relation_ids[query_ids], tails)

    def count_candidates(self, rows: Tensor, max_norm: float) -> Tensor:
        counts = torch.zeros_like(self.thresholds, dtype=torch.int64)
        candidates = rows[:, : self._model.dim].double()
        for key, query_ids in self._query_ids_by_key.items():
            counts[query_ids] = self._count_for_group(key, rows, candidates)
        return counts

    def _count_for_group(self, key: int, rows: Tensor, candidates: Tensor) -> Tensor:
        """Return the counts of the queries of one relation and direction. `candidates` are `rows` in float64."""
        relation, direction = self._decode_key(key)
        counts = []
        for query_ids in self._query_ids_by_key[key].split(self.queries_per_batch):
            values = -self._score_candidates(self._anchors[query_ids], relation, direction, candidates)
            counts.append((values[:, None] < self.thresholds[query_ids, :, None]).sum(2))
        return torch.cat(counts)

    def _decode_key(self, key: int) -> tuple[Tensor, int]:
        """Return a group's float64 relation parameters and its direction."""
        relation_id, predicts_tail = divmod(key, 2)
        return self._relation_table[relation_id].double(), 1 if predicts_tail else -1

    def _score_candidates(self, anchors: Tensor, relation: Tensor, direction: int, candidates: Tensor) -> Tensor:
        """Return the (anchors, candidates) scores."""
        values_per_batch = GPU_SCORE_VALUES_PER_BATCH if candidates.is_cuda else CPU_VALUES_PER_BATCH
        batch_size = max(1, values_per_batch // (len(anchors) * self._model.values_per_pair))
        anchors = anchors[:, None].double()
        batches = candidates.split(batch_size)
        return torch.cat([self._model.score_target(anchors, relation, direction, batch) for batch in batches], 1)

    def _estimate_term_magnitudes(self, targets: Tensor) -> Tensor:
        return 10 * (1 + self._target_values.abs())


class StructuredEmbeddingRankCounter(GenericRankCounter):
    """Maps a block by each relation's matrix in float64, and then scans it in float32 on the CPU."""

    block_size = 1 << 13
    min_scanned_queries = 4  # a smaller group does not repay the scan's fixed cost

    def __init__(self, model: Model, queries: Queries, targets: Tensor) -> None:
        super().__init__(model, queries, targets)
        self._kernel_config = KernelConfig(model.dim, queries.anchors.shape[1], 1, model.kernel_distance)
        self._scanner = CpuScanner(self._kernel_config)
        self._packed_queries = {
            key: self._pack_queries(key, query_ids)
            for key, query_ids in self._query_ids_by_key.items()
            if len(query_ids) >= self.min_scanned_queries and targets.is_cpu
        }

    def _pack_queries(self, key: int, query_ids: Tensor) -> PackedQueries:
        vectors = self._map_entities(key, self._anchors[query_ids].double(), is_anchor=True)
        zeros = torch.zeros_like(query_ids)
        queries = TransformedQueries(vectors, offsets=zeros, candidate_parameters=None, group_query_ids=zeros)
        return PackedQueries(self._kernel_config, queries, self._target_values[query_ids], self._scanner.tile_size)

    def _map_entities(self, key: int, entities: Tensor, is_anchor: bool) -> Tensor:
        """Return the (n, padded_dim) products of float64 `entities` with the matrix of their side."""
        relation, direction = self._decode_key(key)
        anchor_side, candidate_side = get_sides(direction)
        matrix = self._model.unpack_parameters(relation)[anchor_side if is_anchor else candidate_side]
        return entities @ pad(matrix.T, (0, self._kernel_config.padded_dim - self._model.dim))

    def _count_for_group(self, key: int, rows: Tensor, candidates: Tensor) -> Tensor:
        if packed_queries := self._packed_queries.get(key):
            mapped_rows = self._map_entities(key, candidates, is_anchor=False).float()
            max_norm = float(mapped_rows.norm(dim=1).max())
            if packed_queries.is_within_float32_range(max_norm):
                query_ids = self._query_ids_by_key[key]
                score_pairs = partial(self._score_group_pairs, rows, query_ids)
                thresholds = self.thresholds[query_ids]
                return _count_by_scan(self._scanner, packed_queries, thresholds, mapped_rows, max_norm, score_pairs)
        return super()._count_for_group(key, rows, candidates)

    def _score_group_pairs(self, rows: Tensor, query_ids: Tensor, indices: Tensor, row_ids: Tensor) -> Tensor:
        batches = zip(indices.split(self.pairs_per_batch), row_ids.split(self.pairs_per_batch), strict=True)
        return torch.cat([self.score_pairs_fp64(rows, query_ids[batch], batch_rows) for batch, batch_rows in batches])

    def _estimate_term_magnitudes(self, targets: Tensor) -> Tensor:
        return 10 * self._target_values


def _count_by_scan(
    scanner: Scanner,
    packed_queries: PackedQueries,
    thresholds: Tensor,
    rows: Tensor,
    max_norm: float,
    score_pairs: Callable[[Tensor, Tensor], Tensor],
    first_row: int = 0,
) -> Tensor:
    """Implement `RankCounter.count_candidates`. `score_pairs` takes query ids, and row ids plus `first_row`."""
    pair_capacity = max(scanner.pair_capacity, len(thresholds))  # the pairs of one row always fit
    certain_counts = torch.zeros(len(packed_queries.vectors), dtype=torch.int32, device=rows.device)
    ambiguous_pairs = certain_counts.new_empty(2, pair_capacity)
    lower_bounds, upper_bounds = packed_queries.compute_error_bounds(max_norm, scanner.rounding_error)
    ambiguous_count = scanner.scan(rows, packed_queries, lower_bounds, upper_bounds, certain_counts, ambiguous_pairs)

    counts = torch.zeros_like(thresholds, dtype=torch.int64)
    if ambiguous_count > pair_capacity:
        for block in rows.chunk(2 * ambiguous_count // pair_capacity):
            counts += _count_by_scan(scanner, packed_queries, thresholds, block, max_norm, score_pairs, first_row)
            first_row += len(block)
        return counts

    counts += certain_counts[packed_queries.query_slots, None]
    if ambiguous_count:
        slots, row_ids = ambiguous_pairs[:, :ambiguous_count]
        query_ids = packed_queries.slot_queries[slots]
        is_below = score_pairs(query_ids, row_ids + first_row)[:, None] < thresholds[query_ids]
        counts.index_add_(0, query_ids, is_below.long())
    return counts


def create_rank_counter(model: Model, queries: Queries, targets: Tensor) -> RankCounter:
    queries = orient_queries(model, queries)
    comparator_queries = build_comparator_queries(model, queries)
    if comparator_queries is not None:
        scanner = create_scanner(comparator_queries.kernel_config, queries.anchors.device)
        if scanner is not None:
            return ScanningRankCounter(targets, comparator_queries, scanner)
    if type(model).score is StructuredEmbeddings.score:
        return StructuredEmbeddingRankCounter(model, queries, targets)
    return GenericRankCounter(model, queries, targets)
