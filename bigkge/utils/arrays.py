"""Zero-copy conversion between Arrow and numpy, and small array algorithms.

`pa.array` could convert numbers, but it imports pandas where that is installed, which takes longer than preparing a
small graph.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

TEXT = pa.large_string()  # the Arrow type of every name


def to_arrow(values: np.ndarray) -> pa.Array:
    """Convert a one-dimensional array of numbers or booleans."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def to_numpy(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert numbers or booleans without nulls. The result may be read-only."""
    if values.type == pa.bool_():
        return to_numpy(values.cast(pa.uint8())).view(bool)
    return np.from_dlpack(combine_chunks(values))


def combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `values` as one contiguous array, without a copy if it has a single chunk."""
    if isinstance(values, pa.Array):
        return values
    if values.num_chunks == 1:
        return values.chunk(0)
    return pa.concat_arrays([pa.nulls(0, values.type), *values.chunks])


def create_table(**columns: np.ndarray | pa.Array) -> pa.Table:
    """Create a table of non-nullable columns, which Parquet stores without definition levels."""
    arrays = [to_arrow(values) if isinstance(values, np.ndarray) else values for values in columns.values()]
    fields = [pa.field(name, array.type, nullable=False) for name, array in zip(columns, arrays, strict=True)]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def get_string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the n + 1 offsets, starting at 0, and the UTF-8 bytes of n strings of type TEXT."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, count=len(strings) + 1, offset=8 * strings.offset)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return offsets - offsets[0], data[offsets[0] : offsets[-1]]


def get_byte_lengths(strings: pa.Array) -> np.ndarray:
    """Return the UTF-8 length of each string of type TEXT."""
    offsets, _ = get_string_buffers(strings)
    return np.diff(offsets)


def create_string_array_from_buffers(byte_lengths: np.ndarray, data: np.ndarray | bytes) -> pa.Array:
    """Create strings of type TEXT from their lengths and their concatenated UTF-8 bytes."""
    offsets = compute_offsets(byte_lengths)
    return pa.Array.from_buffers(TEXT, len(byte_lengths), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def create_string_array(strings: Sequence[str]) -> pa.Array:
    encoded = [string.encode() for string in strings]
    byte_lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return create_string_array_from_buffers(byte_lengths, b"".join(encoded))


def dictionary_encode(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the unique values in order of first occurrence, and the index of each value among them."""
    encoded = values.dictionary_encode()
    return encoded.dictionary, to_numpy(encoded.indices)


def compute_offsets(sizes: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the (n + 1,) int64 prefix sums of n sizes: the start of each segment, then the end of the last."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def invert_permutation(permutation: np.ndarray) -> np.ndarray:
    """Return the int32 array `inverse` for which `inverse[permutation[i]] == i`."""
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse


def find_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that differ from their predecessor. The first value is always marked."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def rebatch_tables(tables: Iterable[pa.Table], row_count: int) -> Iterator[pa.Table]:
    """Yield the same rows in tables of exactly `row_count` rows. The last table may be shorter."""
    buffered_tables: list[pa.Table] = []
    buffered_row_count = 0
    for table in tables:
        buffered_tables.append(table)
        buffered_row_count += len(table)
        while buffered_row_count >= row_count:
            combined = pa.concat_tables(buffered_tables)
            yield combined.slice(0, row_count)
            buffered_tables = [combined.slice(row_count)]
            buffered_row_count -= row_count
    if buffered_row_count:
        yield pa.concat_tables(buffered_tables)
