"""Writing a stream of result tables to one file, in the format that its suffix selects."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bigkge.errors import InputError
from bigkge.utils.arrays import TEXT, create_string_array, get_string_buffers, to_arrow
from bigkge.utils.atomic_write import stage_file
from bigkge.utils.formatting import escape_control_characters, quote_value
from bigkge.utils.locations import Location
from bigkge.utils.parallel import map_in_order
from bigkge.utils.partitioning import ceil_div

# Cells that a spreadsheet would evaluate, including full-width operators and operators after white space.
FORMULA_PATTERN = r"^([\t\r\n]|[\s\p{Z}]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
JSON_ROWS_PER_BATCH = 1 << 14  # bounds the number of live Python objects
TSV_CELLS_PER_BATCH = 1 << 17


def _write_tsv(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """A column of vectors, NAME, becomes the columns NAME_0, NAME_1 and so on."""
    names = []
    for field in schema:
        if _is_vector(field.type):
            names += [f"{field.name}_{index}" for index in range(field.type.list_size)]
        else:
            names.append(field.name)
    file.write(("\t".join(names) + "\n").encode())
    batch_row_count = ceil_div(TSV_CELLS_PER_BATCH, len(names))
    batches = (batch for table in tables for batch in table.to_batches(batch_row_count))
    file.writelines(map_in_order(_encode_tsv_lines, batches))


def _encode_tsv_lines(batch: pa.RecordBatch) -> memoryview:
    empty, tab, newline = create_string_array(["", "\t", "\n"])
    columns = []
    for column in batch.columns:
        if _is_vector(column.type):
            offsets = to_arrow(np.arange(len(column) + 1) * column.type.list_size)
            columns.append(pc.binary_join(pa.LargeListArray.from_arrays(offsets, column.flatten().cast(TEXT)), tab))
        else:
            columns.append(column.cast(TEXT).fill_null(empty))
            _require_no_delimiters(columns[-1])
    columns[-1] = pc.binary_join_element_wise(columns[-1], newline, empty)
    _, line_bytes = get_string_buffers(pc.binary_join_element_wise(*columns, tab))
    return line_bytes.data


def _is_vector(data_type: pa.DataType) -> bool:
    return pa.types.is_fixed_size_list(data_type)


def _require_no_delimiters(column: pa.Array) -> None:
    _, data = get_string_buffers(column)
    column_bytes = data.tobytes()
    if any(delimiter in column_bytes for delimiter in (b"\t", b"\n", b"\r")):
        name = column.filter(pc.match_substring_regex(column, "[\t\n\r]"))[0].as_py()
        raise InputError(
            f"TSV cannot hold the name {quote_value(name)}, which has a tab or a line break: write .parquet or .json"
        )


def _write_csv(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pyarrow.csv.CSVWriter(file, schema) as writer:
        for table in tables:
            columns = [_escape_formulas(column) for column in table.columns]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate."""
    if column.type != TEXT:
        return column
    is_formula = pc.match_substring_regex(column, FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return column
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _write_parquet(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    # Compression and statistics are of no use for vectors.
    scalar_names = [field.name for field in schema if not _is_vector(field.type)]
    with pq.ParquetWriter(
        file,
        schema,
        use_dictionary=["relation", "status"],
        compression=dict.fromkeys(scalar_names, "snappy"),
        write_statistics=scalar_names,
    ) as writer:
        for table in tables:
            writer.write_table(table)


def _encode_json_lines(tables: Iterable[pa.Table]) -> Iterator[bytes]:
    encoder = msgspec.json.Encoder()
    for table in tables:
        for batch in table.to_batches(JSON_ROWS_PER_BATCH):
            if len(batch):
                yield encoder.encode_lines(batch.to_pylist())


def _write_json_lines(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    file.writelines(_encode_json_lines(tables))


def _write_json(file: BinaryIO, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    file.write(b"[")
    for index, lines in enumerate(_encode_json_lines(tables)):
        file.write(b",\n" if index else b"\n")
        file.write(lines.removesuffix(b"\n").replace(b"\n", b",\n"))
    file.write(b"\n]\n")


WRITERS: dict[str, Callable[[BinaryIO, pa.Schema, Iterable[pa.Table]], None]] = {
    ".tsv": _write_tsv,
    ".txt": _write_tsv,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".json": _write_json,
    ".jsonl": _write_json_lines,
}


def write_tables(tables: Iterable[pa.Table], output_path: Location, *input_paths: Location | None) -> None:
    """Write one or more tables atomically. `output_path` may not be one of `input_paths`, nor lie inside one."""
    require_output_outside_inputs(output_path, *input_paths)
    _validate_output_path(output_path)
    with stage_file(output_path) as temporary_path:
        write_table_file(tables, temporary_path, output_path.suffix)


def write_table_file(tables: Iterable[pa.Table], path: Path, suffix: str) -> None:
    """Write one or more tables to `path` directly, in the format of `suffix`."""
    write = WRITERS[suffix.lower()]
    remaining_tables = iter(tables)
    with path.open("wb") as file:
        first_table = next(remaining_tables)
        schema = first_table.schema
        write(file, schema, _require_same_columns(chain([first_table], remaining_tables), schema))


def require_output_outside_inputs(output_path: Location, *input_paths: Location | None) -> None:
    """Raise InputError if `output_path` is one of `input_paths`, or lies inside one."""
    for input_path in input_paths:
        if input_path and _is_within(output_path.resolve(), input_path):
            raise InputError(
                f"--out {escape_control_characters(output_path)} would overwrite the input "
                f"{escape_control_characters(input_path)}"
            )


def _validate_output_path(output_path: Location) -> None:
    resolved_path = output_path.resolve()
    flag = f"--out {escape_control_characters(output_path)}"
    if output_path.suffix.lower() not in WRITERS:
        raise InputError(f"{flag} must end in one of {', '.join(WRITERS)}")
    if resolved_path.exists() and not resolved_path.is_file():
        raise InputError(f"{flag} exists and is not a regular file")


def _is_within(output_path: Location, input_path: Location) -> bool:
    if not isinstance(output_path, Path):
        return f"{output_path}/".startswith(f"{input_path}/")
    if not isinstance(input_path, Path) or not input_path.exists():
        return False
    return any(path.exists() and path.samefile(input_path) for path in (output_path, *output_path.parents))


def _require_same_columns(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    for table in tables:
        if table.schema.names != schema.names:
            raise InputError("some of the input's files have labels and some do not: leave them out with --columns")
        yield table
