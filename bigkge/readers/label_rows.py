"""Parsing labels from delimited text. Rows may have further fields, such as aliases, or lack the label."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from bigkge.readers.batch import ReadReport
from bigkge.readers.delimited import align_blocks_to_records, parse_columns
from bigkge.readers.dialect import QUOTED_TAB, TAB, Dialect, FileLayout
from bigkge.readers.label_columns import match_label_columns, select_label_columns
from bigkge.readers.preamble import split_preamble
from bigkge.readers.text_blocks import BLOCK_BYTES, TextBlock, count_lines
from bigkge.utils.arrays import create_table
from bigkge.utils.locations import Location

FIRST_FIELD_PATTERN = re.compile(r'^(?:"[^"]*"|[^",;|])*')


def parse_delimited_labels(path: Location, text: bytes) -> Iterator[pa.Table]:
    """A comment or an unknown header is read as a row, which is harmless: no entity has that name."""
    body = split_preamble(next(_split_blocks(text))).body
    dialect = _detect_dialect(body)
    if dialect is None:
        text = re.sub(rb"(?m)^ *([^ \r\n]+) +", rb"\1\t", text)
        body = split_preamble(next(_split_blocks(text))).body
        dialect = TAB
    first_fields = next((row.fields for row in dialect.sample_rows(body, 1)), [])
    name_index, label_index = select_label_columns(path, first_fields)
    layout = FileLayout(
        dialect,
        field_count=max(name_index, label_index) + 1,
        column_indices={"name": name_index, "label": label_index},
        header=first_fields if match_label_columns(first_fields) else [],
        allows_extra_fields=True,
        allows_missing_fields=True,
    )
    blocks = _split_blocks(text)
    for block in align_blocks_to_records(path, blocks, dialect) if dialect.is_quoted else blocks:
        columns, _ = parse_columns(path, block, layout, ReadReport())
        labels = columns["label"] if dialect.is_quoted else _unquote_labels(columns["label"])
        yield create_table(name=columns["name"], label=labels)


def _split_blocks(text: bytes) -> Iterator[TextBlock]:
    """`text` ends in a line feed."""
    start = 0
    line_number = 1
    while start < len(text):
        stop = text.index(b"\n", min(start + BLOCK_BYTES, len(text) - 1)) + 1
        block = TextBlock(line_number, text[start:stop])
        yield block
        start = stop
        line_number += count_lines(block.text)


def _detect_dialect(body: TextBlock) -> Dialect | None:
    """Return None if only spaces follow the name. A label may contain any separator, so the first one is used."""
    tab_rows = TAB.sample_rows(body)
    if any(len(row.fields) > 1 for row in tab_rows):
        are_names_quoted = all(re.fullmatch('".*"', row.fields[0]) for row in tab_rows)
        return QUOTED_TAB if are_names_quoted else TAB
    first_separators = [FIRST_FIELD_PATTERN.sub("", row.fields[0])[:1] for row in tab_rows]
    for separator in ",;|":
        if 2 * first_separators.count(separator) > len(tab_rows):
            return Dialect.from_separator(separator)
    return None


def _unquote_labels(labels: pa.Array) -> pa.Array:
    """pandas and spreadsheets quote a TSV field that contains a quote, and double that quote."""
    is_quoted = pc.match_substring_regex(labels, r'^"[^"]*(""[^"]*)+"$')
    if not pc.any(is_quoted).as_py():
        return labels
    return pc.if_else(is_quoted, pc.replace_substring(pc.utf8_slice_codeunits(labels, 1, -1), '""', '"'), labels)
