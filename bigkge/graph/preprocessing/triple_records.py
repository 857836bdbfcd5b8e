"""Triples with their weights, as the rows of one array, and the spilling of those rows to hash buckets.

A record is the int32 head, relation and tail, followed in a weighted dataset by the bits of the float32 weight. The
bits of non-negative floats have the order of their values.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bigkge.graph.preprocessing.spill_file import SpillFile, sort_into_buckets
from bigkge.utils.parallel import map_in_order

WEIGHT_COLUMN = 3

RecordHasher = Callable[[np.ndarray, int], np.ndarray]  # maps records and a seed to uint64 hashes


def get_record_dtype(has_weights: bool) -> np.dtype:
    return np.dtype((np.int32, WEIGHT_COLUMN + has_weights))


def create_records(triples: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the records of (n, 3) int32 `triples` and (n,) float32 `weights`."""
    return triples if weights is None else np.column_stack([triples, weights.view(np.int32)])


def get_record_triples(records: np.ndarray) -> np.ndarray:
    return records[:, :WEIGHT_COLUMN]


def get_record_columns(records: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns `head`, `relation`, `tail` and, if the records have it, `weight`."""
    columns = {"head": records[:, 0], "relation": records[:, 1], "tail": records[:, 2]}
    if records.shape[1] > WEIGHT_COLUMN:
        columns["weight"] = records[:, WEIGHT_COLUMN].view(np.float32)
    return columns


def merge_duplicates(records: np.ndarray, order: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return a record for each run of `records[order]`, with the run's largest weight. `is_first` starts a run."""
    distinct_records = records.take(order[is_first], axis=0)
    if records.shape[1] > WEIGHT_COLUMN and len(distinct_records) < len(records):
        distinct_records[:, WEIGHT_COLUMN] = np.maximum.reduceat(
            records[order, WEIGHT_COLUMN], np.flatnonzero(is_first)
        )
    return distinct_records


class RecordBuckets:
    """Accepts batches of records from any thread, and stores them on disk in buckets of their seeded hash."""

    def __init__(self, directory: Path, has_weights: bool, hash_records: RecordHasher, seed: int) -> None:
        self._spill_file = SpillFile(directory, get_record_dtype(has_weights))
        self._hash_records = hash_records
        self._seed = seed

    @property
    def input_count(self) -> int:
        """The number of records added, including duplicates."""
        return self._spill_file.item_count

    def close(self) -> None:
        self._spill_file.close()

    def add_records(self, batch_index: int, records: np.ndarray) -> None:
        order, bucket_offsets = sort_into_buckets(self._hash_records(records, self._seed))
        self._spill_file.write_run(batch_index, records.take(order, axis=0), bucket_offsets)

    def map_bucket_groups[Block](self, sort_records: Callable[[np.ndarray, np.ndarray], Block]) -> Iterator[Block]:
        """Yield `sort_records(records, hashes)` for non-empty groups of buckets, in ascending order of hashes."""

        def sort_buckets(buckets: range) -> Block:
            records = self._spill_file.read_buckets(buckets)
            return sort_records(records, self._hash_records(records, self._seed))

        return map_in_order(sort_buckets, self._spill_file.iterate_bucket_groups())
