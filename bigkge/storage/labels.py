"""Readable labels of entity and relation names, such as `Douglas Adams` for `Q42`."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.storage.run_directory import RunDirectory, find_run
from bigkge.storage.snapshot_reader import LABEL_ARRAYS, Snapshot
from bigkge.utils.arrays import TEXT, combine_chunks, create_string_array, create_table, get_byte_lengths, to_arrow
from bigkge.utils.hashing import hash_names
from bigkge.utils.locations import Location

KIND_BY_COLUMN = {"head": "entity", "relation": "relation", "tail": "entity", "entity": "entity"}


class Labels:
    """A mapping from names to labels, which is false if it is empty.

    `table` has the non-empty text columns `name` and `label`. If a name is repeated, its first label is used.
    """

    def __init__(self, table: pa.Table | None = None) -> None:
        no_names = create_string_array([])
        self.table = create_table(name=no_names, label=no_names) if table is None else table.combine_chunks()

    def __bool__(self) -> bool:
        return len(self.table) > 0

    def add_columns(self, table: pa.Table) -> pa.Table:
        """Insert `head_label` after `head`, and likewise for `relation`, `tail` and `entity`, if there are labels."""
        for column_name, kind in KIND_BY_COLUMN.items():
            if self and column_name in table.column_names:
                labels = self.lookup_labels(combine_chunks(table[column_name]).cast(TEXT), kind)
                table = table.add_column(table.column_names.index(column_name) + 1, f"{column_name}_label", labels)
        return table

    def lookup_labels(self, names: pa.Array, kind: str) -> pa.Array:
        """Return the label of each non-empty name of an "entity" or a "relation", or null."""
        sorted_hashes, row_indices = self._hash_index
        slots = np.searchsorted(sorted_hashes, hash_names(names))
        rows = self.table.take(to_arrow(row_indices.take(slots, mode="clip")))
        is_match = pc.equal(combine_chunks(rows["name"]), names)
        if kind == "relation":
            # Where names are numbers, relation 0 is not entity 0, which the label describes.
            is_match = pc.and_not(is_match, pc.ascii_is_decimal(names))
        return pc.if_else(is_match, combine_chunks(rows["label"]), pa.nulls(len(names), TEXT))

    def lookup_stored_labels(self, snapshot: Snapshot, kind: str, chunk_index: int) -> pa.Array:
        """Return the labels of one chunk of a snapshot's names as an export stores them, with "" for null."""
        labels = self.lookup_labels(snapshot.arrays[kind].read_text_chunk(chunk_index), kind)
        return labels.fill_null(create_string_array([""])[0])

    def matches_any_name(self, snapshot: Snapshot) -> bool:
        chunks = [(kind, index) for kind in LABEL_ARRAYS for index in range(snapshot.arrays[kind].chunk_count)]
        return any(get_byte_lengths(self.lookup_stored_labels(snapshot, *chunk)).any() for chunk in chunks)

    def is_stored_in(self, snapshot: Snapshot) -> bool:
        """Return whether the label arrays of `snapshot` exist, and have these labels."""
        return all(
            array_name in snapshot.arrays
            and snapshot.arrays[array_name].read_text_chunk(index) == self.lookup_stored_labels(snapshot, kind, index)
            for kind, array_name in LABEL_ARRAYS.items()
            for index in range(snapshot.arrays[kind].chunk_count)
        )

    @cached_property
    def _hash_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The names' unique hashes, sorted, and the first row of each. A join would rebuild this for each batch."""
        return np.unique(hash_names(combine_chunks(self.table["name"])), return_index=True)


def open_labels(snapshot: Snapshot, model_path: Location) -> Labels:
    """Return the labels stored with a MODEL argument: those of the run, or else those of its snapshot."""
    run = find_run(model_path)
    return (open_run_labels(run) if run else None) or read_snapshot_labels(snapshot)


def open_run_labels(run: RunDirectory) -> Labels:
    return Labels(run.read_labels())


def read_snapshot_labels(snapshot: Snapshot) -> Labels:
    tables = []
    for kind, array_name in LABEL_ARRAYS.items():
        if array_name not in snapshot.arrays:
            return Labels()
        for index in range(snapshot.arrays[kind].chunk_count):
            labels = snapshot.arrays[array_name].read_text_chunk(index)
            table = create_table(name=snapshot.arrays[kind].read_text_chunk(index), label=labels)
            tables.append(table.filter(to_arrow(get_byte_lengths(labels) > 0)))
    return Labels(pa.concat_tables(tables))
