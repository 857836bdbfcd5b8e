"""The scripts in slurm/ and launch/, with stubs in place of SLURM's commands, the network tools and Python."""

import os
import signal

import pytest

from tools.jobs import REPOSITORY_ROOT, BackgroundJob, send_signal

NOT_FINISHED_STATUS = 75
JOB_ID = 31234
STUB_HEADER = """#!/usr/bin/env bash
set -eu
(IFS=$'\\t'; echo "$*") >>"$0.calls"
"""
DEFAULT_STUBS = {
    "srun": """
        export_mode=${SLURM_EXPORT_ENV:-ALL}
        while [[ $1 == --* ]]; do
            [[ $1 == --export=* ]] && export_mode=${1#--export=}
            shift
        done
        [[ $export_mode == ALL ]] || unset NODES MASTER_ADDR MASTER_PORT PYTHON
        for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do SLURM_NODEID=$node "$@"; done
    """,
    "scontrol": """
        case "$*" in
        "show hostnames n[1-2]") printf 'n1\\nn2\\n' ;;
        "show job "*) echo "JobState=${JOB_STATE:-RUNNING} PreemptTime=${PREEMPT_TIME:-None}" ;;
        "show node n1") echo "NodeName=n1 NodeAddr=127.0.0.1 NodeHostName=n1" ;;
        esac
    """,
    "getent": "echo '127.0.0.1 STREAM localhost'",
    "ip": """
        case "$2" in
        route) echo "127.0.0.1 dev stub0 src 127.0.0.2 uid 0" ;;
        address) echo "2: stub0 inet 127.0.0.2/8" ;;
        esac
    """,
    "nvidia-smi": "exit 1",
    "python": "",
    "sleep": "command -p sleep 0.02",  # shortens the polling interval of train.sbatch
}
# Fragments of a stub for `python` that acts as `bigkge train`.
WAIT_FOR_STOP_FILE = "until [[ -e $RUN/stop ]]; do sleep 1; done"
SAVE_CHECKPOINT = 'mkdir -p "$RUN/checkpoints/200"'


def format_status_update(state):
    return f"""echo '{{"state": "{state}"}}' >"$RUN/status.json" """


class StubCluster:
    def __init__(self, directory):
        self.run_path = directory / "run with spaces"
        self.run_path.mkdir()
        self._stub_directory = directory / "bin"
        self._stub_directory.mkdir()
        for name, body in DEFAULT_STUBS.items():
            self.write_stub(name, body)

    def write_stub(self, name, *lines):
        path = self._stub_directory / name
        path.write_text(STUB_HEADER + "\n".join(lines) + "\n")
        path.chmod(0o755)

    def read_calls(self, name):
        """Return the arguments of each call of the stub `name`."""
        path = self._stub_directory / f"{name}.calls"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split("\t") for line in lines]

    def read_requeued_job_ids(self):
        return [int(arguments[1]) for arguments in self.read_calls("scontrol") if arguments[0] == "requeue"]

    def start_script(self, script, *arguments, **overrides):
        environment = {
            "PATH": f"{self._stub_directory}{os.pathsep}{os.environ['PATH']}",
            "PYTHON": self._stub_directory / "python",
            "RUN": self.run_path,
            "SLURM_SUBMIT_DIR": REPOSITORY_ROOT,
            "SLURM_JOB_ID": JOB_ID,
            "SLURM_JOB_NUM_NODES": 1,
        }
        # The scripts treat an empty variable as unset.
        for name in ("BIGKGE_HOME", "GLOO_SOCKET_IFNAME", "MASTER_PORT", "RANKS", "RESTARTS", "SLURM_CPUS_PER_TASK"):
            environment[name] = ""
        return BackgroundJob([REPOSITORY_ROOT / script, *arguments], **(environment | overrides))

    def run_script(self, script, *arguments, expected_status=0, **overrides):
        """Return the script's output."""
        with self.start_script(script, *arguments, **overrides) as job:
            assert job.wait_for_exit() == expected_status, job.output
            return job.output

    def train_until_time_limit(self, *final_lines):
        """Send train.sbatch SLURM's time limit signal during training. Return its exit status and output."""
        self.write_stub("python", format_status_update("running"), WAIT_FOR_STOP_FILE, *final_lines)
        with self.start_script("slurm/train.sbatch", "--out", self.run_path) as job:
            job.wait_until((self.run_path / "status.json").exists)
            send_signal(signal.SIGUSR1, job.process.pid)
            return job.wait_for_exit(), job.output


@pytest.fixture
def cluster(tmp_path):
    return StubCluster(tmp_path)


def test_time_limit_signal_creates_stop_file_and_requeues(cluster):
    exit_status, output = cluster.train_until_time_limit(SAVE_CHECKPOINT, format_status_update("stopped"))
    assert exit_status == NOT_FINISHED_STATUS, output
    assert cluster.read_requeued_job_ids() == [JOB_ID]
    assert not (cluster.run_path / "stop").exists()


def test_time_limit_without_new_checkpoint_does_not_requeue(cluster):
    (cluster.run_path / "checkpoints/100").mkdir(parents=True)
    exit_status, output = cluster.train_until_time_limit(format_status_update("stopped"))
    assert exit_status == NOT_FINISHED_STATUS
    assert "Raise --time" in output
    assert cluster.read_requeued_job_ids() == []


@pytest.mark.parametrize(("state", "expected_status"), [("finished", 0), ("failed", 3)])
def test_run_that_ends_after_time_limit_signal_is_not_requeued(cluster, state, expected_status):
    exit_status, output = cluster.train_until_time_limit(
        SAVE_CHECKPOINT, format_status_update(state), f"exit {expected_status}"
    )
    assert exit_status == expected_status, output
    assert cluster.read_requeued_job_ids() == []


def test_sigterm_waits_for_ranks_and_does_not_requeue(cluster):
    final_lines = (SAVE_CHECKPOINT, format_status_update("stopped"))
    cluster.write_stub("python", format_status_update("running"), WAIT_FOR_STOP_FILE, *final_lines)
    with cluster.start_script("slurm/train.sbatch", f"--out={cluster.run_path}") as job:
        job.wait_until((cluster.run_path / "status.json").exists)
        send_signal(signal.SIGTERM, job.process.pid)
        (cluster.run_path / "stop").touch()
        assert job.wait_for_exit() == NOT_FINISHED_STATUS
        assert "Stopped on request" in job.output
    assert cluster.read_requeued_job_ids() == []


@pytest.mark.parametrize("script_name", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("job_state", "step_status", "expected_job_ids"),
    [("RUNNING", 1, [JOB_ID]), ("RUNNING", 0, []), ("COMPLETING", 1, [])],
    ids=["interrupted", "finished", "cancelled"],
)
def test_preempted_job_is_requeued_only_if_interrupted(cluster, script_name, job_state, step_status, expected_job_ids):
    cluster.write_stub("python", format_status_update("stopped" if step_status else "finished"), f"exit {step_status}")
    job_fields = {"JOB_STATE": job_state, "PREEMPT_TIME": "2027-01-08T05:00:00"}
    with cluster.start_script(f"slurm/{script_name}.sbatch", "--out", cluster.run_path, **job_fields) as job:
        assert bool(job.wait_for_exit()) == bool(step_status), job.output
    assert cluster.read_requeued_job_ids() == expected_job_ids


def test_train_script_requires_out_flag(cluster):
    assert "--out RUN is required" in cluster.run_script("slurm/train.sbatch", "--dim", 16, expected_status=1)
    assert cluster.read_calls("srun") == []


def test_prepare_script_passes_arguments_to_python(cluster):
    cluster.run_script("slurm/prepare.sbatch", "my graph", "--out", "data")
    assert cluster.read_calls("python") == [["-m", "bigkge.prepare", "my graph", "--out", "data"]]


def test_two_nodes_start_one_torchrun_each_with_common_master(cluster):
    cluster.write_stub("python", 'echo "interface=$GLOO_SOCKET_IFNAME"')
    allocation = {"SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CPUS_PER_TASK": 16}
    output = cluster.run_script("slurm/evaluate.sbatch", "my run", "--json", SLURM_EXPORT_ENV="NONE", **allocation)
    assert output.split() == ["interface=stub0"] * 2
    (srun_arguments,) = cluster.read_calls("srun")
    assert "--cpus-per-task=16" in srun_arguments
    for node_rank, arguments in zip(range(2), cluster.read_calls("python"), strict=True):
        expected_flags = {"--nnodes=2", f"--node-rank={node_rank}", "--master-addr=127.0.0.1", "--master-port=21234"}
        assert expected_flags <= set(arguments)
        assert arguments[-4:] == ["-m", "bigkge.evaluate", "my run", "--json"]


@pytest.mark.parametrize(
    ("nvidia_smi_stub", "environment", "expected_flags"),
    [
        ("exit 1", {}, {"--nproc-per-node=1", "--max-restarts=0"}),
        ("printf 'GPU 0\\n  MIG 0\\nGPU 1\\n'", {}, {"--nproc-per-node=2"}),
        ("echo 'GPU 0'", {"RANKS": 8, "RESTARTS": 3}, {"--nproc-per-node=8", "--max-restarts=3"}),
    ],
    ids=["no GPU", "one rank per GPU", "explicit"],
)
def test_one_machine_script_sets_torchrun_flags(cluster, nvidia_smi_stub, environment, expected_flags):
    cluster.write_stub("nvidia-smi", nvidia_smi_stub)
    cluster.run_script("launch/one-machine.sh", "train", "--out", "run", **environment)
    (arguments,) = cluster.read_calls("python")
    assert arguments[:3] == ["-m", "torch.distributed.run", "--standalone"]
    assert expected_flags <= set(arguments)
    assert arguments[-4:] == ["-m", "bigkge.train", "--out", "run"]


@pytest.mark.parametrize(("core_count", "expected_rank_count"), [(3, 1), (18, 4)])
def test_several_machines_script_starts_a_rank_for_every_four_cores(cluster, core_count, expected_rank_count):
    cluster.write_stub("nproc", f"echo ${{OMP_NUM_THREADS:-{core_count}}}")
    environment = {"NODES": 2, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    cluster.run_script("launch/several-machines.sh", "train", **environment)
    (arguments,) = cluster.read_calls("python")
    assert f"--nproc-per-node={expected_rank_count}" in arguments


def test_launch_script_rejects_single_process_command(cluster):
    assert "usage:" in cluster.run_script("launch/one-machine.sh", "predict", expected_status=2)
    assert cluster.read_calls("python") == []


def test_several_machines_script_names_missing_variable(cluster):
    output = cluster.run_script("launch/several-machines.sh", "train", expected_status=1, NODES=2, NODE_RANK="")
    assert "NODE_RANK" in output
    assert cluster.read_calls("python") == []
