"""The exact search for the highest values of a `LinearPredictor` in the observed domains and ranges."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from bigkge.discovery.block_scorer import BlockScorer
from bigkge.discovery.calibration import HEAD_SIDE, TAIL_SIDE, LinearPredictor, RelationSide
from bigkge.discovery.known_triples import KnownTriples
from bigkge.distributed.context import AllToAllMessage, DistributedContext
from bigkge.utils.partitioning import split_range, to_slice

BLOCKS_PER_TASK_SIDE = 4
MAX_CANDIDATES_PER_BATCH = 1 << 20


class Candidates(NamedTuple):
    triples: np.ndarray  # (n, 3) int32
    values: np.ndarray  # (n,) float32


class SearchTask(NamedTuple):
    relation_id: int
    heads: RelationSide
    tails: RelationSide


class TopCollector:
    """Keeps the `top` highest values that it is given, in memory proportional to `top`. Thread-safe."""

    def __init__(self, top: int) -> None:
        self.cutoff = -np.inf  # a value that does not exceed it cannot be among the highest
        self._top = top
        self._batches = [Candidates(np.empty((0, 3), np.int32), np.empty(0, np.float32))]
        self._count = 0
        self._lock = threading.Lock()

    def add_candidates(self, candidates: Candidates) -> None:
        with self._lock:
            self._batches.append(candidates)
            self._count += len(candidates.values)
            if self._count > 2 * self._top:
                self.select_top()

    def select_top(self) -> Candidates:
        """Discard all but the `top` highest, and return those, unsorted."""
        triples = np.concatenate([batch.triples for batch in self._batches])
        values = np.concatenate([batch.values for batch in self._batches])
        if len(values) >= self._top:
            rows = np.argpartition(values, -self._top)[-self._top :]
            triples = triples[rows]
            values = values[rows]
            self.cutoff = float(values[0])
        self._batches = [Candidates(triples, values)]
        self._count = len(values)
        return self._batches[0]


class CandidateSearch:
    """Pairs every observed head of `relation_ids` with those observed tails that are in `tail_range`."""

    def __init__(
        self, scorer: BlockScorer, predictor: LinearPredictor, relation_ids: Sequence[int], tail_range: range
    ) -> None:
        self._scorer = scorer
        self._predictor = predictor
        self._relation_ids = relation_ids
        self._tail_range = tail_range
        self.pair_count = sum(_count_pairs(self._get_relation_task(relation_id)) for relation_id in relation_ids)

    def estimate_seconds(self) -> float:
        """Extrapolate the time of one thread from a small block of the relation with the most pairs."""
        if not self.pair_count:
            return 0.0
        task = max(map(self._get_relation_task, self._relation_ids), key=_count_pairs)
        head_ids = task.heads.entity_ids[: self._scorer.block_side // 2]
        tail_ids = task.tails.entity_ids[: self._scorer.block_side // 2]
        durations = []
        for _ in range(2):  # the first call also maps chunks and initializes libraries
            start_time = time.monotonic()
            for block in self._scorer.iterate_blocks(task.relation_id, head_ids, tail_ids):
                block.scores.max().item()
            durations.append(time.monotonic() - start_time)
        return min(durations) * self.pair_count / (len(head_ids) * len(tail_ids))

    def find_top(
        self, context: DistributedContext, excluded: KnownTriples, top: int, advance: Callable[[int], None]
    ) -> Candidates:
        """Return the `top` highest candidates of all ranks on rank 0, unsorted. Every rank must call this.

        `advance` receives the number of pairs of each task that this rank completes.
        """
        collector = TopCollector(top)

        def search_task(task: SearchTask) -> int:
            for candidates in self._iterate_candidates(task, collector):
                is_new = ~excluded.contains_pairs(task.relation_id, candidates.triples[:, 0], candidates.triples[:, 2])
                collector.add_candidates(Candidates(candidates.triples[is_new], candidates.values[is_new]))
            return _count_pairs(task)

        for pair_count in context.map_on_threads(search_task, self._iterate_tasks()):
            advance(pair_count)
        merged = TopCollector(top)
        merged.add_candidates(_gather_on_rank_zero(context, collector.select_top()))
        return merged.select_top()

    def _get_relation_task(self, relation_id: int) -> SearchTask:
        tails = self._predictor.get_side(relation_id, TAIL_SIDE)
        tail_rows = slice(*tails.entity_ids.searchsorted([self._tail_range.start, self._tail_range.stop]))
        return SearchTask(
            relation_id, self._predictor.get_side(relation_id, HEAD_SIDE), tails.select_entities(tail_rows)
        )

    def _iterate_tasks(self) -> Iterator[SearchTask]:
        side_length = BLOCKS_PER_TASK_SIDE * self._scorer.block_side
        for relation_id, heads, tails in map(self._get_relation_task, self._relation_ids):
            head_slices = map(to_slice, split_range(range(len(heads.entity_ids)), side_length))
            tail_slices = map(to_slice, split_range(range(len(tails.entity_ids)), side_length))
            for head_rows, tail_rows in product(head_slices, tail_slices):
                yield SearchTask(relation_id, heads.select_entities(head_rows), tails.select_entities(tail_rows))

    def _iterate_candidates(self, task: SearchTask, collector: TopCollector) -> Iterator[Candidates]:
        """Yield the pairs whose value exceeds the collector's cutoff, which rises meanwhile."""
        head_biases = torch.tensor(task.heads.biases, device=self._scorer.device)
        tail_biases = torch.tensor(task.tails.biases, device=self._scorer.device)
        slope = float(self._predictor.slopes[task.relation_id])
        self_loop_bias = self._predictor.self_loop_biases[task.relation_id]
        for block in self._scorer.iterate_blocks(task.relation_id, task.heads.entity_ids, task.tails.entity_ids):
            partial_values = torch.add(tail_biases[block.tails], block.scores, alpha=slope, out=block.scores)
            row_biases = head_biases[block.heads]
            [promising_rows] = torch.where(partial_values.amax(1) + row_biases > collector.cutoff)
            for rows in promising_rows.split(max(1, MAX_CANDIDATES_PER_BATCH // partial_values.shape[1])):
                row_values = partial_values[rows].add_(row_biases[rows, None])
                row_indices, columns = torch.where(row_values > collector.cutoff)
                values = row_values[row_indices, columns].cpu().numpy()
                head_ids = task.heads.entity_ids[block.heads][rows[row_indices].cpu().numpy()]
                tail_ids = task.tails.entity_ids[block.tails][columns.cpu().numpy()]
                values[head_ids == tail_ids] += self_loop_bias
                triples = np.stack([head_ids, np.full_like(head_ids, task.relation_id), tail_ids], axis=1)
                is_kept = values > collector.cutoff
                yield Candidates(triples[is_kept], values[is_kept])


def _count_pairs(task: SearchTask) -> int:
    return len(task.heads.entity_ids) * len(task.tails.entity_ids)


def _gather_on_rank_zero(context: DistributedContext, candidates: Candidates) -> Candidates:
    counts = torch.zeros(context.world_size, dtype=torch.int64)
    counts[context.rank] = len(candidates.values)
    context.all_reduce_sum(counts)
    send_counts = [len(candidates.values)] + [0] * (context.world_size - 1)
    receive_counts = counts.tolist() if context.rank == 0 else [0] * context.world_size
    messages = [AllToAllMessage(torch.from_numpy(array), send_counts, receive_counts) for array in candidates]
    triples, values = map(context.all_to_all, messages)
    return Candidates(triples.numpy(), values.numpy())
