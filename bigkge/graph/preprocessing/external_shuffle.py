"""Shuffling triples on disk by sorting them on a seeded hash, which also makes duplicates adjacent."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bigkge.graph.preprocessing.triple_records import RecordBuckets, merge_duplicates
from bigkge.utils.arrays import find_run_starts
from bigkge.utils.hashing import hash_triples


@dataclass
class SortedTripleBlock:
    """The records of distinct triples, sorted by (hash, relation). That pair identifies a triple."""

    records: np.ndarray
    hashes: np.ndarray

    def contains_triples(self, triples: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the `triples` that are in the block, given their `hashes`."""
        indices = self.hashes.searchsorted(hashes, side="left")
        stops = self.hashes.searchsorted(hashes, side="right")
        is_found = np.zeros(len(triples), bool)
        while len(pending := np.flatnonzero(indices < stops)):
            is_found[pending] |= self.records[indices[pending], 1] == triples[pending, 1]
            indices += 1
        return is_found


class ExternalShuffle(RecordBuckets):
    """Yields each distinct triple that was added once, in a seeded order that does not depend on the weights."""

    def __init__(self, directory: Path, has_weights: bool, seed: int) -> None:
        super().__init__(directory, has_weights, hash_triples, seed)

    def iterate_blocks(self) -> Iterator[SortedTripleBlock]:
        """Yield non-empty blocks in ascending order of their hashes."""
        return self.map_bucket_groups(_sort_by_triple)


def _sort_by_triple(records: np.ndarray, hashes: np.ndarray) -> SortedTripleBlock:
    order = np.argsort(hashes)
    is_first = find_run_starts(hashes[order])
    if not is_first.all():
        # Triples with equal hashes are duplicates only if their relations are equal too.
        is_new_relation = find_run_starts(records[order, 1])
        if (is_new_relation & ~is_first).any():
            order = np.lexsort((records[:, 1], hashes))
            is_new_relation = find_run_starts(records[order, 1])
        is_first |= is_new_relation
    return SortedTripleBlock(merge_duplicates(records, order, is_first), hashes[order[is_first]])
