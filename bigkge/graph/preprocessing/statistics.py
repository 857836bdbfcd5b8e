"""Statistics of the distinct training triples. Degrees and relation statistics count triples, not weights."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bigkge.graph.dataset import CATEGORIES
from bigkge.graph.manifest import WeightSummary
from bigkge.graph.preprocessing.spill_file import SpillFile
from bigkge.utils.arrays import create_string_array, create_table, find_run_starts, to_arrow, to_numpy

CATEGORY_THRESHOLD = 1.5  # a side is "n" from this tph or hpt on (Bordes et al., 2013)


class GraphStatistics:
    """Counts endpoints. An endpoint is the int64 `entity << 32 | 2 * relation + side`, with side 0 for the head.

    Endpoints are spilled to a bucket for each partition of the entity ids, which `entity_offsets` delimits. Call
    `add_triples` for all batches, then `compute_degrees` once for each partition, then `create_relation_table`. The
    first two are thread-safe.
    """

    def __init__(self, directory: Path, entity_offsets: Sequence[int], relation_count: int) -> None:
        self._endpoints = SpillFile(directory, np.int64)
        self._entity_offsets = np.array(entity_offsets, np.int64)
        self._triple_counts = np.zeros(relation_count, np.int64)
        self._distinct_entity_counts = np.zeros(2 * relation_count, np.int64)  # indexed by 2 * relation + side
        self._lock = threading.Lock()

    def close(self) -> None:
        self._endpoints.close()

    def add_triples(self, batch_index: int, triples: pa.Table) -> None:
        relations = to_numpy(triples["relation"])
        endpoints_by_side = np.empty((2, len(triples)), np.int64)
        for side, column in enumerate(("head", "tail")):
            np.left_shift(to_numpy(triples[column]), 32, out=endpoints_by_side[side], dtype=np.int64)
            endpoints_by_side[side] |= 2 * relations + side
        endpoints = endpoints_by_side.reshape(-1)
        endpoints.sort()
        self._endpoints.write_run(batch_index, endpoints, endpoints.searchsorted(self._entity_offsets << 32))
        with self._lock:
            self._triple_counts += np.bincount(relations, minlength=len(self._triple_counts))

    def compute_degrees(self, partition: int) -> np.ndarray:
        """Return how often each entity of `partition` is a head or a tail, and count its distinct endpoints."""
        endpoints = self._endpoints.read_buckets(range(partition, partition + 1))
        endpoints.sort()
        relation_sides = endpoints[find_run_starts(endpoints)] & 0xFFFFFFFF
        distinct_counts = np.bincount(relation_sides, minlength=len(self._distinct_entity_counts))
        with self._lock:
            self._distinct_entity_counts += distinct_counts
        start, stop = self._entity_offsets[partition : partition + 2]
        return np.bincount((endpoints >> 32) - start, minlength=stop - start)

    def create_relation_table(self, names: pa.Array) -> pa.Table:
        """Return the columns of relations.parquet. A relation with no training triple has tph = hpt = 1.

        tph = triples / distinct heads
        hpt = triples / distinct tails
        head_probability = tph / (tph + hpt)
        """
        triple_counts = np.maximum(self._triple_counts, 1)
        tph = triple_counts / np.maximum(self._distinct_entity_counts[0::2], 1)
        hpt = triple_counts / np.maximum(self._distinct_entity_counts[1::2], 1)
        category_indices = (tph >= CATEGORY_THRESHOLD) + 2 * (hpt >= CATEGORY_THRESHOLD)
        return create_table(
            name=names,
            count=self._triple_counts,
            tph=tph,
            hpt=hpt,
            head_probability=tph / (tph + hpt),
            category=create_string_array(CATEGORIES).take(to_arrow(category_indices)),
        )


class WeightStatistics:
    """Accumulates the summary of the training triples' weights."""

    def __init__(self) -> None:
        self._minimum = np.inf
        self._maximum = 0.0
        self._total = 0.0
        self._count = 0
        self._zero_count = 0

    def add_weights(self, weights: np.ndarray) -> None:
        self._minimum = min(self._minimum, float(weights.min()))
        self._maximum = max(self._maximum, float(weights.max()))
        self._total += float(weights.sum(dtype=np.float64))
        self._count += len(weights)
        self._zero_count += int(np.count_nonzero(weights == 0))

    def create_summary(self) -> WeightSummary:
        return WeightSummary(self._minimum, self._maximum, self._total / self._count, self._zero_count)
