"""Failure detection: distinguishes a dead or frozen rank from a slow one, and reports which rank it is.

Each rank increments a counter in torchrun's store from a background thread, independently of its main thread. A frozen
or unreachable rank is detected by a timeout. A dead one is detected at once by the adjacent ranks, which replace its
counter with DIED. Neither needs a collective to fail: under NCCL it would block instead.
"""

import atexit
import ipaddress
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch.distributed as dist

from bigkge.distributed.exit_detection import create_listener, wait_for_listener_exit
from bigkge.distributed.peer_status import (
    DIED,
    DISCONNECT_TIMEOUT_SECONDS,
    EXITED,
    FINAL_HEARTBEATS,
    FINISHED,
    HEARTBEAT_INTERVAL_SECONDS,
    FailureReport,
    Peer,
    PeerStatus,
)
from bigkge.distributed.rendezvous import get_store_address, uses_agent_store
from bigkge.errors import InputError

HEARTBEAT_TIMEOUT_SECONDS = 45  # with torchrun's grace period of 30 s, a failed job ends within two minutes
ERROR_EXIT_TIMEOUT_SECONDS = 8  # exceeds the delay after which a rank prints an error that all ranks have raised
STORE_STALL_SECONDS = 1
DIAGNOSIS_POLL_SECONDS = 0.05


class Heartbeat:
    """Reports a failed peer and ends this process, whose main thread may be blocked on that peer."""

    def __init__(self, store: dist.Store, peers: list[Peer], local_peer: Peer) -> None:
        """`store` must be a dedicated connection. `peers` includes `local_peer`."""
        self.on_peer_failure: Callable[[str], None] = lambda message: None
        self._store = store
        self._peers = peers
        self._local_peer = local_peer
        self._timeout_seconds = _read_heartbeat_timeout()
        self._last_heartbeats = dict.fromkeys(peers, "")
        self._status = PeerStatus(local_peer, self._last_heartbeats, dict.fromkeys(peers, 0.0))
        self._disconnected_peers: list[Peer] = []
        self._is_store_closed = False
        self._final_heartbeat = EXITED
        self._stop_event = threading.Event()
        self._report_lock = threading.Lock()
        self._failure_message = ""

        self._listener = create_listener(get_store_address())
        store.set(_get_address_key(local_peer), json.dumps(self._listener.getsockname()[:2]))
        local_index = peers.index(local_peer)
        for peer in {peers[local_index - 1], peers[(local_index + 1) % len(peers)]}:
            _start_thread("bigkge-exit-detection", self._wait_for_peer_exit, store.clone(), peer)
        self._sender_thread = _start_thread("bigkge-heartbeat", self._send_heartbeats)
        # The monitor has its own thread, because calls to the store block when the network fails.
        _start_thread("bigkge-monitor", self._monitor_peers)
        atexit.register(self._send_final_heartbeat, EXITED)

    def stop(self) -> None:
        """Tell the peers that this rank has completed its last collective."""
        self._send_final_heartbeat(FINISHED)

    def diagnose_failure(self, error: Exception) -> str:
        """After a collective has raised `error`: find the failed peers, report them, stop, and return the report."""
        deadline = time.monotonic() + 3 * DISCONNECT_TIMEOUT_SECONDS
        status = self._status
        while time.monotonic() < deadline and not _explains_failed_collective(status):
            time.sleep(DIAGNOSIS_POLL_SECONDS)
            status = self._status
        fallback_message = f"the ranks cannot reach each other: {error}"
        message = self._report_failure(status.describe_failure(DISCONNECT_TIMEOUT_SECONDS, "died", fallback_message))
        self._send_final_heartbeat(EXITED)
        return message

    def _send_final_heartbeat(self, value: str) -> None:
        if not self._stop_event.is_set():
            self._final_heartbeat = value
            self._stop_event.set()
            self._sender_thread.join(DISCONNECT_TIMEOUT_SECONDS)

    def _wait_for_peer_exit(self, store: dist.Store, peer: Peer) -> None:
        with suppress(RuntimeError, OSError):  # the heartbeat timeout still applies to an unreachable peer
            host, port = json.loads(store.get(_get_address_key(peer)))
            local_host = self._listener.getsockname()[0]
            # A host may resolve its own name to loopback, where other hosts cannot reach it.
            if ipaddress.ip_address(host).is_loopback == ipaddress.ip_address(local_host).is_loopback:
                wait_for_listener_exit((host, port))
                self._disconnected_peers.append(peer)

    def _send_heartbeats(self) -> None:
        """Increment this rank's counter and read every peer's, until the final heartbeat."""
        keys = [_get_heartbeat_key(peer) for peer in self._peers]
        local_key = _get_heartbeat_key(self._local_peer)
        heartbeat_count = 0
        try:
            for key in keys:
                self._store.compare_set(key, "", "0")  # reading a missing key would block
            while not self._stop_event.is_set():
                heartbeat_count += 1
                self._store.set(local_key, str(heartbeat_count))
                self._publish_deaths()
                heartbeats = [value.decode() for value in self._store.multi_get(keys)]
                self._last_heartbeats = dict(zip(self._peers, heartbeats, strict=True))
                self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS)
            self._store.set(local_key, self._final_heartbeat)
            self._store.get(local_key)  # `set` does not wait for the server, and this process may exit next
        except RuntimeError:
            self._handle_closed_store()

    def _publish_deaths(self) -> None:
        for peer in self._disconnected_peers:
            key = _get_heartbeat_key(peer)
            if self._store.get(key).decode() not in FINAL_HEARTBEATS:
                self._store.set(key, DIED)

    def _handle_closed_store(self) -> None:
        """The store's server is rank 0, or its torchrun, which no rank of that host outlives."""
        self._is_store_closed = True
        heartbeats = self._last_heartbeats.copy()
        server_peers = self._peers[:1]
        if uses_agent_store():
            server_peers = [peer for peer in self._peers if peer.host_index == self._peers[0].host_index]
        if self._local_peer not in server_peers:
            for peer in server_peers:
                if heartbeats[peer] not in FINAL_HEARTBEATS:
                    heartbeats[peer] = DIED
        self._last_heartbeats = heartbeats

    def _monitor_peers(self) -> None:
        while not self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            self._status = self._status.advance_interval(self._last_heartbeats)
            if self._is_local_agent_stalled():
                # No heartbeat can be read, so the peers' timeouts start again when it responds.
                seconds = dict.fromkeys(self._peers, 0.0) | {self._local_peer: STORE_STALL_SECONDS}
                self._status = replace(self._status, seconds_since_heartbeat=seconds)
            elif self._has_failed_peer():
                report = self._status.describe_failure(
                    self._timeout_seconds / 2,
                    symptom=f"gave no sign of life for {self._timeout_seconds:g} s",
                    fallback_message="the heartbeat of a rank timed out",
                )
                self._report_failure(report)
                time.sleep(DISCONNECT_TIMEOUT_SECONDS)  # the rank that prints the report may detect the failure later
                os._exit(1)

    def _is_local_agent_stalled(self) -> bool:
        """Return whether a torchrun on this host serves the store and is not responding. Ctrl-Z suspends only it."""
        is_store_local = uses_agent_store() and self._local_peer.host_index == self._peers[0].host_index
        is_stalled = self._status.seconds_since_heartbeat[self._local_peer] >= STORE_STALL_SECONDS
        return is_store_local and is_stalled and not self._is_store_closed

    def _has_failed_peer(self) -> bool:
        if self._status.find_dead_peers() or self._status.find_peers(EXITED, ERROR_EXIT_TIMEOUT_SECONDS):
            return True
        return max(self._status.seconds_since_heartbeat.values()) >= self._timeout_seconds

    def _report_failure(self, report: FailureReport) -> str:
        """Return the message of the first report. Later calls wait until that has been printed and recorded."""
        with self._report_lock:
            if not self._failure_message:
                self._failure_message = report.message
                if report.is_reporter:
                    with suppress(OSError):
                        print(f"bigkge: {report.message}", file=sys.stderr, flush=True)
                    # The callback writes to the run directory, which blocks if its file server is unreachable.
                    callback_thread = _start_thread("bigkge-failure-callback", self.on_peer_failure, report.message)
                    callback_thread.join(DISCONNECT_TIMEOUT_SECONDS)
            return self._failure_message


def _explains_failed_collective(status: PeerStatus) -> bool:
    if status.find_peers(DIED):
        return bool(status.find_dead_peers())
    return bool(status.find_unresponsive_peers(DISCONNECT_TIMEOUT_SECONDS) or status.find_peers(EXITED))


def _start_thread(name: str, function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def _get_heartbeat_key(peer: Peer) -> str:
    return f"heartbeat/{peer.rank}"


def _get_address_key(peer: Peer) -> str:
    return f"address/{peer.rank}"


def _read_heartbeat_timeout() -> float:
    value = os.environ.get("BIGKGE_SILENCE_SECONDS", str(HEARTBEAT_TIMEOUT_SECONDS))
    with suppress(ValueError):
        seconds = float(value)
        if seconds >= DISCONNECT_TIMEOUT_SECONDS:
            return seconds
    raise InputError(f"BIGKGE_SILENCE_SECONDS must be a number of {DISCONNECT_TIMEOUT_SECONDS} or more, not {value!r}")
