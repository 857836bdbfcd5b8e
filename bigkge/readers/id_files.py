"""Reading files of integer ids, whose names are in an entity map and a relation map in the same directory."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import ReadReport, RecordColumns, RecordTask
from bigkge.readers.delimited import parse_columns
from bigkge.readers.dialect import WHITESPACE, FileLayout
from bigkge.readers.text_blocks import TextBlock, read_text_blocks, strip_compression_suffix
from bigkge.readers.validation import RowLocator, validate_columns
from bigkge.utils.arrays import create_string_array, to_arrow, to_numpy
from bigkge.utils.formatting import escape_control_characters, format_location, quote_value
from bigkge.utils.locations import Location

ID_PATTERN = r"[0-9]{1,18}"
COUNT_LINE_PATTERN = re.compile(rb"[ \t]*(?P<count>\d{1,18})[ \t]*(?:\r\n?|\n)")


class IdFormat(NamedTuple):
    name: str
    map_file_names: tuple[str, str]  # for entities and for relations
    map_line_pattern: re.Pattern[str]  # with the groups `name` and `id`
    layouts: tuple[FileLayout, ...]  # selected by the number of fields; the first is the default


def find_map_files(path: Location, id_format: IdFormat) -> list[Location]:
    """Return the entity map and the relation map in the directory of the id file `path`."""
    siblings: list[Location] = sorted(path.parent.iterdir(), key=str, reverse=True)
    map_paths = []
    for name in id_format.map_file_names:
        matches = [sibling for sibling in siblings if strip_compression_suffix(sibling).stem == Path(name).stem]
        if not matches:
            location = escape_control_characters(path)
            raise InputError(f"{location} contains {id_format.name} ids, but its directory has no {name}")
        # LibKGE's cache of a map has the same stem.
        exact_matches = [match for match in matches if strip_compression_suffix(match).name == name]
        map_paths.append((exact_matches or matches)[-1])
    return map_paths


class CountedFile:
    """A text file whose first line may declare the number of rows that follow."""

    def __init__(self, path: Location, encoding: str) -> None:
        self.path = path
        self.parsed_row_counts: list[int] = []  # threads append to it, which needs no lock
        self._later_blocks = read_text_blocks(path, encoding)
        self.first_block = next(self._later_blocks, TextBlock(1, b""))
        self._declared_row_count = None
        match = COUNT_LINE_PATTERN.match(self.first_block.text)
        if match:
            self._declared_row_count = int(match["count"])
            self.first_block = TextBlock(2, self.first_block.text[match.end() :])

    def iterate_blocks(self) -> Iterator[TextBlock]:
        """Return the blocks after the count line. This releases `first_block`, so call it only once."""
        blocks = chain([self.first_block], self._later_blocks)
        del self.first_block
        return (block for block in blocks if block.text)

    def validate_row_count(self) -> None:
        row_count = sum(self.parsed_row_counts)
        if self._declared_row_count not in (None, row_count):
            raise InputError(
                f"{format_location(self.path, 1)}: "
                f"the count is {self._declared_row_count:,}, but {row_count:,} rows follow"
            )


class NameMap:
    """Maps ids to names, and records which names were used."""

    def __init__(self, path: Location, id_format: IdFormat, encoding: str) -> None:
        self.file_name = escape_control_characters(path.name)
        name_by_id = _read_map_file(path, id_format.map_line_pattern, encoding)
        sorted_ids = sorted(name_by_id)
        # The sentinel keeps the result of `searchsorted` in bounds for an id above all others.
        self._sorted_ids = np.array([*sorted_ids, np.iinfo(np.int64).max])
        self._names = create_string_array([name_by_id[name_id] for name_id in sorted_ids])
        self.is_used = np.zeros(len(sorted_ids), bool)

    def lookup_names(self, id_strings: pa.Array, locate_row: RowLocator) -> pa.Array:
        is_integer = to_numpy(pc.match_substring_regex(id_strings, f"^{ID_PATTERN}$"))
        self._require_known_ids(is_integer, id_strings, locate_row)
        ids = to_numpy(id_strings.cast(pa.int64()))
        indices = self._sorted_ids.searchsorted(ids)
        self._require_known_ids(self._sorted_ids[indices] == ids, id_strings, locate_row)
        self.is_used[indices] = True
        return self._names.take(to_arrow(indices))

    def _require_known_ids(self, is_known: np.ndarray, id_strings: pa.Array, locate_row: RowLocator) -> None:
        if not is_known.all():
            row_index = int(is_known.argmin())
            value = quote_value(id_strings[row_index].as_py())
            raise InputError(f"{locate_row(row_index)}: {value} is not an id in {self.file_name}")


class IdFileReader:
    """Reads the id files that share one pair of map files."""

    def __init__(
        self, id_format: IdFormat, map_paths: list[Location], options: ReadOptions, report: ReadReport
    ) -> None:
        if options.columns or options.separator:
            raise InputError(f"{id_format.name}'s files have a fixed layout, so --columns and --separator do not apply")
        entity_map_path, relation_map_path = map_paths
        self._entity_map = NameMap(entity_map_path, id_format, options.encoding)
        self._relation_map = NameMap(relation_map_path, id_format, options.encoding)
        self._layouts = id_format.layouts
        self._options = options
        self._report = report
        self._id_files: list[CountedFile] = []

    def iterate_tasks(self, path: Location) -> Iterator[RecordTask]:
        file = CountedFile(path, self._options.encoding)
        self._id_files.append(file)
        rows = WHITESPACE.sample_rows(file.first_block)
        field_count = len(rows[0].fields) if rows else 0
        layout = next((layout for layout in self._layouts if layout.field_count == field_count), self._layouts[0])
        return (partial(self._parse_block, file, block, layout) for block in file.iterate_blocks())

    def validate_counts(self) -> None:
        """Check the declared row counts, and report unused names. Call it after every task has run."""
        for file in self._id_files:
            file.validate_row_count()
        for name_map in (self._entity_map, self._relation_map):
            unused_count = np.count_nonzero(~name_map.is_used)
            self._report.count_dropped(f"names in {name_map.file_name} that no triple uses", unused_count)

    def _parse_block(self, file: CountedFile, block: TextBlock, layout: FileLayout) -> RecordColumns:
        columns, locate_row = parse_columns(file.path, block, layout, self._report)
        file.parsed_row_counts.append(len(columns["head"]))
        columns["head"] = self._entity_map.lookup_names(columns["head"], locate_row)
        columns["relation"] = self._relation_map.lookup_names(columns["relation"], locate_row)
        columns["tail"] = self._entity_map.lookup_names(columns["tail"], locate_row)
        return validate_columns(columns, locate_row, self._options, self._report)


def _read_map_file(path: Location, line_pattern: re.Pattern[str], encoding: str) -> dict[int, str]:
    file = CountedFile(path, encoding)
    name_by_id: dict[int, str] = {}
    names: set[str] = set()
    for block in file.iterate_blocks():
        lines = map(bytes.decode, block.text.splitlines())
        for line_number, line in enumerate(lines, block.first_line_number):
            if not line.strip():
                continue
            match = line_pattern.fullmatch(line)
            if not match:
                location = format_location(path, line_number)
                raise InputError(f"{location}: expected a name and its id, found {quote_value(line)}")
            name = match["name"]
            name_id = int(match["id"])
            if name_id in name_by_id or name in names:
                location = format_location(path, line_number)
                raise InputError(f"{location}: an earlier line has the name {quote_value(name)} or id {name_id}")
            name_by_id[name_id] = name
            names.add(name)
    file.parsed_row_counts.append(len(names))
    file.validate_row_count()
    return name_by_id
