"""Raw and filtered ranks of triples. Each process counts candidates in its own shard, and the counts are summed."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigkge.distributed.context import DistributedContext, require_finite
from bigkge.evaluation.rank_counters import RankCounter, create_rank_counter
from bigkge.graph.dataset import HELD_OUT_SPLITS, Dataset
from bigkge.kernels.cpu.filter_index import count_below
from bigkge.models.base import Model
from bigkge.parameter_server.table import ShardedEmbeddings
from bigkge.scoring.candidates import Candidates, group_by_candidates
from bigkge.scoring.filter_index import (
    HEAD_COLUMN,
    MISSING,
    RELATION_COLUMN,
    TAIL_COLUMN,
    FilterIndex,
    build_filter_index,
    find_sorted_indices,
    read_training_windows,
)
from bigkge.scoring.queries import Queries
from bigkge.utils.memory import release_free_memory
from bigkge.utils.partitioning import ceil_div, get_partition, get_shard_range, split_range, to_slice

QUERY_VALUES_PER_BATCH = 1 << 19  # triples * padded_dim, which bounds the memory of the query vectors
GPU_BATCH_FACTOR = 8


class Ranks(NamedTuple):
    """Each is (triples, 2): the rank of the head, then of the tail. A rank is 1 + better + tied / 2."""

    raw: np.ndarray
    filtered: np.ndarray


class _CandidateRows(NamedTuple):
    rows: Tensor  # (n, padded_dim)
    norms: Tensor  # (n,)


class Ranker:
    """Ranks the same `triples` (n, 3) under any embeddings. It reads the dataset once, for the filter index.

    Query 2i predicts the head of triple i and query 2i + 1 its tail, so each one's target is the other's anchor.
    """

    def __init__(
        self,
        context: DistributedContext,
        dataset: Dataset,
        triples: np.ndarray,
        block_size: int | None = None,
        candidates: Candidates | None = None,
        known_triples: np.ndarray | None = None,
    ) -> None:
        """`block_size` overrides the number of entity rows in one task of the scan.

        With `candidates`, a target is ranked among those entities, whether or not it is one of them. The filter
        excludes the dataset's splits and `known_triples`, which must include those of `triples` that are in no split.
        """
        self._context = context
        self._block_size = block_size
        self._candidates = candidates
        self._shard_range = get_shard_range(dataset.entity_count, context.rank, context.world_size)
        self._triple_count = len(triples)
        self._anchor_ids = triples[:, [TAIL_COLUMN, HEAD_COLUMN]].flatten()
        self._relation_ids = triples[:, RELATION_COLUMN].repeat(2)
        self._directions = np.tile(np.array([-1, 1], np.float32), len(triples))

        self.is_target_candidate = np.ones(2 * len(triples), bool)
        if candidates is not None:
            for group in group_by_candidates(candidates, self._relation_ids, self._directions > 0):
                _, is_present = find_sorted_indices(group.entity_ids, self._anchor_ids[group.query_ids ^ 1])
                self.is_target_candidate[group.query_ids] = is_present

        queries = triples.repeat(2, axis=0)
        queries[0::2, HEAD_COLUMN] = MISSING
        queries[1::2, TAIL_COLUMN] = MISSING
        held_out_triples = [dataset.read_triples(split) for split in HELD_OUT_SPLITS]
        if known_triples is not None:
            held_out_triples.append(known_triples)
        held_out_columns = (tuple(np.array(split.T, np.int32, order="C")) for split in held_out_triples)
        windows = chain(held_out_columns, read_training_windows(dataset, context.thread_count))
        self._filter_index = build_filter_index(queries, windows, self._shard_range, context.thread_count)
        release_free_memory()

    def compute_ranks(
        self, embeddings: ShardedEmbeddings, model: Model, advance: Callable[[float], None] = lambda _: None
    ) -> Ranks:
        """Every process must call this. `advance` receives the progress of this process's scan, in queries."""
        rows = embeddings.entity_shard[:, 0]
        relation_table = embeddings.relation_table.to(self._context.device)
        shard = _CandidateRows(rows, self._compute_norms(rows, relation_table))
        counts = torch.zeros(2, 2 * self._triple_count, 2, dtype=torch.int64)
        values_per_batch = QUERY_VALUES_PER_BATCH * (GPU_BATCH_FACTOR if relation_table.is_cuda else 1)
        batch_count = ceil_div(self._triple_count * rows.shape[1], values_per_batch)
        for batch_index in range(batch_count):
            triple_range = get_partition(range(self._triple_count), batch_index, batch_count)
            batch_query_ids = np.arange(2 * triple_range.start, 2 * triple_range.stop)
            queries = self._gather_queries(rows, relation_table, batch_query_ids)
            for indices, candidates, filter_index in self._iterate_groups(batch_query_ids, shard):
                device_indices = torch.from_numpy(indices).to(self._context.device)
                targets = queries.anchors[device_indices ^ 1]
                counter = create_rank_counter(model, queries.select_queries(device_indices), targets)
                raw_counts = self._count_candidates(counter, candidates, advance)
                known_counts = self._count_known_answers(counter, candidates.rows, filter_index)
                counts[:, batch_query_ids[indices]] = torch.stack([raw_counts, raw_counts - known_counts])
        release_free_memory()

        # The two counts of a query add up to 2 * better + tied.
        raw_sums, filtered_sums = self._context.all_reduce_sum(counts).sum(2).numpy()
        # A target that is a candidate ties with itself. The filtered counts already exclude it, as a known answer.
        raw_ranks = 1 + (raw_sums - self.is_target_candidate) / 2
        return Ranks(raw=raw_ranks.reshape(-1, 2), filtered=1 + filtered_sums.reshape(-1, 2) / 2)

    def _compute_norms(self, rows: Tensor, relation_table: Tensor) -> Tensor:
        """Return the (n,) norms of `rows`, on the CPU. Raise on every process if the model has diverged."""
        blocks = rows.chunk(self._context.thread_count)
        norms = torch.cat(list(self._map_tasks(lambda block: block.norm(dim=1).cpu(), blocks)))
        max_entity_norm = float(norms.max()) if len(norms) else 0.0
        require_finite(self._context, [max_entity_norm, float(relation_table.norm(dim=2).max())])
        return norms

    def _iterate_groups(
        self, query_ids: np.ndarray, shard: _CandidateRows
    ) -> Iterator[tuple[np.ndarray, _CandidateRows, FilterIndex]]:
        """Yield the indices in `query_ids` that share their candidates, those in `shard`, and the known ones' rows."""
        if self._candidates is None:
            yield np.arange(len(query_ids)), shard, self._filter_index.select_queries(query_ids)
            return
        predicts_tail = self._directions[query_ids] > 0
        for group in group_by_candidates(self._candidates, self._relation_ids[query_ids], predicts_tail):
            start, stop = np.searchsorted(group.entity_ids, [self._shard_range.start, self._shard_range.stop])
            row_ids = group.entity_ids[start:stop].astype(np.int64) - self._shard_range.start
            candidates = _CandidateRows(shard.rows[torch.from_numpy(row_ids)], shard.norms[torch.from_numpy(row_ids)])
            filter_index = self._filter_index.select_queries(query_ids[group.query_ids]).select_answers(row_ids)
            yield group.query_ids, candidates, filter_index

    def _gather_queries(self, rows: Tensor, relation_table: Tensor, query_ids: np.ndarray) -> Queries:
        """Each anchor comes from the process that owns it; the others add zeros."""
        device = self._context.device
        row_ids = torch.from_numpy(self._anchor_ids[query_ids] - self._shard_range.start).to(rows.device)
        is_owned = (row_ids >= 0) & (row_ids < len(rows))
        anchors = rows.new_zeros(len(row_ids), rows.shape[1])
        anchors[is_owned] = rows[row_ids[is_owned]]
        return Queries(
            anchors=self._context.all_reduce_sum(anchors).to(device),
            relation_table=relation_table,
            relation_ids=torch.from_numpy(self._relation_ids[query_ids]).to(device),
            directions=torch.from_numpy(self._directions[query_ids]).to(device),
        )

    def _count_candidates(
        self, counter: RankCounter, candidates: _CandidateRows, advance: Callable[[float], None]
    ) -> Tensor:
        """Return (queries, 2), on the CPU: how many of `candidates` are below each of the counter's thresholds."""
        row_count = len(candidates.rows)
        worker_count = self._context.thread_count if self._context.device.type == "cpu" else 1
        block_size = self._block_size or min(counter.block_size, row_count // worker_count + 1)
        blocks = list(split_range(range(row_count), block_size))

        def count_block(block: range) -> Tensor:
            rows = candidates.rows[to_slice(block)].to(self._context.device)
            return counter.count_candidates(rows, float(candidates.norms[to_slice(block)].max()))

        counts = torch.zeros_like(counter.thresholds, dtype=torch.int64)
        if not blocks:
            advance(len(counts))
        for block, block_counts in zip(blocks, self._map_tasks(count_block, blocks), strict=True):
            counts += block_counts
            advance(len(counts) * len(block) / row_count)
        return counts.cpu()

    def _count_known_answers(self, counter: RankCounter, rows: Tensor, filter_index: FilterIndex) -> Tensor:
        """Return (queries, 2), on the CPU: how many known answers in `rows` are below each threshold."""
        query_ids, row_ids = map(torch.from_numpy, filter_index.get_pairs())
        values = torch.empty(len(row_ids), dtype=torch.float64)

        def score_batch(pairs: slice) -> None:
            batch_query_ids = query_ids[pairs].to(self._context.device)
            values[pairs] = counter.score_pairs_fp64(rows, batch_query_ids, row_ids[pairs].to(rows.device))

        list(self._map_tasks(score_batch, map(to_slice, split_range(range(len(values)), counter.pairs_per_batch))))

        thresholds = counter.thresholds.cpu().numpy()
        starts = filter_index.list_offsets[filter_index.list_ids]
        stops = filter_index.list_offsets[filter_index.list_ids + 1]
        counts = np.empty(thresholds.shape, np.int64)
        thread_count = self._context.thread_count

        def count_partition(index: int) -> None:
            queries = to_slice(get_partition(range(len(counts)), index, thread_count))
            count_below(values.numpy(), starts[queries], stops[queries], thresholds[queries], counts[queries])

        list(self._context.map_on_threads(count_partition, range(thread_count)))
        return torch.from_numpy(counts)

    def _map_tasks[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """A GPU runs one task at a time."""
        if self._context.device.type == "cpu":
            return self._context.map_on_threads(function, items)
        return map(function, items)
