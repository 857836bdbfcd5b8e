"""A private Slurm cluster whose two nodes are both this machine, and the jobs that are submitted to it.

The daemons run in their own network namespace, keep their files in one directory, and exit with the caller.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tools.jobs import REPOSITORY_ROOT, TIMEOUT_SECONDS, BackgroundJob

PORTS_BY_NODE = {"n1": 6821, "n2": 6822}
FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
SLURM_CONFIG_TEMPLATE = """
ClusterName=bigkge
SlurmctldHost={host_name}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=normal Nodes=ALL Default=YES
PartitionName=grace Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def run_command(*command: object) -> str:
    """Run `command` in the repository's root, and return its stdout."""
    arguments = [str(argument) for argument in command]
    result = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY_ROOT, timeout=60)
    return result.stdout


def enter_network_namespace() -> None:
    try:
        os.unshare(os.CLONE_NEWNET)
    except PermissionError:
        sys.exit("Creating a network namespace needs root.")
    run_command("ip", "link", "set", "lo", "up")
    # Slurm resolves no address on a host that has only a loopback address.
    run_command("ip", "address", "add", "192.0.2.1/32", "dev", "lo")


def write_cluster_config(directory: Path) -> None:
    host_name, _, _ = socket.gethostname().partition(".")
    node_lines = [
        f"NodeName={node} NodeHostname={host_name} NodeAddr=127.0.0.1 Port={port} CPUs=1"
        for node, port in PORTS_BY_NODE.items()
    ]
    config = SLURM_CONFIG_TEMPLATE.format(host_name=host_name, directory=directory, nodes="\n".join(node_lines))
    (directory / "slurm.conf").write_text(config)
    key_path = directory / "munge.key"
    key_path.write_bytes(secrets.token_bytes(128))
    key_path.chmod(0o600)
    directory.chmod(0o755)


@contextmanager
def start_cluster(directory: Path) -> Iterator[None]:
    enter_network_namespace()
    write_cluster_config(directory)
    os.environ |= {"SLURM_CONF": str(directory / "slurm.conf"), "PYTHON": sys.executable}
    socket_path = directory / "munge.socket"
    munge_flags = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        munged = daemons.enter_context(BackgroundJob(["munged", "-F", f"--socket={socket_path}", *munge_flags]))
        munged.wait_until(socket_path.exists)
        controller = daemons.enter_context(BackgroundJob(["slurmctld", "-D"]))
        for node in PORTS_BY_NODE:
            daemons.enter_context(BackgroundJob(["slurmd", "-D", "-N", node]))
        controller.wait_until(
            lambda: run_command("sinfo", "--noheader", "--partition=normal", "--format=%t").split() == ["idle"]
        )
        try:
            yield
        finally:
            run_command("scancel", "--user=root")
            controller.wait_until(lambda: not run_command("squeue", "--noheader"))


class SlurmJob:
    """A submitted batch script."""

    def __init__(self, log_directory: Path, sbatch_flags: list[str], script: Path, *arguments: object) -> None:
        sbatch = ["sbatch", "--parsable", "--cpus-per-task=1", f"--output={log_directory}/%j.log", *sbatch_flags]
        self.job_id = run_command(*sbatch, script, *arguments).strip()
        self._log_path = log_directory / f"{self.job_id}.log"

    @property
    def output(self) -> str:
        return self._log_path.read_text() if self._log_path.exists() else ""

    def query_field(self, name: str) -> str:
        return run_command("squeue", "--noheader", "--states=all", f"--jobs={self.job_id}", f"--Format={name}").strip()

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            state = self.query_field("State")
            if (state in FINAL_STATES or time.monotonic() > deadline) and not condition():
                reason = self.query_field("Reason")
                sys.exit(f"Job {self.job_id} is {state} ({reason}), and the condition is false:\n{self.output}")
            time.sleep(0.5)

    def check_result(self, title: str, expected_state: str, expected_output: str, expected_requeues: int = 0) -> None:
        """Wait for a final state, and exit with an error unless the result is as expected."""
        self.wait_until(lambda: self.query_field("State") in FINAL_STATES)
        state = self.query_field("State")
        requeue_count = int(self.query_field("RestartCnt"))
        summary = f"{title}: {state} after {requeue_count} requeues"
        if state != expected_state or requeue_count != expected_requeues or expected_output not in self.output:
            sys.exit(
                f"{summary}; expected {expected_state} after {expected_requeues} requeues, "
                f"with {expected_output!r} in the output:\n{self.output}"
            )
        print(summary, flush=True)
