from itertools import pairwise

from hypothesis import example, given
from hypothesis import strategies as st

from bigkge.config.limits import MAX_ENTITY_COUNT
from bigkge.utils.partitioning import get_chunk_row_count, get_partition, get_shard_range, split_range, to_slice


def assert_partitions_cover(partitions, values):
    assert partitions[0].start == values.start
    assert partitions[-1].stop == values.stop
    assert all(left.stop == right.start for left, right in pairwise(partitions))
    assert sum(map(len, partitions)) == len(values)


@given(st.integers(0, 1 << 45), st.integers(0, 20) | st.integers(0, 1 << 45), st.integers(1, 300))
@example(1 << 32, (1 << 32) + 1, 8)
def test_partitions_cover_a_range_evenly(start, length, partition_count):
    values = range(start, start + length)
    partitions = [get_partition(values, index, partition_count) for index in range(partition_count)]
    assert_partitions_cover(partitions, values)
    assert max(map(len, partitions)) - min(map(len, partitions)) <= 1


@given(st.integers(1, 10_000) | st.integers(1, MAX_ENTITY_COUNT), st.integers(1, 300))
@example(1, 8)
@example(257, 3)
@example(MAX_ENTITY_COUNT, 7)
def test_shards_are_chunk_aligned_and_cover_the_table(row_count, world_size):
    shards = [get_shard_range(row_count, rank, world_size) for rank in range(world_size)]
    chunk_row_count = get_chunk_row_count(row_count)
    assert_partitions_cover(shards, range(row_count))
    assert all(shard.start % chunk_row_count == 0 for shard in shards if shard)
    assert max(map(len, shards)) < row_count / world_size + chunk_row_count


@given(st.integers(10_000, MAX_ENTITY_COUNT))
def test_eight_shards_of_a_large_table_are_balanced(row_count):
    assert max(len(get_shard_range(row_count, rank, 8)) for rank in range(8)) < 1.35 * row_count / 8


@given(st.integers(0, 1 << 45), st.integers(1, 1 << 40), st.integers(1, 200))
def test_split_range_covers_a_range(start, length, approximate_count):
    values = range(start, start + length)
    size = length // approximate_count + 1
    subranges = list(split_range(values, size))
    assert_partitions_cover(subranges, values)
    assert all(len(subrange) == size for subrange in subranges[:-1])
    assert 0 < len(subranges[-1]) <= size
    assert [values[to_slice(subrange, start)] for subrange in subranges] == subranges
