"""The thread pool. Its tasks are numpy, Arrow, torch and numba calls, which release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

lazy import torch

MAX_DEFAULT_THREADS = 8  # each thread holds a batch, so this bounds the memory of a streaming job
THREAD_NAME_PREFIX = "bigkge-worker"

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def set_thread_limit(limit: int | None) -> None:
    """Apply `--threads` to later calls from this thread. None means every core in the affinity mask."""
    _thread_limit.set(limit)


def get_thread_count() -> int:
    """Return the default `thread_count` of `map_in_order`."""
    return min(_thread_limit.get() or len(os.sched_getaffinity(0)), MAX_DEFAULT_THREADS)


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int | None = None
) -> Iterator[Result]:
    """Return a lazy `map(function, items)` that runs on `thread_count` threads, with a bounded number of pending items.

    Errors are raised in item order, including those of the `items` iterator, so a reader reports its earliest bad line.
    `Executor.map(buffersize=)` does not guarantee that.
    """
    thread_count = thread_count or get_thread_count()
    # A task that waited for other tasks of its own pool could deadlock it.
    is_nested = threading.current_thread().name.startswith(THREAD_NAME_PREFIX)
    if thread_count == 1 or is_nested:
        return map(function, items)
    return _map_on_pool(function, iter(items), thread_count)


def _map_on_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], thread_count: int
) -> Iterator[Result]:
    executor = _get_executor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception:
                for future in pending:
                    future.result()
                raise
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The caller may next close files that the running tasks use.
        wait([future for future in pending if not future.cancel()])


@cache
def _get_executor(thread_count: int) -> ThreadPoolExecutor:
    """Threads persist between calls, and so do the thread-local workspaces of the kernels."""
    return ThreadPoolExecutor(thread_count, THREAD_NAME_PREFIX)


os.register_at_fork(after_in_child=_get_executor.cache_clear)  # a forked process inherits no threads


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Disable torch's own parallelism in favour of the pool's. On exit, restore the caller's thread settings."""
    torch_thread_count = torch.get_num_threads()
    thread_limit = _thread_limit.get()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(torch_thread_count)
        set_thread_limit(thread_limit)


def iterate_on_one_torch_thread[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Compute each item under `use_one_torch_thread`, and yield it with the caller's thread settings restored."""
    while True:
        with use_one_torch_thread():
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
