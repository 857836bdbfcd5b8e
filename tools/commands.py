"""Build command lines and run them as subprocesses."""

import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

MAX_ERROR_OUTPUT_LENGTH = 4000


def build_flags(prefix: str, **options: object) -> list[object]:
    """Return a flag and a value for each option: `build_flags("--", dim=50)` is `["--dim", 50]`."""
    flags: list[object] = []
    for name, value in options.items():
        flags += [prefix + name, value]
    return flags


def build_torchrun_arguments(world_size: int) -> list[object]:
    """Return the arguments between `python` and `-m MODULE` that start `world_size` local ranks."""
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node", world_size]


def run_process(*command: object, environment: Mapping[str, str] | None = None) -> str:
    """Run `command` and return its combined standard output and standard error."""
    arguments = [str(argument) for argument in command]
    process = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        output = process.stdout[-MAX_ERROR_OUTPUT_LENGTH:]
        raise RuntimeError(f"{arguments[0]} exited with status {process.returncode}:\n{output}")
    return process.stdout


def run_bigkge(*arguments: object) -> str:
    """Run a bigkge command and return its standard output. It inherits standard error, to show progress."""
    command = [sys.executable, "-m", "bigkge", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def run_bigkge_json(*arguments: object) -> Any:
    """Run a bigkge command with `--json` and return the parsed output."""
    return json.loads(run_bigkge(*arguments, "--json"))
