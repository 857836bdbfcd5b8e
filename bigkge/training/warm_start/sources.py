"""The entities that `--init` reads, from a snapshot or a Parquet file. Each rank reads one range of the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigkge.config.overrides import validate_overrides
from bigkge.distributed.context import MAX_NORM
from bigkge.errors import InputError
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.training.warm_start.stored_model import (
    StoredModel,
    open_parquet_input,
    read_parquet_model,
    read_snapshot_model,
)
from bigkge.utils.arrays import TEXT, compute_offsets, get_byte_lengths, to_numpy
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location
from bigkge.utils.partitioning import split_range

NAME_COLUMN = "entity"
VECTOR_COLUMN = "embedding"
UNKNOWN_DEGREE = np.iinfo(np.int64).max  # so that none of the entity's triples counts as added
PARQUET_BATCH_ROWS = 4096
PARQUET_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's complete column at once


class NameBlock(NamedTuple):
    names: pa.Array
    degrees: np.ndarray  # (n,) int64: the training triples of each entity, or UNKNOWN_DEGREE


class InitSource(Protocol):
    """Both iterators yield consecutive blocks that cover `rows`, which start where a shard does."""

    path: Location
    entity_count: int
    dim: int
    model: StoredModel | None  # None if the source has only vectors

    def iterate_names(self, rows: range) -> Iterator[NameBlock]: ...

    def iterate_vectors(self, rows: range) -> Iterator[np.ndarray]:
        """Yield (n, dim) float32 blocks."""


class SnapshotSource:
    """A checkpoint or an export."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.path = snapshot.path
        self.entity_count = snapshot.entity_count
        self.dim = snapshot.dim
        self.model: StoredModel | None = read_snapshot_model(snapshot)

    def iterate_names(self, rows: range) -> Iterator[NameBlock]:
        reader = self.snapshot.arrays["entity"]
        for chunk_rows in split_range(rows, reader.chunk_row_count):
            names = reader.read_text_chunk(chunk_rows.start // reader.chunk_row_count)[: len(chunk_rows)]
            yield NameBlock(names, self.snapshot.read_array("entity_degree", chunk_rows).astype(np.int64))

    def iterate_vectors(self, rows: range) -> Iterator[np.ndarray]:
        return self.iterate_array("entity_embedding", rows)

    def iterate_array(self, name: str, rows: range) -> Iterator[np.ndarray]:
        for chunk_rows in split_range(rows, self.snapshot.arrays["entity_embedding"].chunk_row_count):
            yield self.snapshot.read_array(name, chunk_rows)


class ParquetSource:
    """A column of names and a column of lists of numbers: NAME_COLUMN and VECTOR_COLUMN, or the only ones of a type."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._location = f"--init {escape_control_characters(path)}"
        with self._open_file() as file:
            schema = file.schema_arrow
            group_sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        self._group_offsets = compute_offsets(group_sizes)
        self.entity_count = int(self._group_offsets[-1])
        text_columns = [field.name for field in schema if _is_text(field.type)]
        integer_columns = [field.name for field in schema if pa.types.is_integer(field.type)]
        name_columns = [NAME_COLUMN] if NAME_COLUMN in integer_columns else text_columns or integer_columns
        vector_columns = [field.name for field in schema if _is_vector(field.type)]
        self._name_column = self._select_column(schema, name_columns, NAME_COLUMN, "names")
        self._vector_column = self._select_column(schema, vector_columns, VECTOR_COLUMN, "lists of numbers")
        if not self.entity_count:
            raise InputError(f"{self._location} contains no rows")
        _, first_vectors = next(self._iterate_column(self._vector_column, range(1)))
        self.dim = validate_overrides({"dim": len(first_vectors[0].as_py() or ())}, f"{self._location}, row 1")["dim"]
        self.model = read_parquet_model(path, schema, self.entity_count)
        if self.model and self.model.config.dim != self.dim:  # the user has replaced the export's vectors
            self.model = None

    def iterate_names(self, rows: range) -> Iterator[NameBlock]:
        for first_row, column in self._iterate_column(self._name_column, rows):
            names = column.cast(TEXT)
            self._require_valid_rows(to_numpy(names.is_valid()) & (get_byte_lengths(names) > 0), first_row, "no name")
            yield NameBlock(names, np.full(len(names), UNKNOWN_DEGREE))

    def iterate_vectors(self, rows: range) -> Iterator[np.ndarray]:
        for first_row, column in self._iterate_column(self._vector_column, rows):
            has_dim_values = to_numpy(pc.equal(pc.list_value_length(column), self.dim).fill_null(False))
            self._require_valid_rows(has_dim_values, first_row, f"no vector of {self.dim} values, as row 1 has")
            values = column.flatten().cast(pa.float32(), safe=False).fill_null(np.nan)
            vectors = to_numpy(values).reshape(-1, self.dim)
            is_finite = np.abs(vectors).max(axis=1) < MAX_NORM
            self._require_valid_rows(is_finite, first_row, "a missing, NaN, infinite or overflowing value")
            yield vectors

    @contextmanager
    def _open_file(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                open_parquet_input(self.path), pre_buffer=False, buffer_size=PARQUET_BUFFER_BYTES
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self._location} is not a run, an export or a readable Parquet file: "
                f"{escape_control_characters(error)}"
            ) from None

    def _select_column(self, schema: pa.Schema, candidates: list[str], preferred_name: str, contents: str) -> str:
        if preferred_name in candidates:
            return preferred_name
        if len(candidates) != 1:
            raise InputError(
                f"{self._location} needs one column of {contents}, or one of several that is named {preferred_name!r}, "
                f"but has {len(candidates)} among {format_list(schema.names)}"
            )
        return candidates[0]

    def _iterate_column(self, name: str, rows: range) -> Iterator[tuple[int, pa.Array]]:
        """Yield the index of each block's first row, and its values."""
        if not rows:
            return
        first_group = int(self._group_offsets.searchsorted(rows.start, side="right")) - 1
        row_groups = range(first_group, len(self._group_offsets) - 1)
        batch_start = int(self._group_offsets[first_group])
        with self._open_file() as file:
            for batch in file.iter_batches(PARQUET_BATCH_ROWS, row_groups, [name], use_threads=False):
                first_row = max(rows.start, batch_start)
                values = batch.column(0)[first_row - batch_start : rows.stop - batch_start]
                if len(values):
                    yield first_row, values
                batch_start += len(batch)
                if batch_start >= rows.stop:
                    return

    def _require_valid_rows(self, is_valid: np.ndarray, first_row: int, cause: str) -> None:
        if not is_valid.all():
            raise InputError(f"{self._location}, row {first_row + int(is_valid.argmin()) + 1}, has {cause}")


def _is_text(data_type: pa.DataType) -> bool:
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_vector(data_type: pa.DataType) -> bool:
    if not isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    return bool(pa.types.is_floating(data_type.value_type) or pa.types.is_integer(data_type.value_type))
