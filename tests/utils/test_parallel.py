import multiprocessing
import threading

import pytest
import torch

from bigkge.utils.parallel import get_thread_count, map_in_order, set_thread_limit, use_one_torch_thread


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_results_keep_the_order_of_items(thread_count):
    assert list(map_in_order(str, range(50), thread_count)) == [str(number) for number in range(50)]


def test_all_threads_run_concurrently():
    barrier = threading.Barrier(3, timeout=60)
    assert sorted(map_in_order(lambda _: barrier.wait(), range(3), 3)) == [0, 1, 2]


def test_error_of_an_earlier_item_precedes_an_error_of_the_iterator():
    def generate_items():
        yield "not a number"
        raise KeyError

    with pytest.raises(ValueError, match="not a number"):
        list(map_in_order(int, generate_items(), 2))


def test_nested_maps_do_not_deadlock():
    def sum_range(stop):
        return sum(map_in_order(int, range(stop), 2))

    assert list(map_in_order(sum_range, range(6), 2)) == [0, 0, 1, 3, 6, 10]


def test_thread_limit_applies_until_the_settings_are_restored():
    default_thread_count = get_thread_count()
    torch.set_num_threads(2)
    try:
        with use_one_torch_thread():
            set_thread_limit(1)
            assert set(map_in_order(lambda _: threading.get_ident(), range(8))) == {threading.get_ident()}
            assert torch.get_num_threads() == 1
        assert get_thread_count() == default_thread_count
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_gets_its_own_pool():
    def run_map():
        assert sum(map_in_order(int, range(10), 2)) == 45

    run_map()
    process = multiprocessing.get_context("fork").Process(target=run_map, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
