"""Running bigkge's commands as real processes, directly or under torchrun."""

import subprocess
import sys

TIMEOUT_SECONDS = 300
TORCHRUN_ARGUMENTS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def build_command_line(name, *arguments, world_size=None, torchrun_flags=()):
    """Return the command line of `bigkge.NAME`. With `world_size`, torchrun starts that many ranks."""
    command_line = [sys.executable]
    if world_size:
        command_line += [*TORCHRUN_ARGUMENTS, f"--nproc_per_node={world_size}", *torchrun_flags]
    command_line += ["-m", f"bigkge.{name}", *arguments]
    return [str(argument) for argument in command_line]


def run_command(name, *arguments, world_size=None, torchrun_flags=(), expected_status=0, **subprocess_options):
    """Run a command to completion, assert its exit status, and return the CompletedProcess."""
    command_line = build_command_line(name, *arguments, world_size=world_size, torchrun_flags=torchrun_flags)
    # `timeout` sends SIGTERM, which lets torchrun stop its workers; `subprocess` would send SIGKILL.
    result = subprocess.run(
        ["timeout", str(TIMEOUT_SECONDS), *command_line], capture_output=True, text=True, **subprocess_options
    )
    assert result.returncode == expected_status, result.stderr
    return result
