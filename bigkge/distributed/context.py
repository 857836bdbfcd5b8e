"""The process group. A single process has a world size of 1, and every collective then returns its input."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bigkge.distributed.device_placement import assign_devices, count_ranks_by_host, inspect_local_process
from bigkge.distributed.heartbeat import Heartbeat, Peer
from bigkge.distributed.rendezvous import run_rendezvous
from bigkge.errors import DivergedError, InputError, PeerLostError
from bigkge.utils.parallel import map_in_order, set_thread_limit

CPU = torch.device("cpu")
COLLECTIVE_TIMEOUT = timedelta(days=2)  # one rank may prepare, save or evaluate for hours while the others wait
MAX_NORM = 1e15  # the square of a larger norm is too close to float32's maximum


class AllToAllMessage(NamedTuple):
    rows: Tensor  # ordered by destination rank
    send_counts: list[int]  # rows sent to each rank
    receive_counts: list[int]  # rows received from each rank

    def count_remote_bytes(self, rank: int) -> int:
        """Return the bytes that `rank`, the sender, sends to the other ranks."""
        row_bytes = self.rows.element_size() * prod(self.rows.shape[1:])
        return row_bytes * (len(self.rows) - self.send_counts[rank])


class Transfer(NamedTuple):
    """An all-to-all that may still be running."""

    context: DistributedContext
    output: Tensor
    work: dist.Work | None

    def wait(self) -> Tensor:
        self.context.wait_for_work(self.work)
        return self.output


@dataclass
class DistributedContext:
    """This process's rank, threads and device, and the collectives. Every rank must call a collective."""

    rank: int = 0
    world_size: int = 1
    thread_count: int = 1
    device: torch.device = CPU
    host_count: int = 1
    local_world_size: int = 1  # active ranks on this host
    description: str = ""
    store: dist.Store | None = field(default=None, repr=False)  # None without a process group
    heartbeat: Heartbeat | None = field(default=None, repr=False)  # None if world_size is 1
    sent_byte_count: int = 0  # to other ranks, since `reset_traffic`
    wait_seconds: float = 0.0  # the time that the host was blocked in collectives, since `reset_traffic`

    def map_on_threads[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Return a lazy `map(function, items)` that runs on this rank's threads. It is not a collective."""
        return map_in_order(function, items, self.thread_count)

    def count_cores(self) -> int:
        """Return how many threads of all ranks can run concurrently, assuming that every host is like rank 0's."""
        local_thread_count = self.local_world_size * self.thread_count
        cores_per_host: int = self.run_on_rank_zero(lambda: min(local_thread_count, count_available_cores()))
        return self.host_count * cores_per_host

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the ranks in place, and return it."""
        if self.store is not None:
            self.sent_byte_count += 2 * tensor.nbytes * (self.world_size - 1) // self.world_size  # as a ring sends it
            with self._translate_peer_errors():
                work = dist.all_reduce(tensor, async_op=True)
            self.wait_for_work(work)
        return tensor

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank."""
        true_counts = self.all_reduce_sum(torch.tensor(flags, dtype=torch.int32))
        return true_counts.bool().tolist()

    def barrier(self) -> None:
        self.all_reduce_sum(torch.zeros(1))

    def all_to_all(self, message: AllToAllMessage) -> Tensor:
        """Return the received rows, ordered by source rank."""
        return self.start_all_to_all(message).wait()

    def start_all_to_all(self, message: AllToAllMessage) -> Transfer:
        """Start `all_to_all` in the background: on gloo's threads, or on NCCL's own stream."""
        rows = message.rows
        if self.store is None:
            return Transfer(self, rows, None)
        self.sent_byte_count += message.count_remote_bytes(self.rank)
        output = rows.new_empty(sum(message.receive_counts), *rows.shape[1:])
        with self._translate_peer_errors():
            work = dist.all_to_all_single(output, rows, message.receive_counts, message.send_counts, async_op=True)
        return Transfer(self, output, work)

    def wait_for_work(self, work: dist.Work | None) -> None:
        if work is not None:
            start_time = time.monotonic()
            with self._translate_peer_errors():
                work.wait()
            self.wait_seconds += time.monotonic() - start_time

    def reset_traffic(self) -> None:
        self.sent_byte_count = 0
        self.wait_seconds = 0.0

    def run_on_rank_zero(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 only, and return its result on every rank. The result must be JSON-serializable."""
        result = function() if self.rank == 0 else None
        return self._broadcast_json(result, source_rank=0)

    def broadcast_first_error(self, message: str) -> str:
        """Return the `message` of the lowest rank whose message is not empty, or "" if there is no such rank."""
        local_flags = [False] * self.world_size
        local_flags[self.rank] = bool(message)
        has_error = self.all_reduce_any(*local_flags)
        if not any(has_error):
            return ""
        return self._broadcast_json(message, source_rank=has_error.index(True))

    def log_on_rank_zero(self, message: str) -> None:
        if self.rank == 0:
            print(message, file=sys.stderr, flush=True)

    def _broadcast_json(self, value: Any, source_rank: int) -> Any:
        """The other ranks contribute zeros, so the sum is the source rank's payload."""
        payload = json.dumps(value).encode() if self.rank == source_rank else b""
        byte_count = int(self.all_reduce_sum(torch.tensor([len(payload)])))
        buffer = torch.zeros(byte_count, dtype=torch.uint8)
        buffer[: len(payload)] = torch.tensor(list(payload), dtype=torch.uint8)
        self.all_reduce_sum(buffer)
        return json.loads(buffer.numpy().tobytes())

    @contextmanager
    def _translate_peer_errors(self) -> Iterator[None]:
        """Replace the error of a failed collective with a `PeerLostError` that names the failed rank."""
        try:
            yield
        except RuntimeError as error:
            if self.heartbeat is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise PeerLostError(self.heartbeat.diagnose_failure(error)) from error


def init_distributed(
    device: str = "auto", thread_count: int | None = None, keep_every_rank: bool = False
) -> DistributedContext | None:
    """Select this process's device and threads and, under torchrun, create the process group.

    Return None on an idle rank, which should exit. Every active rank must call `shutdown_distributed` when it is done;
    otherwise its peers report it as failed.
    """
    local_process = inspect_local_process(device)
    store = None
    launch_rank = 0
    processes = [local_process]
    if _is_under_torchrun():
        store, launch_rank, processes = run_rendezvous(local_process)
        store.set_timeout(COLLECTIVE_TIMEOUT)

    placement = assign_devices(processes, device, keep_every_rank)
    if launch_rank not in placement.active_ranks:
        return None
    rank_counts = count_ranks_by_host(processes, placement.active_ranks)
    local_world_size = rank_counts[local_process.host_index]
    context = DistributedContext(
        rank=placement.active_ranks.index(launch_rank),
        world_size=len(placement.active_ranks),
        thread_count=thread_count or max(1, count_available_cores() // local_world_size),
        host_count=len(rank_counts),
        local_world_size=local_world_size,
        description=placement.description,
        store=store,
    )
    if placement.fallback_notice:
        context.log_on_rank_zero(placement.fallback_notice)
    # Without --threads there is no limit, so that rank 0 prepares a dataset on the cores of the waiting ranks too.
    set_thread_limit(thread_count)
    torch.set_num_threads(1)  # the parallelism comes from `map_on_threads`
    if placement.use_cuda:
        context.device = torch.device("cuda", local_process.local_rank % local_process.gpu_count)
        torch.cuda.set_device(context.device)
    if store is None:
        return context

    if context.world_size > 1:
        peers = [Peer(rank, processes[rank].host_index, processes[rank].host_name) for rank in placement.active_ranks]
        context.heartbeat = Heartbeat(store.clone(), peers, peers[context.rank])
    backend = "cpu:gloo,cuda:nccl" if placement.use_cuda and not placement.shares_gpus else "gloo"
    with context._translate_peer_errors():
        dist.init_process_group(
            backend, store=store, rank=context.rank, world_size=context.world_size, timeout=COLLECTIVE_TIMEOUT
        )
    return context


def init_single_process(command_name: str, device: str, thread_count: int | None) -> DistributedContext:
    """Return the context of a command that cannot run under torchrun."""
    if _is_under_torchrun():
        raise InputError(f"{command_name} runs in one process; under torchrun, run `-m bigkge.train`")
    context = init_distributed(device, thread_count)
    assert context is not None  # ranks are idle only under torchrun
    return context


def shutdown_distributed(context: DistributedContext) -> None:
    """Destroy the process group after a successful job.

    After an error, exit without calling this, so that the peers see the failure only after it has been reported.
    """
    if context.store is None:
        return
    context.barrier()
    if context.heartbeat is not None:
        context.heartbeat.stop()
    dist.destroy_process_group()


def require_finite(context: DistributedContext, norms: list[float]) -> None:
    """Raise `DivergedError` on every rank if one of the `norms` on any rank is NaN or at least `MAX_NORM`."""
    is_finite = all(norm < MAX_NORM for norm in norms)
    (has_diverged,) = context.all_reduce_any(not is_finite)
    if has_diverged:
        raise DivergedError


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0))


def _is_under_torchrun() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ
