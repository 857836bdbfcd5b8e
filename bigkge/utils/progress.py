"""Progress on standard error: a live bar in a terminal or a notebook, and periodic lines in a log."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

lazy from IPython.display import DisplayHandle
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn

LOG_INTERVAL_SECONDS = 10
NOTEBOOK_INTERVAL_SECONDS = 0.2  # Jupyter drops the output of a kernel that sends messages too often

type Display = Callable[[str, float], None]  # shows a line of text and the completed fraction


class ProgressBar:
    """Tracks the rate and the remaining time. Both exclude the first interval, which includes kernel compilation."""

    def __init__(
        self, title: str, total: float, unit: str, completed: float, visible: bool, display: Display | None
    ) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._visible = visible
        self._display = display
        self._initial_completed = completed
        self._completed = completed
        self._note = ""
        self._interval_count = 0
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._last_advance_time = self._start_time
        self._reset_measurements()
        if display:
            display(f"{title} is starting", completed / total)

    def advance(self, amount: float, note: str = "", seconds: float | None = None) -> None:
        """Record `amount` units of work that took `seconds`.

        Without `seconds`, intervals may overlap on several threads, so all are measured by wall time, the first too.
        """
        now = time.monotonic()
        wall_seconds = now - self._last_advance_time
        self._last_advance_time = now
        self._completed += amount
        self._note = note
        self._interval_count += 1
        if self._interval_count == 2 and seconds is not None:
            self._reset_measurements()
        self._measured_amount += amount
        self._work_seconds += wall_seconds if seconds is None else seconds
        self._wall_seconds += wall_seconds

        if self._display:
            self._display(self._format_line(finished=False), self._completed / self._total)
        elif self._visible and now - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print(self._format_line(finished=False), file=sys.stderr, flush=True)

    def print_summary(self) -> None:
        if self._visible and self._completed > self._initial_completed:
            print(self._format_line(finished=True), file=sys.stderr, flush=True)

    def _reset_measurements(self) -> None:
        self._measured_amount = 0.0
        self._work_seconds = 0.0
        self._wall_seconds = 0.0

    def _format_line(self, finished: bool) -> str:
        rate = self._measured_amount / self._work_seconds
        rate_text = f"{rate / 1e6:.1f}M" if rate >= 1e6 else f"{rate:,.0f}"
        fields = [f"{self._title} {self._completed / self._total:.0%}", self._note]
        if finished:
            fields += [f"{rate_text} {self._unit}/s", f"took {time.monotonic() - self._start_time:.1f} s"]
        elif self._interval_count > 1 and self._measured_amount:
            remaining_amount = max(0, self._total - self._completed)
            remaining_time = timedelta(seconds=round(remaining_amount * self._wall_seconds / self._measured_amount))
            fields += [f"{rate_text} {self._unit}/s", f"{remaining_time} left"]
        return ", ".join(field for field in fields if field)


@contextmanager
def show_progress(
    title: str, total: float, unit: str, completed: float = 0, visible: bool = True
) -> Iterator[ProgressBar]:
    """Yield a bar that runs from `completed` to `total` units, and print a summary line if the block succeeds."""
    with _open_display() if visible and total else nullcontext() as display:
        bar = ProgressBar(title, total, unit, completed, visible, display)
        yield bar
    bar.print_summary()


def _open_display() -> AbstractContextManager[Display | None]:
    if sys.stderr.isatty():
        return _open_terminal_display()
    return _open_notebook_display() if Console().is_jupyter else nullcontext()


@contextmanager
def _open_notebook_display() -> Iterator[Display]:
    """Update one output of the current cell, which needs no widget extension. It is emptied on exit."""
    handle = DisplayHandle()
    handle.display({"text/plain": ""}, raw=True)
    last_update_time = -NOTEBOOK_INTERVAL_SECONDS

    def update_output(line: str, fraction: float) -> None:
        nonlocal last_update_time
        if time.monotonic() - last_update_time >= NOTEBOOK_INTERVAL_SECONDS:
            last_update_time = time.monotonic()
            markup = f'<progress value="{fraction:.3f}"></progress> {html.escape(line)}'
            handle.update({"text/plain": line, "text/html": markup}, raw=True)

    try:
        yield update_output
    finally:
        handle.update({"text/plain": ""}, raw=True)


@contextmanager
def _open_terminal_display() -> Iterator[Display]:
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        expand=True,
    )
    with progress:
        task_id = progress.add_task("", total=1)
        yield lambda line, fraction: progress.update(task_id, completed=fraction, description=line, refresh=True)
