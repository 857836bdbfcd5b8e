from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bigkge.parameter_server.row_codec import CpuRowCodec, Damping, RowCodec
from bigkge.parameter_server.table import EmbeddingTable
from tests.support.steps import create_random_table

ROW_COUNT = 130
NO_DAMPING = Damping(stiffness=0, minimum=0.1)
BFLOAT16_TOLERANCE = 2**-8


@pytest.mark.parametrize("codec_class", [RowCodec, CpuRowCodec])
@given(ids=st.lists(st.integers(0, ROW_COUNT - 1)), start=st.integers(0, 100), local_count=st.integers(0, 30))
def test_index_rows_indexes_the_local_rows_and_then_the_unique_remote_rows(codec_class, ids, start, local_count):
    local_rows = range(start, start + local_count)
    codec = codec_class(vectors_per_row=1, dim=20, optimizer="sgd")
    padded_ids, indices = codec.index_rows(torch.tensor(ids, dtype=torch.int32), local_rows, ROW_COUNT)
    remote_ids = padded_ids[padded_ids < ROW_COUNT].tolist()
    assert remote_ids == sorted(set(ids) - set(local_rows))
    assert [[*local_rows, *remote_ids][index] for index in indices] == ids


def run_round_trip(codec_class, vectors_per_row, dim, optimizer):
    """Pull rows for three ranks, update two thirds of them, and apply the deltas. Return each stage's output."""
    torch.manual_seed(0)
    codec = codec_class(vectors_per_row, dim, optimizer)
    is_elementwise = optimizer == "elementwise-adagrad"
    table = create_random_table(ROW_COUNT, vectors_per_row, dim, torch.clone, is_elementwise)
    ids = torch.cat([torch.randperm(ROW_COUNT)[:70].sort().values for _ in range(3)]).int()
    updates = create_random_table(len(ids), vectors_per_row, dim, torch.clone, is_elementwise)
    if is_elementwise:
        table.optimizer_state[..., dim:] = 0
        updates.optimizer_state[..., dim:] = 0

    sent_rows = codec.pack_rows(table, ids)
    cache = EmbeddingTable.allocate(len(ids), vectors_per_row, dim, torch.zeros, is_elementwise)
    codec.unpack_rows(sent_rows, cache)
    unpacked = cache.clone()
    torch.testing.assert_close(cache.values, table.values[ids], rtol=BFLOAT16_TOLERANCE, atol=0)

    update_mask = torch.arange(len(ids)) % 3 > 0
    cache.values[update_mask] += updates.values[update_mask]
    cache.optimizer_state[update_mask] += updates.optimizer_state[update_mask]
    deltas = sent_rows.clone()
    codec.compute_deltas(cache, deltas)
    codec.apply_deltas(table, ids, deltas, sent_rows, Damping(stiffness=3, minimum=0.1))
    return {"unpacked": unpacked, "table": table}


@pytest.mark.parametrize(
    ("vectors_per_row", "dim", "optimizer"),
    [(1, 20, "sgd"), (2, 20, "adagrad"), (2, 16, "elementwise-adagrad"), (1, 3, "elementwise-adagrad")],
)
def test_cpu_codec_matches_torch_codec(vectors_per_row, dim, optimizer):
    layout = (vectors_per_row, dim, optimizer)
    torch.testing.assert_close(run_round_trip(CpuRowCodec, *layout), run_round_trip(RowCodec, *layout))


def test_rounding_does_not_change_the_owners_rows():
    table = create_random_table(4, 1, 5, torch.clone)
    expected = table.clone()
    codec = RowCodec(1, 5, "adagrad")
    ids = torch.arange(4, dtype=torch.int32)
    sent_rows = codec.pack_rows(table, ids)
    cache = EmbeddingTable.allocate(4, 1, 5, torch.zeros)
    codec.unpack_rows(sent_rows, cache)
    assert not torch.equal(cache.values, table.values)
    deltas = sent_rows.clone()
    codec.compute_deltas(cache, deltas)
    codec.apply_deltas(table, ids, deltas, sent_rows, NO_DAMPING)
    torch.testing.assert_close(table, expected, rtol=0, atol=0)


def test_elementwise_merge_approximates_one_adagrad_step_with_the_gradients_of_all_ranks():
    """The approximation is good when a step's squared gradients are small beside the state."""
    torch.manual_seed(0)
    dim = 5
    codec = RowCodec(2, dim, "elementwise-adagrad")
    table = EmbeddingTable.allocate(4, 2, dim, torch.zeros, has_elementwise_state=True)
    initial_state = 200 + 800 * torch.rand(4, 2, dim)
    table.optimizer_state[..., :dim] = initial_state
    ids = torch.tensor([0, 1, 3, 1, 3, 3], dtype=torch.int32)  # as three ranks request them
    gradients = torch.randn(len(ids), 2, dim)
    expected_state = initial_state.index_add(0, ids, gradients.square())
    expected_values = torch.zeros(4, 2, dim).index_add(0, ids, gradients / expected_state[ids].sqrt(), alpha=-1)

    sent_rows = codec.pack_rows(table, ids)
    cache = EmbeddingTable.allocate(len(ids), 2, dim, torch.zeros, has_elementwise_state=True)
    codec.unpack_rows(sent_rows, cache)
    cache.optimizer_state[..., :dim] += gradients.square()
    cache.values[..., :dim] -= gradients / cache.optimizer_state[..., :dim].sqrt()
    deltas = sent_rows.clone()
    codec.compute_deltas(cache, deltas)
    codec.apply_deltas(table, ids, deltas, sent_rows, NO_DAMPING)

    torch.testing.assert_close(table.values[..., :dim], expected_values, rtol=0.01, atol=1e-3)
    state_deltas = table.optimizer_state[..., :dim] - initial_state
    torch.testing.assert_close(state_deltas, expected_state - initial_state, rtol=0.03, atol=1e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "elementwise-adagrad"])
def test_torch_codec_reads_no_value_on_the_host(optimizer):
    """A meta tensor has no values, so any operation that would wait for a GPU raises."""
    codec = RowCodec(2, 5, optimizer)
    table = EmbeddingTable.allocate(9, 2, 5, partial(torch.zeros, device="meta"), optimizer == "elementwise-adagrad")
    ids, indices = codec.index_rows(torch.zeros(9, dtype=torch.int32, device="meta"), range(3), row_count=9)
    message = codec.pack_rows(table, ids)
    codec.unpack_rows(message, table)
    codec.compute_deltas(table, message)
    codec.apply_deltas(table, ids, message, message, NO_DAMPING)
    assert (indices.shape, message.shape) == ((9,), (9, 2, 4))
