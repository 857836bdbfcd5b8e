"""Exports to Parquet and TSV: a file of entities, and beside it one of relations. docs/formats.md has the columns."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from math import prod

import numpy as np
import pyarrow as pa

from bigkge.storage.labels import Labels
from bigkge.storage.snapshot_reader import LABEL_ARRAYS, OPTIMIZER_STATE_ARRAYS, Snapshot
from bigkge.utils.arrays import create_string_array, create_table, to_arrow
from bigkge.utils.atomic_write import stage_file
from bigkge.utils.locations import Location
from bigkge.utils.parallel import map_in_order
from bigkge.utils.partitioning import ceil_div, split_range
from bigkge.utils.table_writers import write_table_file

MIN_VALUES_PER_TABLE = 1 << 21  # a table becomes a Parquet row group


def list_table_paths(path: Location) -> list[Location]:
    """Return the paths of the entities, the relations, and the parameters that all relations share."""
    return [path, *(path.with_name(f"{path.stem}.{part}{path.suffix}") for part in ("relations", "shared"))]


def write_table_export(snapshot: Snapshot, path: Location, labels: Labels) -> None:
    """Write or replace the files of `list_table_paths`, in the format of the suffix of `path`.

    The file of entities is deleted first and committed last, so it never accompanies another model's relations.
    """
    entity_path, relation_path, shared_path = list_table_paths(path)
    excluded_names = (*OPTIMIZER_STATE_ARRAYS, *LABEL_ARRAYS.values())
    names = [name for name in snapshot.arrays if name.startswith("relation_") and name not in excluded_names]
    relation_columns = {name: name for name in names if snapshot.arrays[name].axes[0] == "relation"}
    shared_names = [name for name in names if name not in relation_columns]
    tables_by_path = {
        entity_path: _iterate_row_tables(snapshot, "entity", {"embedding": "entity_embedding"}),
        relation_path: _iterate_row_tables(snapshot, "relation", relation_columns),
    }
    if shared_names:
        tables_by_path[shared_path] = _iterate_shared_tables(snapshot, shared_names)
    description = {name: snapshot.attributes[name] for name in ("model", "distance", "recipe", "progress")}
    description |= {"dim": snapshot.dim, "shapes": {name: snapshot.arrays[name].shape for name in names}}
    metadata = {"bigkge": json.dumps(description)}

    with ExitStack() as stack:  # commits in reverse order
        for table_path, tables in tables_by_path.items():
            described_tables = (labels.add_columns(table).replace_schema_metadata(metadata) for table in tables)
            write_table_file(described_tables, stack.enter_context(stage_file(table_path)), path.suffix)
        entity_path.resolve().unlink(missing_ok=True)
        if not shared_names:
            shared_path.unlink(missing_ok=True)


def _iterate_row_tables(snapshot: Snapshot, kind: str, array_name_by_column: dict[str, str]) -> Iterator[pa.Table]:
    """Yield a row for each entity or relation: its name, then its values in each array."""
    arrays = {column: snapshot.arrays[name] for column, name in array_name_by_column.items()}
    widest_array = max(arrays.values(), key=lambda array: prod(array.shape))
    chunk_value_count = widest_array.chunk_row_count * prod(widest_array.shape[1:])
    table_row_count = widest_array.chunk_row_count * ceil_div(MIN_VALUES_PER_TABLE, chunk_value_count)

    def read_table(rows: range) -> pa.Table:
        columns = {kind: create_string_array(snapshot.read_array(kind, rows).tolist())}
        columns |= {column: _create_column(array.read_rows(rows)) for column, array in arrays.items()}
        return create_table(**columns)

    return map_in_order(read_table, split_range(range(widest_array.row_count), table_row_count))


def _create_column(values: np.ndarray) -> pa.Array:
    """Return numbers for (n,) values, and otherwise n fixed-size lists, each in row-major order."""
    if values.ndim == 1:
        return to_arrow(values)
    return pa.FixedSizeListArray.from_arrays(to_arrow(values.reshape(-1)), prod(values.shape[1:]))


def _iterate_shared_tables(snapshot: Snapshot, names: list[str]) -> Iterator[pa.Table]:
    """Yield a row for each value of the arrays `names`, in row-major order."""
    for name in names:
        values = snapshot.read_array(name).reshape(-1)
        name_column = pa.repeat(create_string_array([name])[0], len(values))
        yield create_table(array=name_column, index=np.arange(len(values)), value=values)
