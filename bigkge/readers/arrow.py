"""Reading Parquet files and Arrow tables."""

from collections.abc import Iterable, Iterator
from functools import partial
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.archives import get_relative_path, has_prefix, open_seekable, read_prefix
from bigkge.readers.batch import ReadReport, RecordColumns, RecordTask
from bigkge.readers.column_mapping import ColumnMapper
from bigkge.readers.input_file import InputFile
from bigkge.readers.object_storage import REQUEST_BYTES
from bigkge.readers.schema import NAME_ROLES
from bigkge.readers.unsupported_formats import SIGNATURE_BYTES, reject_unsupported_text
from bigkge.readers.validation import validate_columns
from bigkge.utils.arrays import TEXT, create_string_array
from bigkge.utils.formatting import escape_control_characters, format_list, quote_value
from bigkge.utils.locations import Location, RemotePath

BATCH_ROWS = 1 << 18
READ_BUFFER_BYTES = 1 << 20
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
PARQUET_PREFIX = b"PAR1\x15"  # the magic number and the first byte of a page header
PANDAS_INDEX_PREFIX = "__index_level_"
NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(path: Location) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES or has_prefix(path, PARQUET_PREFIX)


def iterate_table_tasks(
    table: pa.Table, location: str, mapper: ColumnMapper, options: ReadOptions, report: ReadReport
) -> Iterator[RecordTask]:
    name_by_role = select_columns(table.column_names, location, mapper, report)
    batches = (table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS))
    return _create_tasks(batches, name_by_role, location, options, report)


def iterate_parquet_tasks(file: InputFile) -> Iterator[RecordTask]:
    location = escape_control_characters(file.path)
    buffer_size = REQUEST_BYTES if isinstance(file.path, RemotePath) else READ_BUFFER_BYTES
    try:
        with (
            open_seekable(file.path) as source,
            pq.ParquetFile(
                source, pre_buffer=False, buffer_size=buffer_size, page_checksum_verification=True
            ) as parquet_file,
        ):
            stored_names = parquet_file.schema_arrow.names
            partition_values = _parse_partition_values(file, stored_names)
            column_names = [*stored_names, *partition_values]
            name_by_role = select_columns(
                column_names, location, file.column_mapper, file.report, is_ordered=not partition_values
            )
            names_to_read = [name for name in name_by_role.values() if name in stored_names]
            batches = (
                _append_constant_columns(batch, partition_values)
                for batch in parquet_file.iter_batches(BATCH_ROWS, columns=names_to_read)
            )
            yield from _create_tasks(batches, name_by_role, location, file.options, file.report)
    except (pa.ArrowException, OSError) as error:
        # It may be a Git LFS pointer or an error page.
        reject_unsupported_text(file.path, read_prefix(file.path, SIGNATURE_BYTES))
        raise InputError(f"{location} cannot be read as Parquet: {escape_control_characters(error)}") from None


def _parse_partition_values(file: InputFile, stored_names: list[str]) -> dict[str, str]:
    """Return the columns that Spark and Hive write as directories named `column=value`, below `file.root_path`."""
    partition_values = {}
    for directory_name in get_relative_path(file.path, file.root_path).parent.parts:
        name, equals_sign, encoded_value = directory_name.partition("=")
        if equals_sign and name not in stored_names:
            value = unquote(encoded_value)
            partition_values[name] = "" if value == NULL_PARTITION_VALUE else value
    return partition_values


def _append_constant_columns(batch: pa.RecordBatch, value_by_name: dict[str, str]) -> pa.Table:
    for name, value in value_by_name.items():
        batch = batch.append_column(name, pa.repeat(value, len(batch)))
    return pa.Table.from_batches([batch])


def select_columns(
    column_names: list[str], location: str, mapper: ColumnMapper, report: ReadReport, is_ordered: bool = True
) -> dict[str, str]:
    """Return the name of the column of each role. Partition columns come last, so they make `is_ordered` false."""
    names = [name for name in column_names if not name.startswith(PANDAS_INDEX_PREFIX)]
    if len(set(names)) < len(names):
        raise InputError(f"{location}: expected columns with different names, found {format_list(names)}")
    # Without --columns, nothing could correct a wrong mapping by position.
    is_ordered = is_ordered and mapper.schema.accepts_columns_flag
    column_indices = mapper.map_named_columns(names, location, report, is_ordered)
    return {role: names[index] for role, index in column_indices.items()}


def _create_tasks(
    batches: Iterable[pa.Table], name_by_role: dict[str, str], location: str, options: ReadOptions, report: ReadReport
) -> Iterator[RecordTask]:
    first_row_number = 1
    for batch in batches:
        yield partial(_parse_batch, batch, name_by_role, first_row_number, location, options, report)
        first_row_number += len(batch)


def _parse_batch(
    batch: pa.Table,
    name_by_role: dict[str, str],
    first_row_number: int,
    location: str,
    options: ReadOptions,
    report: ReadReport,
) -> RecordColumns:
    columns = {role: convert_column(batch[name], name, role, location) for role, name in name_by_role.items()}
    return validate_columns(
        columns, lambda row_index: f"{location}, row {first_row_number + row_index}", options, report
    )


def convert_column(column: pa.ChunkedArray, name: str, role: str, location: str) -> pa.Array:
    """Return floating-point scores and weights as float64, and any other column as text, in which a null is empty."""
    value_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_floating = pa.types.is_floating(value_type)
    if role in ("score", "weight") and is_floating:
        return column.cast(value_type).cast(pa.float64()).combine_chunks()
    # A float has many spellings, and as an id it may already have lost digits.
    if role in NAME_ROLES and (is_floating or pa.types.is_boolean(value_type)):
        raise InputError(
            f"{location}: column {quote_value(name)} has the type {value_type}, but names are text or integers"
        )
    try:
        strings = _cast_to_text(column, value_type)
        strings.validate(full=True)
    except pa.ArrowException as error:
        cause = escape_control_characters(error)
        raise InputError(f"{location}: column {quote_value(name)} cannot be read as text: {cause}") from None
    return strings.fill_null("") if strings.null_count else strings


def _cast_to_text(column: pa.ChunkedArray, value_type: pa.DataType) -> pa.Array:
    if value_type == pa.uuid():
        return create_string_array([str(value or "") for value in column.to_pylist()])
    if pa.types.is_dictionary(column.type):
        # Arrow cannot decode a dictionary of string_view, which polars uses for Categorical and Enum.
        column = column.cast(pa.dictionary(pa.int64(), TEXT))
    return column.cast(TEXT).combine_chunks()
