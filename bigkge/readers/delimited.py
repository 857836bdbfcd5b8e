"""Reading TSV, CSV and whitespace-separated text."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bigkge.config import limits
from bigkge.errors import InputError
from bigkge.readers.batch import ReadReport, RecordColumns, RecordTask
from bigkge.readers.column_mapping import format_mapping_flag
from bigkge.readers.dialect import SIF_SUFFIX, WHITESPACE, Dialect, FileLayout, TextRow, is_blank
from bigkge.readers.input_file import InputFile
from bigkge.readers.layout_detection import detect_layout
from bigkge.readers.text_blocks import TextBlock, count_lines, strip_compression_suffix
from bigkge.readers.validation import RowLocator, validate_columns
from bigkge.utils.arrays import TEXT, combine_chunks, create_string_array, get_byte_lengths, to_arrow, to_numpy
from bigkge.utils.formatting import escape_control_characters, format_list, format_location
from bigkge.utils.locations import Location


def iterate_delimited_tasks(file: InputFile) -> Iterator[RecordTask]:
    if file.first_block is None:
        return
    layout = detect_layout(file, file.first_block)
    blocks = file.iterate_blocks()
    if layout.skipped_lines:
        blocks = _remove_lines(blocks, layout.skipped_lines, file.report)
    if layout.dialect.is_quoted:
        blocks = align_blocks_to_records(file.path, blocks, layout.dialect)
    for block in blocks:
        yield partial(_parse_block, file, block, layout)


def parse_columns(
    path: Location, block: TextBlock, layout: FileLayout, report: ReadReport
) -> tuple[RecordColumns, RowLocator]:
    """Return the text of each role's column, without empty rows and headers, and the locator of those rows."""
    all_columns = _parse_with_arrow(block, layout) or _parse_with_csv(path, block, layout)
    is_record = np.logical_or.reduce([get_byte_lengths(column) > 0 for column in all_columns])
    report.count_dropped("empty rows", len(is_record) - np.count_nonzero(is_record))
    if layout.header:
        # A concatenation of files repeats the header.
        header = create_string_array(layout.header)
        matches = [to_numpy(pc.equal(all_columns[index], header[index])) for index in layout.column_indices.values()]
        is_header = np.logical_and.reduce(matches)
        report.count_dropped("header lines", np.count_nonzero(is_header))
        is_record &= ~is_header
    columns = {role: all_columns[index] for role, index in layout.column_indices.items()}
    if not is_record.all():
        columns = {role: column.filter(to_arrow(is_record)) for role, column in columns.items()}

    def locate_row(row_index: int) -> str:
        unfiltered_index = np.flatnonzero(is_record)[row_index]
        row = next(islice(layout.dialect.iterate_rows(block), unfiltered_index, None))
        return format_location(path, row.line_number)

    return columns, locate_row


def _parse_block(file: InputFile, block: TextBlock, layout: FileLayout) -> RecordColumns:
    columns, locate_row = parse_columns(file.path, block, layout, file.report)
    return validate_columns(columns, locate_row, file.options, file.report)


def _remove_lines(
    blocks: Iterator[TextBlock], reason_by_line_number: dict[int, str], report: ReadReport
) -> Iterator[TextBlock]:
    """Split the first block at the lines to remove, so that the remaining lines keep their numbers."""
    first_block = next(blocks)
    lines = first_block.text.splitlines(keepends=True)
    removed_indices = sorted(line_number - first_block.first_line_number for line_number in reason_by_line_number)
    start = 0
    for stop in [*removed_indices, len(lines)]:
        if start < stop:
            yield TextBlock(first_block.first_line_number + start, b"".join(lines[start:stop]))
        start = stop + 1
    for reason in reason_by_line_number.values():
        report.count_dropped(reason, 1)
    yield from blocks


def align_blocks_to_records(path: Location, blocks: Iterator[TextBlock], dialect: Dialect) -> Iterator[TextBlock]:
    """Yield the same lines in blocks that do not end inside a quoted field.

    This also validates the quoting: after an unclosed quote, Arrow silently reads the following lines as one field.
    """
    records_pattern = _compile_records_pattern(dialect)
    remainder = TextBlock(0, b"")
    for block in blocks:
        if remainder.text:
            block = TextBlock(remainder.first_line_number, remainder.text + block.text)
        match = records_pattern.match(block.text) if b'"' in block.text else None
        complete_records = block.text[: match.end()] if match else block.text
        if complete_records:
            yield TextBlock(block.first_line_number, complete_records)
        remainder_line_number = block.first_line_number + count_lines(complete_records)
        remainder = TextBlock(remainder_line_number, block.text[len(complete_records) :])
        if len(remainder.text) > limits.MAX_LINE_BYTES:
            break
    if remainder.text:
        raise InputError(
            f"{format_location(path, remainder.first_line_number)}: a field opens with a quote and does not end with "
            "one; in CSV, a name that starts with a quote is put in quotes, with its own quotes doubled"
        )


def _compile_records_pattern(dialect: Dialect) -> re.Pattern[bytes]:
    """Return a pattern that matches any number of complete, correctly quoted records."""
    separator = re.escape(dialect.separator.encode())
    initial_spaces = b" *+" if dialect.skips_initial_space else b""
    quoted_field = rb'"(?:[^"]++|"")*+"'
    unquoted_field = rb'(?!")[^%b\r\n]*+' % separator
    if not dialect.separator.isascii():
        unquoted_field = rb'(?!")(?:(?!%b)[^\r\n])*+' % separator
    field = b"%b(?:%b|%b)" % (initial_spaces, quoted_field, unquoted_field)
    line_without_quotes = rb'[^"\r\n]*+[\r\n]'
    record = rb"(?:%b%b)*+%b[\r\n]" % (field, separator, field)
    return re.compile(b"(?:%b|%b)*+" % (line_without_quotes, record))


def _parse_with_arrow(block: TextBlock, layout: FileLayout) -> list[pa.Array] | None:
    """Return `layout.field_count` columns, or None if the block needs `_parse_with_csv`, as irregular rows do."""
    dialect = layout.dialect
    text = block.text
    if text.startswith(codecs.BOM_UTF8):  # it is part of a name here, but Arrow would remove it
        return None
    if not dialect.separator.isascii():
        return None
    if dialect == WHITESPACE:
        text = text.replace(b"\t", b" ")
    if dialect.skips_initial_space:
        if b'"' in text:
            return None
        text = re.sub(rb"(?<![^%b\r\n]) +" % dialect.separator.encode(), b"", text)
    first_field_count = next((len(row.fields) for row in dialect.iterate_rows(block) if row.fields), 0)
    column_names = [str(index) for index in range(max(layout.field_count, first_field_count))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=column_names, use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if dialect.is_quoted else False,
                newlines_in_values=dialect.is_quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, TEXT), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [combine_chunks(column) for column in table.columns]
    extra_columns = columns[layout.field_count :]
    if not layout.allows_extra_fields and any(get_byte_lengths(column).any() for column in extra_columns):
        return None
    if dialect == WHITESPACE:
        # Consecutive spaces are one separator, but Arrow reads an empty field between them.
        is_filled = np.stack([get_byte_lengths(column) > 0 for column in columns])
        if (is_filled != is_filled[0]).any():
            return None
    return columns[: layout.field_count]


def _parse_with_csv(path: Location, block: TextBlock, layout: FileLayout) -> list[pa.Array]:
    """Return `layout.field_count` columns, parsed row by row in Python."""
    columns: list[list[str]] = [[] for _ in range(layout.field_count)]
    for row in layout.dialect.iterate_rows(block):
        for column, text in zip(columns, _validate_row_width(path, row, layout), strict=False):
            column.append(text)
    return [create_string_array(column) for column in columns]


def _validate_row_width(path: Location, row: TextRow, layout: FileLayout) -> list[str]:
    """Return at least `layout.field_count` fields. Reject a row that has too few, or too many that are not empty."""
    fields = row.fields
    if is_blank(fields):
        return [""] * layout.field_count
    if len(fields) < layout.field_count:
        if layout.allows_missing_fields:
            return fields + [""] * (layout.field_count - len(fields))
        missing_roles = [role for role, index in layout.column_indices.items() if index >= len(fields)]
        detail = f" (missing: {', '.join(missing_roles)})" if missing_roles else ""
        detail += "; --drop-incomplete drops the rows that lack a name"
    elif layout.allows_extra_fields or not "".join(fields[layout.field_count :]).strip(" "):
        return fields
    elif strip_compression_suffix(path).suffix == SIF_SUFFIX:
        detail = "; a SIF line with several targets is not read, so write one line for each target"
    elif "relation" in layout.column_indices and "score" not in layout.column_indices and not layout.header:
        detail = f"; {format_mapping_flag(layout.column_indices)} ignores further fields"
    else:
        detail = ""
    separator_name = escape_control_characters(layout.dialect.separator_name.replace(" ", "space"))
    raise InputError(
        f"{format_location(path, row.line_number)}: expected {layout.field_count} "
        f"{separator_name}-separated fields, found {len(fields)}: {format_list(fields)}{detail}"
    )
