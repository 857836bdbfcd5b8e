"""Assigning ids to names. `add_names` returns provisional codes, from any thread; `assign_ids` maps codes to ids."""

import threading
from bisect import bisect_left
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config import limits
from bigkge.errors import InputError
from bigkge.graph.preprocessing.spill_file import SpillFile, sort_into_buckets
from bigkge.utils.arrays import (
    compute_offsets,
    create_string_array,
    create_string_array_from_buffers,
    create_table,
    dictionary_encode,
    find_run_starts,
    get_string_buffers,
    invert_permutation,
    to_arrow,
    to_numpy,
)
from bigkge.utils.hashing import hash_names
from bigkge.utils.parallel import map_in_order


class StringSpillFile:
    """A `SpillFile` of strings, as one file of byte lengths and one of UTF-8 bytes."""

    def __init__(self, directory: Path) -> None:
        self.lengths = SpillFile(directory, np.int32)
        self._data = SpillFile(directory, np.uint8)

    def close(self) -> None:
        self.lengths.close()
        self._data.close()

    def write_run(self, run_index: int, strings: pa.Array, bucket_offsets: np.ndarray | None = None) -> None:
        byte_offsets, data = get_string_buffers(strings)
        self.lengths.write_run(run_index, np.diff(byte_offsets), bucket_offsets)
        self._data.write_run(run_index, data, None if bucket_offsets is None else byte_offsets[bucket_offsets])

    def read_run(self, run_index: int) -> pa.Array:
        return create_string_array_from_buffers(self.lengths.read_run(run_index), self._data.read_run(run_index))

    def read_buckets(self, buckets: range) -> pa.Array:
        return create_string_array_from_buffers(self.lengths.read_buckets(buckets), self._data.read_buckets(buckets))


class NamePartition(NamedTuple):
    """The result of sorting a group of hash buckets."""

    names: pa.Array  # distinct, in id order
    inverse_indices: np.ndarray  # the index in `names` of each spilled name
    batch_offsets: np.ndarray  # where each batch starts in `inverse_indices`


class EntityVocabulary:
    """Assigns ids in order of (hash, name). Equal names share a hash bucket, so only a few buckets are in memory.

    Each group of buckets becomes a partition i, with the ids in [partition_offsets[i], partition_offsets[i + 1]).
    """

    def __init__(self, directory: Path) -> None:
        self._batch_names = StringSpillFile(directory)  # a run for each batch, a bucket for each range of hashes
        self._partition_names = StringSpillFile(directory)  # a run for each partition
        self._ids = SpillFile(directory, np.int32)  # a run for each partition, a bucket for each batch
        self._batch_indices: list[int] = []
        self.partition_offsets = [0]

    def close(self) -> None:
        self._batch_names.close()
        self._partition_names.close()
        self._ids.close()

    def add_names(self, batch_index: int, names: pa.Array) -> np.ndarray:
        """Return a code for each name. After `assign_ids`, its id is `read_ids_by_code(batch_index)[code]`."""
        order, bucket_offsets = sort_into_buckets(hash_names(names))
        names = names.take(to_arrow(order))
        # Duplicates are now adjacent, except after a hash collision. Dropping them keeps a hub's bucket small.
        is_kept = np.concatenate([[True], to_numpy(pc.not_equal(names[1:], names[:-1]))])
        kept_offsets = compute_offsets(is_kept)
        self._batch_names.write_run(batch_index, names.filter(to_arrow(is_kept)), kept_offsets[bucket_offsets])
        self._batch_indices.append(batch_index)
        codes = np.empty(len(order), np.int32)
        codes[order] = kept_offsets[1:] - 1
        return codes

    def assign_ids(self) -> None:
        self._batch_indices.sort()
        bucket_groups = self._batch_names.lengths.iterate_bucket_groups()
        for index, partition in enumerate(map_in_order(self._sort_buckets, bucket_groups)):
            first_id = self.partition_offsets[-1]
            entity_count = first_id + len(partition.names)
            if entity_count > limits.MAX_ENTITY_COUNT:
                raise InputError(f"the graph has more than {limits.MAX_ENTITY_COUNT:,} entities, which is the limit")
            self._partition_names.write_run(index, partition.names)
            self._ids.write_run(index, partition.inverse_indices + first_id, partition.batch_offsets)
            self.partition_offsets.append(entity_count)
        self._batch_names.close()

    def read_ids_by_code(self, batch_index: int) -> np.ndarray:
        bucket = bisect_left(self._batch_indices, batch_index)  # empty batches were never added
        return self._ids.read_buckets(range(bucket, bucket + 1))

    def read_names(self, partition: int) -> pa.Array:
        return self._partition_names.read_run(partition)

    def _sort_buckets(self, buckets: range) -> NamePartition:
        names, name_indices = dictionary_encode(self._batch_names.read_buckets(buckets))
        hashes = hash_names(names)
        order = np.argsort(hashes)
        has_collision = not find_run_starts(hashes[order]).all()
        if has_collision:
            sort_keys = [("hash", "ascending"), ("name", "ascending")]
            order = to_numpy(pc.sort_indices(create_table(hash=hashes, name=names), sort_keys))
        return NamePartition(
            names=names.take(to_arrow(order)),
            inverse_indices=invert_permutation(order)[name_indices],
            batch_offsets=compute_offsets(self._batch_names.lengths.count_items_by_run(buckets)),
        )


class RelationVocabulary:
    """Assigns ids in order of name, in memory. `assign_ids` sets `names` and `ids_by_code`."""

    names: pa.Array
    ids_by_code: np.ndarray

    def __init__(self) -> None:
        self._codes_by_name: dict[str, int] = {}
        self._lock = threading.Lock()

    def add_names(self, names: pa.Array) -> np.ndarray:
        """Return a code for each name. After `assign_ids`, its id is `ids_by_code[code]`."""
        distinct_names, inverse_indices = dictionary_encode(names)
        codes_by_name = self._codes_by_name
        with self._lock:
            codes = [codes_by_name.setdefault(name, len(codes_by_name)) for name in distinct_names.to_pylist()]
        if len(codes_by_name) > limits.MAX_RELATION_COUNT:
            raise InputError(
                f"the graph has more than {limits.MAX_RELATION_COUNT:,} relations, which is the limit; "
                "if the relation is not the second column, give --columns"
            )
        return np.array(codes, np.int32)[inverse_indices]

    def assign_ids(self) -> None:
        sorted_names = sorted(self._codes_by_name)
        self.names = create_string_array(sorted_names)
        self.ids_by_code = invert_permutation(np.array([self._codes_by_name[name] for name in sorted_names]))
