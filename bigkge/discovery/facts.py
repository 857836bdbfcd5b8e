"""The most probable triples that a graph lacks."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import chain

import numpy as np
import pyarrow as pa

from bigkge.discovery.block_scorer import BlockScorer
from bigkge.discovery.calibration import Calibration, load_calibration
from bigkge.discovery.fitting import fit_calibration
from bigkge.discovery.known_triples import KnownTriples
from bigkge.discovery.search import CandidateSearch
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.graph.dataset import ROWS_PER_GROUP, Dataset
from bigkge.scoring.filter_index import TripleColumns, read_training_windows
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import TEXT, combine_chunks, to_arrow
from bigkge.utils.formatting import format_list, quote_value
from bigkge.utils.parallel import use_one_torch_thread
from bigkge.utils.partitioning import get_shard_range
from bigkge.utils.progress import show_progress

LONG_SEARCH_SECONDS = 3600
# The search is in float32. These further candidates let the float64 scores decide the last rows.
EXTRA_CANDIDATE_COUNT = 64


def discover_facts(
    context: DistributedContext, snapshot: Snapshot, dataset: Dataset, relation_names: Sequence[str] | None, top: int
) -> pa.Table:
    """Return the `top` most probable triples that are in neither train nor valid. Every rank must call this.

    The columns are head, relation, tail, score and probability. On other ranks than 0 the table has no rows.
    """
    relation_ids = _resolve_relations(dataset, relation_names)
    calibration = load_calibration(snapshot)
    if calibration is None:
        if dataset.count_triples("valid"):
            context.log_on_rank_zero("Fitting probabilities, which `bigkge classify RUN` would store for later calls")
        calibration = fit_calibration(snapshot, dataset)
    shortlist = calibration.shortlist
    valid_window = tuple(dataset.read_triples("valid").T)
    is_listed = np.isin(shortlist.triples[:, 1], relation_ids)
    is_listed &= ~KnownTriples([valid_window], dataset.relation_count).contains_triples(shortlist.triples)
    triples = shortlist.triples[is_listed]
    unbeaten_count = np.count_nonzero(shortlist.log_odds[is_listed] > shortlist.max_other_log_odds)

    with use_one_torch_thread():
        scorer = BlockScorer(snapshot, context.device)
        [needs_search] = context.all_reduce_any(bool(unbeaten_count < top and shortlist.max_other_log_odds > -np.inf))
        if needs_search:
            candidate_count = top + len(triples) + EXTRA_CANDIDATE_COUNT
            found = _search_shard(context, scorer, calibration, dataset, relation_ids, valid_window, candidate_count)
            listed_indices, _ = shortlist.find_triples(found)
            triples = np.concatenate([triples, np.delete(found, listed_indices, axis=0)])
        elif len(triples) > top:
            log_odds = shortlist.log_odds[is_listed]
            triples = triples[log_odds >= np.partition(log_odds, -top)[-top]]
        if context.rank:
            triples = triples[:0]
        scores = scorer.triple_scorer.score_triples(*triples.T)

    head_ids, relation_ids, tail_ids = triples.T
    log_odds = calibration.compute_log_odds(head_ids, relation_ids, tail_ids, scores)
    values, _ = calibration.predictor.compute_values(head_ids, relation_ids, tail_ids, scores)
    rows = np.lexsort((tail_ids, head_ids, relation_ids, -values, -log_odds))[:top]
    entity_names = _read_entity_names(dataset, np.append(head_ids[rows], tail_ids[rows]))
    columns = {
        "head": entity_names[: len(rows)],
        "relation": combine_chunks(dataset.relation_table["name"]).cast(TEXT).take(to_arrow(relation_ids[rows])),
        "tail": entity_names[len(rows) :],
        "score": to_arrow(scores[rows]),
        "probability": to_arrow(calibration.convert_log_odds(log_odds[rows])),
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _resolve_relations(dataset: Dataset, names: Sequence[str] | None) -> np.ndarray:
    """Return the distinct ids of `names`, by default of all relations."""
    if names is None:
        return np.arange(dataset.relation_count)
    ids_by_name = {name: index for index, name in enumerate(dataset.relation_table["name"].to_pylist())}
    for name in names:
        if name not in ids_by_name:
            similar_names = get_close_matches(name, ids_by_name)
            advice = f"; the most similar are {format_list(similar_names)}" if similar_names else ""
            raise InputError(f"unknown relation {quote_value(name)}{advice}")
    return np.unique(np.array([ids_by_name[name] for name in names], np.int64))


def _search_shard(
    context: DistributedContext,
    scorer: BlockScorer,
    calibration: Calibration,
    dataset: Dataset,
    relation_ids: np.ndarray,
    valid_window: TripleColumns,
    top: int,
) -> np.ndarray:
    """Search the tails of this rank's shard. Return the (n, 3) best triples of all ranks on rank 0."""
    shard_range = get_shard_range(dataset.entity_count, context.rank, context.world_size)
    search = CandidateSearch(scorer, calibration.predictor, relation_ids.tolist(), shard_range)
    estimated_seconds = search.estimate_seconds() / (context.thread_count if context.device.type == "cpu" else 1)
    if estimated_seconds > LONG_SEARCH_SECONDS:
        context.log_on_rank_zero(
            f"The exact search of about {search.pair_count * context.world_size:.2g} pairs will take about "
            f"{estimated_seconds / 3600:,.1f} hours. --relation, more ranks or a GPU would shorten it."
        )
    is_requested = np.isin(np.arange(dataset.relation_count), relation_ids)

    def iterate_known_windows() -> Iterator[TripleColumns]:
        for heads, relations, tails in chain(read_training_windows(dataset), [valid_window]):
            rows = np.flatnonzero(is_requested[relations] & (tails >= shard_range.start) & (tails < shard_range.stop))
            yield heads[rows], relations[rows], tails[rows]

    known = KnownTriples(iterate_known_windows(), dataset.relation_count)
    with show_progress("searching", max(1, search.pair_count), "pairs", visible=context.rank == 0) as progress_bar:
        return search.find_top(context, known, top, progress_bar.advance).triples


def _read_entity_names(dataset: Dataset, entity_ids: np.ndarray) -> pa.Array:
    """Hold one row group of the vocabulary at a time."""
    unique_ids, inverse_indices = np.unique(entity_ids, return_inverse=True)
    chunks = []
    for start in (np.unique(unique_ids // ROWS_PER_GROUP) * ROWS_PER_GROUP).tolist():
        offsets = unique_ids[slice(*unique_ids.searchsorted([start, start + ROWS_PER_GROUP]))] - start
        names = dataset.entity_table(start, start + ROWS_PER_GROUP)["name"]
        chunks.append(combine_chunks(names).cast(TEXT).take(to_arrow(offsets)))
    return combine_chunks(pa.chunked_array(chunks, TEXT)).take(to_arrow(inverse_indices))
