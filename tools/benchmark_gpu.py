"""Run the tests that need a GPU, and measure the GPU's speed and quality. Each figure is printed when it is known.

    python -m tools.benchmark_gpu PART... --graphs DIRECTORY --work-directory DIRECTORY
    python -m tools.benchmark_gpu --small --work-directory DIRECTORY

Each part is sized for under eight minutes on one H100 with 16 cores. Without a PART, all run, the most important first:

    tests        the tests that are marked `gpu`
    fb15k-237    ComplEx at the record's settings: an epoch beside plain torch, and the test MRR within five minutes
    speed        at FB5M size: ComplEx, TransH, and one rank on `exchange` with every row treated as remote
    main-job     `bigkge train` with no flags, from text at FB5M size, on the GPU and on the CPU
    quality      the MRR on the GPU and on the CPU, at equal settings
    wn18rr       ComplEx at the record's settings
    yago3-10     likewise, with sampled negatives
    cpu-scaling  one core against all cores, in one process and on 8 ranks

--graphs has the subdirectories fb15k-237, wn18rr and yago3-10. The graph of FB5M's size is generated once, in the work
directory. --small checks this script on any device, with one tiny graph and tiny models; its figures mean nothing.
"""

import gc
import json
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from bigkge.config.overrides import load_presets
from bigkge.config.training_config import ConfigOverrides
from bigkge.distributed.context import DistributedContext, count_available_cores, init_single_process
from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import prepare
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.parameter_server.all_to_all import AllToAllTransport
from bigkge.training.defaults import resolve_dataset_config
from bigkge.training.gpu_defaults import apply_gpu_defaults
from bigkge.training.trainer import Trainer
from bigkge.utils.atomic_write import atomic_path
from tools import synth_graph
from tools.arguments import add_work_directory_flag, create_parser
from tools.benchmark_training import create_compiled_trainer, measure_ranking, measure_training_throughput
from tools.commands import build_flags, build_torchrun_arguments, run_bigkge, run_bigkge_json, run_process
from tools.jobs import REPOSITORY_ROOT
from tools.timing import measure_seconds, time_call
from tools.torch_baseline import measure_naive_throughput, measure_plain_complex_throughput

FB5M = "fb5m"
FB5M_TEST_LIMIT = 5000
RANK_COUNT = 8
RECORD_TRAINING_SECONDS = 220  # leaves time for validation, the export and the test split within five minutes
CALIBRATION_EPOCHS = 2

# An epoch trains one direction of each triple, so it is half of an epoch of the publications.
RECORD_SETTINGS: ConfigOverrides = {
    "model": "complex",
    "dim": 2000,
    "loss": "full-softmax",
    "loop_weight": 0.0,
    "rate": 0.1,
    "decay_fraction": 0.3,
    "initial_norm": 0.045,
    "patience": 0,
}
SAMPLED_SOFTMAX: ConfigOverrides = {"loss": "softmax", "negatives": 16384, "loop_weight": 1.0}
RECORD_OVERRIDES: dict[str, ConfigOverrides] = {
    "fb15k-237": RECORD_SETTINGS | {"chunk": 1024, "n3": 0.05, "relation_weight": 4.0, "epochs": 1000},
    "wn18rr": RECORD_SETTINGS | {"chunk": 512, "n3": 0.1, "relation_weight": 0.05, "epochs": 1000},
    "yago3-10": RECORD_SETTINGS | SAMPLED_SOFTMAX | {"chunk": 4096, "n3": 0.005, "relation_weight": 0.0, "epochs": 200},
}
RECORD_MRRS = {"fb15k-237": 0.388, "wn18rr": 0.49, "yago3-10": 0.58}

COMPLEX_SPEED_OVERRIDES: ConfigOverrides = {"model": "complex", "dim": 128, "negatives": 8192, "chunk": 4096}
TRANSH_SPEED_CASES: dict[str, tuple[ConfigOverrides, str]] = {
    "softmax": ({"dim": 50, "epochs": 20}, "250 M"),
    "margin": (load_presets()["paper-fb5m-transh"] | {"epochs": 20}, "500 M"),
}
QUALITY_CASES: dict[str, ConfigOverrides] = {
    "TransH in Triton": {},
    "TransH in bfloat16": {"dim": 128, "negatives": 2048, "chunk": 1024, "epochs": 30},
    "ComplEx in bfloat16": {"model": "complex", "dim": 256, "negatives": 2048, "epochs": 30},
    "RESCAL in float32": {"model": "rescal", "epochs": 5},
}
SMALL_GRAPH_FLAGS = ["--entities=500", "--relations=10", "--triples=8000"]
SMALL_OVERRIDES: ConfigOverrides = {"dim": 20, "negatives": 32, "chunk": 16, "epochs": 1}


@dataclass(frozen=True)
class Benchmark:
    context: DistributedContext
    graph_directory: Path | None  # None under --small
    work_directory: Path

    @property
    def is_small(self) -> bool:
        return self.graph_directory is None

    def get_source(self, graph_name: str) -> Path:
        """Return the text files of a graph. A synthetic graph is generated on first use."""
        if self.graph_directory is not None and graph_name != FB5M:
            return self.graph_directory / graph_name
        source = self.work_directory / ("small-text" if self.is_small else "fb5m-text")
        if not source.exists():
            with atomic_path(source) as temporary_path:
                synth_graph.main([str(temporary_path), *(SMALL_GRAPH_FLAGS if self.is_small else [])])
        return source

    def prepare_dataset(self, graph_name: str) -> Dataset:
        source = self.get_source(graph_name)
        return prepare(source, self.work_directory / f"{source.name}-dataset")

    def scale_overrides(self, overrides: ConfigOverrides) -> ConfigOverrides:
        return overrides | SMALL_OVERRIDES if self.is_small else overrides

    def create_trainer(self, graph_name: str, overrides: ConfigOverrides) -> Trainer:
        """Return a trainer with the CPU's defaults for the settings that `overrides` lacks."""
        return create_compiled_trainer(self.context, self.prepare_dataset(graph_name), self.scale_overrides(overrides))

    def create_run_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="run-", dir=self.work_directory)


def print_result(label: str, result: str, target: str = "") -> None:
    print(f"RESULT {label}: {result}" + (f" (target: {target})" if target else ""), flush=True)


def format_throughput(triples_per_second: float) -> str:
    return f"{triples_per_second / 1e6:.3g} M triples/s"


def run_gpu_tests(benchmark: Benchmark) -> None:
    """Only the files with such tests are collected, since the others need packages that a GPU host may lack."""
    test_paths = sorted((REPOSITORY_ROOT / "tests").rglob("test_*.py"))
    gpu_paths = [path for path in test_paths if any(word in path.read_text() for word in ("mark.gpu", "DEVICES"))]
    worker_count = 0 if benchmark.is_small else RANK_COUNT
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-n", str(worker_count), *gpu_paths]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)


def compare_epoch_with_plain_torch(benchmark: Benchmark) -> None:
    trainer = benchmark.create_trainer("fb15k-237", RECORD_OVERRIDES["fb15k-237"] | {"epochs": CALIBRATION_EPOCHS})
    triple_count = trainer.dataset.count_triples("train")
    seconds = triple_count / measure_training_throughput(trainer)
    plain_seconds = triple_count / measure_plain_complex_throughput(trainer)
    result = f"{seconds:.2f} s, {plain_seconds / seconds:.2f} times as fast as plain torch's {plain_seconds:.2f} s"
    print_result("fb15k-237, an epoch of the record's recipe", result, "3 times")


def measure_record(benchmark: Benchmark, graph_name: str) -> None:
    """Train as many of the record's epochs as fit in the time."""
    overrides = RECORD_OVERRIDES[graph_name]
    dataset = benchmark.prepare_dataset(graph_name)
    throughput = measure_training_throughput(
        benchmark.create_trainer(graph_name, overrides | {"epochs": CALIBRATION_EPOCHS})
    )
    affordable_epochs = max(1, int(RECORD_TRAINING_SECONDS * throughput / dataset.count_triples("train")))
    overrides = benchmark.scale_overrides(overrides | {"epochs": min(overrides["epochs"], affordable_epochs)})
    print_result(f"{graph_name}, the record's recipe", f"{format_throughput(throughput)} with {overrides}")
    with benchmark.create_run_directory() as run_directory:
        job_config = TrainJobConfig(dataset.path, Path(run_directory), overrides=overrides)
        report, seconds = time_call(run_training, benchmark.context, job_config)
    assert report is not None, f"{graph_name} has no test split"
    result = f"test MRR {report['filtered']['mrr']:.4f} in {seconds:.0f} s"
    print_result(f"{graph_name}, ComplEx", result, f"MRR {RECORD_MRRS[graph_name]}, 300 s")


def measure_complex_speed(benchmark: Benchmark) -> None:
    throughput = measure_training_throughput(benchmark.create_trainer(FB5M, COMPLEX_SPEED_OVERRIDES | {"epochs": 10}))
    print_result("FB5M size, ComplEx, 128 floats, 8,192 negatives", format_throughput(throughput), "15 M")


def measure_transh_speed(benchmark: Benchmark, loss: str) -> None:
    overrides, target = TRANSH_SPEED_CASES[loss]
    label = f"FB5M size, TransH, k=50, {loss}"
    trainer = benchmark.create_trainer(FB5M, overrides)
    print_result(label, format_throughput(measure_training_throughput(trainer)), target)
    metrics = measure_ranking(trainer, "test", FB5M_TEST_LIMIT)
    ranking_seconds = measure_ranking(trainer, "test", None)["seconds"]
    print_result(label, f"MRR {metrics['mrr']:.4f}; the whole test split is ranked in {ranking_seconds:.2f} s")
    print_result(f"{label}, plain torch", format_throughput(measure_naive_throughput(trainer)))


def compare_exchange_with_shared(benchmark: Benchmark) -> None:
    """The one rank sends its rows to itself through a process group, which is NCCL's on a GPU."""
    context = benchmark.context
    dataset = benchmark.prepare_dataset(FB5M)
    overrides = benchmark.scale_overrides({"epochs": 5})
    config = apply_gpu_defaults(context, resolve_dataset_config(overrides, dataset), overrides, dataset)
    shared_throughput = measure_training_throughput(create_compiled_trainer(context, dataset, config.to_dict()))
    print_result("FB5M size, the GPU's default recipe, shared", format_throughput(shared_throughput))

    store = dist.HashStore()
    backend = "cpu:gloo,cuda:nccl" if context.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        context = replace(context, store=store)
        trainer = Trainer(context, dataset, config)
        table_config = trainer.transport.table_config
        trainer.transport = AllToAllTransport(context, table_config, context.device, all_rows_remote=True)
        trainer.initialize_tables()
        trainer.train_range(range(config.chunk_size))  # connects, and creates the sampler
        throughput = measure_training_throughput(trainer)
    finally:
        dist.destroy_process_group()
    result = f"{format_throughput(throughput)}, {throughput / shared_throughput:.2f} of shared"
    print_result("FB5M size, the GPU's default recipe, exchange with every row remote", result, "0.7")


def measure_main_job(benchmark: Benchmark, device: str) -> None:
    """The time is that of the whole command. The MRR is of the complete test split, whichever device trained."""
    source = benchmark.get_source(FB5M)
    with benchmark.create_run_directory() as run_directory:
        seconds = measure_seconds(run_bigkge, "train", "--data", source, "--out", run_directory, "--device", device)
        metrics = run_bigkge_json("evaluate", run_directory)["filtered"]
    result = f"{seconds:.0f} s, test MRR {metrics['mrr']:.4f}, mean rank {metrics['mr']:.0f}"
    target = "" if device == "cpu" else "180 s, and a higher MRR than the CPU's"
    print_result(f"the main job, --device {device}", result, target)


def compare_quality(benchmark: Benchmark, case_name: str) -> None:
    cpu_benchmark = replace(benchmark, context=DistributedContext(thread_count=benchmark.context.thread_count))
    mrrs = []
    for device_benchmark in (benchmark, cpu_benchmark):
        trainer = device_benchmark.create_trainer("fb15k-237", QUALITY_CASES[case_name])
        throughput = measure_training_throughput(trainer)
        mrrs.append(measure_ranking(trainer, "valid", None)["mrr"])
        label = f"fb15k-237, {case_name}, {trainer.context.device.type}"
        print_result(label, f"validation MRR {mrrs[-1]:.4f}, {format_throughput(throughput)}")
    print_result(f"fb15k-237, {case_name}", f"the GPU's MRR minus the CPU's is {mrrs[0] - mrrs[1]:+.4f}", "within .005")


def measure_cpu_scaling(benchmark: Benchmark) -> None:
    dataset = benchmark.prepare_dataset(FB5M)
    core_count = count_available_cores()
    rank_count = min(RANK_COUNT, core_count)

    def measure_throughput(launcher: list[object], epochs: int, **options: object) -> float:
        flags = build_flags("--", device="cpu", **benchmark.scale_overrides({"epochs": epochs}), **options)
        output = run_process(sys.executable, *launcher, "-m", "tools.benchmark_training", dataset.path, *flags)
        [result_line] = [line for line in output.splitlines() if line.startswith("{")]
        return json.loads(result_line)["triples_per_second"]

    single_throughput = measure_throughput([], 1, threads=1)
    print_result("FB5M size, one core", format_throughput(single_throughput))
    torchrun = build_torchrun_arguments(rank_count)
    for layout, launcher in [("one process", []), (f"{rank_count} ranks", torchrun)]:
        shared_throughput = measure_throughput(launcher, 8, transport="shared")
        result = f"{format_throughput(shared_throughput)}, {shared_throughput / single_throughput:.1f} times one core"
        print_result(f"FB5M size, {core_count} cores, {layout}", result, "10 times on 16 cores")
    throughput = measure_throughput(torchrun, 4, transport="exchange")
    result = f"{format_throughput(throughput)}, {throughput / shared_throughput:.2f} of shared"
    print_result(f"FB5M size, {core_count} cores, {rank_count} ranks on exchange", result, "0.6")


PARTS: dict[str, list[Callable[[Benchmark], None]]] = {
    "tests": [run_gpu_tests],
    "fb15k-237": [compare_epoch_with_plain_torch, partial(measure_record, graph_name="fb15k-237")],
    "speed": [
        measure_complex_speed,
        *(partial(measure_transh_speed, loss=loss) for loss in TRANSH_SPEED_CASES),
        compare_exchange_with_shared,
    ],
    "main-job": [partial(measure_main_job, device=device) for device in ("auto", "cpu")],
    "quality": [partial(compare_quality, case_name=case_name) for case_name in QUALITY_CASES],
    "wn18rr": [partial(measure_record, graph_name="wn18rr")],
    "yago3-10": [partial(measure_record, graph_name="yago3-10")],
    "cpu-scaling": [measure_cpu_scaling],
}


def run_part(benchmark: Benchmark, part_name: str) -> int:
    """Return the number of measurements that failed. A failure does not stop the others."""
    failure_count = 0
    for measure in PARTS[part_name]:
        try:
            measure(benchmark)
        except Exception:
            traceback.print_exc()
            failure_count += 1
        gc.collect()
        torch.cuda.empty_cache()
    return failure_count


def main(arguments: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    size_group = parser.add_mutually_exclusive_group(required=True)
    size_group.add_argument("--graphs", type=Path, metavar="DIRECTORY", help="contains the public graphs")
    size_group.add_argument("--small", action="store_true", help="check this script at a small size, on any device")
    add_work_directory_flag(parser)
    args = parser.parse_args(arguments)
    if unknown_parts := [name for name in args.parts if name not in PARTS]:
        parser.error(f"PART must be one of {', '.join(PARTS)}, got {unknown_parts[0]!r}")

    context = init_single_process("benchmark_gpu", "auto" if args.small else "cuda", None)
    device_name = torch.cuda.get_device_name() if context.device.type == "cuda" else "no GPU"
    print_result("host", f"{device_name}, {context.thread_count} cores, torch {torch.__version__}")
    args.work_directory.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(context, args.graphs, args.work_directory.resolve())
    total_failure_count = 0
    for part_name in args.parts or PARTS:
        failure_count, seconds = time_call(run_part, benchmark, part_name)
        print_result(f"part {part_name}", f"{seconds:.0f} s, {failure_count} failed")
        total_failure_count += failure_count
    sys.exit(1 if total_failure_count else 0)


if __name__ == "__main__":
    main()
