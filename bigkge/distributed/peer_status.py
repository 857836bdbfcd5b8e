"""What the heartbeats show about the ranks at one time: which have failed, and which rank reports it."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

HEARTBEAT_INTERVAL_SECONDS = 0.25
DISCONNECT_TIMEOUT_SECONDS = 3  # the shorter heartbeat timeout that applies once the job is known to have failed

# The values that replace a rank's counter.
FINISHED = "finished"
EXITED = "exited"  # with an error, which it has printed
DIED = "died"
FINAL_HEARTBEATS = (FINISHED, EXITED, DIED)


class Peer(NamedTuple):
    rank: int  # as torchrun numbers it
    host_index: int
    host_name: str


class FailureReport(NamedTuple):
    message: str
    is_reporter: bool  # true on the lowest surviving rank of each host, unless a rank there has printed its own error


@dataclass(frozen=True)
class PeerStatus:
    """Both dicts have every peer, including `local_peer`, in rank order."""

    local_peer: Peer
    heartbeats: dict[Peer, str]
    seconds_since_heartbeat: dict[Peer, float]

    def advance_interval(self, heartbeats: dict[Peer, str]) -> PeerStatus:
        """Return the status one interval later. Counting intervals, not clock time, ignores a suspension of the job."""
        seconds_since_heartbeat = {
            peer: seconds + HEARTBEAT_INTERVAL_SECONDS if heartbeats[peer] == self.heartbeats[peer] else 0
            for peer, seconds in self.seconds_since_heartbeat.items()
        }
        return replace(self, heartbeats=heartbeats, seconds_since_heartbeat=seconds_since_heartbeat)

    def find_peers(self, heartbeat: str, min_seconds: float = 0) -> list[Peer]:
        """Return the peers whose last heartbeat has been `heartbeat` for at least `min_seconds`."""
        return [
            peer
            for peer, seconds in self.seconds_since_heartbeat.items()
            if self.heartbeats[peer] == heartbeat and seconds >= min_seconds
        ]

    def find_unresponsive_peers(self, min_seconds: float) -> list[Peer]:
        return [
            peer
            for peer, seconds in self.seconds_since_heartbeat.items()
            if self.heartbeats[peer] not in FINAL_HEARTBEATS and seconds >= min_seconds
        ]

    def find_dead_peers(self) -> list[Peer]:
        """Return the peers that have died, or an empty list while the state of another peer is unknown.

        No adjacent rank may be left to detect a death. So a peer also counts as dead if it sends no heartbeat in the
        DISCONNECT_TIMEOUT_SECONDS after the first death.
        """
        dead_peers = self.find_peers(DIED)
        elapsed_seconds = max((self.seconds_since_heartbeat[peer] for peer in dead_peers), default=0)
        if not elapsed_seconds:
            return []
        silent_peers = self.find_unresponsive_peers(elapsed_seconds)
        if not silent_peers:
            return dead_peers
        if elapsed_seconds < DISCONNECT_TIMEOUT_SECONDS:
            return []
        is_store_lost = self.local_peer in silent_peers
        return dead_peers if is_store_lost else sorted(dead_peers + silent_peers)

    def describe_failure(self, min_seconds: float, symptom: str, fallback_message: str) -> FailureReport:
        """`symptom` describes the peers that have been unresponsive for `min_seconds`."""
        host_peers = [peer for peer in self.heartbeats if peer.host_index == self.local_peer.host_index]
        unresponsive_peers = self.find_unresponsive_peers(min_seconds)
        exited_peers = self.find_peers(EXITED)
        if failed_peers := self.find_dead_peers():
            message = f"{_format_peers(failed_peers)} died"
        elif unresponsive_peers and self.local_peer not in unresponsive_peers:
            # Ranks that fail together do not send their last heartbeats at the same time.
            failed_peers = self.find_unresponsive_peers(min_seconds / 2)
            message = f"{_format_peers(failed_peers)} {symptom}"
        elif exited_peers:
            message = f"{_format_peers(exited_peers)} exited early; the first error on that host gives the cause"
            if any(peer in exited_peers for peer in host_peers):
                return FailureReport(message, is_reporter=False)
        elif unresponsive_peers:
            message = f"lost contact with {os.environ['MASTER_ADDR']}, the host of rank 0"
        else:
            message = fallback_message
        survivors = [peer for peer in host_peers if peer not in failed_peers]
        return FailureReport(message, is_reporter=survivors[:1] == [self.local_peer])


def _format_peers(peers: list[Peer]) -> str:
    return ", ".join(f"rank {peer.rank} on {peer.host_name}" for peer in peers)
