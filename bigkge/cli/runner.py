"""What every command shares: its argument parser, and the mapping from exceptions to exit statuses."""

import argparse
import atexit
import ctypes
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

lazy import torch

from bigkge.errors import InputError, JobInterrupted, PeerLostError
from bigkge.utils.formatting import redact_credentials

ERROR_DELAY_SECONDS = 5
INPUT_ERROR_STATUS = 2
GC_THRESHOLD = 200_000
PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


class CommandParser(argparse.ArgumentParser):
    """Raises InputError for a usage error, so that it is reported like any other invalid input."""

    def __init__(self, command_name: str, description: str | None) -> None:
        super().__init__(prog=f"bigkge {command_name}".strip(), description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{redact_credentials(message)} (see `{self.prog} --help`)")


def run_main(main: Callable[[Sequence[str]], None]) -> None:
    """Call a command's `main` with this process's arguments. Invalid input exits with one message and status 2."""
    is_rank_zero = os.environ.get("RANK", "0") == "0"
    is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if is_under_torchrun:
        # torchrun starts each worker in its own session, where it would survive a SIGKILL of torchrun.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Garbage collection over torch's modules, during their import and again at exit, would take a second.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        main(sys.argv[1:])
    except JobInterrupted as interruption:
        if is_rank_zero:
            print(interruption, file=sys.stderr)
        sys.exit(0 if is_under_torchrun else os.EX_TEMPFAIL)  # torchrun would restart the job after any other status
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except PeerLostError:
        os._exit(1)  # the error is already reported, and a normal exit would wait for the lost rank
    except (InputError, OSError) as error:
        if not is_rank_zero:
            # torchrun terminates all ranks as soon as one exits, so only rank 0 prints an error that all of them raise.
            time.sleep(ERROR_DELAY_SECONDS)
        _exit_with_error(str(error))
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError):  # naming it in the `except` would import torch on every exit
            raise
        _exit_with_error("the GPU is out of memory: free it, lower --dim, --negatives or --step, or use --device cpu")


def _exit_with_error(message: str) -> NoReturn:
    print(f"bigkge: {message}", file=sys.stderr)
    sys.exit(INPUT_ERROR_STATUS)
