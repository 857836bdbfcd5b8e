"""Opening a source of triples: the built-in example, a table, a file, a directory, or one of those for each split."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from bigkge.config.example_source import is_example_source, normalize_source_location
from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import ReadReport, TripleBatch
from bigkge.readers.combined_source import CombinedSource
from bigkge.readers.example import create_example_tables
from bigkge.readers.file_source import FileSource
from bigkge.readers.schema import LOOKUP_TRIPLE_SCHEMA, TRIPLE_SCHEMA, RecordSchema
from bigkge.readers.split_discovery import SPLITS
from bigkge.readers.split_names import SPLIT_BY_ALIAS
from bigkge.readers.table_source import TableSource, convert_to_table
from bigkge.readers.triple_source import TripleSource
from bigkge.utils.arrays import create_string_array
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location, RemotePath, validate_location

MAX_BATCH_ROWS = 1 << 16  # bounds the memory of a thread that processes a batch of `iterate_batches`


type Source = str | Location | pa.Table | SourceSplits


@dataclass(frozen=True)
class SourceSplits:
    source_by_split: dict[str, Source]  # train is first


def normalize_source(triples: Any) -> Source:
    """Convert a path, a URL, a table, a data frame, an array, a list of triples, or a dict of those by split."""
    if isinstance(triples, pa.Table | SourceSplits):
        return triples
    if isinstance(triples, str | os.PathLike | RemotePath):
        return normalize_source_location(triples, "the source")
    if isinstance(triples, Mapping) and any(key in SPLIT_BY_ALIAS for key in triples):
        return _normalize_splits(triples)
    return convert_to_table(triples)


def open_source(source: Source, schema: RecordSchema = TRIPLE_SCHEMA, table_name: str = "the table") -> TripleSource:
    if isinstance(source, SourceSplits):
        return CombinedSource(
            {
                split: _require_single_split(open_source(item, schema.for_split(split), f"the {split} table"), item)
                for split, item in source.source_by_split.items()
            }
        )
    if isinstance(source, pa.Table):
        return TableSource({"train": source}, schema, table_name)
    if is_example_source(source):
        return TableSource(create_example_tables(), schema, table_name)
    return FileSource(validate_location(source, "the source"), schema)


def open_single_split(triples: Any) -> TripleSource:
    """Open anything that `normalize_source` accepts, and reject a source that has several splits."""
    source = normalize_source(triples)
    return _require_single_split(open_source(source, LOOKUP_TRIPLE_SCHEMA), source)


def read_records(path: Location, schema: RecordSchema, options: ReadOptions) -> pa.Table:
    """Read a file into memory, as a table with one column for each required role and at least one row."""
    source = FileSource(path)
    _require_single_split(source, path)
    split_tasks = source.iterate_record_tasks(schema, options, ReadReport())
    tables = [pa.table(split_task.task()).select(list(schema.required_roles)) for split_task in split_tasks]
    source.validate_counts()
    if not sum(map(len, tables)):
        raise InputError(f"{escape_control_characters(path)} contains no rows")
    return pa.concat_tables(tables).combine_chunks()


def iterate_batches(source: TripleSource, options: ReadOptions, report: ReadReport) -> Iterator[TripleBatch]:
    """Yield the rows in order, in batches of at most MAX_BATCH_ROWS. An empty source gives one empty batch."""
    is_empty = True
    for split, task in source.iterate_tasks(options, report):
        batch = task()
        batch.require_relations(source.describe_split(split))
        for start in range(0, len(batch), MAX_BATCH_ROWS):
            is_empty = False
            yield batch.slice_rows(start, start + MAX_BATCH_ROWS)
    source.validate_counts()
    if is_empty:
        no_names = create_string_array([])
        yield TripleBatch(no_names, no_names, no_names)


def _normalize_splits(triples_by_name: Mapping[str, Any]) -> SourceSplits:
    name_by_split = {SPLIT_BY_ALIAS.get(name): name for name in triples_by_name}
    if None in name_by_split or "train" not in name_by_split or len(name_by_split) < len(triples_by_name):
        names = format_list([str(name) for name in triples_by_name])
        raise InputError(f"a dict of splits must have the key train, and may have valid and test; found {names}")
    triples_by_split = {split: triples_by_name[name_by_split[split]] for split in SPLITS if split in name_by_split}
    return SourceSplits({split: normalize_source(triples) for split, triples in triples_by_split.items()})


def _require_single_split(opened_source: TripleSource, source: Source) -> TripleSource:
    if len(opened_source.splits) > 1:
        origin = "the dict" if isinstance(source, SourceSplits) else escape_control_characters(source)
        raise InputError(f"{origin} contains the splits {', '.join(opened_source.splits)}: name one file")
    return opened_source
