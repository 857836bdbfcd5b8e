"""Markdown tables for the results of experiments."""

from collections.abc import Iterable, Iterator, Sequence


def format_table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield the lines of a table, each as soon as `rows` produces it."""
    yield _format_row(header)
    yield "|---" * len(header) + "|"
    for row in rows:
        yield _format_row(row)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("", *format_table_lines(header, rows), sep="\n", flush=True)


def _format_row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
