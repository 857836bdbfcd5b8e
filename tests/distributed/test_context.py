import math
import os
import threading

import pytest
import torch

from bigkge.distributed.context import MAX_NORM, AllToAllMessage, init_single_process, require_finite
from bigkge.errors import DivergedError
from bigkge.utils.parallel import get_thread_count, use_one_torch_thread
from tests.support.process_groups import run_on_ranks


def broadcast_error(context, messages):
    return context.broadcast_first_error(messages[context.rank])


@pytest.mark.parametrize(("messages", "expected"), [(["", "première", "second"], "première"), (["", "", ""], "")])
def test_every_rank_receives_error_of_lowest_failing_rank(messages, expected):
    assert run_on_ranks(3, broadcast_error, messages) == [expected] * 3


def send_own_rank(context):
    """Send `destination` copies of this rank's number to each rank `destination`."""
    send_counts = list(range(context.world_size))
    rows = torch.full((sum(send_counts),), context.rank)
    received = context.all_to_all(AllToAllMessage(rows, send_counts, [context.rank] * context.world_size))
    return received.tolist()


def test_all_to_all_orders_received_rows_by_source_rank():
    assert run_on_ranks(3, send_own_rank) == [[], [0, 1, 2], [0, 0, 1, 1, 2, 2]]


def detect_divergence(context, norm_on_rank_one):
    try:
        require_finite(context, [1.0, norm_on_rank_one if context.rank == 1 else 0.0])
    except DivergedError:
        return True
    return False


@pytest.mark.parametrize(("norm", "expected"), [(MAX_NORM / 2, False), (MAX_NORM, True), (math.nan, True)])
def test_divergence_on_one_rank_raises_on_every_rank(norm, expected):
    assert run_on_ranks(3, detect_divergence, norm) == [expected] * 3


def test_thread_count_limits_shared_pool(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    with use_one_torch_thread():
        init_single_process("test", "cpu", thread_count=3)
        assert get_thread_count() == 3
        assert init_single_process("test", "cpu", thread_count=None).thread_count == 6
        assert get_thread_count() == 6


def test_worker_threads_persist_between_calls():
    """Training steps keep their workspaces in thread-local storage."""
    barrier = threading.Barrier(2, timeout=60)

    def get_current_thread(_):
        barrier.wait()  # forces the two items onto different threads
        return threading.current_thread()

    with use_one_torch_thread():
        context = init_single_process("test", "cpu", thread_count=2)
        first_threads = set(context.map_on_threads(get_current_thread, range(2)))
        second_threads = set(context.map_on_threads(get_current_thread, range(2)))
    assert first_threads == second_threads
