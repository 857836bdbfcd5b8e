"""Time `predict`, `score` and ranking with a warm page cache. Each part prints its figures as a line of JSON.

python -m tools.benchmark_inference RUN [--parts predict score queries scans]

predict: a first query from the command line, and later ones from Python.
score: the command, on uniformly random triples.
queries: `predict --queries` beside `evaluate` on the same queries, as whole commands, also with observed candidates.
scans: the same two without their start-up, for each model with a fused comparator.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# A child's peak RSS starts at its parent's, so only the worker processes may trigger these imports.
lazy import numpy as np
lazy import pyarrow as pa

from tools.arguments import create_parser
lazy import bigkge
lazy from bigkge.evaluation.link_prediction import sample_split
lazy from bigkge.inference.stored_model import StoredModel
lazy from bigkge.utils.table_writers import write_tables
lazy from tools.scan_rates import list_queries, measure_scan_rates

# Each count includes one warm-up query.
COMMAND_QUERY_COUNT = 4
CALL_QUERY_COUNT = 21

FUSED_COMPARATORS = [
    *(f"{name}:{distance}" for name in ("transe", "transh", "rotate", "pairre") for distance in ("l2", "l1")),
    "complex:l2",
    "distmult:l2",
]


class TailQuery(NamedTuple):
    head: str
    relation: str


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_gigabytes: float = 0.0


def measure_command(*arguments: object) -> ResourceUsage:
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "bigkge", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        sys.exit(f"bigkge {arguments[0]} exited with status {process.returncode}")
    return ResourceUsage(
        wall_seconds=time.perf_counter() - start_time,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_gigabytes=usage.ru_maxrss * 1024 / 1e9,
    )


def write_random_triples(run_path: Path, output_path: Path, triple_count: int) -> tuple[list[TailQuery], float]:
    """Write uniformly random triples, the worst case for caches. Return some queries and the entity table's GB."""
    model = bigkge.load(run_path)
    rng = np.random.default_rng(0)
    vocabularies = {"head": model.entities, "relation": model.relations, "tail": model.entities}
    columns = {role: names.take(rng.integers(len(names), size=triple_count)) for role, names in vocabularies.items()}
    table = pa.table(columns)
    write_tables([table], output_path)
    queries = [TailQuery(row["head"], row["relation"]) for row in table.slice(0, CALL_QUERY_COUNT).to_pylist()]
    table_gigabytes = len(model.entities) * model.dim * np.float32().nbytes / 1e9
    return queries, table_gigabytes


def measure_predict_commands(run_path: Path, queries: list[TailQuery]) -> list[ResourceUsage]:
    usages = [
        measure_command("predict", run_path, f"--head={query.head}", f"--relation={query.relation}")
        for query in queries
    ]
    return usages[1:]


def measure_predict_calls(run_path: Path, queries: list[TailQuery]) -> list[ResourceUsage]:
    model = bigkge.load(run_path)
    usages = []
    for query in queries:
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        model.predict(query.head, query.relation)
        usages.append(ResourceUsage(time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return usages[1:]


def write_query_file(run_path: Path, output_path: Path, query_count: int) -> None:
    """Write the queries that `evaluate --limit` ranks."""
    model = StoredModel(run_path)
    queries = list_queries(model, sample_split(model.dataset, "test", query_count // 2))
    rows = [
        {role: name or "?" for role, name in zip(("head", "relation", "tail"), query, strict=True)} for query in queries
    ]
    write_tables([pa.Table.from_pylist(rows)], output_path)


def measure_scans_in_worker(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    return measure_scan_rates(args.run_path, args.comparators, args.queries, args.threads)


def call_in_worker[Result](function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def print_metrics(title: str, metrics: dict[str, float]) -> None:
    print(json.dumps({"part": title} | {name: round(value, 3) for name, value in metrics.items()}), flush=True)


def benchmark_predict(args: argparse.Namespace, directory: Path) -> None:
    queries, _ = call_in_worker(write_random_triples, args.run_path, directory / "triples.tsv", CALL_QUERY_COUNT)
    command_usages = measure_predict_commands(args.run_path, queries[:COMMAND_QUERY_COUNT])
    call_usages = call_in_worker(measure_predict_calls, args.run_path, queries)
    metrics = {
        "first_predict_s": statistics.median(usage.wall_seconds for usage in command_usages),
        "first_predict_cpu_s": statistics.median(usage.cpu_seconds for usage in command_usages),
        "later_predict_s": statistics.median(usage.wall_seconds for usage in call_usages),
        "later_predict_cpu_s": statistics.median(usage.cpu_seconds for usage in call_usages),
    }
    print_metrics("predict", metrics)


def benchmark_score(args: argparse.Namespace, directory: Path) -> None:
    triples_path = directory / "triples.tsv"
    _, table_gigabytes = call_in_worker(write_random_triples, args.run_path, triples_path, args.triples)
    usage = measure_command("score", args.run_path, triples_path, "--out", directory / "scores.tsv")
    metrics = {
        "score_triples_per_s": args.triples / usage.wall_seconds,  # includes startup
        "score_cpu_s": usage.cpu_seconds,
        "score_peak_gb": usage.peak_gigabytes,
        "table_gb": table_gigabytes,
    }
    print_metrics("score", metrics)


def benchmark_queries(args: argparse.Namespace, directory: Path) -> None:
    query_path = directory / "queries.tsv"
    call_in_worker(write_query_file, args.run_path, query_path, args.queries)
    arguments_by_command: dict[str, list[Any]] = {
        "predict": ["--queries", query_path, "--out", directory / "answers.tsv"],
        "evaluate": ["--limit", args.queries // 2, "--device=cpu"],
    }
    for command, arguments in arguments_by_command.items():
        measure_command(command, args.run_path, *arguments)  # compiles the scan
        for flags in ([], ["--candidates=observed"]):
            usage = measure_command(command, args.run_path, *arguments, *flags)
            print_metrics(" ".join([command, *flags]), usage._asdict())


def benchmark_scans(args: argparse.Namespace, _: Path) -> None:
    for comparator, rates in call_in_worker(measure_scans_in_worker, args).items():
        print_metrics(comparator, rates | {"predict_to_ranking": rates["predict_g_per_s"] / rates["ranking_g_per_s"]})


PARTS = {"predict": benchmark_predict, "score": benchmark_score, "queries": benchmark_queries, "scans": benchmark_scans}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run_path", type=Path, metavar="RUN")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument(
        "--triples", type=int, default=20_000_000, metavar="N", help="number of triples to score (default: 20 million)"
    )
    parser.add_argument("--queries", type=int, default=1000, metavar="N", help="number of queries (default: 1,000)")
    parser.add_argument("--comparators", nargs="+", default=FUSED_COMPARATORS, metavar="MODEL:DISTANCE")
    parser.add_argument("--threads", type=int, metavar="T", help="number of threads in the part `scans`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for part in args.parts:
            PARTS[part](args, Path(directory))


if __name__ == "__main__":
    main()
