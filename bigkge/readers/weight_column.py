"""Finding the column of the training triples' weights, which only a header or --columns can give."""

from collections.abc import Sequence

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import ReadReport
from bigkge.readers.header_words import is_weight_name, normalize_header_name
from bigkge.readers.schema import RecordSchema
from bigkge.utils.formatting import format_list, quote_value


class WeightColumn:
    """The weight column of one file. With --columns, a file has one only if the flag includes it."""

    def __init__(self, schema: RecordSchema, options: ReadOptions) -> None:
        self.is_read = schema.reads_weights and options.weights
        self.flag_name: str | None = None
        self.flag_index: int | None = None
        self._is_enabled = schema.accepts_columns_flag and options.weights
        self._has_columns_flag = options.columns is not None

    @property
    def expected_name(self) -> str | None:
        """The name, in lower case, of the column that would be read as the weight."""
        if not self.is_read:
            return None
        return self.flag_name if self._has_columns_flag else "weight"

    def parse_flag(self, items: list[str]) -> list[str]:
        """Take the weight from the items of --columns, and return them without `weight=NAME` or `weight=NUMBER`."""
        weight_items = [item for item in items if item.partition("=")[0].rstrip() == "weight"]
        if len(weight_items) > 1:
            raise InputError(f"--columns gives the weight more than once: {format_list(weight_items)}")
        for item in weight_items:
            column = item.split("=", 1)[-1].strip()
            if column.isdecimal() and int(column) > 0:
                self.flag_index = int(column) - 1
            else:
                self.flag_name = column
        return [item for item in items if item == "weight" or item not in weight_items]

    def add_from_header(
        self, column_indices: dict[str, int], names: Sequence[str], location: str, is_mapped_by_name: bool
    ) -> dict[str, int]:
        """Return `column_indices` with the weight, if it is read. `is_mapped_by_name` overrides the flag's order."""
        if self.flag_index is not None and not (is_mapped_by_name and self.flag_name):
            return self.add_from_flag(column_indices, len(names), location)
        if self.expected_name is None:
            return column_indices
        indices = [
            index
            for index, name in enumerate(names)
            if self._matches_name(name) and index not in column_indices.values()
        ]
        if len(indices) > 1:
            raise InputError(
                f"{location}: {format_list([names[index] for index in indices])} could each be the weight; "
                f"give --columns as numbers, with weight={indices[0] + 1} or weight={indices[1] + 1}"
            )
        if not indices and self._has_columns_flag:
            raise InputError(
                f"{location}: --columns takes the weight from {quote_value(self.expected_name)}, "
                f"but no unused column has that name; found {format_list(names)}"
            )
        return column_indices | {"weight": indices[0]} if indices else column_indices

    def add_from_flag(self, column_indices: dict[str, int], column_count: int, location: str) -> dict[str, int]:
        """Return `column_indices` with the weight, if it is read and --columns gives its position."""
        if self.flag_index is None and self.is_read and self.flag_name is not None:
            raise InputError(
                f"{location}: no header has the weight column {quote_value(self.flag_name)}; "
                "give its number in --columns, as in 1,2,3,weight=4"
            )
        if self.flag_index is None or not self.is_read:
            return column_indices
        if self.flag_index >= column_count or self.flag_index in column_indices.values():
            cause = f"found {column_count} columns" if self.flag_index >= column_count else "it has another role"
            raise InputError(f"{location}: --columns takes the weight from column {self.flag_index + 1}, but {cause}")
        return column_indices | {"weight": self.flag_index}

    def report_unused_columns(self, names: Sequence[str], report: ReadReport) -> None:
        """Note the `names` of the columns without a role. A weight among them is explained separately."""
        if self._is_enabled and not self.is_read and any(map(self._matches_name, names)):
            report.add_note("weights are used only for training triples")
            names = [name for name in names if not self._matches_name(name)]
        elif self.is_read and self.flag_name is None and self.flag_index is None and any(map(is_weight_name, names)):
            report.add_note("the weight column is not used; to use it, add weight to --columns")
        if names:
            report.add_note(f"columns ignored: {format_list(names)}")

    def _matches_name(self, name: str) -> bool:
        return (
            is_weight_name(name)
            if self.flag_name in (None, "weight")
            else normalize_header_name(name) == self.flag_name
        )
