"""Reproduce the tables of Wang et al. (2014), and print bigkge's results beside the paper's as Markdown.

    python -m tools.paper_tables --data-directory DIRECTORY --work-directory DIRECTORY [--only TABLE ...]

The data directory contains the sources wn18, fb15k, wn11 and fb13. Results are cached in the work directory, so
repeating the command resumes it. `paper_tables.toml` has the paper's results and the training flags of each row.
"""

import json
import tomllib
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from bigkge.graph.dataset import CATEGORIES
from bigkge.storage.run_directory import open_snapshot
from bigkge.storage.table_io import create_model_from_snapshot
from tools.arguments import add_work_directory_flag, create_parser
from tools.commands import run_bigkge, run_bigkge_json
from tools.markdown_tables import print_table
from tools.timing import measure_seconds

PAPER = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
SIDES = ("head", "tail")
GENERIC_MODEL_TEST_LIMIT = 2000  # test triples to rank for a model without a fast scan kernel


@dataclass(frozen=True)
class ExperimentRunner:
    data_directory: Path
    work_directory: Path

    def get_result(self, command: str, graph: str, row_name: str) -> dict[str, Any]:
        """Return the report of `command` (`evaluate` or `classify`), training the row's model unless it is cached."""
        flags = get_train_flags(command, graph, row_name)
        run_path = self.work_directory / "_".join([graph, *(flag.lstrip("-") for flag in flags)])
        result_path = self.work_directory / f"{run_path.name}.{command}.json"
        if not result_path.exists():
            result = run_experiment(command, self.data_directory / graph, run_path, flags)
            result_path.write_text(json.dumps(result))
        return json.loads(result_path.read_text())


def get_train_flags(command: str, graph: str, row_name: str) -> list[str]:
    templates = PAPER["flags"] | PAPER["flags"].get(graph, {})
    preset_suffix = "-classify" if command == "classify" and graph == "fb15k" else ""
    return templates[row_name].format(graph=graph, suffix=preset_suffix).split()


def run_experiment(command: str, source: Path, run_path: Path, flags: list[str]) -> dict[str, Any]:
    """Return the report of `command`, with the duration of `train`, the parameter count and the training config."""
    seconds = measure_seconds(run_bigkge, "train", "--data", source, "--out", run_path, "--no-evaluate", *flags)
    snapshot = open_snapshot(run_path)
    model = create_model_from_snapshot(snapshot)
    relation_arrays = [f"relation_{name}" for name in model.relation_parameters | model.shared_parameters]
    parameter_count = sum(prod(snapshot.arrays[name].shape) for name in ["entity_embedding", *relation_arrays])
    is_limited = command == "evaluate" and model.comparator is None
    limit_flags = ["--limit", GENERIC_MODEL_TEST_LIMIT] if is_limited else []
    report = run_bigkge_json(command, run_path, *limit_flags)
    return report | {"seconds": seconds, "parameters": parameter_count, "recipe": snapshot.config.to_dict()}


def print_link_prediction_tables(runner: ExperimentRunner) -> None:
    for graph, paper_rows in PAPER["link_prediction"].items():
        rows = []
        for row_name, (raw_rank, filtered_rank, raw_hits, filtered_hits) in paper_rows.items():
            result = runner.get_result("evaluate", graph, row_name)
            raw = result["raw"]
            filtered = result["filtered"]
            rows.append(
                [
                    row_name,
                    f"{raw['mr']:.0f} / {filtered['mr']:.0f}",
                    f"{raw_rank} / {filtered_rank}",
                    f"{100 * raw['hits@10']:.1f} / {100 * filtered['hits@10']:.1f}",
                    f"{raw_hits} / {filtered_hits}",
                    *format_cost_cells(result),
                ]
            )
        print_table((graph, "mean rank", "paper", "Hits@10", "paper", "parameters", "time"), rows)


def print_category_table(runner: ExperimentRunner) -> None:
    rows = []
    for row_name, paper_hits in PAPER["categories"].items():
        reports = runner.get_result("evaluate", "fb15k", row_name)["categories"]
        for side in SIDES:
            hits = [get_hits_percentage(reports[category], side) for category in CATEGORIES]
            rows.append([row_name, side, *format_comparison_cells(hits, paper_hits[side])])
    print_table(("fb15k", "side", *CATEGORIES), rows)


def print_relation_table(runner: ExperimentRunner) -> None:
    results = [runner.get_result("evaluate", "fb15k", row_name) for row_name in ("TransE unif", "TransH bern")]
    rows = []
    for relation, paper_hits in PAPER["relations"].items():
        reports = [result["relations"][relation] for result in results]
        hits = [get_hits_percentage(report, side) for side in SIDES for report in reports]
        triple_count = reports[0]["queries"] // len(SIDES)
        rows.append([f"`{relation}`", triple_count, *format_comparison_cells(hits, paper_hits)])
    hits_columns = [f"{side}, {model_name}" for side in SIDES for model_name in ("TransE", "TransH")]
    print_table(("fb15k", "triples", *hits_columns), rows)


def print_classification_table(runner: ExperimentRunner) -> None:
    rows = []
    for graph, paper_rows in PAPER["classification"].items():
        for row_name, paper_accuracy in paper_rows.items():
            result = runner.get_result("classify", graph, row_name)
            accuracy = f"{100 * result['accuracy']:.1f}"
            rows.append([graph, row_name, accuracy, paper_accuracy, *format_cost_cells(result)])
    print_table(("graph", "model", "accuracy", "paper", "parameters", "time"), rows)


def get_hits_percentage(report: dict[str, Any], side: str) -> float:
    return 100 * report[side]["filtered"]["hits@10"]


def format_comparison_cells(values: list[float], paper_values: list[float]) -> list[str]:
    return [f"{value:.1f} ({paper_value})" for value, paper_value in zip(values, paper_values, strict=True)]


def format_cost_cells(result: dict[str, Any]) -> list[str]:
    return [f"{result['parameters'] / 1e6:.2f} M", f"{result['seconds']:.0f} s"]


TABLE_PRINTERS = {
    "link_prediction": print_link_prediction_tables,
    "categories": print_category_table,
    "relations": print_relation_table,
    "classification": print_classification_table,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--data-directory", type=Path, required=True, metavar="DIRECTORY")
    add_work_directory_flag(parser)
    parser.add_argument("--only", nargs="+", choices=TABLE_PRINTERS, default=list(TABLE_PRINTERS))
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    runner = ExperimentRunner(args.data_directory, args.work_directory)
    for table_name in args.only:
        TABLE_PRINTERS[table_name](runner)


if __name__ == "__main__":
    main()
