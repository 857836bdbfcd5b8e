"""Test or time two hosts, which are network namespaces. Needs root and iproute2.

    python -m tools.two_hosts [FLAG OF TRAIN...]
    python -m tools.two_hosts --speed DATASET [--gigabits 10] [--repeats 1] [FLAG OF TRAIN...]

The first form trains, evaluates and exports, and disconnects the hosts once. The second gives each host one core, and
compares their training rate over whole epochs with that of one host. It takes the flags of tools.benchmark_training.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bigkge.cli.arguments import parse_positive_int
from bigkge.storage.run_directory import RunDirectory
from tools.arguments import create_parser
from tools.commands import build_flags
from tools.jobs import LAUNCH_DIRECTORY, BackgroundJob

NAMESPACES = [f"bigkge-{os.getpid()}-{index}" for index in range(2)]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # they exist only inside the namespaces
INTERFACE = "veth0"
MASTER_PORT = 29500
BURST_SECONDS = 0.001  # how much traffic, at the limited rate, a link may send at once
MIN_BURST_BYTES = 1 << 17  # holds a segment of 64 KiB
EXIT_TIMEOUT_SECONDS = 120
MRR_TOLERANCE = 0.05
DEFAULT_TRAINING_FLAGS = ["--dim", 16, "--epochs", 100]


def run_ip_command(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def create_network() -> Iterator[None]:
    """Create the namespaces and a link between them, and delete them on exit."""
    with ExitStack() as stack:
        for namespace in NAMESPACES:
            run_ip_command("netns", "add", namespace)
            stack.callback(run_ip_command, "netns", "delete", namespace)
        peer_arguments = ["peer", "name", INTERFACE, "netns", NAMESPACES[1]]
        run_ip_command("-n", NAMESPACES[0], "link", "add", INTERFACE, "type", "veth", *peer_arguments)
        for namespace, address in zip(NAMESPACES, ADDRESSES, strict=True):
            run_ip_command("-n", namespace, "address", "add", f"{address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                run_ip_command("-n", namespace, "link", "set", interface, "up")
        yield


def limit_link_rate(gigabits_per_second: float) -> None:
    """Limit each direction of the link with a token bucket."""
    bits_per_second = round(gigabits_per_second * 1e9)
    burst_bytes = max(MIN_BURST_BYTES, round(bits_per_second / 8 * BURST_SECONDS))
    bucket = ["tbf", "rate", f"{bits_per_second}bit", "burst", str(burst_bytes), "latency", "50ms"]
    for namespace in NAMESPACES:
        if subprocess.run(["tc", "-n", namespace, "qdisc", "add", "dev", INTERFACE, "root", *bucket]).returncode:
            sys.exit(f"tc cannot limit the link to {gigabits_per_second:g} Gbit/s. --gigabits 0 sets no limit.")


@contextmanager
def start_on_both_hosts(*arguments: object) -> Iterator[list[BackgroundJob]]:
    with ExitStack() as stack:
        jobs = []
        for node_rank, namespace in enumerate(NAMESPACES):
            command = ["ip", "netns", "exec", namespace, LAUNCH_DIRECTORY / "several-machines.sh", *arguments]
            job = BackgroundJob(command, NODES=len(NAMESPACES), NODE_RANK=node_rank, MASTER_ADDR=ADDRESSES[0])
            jobs.append(stack.enter_context(job))
        yield jobs


def wait_for_success(jobs: Sequence[BackgroundJob]) -> str:
    """Return the output of the first job."""
    for job in jobs:
        job.assert_true(job.wait_for_exit() == 0, "a host failed")
    return jobs[0].output


def run_in_one_process(*arguments: object) -> str:
    with BackgroundJob([sys.executable, "-m", "bigkge", *arguments]) as job:
        return wait_for_success([job])


def run_on_both_hosts(*arguments: object) -> str:
    with start_on_both_hosts(*arguments) as jobs:
        return wait_for_success(jobs)


def parse_report(output: str) -> dict[str, Any]:
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def parse_filtered_metrics(output: str) -> dict[str, float]:
    return parse_report(output)["filtered"]


def measure_throughput(cores: Sequence[int], benchmark_arguments: Sequence[object]) -> float:
    """Train with one single-thread rank on each of the first `len(cores)` hosts. Return the triples per second."""
    torchrun_flags = build_flags("--", nnodes=len(cores), master_addr=ADDRESSES[0], master_port=MASTER_PORT)
    benchmark = ["-m", "tools.benchmark_training", *benchmark_arguments, "--threads", 1, "--device", "cpu"]
    with ExitStack() as stack:
        jobs = []
        for node_rank, core in enumerate(cores):
            python = ["ip", "netns", "exec", NAMESPACES[node_rank], "taskset", "--cpu-list", core, sys.executable]
            torchrun = ["-m", "torch.distributed.run", *torchrun_flags, "--node_rank", node_rank]
            # One host runs without a process group, which would only slow it.
            command = [*python, *(torchrun if len(cores) > 1 else []), *benchmark]
            job = BackgroundJob(command, GLOO_SOCKET_IFNAME=INTERFACE, OMP_NUM_THREADS=1)
            jobs.append(stack.enter_context(job))
        jobs[0].process.wait()  # `wait_for_exit` has a timeout, and its polling would take time from the two cores
        return parse_report(wait_for_success(jobs))["triples_per_second"]


def compare_speed(benchmark_arguments: Sequence[object], gigabits_per_second: float, repeat_count: int) -> None:
    cores = sorted(os.sched_getaffinity(0))[: len(NAMESPACES)]
    if len(cores) < len(NAMESPACES):
        sys.exit(f"--speed needs {len(NAMESPACES)} cores, but this process may use only {len(cores)}.")
    if gigabits_per_second:
        limit_link_rate(gigabits_per_second)
    ratios = []
    for _ in range(repeat_count):
        one_host_rate = measure_throughput(cores[:1], benchmark_arguments)
        two_host_rate = measure_throughput(cores, benchmark_arguments)
        ratios.append(two_host_rate / one_host_rate)
        print(f"Triples/s: {two_host_rate:,.0f} on two hosts, {one_host_rate:,.0f} on one", flush=True)
    link = f"{gigabits_per_second:g} Gbit/s" if gigabits_per_second else "no rate limit"
    print(f"Ratio with {link}: {statistics.median(ratios):.2f} (median of {repeat_count})")


def check_link_failure(train_arguments: Sequence[object], run: RunDirectory) -> None:
    """Disconnect the hosts during training. Each must exit with one error message."""
    with start_on_both_hosts(*train_arguments, "--out", run.path, "--checkpoint-seconds", 0) as jobs:
        jobs[0].wait_until(run.list_checkpoints)
        run_ip_command("-n", NAMESPACES[1], "link", "set", INTERFACE, "down")
        disconnect_time = time.monotonic()
        for job in jobs:
            job.assert_true(job.wait_for_exit() != 0, "a disconnected host exited with status 0")
            elapsed_seconds = time.monotonic() - disconnect_time
            job.assert_true(elapsed_seconds < EXIT_TIMEOUT_SECONDS, f"a host took {elapsed_seconds:.0f} s to exit")
            errors = [line for line in job.output.splitlines() if line.startswith("bigkge:")]
            job.assert_true(len(errors) == 1, f"a host printed {len(errors)} errors, expected 1")
            print(f"Exited within {elapsed_seconds:.0f} s of the disconnection: {errors[0]}", flush=True)
    run_ip_command("-n", NAMESPACES[1], "link", "set", INTERFACE, "up")


def check_failure_and_quality(training_flags: Sequence[object]) -> None:
    train_arguments = ["train", "--threads", 1, "--device", "cpu", *training_flags]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        run = RunDirectory(directory / "two-hosts")
        check_link_failure(train_arguments, run)
        print(run_on_both_hosts(*train_arguments, "--out", run.path), flush=True)

        export_path = directory / "export.zarr"
        metadata = run.read_metadata()
        assert metadata is not None  # the run has finished
        dataset_path = run.path / metadata.dataset_path
        run_on_both_hosts("export", run.path, "--out", export_path)
        output = run_on_both_hosts("evaluate", export_path, "--data", dataset_path, "--json")
        two_host_metrics = parse_filtered_metrics(output)
        if two_host_metrics != parse_filtered_metrics(run_in_one_process("evaluate", run.path, "--json")):
            sys.exit("Exporting and evaluating on two hosts gives different metrics than on one host.")

        baseline_path = directory / "one-host"
        run_in_one_process(*train_arguments, "--out", baseline_path)
        one_host_mrr = parse_filtered_metrics(run_in_one_process("evaluate", baseline_path, "--json"))["mrr"]
        two_host_mrr = two_host_metrics["mrr"]
        print(f"Filtered MRR: {two_host_mrr:.4f} on two hosts, {one_host_mrr:.4f} on one")
        if two_host_mrr < one_host_mrr - MRR_TOLERANCE:
            sys.exit(f"The MRR on two hosts is more than {MRR_TOLERANCE} below that on one host.")


def main() -> None:
    parser = create_parser(__doc__)
    parser.allow_abbrev = False  # a flag of train may be a prefix of one of these
    parser.add_argument("--speed", type=Path, metavar="DATASET", help="time training on this prepared dataset")
    parser.add_argument("--gigabits", type=float, default=10, help="link rate per second, or 0 (default: %(default)s)")
    parser.add_argument("--repeats", type=parse_positive_int, default=1, help="number of measurements of the ratio")
    args, training_flags = parser.parse_known_args()
    with create_network():
        if args.speed:
            compare_speed([args.speed, *training_flags], args.gigabits, args.repeats)
        else:
            check_failure_and_quality(training_flags or DEFAULT_TRAINING_FLAGS)


if __name__ == "__main__":
    main()
