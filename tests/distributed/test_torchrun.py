"""Jobs that run under a real torchrun or as a real command, and are killed with signals."""

import random
import signal

import pytest

from bigkge.storage.run_directory import RunDirectory
from tools.jobs import LAUNCH_DIRECTORY, BackgroundJob, send_signal
from tools.kill_test import LAYOUTS, KillPlan, run_to_completion, run_with_kills, write_graph

TRAINING_FLAGS = ("--dim", 16, "--loss", "margin", "--device", "cpu", "--no-evaluate", "--checkpoint-seconds", 0)


@pytest.mark.parametrize(
    ("layout_name", "plans"),
    [
        ("one process", [KillPlan(phase, "every process") for phase in ("preparing", "saving", "exporting")]),
        ("shared", [KillPlan("training", "torchrun")]),
    ],
)
def test_rerun_finishes_after_kills(tmp_path, layout_name, plans):
    layout = LAYOUTS[layout_name]
    graph_path = write_graph(tmp_path / "graph.tsv")
    run = RunDirectory(tmp_path / "run")
    assert run_with_kills(layout, graph_path, run, plans, random.Random(0))
    assert run.read_state() == "running"
    export = run_to_completion(layout, graph_path, run)
    if layout.is_deterministic:
        assert export == run_to_completion(layout, graph_path, RunDirectory(tmp_path / "uninterrupted"))


def test_torchrun_restarts_killed_rank_and_forwards_sigusr1(tmp_path):
    run = RunDirectory(tmp_path)
    command = [LAUNCH_DIRECTORY / "one-machine.sh", "train", "--out", run.path, "--epochs", 10**6, *TRAINING_FLAGS]
    with BackgroundJob(command, RANKS=2, RESTARTS=1) as job:
        job.wait_until(run.list_checkpoints)
        send_signal(signal.SIGKILL, job.find_rank_pids()[1])
        job.wait_until(lambda: "Resuming after" in job.output)
        send_signal(signal.SIGUSR1, job.process.pid)
        job.wait_for_exit()
        assert "bigkge: rank 1 on" in job.output
        assert "Stopped and saved" in job.output
    assert run.read_state() == "stopped"
