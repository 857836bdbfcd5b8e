"""DGL-KE: TransE with L2 distance, ComplEx and DistMult. Its `hidden_dim` counts floats, as `dim` does.

`installation` is the Python environment that contains it.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tools.baselines.inputs import (
    create_temporary_directory,
    decompress_splits,
    encode_graph,
    get_cached_inputs,
    write_id_table,
)
from tools.baselines.results import BaselineResult, parse_number, parse_numbers
from tools.commands import build_flags, run_process
from tools.tsv_files import SPLITS

NAME = "DGL-KE"
BATCH_SIZE = 1024
# The settings for FB15k on CPUs in the project's examples/fb15k/multi_cpu.sh.
BILINEAR_OPTIONS = {
    "complex": {"model_name": "ComplEx", "gamma": 143, "lr": 0.1, "regularization_coef": 2e-6},
    "distmult": {"model_name": "DistMult", "gamma": 143, "lr": 0.08},
}
PUBLISHED_SIZE_OPTIONS = {"hidden_dim": 400, "neg_sample_size": 200}
PUBLISHED_BATCH_SIZE = 1000
PUBLISHED_EPOCHS = 20.7  # 1,000 steps in each of 10 processes
# Without OMP_NUM_THREADS, its samplers start threads that compete with the training processes for cores.
ENVIRONMENT = os.environ | {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": "1"}
IMPORT_SCRIPT = """
import sys, time
from dglke.dataloader import get_dataset
start_time = time.perf_counter()
get_dataset(sys.argv[1], "graph", "raw_udd_hrt", "\\t", sys.argv[2:])
print("imported in", time.perf_counter() - start_time, "s")
"""


def measure_import_seconds(installation: Path, source: Path, work_directory: Path) -> float:
    interpreter = installation / "bin" / "python"
    with decompress_splits(source, work_directory) as paths:
        output = run_process(interpreter, "-c", IMPORT_SCRIPT, paths[0].parent, *SPLITS, environment=ENVIRONMENT)
    return parse_number("imported in # s", output)


def train_transe(
    installation: Path,
    source: Path,
    work_directory: Path,
    *,
    dim: int,
    epochs: float,
    thread_count: int,
    evaluate: bool,
) -> BaselineResult:
    options = {
        "model_name": "TransE_l2",
        "hidden_dim": dim,
        "neg_sample_size": 128,
        "gamma": 10,
        "lr": 0.25,
        "regularization_coef": 1e-9,
    }
    return _train_model(installation, source, work_directory, options, BATCH_SIZE, epochs, thread_count, evaluate)


def train_bilinear(
    installation: Path,
    source: Path,
    work_directory: Path,
    *,
    model_name: str,
    dim: int,
    negative_count: int,
    epochs: float,
    thread_count: int,
) -> BaselineResult:
    options = BILINEAR_OPTIONS[model_name] | {"hidden_dim": dim, "neg_sample_size": negative_count}
    return _train_model(installation, source, work_directory, options, BATCH_SIZE, epochs, thread_count, evaluate=False)


def train_published_complex(
    installation: Path, source: Path, work_directory: Path, *, epochs: float, thread_count: int
) -> BaselineResult:
    options = BILINEAR_OPTIONS["complex"] | PUBLISHED_SIZE_OPTIONS
    return _train_model(
        installation, source, work_directory, options, PUBLISHED_BATCH_SIZE, epochs, thread_count, evaluate=True
    )


def _train_model(
    installation: Path,
    source: Path,
    work_directory: Path,
    options: Mapping[str, object],
    batch_size: int,
    epochs: float,
    thread_count: int,
    evaluate: bool,
) -> BaselineResult:
    """Train with `thread_count` single-threaded processes. `epochs` may be a fraction."""
    input_directory = get_cached_inputs(source, work_directory, "dglke", partial(_convert_source, source))
    train_count = int((input_directory / "train-count").read_text())
    triples_per_step = batch_size * thread_count
    step_count = max(1, round(epochs * train_count / triples_per_step))
    with create_temporary_directory(work_directory) as output_directory:
        flags = build_flags(
            "--",
            **options,
            batch_size=batch_size,
            max_step=step_count,
            num_proc=thread_count,
            num_thread=1,
            batch_size_eval=16,
            save_path=output_directory,
            # The name of a built-in dataset would trigger a download.
            dataset="graph",
            data_path=input_directory,
            format="udd_hrt",
        )
        flags += ["--data_files", "entities", "relations", *SPLITS, "--neg_adversarial_sampling", "--no_save_emb"]
        if evaluate:
            flags.append("--test")
        output = run_process(installation / "bin" / "dglke_train", *flags, environment=ENVIRONMENT)
    # The exit status is 0 even if a process fails, so require a time from every process.
    process_seconds = parse_numbers(r"proc \d+ takes # seconds", output, thread_count)
    return BaselineResult(
        training_seconds=max(process_seconds),
        triple_count=step_count * triples_per_step,
        mrr=parse_number("Test average MRR ?: #", output) if evaluate else None,
        ranking_seconds=parse_number("testing takes # s", output) if evaluate else None,
    )


def _convert_source(source: Path, input_directory: Path) -> None:
    graph = encode_graph(source)
    # The trainer only counts the lines of these two files.
    write_id_table(input_directory / "entities", pa.table({"id": np.arange(len(graph.entity_names))}))
    write_id_table(input_directory / "relations", pa.table({"id": np.arange(len(graph.relation_names))}))
    for split, table in graph.splits.items():
        write_id_table(input_directory / split, table)
    (input_directory / "train-count").write_text(str(len(graph.splits["train"])))
