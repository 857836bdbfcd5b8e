"""Reading JSON Lines: one object on each line, whose keys are the column names.

A value is never retyped: a string is the name, and a number or a boolean is the text that spells it.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from bigkge.errors import InputError
from bigkge.readers.arrow import select_columns
from bigkge.readers.batch import RecordColumns, RecordTask
from bigkge.readers.column_mapping import format_mapping_flag
from bigkge.readers.input_file import InputFile
from bigkge.readers.text_blocks import TextBlock, strip_compression_suffix
from bigkge.readers.unsupported_formats import JSON_DOCUMENT, JSON_STRING
from bigkge.readers.validation import validate_columns
from bigkge.utils.arrays import TEXT, combine_chunks, create_string_array
from bigkge.utils.formatting import escape_control_characters, format_location, quote_value

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SAMPLE_ROWS = 1_000  # the keys of these rows are the columns
FIRST_OBJECT_PATTERN = re.compile(rb"\s*\{\s*%b\s*:[^\r\n]*\}[ \t]*[\r\n]" % JSON_STRING)
OBJECT_START_PATTERN = re.compile(rb"\s*\{\s*%b\s*:[^\t\r\n]*[\r\n]" % JSON_STRING)
ARROW_TYPE_BY_PYTHON_TYPE = {int: pa.int64(), bool: pa.bool_()}
VERBATIM_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def is_json_lines(file: InputFile) -> bool:
    if file.first_block is None:
        return False
    if strip_compression_suffix(file.path).suffix in JSON_LINES_SUFFIXES:
        return True
    return OBJECT_START_PATTERN.match(file.first_block.text) is not None


def iterate_json_lines_tasks(file: InputFile) -> Iterator[RecordTask]:
    assert file.first_block is not None
    text = file.first_block.text
    if text.lstrip().startswith(b"{") and not FIRST_OBJECT_PATTERN.match(text):
        raise JSON_DOCUMENT.create_error(file.path)
    sample_lines = islice(_iterate_lines(file.first_block), SAMPLE_ROWS)
    records = [_decode_object(file, number, line, json.JSONDecoder()) for number, line in sample_lines]
    if len(records) == 1 and sum(not isinstance(value, dict | list) for value in records[0].values()) < 2:
        raise JSON_DOCUMENT.create_error(file.path)
    keys = list(dict.fromkeys(key for record in records for key in record))
    is_ordered = all(list(record) == keys for record in records)
    key_by_role = select_columns(
        keys, escape_control_characters(file.path), file.column_mapper, file.report, is_ordered
    )
    schema = pa.schema({key: _get_arrow_type(role, records[0].get(key)) for role, key in key_by_role.items()})
    absent_keys = _find_absent_keys(file, keys, key_by_role)
    columns_flag = format_mapping_flag({role: keys.index(key) for role, key in key_by_role.items()})
    for block in file.iterate_blocks():
        for key in absent_keys:
            _reject_late_key(file, block, key, columns_flag)
        yield partial(_parse_block, file, block, key_by_role, schema)


def _get_arrow_type(role: str, first_value: object) -> pa.DataType:
    if role == "weight" and type(first_value) in (int, float):
        return pa.float64()
    return ARROW_TYPE_BY_PYTHON_TYPE.get(type(first_value), TEXT)


def _find_absent_keys(file: InputFile, keys: list[str], key_by_role: dict[str, str]) -> list[str]:
    """Return the keys that would have been the label or the weight, had they been among the sampled `keys`."""
    name_by_role = {"weight": file.column_mapper.weight_column.expected_name}
    if "label" in file.schema.roles:
        name_by_role["label"] = file.column_mapper.flag_names.get("label") if file.options.columns else "label"
    names = [name for role, name in name_by_role.items() if name and role not in key_by_role]
    return [key for name in names for key in (name, name.title(), name.upper()) if key not in keys]


def _reject_late_key(file: InputFile, block: TextBlock, key: str, columns_flag: str) -> None:
    quoted_key = f'"{key}"'.encode()
    if quoted_key not in block.text:
        return
    for line_number, line in _iterate_lines(block):
        if quoted_key in line and key in _decode_object(file, line_number, line, VERBATIM_DECODER):
            raise InputError(
                f"{format_location(file.path, line_number)}: the key {quote_value(key)} is absent from the first "
                f"{SAMPLE_ROWS:,} objects; add it to every object, or give {columns_flag} to ignore it"
            )


def _parse_block(file: InputFile, block: TextBlock, key_by_role: dict[str, str], schema: pa.Schema) -> RecordColumns:
    def locate_row(row_index: int) -> str:
        line_number, _ = next(islice(_iterate_lines(block), row_index, None), (block.first_line_number, b""))
        return format_location(file.path, line_number)

    column_by_key = _parse_with_arrow(block, schema) or _parse_with_json(file, block, schema.names)
    columns = {role: column_by_key[key] for role, key in key_by_role.items()}
    return validate_columns(columns, locate_row, file.options, file.report)


def _parse_with_arrow(block: TextBlock, schema: pa.Schema) -> dict[str, pa.Array] | None:
    """Return text and float64 columns, or None if the block needs `_parse_with_json`, as mixed types do."""
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block.text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid:
        return None
    empty_string = create_string_array([""])[0]
    columns = {key: combine_chunks(table[key]) for key in schema.names}
    return {
        key: column if column.type == pa.float64() else column.cast(TEXT).fill_null(empty_string)
        for key, column in columns.items()
    }


def _parse_with_json(file: InputFile, block: TextBlock, keys: list[str]) -> dict[str, pa.Array]:
    """Return text columns, parsed line by line in Python. A null or a missing key is empty."""
    values_by_key: dict[str, list[str]] = {key: [] for key in keys}
    for line_number, line in _iterate_lines(block):
        record = _decode_object(file, line_number, line, VERBATIM_DECODER)
        for key, values in values_by_key.items():
            value = record.get(key)
            if isinstance(value, dict | list):
                location = format_location(file.path, line_number)
                raise InputError(f"{location}: {quote_value(key)} is an object or an array, not a string or a number")
            values.append(json.dumps(value) if isinstance(value, bool) else value or "")
    try:
        return {key: create_string_array(values) for key, values in values_by_key.items()}
    except UnicodeEncodeError as error:
        location = escape_control_characters(file.path)
        raise InputError(f"{location}: the string {quote_value(error.object)} has an unpaired surrogate") from None


def _iterate_lines(block: TextBlock) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not blank, with their numbers."""
    numbered_lines = enumerate(block.text.splitlines(), block.first_line_number)
    return ((line_number, line) for line_number, line in numbered_lines if line.strip())


def _decode_object(file: InputFile, line_number: int, line: bytes, decoder: json.JSONDecoder) -> dict[str, Any]:
    try:
        record = decoder.decode(line.decode())
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{format_location(file.path, line_number)}: not JSON Lines: {cause}") from None
    if not isinstance(record, dict):
        raise InputError(f"{format_location(file.path, line_number)}: not JSON Lines: expected an object")
    return record
