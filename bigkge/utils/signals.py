"""Signals that request a job to stop. The handler only sets a flag, which the job checks where it can checkpoint."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
DUPLICATE_SIGNAL_SECONDS = 1  # a launcher may forward a Ctrl-C that the terminal has already delivered


@contextmanager
def catch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a stop signal has arrived. A second Ctrl-C interrupts immediately.

    Python allows signal handlers only on the main thread. On other threads, none is installed.
    """
    first_arrival_times: dict[int, float] = {}

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        first_arrival_time = first_arrival_times.setdefault(signal_number, now)
        if signal_number == signal.SIGINT and now - first_arrival_time > DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                if signal.getsignal(signal_number) is not None:  # a handler from outside Python cannot be restored
                    previous_handler = signal.signal(signal_number, handle_signal)
                    stack.callback(signal.signal, signal_number, previous_handler)
        yield lambda: bool(first_arrival_times)
