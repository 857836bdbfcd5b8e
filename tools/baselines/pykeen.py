"""PyKEEN: margin loss with one negative per triple.

`installation` is the Python environment that contains it.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

from tools.baselines.inputs import decompress_splits, encode_graph, get_cached_inputs
from tools.baselines.results import BaselineResult, parse_number
from tools.commands import run_process

NAME = "PyKEEN"
DRIVER_PATH = Path(__file__).with_name("pykeen_driver.py")


def measure_import_seconds(installation: Path, source: Path, work_directory: Path) -> float:
    with decompress_splits(source, work_directory) as paths:
        output = _run_driver(installation, "import", *paths)
    return parse_number("imported in # s", output)


def train_model(installation: Path, source: Path, work_directory: Path, **settings: object) -> BaselineResult:
    """`settings` are the keyword arguments of the driver's `train_model`."""
    input_directory = get_cached_inputs(source, work_directory, "pykeen", partial(_convert_source, source))
    output = _run_driver(installation, "train", input_directory, json.dumps(settings))
    return BaselineResult(**json.loads(output.splitlines()[-1]))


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
    """Train with the best of four pairs of batch size and learning rate on FB15k's valid split.

    torch uses every core, regardless of `thread_count`.
    """
    return train_model(
        installation,
        source,
        work_directory,
        model_name="transe",
        dim=dim,
        batch_size=8192,
        optimizer="adam",
        learning_rate=0.003,
        epochs=epochs,
        test_limit=None if evaluate else 0,
    )


def _convert_source(source: Path, input_directory: Path) -> None:
    for split, table in encode_graph(source).splits.items():
        triples = np.stack([column.to_numpy() for column in table.columns], axis=1)
        np.save(input_directory / f"{split}.npy", triples)


def _run_driver(installation: Path, *arguments: object) -> str:
    # -P keeps this directory off sys.path, where this module would shadow the pykeen package.
    return run_process(installation / "bin" / "python", "-P", DRIVER_PATH, *arguments)
