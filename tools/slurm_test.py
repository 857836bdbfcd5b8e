"""Run the scripts in slurm/ under a private Slurm cluster, whose two nodes are both this machine.

    python -m tools.slurm_test [SCENARIO...]

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bigkge.storage.run_directory import RunDirectory
from tools.arguments import create_parser
from tools.jobs import REPOSITORY_ROOT, read_process_files, send_signal
from tools.slurm_cluster import PORTS_BY_NODE, SlurmJob, run_command, start_cluster

TRAINING_FLAGS = ("--dim", 16, "--loss", "margin", "--patience", 0, "--checkpoint-seconds", 0, "--threads", 1)
ENDLESS_FLAGS = ("--epochs", 10**6, "--checkpoint-seconds", 3600, "--no-evaluate")  # only a stop request saves
SHELL_OPTIONS_LINE = "set -euo pipefail\n"


class JobSubmitter:
    """Submits the scripts for one scenario, which has one run directory."""

    def __init__(self, directory: Path, scenario_name: str) -> None:
        self.dataset_path = directory / "data"
        self.run = RunDirectory(directory / f"run of {scenario_name}")
        self._directory = directory

    def submit_script(self, name: str, sbatch_flags: list[str], *arguments: object) -> SlurmJob:
        script = REPOSITORY_ROOT / "slurm" / f"{name}.sbatch"
        if "--export=NONE" in sbatch_flags:
            # No variable reaches the job, so a user's copy of the script selects the interpreter, as a module would.
            setup_line = f"export PYTHON={shlex.quote(sys.executable)}\n"
            text = script.read_text().replace(SHELL_OPTIONS_LINE, SHELL_OPTIONS_LINE + setup_line)
            script = self._directory / script.name
            script.write_text(text)
        return SlurmJob(self._directory, sbatch_flags, script, *arguments)

    def submit_training(self, sbatch_flags: list[str], *arguments: object) -> SlurmJob:
        path_flags = ["--data", self.dataset_path, "--out", self.run.path]
        return self.submit_script("train", sbatch_flags, *path_flags, *TRAINING_FLAGS, *arguments)


def check_signal_and_evaluation(submitter: JobSubmitter, sbatch_flags: list[str]) -> None:
    title = " ".join(sbatch_flags)
    job = submitter.submit_training(sbatch_flags, "--epochs", 100)
    job.wait_until(submitter.run.list_checkpoints)
    run_command("scancel", "--batch", "--signal=USR1", job.job_id)
    job.check_result(f"train {title}, signalled", "COMPLETED", "Resuming after", expected_requeues=1)
    job = submitter.submit_script("evaluate", sbatch_flags, submitter.run.path, "--json")
    job.check_result(f"evaluate {title}", "COMPLETED", "mrr")


def check_invalid_input(submitter: JobSubmitter) -> None:
    job = submitter.submit_training([], "--dim", 0)
    job.check_result("an invalid flag", "FAILED", "bigkge: ")


def check_time_limit(submitter: JobSubmitter) -> None:
    run = submitter.run
    # Slurm sends its signal 300 s before the time limit, or up to a minute earlier.
    job = submitter.submit_training(["--time=00:06:00"], *ENDLESS_FLAGS)
    job.wait_until(lambda: "Resuming after" in job.output)
    run_command("scancel", job.job_id)
    job.wait_until(lambda: len(run.list_checkpoints()) == 2 and run.read_state() == "stopped")
    job.check_result("the time limit, then scancel", "CANCELLED", "Requeuing", expected_requeues=1)


def check_preemption(submitter: JobSubmitter, partition: str, expected_output: str) -> None:
    """The job must save, be requeued, and resume. A later stop request must not count as another pre-emption."""
    job = submitter.submit_training([f"--partition={partition}", f"--export=PYTHON={sys.executable}"], *ENDLESS_FLAGS)
    job.wait_until(submitter.run.tensorboard_directory.exists)
    run_command("sbatch", "--partition=urgent", f"--nodes={len(PORTS_BY_NODE)}", "--output=/dev/null", "--wrap=true")
    job.wait_until(lambda: expected_output in job.output and "Resuming after" in job.output)
    submitter.run.stop_file.touch()
    job.check_result(f"pre-empted in {partition}, then stopped", "FAILED", "Stopped on request", expected_requeues=1)


def check_killed_rank(submitter: JobSubmitter) -> None:
    job = submitter.submit_training(["--nodes=2"], *ENDLESS_FLAGS)
    job.wait_until(submitter.run.tensorboard_directory.exists)
    # The path of the cluster's configuration distinguishes its jobs from all other processes.
    cluster_entry = f"SLURM_CONF={submitter.dataset_path.parent}/slurm.conf"
    rank_entries = {cluster_entry.encode(), f"SLURM_JOB_ID={job.job_id}".encode(), b"RANK=0"}
    pids = [pid for pid, contents in read_process_files("environ") if rank_entries <= set(contents.split(b"\0"))]
    send_signal(signal.SIGKILL, *pids)
    job.check_result("rank 0 killed on two nodes", "FAILED", "bigkge: rank 0 on")
    if (state := submitter.run.read_state()) != "failed":
        sys.exit(f"The run's state is {state}, expected failed.")


SCENARIOS: dict[str, Callable[[JobSubmitter], None]] = {
    "one-node": partial(check_signal_and_evaluation, sbatch_flags=["--nodes=1"]),
    "two-nodes-export-none": partial(check_signal_and_evaluation, sbatch_flags=["--nodes=2", "--export=NONE"]),
    "invalid-input": check_invalid_input,
    "time-limit": check_time_limit,
    "preemption": partial(check_preemption, partition="normal", expected_output="DUE TO PREEMPTION"),
    "preemption-with-grace-time": partial(check_preemption, partition="grace", expected_output="Pre-empted. Requeuing"),
    "killed-rank": check_killed_rank,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "scenarios", nargs="*", choices=SCENARIOS, metavar="SCENARIO", help="%(choices)s (default: all)"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name, start_cluster(Path(directory_name)):
        directory = Path(directory_name)
        submitter = JobSubmitter(directory, "prepare")
        job = submitter.submit_script("prepare", ["--export=NONE"], "example", "--out", submitter.dataset_path)
        job.check_result("prepare --export=NONE", "COMPLETED", "triples")
        for name in args.scenarios or SCENARIOS:
            SCENARIOS[name](JobSubmitter(directory, name))


if __name__ == "__main__":
    main()
