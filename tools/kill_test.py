"""Kill training jobs with SIGKILL at random times, and check that running the same command again completes them.

    python -m tools.kill_test [--kills 100] [--seed 0] [--jobs N]

Each run is killed while preparing, training, saving and exporting, in that order, and then runs to completion. No
process or shared mapping may outlive a kill, and a rank that survives another must record the failure. Where a layout
is deterministic, the export must equal that of an uninterrupted run.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bigkge.cli.arguments import parse_positive_int
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import Snapshot
from tools.arguments import create_parser
from tools.jobs import LAUNCH_DIRECTORY, BackgroundJob, read_process_files, send_signal


class ProcessLayout(NamedTuple):
    world_size: int  # above 1, the job runs under torchrun
    transport: str
    is_deterministic: bool


class Phase(NamedTuple):
    path_pattern: str  # matches a path that the phase creates in the run directory
    max_delay_seconds: float  # between the creation of that path and the kill


class KillPlan(NamedTuple):
    phase: str  # a key of PHASES
    target: str  # one of KILL_TARGETS


class RunPlan(NamedTuple):
    run_index: int
    layout_name: str  # a key of LAYOUTS
    kills: list[KillPlan]
    delay_seed: int


class RunResult(NamedTuple):
    plan: RunPlan
    interrupted_phases: list[str]
    export: dict[str, bytes]


class SharedMapping(NamedTuple):
    inode: str
    path: str


LAYOUTS = {
    "one process": ProcessLayout(world_size=1, transport="shared", is_deterministic=True),
    "exchange": ProcessLayout(world_size=2, transport="exchange", is_deterministic=True),
    "shared": ProcessLayout(world_size=2, transport="shared", is_deterministic=False),
}
PHASES = {
    "preparing": Phase(".dataset.bigkge-*", 0.1),
    "training": Phase("tensorboard/*", 0.3),
    "saving": Phase("checkpoints/.*.bigkge-*", 0.1),
    "exporting": Phase(".embeddings.zarr.bigkge-*", 0.15),
}
KILL_TARGETS = ("rank 0", "rank 1", "every rank", "torchrun", "every process")
TRAINING_FLAGS = ("--dim", 16, "--epochs", 6, "--loss", "margin", "--threads", 1, "--checkpoint-seconds", 0.3)
RELATION_COUNT = 20


def write_graph(path: Path, entity_count: int = 1500, triple_count: int = 100_000) -> Path:
    """Write uniformly random triples as tab-separated text."""
    triples = np.random.default_rng(0).integers([entity_count, RELATION_COUNT, entity_count], size=(triple_count, 3))
    np.savetxt(path, triples, fmt="e%d\tr%d\te%d")
    return path


def start_job(layout: ProcessLayout, graph_path: Path, run: RunDirectory) -> BackgroundJob:
    launcher = [LAUNCH_DIRECTORY / "one-machine.sh"] if layout.world_size > 1 else [sys.executable, "-m", "bigkge"]
    data_flags = ["--data", graph_path, "--holdout", 0.002, "--out", run.path]
    hardware_flags = ["--device", "cpu", "--transport", layout.transport]
    return BackgroundJob([*launcher, "train", *data_flags, *hardware_flags, *TRAINING_FLAGS], RANKS=layout.world_size)


def kill_job(job: BackgroundJob, run: RunDirectory, plan: KillPlan, delay_seconds: float) -> str | None:
    """Kill the target `delay_seconds` into the phase. Return the interrupted phase, or None if the job finished."""
    path_pattern = PHASES[plan.phase].path_pattern
    stale_paths = set(run.path.glob(path_pattern))
    if not job.wait_until_or_exit(lambda: set(run.path.glob(path_pattern)) - stale_paths):
        job.assert_true(job.wait_for_exit() == 0, "a rerun failed")
        return None

    kill_time = time.monotonic() + delay_seconds
    rank_count = len(job.find_rank_pids())
    target_pids = _find_target_pids(job, plan.target)
    mappings = _list_shared_mappings(job.find_processes())
    time.sleep(max(0, kill_time - time.monotonic()))
    send_signal(signal.SIGKILL, *target_pids)
    writing_phase = _find_writing_phase(run)
    if job.wait_for_exit() == 0:
        return None

    has_surviving_rank = plan.target.startswith("rank") and len(target_pids) < rank_count
    if has_surviving_rank:
        job.assert_true(run.read_state() != "running", f"status.json says running after {plan.target} was killed")
    leaked_mappings = mappings & _list_shared_mappings()
    leaked_mappings |= {mapping for mapping in mappings if Path(mapping.path).exists()}
    job.assert_true(not leaked_mappings, f"shared mappings outlive the job: {leaked_mappings}")
    if writing_phase is not None:
        return writing_phase
    if run.export_path.exists():
        return "evaluating"
    return "training" if run.tensorboard_directory.exists() else "starting"


def run_with_kills(
    layout: ProcessLayout, graph_path: Path, run: RunDirectory, plans: Sequence[KillPlan], generator: random.Random
) -> list[str]:
    """Start and kill the job once for each of the `plans`. Return the interrupted phases."""
    interrupted_phases = []
    for plan in plans:
        delay_seconds = generator.uniform(0, PHASES[plan.phase].max_delay_seconds)
        with start_job(layout, graph_path, run) as job:
            phase = kill_job(job, run, plan, delay_seconds)
        if phase is not None:
            interrupted_phases.append(phase)
    return interrupted_phases


def run_to_completion(layout: ProcessLayout, graph_path: Path, run: RunDirectory) -> dict[str, bytes]:
    """Finish the run and check it. Return the contents of the export's files, by relative path."""
    with start_job(layout, graph_path, run) as job:
        job.assert_true(job.wait_for_exit() == 0 and run.read_state() == "finished", "a rerun failed")
        job.assert_true("corrupt" not in job.output, "a kill left a corrupt snapshot")
        temporary_paths = [*run.path.glob(".*"), *run.checkpoint_directory.glob(".*"), *run.path.glob("lease.*")]
        job.assert_true(not temporary_paths, f"the finished run contains {temporary_paths}")
    export = Snapshot(run.export_path)
    export.verify_checksums(range(export.entity_count))
    file_paths = [path for path in run.export_path.rglob("*") if path.is_file()]
    return {str(path.relative_to(run.export_path)): path.read_bytes() for path in file_paths}


def _find_target_pids(job: BackgroundJob, target: str) -> list[int]:
    """Return every pid of the job if `target` is "every process", or is a rank that is not running."""
    rank_pids = job.find_rank_pids()
    pids_by_target = {f"rank {rank}": [pid] for rank, pid in rank_pids.items()}
    pids_by_target["every rank"] = list(rank_pids.values())
    pids_by_target["torchrun"] = [job.process.pid]
    return pids_by_target.get(target) or list(job.find_processes())


def _find_writing_phase(run: RunDirectory) -> str | None:
    """Return the phase whose staging directory exists, if any."""
    for phase in ("preparing", "saving", "exporting"):
        if any(run.path.glob(PHASES[phase].path_pattern)):
            return phase
    return None


def _list_shared_mappings(pids: Collection[int] | None = None) -> set[SharedMapping]:
    """Return the shared memory that the processes `pids` map. None means every process."""
    mappings = set()
    for pid, contents in read_process_files("maps"):
        if pids is not None and pid not in pids:
            continue
        for line in contents.splitlines():
            if b"/memfd:" in line or b"/dev/shm/" in line:
                _address, _permissions, _offset, _device, inode, path, *_ = line.decode().split()
                mappings.add(SharedMapping(inode, path))
    return mappings


def plan_runs(kill_count: int, run_indices: Iterator[int], generator: random.Random) -> Iterator[RunPlan]:
    """Yield runs with `kill_count` kills in total. The layouts alternate."""
    for planned_count in range(0, kill_count, len(PHASES)):
        run_index = next(run_indices)
        layout_name = list(LAYOUTS)[run_index % len(LAYOUTS)]
        targets = KILL_TARGETS if LAYOUTS[layout_name].world_size > 1 else ("every process",)
        kills = [KillPlan(phase, generator.choice(targets)) for phase in PHASES][: kill_count - planned_count]
        yield RunPlan(run_index, layout_name, kills, generator.getrandbits(64))


def execute_run(graph_path: Path, plan: RunPlan) -> RunResult:
    layout = LAYOUTS[plan.layout_name]
    run = RunDirectory(graph_path.with_name(f"{plan.layout_name} {plan.run_index}"))
    interrupted_phases = run_with_kills(layout, graph_path, run, plan.kills, random.Random(plan.delay_seed))
    return RunResult(plan, interrupted_phases, run_to_completion(layout, graph_path, run))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--kills", type=parse_positive_int, default=100, help="total number (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the kill targets and delays")
    # One more than the cores, because a killed job spends some of its time in timeouts.
    default_job_count = len(os.sched_getaffinity(0)) + 1
    parser.add_argument("--jobs", type=parse_positive_int, default=default_job_count, help="number of concurrent runs")
    args = parser.parse_args()
    generator = random.Random(args.seed)
    run_indices = count(1)
    kill_counts = Counter[str]()
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as stack:
        executor = ThreadPoolExecutor(args.jobs)
        stack.callback(executor.shutdown, cancel_futures=True)
        execute_plan = partial(execute_run, write_graph(Path(directory_name, "graph.tsv")))
        uninterrupted_runs = {
            layout_name: executor.submit(execute_plan, RunPlan(0, layout_name, kills=[], delay_seed=0))
            for layout_name, layout in LAYOUTS.items()
            if layout.is_deterministic
        }
        # A kill does not count if the job finishes before it, so further rounds may be needed.
        while remaining_count := args.kills - kill_counts.total():
            plans = plan_runs(remaining_count, run_indices, generator)
            for plan, interrupted_phases, export in executor.map(execute_plan, plans):
                name = plan.layout_name
                if name in uninterrupted_runs and export != uninterrupted_runs[name].result().export:
                    sys.exit(f"{name}: the export differs from that of an uninterrupted run, after {plan.kills}")
                kill_counts.update(interrupted_phases)
                targets = ", ".join(kill.target for kill in plan.kills)
                print(f"{kill_counts.total():3} kills; {name}: {targets}: {interrupted_phases}", flush=True)
    print(f"Every rerun finished. Kills by phase: {dict(kill_counts)}")


if __name__ == "__main__":
    main()
