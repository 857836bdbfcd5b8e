"""An exact set of triples, at 8 bytes each."""

from collections.abc import Iterable

import numpy as np

from bigkge.discovery.calibration import find_keys
from bigkge.scoring.filter_index import TripleColumns, pack_ids
from bigkge.utils.arrays import compute_offsets


class KnownTriples:
    def __init__(self, windows: Iterable[TripleColumns], relation_count: int) -> None:
        relation_dtype = np.min_scalar_type(relation_count)  # numpy uses radix sort for short integers
        pair_arrays = []
        relation_arrays = []
        self.self_loop_counts = np.zeros(relation_count, np.int64)
        for heads, relations, tails in windows:
            pair_arrays.append(pack_ids(heads, tails))
            relation_arrays.append(relations.astype(relation_dtype))
            np.add.at(self.self_loop_counts, relations[heads == tails], 1)
        relation_ids = np.concatenate(relation_arrays)
        pairs = np.concatenate(pair_arrays)
        pair_arrays.clear()
        offsets = compute_offsets(np.bincount(relation_ids, minlength=relation_count))
        self._pairs_by_relation = np.split(pairs[np.argsort(relation_ids, kind="stable")], offsets[1:-1])
        for relation_pairs in self._pairs_by_relation:
            relation_pairs.sort()

    def contains_pairs(self, relation_id: int, head_ids: np.ndarray, tail_ids: np.ndarray) -> np.ndarray:
        """Return whether each (head, `relation_id`, tail) is in the set."""
        _, is_found = find_keys(self._pairs_by_relation[relation_id], pack_ids(head_ids, tail_ids))
        return is_found

    def contains_triples(self, triples: np.ndarray) -> np.ndarray:
        """Return whether each of `triples` (n, 3) is in the set."""
        order = np.argsort(triples[:, 1], kind="stable")
        relation_ids, starts = np.unique(triples[order, 1], return_index=True)
        is_known = np.empty(len(triples), bool)
        for relation_id, rows in zip(relation_ids, np.split(order, starts)[1:], strict=True):
            is_known[rows] = self.contains_pairs(relation_id, triples[rows, 0], triples[rows, 2])
        return is_known

    def sample_triples(self, count_per_relation: int) -> np.ndarray:
        """Return (n, 3) triples: at most `count_per_relation` of each relation, evenly spaced."""
        samples = [pairs[:: len(pairs) // count_per_relation + 1] for pairs in self._pairs_by_relation]
        relation_ids = np.arange(len(samples)).repeat([len(sample) for sample in samples])
        pairs = np.concatenate(samples)
        return np.stack([pairs >> 32, relation_ids, pairs.astype(np.int32)], axis=1)
