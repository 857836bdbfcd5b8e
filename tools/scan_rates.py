"""The rates of ranking and of batched prediction for each fused comparator, on the same queries of one run.

Every model uses the run's entity table, with random relation parameters. `benchmark_inference` reports the rates.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from bigkge.distributed.context import init_single_process
from bigkge.evaluation.link_prediction import sample_split
from bigkge.evaluation.ranker import Ranker
from bigkge.inference.predictor import Predictor, SearchOptions
from bigkge.inference.query_encoding import Query
from bigkge.inference.stored_model import StoredModel
from bigkge.models.registry import MODELS
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.storage.table_io import load_embeddings

WARM_UP_TRIPLE_COUNT = 16  # enough for a large table to load the compiled scan


def list_queries(model: StoredModel, triples: np.ndarray) -> list[Query]:
    """Return the two queries that ranking asks for each of `triples`."""
    columns = [names.get_names(ids).to_pylist() for names, ids in zip(model.vocabularies, triples.T, strict=True)]
    queries: list[Query] = []
    for head, relation, tail in zip(*columns, strict=True):
        queries += [(None, relation, tail), (head, relation, None)]
    return queries


def measure_scan_rates(
    run_path: Path, comparators: Sequence[str], query_count: int, thread_count: int | None
) -> dict[str, dict[str, float]]:
    """Return the rates, in G scores per second, for each of `comparators`, such as `transe:l1`.

    Prediction includes looking up the names and filtering; ranking excludes building its filter index.
    """
    context = init_single_process("benchmark", "cpu", thread_count)
    stored_model = StoredModel(run_path)
    snapshot = stored_model.snapshot
    triples = sample_split(stored_model.dataset, "test", query_count // 2)
    queries = list_queries(stored_model, triples)
    warm_up_ranker = Ranker(context, stored_model.dataset, triples[:WARM_UP_TRIPLE_COUNT])
    ranker = Ranker(context, stored_model.dataset, triples)
    embeddings = load_embeddings(context, snapshot)
    score_count = len(queries) * snapshot.entity_count

    def predict(predictor: Predictor, batch: list[Query]) -> None:
        list(predictor.answer_queries(batch, SearchOptions(top=10), mark_unknown=True, advance=lambda _: None))

    rates = {}
    for comparator in comparators:
        name, distance = comparator.split(":")
        model = MODELS[name](distance, snapshot.dim)
        shape = (snapshot.relation_count, model.vectors_per_relation, snapshot.dim)
        table = normalize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), dim=-1)
        padding = (0, embeddings.entity_shard.shape[-1] - snapshot.dim)
        embeddings = embeddings._replace(relation_table=pad(table, padding))
        stored_model.scorer = TripleScorer(model, stored_model.embeddings, table)
        predictor = Predictor(stored_model)

        warm_up_ranker.compute_ranks(embeddings, model)
        predict(predictor, queries[: 2 * WARM_UP_TRIPLE_COUNT])
        rates[comparator] = {
            **_measure_rates("ranking", partial(ranker.compute_ranks, embeddings, model), score_count),
            **_measure_rates("predict", partial(predict, predictor, queries), score_count),
        }
    return rates


def _measure_rates(name: str, function: Callable[[], object], score_count: int) -> dict[str, float]:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    function()
    return {
        f"{name}_g_per_s": score_count / 1e9 / (time.perf_counter() - wall_start),
        f"{name}_g_per_cpu_s": score_count / 1e9 / (time.process_time() - cpu_start),
    }
