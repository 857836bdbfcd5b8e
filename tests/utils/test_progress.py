import io
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from jupyter_client.manager import run_kernel

from bigkge.utils import progress


class TerminalBuffer(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    mock_clock = SimpleNamespace(now=0, monotonic=lambda: mock_clock.now)
    monkeypatch.setattr(progress, "time", mock_clock)
    return mock_clock


def test_rate_and_remaining_time_exclude_the_first_interval(clock, capsys):
    with progress.show_progress("training", 3000, "triples") as bar:
        for compile_seconds, checkpoint_seconds in ((100, 0), (0, 10), (0, 0)):
            clock.now += compile_seconds + checkpoint_seconds + 10
            bar.advance(1000, seconds=compile_seconds + 10)
    assert capsys.readouterr().err.splitlines() == [
        "training 33%",
        "training 67%, 100 triples/s, 0:00:20 left",
        "training 100%, 100 triples/s, took 140.0 s",
    ]


def test_overlapping_intervals_give_the_overall_rate(clock, capsys):
    with progress.show_progress("ranking", 1000, "queries") as bar:
        for clock.now in (4.999, 5):
            bar.advance(500)
    assert capsys.readouterr().err == "ranking 100%, 200 queries/s, took 5.0 s\n"


def test_terminal_shows_a_live_bar_and_then_the_summary(clock, monkeypatch):
    terminal = TerminalBuffer()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with progress.show_progress("training", 400, "triples") as bar:
        for _ in range(4):
            clock.now += 1
            bar.advance(100, "[bold]epoch")
    output = terminal.getvalue()
    assert "training 50%, [bold]epoch, 100 triples/s, 0:00:02 left" in output
    assert "\x1b[2K" in output  # erases the line, so each update replaces the previous one
    assert output.endswith("training 100%, [bold]epoch, 100 triples/s, took 4.0 s\n")


NOTEBOOK_CELL = """
from bigkge.utils import progress
progress.NOTEBOOK_INTERVAL_SECONDS = 0
with progress.show_progress("training", 400, "triples") as bar:
    for _ in range(4):
        bar.advance(100, "<b>epoch")
"""


def test_notebook_updates_one_output_and_then_shows_the_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    messages = []
    with run_kernel(cwd=Path(progress.__file__).parents[2], startup_timeout=300) as client:
        reply = client.execute_interactive(NOTEBOOK_CELL, output_hook=messages.append)
    assert reply["content"]["status"] == "ok"

    def get_contents(message_type):
        return [message["content"] for message in messages if message["msg_type"] == message_type]

    (output,) = get_contents("display_data")
    *updates, last_update = get_contents("update_display_data")
    assert {update["transient"]["display_id"] for update in updates} == {output["transient"]["display_id"]}
    assert updates[2]["data"]["text/html"].startswith('<progress value="0.500"></progress> training 50%, &lt;b&gt;')
    assert last_update["data"] == {"text/plain": ""}
    (summary,) = "".join(stream["text"] for stream in get_contents("stream")).splitlines()
    assert summary.startswith("training 100%, <b>epoch")
