"""Reading the chunks of a snapshot's arrays.

Numeric chunks are stored uncompressed, so local ones are memory-mapped. A query reads only the chunks that it needs.
The layout is fixed, so reading does not need zarr, whose import is slow.
"""

import json
from collections.abc import Callable
from itertools import pairwise

import google_crc32c
import numpy as np
import pyarrow as pa
from numcodecs import VLenUTF8, Zstd

from bigkge.errors import CorruptDataError, InputError
from bigkge.utils.arrays import create_string_array, find_run_starts, invert_permutation
from bigkge.utils.locations import Location, RemotePath
from bigkge.utils.partitioning import ceil_div, to_slice

METADATA_FILE = "zarr.json"
CHECKSUM_BYTES = 4


def get_chunk_indices(rows: range, chunk_row_count: int) -> range:
    """Return the indices of the chunks that overlap `rows`."""
    if not rows:
        return range(0)
    return range(rows.start // chunk_row_count, ceil_div(rows.stop, chunk_row_count))


def get_chunk_file_name(ndim: int, index: int) -> str:
    """Return the file name of chunk `index`. Arrays are chunked along their first axis only."""
    return f"c.{index}" + ".0" * (ndim - 1)


class ChunkReader:
    """The array `name` of a snapshot. Every read verifies the chunk's checksum.

    `is_snapshot_replaced` is called after each read, so that chunks of two models are never mixed.
    """

    def __init__(self, snapshot_path: Location, name: str, is_snapshot_replaced: Callable[[], bool]) -> None:
        self._snapshot_path = snapshot_path
        self._name = name
        self._is_snapshot_replaced = is_snapshot_replaced
        self._array_path = snapshot_path / name
        self._mapped_chunks: dict[int, np.ndarray] = {}
        metadata = json.loads((self._array_path / METADATA_FILE).read_bytes())
        self._chunk_shape: list[int] = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.dtype = np.dtype("T" if metadata["data_type"] == "string" else metadata["data_type"])
        self.axes: list[str] = metadata["dimension_names"]
        self.row_count = self.shape[0]
        self.chunk_row_count = self._chunk_shape[0]
        self.chunk_count = ceil_div(self.row_count, self.chunk_row_count)

    def get_chunk_path(self, index: int) -> Location:
        return self._array_path / get_chunk_file_name(len(self.shape), index)

    def read_numeric_chunk(self, index: int) -> np.ndarray:
        """Return the rows of chunk `index`, read-only. The chunk stays mapped, and is verified only once."""
        if index not in self._mapped_chunks:
            self._mapped_chunks[index] = self._decode_chunk(index)
        return self._mapped_chunks[index]

    def read_string_chunk(self, index: int) -> list[str]:
        return self._decode_chunk(index).tolist()

    def read_text_chunk(self, index: int) -> pa.Array:
        return create_string_array(self.read_string_chunk(index))

    def read_string(self, row: int) -> str:
        index, offset = divmod(row, self.chunk_row_count)
        return self._decode_chunk(index)[offset]

    def read_rows(self, rows: range | None = None) -> np.ndarray:
        """Return a copy of the contiguous `rows`, by default all. No chunk stays mapped."""
        if rows is None:
            rows = range(self.row_count)
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index in get_chunk_indices(rows, self.chunk_row_count):
            chunk_start = index * self.chunk_row_count
            overlap = range(max(rows.start, chunk_start), min(rows.stop, chunk_start + self.chunk_row_count))
            values[to_slice(overlap, rows.start)] = self._decode_chunk(index)[to_slice(overlap, chunk_start)]
        return values

    def gather_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return the rows `ids` of a numeric array. Only the chunks that contain them are read."""
        order = np.argsort(ids)
        chunk_indices, offsets = np.divmod(ids[order], self.chunk_row_count)
        run_starts = np.flatnonzero(find_run_starts(chunk_indices))
        sorted_rows = np.empty((len(ids), *self.shape[1:]), self.dtype)
        for start, stop in pairwise([*run_starts, len(ids)]):
            chunk = self.read_numeric_chunk(int(chunk_indices[start]))
            # With the default mode, numpy would write through a temporary buffer.
            chunk.take(offsets[start:stop], axis=0, out=sorted_rows[start:stop], mode="clip")
        return sorted_rows.take(invert_permutation(order), axis=0)

    def read_chunk_bytes(self, index: int) -> np.ndarray:
        """Return the bytes of a chunk's file, which end in its CRC-32C."""
        try:
            file_bytes = np.frombuffer(_read_file(self.get_chunk_path(index)), np.uint8)
        except FileNotFoundError:
            file_bytes = np.empty(0, np.uint8)
        if self._is_snapshot_replaced():
            raise InputError(f"{self._snapshot_path} has been replaced or removed since it was loaded: load it again")
        checksum = google_crc32c.value(file_bytes[:-CHECKSUM_BYTES]).to_bytes(CHECKSUM_BYTES, "little")
        if len(file_bytes) <= CHECKSUM_BYTES or checksum != file_bytes[-CHECKSUM_BYTES:].tobytes():
            raise self._create_corruption_error(index, "fails its checksum")
        return file_bytes

    def check_chunks_exist(self) -> None:
        file_names = {path.name for path in self._array_path.iterdir()}
        for index in range(self.chunk_count):
            if get_chunk_file_name(len(self.shape), index) not in file_names:
                raise self._create_corruption_error(index, "is missing")

    def _decode_chunk(self, index: int) -> np.ndarray:
        """Return the rows of chunk `index`, without the padding that zarr adds to the last chunk."""
        payload = self.read_chunk_bytes(index)[:-CHECKSUM_BYTES]
        try:
            values = VLenUTF8().decode(Zstd().decode(payload)) if self.dtype.kind == "T" else payload.view(self.dtype)
            values = values.reshape(self._chunk_shape)
        except ValueError, RuntimeError:
            raise self._create_corruption_error(index, "cannot be decoded") from None
        return values[: self.row_count - index * self.chunk_row_count]

    def _create_corruption_error(self, index: int, cause: str) -> CorruptDataError:
        return CorruptDataError(f"{self._snapshot_path} is corrupt: chunk {index} of {self._name} {cause}")


def _read_file(path: Location) -> bytes | pa.Buffer:
    if isinstance(path, RemotePath):
        return path.read_bytes()
    # Unlike Python's mmap, Arrow's keeps no file descriptor open.
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()
