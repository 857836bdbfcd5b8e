"""The parts that the tables of metrics share."""

from rich import box
from rich.table import Table
from rich.text import Text

from bigkge.cli.display.text import escape_unencodable


def create_metrics_table(label_header: str, *metric_headers: str) -> Table:
    table = Table(label_header, box=box.SIMPLE_HEAD, show_edge=False, caption=" ")
    for header in metric_headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def create_name_cell(name: str) -> Text:
    """Return a cell in which neither rich's markup nor a terminal's control characters take effect."""
    printable_name = name if name.isprintable() else repr(name)
    return Text(escape_unencodable(printable_name), overflow="fold")
