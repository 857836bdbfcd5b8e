"""Starts a job in the background, and finds, monitors and kills its processes. Used by the fault tolerance tests."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

JOB_ID_VARIABLE = "BIGKGE_TEST_JOB"  # every process of a job inherits it, so orphans can be found too
REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
LAUNCH_DIRECTORY = REPOSITORY_ROOT / "launch"
TIMEOUT_SECONDS = 240
ORPHAN_TIMEOUT_SECONDS = 60


class BackgroundJob:
    """A command and its descendants. Leaving the `with` block kills those that remain, and no other process."""

    def __init__(self, command: Sequence[object], **environment: object) -> None:
        self._job_id = secrets.token_hex(8)
        self._log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        variables = {"PYTHON": sys.executable, **environment, JOB_ID_VARIABLE: self._job_id}
        self.process = subprocess.Popen(
            [str(argument) for argument in command],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=self._log_file,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        send_signal(signal.SIGKILL, *self.find_processes())
        self.process.wait()
        self._log_file.close()

    @property
    def output(self) -> str:
        """The job's stdout and stderr so far."""
        return Path(self._log_file.name).read_text(errors="replace")

    def find_processes(self) -> dict[int, dict[str, str]]:
        """Return the environment of each of the job's running processes, by pid."""
        job_entry = f"{JOB_ID_VARIABLE}={self._job_id}".encode()
        return {
            pid: _parse_environment(contents)
            for pid, contents in read_process_files("environ")
            if job_entry in contents
        }

    def find_rank_pids(self) -> dict[int, int]:
        """Return the pid of each of torchrun's workers, by rank."""
        pids_by_rank: dict[int, int] = {}
        for pid, environment in sorted(self.find_processes().items()):
            if "RANK" in environment:
                pids_by_rank.setdefault(int(environment["RANK"]), pid)  # a worker's children have higher pids
        return pids_by_rank

    def wait_until_or_exit(self, condition: Callable[[], object]) -> bool:
        """Return True once `condition` holds, or False if the command exits first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if self.process.poll() is not None:
                return False
            self.assert_true(time.monotonic() < deadline, f"the job timed out after {TIMEOUT_SECONDS} s")
            time.sleep(0.005)
        return True

    def wait_until(self, condition: Callable[[], object]) -> None:
        self.assert_true(self.wait_until_or_exit(condition), "the job exited before the condition held")

    def wait_for_exit(self) -> int:
        """Wait until every process of the job has exited, and return the command's exit status."""
        self.wait_until_or_exit(lambda: False)
        deadline = time.monotonic() + ORPHAN_TIMEOUT_SECONDS
        while orphans := self.find_processes():
            self.assert_true(time.monotonic() < deadline, f"processes {list(orphans)} outlive the job")
            time.sleep(0.05)
        return self.process.returncode

    def assert_true(self, condition: object, message: str) -> None:
        """Raise an `AssertionError` with `message` and the job's output if `condition` is false."""
        if not condition:
            raise AssertionError(f"{message}:\n{self.output}")


def read_process_files(file_name: str) -> Iterator[tuple[int, bytes]]:
    """Yield the pid and the contents of /proc/PID/`file_name`, for each process where that file is readable."""
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            yield int(directory.name), (directory / file_name).read_bytes()


def send_signal(signal_number: int, *pids: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def _parse_environment(contents: bytes) -> dict[str, str]:
    environment = {}
    for entry in os.fsdecode(contents).split("\0"):
        name, _, value = entry.partition("=")
        environment[name] = value
    return environment
