"""Runs in PyTorch-BigGraph's own, older interpreter, because its commands have no filtered evaluation.

Arguments: its configuration as JSON, then `import FILE...`, `train FRACTION`, or `evaluate FRACTION` (which trains
first). FRACTION is the share of the training edges to use.
"""

import json
import multiprocessing
import sys
import time
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch
from torchbiggraph.config import parse_config
from torchbiggraph.converters import importers
from torchbiggraph.eval import do_eval_and_report_stats
from torchbiggraph.filtered_eval import FilteredRankingEvaluator
from torchbiggraph.graph_storages import FileEdgeStorage
from torchbiggraph.train_cpu import TrainingCoordinator
from torchbiggraph.util import setup_logging

STARTUP_TIMEOUT_SECONDS = 300

BigGraphConfig = dict[str, Any]


def import_files(config: BigGraphConfig, paths: list[Path]) -> None:
    entities, relations, entity_path, edge_paths, dynamic_relations = importers.parse_config_partial(config)
    reader = importers.TSVEdgelistReader(lhs_col=0, rel_col=1, rhs_col=2)
    start_time = time.perf_counter()
    importers.convert_input_data(
        entities, relations, entity_path, edge_paths, paths, reader, dynamic_relations=dynamic_relations
    )
    print(f"imported in {time.perf_counter() - start_time} s")


def initialize_worker(startup_barrier: Barrier) -> None:
    # The first optimizer step triggers slow lazy imports in PyTorch.
    torch.optim.Adagrad([torch.zeros(1, requires_grad=True)]).step()
    startup_barrier.wait()


def write_edge_sample(source_path: str, sample_path: str, fraction: float) -> None:
    edges = FileEdgeStorage(source_path).load_edges(0, 0)
    indices = torch.randperm(len(edges))[: round(fraction * len(edges))]
    sample_storage = FileEdgeStorage(sample_path)
    sample_storage.prepare()
    sample_storage.save_edges(0, 0, edges[indices])


def train_model(config: BigGraphConfig, edge_fraction: float) -> None:
    edge_path = config["edge_paths"][0]
    if edge_fraction < 1:
        sample_path = str(Path(config["checkpoint_path"]) / "sampled-edges")
        write_edge_sample(edge_path, sample_path, edge_fraction)
        edge_path = sample_path

    # Without the barrier, the first epoch's time would include the startup of the workers.
    process_count = config["workers"] + 1
    startup_barrier = multiprocessing.get_context("spawn").Barrier(process_count, timeout=STARTUP_TIMEOUT_SECONDS)
    schema = parse_config(config | {"edge_paths": [edge_path]})
    coordinator = TrainingCoordinator(schema, subprocess_init=partial(initialize_worker, startup_barrier))
    startup_barrier.wait()
    coordinator.train()
    coordinator.close()


def evaluate_model(config: BigGraphConfig) -> None:
    overrides = {
        "edge_paths": config["edge_paths"][-1:],
        "relations": [relation | {"all_negs": True} for relation in config["relations"]],
        "num_uniform_negs": 0,
    }
    schema = parse_config(config | overrides)
    evaluator = FilteredRankingEvaluator(schema, config["edge_paths"])
    start_time = time.perf_counter()
    reports = list(do_eval_and_report_stats(schema, evaluator=evaluator))
    _, _, overall_stats = reports[-1]
    print(f"filtered MRR {overall_stats.metrics['mrr']}, ranked in {time.perf_counter() - start_time} s")


def main() -> None:
    config_json, task, *arguments = sys.argv[1:]
    config = json.loads(config_json)
    setup_logging()
    if task == "import":
        import_files(config, [Path(path) for path in arguments])
        return
    train_model(config, edge_fraction=float(arguments[0]))
    if task == "evaluate":
        evaluate_model(config)


if __name__ == "__main__":
    main()
