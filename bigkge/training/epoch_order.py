"""The order in which training visits the triples.

The epochs form one stream: position p is triple `p % triple_count` of epoch `p // triple_count`. An epoch visits the
dataset's windows in a seeded random order, with a partial window last. It reads each window from a random start row,
with a random stride that is coprime to the window's length. The triples were shuffled when they were prepared, so this
puts a triple into a different batch in each epoch. Nothing here depends on the world size.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np

from bigkge.graph.dataset import Dataset

MAX_CACHED_TRIPLES = 1 << 22  # a graph up to this size is decoded only once
EPOCH_SEED_KEY = 0  # distinguishes these random streams from those of `initialization`


class EpochPermutation(NamedTuple):
    """Triple i of the j-th window visited is row `(starts[j] + i * strides[j]) % lengths[j]` of `window_indices[j]`.

    side_rng_key, negative_rng_key: the keys of the counter-based generators of corrupted sides and negatives.
    """

    window_indices: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray
    strides: np.ndarray
    side_rng_key: int
    negative_rng_key: int


class TripleStream:
    """Maps positions to triples. Its caches are sized for `reader_count` threads that read different positions."""

    def __init__(self, dataset: Dataset, seed: int, reader_count: int = 1) -> None:
        self.triple_count = dataset.count_triples("train")
        self.window_size = dataset.window_size
        self._window_count = dataset.window_count
        self._seed = seed
        cached_window_count = None if self.triple_count <= MAX_CACHED_TRIPLES else reader_count
        read_window = dataset.read_weighted_window if dataset.has_weights else dataset.read_window
        self.read_window: Callable[[int], tuple[np.ndarray, ...]] = lru_cache(cached_window_count)(read_window)
        self.get_permutation = lru_cache(2 * reader_count)(self._generate_permutation)

    def split_positions(self, positions: range, max_length: int, split_at_windows: bool = True) -> Iterator[range]:
        """Yield consecutive subranges, each within one epoch and, with `split_at_windows`, within one window."""
        start = positions.start
        while start < positions.stop:
            epoch_offset = start % self.triple_count
            length = min(max_length, positions.stop - start, self.triple_count - epoch_offset)
            if split_at_windows:
                length = min(length, self.window_size - epoch_offset % self.window_size)
            yield range(start, start + length)
            start += length

    def _generate_permutation(self, epoch: int) -> EpochPermutation:
        generator = np.random.default_rng([self._seed, EPOCH_SEED_KEY, epoch])
        full_window_count = self.triple_count // self.window_size
        partial_windows = np.arange(full_window_count, self._window_count)
        window_indices = np.append(generator.permutation(full_window_count), partial_windows)
        lengths = np.minimum(self.window_size, self.triple_count - window_indices * self.window_size)
        starts, strides = generator.integers(lengths, size=(2, len(lengths)))
        for index, length in enumerate(lengths.tolist()):
            while gcd(int(strides[index]), length) != 1:
                strides[index] += 1
        side_rng_key, negative_rng_key = generator.integers(1 << 63, size=2).tolist()
        return EpochPermutation(window_indices, lengths, starts, strides, side_rng_key, negative_rng_key)
