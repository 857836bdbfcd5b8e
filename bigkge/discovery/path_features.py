"""Evidence for a triple from the short paths that link its head and its tail in the training graph."""

from collections.abc import Callable

import numpy as np

from bigkge.discovery.calibration import find_keys
from bigkge.scoring.filter_index import pack_ids
from bigkge.utils.arrays import compute_offsets, find_run_starts
from bigkge.utils.parallel import map_in_order
from bigkge.utils.partitioning import split_range, to_slice

MAX_COMPARED_NEIGHBORS = 96
MAX_PATH_BRANCHES = 16
TRIPLES_PER_BATCH = 1 << 10


class Adjacency:
    """The distinct edges from `source_ids` to `target_ids`. Entity ids are in hashed order, and so is each list."""

    def __init__(self, source_ids: np.ndarray, target_ids: np.ndarray, source_count: int) -> None:
        keys = np.sort(pack_ids(source_ids, target_ids))
        self._keys = keys[find_run_starts(keys)]
        self.degrees = np.bincount(self._keys >> 32, minlength=source_count)
        self._offsets = compute_offsets(self.degrees)

    def contains_edges(self, source_ids: np.ndarray, target_ids: np.ndarray) -> np.ndarray:
        _, is_found = find_keys(self._keys, pack_ids(source_ids, target_ids))
        return is_found

    def sample_edges(self, source_ids: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the first `limit` edges of each source, as indices into `source_ids` and target ids."""
        counts = np.minimum(self.degrees[source_ids], limit)
        indices = np.arange(len(source_ids)).repeat(counts)
        rows = np.arange(len(indices)) + (self._offsets[source_ids] - compute_offsets(counts)[:-1])[indices]
        return indices, self._keys[rows].astype(np.int32)

    def get_sampling_weights(self, source_ids: np.ndarray, limit: int) -> np.ndarray:
        return np.maximum(1, self.degrees[source_ids] / limit)


def compute_shared_neighbor_weights(graph: Adjacency, head_ids: np.ndarray, tail_ids: np.ndarray) -> np.ndarray:
    """Estimate the sum of 1 / degree over each pair's shared neighbors: the resource allocation index."""
    is_head_smaller = graph.degrees[head_ids] < graph.degrees[tail_ids]
    smaller_ids = np.where(is_head_smaller, head_ids, tail_ids)
    larger_ids = np.where(is_head_smaller, tail_ids, head_ids)

    def sum_batch(rows: slice) -> np.ndarray:
        indices, neighbor_ids = graph.sample_edges(smaller_ids[rows], MAX_COMPARED_NEIGHBORS)
        is_shared = graph.contains_edges(larger_ids[rows][indices], neighbor_ids)
        return np.bincount(indices[is_shared], 1 / graph.degrees[neighbor_ids[is_shared]], len(head_ids[rows]))

    return _map_batches(sum_batch, len(head_ids)) * graph.get_sampling_weights(smaller_ids, MAX_COMPARED_NEIGHBORS)


def compute_alternating_path_weights(
    forward: Adjacency, backward: Adjacency, head_ids: np.ndarray, tail_ids: np.ndarray
) -> np.ndarray:
    """Estimate the weight of one relation's paths h -> t' <- h' -> t, as in collaborative filtering.

    weight = sum of 1 / (degree(t') degree(h')), divided by sqrt(degree(h) degree(t))
    """

    def sum_batch(rows: slice) -> np.ndarray:
        indices, other_head_ids = backward.sample_edges(tail_ids[rows], MAX_PATH_BRANCHES)
        branches, other_tail_ids = forward.sample_edges(head_ids[rows][indices], MAX_PATH_BRANCHES)
        is_path = forward.contains_edges(other_head_ids[branches], other_tail_ids)
        branches = branches[is_path]
        weights = 1 / (forward.degrees[other_head_ids[branches]] * backward.degrees[other_tail_ids[is_path]])
        return np.bincount(indices[branches], weights, len(head_ids[rows]))

    sums = _map_batches(sum_batch, len(head_ids))
    sums *= forward.get_sampling_weights(head_ids, MAX_PATH_BRANCHES)
    sums *= backward.get_sampling_weights(tail_ids, MAX_PATH_BRANCHES)
    return sums / np.sqrt(forward.degrees[head_ids] * backward.degrees[tail_ids])


def _map_batches(function: Callable[[slice], np.ndarray], length: int) -> np.ndarray:
    batches = map(to_slice, split_range(range(length), TRIPLES_PER_BATCH))
    return np.concatenate(list(map_in_order(function, batches)), dtype=np.float64)
