"""Compare bigkge on the CPU with other trainers and with its isolated kernels.

    python -m tools.benchmark --fb15k SOURCE --fb5m SOURCE --work-directory DIRECTORY [baseline flags] [--only NAME ...]

Each SOURCE is a directory of train, valid and test `.tsv` or `.tsv.gz` files. Baselines and graphs that are not given
are skipped. The table `benchmark.md` and the plot `quality.png` are written to the work directory.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import prepare
from tools.arguments import add_work_directory_flag, create_parser
from tools.baselines import biggraph, dglke, fast_transx, pykeen
from tools.benchmark_kernels import measure_peak_throughput
from tools.commands import build_flags, build_torchrun_arguments, run_process
from tools.markdown_tables import format_table_lines
from tools.quality_plot import BIGKGE, Curves, QualityPoint, plot_panels, write_sampled_source
from tools.timing import measure_seconds

BASELINES = {"fast_transx": fast_transx, "biggraph": biggraph, "dglke": dglke, "pykeen": pykeen}
FB15K = "FB15k"
FB5M = "FB5M size"
FB15K_SAMPLED = "FB15k sampled"

PAPER_FLAGS = ("--preset", "paper-fb5m-transh")
# Fast-TransX's distance, learning rate and margin. The two trainers constrain entity norms differently.
FAST_TRANSX_FLAGS = build_flags("--", loss="margin", distance="l1", sampling="unif", rate=0.001, margin=1)
SOFTMAX_FLAGS = build_flags("--", model="transe", loss="softmax", negatives=128)
# The learning rate was selected on the valid split.
QUALITY_FLAGS = SOFTMAX_FLAGS + build_flags("--", dim=100, rate=0.15, split="test")

# Each case is (graph, dim, epochs).
MARGIN_CASES = ((FB15K, 50, 100), (FB15K, 100, 100), (FB5M, 50, 2))
# Each case is (model_name, dim).
PYKEEN_CASES = (("transh", 100), ("rescal", 50), ("rescal", 100), ("se", 50), ("se", 100))
PYKEEN_BATCH_SIZE = 1024
PYKEEN_TEST_LIMIT = 400
MAX_EPOCHS_TO_MATCH_MRR = 30
CURVE_EPOCHS = (1, 2, 4, 8, 16, 32)
BASELINE_CURVE_EPOCHS = {fast_transx: (10, 50, 300), biggraph: (1, 3, 10), dglke: (1, 3, 10), pykeen: (2, 7, 24)}

BILINEAR_MODELS = ("complex", "distmult")
BILINEAR_DIM = 128
BILINEAR_NEGATIVE_COUNT = 128
# The baselines have no relation prediction. The other settings are the model's defaults.
BILINEAR_FLAGS = ("--loss", "softmax", "--relation-weight", 0)
BILINEAR_EPOCH_FACTOR = 10  # bigkge trains this many times the baselines' epochs, so that its time is long enough
COMPLEX_CURVE_EPOCHS = (1, 2, 4, 6, 8, 16)


class ComparisonRow(NamedTuple):
    task: str
    bigkge: str
    baseline: str
    speedup: str


@dataclass(frozen=True)
class BenchmarkRunner:
    """`sources` maps graph names to directories, and `installations` maps baseline modules to directories.

    bilinear_epochs: the baselines' epochs on each graph, when their throughput is measured. 0 skips the graph.
    complex_epochs: each baseline's epochs with its published ComplEx settings. 0 skips the baseline.
    """

    work_directory: Path
    sources: dict[str, Path]
    installations: dict[ModuleType, Path]
    thread_count: int
    bilinear_epochs: dict[str, float]
    complex_epochs: dict[ModuleType, float]

    def select_baselines(self, *modules: ModuleType) -> list[tuple[ModuleType, Path]]:
        return [(module, path) for module, path in self.installations.items() if module in modules]

    def prepare_dataset(self, graph: str, source: Path | None = None) -> Dataset:
        return prepare(source or self.sources[graph], self.work_directory / graph.replace(" ", "-"))


def measure_training(dataset: Dataset, *flags: object, world_size: int | None = None) -> dict[str, float]:
    """Run `tools.benchmark_training` in a subprocess and return its result."""
    launcher = build_torchrun_arguments(world_size) if world_size else []
    arguments = ["-m", "tools.benchmark_training", dataset.path, "--device", "cpu", *flags]
    output = run_process(sys.executable, *launcher, *arguments)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def measure_throughput(dataset: Dataset, *flags: object, world_size: int | None = None) -> float:
    return measure_training(dataset, *flags, world_size=world_size)["triples_per_second"]


def compare_seconds(task: str, seconds: float, baseline_name: str, baseline_seconds: float) -> ComparisonRow:
    return ComparisonRow(
        task=task,
        bigkge=f"{seconds:.3g} s",
        baseline=f"{baseline_name} {baseline_seconds:.3g} s",
        speedup=f"{baseline_seconds / seconds:.2f}",
    )


def compare_throughput(task: str, throughput: float, baseline_name: str, baseline_throughput: float) -> ComparisonRow:
    return ComparisonRow(
        task=task,
        bigkge=f"{throughput / 1e6:,.3f} M/s",
        baseline=f"{baseline_name} {baseline_throughput / 1e6:,.3f} M/s",
        speedup=f"{throughput / baseline_throughput:.2f}",
    )


def benchmark_preparation(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    dataset_path = runner.work_directory / "timed"
    for graph, source in runner.sources.items():
        seconds = measure_seconds(prepare, source, dataset_path)
        shutil.rmtree(dataset_path)
        for baseline, installation in runner.select_baselines(biggraph, dglke, pykeen):
            baseline_seconds = baseline.measure_import_seconds(installation, source, runner.work_directory)
            yield compare_seconds(f"import, {graph}", seconds, baseline.NAME, baseline_seconds)


def benchmark_margin_loss(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    if fast_transx not in runner.installations:
        return
    for (graph, dim, epochs), model_name in product(MARGIN_CASES, fast_transx.BATCHES_PER_EPOCH):
        if graph not in runner.sources:
            continue
        baseline_result = fast_transx.train_model(
            runner.installations[fast_transx],
            runner.sources[graph],
            runner.work_directory,
            model_name=model_name,
            dim=dim,
            epochs=epochs,
            thread_count=runner.thread_count,
            evaluate=False,
        )
        flags = build_flags("--", model=model_name, dim=dim, epochs=epochs)
        throughput = measure_throughput(runner.prepare_dataset(graph), *FAST_TRANSX_FLAGS, *flags)
        task = f"margin, {model_name}, k={dim}, {graph}"
        yield compare_throughput(task, throughput, fast_transx.NAME, baseline_result.triples_per_second)


def benchmark_softmax_loss(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    for baseline, installation in runner.select_baselines(dglke, biggraph):
        if FB15K in runner.sources:
            yield from compare_time_to_mrr(runner, baseline, installation)
        if FB5M in runner.sources:
            yield compare_softmax_throughput(runner, baseline, installation)


def compare_time_to_mrr(runner: BenchmarkRunner, baseline: ModuleType, installation: Path) -> Iterator[ComparisonRow]:
    """Compare ten epochs of the baseline with the fewest epochs of bigkge that reach the same MRR on FB15k."""
    baseline_result = baseline.train_transe(
        installation,
        runner.sources[FB15K],
        runner.work_directory,
        dim=100,
        epochs=10,
        thread_count=runner.thread_count,
        evaluate=True,
    )
    dataset = runner.prepare_dataset(FB15K)
    for epochs in range(2, MAX_EPOCHS_TO_MATCH_MRR + 1):
        result = measure_training(dataset, *QUALITY_FLAGS, "--epochs", epochs)
        if result["mrr"] >= baseline_result.mrr:
            break
    task = f"softmax, transe, k=100, {FB15K}, to an MRR of {result['mrr']:.3f} against {baseline_result.mrr:.3f}"
    yield compare_seconds(task, result["training_seconds"], baseline.NAME, baseline_result.training_seconds)
    task = f"ranking, transe, k=100, {FB15K}"
    yield compare_seconds(task, result["seconds"], baseline.NAME, baseline_result.ranking_seconds)


def compare_softmax_throughput(runner: BenchmarkRunner, baseline: ModuleType, installation: Path) -> ComparisonRow:
    baseline_result = baseline.train_transe(
        installation,
        runner.sources[FB5M],
        runner.work_directory,
        dim=50,
        epochs=0.25 if baseline is dglke else 1,
        thread_count=runner.thread_count,
        evaluate=False,
    )
    throughput = measure_throughput(runner.prepare_dataset(FB5M), *SOFTMAX_FLAGS, "--dim", 50, "--epochs", 1)
    task = f"softmax, transe, k=50, {FB5M}"
    return compare_throughput(task, throughput, baseline.NAME, baseline_result.triples_per_second)


def benchmark_bilinear_models(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    if not runner.select_baselines(dglke, biggraph):
        return
    for graph, model_name in product(runner.sources, BILINEAR_MODELS):
        if runner.bilinear_epochs[graph]:
            yield from compare_bilinear_throughput(runner, graph, model_name)


def compare_bilinear_throughput(runner: BenchmarkRunner, graph: str, model_name: str) -> Iterator[ComparisonRow]:
    baseline_epochs = runner.bilinear_epochs[graph]
    epochs = ceil(BILINEAR_EPOCH_FACTOR * baseline_epochs)
    flags = build_flags("--", model=model_name, dim=BILINEAR_DIM, negatives=BILINEAR_NEGATIVE_COUNT, epochs=epochs)
    throughput = measure_throughput(runner.prepare_dataset(graph), *BILINEAR_FLAGS, *flags)
    task = f"{model_name}, k={BILINEAR_DIM}, {BILINEAR_NEGATIVE_COUNT} negatives, {graph}"
    for baseline, installation in runner.select_baselines(dglke, biggraph):
        baseline_result = baseline.train_bilinear(
            installation,
            runner.sources[graph],
            runner.work_directory,
            model_name=model_name,
            dim=BILINEAR_DIM,
            negative_count=BILINEAR_NEGATIVE_COUNT,
            epochs=baseline_epochs,
            thread_count=runner.thread_count,
        )
        yield compare_throughput(task, throughput, baseline.NAME, baseline_result.triples_per_second)


def benchmark_models(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    if pykeen not in runner.installations or FB15K not in runner.sources:
        return
    for model_name, dim in PYKEEN_CASES:
        is_transh = model_name == "transh"
        baseline_result = pykeen.train_model(
            runner.installations[pykeen],
            runner.sources[FB15K],
            runner.work_directory,
            model_name=model_name,
            dim=dim,
            batch_size=PYKEEN_BATCH_SIZE,
            optimizer="sgd",
            learning_rate=0.01,
            epochs=1 if is_transh else 0.05,
            test_limit=PYKEEN_TEST_LIMIT,
        )
        assert baseline_result.ranking_seconds is not None, "the test split is empty"
        flags = build_flags("--", model=model_name, loss="margin", dim=dim, rate=0.001)
        flags += ["--epochs", 40] if is_transh else ["--epochs", 1, "--batch", PYKEEN_BATCH_SIZE]
        flags += ["--unit-entities", "--split", "test", "--limit", PYKEEN_TEST_LIMIT]
        result = measure_training(runner.prepare_dataset(FB15K), *flags)
        task = f"margin, {model_name}, k={dim}, {FB15K}"
        yield compare_throughput(task, result["triples_per_second"], pykeen.NAME, baseline_result.triples_per_second)
        task = f"ranking {PYKEEN_TEST_LIMIT} triples, {model_name}, k={dim}"
        yield compare_seconds(task, result["seconds"], pykeen.NAME, baseline_result.ranking_seconds)


def benchmark_quality(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    """Plot MRR against training time, and compare each baseline's best point with bigkge's first that matches it."""
    if FB15K not in runner.sources:
        return
    source = write_sampled_source(runner.sources[FB15K], runner.work_directory / "sample")
    dataset = runner.prepare_dataset(FB15K_SAMPLED, source)
    panels = {}
    for title, measure_curves in [("TransE, k=100", measure_transe_curves), ("ComplEx", measure_complex_curves)]:
        curves = panels[title] = measure_curves(runner, source, dataset)
        for name in [name for name in curves if name != BIGKGE]:
            best = max(curves[name], key=lambda point: point.mrr)
            match = next((point for point in curves[BIGKGE] if point.mrr >= best.mrr), curves[BIGKGE][-1])
            task = f"in the plot, {title}, to an MRR of {match.mrr:.3f} against {best.mrr:.3f}"
            row = compare_seconds(task, match.training_seconds, name, best.training_seconds)
            yield row if match.mrr >= best.mrr else row._replace(speedup="MRR not reached")
    (runner.work_directory / "quality.json").write_text(json.dumps(panels))
    plot_panels(panels, f"FB15k on {runner.thread_count} cores", runner.work_directory / "quality.png")


def measure_curve(dataset: Dataset, epoch_counts: Sequence[int], *flags: object) -> list[QualityPoint]:
    results = [measure_training(dataset, *flags, "--epochs", epochs) for epochs in epoch_counts]
    return [QualityPoint(result["training_seconds"], result["mrr"]) for result in results]


def measure_transe_curves(runner: BenchmarkRunner, source: Path, dataset: Dataset) -> Curves:
    curves = {BIGKGE: measure_curve(dataset, CURVE_EPOCHS, *QUALITY_FLAGS)}
    for baseline, installation in runner.installations.items():
        curves[baseline.NAME] = []
        for epochs in BASELINE_CURVE_EPOCHS[baseline]:
            result = baseline.train_transe(
                installation,
                source,
                runner.work_directory,
                dim=100,
                epochs=epochs,
                thread_count=runner.thread_count,
                evaluate=True,
            )
            curves[baseline.NAME].append(QualityPoint(result.training_seconds, result.mrr))
    return curves


def measure_complex_curves(runner: BenchmarkRunner, source: Path, dataset: Dataset) -> Curves:
    """bigkge uses its defaults, and each baseline its published settings, for one point."""
    curves = {BIGKGE: measure_curve(dataset, COMPLEX_CURVE_EPOCHS, "--model", "complex", "--split", "test")}
    for baseline, installation in runner.select_baselines(dglke, biggraph):
        if epochs := runner.complex_epochs[baseline]:
            result = baseline.train_published_complex(
                installation, source, runner.work_directory, epochs=epochs, thread_count=runner.thread_count
            )
            curves[baseline.NAME] = [QualityPoint(result.training_seconds, result.mrr)]
    return curves


def benchmark_kernel_efficiency(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    if FB5M not in runner.sources:
        return
    dataset = runner.prepare_dataset(FB5M)
    peak = measure_peak_throughput(dataset.entity_count, dataset.relation_count, 50, runner.thread_count)
    result = measure_training(dataset, *PAPER_FLAGS, "--epochs", 5, "--split", "test", "--limit", 15_000)
    baseline_name = "isolated kernel"
    yield compare_throughput("paper-fb5m-transh", result["triples_per_second"], baseline_name, peak.triples_per_second)
    yield compare_throughput(f"ranking, {FB5M}", result["scores_per_second"], baseline_name, peak.scores_per_second)


def benchmark_ranks(runner: BenchmarkRunner) -> Iterator[ComparisonRow]:
    if FB5M not in runner.sources:
        return
    dataset = runner.prepare_dataset(FB5M)
    flags = (*PAPER_FLAGS, "--epochs", 3)
    eight_rank_throughput = measure_throughput(dataset, *flags, world_size=8)
    single_process_throughput = measure_throughput(dataset, *flags)
    yield compare_throughput("8 ranks, shared", eight_rank_throughput, "one process", single_process_throughput)


BENCHMARKS = {
    "prepare": benchmark_preparation,
    "margin": benchmark_margin_loss,
    "softmax": benchmark_softmax_loss,
    "bilinear": benchmark_bilinear_models,
    "models": benchmark_models,
    "quality": benchmark_quality,
    "kernels": benchmark_kernel_efficiency,
    "ranks": benchmark_ranks,
}


def add_bilinear_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "bilinear and quality", "The baselines' epochs. Each may be a fraction, and 0 skips its rows."
    )
    for flag, default, description in (
        ("--fb15k-epochs", 2, "for throughput on FB15k"),
        ("--fb5m-epochs", 0.1, "for throughput at FB5M size"),
        ("--dglke-epochs", dglke.PUBLISHED_EPOCHS, "for DGL-KE's ComplEx MRR"),
        ("--biggraph-epochs", biggraph.PUBLISHED_EPOCHS, "for PyTorch-BigGraph's ComplEx MRR"),
    ):
        group.add_argument(flag, type=float, default=default, metavar="X", help=f"{description} (default: {default})")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--fb15k", type=Path, metavar="SOURCE")
    parser.add_argument("--fb5m", type=Path, metavar="SOURCE")
    add_work_directory_flag(parser)
    for name in BASELINES:
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=Path, metavar="INSTALLATION", help=f"see tools/baselines/{name}.py")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    add_bilinear_flags(parser)
    args = parser.parse_args()

    sources = {FB15K: args.fb15k, FB5M: args.fb5m}
    installations = {module: getattr(args, name) for name, module in BASELINES.items()}
    runner = BenchmarkRunner(
        work_directory=args.work_directory,
        sources={graph: path for graph, path in sources.items() if path},
        installations={module: path for module, path in installations.items() if path},
        thread_count=len(os.sched_getaffinity(0)),
        bilinear_epochs={FB15K: args.fb15k_epochs, FB5M: args.fb5m_epochs},
        complex_epochs={dglke: args.dglke_epochs, biggraph: args.biggraph_epochs},
    )
    args.work_directory.mkdir(parents=True, exist_ok=True)
    rows = (row for name in args.only for row in BENCHMARKS[name](runner))
    with (args.work_directory / "benchmark.md").open("w", buffering=1) as table_file:
        for line in format_table_lines(ComparisonRow._fields, rows):
            print(line, flush=True)
            print(line, file=table_file)


if __name__ == "__main__":
    main()
