"""A renewable lease, which gives one job exclusive use of a directory on file systems that have no locks.

A lease is a file `lease.N`. A job takes over by creating `lease.N+1`, which only one job can do, and deleting the older
files. A previous owner that was only suspended then finds that its file is gone.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from bigkge.errors import InputError

LEASE_PATTERN = "lease.[0-9]*"
RENEWAL_INTERVAL_SECONDS = 2.0
EXPIRY_SECONDS = 60.0
POLL_INTERVAL_SECONDS = 0.2


class LeaseOwner(msgspec.Struct, kw_only=True):
    """The contents of a lease file."""

    token: str
    host: str
    pid_namespace_id: str = msgspec.field(name="system")
    pid: int
    start_time: str | None = msgspec.field(name="started")  # distinguishes a later process with the same pid
    renewal_count: int = msgspec.field(name="renewals", default=0)

    def is_known_dead(self) -> bool:
        return self.pid_namespace_id == _get_pid_namespace_id() and _read_start_time(self.pid) != self.start_time


class Lease(NamedTuple):
    """JSON-serialisable, so that rank 0 can broadcast it and any rank can check it."""

    path: str
    token: str

    def is_held(self) -> bool:
        owner = _read_owner(Path(self.path))
        return owner is not None and owner.token == self.token

    def require_held(self) -> None:
        if not self.is_held():
            directory = Path(self.path).parent
            raise InputError(f"{directory} was deleted, or another job took its lease while this one was suspended")


@contextmanager
def acquire_lease(directory: Path, log: Callable[[str], None]) -> Iterator[Lease]:
    """Hold the lease of `directory`, renewing it from a thread. Raise InputError if a running job holds it."""
    owner = LeaseOwner(
        token=secrets.token_hex(8),
        host=socket.gethostname(),
        pid_namespace_id=_get_pid_namespace_id(),
        pid=os.getpid(),
        start_time=_read_start_time(os.getpid()),
    )
    path = None
    while path is None:
        path = _try_create_lease(directory, owner, log)
    lease = Lease(str(path), owner.token)
    released = threading.Event()
    thread = threading.Thread(target=_renew_lease, args=(lease, owner, released), name="bigkge-lease", daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        released.set()
        thread.join()
        if lease.is_held():
            path.unlink()


def _renew_lease(lease: Lease, owner: LeaseOwner, released: threading.Event) -> None:
    while not released.wait(RENEWAL_INTERVAL_SECONDS):
        owner.renewal_count += 1
        with suppress(OSError):  # an unreachable file server may be back for the next renewal
            if lease.is_held():
                # An in-place write needs no free space, and cannot recreate a deleted lease.
                with Path(lease.path).open("r+b") as file:
                    file.write(msgspec.json.encode(owner))


def _try_create_lease(directory: Path, owner: LeaseOwner, log: Callable[[str], None]) -> Path | None:
    """Return the new lease file, or None if another job changed the lease first."""
    old_paths = {int(path.suffix[1:]): path for path in directory.glob(LEASE_PATTERN) if path.suffix[1:].isdecimal()}
    latest_number = max(old_paths, default=0)
    if old_paths:
        _wait_for_expiry(old_paths[latest_number], log)
        if not old_paths[latest_number].exists():
            return None
    path = directory / f"lease.{latest_number + 1}"
    try:
        with path.open("xb") as file:
            file.write(msgspec.json.encode(owner))
    except FileExistsError:
        return None
    except OSError:  # on a full disk, an empty lease file would make the next job wait
        with suppress(OSError):
            path.unlink()
        raise
    for old_path in old_paths.values():
        old_path.unlink(missing_ok=True)
    return path


def _wait_for_expiry(path: Path, log: Callable[[str], None]) -> None:
    """Return once the lease is released, its owner is dead, or it has not been renewed for EXPIRY_SECONDS."""
    initial_owner = _read_owner(path)
    start_time = time.monotonic()
    has_logged = False
    while path.exists() and time.monotonic() - start_time < EXPIRY_SECONDS:
        owner = _read_owner(path)
        if owner is not None:
            if owner.is_known_dead():
                return
            if owner != initial_owner:
                raise InputError(
                    f"{path.parent} is in use by another job (process {owner.pid} on {owner.host}): "
                    "wait for it, stop it, or choose another --out"
                )
        if not has_logged and time.monotonic() - start_time > 2 * RENEWAL_INTERVAL_SECONDS:
            log(f"Waiting up to {EXPIRY_SECONDS:.0f} s for the lease of the previous job in {path.parent} to expire")
            has_logged = True
        time.sleep(POLL_INTERVAL_SECONDS)


def _read_owner(path: Path) -> LeaseOwner | None:
    # A read that overlaps a renewal may see a partial write, so it is retried once.
    for _ in range(2):
        with suppress(FileNotFoundError, msgspec.MsgspecError, UnicodeDecodeError):
            return msgspec.json.decode(path.read_bytes(), type=LeaseOwner)
    return None


def _get_pid_namespace_id() -> str:
    """Identify the scope in which a pid is unique. Host names do not: containers share them, and reboots keep them."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"


def _read_start_time(pid: int) -> str | None:
    """Return the `starttime` field of /proc/PID/stat, or None if the process has exited."""
    try:
        _, _, after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    except FileNotFoundError, ProcessLookupError:
        return None
    state, *fields = after_name.decode().split()
    return None if state in "ZX" else fields[18]
