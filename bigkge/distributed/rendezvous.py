"""The exchange of process information among the ranks that torchrun started, before the process group exists.

torchrun keeps its store across restarts, and its restart count can differ between hosts. So rank 0 numbers the
attempts, and each other rank registers with the latest attempt unless that already has an entry for its rank.
"""

import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from bigkge.distributed.device_placement import ProcessInfo

RENDEZVOUS_TIMEOUT_SECONDS = 600  # importing torch from a busy file server can take minutes
POLL_INTERVAL_SECONDS = 0.02
ATTEMPT_COUNTER_KEY = "bigkge/attempts"


def run_rendezvous(process_info: ProcessInfo) -> tuple[dist.Store, int, list[ProcessInfo]]:
    """Return a store without the keys of earlier attempts, this process's rank, and every rank's `process_info`."""
    try:
        if uses_agent_store():
            # The agent's store was listening before this rank started. If it is down, torch would keep retrying.
            socket.create_connection(get_store_address(), RENDEZVOUS_TIMEOUT_SECONDS).close()
        timeout = timedelta(seconds=RENDEZVOUS_TIMEOUT_SECONDS)
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        entry = json.dumps(process_info._asdict())
        attempt = _coordinate_attempt(store, entry, world_size) if rank == 0 else _join_attempt(store, entry, rank)
        processes = [ProcessInfo(**fields) for fields in json.loads(store.get(_get_result_key(attempt)))]
        return dist.PrefixStore(f"bigkge/{attempt}", store), rank, processes
    except (dist.DistError, OSError) as error:
        cause = str(error).splitlines()[0]
        raise ConnectionError(f"the rendezvous at MASTER_ADDR={os.environ['MASTER_ADDR']} failed: {cause}") from error


def uses_agent_store() -> bool:
    """Return whether the torchrun process on the host of rank 0 serves the store. Otherwise rank 0 does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def get_store_address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _coordinate_attempt(store: dist.Store, entry: str, world_size: int) -> int:
    """On rank 0: start an attempt, wait for every rank's entry, and publish the list. Return the attempt number."""
    attempt = store.add(ATTEMPT_COUNTER_KEY, 1)
    keys = [_get_entry_key(attempt, rank) for rank in range(world_size)]
    store.set(keys[0], entry)

    def find_missing_rank() -> int | None:
        for rank, key in enumerate(keys):
            if not store.check([key]):
                return rank
        return None

    _wait_for_ranks(find_missing_rank)
    entries = [json.loads(value) for value in store.multi_get(keys)]
    store.set(_get_result_key(attempt), json.dumps(entries))
    return attempt


def _join_attempt(store: dist.Store, entry: str, rank: int) -> int:
    """On the other ranks: register with each new attempt until rank 0 completes one. Return the attempt number."""
    joined_attempt = -1

    def poll_coordinator() -> int | None:
        nonlocal joined_attempt
        latest_attempt = store.add(ATTEMPT_COUNTER_KEY, 0)
        key = _get_entry_key(latest_attempt, rank)
        if not store.check([key]):
            store.set(key, entry)
            joined_attempt = latest_attempt
        is_complete = store.check([_get_result_key(joined_attempt)])
        return None if is_complete else 0

    _wait_for_ranks(poll_coordinator)
    return joined_attempt


def _wait_for_ranks(find_missing_rank: Callable[[], int | None]) -> None:
    """Poll `find_missing_rank` until it returns None."""
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT_SECONDS
    while (rank := find_missing_rank()) is not None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {rank} did not respond within {RENDEZVOUS_TIMEOUT_SECONDS} s")
        time.sleep(POLL_INTERVAL_SECONDS)


def _get_entry_key(attempt: int, rank: int) -> str:
    return f"bigkge/{attempt}/process/{rank}"


def _get_result_key(attempt: int) -> str:
    return f"bigkge/{attempt}/processes"
