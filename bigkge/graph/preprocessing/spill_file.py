"""Temporary on-disk arrays, which keep the memory use of `prepare` independent of the graph's size."""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

BUCKET_BITS = 10
BUCKET_COUNT = 1 << BUCKET_BITS
ITEMS_PER_GROUP = 1 << 17  # small buckets are processed together, up to about the size of the CPU cache


def sort_into_buckets(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of uint64 `hashes` by their upper 32 bits, and the BUCKET_COUNT + 1 bucket offsets in it.

    A bucket is a range of hashes, so the concatenation of the sorted buckets is sorted.
    """
    # sort is several times as fast as argsort, so each key carries its index in its lower 32 bits.
    keys = hashes & 0xFFFFFFFF00000000
    keys |= np.arange(len(hashes), dtype=np.uint64)
    keys.sort()
    first_hashes = np.arange(BUCKET_COUNT, dtype=np.uint64) << (64 - BUCKET_BITS)
    bucket_offsets = np.append(keys.searchsorted(first_hashes), len(keys))
    keys &= 0xFFFFFFFF
    return keys.view(np.int64), bucket_offsets


class SpillFile:
    """A temporary file of runs, each an array divided into the same number of buckets. Thread-safe.

    It is written a run at a time, then read by run, or by buckets across all runs. The file is unlinked, so it is
    deleted however the process ends.
    """

    def __init__(self, directory: Path, dtype: DTypeLike) -> None:
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._dtype = np.dtype(dtype)
        self._offsets_by_run: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self.item_count = 0

    def close(self) -> None:
        self._file.close()

    def write_run(self, run_index: int, values: np.ndarray, bucket_offsets: np.ndarray | None = None) -> None:
        """Store `values`. Bucket i is values[bucket_offsets[i] : bucket_offsets[i + 1]]; the default is one bucket."""
        if bucket_offsets is None:
            bucket_offsets = np.array([0, len(values)])
        with self._lock:
            start = self.item_count
            self.item_count += len(values)
            self._offsets_by_run[run_index] = start + bucket_offsets
        remaining = _view_bytes(np.ascontiguousarray(values, self._dtype.base))
        file_offset = start * self._dtype.itemsize
        while remaining:
            byte_count = os.pwrite(self._file.fileno(), remaining, file_offset)
            remaining = remaining[byte_count:]
            file_offset += byte_count

    def read_run(self, run_index: int) -> np.ndarray:
        offsets = self._offsets_by_run[run_index]
        return self._read_ranges(starts=[int(offsets[0])], stops=[int(offsets[-1])])

    def read_buckets(self, buckets: range) -> np.ndarray:
        """Return the items in `buckets` of every run, concatenated in order of run index."""
        return self._read_ranges(self._offsets[buckets.start].tolist(), self._offsets[buckets.stop].tolist())

    def count_items_by_run(self, buckets: range) -> np.ndarray:
        """Return how many items each run has in `buckets`."""
        return self._offsets[buckets.stop] - self._offsets[buckets.start]

    def iterate_bucket_groups(self) -> Iterator[range]:
        """Yield consecutive ranges of buckets with about ITEMS_PER_GROUP items each, and never none."""
        cumulative_counts = (self._offsets - self._offsets[0]).sum(axis=1)
        bucket_count = len(cumulative_counts) - 1
        start = 0
        while cumulative_counts[start] < cumulative_counts[-1]:
            stop = int(cumulative_counts.searchsorted(cumulative_counts[start] + ITEMS_PER_GROUP))
            stop = min(stop, bucket_count)
            yield range(start, stop)
            start = stop

    @cached_property
    def _offsets(self) -> np.ndarray:
        """The (buckets + 1, runs) item offsets in the file. No run may be written after the first access."""
        return np.stack([self._offsets_by_run[run_index] for run_index in sorted(self._offsets_by_run)], axis=1)

    def _read_ranges(self, starts: Sequence[int], stops: Sequence[int]) -> np.ndarray:
        values = np.empty(sum(stops) - sum(starts), self._dtype)
        remaining = _view_bytes(values)
        for start, stop in zip(starts, stops, strict=True):
            file_offset = start * self._dtype.itemsize
            stop_offset = stop * self._dtype.itemsize
            while file_offset < stop_offset:
                byte_count = os.preadv(self._file.fileno(), [remaining[: stop_offset - file_offset]], file_offset)
                if not byte_count:
                    raise OSError(f"a temporary file is truncated at byte {file_offset:,}")
                remaining = remaining[byte_count:]
                file_offset += byte_count
        return values


def _view_bytes(values: np.ndarray) -> memoryview:
    return values.reshape(-1).view(np.uint8).data
