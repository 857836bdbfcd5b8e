from math import gcd
from types import SimpleNamespace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from bigkge.training.epoch_order import TripleStream
from bigkge.utils.partitioning import ceil_div


def create_stream(triple_count, window_size, seed=0):
    dataset = SimpleNamespace(
        count_triples=lambda split: triple_count,
        window_size=window_size,
        window_count=ceil_div(triple_count, window_size),
        read_window=lambda index: None,
        has_weights=False,
    )
    return TripleStream(dataset, seed)


def list_visited_rows(stream, epoch):
    """Return the rows of one epoch in order, by the formula that `EpochPermutation` documents."""
    permutation = stream.get_permutation(epoch)
    visits = zip(permutation.window_indices, permutation.lengths, permutation.starts, permutation.strides, strict=True)
    rows = []
    for window_index, length, start, stride in visits:
        rows += [window_index * stream.window_size + (start + i * stride) % length for i in range(length)]
    return rows


@given(st.integers(1, 2000), st.integers(1, 300), st.integers(0, 1 << 70), st.integers(0, 10**6))
@example(1, 1, 0, 0)
@example(600, 300, 0, 0)
@example(601, 300, 0, 0)
def test_epoch_visits_every_triple_once(triple_count, window_size, seed, epoch):
    stream = create_stream(triple_count, window_size, seed)
    assert sorted(list_visited_rows(stream, epoch)) == list(range(triple_count))


def test_order_is_determined_by_seed_and_epoch():
    def list_rows(seed, epoch):
        return list_visited_rows(create_stream(1000, 64, seed), epoch)

    assert list_rows(seed=0, epoch=0) == list_rows(seed=0, epoch=0)
    assert list_rows(seed=0, epoch=0) != list_rows(seed=0, epoch=1)
    assert list_rows(seed=0, epoch=0) != list_rows(seed=1, epoch=0)
    assert list_rows(seed=0, epoch=1) != list_rows(seed=1, epoch=0)


def test_permutation_covers_more_than_2_to_the_32_triples():
    triple_count = (1 << 32) + 1_000_003
    window_size = 131_072
    permutation = create_stream(triple_count, window_size).get_permutation(3)
    lengths = permutation.lengths

    assert np.array_equal(np.sort(permutation.window_indices), np.arange(ceil_div(triple_count, window_size)))
    assert (lengths[:-1] == window_size).all()
    assert permutation.window_indices[-1] * window_size + lengths[-1] == lengths.sum() == triple_count
    assert (permutation.starts < lengths).all()
    assert (permutation.strides < lengths).all()
    assert set(map(gcd, permutation.strides.tolist(), lengths.tolist(), strict=True)) == {1}


@given(st.integers(1, 1 << 36), st.integers(1, 500), st.integers(0, 99), st.integers(0, 3000), st.integers(1, 700))
@example((1 << 32) + 5, 64, 7, 3000, 100)
def test_split_positions_covers_the_range_and_crosses_no_boundary(triple_count, window_size, epoch, length, max_length):
    start = max(0, epoch * triple_count - length // 2)
    positions = range(start, start + length)
    for split_at_windows in (True, False):
        stream = create_stream(triple_count, window_size)
        subranges = list(stream.split_positions(positions, max_length, split_at_windows))
        assert [position for subrange in subranges for position in subrange] == list(positions)
        for subrange in subranges:
            first_epoch, first_offset = divmod(subrange[0], triple_count)
            last_epoch, last_offset = divmod(subrange[-1], triple_count)
            assert 0 < len(subrange) <= max_length
            assert first_epoch == last_epoch
            if split_at_windows:
                assert first_offset // window_size == last_offset // window_size
