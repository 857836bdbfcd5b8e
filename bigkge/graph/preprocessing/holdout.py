"""The splits that --holdout generates.

All triples that link one unordered pair of entities go to the same split. Otherwise a model could answer a held-out
triple by looking up its reverse, its inverse or a synonym in train.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bigkge.errors import InputError
from bigkge.graph.preprocessing.external_shuffle import ExternalShuffle
from bigkge.graph.preprocessing.triple_records import RecordBuckets, merge_duplicates
from bigkge.utils.arrays import find_run_starts, invert_permutation
from bigkge.utils.hashing import hash_entity_pairs

MIN_HELD_OUT_PAIRS = 2  # one for valid, and one for test


class PairBlock(NamedTuple):
    """The records of distinct triples. The first `pair_sizes[0]` link the first pair of entities, and so on."""

    records: np.ndarray
    pair_sizes: np.ndarray

    def select_pairs(self, mask: np.ndarray) -> PairBlock:
        return PairBlock(self.records[mask.repeat(self.pair_sizes)], self.pair_sizes[mask])


class SeenNames:
    """The entities and relations that have occurred in a stream of triples."""

    def __init__(self, entity_count: int, relation_count: int) -> None:
        self._is_seen_entity = np.zeros(entity_count, bool)
        self._is_seen_relation = np.zeros(relation_count, bool)

    def add_triples(self, triples: np.ndarray) -> np.ndarray:
        """Return a mask of the (n, 3) `triples` that contain the first occurrence of an entity or a relation."""
        has_new_name = np.zeros(len(triples), bool)
        for is_seen, columns in ((self._is_seen_entity, [0, 2]), (self._is_seen_relation, [1])):
            ids = triples[:, columns].ravel()
            unseen_indices = np.flatnonzero(~is_seen[ids])
            new_ids, first_occurrences = np.unique(ids[unseen_indices], return_index=True)
            has_new_name[unseen_indices[first_occurrences] // len(columns)] = True
            is_seen[new_ids] = True
        return has_new_name


class HoldoutSplitter(RecordBuckets):
    """Sorts the added triples by a seeded hash of their pair, and splits them. The weights have no influence."""

    def __init__(self, directory: Path, has_weights: bool, fraction: float, seed: int) -> None:
        super().__init__(directory, has_weights, hash_entity_pairs, seed)
        self._fraction = fraction

    def split_triples(self, entity_count: int, relation_count: int, train: ExternalShuffle) -> dict[str, np.ndarray]:
        """Add the training triples to `train`, and return the records of valid and test.

        Twice the fraction of the triples is held out, or as many as can be while every entity and relation stays in
        train. They are the last removable pairs, since early in the order only pairs of hubs are removable.
        """
        triple_count = 0
        remaining_triple_count = 0  # of the removable pairs that have not been assigned to a split
        remaining_pair_count = 0
        for block, is_removable in self._iterate_blocks(entity_count, relation_count):
            triple_count += len(block.records)
            remaining_triple_count += int(block.pair_sizes[is_removable].sum())
            remaining_pair_count += int(is_removable.sum())
        if remaining_pair_count < MIN_HELD_OUT_PAIRS:
            raise InputError(
                "--holdout cannot make valid and test splits: train needs its triples to keep every name; "
                "omit --holdout"
            )
        held_out_count = 2 * get_split_size(self._fraction, triple_count)

        held_out_blocks = []
        for index, (block, is_removable) in enumerate(self._iterate_blocks(entity_count, relation_count)):
            removable_sizes = block.pair_sizes * is_removable
            later_triple_counts = remaining_triple_count - removable_sizes.cumsum()
            later_pair_counts = remaining_pair_count - is_removable.cumsum()
            is_within_fraction = later_triple_counts + removable_sizes / 2 <= held_out_count
            is_held_out = is_removable & (is_within_fraction | (later_pair_counts < MIN_HELD_OUT_PAIRS))
            train.add_records(index, block.select_pairs(~is_held_out).records)
            held_out_blocks.append(block.select_pairs(is_held_out))
            remaining_triple_count = int(later_triple_counts[-1])
            remaining_pair_count = int(later_pair_counts[-1])
        self.close()
        return _divide_held_out_pairs(held_out_blocks)

    def _iterate_blocks(self, entity_count: int, relation_count: int) -> Iterator[tuple[PairBlock, np.ndarray]]:
        """Yield each block, and a mask of its removable pairs: those whose names all occur in earlier pairs."""
        seen_names = SeenNames(entity_count, relation_count)
        for block in self.map_bucket_groups(_sort_by_pair):
            pair_starts = block.pair_sizes.cumsum() - block.pair_sizes
            yield block, ~np.logical_or.reduceat(seen_names.add_triples(block.records), pair_starts)


def _sort_by_pair(records: np.ndarray, hashes: np.ndarray) -> PairBlock:
    hash_order = np.argsort(hashes)
    records = records.take(hash_order, axis=0)
    pair_indices = find_run_starts(hashes[hash_order]).cumsum() - 1

    # The pair, the relation and the direction identify a triple.
    keys = pair_indices << 32 | records[:, 1] << 1 | (records[:, 0] > records[:, 2])
    order = np.argsort(keys, kind="stable")  # the fastest kind for keys that are almost sorted
    is_first = find_run_starts(keys[order])
    return PairBlock(merge_duplicates(records, order, is_first), np.bincount(pair_indices[order[is_first]]))


def get_split_size(fraction: float, triple_count: int) -> int:
    """Return the number of triples that `--holdout fraction` requests for each of valid and test."""
    return max(1, round(fraction * triple_count))


def _divide_held_out_pairs(blocks: list[PairBlock]) -> dict[str, np.ndarray]:
    """Assign the pairs alternately in order of size, so that valid and test differ by at most one pair's triples."""
    held_out = PairBlock(
        records=np.concatenate([block.records for block in blocks]),
        pair_sizes=np.concatenate([block.pair_sizes for block in blocks]),
    )
    is_valid = invert_permutation(np.argsort(held_out.pair_sizes, kind="stable")) % 2 == 0
    return {"valid": held_out.select_pairs(is_valid).records, "test": held_out.select_pairs(~is_valid).records}
