"""Validation and conversion of parsed columns, shared by all formats and schemas."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config import limits
from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import ReadReport, RecordColumns
from bigkge.readers.schema import NAME_ROLES
from bigkge.utils.arrays import create_string_array, get_byte_lengths, get_string_buffers, to_arrow, to_numpy
from bigkge.utils.formatting import quote_value

TRUE_LABELS = ("1", "+1", "1.0", "true")
FALSE_LABELS = ("-1", "0", "-1.0", "0.0", "false")
MAX_SCORE_MAGNITUDE = 1e300  # a sum of scores must not overflow
NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"

RowLocator = Callable[[int], str]  # maps a row index in a batch to its file and its line or row number


class InvalidRow(NamedTuple):
    row_index: int
    cause: str


class ParsedColumn(NamedTuple):
    values: pa.Array
    invalid_rows: list[InvalidRow]  # the first row that fails each check


def validate_columns(
    columns: RecordColumns, locate_row: RowLocator, options: ReadOptions, report: ReadReport
) -> RecordColumns:
    """Return labels as booleans, scores as float64, weights as float32, and names as text.

    Each input column is of type TEXT without nulls, except that numbers may be float64 already. Raise InputError
    for the first invalid row.
    """
    if options.strip is not False:
        columns = {role: strip_names(column) if role in NAME_ROLES else column for role, column in columns.items()}
    kept_indices = _find_rows_to_keep(columns, options, report)
    if kept_indices is not None:
        columns = {role: column.take(to_arrow(kept_indices)) for role, column in columns.items()}
    parsed_columns = {role: _parse_column(role, column) for role, column in columns.items()}
    invalid_rows = [row for column in parsed_columns.values() for row in column.invalid_rows]
    if invalid_rows:
        first_row = min(invalid_rows)
        row_index = first_row.row_index if kept_indices is None else int(kept_indices[first_row.row_index])
        raise InputError(f"{locate_row(row_index)}: {first_row.cause}")
    return {role: column.values for role, column in parsed_columns.items()}


def strip_names(names: pa.Array) -> pa.Array:
    """Remove leading and trailing white space."""
    _, text = get_string_buffers(names)
    # As int8, the bytes of non-ASCII characters are negative, so one fast pass rules out every kind of white space.
    if not len(text) or text.view(np.int8).min() > ord(" "):
        return names
    return pc.utf8_trim_whitespace(names)


def describe_unknown_label(text: str) -> str:
    return f"unknown label {quote_value(text)}: a label is 1 or true, or else -1, 0 or false"


def is_label(text: str) -> bool:
    return text.strip().lower() in (*TRUE_LABELS, *FALSE_LABELS)


def _find_rows_to_keep(columns: RecordColumns, options: ReadOptions, report: ReadReport) -> np.ndarray | None:
    """Return the indices of the rows that are neither blank nor dropped as incomplete, or None for all rows."""
    if not options.drop_incomplete and get_byte_lengths(columns["head"]).all():
        return None
    is_filled = np.stack([get_byte_lengths(column) > 0 for role, column in columns.items() if role in NAME_ROLES])
    is_kept = is_filled.any(axis=0)
    report.count_dropped("empty rows", np.count_nonzero(~is_kept))
    if options.drop_incomplete:
        is_complete = is_filled.all(axis=0)
        report.count_dropped("rows with an empty name", np.count_nonzero(is_kept & ~is_complete))
        is_kept = is_complete
    return np.flatnonzero(is_kept)


def _parse_column(role: str, column: pa.Array) -> ParsedColumn:
    match role:
        case "label":
            return _parse_labels(column)
        case "score":
            return _parse_scores(column)
        case "weight":
            return _parse_weights(column)
        case _:
            return _parse_names(role, column)


def _parse_names(role: str, names: pa.Array) -> ParsedColumn:
    byte_lengths = get_byte_lengths(names)
    empty_rows = _find_first_row(byte_lengths == 0, lambda _: f"the {role} is empty; --drop-incomplete drops such rows")
    overlong_rows = _find_first_row(
        byte_lengths > limits.MAX_LINE_BYTES,
        lambda _: f"the {role} is longer than the limit of {limits.MAX_LINE_BYTES:,} bytes",
    )
    return ParsedColumn(names, empty_rows + overlong_rows)


def _parse_labels(column: pa.Array) -> ParsedColumn:
    def describe_row(row_index: int) -> str:
        cause = describe_unknown_label(column[row_index].as_py())
        return f"{cause}; if this column is not a label, name or number the head, relation and tail with --columns"

    normalized_labels = pc.ascii_lower(pc.ascii_trim_whitespace(column))
    is_true = pc.is_in(normalized_labels, create_string_array(TRUE_LABELS))
    is_false = pc.is_in(normalized_labels, create_string_array(FALSE_LABELS))
    is_valid = to_numpy(pc.or_(is_true, is_false))
    return ParsedColumn(is_true, _find_first_row(~is_valid, describe_row))


def _parse_scores(column: pa.Array) -> ParsedColumn:
    def describe_row(row_index: int) -> str:
        text = _get_number_text(column, row_index)
        if not text:
            return "the score is empty"
        return f"the score {quote_value(text)} is not a number such as -1.5"

    scores = _convert_to_numbers(column)
    is_valid = np.abs(scores) < MAX_SCORE_MAGNITUDE
    return ParsedColumn(to_arrow(scores), _find_first_row(~is_valid, describe_row))


def _parse_weights(column: pa.Array) -> ParsedColumn:
    def describe_row(row_index: int) -> str:
        text = _get_number_text(column, row_index)
        subject = f"{quote_value(text)} is" if text else "is missing,"
        return (
            f"the weight {subject} not a number from 0 to {limits.MAX_WEIGHT:,.0f}, such as 0.5; "
            "--no-weights ignores this column"
        )

    weights = _convert_to_numbers(column)
    is_valid = (weights >= 0) & (weights <= limits.MAX_WEIGHT)
    valid_weights = np.where(is_valid, np.abs(weights), 0).astype(np.float32)  # `abs` turns -0.0 into 0.0
    return ParsedColumn(to_arrow(valid_weights), _find_first_row(~is_valid, describe_row))


def _get_number_text(column: pa.Array, row_index: int) -> str:
    value = column[row_index].as_py()
    return "" if value is None else str(value).strip()


def _convert_to_numbers(column: pa.Array) -> np.ndarray:
    """Return text or floats as float64, with NaN for a null and for text that is not a number."""
    if not pa.types.is_floating(column.type):
        column = pc.utf8_trim_whitespace(column)
        try:
            column = column.cast(pa.float64())
        except pa.ArrowInvalid:  # it names no row, and the pattern is several times as slow as the cast
            is_number = pc.match_substring_regex(column, NUMBER_PATTERN)
            column = pc.if_else(is_number, column, pa.nulls(len(column), column.type)).cast(pa.float64())
    return to_numpy(column.fill_null(np.nan) if column.null_count else column)


def _find_first_row(is_invalid: np.ndarray, describe_row: Callable[[int], str]) -> list[InvalidRow]:
    """Return the first invalid row, or an empty list."""
    row_indices = np.flatnonzero(is_invalid)[:1].tolist()
    return [InvalidRow(row_index, describe_row(row_index)) for row_index in row_indices]
