"""Dialects of delimited text, and the layout of a file's columns."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from bigkge.config import limits
from bigkge.config.read_options import ESCAPED_TAB, SEPARATORS
from bigkge.readers.column_mapping import ColumnIndices
from bigkge.readers.text_blocks import TextBlock

SAMPLE_ROWS = 100
SIF_SUFFIX = ".sif"  # Cytoscape's format, in which the fields after the third are further tails
NAME_BY_SEPARATOR = {"\t": "tab", ESCAPED_TAB: "tab", ",": "comma", ";": "semicolon"}


class TextRow(NamedTuple):
    line_number: int  # of its first line, since a quoted field may span lines
    fields: list[str]


@dataclass(frozen=True)
class Dialect:
    separator_name: str  # a key of SEPARATORS, or any other character
    skips_initial_space: bool = False  # spaces after a separator belong to it, as in `a, r, b`

    @classmethod
    def from_separator(cls, separator: str) -> Dialect:
        """`separator` is a value of --separator."""
        return cls(NAME_BY_SEPARATOR.get(separator, separator))

    @property
    def separator(self) -> str:
        return SEPARATORS.get(self.separator_name, self.separator_name)

    @property
    def is_quoted(self) -> bool:
        return self.separator_name not in ("tab", "whitespace")

    def iterate_rows(self, block: TextBlock) -> Iterator[TextRow]:
        """Split `block` in Python. That is slower than Arrow, but gives line numbers and allows any field count."""
        lines = io.TextIOWrapper(io.BytesIO(block.text), "utf-8", newline="")
        if self == WHITESPACE:
            for line_number, line in enumerate(lines, block.first_line_number):
                yield TextRow(line_number, re.findall(r"[^ \t\r\n]+", line))
            return
        csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.MAX_LINE_BYTES))
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.skips_initial_space,
        )
        line_number = block.first_line_number
        for fields in reader:
            yield TextRow(line_number, fields)
            line_number = block.first_line_number + reader.line_num

    def sample_rows(self, block: TextBlock, row_count: int = SAMPLE_ROWS) -> list[TextRow]:
        """Return the first `row_count` rows that are not blank."""
        rows = (row for row in self.iterate_rows(block) if not is_blank(row.fields))
        return list(islice(rows, row_count))


TAB = Dialect("tab")
QUOTED_TAB = Dialect("quoted-tab")
WHITESPACE = Dialect("whitespace")
QUOTED_SPACE = Dialect(" ", skips_initial_space=True)


@dataclass
class FileLayout:
    dialect: Dialect
    field_count: int  # of each row
    column_indices: ColumnIndices
    header: list[str] = field(default_factory=list)  # every row that equals it is dropped
    skipped_lines: dict[int, str] = field(default_factory=dict)  # the reason for each, by line number
    allows_extra_fields: bool = False  # otherwise the fields after `field_count` must be empty
    allows_missing_fields: bool = False


def is_blank(fields: list[str]) -> bool:
    return not any(fields) or "".join(fields).isspace()


def trim_fields(fields: list[str]) -> list[str]:
    """Remove the empty fields that trailing separators produce."""
    field_count = max((index + 1 for index, text in enumerate(fields) if text.strip(" ")), default=0)
    return fields[:field_count]
