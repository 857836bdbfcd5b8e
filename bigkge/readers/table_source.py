"""A source of triples in memory: Arrow tables, data frames and lists."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.arrow import iterate_table_tasks
from bigkge.readers.batch import TRIPLE_ROLES, ParseTask, ReadReport, parse_triples
from bigkge.readers.column_mapping import ColumnMapper
from bigkge.readers.schema import RecordSchema
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location

ROWS_PER_HASH_UPDATE = 1 << 20


class TableSource:
    """Implements `TripleSource`."""

    def __init__(self, table_by_split: dict[str, pa.Table], schema: RecordSchema, table_name: str) -> None:
        self._table_name = table_name
        self._schema = schema
        self._table_by_split = table_by_split
        self.splits = list(table_by_split)
        self.paths: list[Location] = []

    def describe_split(self, split: str) -> str:
        return self._table_name

    def compute_signature(self) -> object:
        digest = xxhash.xxh3_128()
        for table in self._table_by_split.values():
            digest.update(table.schema.serialize())
            for batch in table.to_batches(ROWS_PER_HASH_UPDATE):
                digest.update(batch.serialize())
                # A serialized batch contains only the indices of a dictionary column.
                for column in batch.columns:
                    if pa.types.is_dictionary(column.type):
                        digest.update(pa.record_batch([column.dictionary], ["values"]).serialize())
        return digest.hexdigest()

    def iterate_tasks(self, options: ReadOptions, report: ReadReport) -> Iterator[tuple[str, ParseTask]]:
        for split, table in self._table_by_split.items():
            mapper = ColumnMapper(self._schema.for_split(split), options)
            for task in iterate_table_tasks(table, self.describe_split(split), mapper, options, report):
                yield split, partial(parse_triples, task, mapper)

    def validate_counts(self) -> None:
        """A table declares no counts."""


def convert_to_table(triples: Any) -> pa.Table:
    """Convert a list of triples, an (n, 3) array, or anything that `pyarrow.table` accepts, such as a data frame."""
    try:
        if isinstance(triples, list | tuple):
            if not all(isinstance(row, list | tuple) and len(row) == len(TRIPLE_ROLES) for row in triples):
                raise InputError("each item in a list of triples must be (head, relation, tail)")
            columns = [_convert_names([row[index] for row in triples]) for index in range(len(TRIPLE_ROLES))]
            return pa.table(columns, TRIPLE_ROLES)
        if isinstance(triples, np.ndarray):
            if triples.shape[1:] != (len(TRIPLE_ROLES),):
                raise InputError(f"an array of triples must have the shape (n, 3), not {triples.shape}")
            is_numeric = np.issubdtype(triples.dtype, np.number)
            columns = [pa.array(column) if is_numeric else _convert_names(column.tolist()) for column in triples.T]
            return pa.table(columns, TRIPLE_ROLES)
        if isinstance(triples, Mapping):
            for name, column in triples.items():
                # Arrow would split a string into characters, and take a dict's keys for its values.
                if isinstance(column, str | bytes | Mapping) or hasattr(column, "columns"):
                    raise InputError(f"{name!r} is a {type(column).__name__}, but each value must be a list of names")
        # A pandas index would become a column, and be read as the label.
        return pa.table(triples.reset_index(drop=True) if hasattr(triples, "reset_index") else triples)
    except (pa.ArrowException, TypeError, ValueError, LookupError, OverflowError) as error:
        cause = escape_control_characters(error)
        raise InputError(f"the {type(triples).__name__} cannot be read as triples: {cause}") from None


def _convert_names(names: list[Any]) -> pa.Array:
    """Beside strings, an integer is the name that spells it."""
    name_types = set(map(type, names))
    integer_types = {name_type for name_type in name_types if name_type is int or issubclass(name_type, np.integer)}
    if integer_types and integer_types != name_types:
        names = [str(name) if type(name) in integer_types else name for name in names]
    return pa.array(names)
