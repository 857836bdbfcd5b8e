"""Fast-TransX (thunlp/Fast-TransX): margin loss, L1 distance and one filtered negative per triple.

`installation` contains an executable for each model and dimension, such as `transe-50`. It must accept Fast-TransX's
usual options and print `trained N triples in S s` for its training loop.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from bigkge.distributed.context import DistributedContext
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.graph.preparation import prepare
from bigkge.kernels.config import get_padded_dim
from bigkge.models.transe import TransE
from bigkge.parameter_server.table import ShardedEmbeddings
from tools.baselines.inputs import create_temporary_directory, encode_graph, get_cached_inputs, write_id_table
from tools.baselines.results import BaselineResult, parse_number
from tools.commands import build_flags, run_process

NAME = "Fast-TransX"
# Its fastest settings. Every batch starts new threads. TransH also copies the model after each batch and reads only
# that copy, so with too few batches it converges slowly and more triples need a gradient.
BATCHES_PER_EPOCH = {"transh": 10, "transe": 1}
LEARNING_RATE = 0.001  # its default, which was better than 0.003 and 0.01 on FB15k's valid split


def train_model(
    installation: Path,
    source: Path,
    work_directory: Path,
    *,
    model_name: str,
    dim: int,
    epochs: int,
    thread_count: int,
    evaluate: bool,
) -> BaselineResult:
    """Train TransE or TransH. `evaluate` supports only TransE."""
    input_directory = get_cached_inputs(source, work_directory, "fast-transx", partial(_convert_source, source))
    flags = build_flags(
        "-",
        input=f"{input_directory}/",
        size=dim,
        epochs=epochs,
        thread=thread_count,
        nbatches=BATCHES_PER_EPOCH[model_name],
        alpha=LEARNING_RATE,
    )
    with create_temporary_directory(work_directory) as output_directory:
        if evaluate:
            flags += ["-output", f"{output_directory}/"]
        output = run_process(installation.absolute() / f"{model_name}-{dim}", *flags)
        mrr = _compute_transe_mrr(source, output_directory, dim) if evaluate else None
    return BaselineResult(
        training_seconds=parse_number("triples in # s", output),
        triple_count=int(parse_number("trained # triples", output)),
        mrr=mrr,
    )


train_transe = partial(train_model, model_name="transe")


def _convert_source(source: Path, input_directory: Path) -> None:
    graph = encode_graph(source)
    # The trainer reads only the count on the first line of these two files.
    (input_directory / "entity2id.txt").write_text(f"{len(graph.entity_names)}\n")
    (input_directory / "relation2id.txt").write_text(f"{len(graph.relation_names)}\n")
    triples = graph.splits["train"].select(["head", "tail", "relation"])
    write_id_table(input_directory / "train2id.txt", triples, first_line=f"{len(triples)}\n")


def _compute_transe_mrr(source: Path, output_directory: Path, dim: int) -> float:
    """Evaluate the vectors in `output_directory` with bigkge, because the trainer has no evaluation."""
    dataset = prepare(source, output_directory / "dataset")
    graph = encode_graph(source)
    entity_rows = pc.index_in(dataset.entity_table(0, dataset.entity_count)["name"], graph.entity_names)
    relation_rows = pc.index_in(dataset.relation_table["name"], graph.relation_names)
    embeddings = ShardedEmbeddings(
        entity_shard=_load_vectors(output_directory / "entity2vec.vec", entity_rows, dim),
        relation_table=_load_vectors(output_directory / "relation2vec.vec", relation_rows, dim),
    )
    report = evaluate_link_prediction(DistributedContext(), embeddings, TransE("l1", dim), dataset, "test")
    return report["filtered"]["mrr"]


def _load_vectors(path: Path, row_indices: pa.ChunkedArray, dim: int) -> Tensor:
    """Return the given rows of a text file of vectors, as (len(row_indices), 1, padded_dim)."""
    vectors = np.loadtxt(path, np.float32, ndmin=2)[row_indices]
    return torch.nn.functional.pad(torch.from_numpy(vectors[:, None]), (0, get_padded_dim(dim) - dim))
