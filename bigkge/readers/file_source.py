"""A source on disk or in a bucket: one file, or a directory or an archive of splits."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.archives import ArchivePath, get_relative_path, get_stored_path
from bigkge.readers.arrow import is_parquet
from bigkge.readers.batch import ParseTask, ReadReport, RecordColumns, RecordTask, parse_triples
from bigkge.readers.column_mapping import ColumnMapper
from bigkge.readers.file_listing import list_files_recursively
from bigkge.readers.formats import iterate_file_tasks, require_existing_path
from bigkge.readers.id_files import IdFileReader, IdFormat, find_map_files
from bigkge.readers.input_file import InputFile
from bigkge.readers.libkge import LIBKGE_FORMAT, is_libkge
from bigkge.readers.object_storage import cache_metadata, prefetch_objects
from bigkge.readers.openke import OPENKE_FORMAT, is_openke
from bigkge.readers.schema import TRIPLE_SCHEMA, RecordSchema
from bigkge.readers.split_discovery import find_splits
from bigkge.readers.split_names import parse_split_name
from bigkge.readers.unsupported_formats import require_triple_roles
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location, RemotePath


class SplitFile(NamedTuple):
    split: str
    path: Location
    root_path: Location  # the split's directory or archive, or else `path` itself


class SplitTask(NamedTuple):
    split: str
    task: RecordTask
    mapper: ColumnMapper | None  # None for a format with a fixed layout


class FileSource:
    """Implements `TripleSource`."""

    def __init__(self, path: Location, triple_schema: RecordSchema = TRIPLE_SCHEMA) -> None:
        path = cache_metadata(path)
        require_existing_path(path)
        self._triple_schema = triple_schema
        layout = find_splits(path)
        self._entries_by_split = layout.entries_by_split
        self._split_files = [
            SplitFile(split, file_path, entry)
            for split, entries in self._entries_by_split.items()
            for entry in entries
            for file_path in list_files_recursively(entry)
        ]
        for split_file in self._split_files:
            _reject_member_of_other_split(split_file)
        train_entry = self._entries_by_split["train"][0]
        self._id_format = _detect_id_format(train_entry, is_single_file=train_entry == path)
        self._map_paths = find_map_files(train_entry, self._id_format) if self._id_format else []
        self._ignored_names = [entry.name for entry in layout.ignored_entries if entry not in self._map_paths]
        self._id_reader: IdFileReader | None = None
        self.splits = list(self._entries_by_split)
        read_paths = [split_file.path for split_file in self._split_files] + self._map_paths
        self.paths = list(dict.fromkeys(map(get_stored_path, read_paths)))

    def describe_split(self, split: str) -> str:
        return escape_control_characters(self._entries_by_split[split][0])

    def compute_signature(self) -> object:
        return [(path.name, str(path.resolve()), *_get_size_and_time(path)) for path in self.paths]

    def iterate_tasks(self, options: ReadOptions, report: ReadReport) -> Iterator[tuple[str, ParseTask]]:
        for split_task in self.iterate_record_tasks(self._triple_schema, options, report):
            yield split_task.split, partial(parse_triples, split_task.task, split_task.mapper)

    def iterate_record_tasks(
        self, schema: RecordSchema, options: ReadOptions, report: ReadReport
    ) -> Iterator[SplitTask]:
        """A format of ids gives the columns of a triple, which may be more than `schema` has."""
        if self._ignored_names:
            report.add_note(f"not read: {format_list(self._ignored_names)}")
        if self._id_format:
            require_triple_roles(self._split_files[0].path, f"in {self._id_format.name}'s format", schema)
            self._id_reader = IdFileReader(self._id_format, self._map_paths, options, report)
        prefetched_paths = prefetch_objects([split_file.path for split_file in self._split_files])
        for _, split_file in zip(prefetched_paths, self._split_files, strict=True):
            if self._id_reader:
                for task in self._id_reader.iterate_tasks(split_file.path):
                    yield SplitTask(split_file.split, task, None)
            else:
                file = InputFile(
                    split_file.path, split_file.root_path, schema.for_split(split_file.split), options, report
                )
                for task in _iterate_checked_tasks(file):
                    yield SplitTask(split_file.split, task, file.column_mapper)

    def validate_counts(self) -> None:
        if self._id_reader:
            self._id_reader.validate_counts()


def _get_size_and_time(path: Location) -> tuple[int, int]:
    """Return the size in bytes, and the modification time in nanoseconds."""
    if isinstance(path, RemotePath):
        return path.get_info().size, path.get_info().mtime_ns
    return path.stat().st_size, path.stat().st_mtime_ns


def _detect_id_format(path: Location, is_single_file: bool) -> IdFormat | None:
    if not path.is_file():
        return None
    if is_openke(path):
        return OPENKE_FORMAT
    if not is_libkge(path):
        return None
    # Other programs use the suffix .del for delimited text.
    has_map = any((path.parent / name).is_file() for name in LIBKGE_FORMAT.map_file_names)
    return LIBKGE_FORMAT if has_map or not is_single_file else None


def _iterate_checked_tasks(file: InputFile) -> Iterator[RecordTask]:
    """Only Parquet has partition columns, so an edge list in `relation=name/` would lose its relation."""
    tasks = iterate_file_tasks(file)
    is_partitioned = "=" in str(get_relative_path(file.path, file.root_path).parent)
    if is_partitioned and file.schema.accepts_edge_list and not is_parquet(file.path):
        return (partial(_require_relation_column, task, file.path) for task in tasks)
    return tasks


def _require_relation_column(task: RecordTask, path: Location) -> RecordColumns:
    columns = task()
    if "relation" not in columns:
        raise InputError(
            f"{escape_control_characters(path)} has no relation column, and directories named column=value are read as "
            "columns only for Parquet; write the partitions as Parquet"
        )
    return columns


def _reject_member_of_other_split(split_file: SplitFile) -> None:
    """An archive named like a split is read whole, so it must not contain another split."""
    if isinstance(split_file.path, ArchivePath) and not isinstance(split_file.root_path, ArchivePath):
        name = parse_split_name(split_file.path)
        if name and name.split != split_file.split:
            archive_name = escape_control_characters(get_stored_path(split_file.path))
            raise InputError(
                f"{escape_control_characters(split_file.path)} is named like the {name.split} split, but would be read "
                f"as {split_file.split}; give {archive_name} as the source"
            )
