"""Index arithmetic: which rank owns which rows, and how a range is divided among workers."""

from collections.abc import Iterator

MIN_CHUNK_ROWS = 256
MAX_CHUNK_ROWS = 16_384
TARGET_CHUNK_COUNT = 24  # divides evenly among 1, 2, 3, 4, 6, 8 and 12 ranks


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def get_chunk_row_count(row_count: int) -> int:
    """Return the rows in a stored chunk. It is independent of the world size, so no two ranks share a chunk."""
    return min(MAX_CHUNK_ROWS, max(MIN_CHUNK_ROWS, ceil_div(row_count, TARGET_CHUNK_COUNT)))


def get_partition(values: range, index: int, partition_count: int) -> range:
    """Return partition `index` of `partition_count` contiguous partitions, whose lengths differ by at most one."""
    start = len(values) * index // partition_count
    stop = len(values) * (index + 1) // partition_count
    return values[start:stop]


def get_shard_range(row_count: int, rank: int, world_size: int) -> range:
    """Return the rows that `rank` owns. They are complete chunks, and may be empty."""
    chunk_row_count = get_chunk_row_count(row_count)
    chunks = get_partition(range(ceil_div(row_count, chunk_row_count)), rank, world_size)
    start = min(chunks.start * chunk_row_count, row_count)
    stop = min(chunks.stop * chunk_row_count, row_count)
    return range(start, stop)


def split_range(values: range, size: int) -> Iterator[range]:
    """Yield consecutive subranges of `size` values. The last may be shorter."""
    return (values[start : start + size] for start in range(0, len(values), size))


def to_slice(rows: range, origin: int = 0) -> slice:
    """Return the slice that selects `rows` from an array whose first row is row `origin`."""
    return slice(rows.start - origin, rows.stop - origin)
