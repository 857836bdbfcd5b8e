"""Link prediction on a split, or on a seeded sample of it."""

import numpy as np

from bigkge.config.candidates import OBSERVED_CANDIDATES
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.evaluation.metrics import Report, build_report
from bigkge.evaluation.ranker import Ranker
from bigkge.graph.dataset import Dataset
from bigkge.models.base import Model
from bigkge.parameter_server.table import ShardedEmbeddings
from bigkge.scoring.candidates import Candidates
from bigkge.scoring.query_builder import has_comparator
from bigkge.utils.progress import show_progress

FINAL_RANKING_SECONDS = 60  # the budget for ranking at the end of a job, by `estimate_ranking_seconds`
MIN_FINAL_SAMPLE_SIZE = 1000
SCAN_SECONDS_PER_VALUE = 1e-11
SCORE_SECONDS_PER_VALUE = 3e-9
OVERHEAD_VALUES = 8  # the fixed cost of a candidate, as a number of values


def estimate_ranking_seconds(model: Model, entity_count: int) -> float:
    """Estimate the time that one core takes to rank the head and the tail of one triple."""
    if has_comparator(model):
        seconds_per_candidate = (model.dim + OVERHEAD_VALUES) * SCAN_SECONDS_PER_VALUE
    else:
        seconds_per_candidate = (model.values_per_pair + OVERHEAD_VALUES) * SCORE_SECONDS_PER_VALUE
    return 2 * entity_count * seconds_per_candidate


def get_final_sample_size(model: Model, entity_count: int, core_count: int) -> int:
    """Return the maximum number of triples that a job ranks after training."""
    triple_count = int(FINAL_RANKING_SECONDS * core_count / estimate_ranking_seconds(model, entity_count))
    return max(MIN_FINAL_SAMPLE_SIZE, triple_count)


def read_split(dataset: Dataset, split: str) -> np.ndarray:
    """Return the (n, 3) triples of `split` that link prediction ranks, with n > 0."""
    triples = dataset.read_triples(split)
    if not len(triples):
        raise InputError(f"{dataset.path} has no {split} triples to rank")
    return triples


def sample_triples(triples: np.ndarray, limit: int | None) -> np.ndarray:
    """Return up to `limit` triples, sorted by relation. They are the same for every model and world size."""
    sample = triples[np.random.default_rng(0).permutation(len(triples))[:limit]]
    return sample[np.argsort(sample[:, 1], kind="stable")]


def sample_split(dataset: Dataset, split: str, limit: int | None) -> np.ndarray:
    return sample_triples(read_split(dataset, split), limit)


def evaluate_link_prediction(
    context: DistributedContext,
    embeddings: ShardedEmbeddings,
    model: Model,
    dataset: Dataset,
    split: str,
    limit: int | None = None,
) -> Report:
    """Rank up to `limit` triples of `split`. Every process must call this."""
    triples = read_split(dataset, split)
    return {"split": split, **evaluate_triples(context, embeddings, model, dataset, triples, limit)}


def evaluate_triples(
    context: DistributedContext,
    embeddings: ShardedEmbeddings,
    model: Model,
    dataset: Dataset,
    triples: np.ndarray,
    limit: int | None = None,
    candidates: Candidates | None = None,
) -> Report:
    """Rank up to `limit` of `triples` (n, 3), all of which the filter excludes. Every process must call this."""
    sample = sample_triples(triples, limit)
    with show_progress("ranking", 2 * len(sample), "queries", visible=context.rank == 0) as progress_bar:
        ranker = Ranker(context, dataset, sample, candidates=candidates, known_triples=triples)
        ranks = ranker.compute_ranks(embeddings, model, progress_bar.advance)
    report: Report = {"triples": len(sample), "split_triples": len(triples), "entities": dataset.entity_count}
    if candidates is not None:
        report["candidates"] = len(candidates) if isinstance(candidates, np.ndarray) else OBSERVED_CANDIDATES
        report["targets_outside_candidates"] = int(np.count_nonzero(~ranker.is_target_candidate))
    return report | build_report(ranks, sample[:, 1], dataset.relation_table)
