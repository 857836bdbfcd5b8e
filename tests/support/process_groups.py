"""Runs a function on every rank of a real process group.

The ranks are forked from a server that has imported the libraries, and each group is reused by later tests. A call
therefore takes milliseconds, where a torchrun launch would take seconds.
"""

import multiprocessing
import os
import pickle
import traceback
from dataclasses import replace
from multiprocessing.connection import wait

import torch.distributed as dist

from bigkge.distributed.context import DistributedContext, init_distributed

WORLD_SIZES = (1, 2, 3, 8)
RESPONSE_TIMEOUT_SECONDS = 300

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    ["hypothesis", "numba", "pandas", "pyarrow.parquet", "pytest", "rich.live", "torch", "zarr"]
)
_groups_by_size = {}


def run_on_ranks(world_size, function, *arguments, thread_count=1):
    """Return each rank's result of `function(context, *arguments)`. `function` must be defined at module level."""
    if world_size == 1:
        return [function(DistributedContext(thread_count=thread_count), *arguments)]
    if world_size not in _groups_by_size:
        _groups_by_size[world_size] = _ProcessGroup(world_size)
    try:
        return _groups_by_size[world_size].call_function(function, arguments, thread_count)
    except BaseException:
        _groups_by_size.pop(world_size).kill_ranks()  # the other ranks may be blocked in a collective
        raise


def create_agent_store():
    """Return a store like the one that torchrun's agent serves to its ranks."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def set_torchrun_environment(rank, world_size, store_port):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(store_port),
        GLOO_SOCKET_IFNAME="lo",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )


class _ProcessGroup:
    def __init__(self, world_size):
        self._store = create_agent_store()
        self._pipes = []
        self._processes = []
        for rank in range(world_size):
            parent_pipe, child_pipe = FORK_SERVER.Pipe()
            arguments = (child_pipe, rank, world_size, self._store.port)
            process = FORK_SERVER.Process(target=_serve_requests, args=arguments, daemon=True)
            process.start()
            self._pipes.append(parent_pipe)
            self._processes.append(process)

    def call_function(self, function, arguments, thread_count):
        request = pickle.dumps((function, arguments, thread_count))
        for pipe in self._pipes:
            pipe.send_bytes(request)
        results = [None] * len(self._pipes)
        pending_ranks = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while pending_ranks:
            ready_pipes = wait(pending_ranks, RESPONSE_TIMEOUT_SECONDS)
            assert ready_pipes, f"ranks {list(pending_ranks.values())} timed out"
            for pipe in ready_pipes:
                rank = pending_ranks.pop(pipe)
                result, error = pickle.loads(pipe.recv_bytes())
                assert error is None, f"rank {rank} failed:\n{error}"
                results[rank] = result
        return results

    def kill_ranks(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve_requests(pipe, rank, world_size, store_port):
    set_torchrun_environment(rank, world_size, store_port)
    context = init_distributed("cpu")
    while True:
        request = pipe.recv_bytes()
        try:
            function, arguments, thread_count = pickle.loads(request)
            result = function(replace(context, thread_count=thread_count), *arguments)
            response = pickle.dumps((result, None))
        except BaseException:
            response = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(response)
