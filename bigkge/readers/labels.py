"""Reading a file of names and their readable labels. docs/formats.md lists the accepted layouts."""

import codecs
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigkge.errors import InputError
from bigkge.readers.archives import open_seekable
from bigkge.readers.arrow import convert_column, is_parquet
from bigkge.readers.decompression import read_chunks
from bigkge.readers.formats import require_existing_path
from bigkge.readers.label_columns import select_label_columns
from bigkge.readers.label_documents import parse_json_labels, parse_rdf_labels
from bigkge.readers.label_rows import parse_delimited_labels
from bigkge.readers.rdf import RDF_SUFFIXES
from bigkge.readers.text_blocks import BLOCK_BYTES, count_lines, strip_compression_suffix
from bigkge.readers.unsupported_formats import reject_unsupported_text
from bigkge.readers.validation import strip_names
from bigkge.utils.arrays import combine_chunks, create_table, get_byte_lengths, to_arrow
from bigkge.utils.formatting import escape_control_characters, format_location
from bigkge.utils.locations import Location

JSON_START_PATTERN = re.compile(rb'\s*(\[\s*)?\{\s*"')


def read_labels(path: Location) -> pa.Table:
    """Return the text columns `name` and `label`, with at least one row. Each label is one non-empty line."""
    require_existing_path(path)
    if path.is_dir():
        raise InputError(f"--labels {escape_control_characters(path)} is a directory: give one file")
    tables = [_normalize_rows(table) for table in _iterate_tables(path)]
    if not sum(map(len, tables)):
        raise InputError(f"--labels {escape_control_characters(path)} has no row with both a name and a label")
    return pa.concat_tables(tables)


def _iterate_tables(path: Location) -> Iterator[pa.Table]:
    if is_parquet(path):
        yield _read_parquet(path)
        return
    text = _read_utf8(path)
    suffix = strip_compression_suffix(path).suffix
    if suffix in RDF_SUFFIXES:
        yield parse_rdf_labels(path, text, suffix)
    elif JSON_START_PATTERN.match(text):
        yield parse_json_labels(path, text)
    elif text.strip():
        reject_unsupported_text(path, text)
        yield from parse_delimited_labels(path, text)


def _normalize_rows(table: pa.Table) -> pa.Table:
    """Strip both columns, replace the control characters of labels, and drop the rows that lack either value."""
    names = strip_names(combine_chunks(table["name"]))
    labels = strip_names(pc.replace_substring_regex(combine_chunks(table["label"]), r"\p{Cc}+", " "))
    is_complete = (get_byte_lengths(names) > 0) & (get_byte_lengths(labels) > 0)
    return create_table(name=names, label=labels).filter(to_arrow(is_complete))


def _read_parquet(path: Location) -> pa.Table:
    location = escape_control_characters(path)
    try:
        with open_seekable(path) as source, pq.ParquetFile(source) as file:
            column_names = file.schema_arrow.names
            name_column, label_column = (column_names[index] for index in select_label_columns(path, column_names))
            table = file.read([name_column, label_column])
    except pa.ArrowException as error:
        raise InputError(f"{location} cannot be read as Parquet: {escape_control_characters(error)}") from None
    return create_table(
        name=convert_column(table[name_column], name_column, "text", location),
        label=convert_column(table[label_column], label_column, "text", location),
    )


def _read_utf8(path: Location) -> bytes:
    """Return the decompressed text in UTF-8. Excel and PowerShell write UTF-16, with a byte-order mark."""
    content = b"".join(read_chunks(path, BLOCK_BYTES))
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding).encode() + b"\n"
    except UnicodeDecodeError as error:
        location = format_location(path, 1 + count_lines(content[: error.start]))
        raise InputError(f"{location}: this is not UTF-8 text; save the file of --labels as UTF-8") from None
