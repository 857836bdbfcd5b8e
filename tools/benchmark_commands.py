"""Time every command and Python call on graphs of several shapes, and compare each time with a lower bound.

    python -m tools.benchmark_commands --work-directory DIRECTORY [--hetionet FILE] [--models MODEL ...]

It prints a Markdown table of seconds, with the lower bounds in parentheses. A lower bound is the time to start Python
and import the library that the step needs, plus its reading, arithmetic and writing at the measured rates of pyarrow,
torch and the disk. Kernels are compiled before timing.
"""

import json
import random
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pyarrow.compute as pc
import torch

import bigkge
from bigkge.evaluation.link_prediction import get_final_sample_size
from bigkge.graph.dataset import Dataset
from bigkge.models.registry import MODELS
from bigkge.training.defaults import resolve_dataset_config
from bigkge.utils.atomic_write import fsync_path
from bigkge.utils.parallel import get_thread_count
from tools.arguments import add_work_directory_flag, create_parser
from tools.baselines.inputs import encode_graph
from tools.commands import build_flags, build_torchrun_arguments, run_process
from tools.markdown_tables import print_table
from tools.timing import measure_seconds, time_call
from tools.tsv_files import NamedTriple, read_triples, write_rows, write_source

EPOCHS = 2
NEGATIVE_COUNT = 64
TEST_LIMIT = 1000
QUERY_COUNT = 1000
BYTES_PER_VALUE = 4
MATMUL_SIZE = 2048
MIN_DISPLAYED_SECONDS = 0.001
HELD_OUT_FRACTION = 0.025  # of Hetionet, for each of valid and test
REQUIRED_STEPS = ("prepare", "train", "classify")  # the other steps read their outputs


class GraphShape(NamedTuple):
    graph_options: dict[str, int] | None  # the flags of tools.synth_graph, or None for Hetionet
    dim: int = 64


MEDIUM_GRAPH = {"entities": 100_000, "relations": 500, "triples": 1_000_000}
SHAPES = {
    "tiny": GraphShape({"entities": 200, "relations": 10, "triples": 3000}),
    "medium": GraphShape(MEDIUM_GRAPH),
    "Hetionet": GraphShape(None),
    "FB5M size": GraphShape({}),
    "dim 6": GraphShape(MEDIUM_GRAPH, dim=6),
    "dim 200": GraphShape(MEDIUM_GRAPH, dim=200),
    "dim 1,000": GraphShape(MEDIUM_GRAPH, dim=1000),
    "one relation": GraphShape(MEDIUM_GRAPH | {"relations": 1}),
    "20,000 relations": GraphShape(MEDIUM_GRAPH | {"relations": 20_000}),
    "dense": GraphShape({"entities": 2000, "relations": 50, "triples": 1_000_000}),
    "long names": GraphShape(MEDIUM_GRAPH | {"padding": 200}),
}


class HardwareCosts(NamedTuple):
    """Seconds per unit of work on this machine."""

    multiply_add: float
    memory_read_byte: float
    disk_write_byte: float
    pyarrow_startup: float
    torch_startup: float
    torchrun_startup: float


class GraphCosts(NamedTuple):
    """The minimum seconds for each operation on one graph."""

    parse_source: float
    read_table: float
    write_table: float
    rank_query: float
    rank_test_sample: float
    rank_valid_sample: float
    score_train_split: float
    train_and_save: float
    search_relation: float


class Command(NamedTuple):
    arguments: list[object]  # the arguments of `python`
    lower_bound: float


class Timing(NamedTuple):
    seconds: float
    lower_bound: float


def measure_hardware_costs(work_directory: Path) -> HardwareCosts:
    matrix = torch.rand(MATMUL_SIZE, MATMUL_SIZE)
    buffer = torch.rand(1 << 27)
    buffer_path = work_directory / "disk-benchmark.bin"

    def write_buffer() -> None:
        buffer.numpy().tofile(buffer_path)
        fsync_path(buffer_path)

    def measure_startup(*arguments: object) -> float:
        return min(measure_seconds(run_process, sys.executable, *arguments) for _ in range(2))

    matmul_seconds = min(measure_seconds(matrix.matmul, matrix) for _ in range(3))
    read_seconds = min(measure_seconds(buffer.sum) for _ in range(3))
    write_seconds = measure_seconds(write_buffer)
    buffer_path.unlink()
    torchrun_arguments = [*build_torchrun_arguments(2), "--no-python", sys.executable]
    return HardwareCosts(
        multiply_add=matmul_seconds / MATMUL_SIZE**3,
        memory_read_byte=read_seconds / buffer.nbytes,
        disk_write_byte=write_seconds / buffer.nbytes,
        pyarrow_startup=measure_startup("-c", "import pyarrow.parquet"),
        torch_startup=measure_startup("-c", "import torch"),
        torchrun_startup=measure_startup(*torchrun_arguments, "-c", "import torch"),
    )


def estimate_graph_costs(source: Path, model_name: str, dim: int, relation: str, hardware: HardwareCosts) -> GraphCosts:
    graph, parse_seconds = time_call(encode_graph, source)
    entity_count = len(graph.entity_names)
    train_count = len(graph.splits["train"])
    test_sample_size = min(len(graph.splits["test"]), TEST_LIMIT)
    model = MODELS[model_name]("l2", dim)
    max_valid_sample_size = get_final_sample_size(model, entity_count, get_thread_count())
    valid_sample_size = min(len(graph.splits["valid"]), max_valid_sample_size)

    train = graph.splits["train"]
    relation_triples = train.filter(pc.field("relation") == pc.index(graph.relation_names, relation).as_py())
    candidate_count = len(relation_triples["head"].unique()) * len(relation_triples["tail"].unique())

    row_bytes = dim * BYTES_PER_VALUE
    write_seconds = entity_count * row_bytes * hardware.disk_write_byte
    query_seconds = entity_count * dim * hardware.multiply_add
    # Each negative is multiplied with the query, and with TransH's normal: once forward, and twice backward.
    multiply_adds_per_triple = 3 * model.vectors_per_relation * dim * NEGATIVE_COUNT
    training_seconds = EPOCHS * train_count * multiply_adds_per_triple * hardware.multiply_add
    return GraphCosts(
        parse_source=parse_seconds,
        read_table=entity_count * row_bytes * hardware.memory_read_byte,
        write_table=write_seconds,
        rank_query=query_seconds,
        rank_test_sample=2 * test_sample_size * query_seconds,
        rank_valid_sample=2 * valid_sample_size * query_seconds,
        score_train_split=train_count * 2 * row_bytes * hardware.memory_read_byte,
        train_and_save=training_seconds + 2 * write_seconds,
        search_relation=candidate_count * dim * hardware.multiply_add,
    )


def generate_source(graph_options: dict[str, int], work_directory: Path) -> Path:
    """Return the source directory of the synthetic graph, writing it unless it exists."""
    source = work_directory / "-".join(["graph", *(f"{name}-{value}" for name, value in graph_options.items())])
    if not source.exists():
        run_process(sys.executable, "-m", "tools.synth_graph", source, *build_flags("--", **graph_options))
    return source


def split_hetionet(path: Path, work_directory: Path) -> Path:
    triples = read_triples(path)
    random.Random(0).shuffle(triples)
    size = int(HELD_OUT_FRACTION * len(triples))
    valid, test, train = triples[:size], triples[size : 2 * size], triples[2 * size :]
    return write_source(work_directory / "hetionet", train=train, valid=valid, test=test)


class ShapeBenchmark:
    """Times the commands and Python calls for one model on one graph."""

    def __init__(self, source: Path, model_name: str, dim: int, work_directory: Path, hardware: HardwareCosts) -> None:
        self._hardware = hardware
        self._source = source
        with (source / "train.tsv").open() as lines:
            self._triples = [NamedTriple(*line.rstrip("\n").split("\t")) for line in islice(lines, QUERY_COUNT)]
        # The rarest of these relations: at FB5M size, a search of the most frequent one takes hours.
        self._relation, _ = Counter(triple.relation for triple in self._triples).most_common()[-1]
        self._costs = estimate_graph_costs(source, model_name, dim, self._relation, hardware)
        self._overrides: dict[str, Any] = {
            "model": model_name,
            "dim": dim,
            "negatives": NEGATIVE_COUNT,
            "epochs": EPOCHS,
        }
        self._output_directory = work_directory / "outputs"
        self._dataset_path = self._output_directory / "dataset"
        self._run_path = self._output_directory / "run"

    def measure_steps(self, requested_steps: list[str] | None) -> dict[str, Timing]:
        """Time `requested_steps`, or every step if it is None."""
        shutil.rmtree(self._output_directory, ignore_errors=True)
        timings = {}
        for step, command in self._build_commands().items():
            if requested_steps is None or step in (*REQUIRED_STEPS, *requested_steps):
                seconds = measure_seconds(run_process, sys.executable, *command.arguments)
                timings[step] = Timing(seconds, command.lower_bound)
            if step == "prepare":
                self._compile_kernels()
        if requested_steps is None or "python" in requested_steps:
            timings |= self._measure_python_calls()
        shutil.rmtree(self._output_directory)
        return timings

    def _compile_kernels(self) -> None:
        config = resolve_dataset_config(self._overrides, Dataset(self._dataset_path))
        model = bigkge.fit("example", **config.to_dict())
        with (
            patch("bigkge.inference.shortlist.MIN_KERNEL_VALUES", 0),
            patch("bigkge.inference.top_k.MIN_SHORTLIST_VALUES", 0),
        ):
            list(model.predict_batches([(name, "in_region", None) for name in model.entities.to_pylist()]))

    def _build_commands(self) -> dict[str, Command]:
        """Write the input files of the commands, and return the commands in execution order."""
        costs = self._costs
        directory = self._output_directory
        run_path = self._run_path
        triples = self._triples
        queries = [triple._replace(tail="?") for triple in triples]
        new_triples = [triple._replace(head=f"new {triple.head}") for triple in triples]
        text_scores = [(*triple, i % 7) for i, triple in enumerate(triples)]
        queries_path = write_rows(directory / "queries.tsv", queries)
        new_triples_path = write_rows(directory / "new-triples.tsv", new_triples)
        text_scores_path = write_rows(directory / "text-scores.tsv", text_scores)
        grid_path = directory / "grid.toml"
        grid_path.write_text("rate = [0.03]\n")

        def build_command(work_seconds: float, *arguments: object) -> Command:
            return Command(["-m", "bigkge", *arguments], self._hardware.torch_startup + work_seconds)

        def build_torchless_command(work_seconds: float, *arguments: object) -> Command:
            return Command(["-m", "bigkge", *arguments], self._hardware.pyarrow_startup + work_seconds)

        def build_torchrun_command(work_seconds: float, name: object, *arguments: object) -> Command:
            launcher = [*build_torchrun_arguments(2), "-m", f"bigkge.{name}"]
            return Command([*launcher, *arguments], self._hardware.torchrun_startup + work_seconds)

        training_flags = ["--data", self._dataset_path, *build_flags("--", **self._overrides)]
        train_arguments = ["train", *training_flags, "--no-evaluate", "--out"]
        evaluate_arguments = ["evaluate", run_path, "--limit", TEST_LIMIT]
        export_arguments = ["export", run_path, "--out"]
        predict_arguments = ["predict", run_path, "--head", triples[0].head, "--relation", triples[0].relation]
        query_file_arguments = ["predict", run_path, "--queries", queries_path, "--out", directory / "predictions.tsv"]
        score_arguments = ["score", run_path, self._source / "train.tsv", "--out", directory / "scores.tsv"]
        extend_arguments = ["extend", run_path, "--data", new_triples_path, "--out", directory / "extended"]
        extract_arguments = ["extract", run_path, "--text-scores", text_scores_path, "--out", directory / "facts"]
        discover_arguments = ["discover", run_path, "--relation", self._relation, "--out", directory / "missing.tsv"]
        init_arguments = [*train_arguments, directory / "updated", "--init", run_path]
        tune_arguments = ["tune", *training_flags, "--grid", grid_path, "--out", directory / "search"]
        evaluate_seconds = costs.read_table + costs.rank_test_sample
        query_file_seconds = costs.read_table + len(queries) * costs.rank_query
        return {
            "prepare": build_torchless_command(
                costs.parse_source, "prepare", self._source, "--out", self._dataset_path
            ),
            "train": build_command(costs.train_and_save, *train_arguments, run_path),
            "evaluate": build_command(evaluate_seconds, *evaluate_arguments),
            "export": build_command(costs.write_table, *export_arguments, directory / "one-rank.zarr"),
            "export to Parquet": build_torchless_command(
                costs.write_table, *export_arguments, directory / "vectors.parquet"
            ),
            "predict": build_torchless_command(costs.read_table, *predict_arguments),
            "predict --queries": build_torchless_command(query_file_seconds, *query_file_arguments),
            "score": build_torchless_command(costs.parse_source + costs.score_train_split, *score_arguments),
            "classify": build_command(costs.write_table, "classify", run_path),
            "discover --relation": build_command(costs.read_table + costs.search_relation, *discover_arguments),
            "train --init": build_command(costs.read_table + costs.train_and_save, *init_arguments),
            "extend": build_command(2 * costs.write_table, *extend_arguments),
            "extract": build_command(0, *extract_arguments),
            "tune": build_command(costs.train_and_save + costs.rank_valid_sample, *tune_arguments),
            "train, 2 ranks": build_torchrun_command(costs.train_and_save, *train_arguments, directory / "two-ranks"),
            "evaluate, 2 ranks": build_torchrun_command(evaluate_seconds, *evaluate_arguments),
            "export, 2 ranks": build_torchrun_command(costs.write_table, *export_arguments, directory / "sharded.zarr"),
        }

    def _measure_python_calls(self) -> dict[str, Timing]:
        """Time the Python API in this process, where the imports are complete."""
        head, relation, tail = self._triples[0]
        model, load_seconds = time_call(bigkge.load, self._run_path)
        read_seconds = self._costs.read_table
        timings = {
            "load()": Timing(load_seconds, 0),
            "predict()": Timing(measure_second_call(lambda: model.predict(head, relation)), read_seconds),
            "predict(), a relation": Timing(measure_second_call(lambda: model.predict(head, tail=tail)), 0),
            "neighbours()": Timing(measure_second_call(lambda: model.neighbours(head)), read_seconds),
            "embedding()": Timing(measure_second_call(lambda: model.embedding(tail)), 0),
            "score()": Timing(measure_second_call(lambda: model.score(head, relation, tail)), 0),
            "score(), a list": Timing(measure_second_call(lambda: model.score(self._triples)), 0),
        }
        costs = self._costs
        export_path = self._output_directory / "python.parquet"
        timings |= {
            "evaluate()": Timing(
                measure_seconds(model.evaluate, limit=TEST_LIMIT), read_seconds + costs.rank_test_sample
            ),
            "discover()": Timing(measure_seconds(model.discover, self._relation), read_seconds + costs.search_relation),
            "export()": Timing(measure_seconds(model.export, export_path), costs.write_table),
        }
        fit_seconds = measure_seconds(bigkge.fit, self._dataset_path, evaluate=False, **self._overrides)
        timings["fit()"] = Timing(fit_seconds, costs.train_and_save)
        return timings


def measure_second_call(function: Callable[[], object]) -> float:
    function()
    return measure_seconds(function)


def format_seconds(seconds: float) -> str:
    if seconds < MIN_DISPLAYED_SECONDS:
        return "0"
    return f"{seconds:.0f}" if seconds >= 10 else f"{seconds:.2g}"


def format_timing(timing: Timing) -> str:
    if timing.lower_bound < MIN_DISPLAYED_SECONDS:
        return format_seconds(timing.seconds)
    return f"{format_seconds(timing.seconds)} ({format_seconds(timing.lower_bound)})"


def main() -> None:
    parser = create_parser(__doc__)
    add_work_directory_flag(parser)
    parser.add_argument(
        "--hetionet", type=Path, metavar="FILE", help="its edge list; without it, that shape is skipped"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["transh", "complex"], metavar="MODEL")
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--steps", nargs="+", metavar="STEP", help="rows of the table, or `python` for the API calls")
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    hardware = measure_hardware_costs(args.work_directory)

    columns = {}
    for shape_name, model_name in product(args.only, args.models):
        graph_options, dim = SHAPES[shape_name]
        if graph_options is not None:
            source = generate_source(graph_options, args.work_directory)
        elif args.hetionet:
            source = split_hetionet(args.hetionet, args.work_directory)
        else:
            continue
        timings = ShapeBenchmark(source, model_name, dim, args.work_directory, hardware).measure_steps(args.steps)
        column_name = f"{shape_name}, {model_name}"
        columns[column_name] = {step: format_timing(timing) for step, timing in timings.items()}
        print(column_name, json.dumps(columns[column_name]), file=sys.stderr, flush=True)
    steps = next(iter(columns.values()), {})
    rows = [[f"`{step}`", *(column[step] for column in columns.values())] for step in steps]
    print_table(["", *columns], rows)


if __name__ == "__main__":
    main()
