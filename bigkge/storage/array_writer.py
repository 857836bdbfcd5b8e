"""Creating the zarr arrays of a snapshot in a staging directory."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.atomic_write import fsync_path
from bigkge.utils.partitioning import ceil_div

type NamedArrays = dict[str, np.ndarray]
type NamedAxes = Mapping[str, Sequence[str]]

MAX_RELATION_CHUNK_ROWS = 16_384
MAX_RELATION_CHUNK_VALUES = 1 << 22


def copy_chunk(source: Snapshot, staging_path: Path, name: str, index: int) -> None:
    array = source.arrays[name]
    chunk_path = staging_path / name / array.get_chunk_path(index).name
    chunk_path.write_bytes(array.read_chunk_bytes(index).data)
    fsync_path(chunk_path)


def write_relation_arrays(staging_path: Path, arrays: NamedArrays, axes_by_name: NamedAxes) -> None:
    for name, values in arrays.items():
        values_per_row = prod(values.shape[1:])
        chunk_row_count = min(len(values), MAX_RELATION_CHUNK_ROWS, ceil_div(MAX_RELATION_CHUNK_VALUES, values_per_row))
        axes = axes_by_name.get(name, ("relation", "dim")[: values.ndim])
        create_array(staging_path / name, len(values), chunk_row_count, values, axes)
        open_array(staging_path / name)[:] = values


def create_array(path: Path, row_count: int, chunk_row_count: int, prototype: np.ndarray, axes: Sequence[str]) -> None:
    """Create an array of `row_count` rows, with the dtype and row shape of `prototype`."""
    is_string = prototype.dtype.kind in "OT"
    row_shape = prototype.shape[1:]
    zarr.create_array(
        path,
        shape=(row_count, *row_shape),
        chunks=(chunk_row_count, *row_shape),
        dtype=str if is_string else prototype.dtype,
        compressors=[ZstdCodec(level=1), Crc32cCodec()] if is_string else [Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=axes,
    )


def open_array(path: Path) -> zarr.Array:
    # All-zero chunks are written too, so a missing chunk file always indicates corruption.
    with zarr.config.set({"array.write_empty_chunks": True}):
        return zarr.open_array(path, mode="r+")
