"""The table of predictions that `predict` prints."""

import sys

import pyarrow as pa
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bigkge.cli.display.text import escape_unencodable
from bigkge.utils.arrays import TEXT
from bigkge.utils.formatting import escape_control_characters

UNLIMITED_WIDTH = 1 << 30
MAX_RICH_ROWS = 1000  # laying out a row takes rich far longer than predicting it
MIN_FIXED_POINT_VALUE = 5e-5  # a smaller one, such as a low probability, would print as 0
COLUMN_SEPARATOR = "   "


def print_predictions(predictions: pa.Table) -> None:
    """Text is aligned to the left, and numbers to the right."""
    columns = [[_format_value(value) for value in column.to_pylist()] for column in predictions.columns]
    if len(predictions) > MAX_RICH_ROWS:
        _print_plain_table(predictions.schema, columns)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for field in predictions.schema:
        is_text = field.type == TEXT
        table.add_column(field.name, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for cells in zip(*columns, strict=True):
        table.add_row(*map(Text, cells))
    # In a pipe, a long name must stay on one line.
    width = None if sys.stdout.isatty() else UNLIMITED_WIDTH
    Console(highlight=False, width=width).print(table)


def _print_plain_table(schema: pa.Schema, columns: list[list[str]]) -> None:
    padded_columns = []
    for field, cells in zip(schema, columns, strict=True):
        width = max(map(cell_len, [field.name, *cells]))
        justify = str.ljust if field.type == TEXT else str.rjust
        column = [field.name, "-" * width, *cells]
        padded_columns.append([justify(cell, width + len(cell) - cell_len(cell)) for cell in column])
    sys.stdout.writelines(f" {COLUMN_SEPARATOR.join(cells)}\n" for cells in zip(*padded_columns, strict=True))


def _format_value(value: str | int | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < MIN_FIXED_POINT_VALUE else f"{value:.4f}"
    return "" if value is None else escape_unencodable(escape_control_characters(value))
