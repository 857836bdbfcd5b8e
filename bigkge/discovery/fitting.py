"""Fitting a calibration on the valid split, and storing it in an export."""

import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from bigkge.discovery.block_scorer import BlockScorer
from bigkge.discovery.calibration import (
    Calibration,
    LinearPredictor,
    LogOddsCurve,
    Shortlist,
    load_calibration,
    save_calibration,
)
from bigkge.discovery.features import ScoreNormalizer, TripleFeatures
from bigkge.discovery.known_triples import KnownTriples
from bigkge.discovery.linear_fit import fit_curve, fit_predictor
from bigkge.discovery.refinement import compute_competition_features, compute_path_features, fit_refined_log_odds
from bigkge.discovery.sampling import MAX_SAMPLED_RELATIONS, draw_sample
from bigkge.discovery.search import CandidateSearch
from bigkge.discovery.thresholds import fit_shortlist_thresholds
from bigkge.distributed.context import CPU, DistributedContext
from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import Dataset
from bigkge.scoring.filter_index import read_training_windows
from bigkge.scoring.observed_entities import find_observed_entities
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import to_numpy
from bigkge.utils.parallel import get_thread_count, use_one_torch_thread

# Above this, the fit needs gigabytes that a job's tables may have left no room for, and enlarges the export noticeably.
MAX_AUTOMATIC_TRIPLE_COUNT = 5_000_000
SHORTLIST_TRIPLES_PER_VALID_TRIPLE = 8
MIN_SHORTLIST_SIZE = 4096
MAX_SHORTLIST_SIZE = 1 << 18
SEARCHED_PAIRS_PER_TRAINING_TRIPLE = 1024
MAX_SEARCHED_PAIRS = 1 << 31
MAX_REFINED_TRIPLE_COUNT = 5_000_000


def calibrate_export(context: DistributedContext, export_path: Path, dataset: Dataset) -> None:
    """Add a calibration to a job's export, if `dataset` has a valid split. Every rank must call this."""
    if not dataset.count_triples("valid"):
        return
    if dataset.count_triples("train") > MAX_AUTOMATIC_TRIPLE_COUNT:
        context.log_on_rank_zero("At this size the export has no probabilities until `bigkge classify RUN` adds them.")
        return
    context.run_on_rank_zero(lambda: store_calibration(context, Snapshot(export_path), dataset))


def store_calibration(context: DistributedContext, export: Snapshot, dataset: Dataset) -> None:
    """Fit and save a calibration in this process, unless `export` has a valid one."""
    with suppress(CorruptDataError):
        if load_calibration(export):
            return
    start_time = time.monotonic()
    save_calibration(export, fit_calibration(export, dataset))
    context.log_on_rank_zero(f"Calibrated the probabilities in {time.monotonic() - start_time:.1f} s")


def fit_calibration(snapshot: Snapshot, dataset: Dataset) -> Calibration:
    """Fit on this process's CPU threads. Of the test split, only its size is used."""
    valid_count = dataset.count_triples("valid")
    if not valid_count:
        raise InputError(f"{dataset.path} has no valid triples to fit probabilities on: train with --holdout 0.05")
    with use_one_torch_thread():
        fitter = CalibrationFitter(snapshot, dataset)
        predictor, observed_curve, unobserved_curve = fitter.fit_predictor_and_curves()
        shortlist = fitter.fit_shortlist(predictor, observed_curve)
    sample_ratio = (dataset.count_triples("test") or valid_count) / valid_count
    return Calibration(predictor, observed_curve, unobserved_curve, shortlist, sample_ratio)


class CalibrationFitter:
    """Draws the sample on construction. `dataset` must have valid triples."""

    def __init__(self, snapshot: Snapshot, dataset: Dataset) -> None:
        self._context = DistributedContext(thread_count=get_thread_count())
        self._dataset = dataset
        self._scorer = BlockScorer(snapshot, CPU)
        self._valid_triples = dataset.read_triples("valid")
        triple_counts = to_numpy(dataset.relation_table["count"])
        observed = find_observed_entities(read_training_windows(dataset), dataset.relation_count)
        windows = chain(read_training_windows(dataset), [tuple(self._valid_triples.T)])
        self._known = KnownTriples(windows, dataset.relation_count)
        self._sample = draw_sample(
            self._context, self._scorer, observed, self._known, self._valid_triples, triple_counts
        )
        normalizer = ScoreNormalizer.from_sample(self._sample, self._known, self._scorer.triple_scorer)
        degrees = snapshot.read_array("entity_degree")
        self._features = TripleFeatures(observed, triple_counts, degrees, normalizer, len(self._valid_triples))

    def fit_predictor_and_curves(self) -> tuple[LinearPredictor, LogOddsCurve, LogOddsCurve]:
        sample = self._sample
        predictor, values = fit_predictor(sample, self._features, self._known.self_loop_counts)
        is_observed = self._features.is_observed(sample.triples)
        observed_curve, unobserved_curve = (
            fit_curve(values[rows], sample.labels[rows], sample.weights[rows]) for rows in (is_observed, ~is_observed)
        )
        return predictor, observed_curve, unobserved_curve

    def fit_shortlist(self, predictor: LinearPredictor, curve: LogOddsCurve) -> Shortlist:
        """Return an empty shortlist if the search would cost more than a few epochs."""
        dataset = self._dataset
        search = CandidateSearch(self._scorer, predictor, range(dataset.relation_count), range(dataset.entity_count))
        if not self._is_search_affordable(search.pair_count):
            return Shortlist.from_triples(np.empty((0, 3), np.int32), np.empty(0), np.inf)

        size = SHORTLIST_TRIPLES_PER_VALID_TRIPLE * len(self._valid_triples)
        size = min(max(size, MIN_SHORTLIST_SIZE), MAX_SHORTLIST_SIZE)
        training_triples = dataset.read_training_triples()
        training_set = KnownTriples([tuple(training_triples.T)], dataset.relation_count)
        triples, values = search.find_top(self._context, training_set, size, advance=lambda _: None)
        if not len(triples):
            return Shortlist.from_triples(triples, values, -np.inf)
        order = np.lexsort((triples[:, 2], triples[:, 0], triples[:, 1]))
        triples = triples[order]
        values = values[order].astype(np.float64)
        log_odds = curve.compute_log_odds(values)
        labels = self._known.contains_triples(triples)
        features = [
            *self._features.compute_features(triples, _recover_scores(predictor, triples, values)),
            *compute_competition_features(triples, log_odds),
            *compute_path_features(triples, training_triples, dataset.entity_count),
        ]
        refined_log_odds = fit_refined_log_odds(features, labels, triples[:, 1], self._features.base_log_odds)
        return Shortlist.from_triples(triples, refined_log_odds, log_odds.min() if len(triples) == size else -np.inf)

    def fit_thresholds(self, fallbacks: np.ndarray) -> np.ndarray:
        """Return `fit_shortlist_thresholds` for the observed domains and ranges."""
        relation_count = self._dataset.relation_count
        valid_counts = np.bincount(self._valid_triples[:, 1], minlength=relation_count)
        fact_counts = to_numpy(self._dataset.relation_table["count"]) + valid_counts
        sample = self._sample.select_rows(self._features.is_observed(self._sample.triples))
        return fit_shortlist_thresholds(sample, fact_counts, fallbacks)

    def _is_search_affordable(self, pair_count: int) -> bool:
        triple_count = self._dataset.count_triples("train")
        if triple_count > MAX_REFINED_TRIPLE_COUNT or self._dataset.relation_count > MAX_SAMPLED_RELATIONS:
            return False
        max_cost = min(SEARCHED_PAIRS_PER_TRAINING_TRIPLE * triple_count, MAX_SEARCHED_PAIRS)
        return pair_count * self._scorer.relative_cost <= max_cost


def _recover_scores(predictor: LinearPredictor, triples: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Invert the predictor, which is far cheaper than scoring the triples again."""
    head_ids, relation_ids, tail_ids = triples.T
    biases, _ = predictor.compute_values(head_ids, relation_ids, tail_ids, np.zeros(len(triples)))
    return (values - biases) / predictor.slopes[relation_ids]
