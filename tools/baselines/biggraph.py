"""PyTorch-BigGraph: TransE with L2 distance, ComplEx and DistMult.

Its `dimension` counts floats, as `dim` does. It scores the negatives on both sides of every triple.
`installation` is the Python environment that contains it.
"""

import json
import shutil
from collections.abc import Mapping
from functools import partial
from math import ceil
from pathlib import Path

from tools.baselines.inputs import create_temporary_directory, decompress_splits, get_cached_inputs
from tools.baselines.results import BaselineResult, parse_number, parse_numbers
from tools.commands import run_process
from tools.tsv_files import SPLITS

NAME = "PyTorch-BigGraph"
DRIVER_PATH = Path(__file__).with_name("biggraph_driver.py")
BATCH_SIZE = 1024
OPERATORS = {"transe": "translation", "complex": "complex_diagonal", "distmult": "diagonal"}
# With the default batch size and batch negatives, these are the project's examples/configs/fb15k_config_cpu.py.
BILINEAR_OPTIONS = {"comparator": "dot", "regularization_coef": 1e-3}
PUBLISHED_SIZE_OPTIONS = {"dimension": 400, "num_uniform_negs": 1000}
PUBLISHED_EPOCHS = 50


def measure_import_seconds(installation: Path, source: Path, work_directory: Path) -> float:
    """Time an import of the three splits, excluding interpreter startup, and cache it for `train_transe`."""
    with create_temporary_directory(work_directory) as input_directory:
        seconds = _import_splits(installation, source, work_directory, input_directory)
        copy_inputs = partial(shutil.copytree, input_directory, dirs_exist_ok=True)
        get_cached_inputs(source, work_directory, "biggraph", copy_inputs)
    return seconds


def train_transe(
    installation: Path, source: Path, work_directory: Path, *, dim: int, epochs: int, thread_count: int, evaluate: bool
) -> BaselineResult:
    options = {"comparator": "l2"} | _get_size_options(dim, negative_count=128)
    return _train_model(installation, source, work_directory, "transe", options, epochs, thread_count, evaluate)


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
    options = BILINEAR_OPTIONS | _get_size_options(dim, negative_count)
    return _train_model(installation, source, work_directory, model_name, options, epochs, thread_count, evaluate=False)


def train_published_complex(
    installation: Path, source: Path, work_directory: Path, *, epochs: float, thread_count: int
) -> BaselineResult:
    options = BILINEAR_OPTIONS | PUBLISHED_SIZE_OPTIONS
    return _train_model(installation, source, work_directory, "complex", options, epochs, thread_count, evaluate=True)


def _get_size_options(dim: int, negative_count: int) -> dict[str, int]:
    return {
        "dimension": dim,
        "batch_size": BATCH_SIZE,
        "num_uniform_negs": negative_count // 2,
        "num_batch_negs": negative_count // 2,
    }


def _train_model(
    installation: Path,
    source: Path,
    work_directory: Path,
    model_name: str,
    options: Mapping[str, object],
    epochs: float,
    thread_count: int,
    evaluate: bool,
) -> BaselineResult:
    """Train with `thread_count` workers. Loading the edges and saving the model, once per epoch, are not timed.

    A fractional `epochs` is rounded up, and each epoch then has a sample of the edges.
    """
    import_splits = partial(_import_splits, installation, source, work_directory)
    input_directory = get_cached_inputs(source, work_directory, "biggraph", import_splits)
    epoch_count = ceil(epochs)
    with create_temporary_directory(work_directory) as checkpoint_directory:
        output = _run_driver(
            installation,
            input_directory,
            "evaluate" if evaluate else "train",
            epochs / epoch_count,
            operator=OPERATORS[model_name],
            checkpoint_path=str(checkpoint_directory),
            num_epochs=epoch_count,
            workers=thread_count,
            global_emb=False,
            loss_fn="softmax",
            lr=0.1,
            # The defaults hold out some training triples, and may delay workers in the first epoch.
            eval_fraction=0,
            hogwild_delay=0,
            **options,
        )
    return BaselineResult(
        training_seconds=sum(parse_numbers(r"Trained \d+ edges in # s", output, epoch_count)),
        triple_count=int(sum(parse_numbers("Trained # edges", output, epoch_count))),
        mrr=parse_number("filtered MRR #", output) if evaluate else None,
        ranking_seconds=parse_number("ranked in # s", output) if evaluate else None,
    )


def _import_splits(installation: Path, source: Path, work_directory: Path, input_directory: Path) -> float:
    with decompress_splits(source, work_directory) as paths:
        output = _run_driver(installation, input_directory, "import", *paths)
    return parse_number("imported in # s", output)


def _run_driver(
    installation: Path, input_directory: Path, *arguments: object, operator: str = "none", **overrides: object
) -> str:
    config = {
        "entity_path": str(input_directory),
        "edge_paths": [str(input_directory / split) for split in SPLITS],
        "entities": {"all": {"num_partitions": 1}},
        "relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": operator}],
        "dynamic_relations": True,
    }
    return run_process(installation / "bin" / "python", DRIVER_PATH, json.dumps(config | overrides), *arguments)
