"""Building a dataset from batches of named triples, in bounded memory.

1. Read: spill each batch's entity names to hash buckets, and its triples as batch-local codes for those names.
2. Assign ids: sort and deduplicate the names, a few buckets at a time.
3. Shuffle: replace the codes by ids, and spill the training triples to hash buckets.
4. Write: see dataset_writer.py.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from bigkge.config.read_options import ReadOptions
from bigkge.errors import EmptySplitError, InputError
from bigkge.graph.dataset import HELD_OUT_SPLITS
from bigkge.graph.manifest import Manifest
from bigkge.graph.preprocessing.dataset_writer import DatasetWriter, Vocabularies
from bigkge.graph.preprocessing.spill_file import SpillFile
from bigkge.graph.preprocessing.triple_records import get_record_dtype
from bigkge.graph.preprocessing.vocabulary import EntityVocabulary, RelationVocabulary
from bigkge.readers.batch import ParseTask, ReadReport, TripleBatch
from bigkge.readers.column_checks import ColumnChecker
from bigkge.readers.entity_pairs import EntityPairSet, read_excluded_pairs
from bigkge.readers.triple_source import TripleSource
from bigkge.utils.parallel import map_in_order


@dataclass
class SpilledBatch:
    """A batch whose triples are in the spill file."""

    index: int
    split: str
    row_count: int
    labels: np.ndarray | None
    has_weights: bool


def build_dataset(
    source: TripleSource,
    directory: Path,
    options: ReadOptions,
    window_size: int,
    source_signature: str,
    report_progress: Callable[[str], None],
) -> Manifest:
    """Write the Parquet files of a dataset into the empty `directory`. Return the manifest, for the caller to write."""
    with ExitStack() as exit_stack:
        builder = DatasetBuilder(directory, options, exit_stack, report_progress)
        return builder.build_dataset(source, window_size, source_signature)


class DatasetBuilder:
    """The state of one build. `exit_stack` closes its spill files."""

    def __init__(
        self, directory: Path, options: ReadOptions, exit_stack: ExitStack, report_progress: Callable[[str], None]
    ) -> None:
        self._directory = directory
        self._options = options
        self._exit_stack = exit_stack
        self._report_progress = report_progress
        self._read_report = ReadReport()
        self._column_checker = ColumnChecker()
        self._entities = exit_stack.enter_context(closing(EntityVocabulary(directory)))
        self._relations = RelationVocabulary()
        self._coded_triples = exit_stack.enter_context(
            closing(SpillFile(directory, get_record_dtype(has_weights=False)))
        )
        self._weights = exit_stack.enter_context(closing(SpillFile(directory, np.float32)))
        self._excluded_pairs = None
        if options.exclude_pairs:
            self._excluded_pairs = EntityPairSet(read_excluded_pairs(options.exclude_pairs, options))

    def build_dataset(self, source: TripleSource, window_size: int, source_signature: str) -> Manifest:
        batches = self._read_source(source)

        self._report_progress("assigning ids")
        self._entities.assign_ids()
        self._relations.assign_ids()

        self._report_progress("shuffling")
        train_batches = [batch for batch in batches if batch.split == "train"]
        has_weights = _has_column([batch.has_weights for batch in train_batches], "train", "weight")
        writer = DatasetWriter(
            self._directory, self._exit_stack, self._read_report, self._options, self._report_progress, has_weights
        )
        list(map_in_order(partial(self._add_training_batch, writer), train_batches))
        for split in HELD_OUT_SPLITS:
            split_batches = [batch for batch in batches if batch.split == split]
            if split_batches:
                self._add_held_out_split(writer, split, split_batches)
        self._coded_triples.close()
        self._weights.close()

        vocabularies = Vocabularies(
            entity_offsets=self._entities.partition_offsets,
            read_entity_names=self._entities.read_names,
            relation_names=self._relations.names,
        )
        manifest = writer.write_files(vocabularies, window_size, source_signature)
        if manifest.weights and not manifest.weights.maximum:
            raise InputError(
                f"{source.describe_split('train')}: every training triple has weight 0; --no-weights ignores them"
            )
        return manifest

    def _read_source(self, source: TripleSource) -> list[SpilledBatch]:
        """Spill every batch of `source`, and return those that are not empty."""
        batches = []
        row_counts: Counter[str] = Counter()
        tasks = source.iterate_tasks(self._options, self._read_report)
        for batch in map_in_order(self._spill_batch, enumerate(tasks)):
            batches.append(batch)
            row_counts[batch.split] += batch.row_count
            self._report_progress(f"reading: {row_counts.total():,} triples")
        source.validate_counts()
        self._column_checker.validate_columns()
        for split in source.splits:
            if not row_counts[split]:
                raise EmptySplitError(source.describe_split(split), self._read_report.dropped)
        return [batch for batch in batches if batch.row_count]

    def _spill_batch(self, indexed_task: tuple[int, tuple[str, ParseTask]]) -> SpilledBatch:
        index, (split, parse_batch) = indexed_task
        batch = parse_batch()
        self._column_checker.add_batch(batch, split)
        if split == "train":
            batch = self._filter_training_rows(batch)
        if len(batch):
            entity_names = pa.concat_arrays([batch.head, batch.tail])
            head_codes, tail_codes = self._entities.add_names(index, entity_names).reshape(2, -1)
            relation_codes = self._relations.add_names(batch.relation)
            self._coded_triples.write_run(index, np.stack([head_codes, relation_codes, tail_codes], axis=1))
            if batch.weights is not None:
                self._weights.write_run(index, batch.weights)
        return SpilledBatch(index, split, len(batch), batch.labels, has_weights=batch.weights is not None)

    def _filter_training_rows(self, batch: TripleBatch) -> TripleBatch:
        if batch.labels is not None:
            self._read_report.count_dropped("training rows labelled false", int((~batch.labels).sum()))
            batch = batch.filter_rows(batch.labels)
        if self._excluded_pairs is not None and len(batch):
            is_excluded = self._excluded_pairs.contains_pairs(batch.head, batch.tail)
            self._read_report.count_dropped("training triples that link an excluded pair", int(is_excluded.sum()))
            batch = batch.filter_rows(~is_excluded)
        return batch

    def _read_triples(self, batch: SpilledBatch) -> np.ndarray:
        """Return the batch's (n, 3) triples, with the codes replaced by ids."""
        triples = self._coded_triples.read_run(batch.index)
        entity_ids = self._entities.read_ids_by_code(batch.index)
        for column, ids_by_code in enumerate((entity_ids, self._relations.ids_by_code, entity_ids)):
            triples[:, column] = ids_by_code[triples[:, column]]
        return triples

    def _add_training_batch(self, writer: DatasetWriter, batch: SpilledBatch) -> None:
        weights = self._weights.read_run(batch.index) if batch.has_weights else None
        writer.add_training_triples(batch.index, self._read_triples(batch), weights)

    def _add_held_out_split(self, writer: DatasetWriter, split: str, batches: list[SpilledBatch]) -> None:
        has_labels = _has_column([batch.labels is not None for batch in batches], split, "label")
        triples = np.concatenate([self._read_triples(batch) for batch in batches])
        labels = np.concatenate([batch.labels for batch in batches]) if has_labels else None
        writer.add_held_out_split(split, triples, labels)


def _has_column(is_present_by_batch: list[bool], split: str, role: str) -> bool:
    """Return whether the batches of `split` have the column of `role`, which all or none of them must."""
    if len(set(is_present_by_batch)) > 1:
        raise InputError(f"some files of the {split} split have a {role} column, and others have none")
    return is_present_by_batch[0]
