"""Runs a test's function as the main function of a command, on ranks that are forked from one import of torch."""

import atexit
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from bigkge.cli.runner import run_main
from tests.support.process_groups import (
    FORK_SERVER,
    RESPONSE_TIMEOUT_SECONDS,
    create_agent_store,
    set_torchrun_environment,
)

STDERR_DESCRIPTOR = 2


class RankResult(NamedTuple):
    exit_code: int | None  # None if the rank was still running and had to be killed
    output: str  # its stderr


def run_command_on_ranks(world_size, function, *arguments, frozen_ranks=(), **environment):
    """Call `function(rank, *arguments)` in new processes with torchrun's environment. Return each rank's result.

    The `frozen_ranks` are not expected to exit, and are killed once the others have exited.
    """
    store = create_agent_store()
    with tempfile.TemporaryDirectory() as log_directory:
        log_paths = [Path(log_directory, str(rank)) for rank in range(world_size)]
        processes = [
            FORK_SERVER.Process(
                target=_run_rank, args=(rank, world_size, store.port, environment, log_path, function, arguments)
            )
            for rank, log_path in enumerate(log_paths)
        ]
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                if rank not in frozen_ranks:
                    process.join(RESPONSE_TIMEOUT_SECONDS)
            return [
                RankResult(process.exitcode, log_path.read_text())
                for process, log_path in zip(processes, log_paths, strict=True)
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _run_rank(rank, world_size, store_port, environment, log_path, function, arguments):
    set_torchrun_environment(rank, world_size, store_port)
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    os.environ |= {name: str(value) for name, value in environment.items()}
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT)
    os.dup2(log_descriptor, STDERR_DESCRIPTOR)
    try:
        run_main(lambda _: function(rank, *arguments))
    finally:
        atexit._run_exitfuncs()  # a command runs them on exit, but multiprocessing skips them
