"""Writing integer triples and their vocabularies as the Parquet files of a dataset."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.graph import dataset
from bigkge.graph.manifest import Manifest, SplitSummary
from bigkge.graph.parquet_io import CheckedParquetWriter
from bigkge.graph.preprocessing.external_shuffle import ExternalShuffle
from bigkge.graph.preprocessing.holdout import HoldoutSplitter
from bigkge.graph.preprocessing.splits import HeldOutSplit
from bigkge.graph.preprocessing.statistics import GraphStatistics, WeightStatistics
from bigkge.graph.preprocessing.triple_records import create_records, get_record_columns
from bigkge.readers.batch import ReadReport
from bigkge.utils.arrays import create_table, rebatch_tables, to_arrow, to_numpy
from bigkge.utils.parallel import map_in_order

HUB_COUNT = 5
STATISTICS_BATCH_SIZE = 1 << 20


class Vocabularies(NamedTuple):
    """Partition i of the entities has the ids in [entity_offsets[i], entity_offsets[i + 1])."""

    entity_offsets: list[int]
    read_entity_names: Callable[[int], pa.Array]  # takes the index of a partition
    relation_names: pa.Array

    @property
    def entity_count(self) -> int:
        return self.entity_offsets[-1]

    @property
    def relation_count(self) -> int:
        return len(self.relation_names)


class DatasetWriter:
    """Shuffles, deduplicates and writes triples. Add all splits, then call `write_files`.

    `exit_stack` closes the spill files.
    """

    def __init__(
        self,
        directory: Path,
        exit_stack: ExitStack,
        read_report: ReadReport,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        report_progress: Callable[[str], None] = lambda status: None,
        has_weights: bool = False,
    ) -> None:
        self._directory = directory
        self._exit_stack = exit_stack
        self._read_report = read_report
        self._options = options
        self._report_progress = report_progress
        self._shuffle = exit_stack.enter_context(closing(ExternalShuffle(directory, has_weights, options.holdout_seed)))
        self._holdout = None
        if options.holdout:
            splitter = HoldoutSplitter(directory, has_weights, options.holdout, options.holdout_seed)
            self._holdout = exit_stack.enter_context(closing(splitter))
        self._input = self._holdout or self._shuffle
        self._parquet_writer = CheckedParquetWriter(directory)
        self._held_out_splits: dict[str, HeldOutSplit] = {}
        self._train_triple_count = 0
        self._weight_statistics = WeightStatistics() if has_weights else None
        self._hubs: list[tuple[str, int]] = []
        self._untrained_entity_ids: list[np.ndarray] = []

    def add_training_triples(self, batch_index: int, triples: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Add (n, 3) int32 triples under a unique `batch_index`, with `weights` if `has_weights`. Thread-safe."""
        self._input.add_records(batch_index, create_records(triples, weights if self._weight_statistics else None))

    def add_held_out_split(self, split: str, records: np.ndarray, labels: np.ndarray | None) -> None:
        self._held_out_splits[split] = HeldOutSplit(records, labels, self._options.holdout_seed)

    def write_files(self, vocabularies: Vocabularies, window_size: int, source_signature: str) -> Manifest:
        """Write the Parquet files, and return their manifest."""
        statistics = GraphStatistics(self._directory, vocabularies.entity_offsets, vocabularies.relation_count)
        self._exit_stack.callback(statistics.close)
        self._write_train_files(vocabularies, statistics, window_size)

        self._report_progress("writing the vocabularies")
        self._write_table(dataset.ENTITIES_FILE, self._iterate_entity_tables(vocabularies, statistics))
        relation_table = statistics.create_relation_table(vocabularies.relation_names)
        self._write_table(dataset.RELATIONS_FILE, [relation_table])
        for split, held_out in self._held_out_splits.items():
            self._write_table(dataset.get_held_out_file_name(split), [held_out.to_table()])

        self._report_duplicates()
        return self._create_manifest(vocabularies, relation_table, window_size, source_signature)

    def _write_table(self, file_name: str, tables: Iterable[pa.Table]) -> None:
        self._parquet_writer.write_file(file_name, rebatch_tables(tables, dataset.ROWS_PER_GROUP))

    def _write_train_files(self, vocabularies: Vocabularies, statistics: GraphStatistics, window_size: int) -> None:
        windows = self._iterate_windows(vocabularies, statistics, window_size)
        for file_index, first_window in enumerate(windows):
            row_groups = chain([first_window], islice(windows, dataset.WINDOWS_PER_FILE - 1))
            file_name = dataset.get_train_file_name(file_index)
            self._parquet_writer.write_file(file_name, row_groups, rows_per_page=window_size)
        self._shuffle.close()

    def _iterate_windows(
        self, vocabularies: Vocabularies, statistics: GraphStatistics, window_size: int
    ) -> Iterator[pa.Table]:
        """Yield the windows of training triples, and add the triples to `statistics`."""

        def update_statistics(indexed_table: tuple[int, pa.Table]) -> pa.Table:
            batch_index, table = indexed_table
            statistics.add_triples(batch_index, table)
            return table

        tables = (create_table(**get_record_columns(records)) for records in self._iterate_records(vocabularies))
        batches = rebatch_tables(tables, STATISTICS_BATCH_SIZE)
        counted_batches = map_in_order(update_statistics, enumerate(batches))
        for window in rebatch_tables(counted_batches, window_size):
            self._train_triple_count += len(window)
            if self._weight_statistics:
                self._weight_statistics.add_weights(to_numpy(window["weight"]))
            self._report_progress(f"writing: {self._train_triple_count:,} triples")
            yield window

    def _iterate_records(self, vocabularies: Vocabularies) -> Iterator[np.ndarray]:
        """Yield the distinct training triples in their final order. The held-out splits are complete afterwards."""
        if self._holdout:
            splits = self._holdout.split_triples(vocabularies.entity_count, vocabularies.relation_count, self._shuffle)
            for split, records in splits.items():
                self.add_held_out_split(split, records, labels=None)
        for block in self._shuffle.iterate_blocks():
            for held_out in self._held_out_splits.values():
                held_out.mark_training_triples(block)
            yield block.records

    def _iterate_entity_tables(self, vocabularies: Vocabularies, statistics: GraphStatistics) -> Iterator[pa.Table]:
        """Yield the names and degrees of each partition, and accumulate the manifest's summary of the entities."""
        partitions = range(len(vocabularies.entity_offsets) - 1)
        for partition, degrees in enumerate(map_in_order(statistics.compute_degrees, partitions)):
            names = vocabularies.read_entity_names(partition)
            self._hubs = heapq.nlargest(HUB_COUNT, self._hubs + find_hubs(names, degrees), key=itemgetter(1))
            self._untrained_entity_ids.append(vocabularies.entity_offsets[partition] + np.flatnonzero(degrees == 0))
            yield create_table(name=names, degree=degrees)

    def _report_duplicates(self) -> None:
        distinct_count = self._train_triple_count
        if self._options.holdout:
            distinct_count += sum(len(held_out.triples) for held_out in self._held_out_splits.values())
        self._read_report.count_dropped("repeated training triples", self._input.input_count - distinct_count)

    def _create_manifest(
        self, vocabularies: Vocabularies, relation_table: pa.Table, window_size: int, source_signature: str
    ) -> Manifest:
        untrained_entity_ids = np.concatenate(self._untrained_entity_ids)
        is_untrained_relation = to_numpy(relation_table["count"]) == 0
        splits = {"train": SplitSummary(self._train_triple_count)}
        for split, held_out in self._held_out_splits.items():
            splits[split] = held_out.compute_summary(untrained_entity_ids, is_untrained_relation)
        return Manifest(
            fingerprint=self._parquet_writer.fingerprint.hexdigest(),
            source_signature=source_signature,
            entity_count=vocabularies.entity_count,
            relation_count=vocabularies.relation_count,
            window_size=window_size,
            splits=splits,
            untrained_entity_count=len(untrained_entity_ids),
            hubs=self._hubs,
            dropped=dict(sorted(self._read_report.dropped.items())),
            notes=sorted(self._read_report.notes),
            files=self._parquet_writer.file_checksums,
            weights=self._weight_statistics.create_summary() if self._weight_statistics else None,
        )


def find_hubs(names: pa.Array, degrees: np.ndarray) -> list[tuple[str, int]]:
    """Return the names and degrees of the HUB_COUNT entities with the highest degrees. Ties keep their order."""
    min_hub_degree = np.sort(degrees)[-HUB_COUNT:][0]
    candidates = np.flatnonzero(degrees >= min_hub_degree)
    order = np.argsort(-degrees[candidates], kind="stable")
    hub_indices = candidates[order[:HUB_COUNT]]
    hub_names = names.take(to_arrow(hub_indices)).to_pylist()
    return list(zip(hub_names, degrees[hub_indices].tolist(), strict=True))
