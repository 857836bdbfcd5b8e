"""Count the test facts that `discover` and a baseline find, and check the probabilities against the test split.

    python -m tools.discover_experiments RUN... --work-directory DIRECTORY

The baseline is a type filter with a logistic regression of the score for each relation. Like `discover`, it is fitted
on the valid split, and lists no train or valid triple, and no self-loop of a relation that has none. The reliability
plot is written to reliability.png in the work directory.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch
from matplotlib.figure import Figure

from bigkge.discovery.block_scorer import BlockScorer
from bigkge.discovery.calibration import LinearPredictor, load_calibration
from bigkge.discovery.facts import discover_facts
from bigkge.discovery.fitting import calibrate_export
from bigkge.discovery.known_triples import KnownTriples
from bigkge.discovery.regression import Feature, fit_by_relation
from bigkge.discovery.sampling import concatenate_samples, draw_sample, thin_by_score
from bigkge.discovery.search import CandidateSearch
from bigkge.distributed.context import CPU, DistributedContext
from bigkge.scoring.filter_index import HEAD_COLUMN, TAIL_COLUMN, pack_ids, read_training_windows
from bigkge.scoring.observed_entities import find_observed_entities
from bigkge.storage.run_directory import open_snapshot, open_training_dataset
from bigkge.utils.arrays import to_numpy
from bigkge.utils.parallel import get_thread_count
from tools.arguments import add_work_directory_flag, create_parser
from tools.markdown_tables import print_table

TOP = 20_000
LISTED_COUNT = 300_000  # these are enumerated for the reliability plot; all other triples are sampled
SAMPLE_SEEDS = (1, 2, 3)  # the calibration is fitted on the sample of seed 0
BIN_EDGES = np.array([0, 0.0001, 0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1])
MIN_EXPECTED_COUNT = 100
TOLERANCE = 0.2
BASELINE_STRATUM_ROWS = 500
BASELINE_DEVIATION = 30  # so wide that each relation with valid triples is fitted alone


class Reliability(NamedTuple):
    """Arrays with an element for each bin."""

    triple_counts: np.ndarray
    expected_counts: np.ndarray
    test_counts: np.ndarray


class Experiment:
    def __init__(self, run_path: Path) -> None:
        self.context = DistributedContext(thread_count=get_thread_count())
        self.snapshot = open_snapshot(run_path)
        self.dataset = open_training_dataset(self.snapshot, run_path, None)
        calibrate_export(self.context, self.snapshot.path, self.dataset)
        self.scorer = BlockScorer(self.snapshot, CPU)
        relation_count = self.dataset.relation_count
        windows = list(read_training_windows(self.dataset))
        self.valid_triples = self.dataset.read_triples("valid")
        self.test_triples = self.dataset.read_triples("test")
        self.observed = find_observed_entities(windows, relation_count)
        self.known = KnownTriples([*windows, tuple(self.valid_triples.T)], relation_count)
        self.test_set = KnownTriples([tuple(self.test_triples.T)], relation_count)

    def run_discover(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 3) triples of `discover`, in its order, and their probabilities."""
        facts = discover_facts(self.context, self.snapshot, self.dataset, None, LISTED_COUNT)
        entity_names = self.dataset.entity_table(0, self.dataset.entity_count)["name"]
        vocabularies = {"head": entity_names, "relation": self.dataset.relation_table["name"], "tail": entity_names}
        columns = [to_numpy(pc.index_in(facts[role], names.combine_chunks())) for role, names in vocabularies.items()]
        return np.stack(columns, axis=1), to_numpy(facts["probability"])

    def run_baseline(self, top: int) -> np.ndarray:
        """Return the baseline's `top` triples, unsorted."""
        relation_ids = range(self.dataset.relation_count)
        intercepts, slopes = self._fit_baseline().T
        list_ids = np.arange(2 * len(relation_ids)).repeat(np.diff(self.observed.list_offsets))
        predictor = LinearPredictor(
            slopes=slopes,
            self_loop_biases=np.where(self.known.self_loop_counts > 0, 0, -np.inf),
            observed_keys=pack_ids(list_ids, self.observed.entity_ids),
            observed_biases=(intercepts[list_ids // 2] / 2).astype(np.float32),
            unobserved_biases=np.full(2 * len(relation_ids), -np.inf),
        )
        search = CandidateSearch(self.scorer, predictor, relation_ids, range(self.dataset.entity_count))
        return search.find_top(self.context, self.known, top, advance=lambda _: None).triples

    def measure_reliability(self, listed_triples: np.ndarray, listed_probabilities: np.ndarray) -> Reliability:
        """Cover every triple that is in neither train nor valid, also outside the observed domains and ranges."""
        calibration = load_calibration(self.snapshot)
        triple_counts = to_numpy(self.dataset.relation_table["count"])
        draw = partial(
            draw_sample, self.context, self.scorer, self.observed, self.known, self.valid_triples, triple_counts
        )
        sample = concatenate_samples([draw(seed=seed) for seed in SAMPLE_SEEDS])
        listed_set = KnownTriples([tuple(listed_triples.T)], self.dataset.relation_count)
        sample = sample.select_rows(~sample.labels & ~listed_set.contains_triples(sample.triples))
        sample_probabilities = calibration.compute_probabilities(*sample.triples.T, sample.scores)
        probabilities = np.append(listed_probabilities, sample_probabilities)
        weights = np.append(np.ones(len(listed_triples)), sample.weights / len(SAMPLE_SEEDS))
        test_scores = self.scorer.triple_scorer.score_triples(*self.test_triples.T)
        test_probabilities = calibration.compute_probabilities(*self.test_triples.T, test_scores)
        return Reliability(
            triple_counts=np.histogram(probabilities, BIN_EDGES, weights=weights)[0],
            expected_counts=np.histogram(probabilities, BIN_EDGES, weights=weights * probabilities)[0],
            test_counts=np.histogram(test_probabilities, BIN_EDGES)[0],
        )

    def _fit_baseline(self) -> np.ndarray:
        """Return (relations, 2) intercepts and slopes. The negatives are a weighted sample of all observed pairs."""
        generator = np.random.default_rng(0)
        batches = []
        for relation_id in range(self.dataset.relation_count):
            head_ids = self.observed.get_entity_ids(relation_id, HEAD_COLUMN)
            tail_ids = self.observed.get_entity_ids(relation_id, TAIL_COLUMN)
            heads, _, tails = self.valid_triples[self.valid_triples[:, 1] == relation_id].T
            is_observed = np.isin(heads, head_ids) & np.isin(tails, tail_ids)
            scores = self.scorer.triple_scorer.score_triples(heads, np.full_like(heads, relation_id), tails)
            batches.append(np.stack(np.broadcast_arrays(relation_id, scores[is_observed], 1, 1)))
            for block in self.scorer.iterate_blocks(relation_id, head_ids, tail_ids):
                scores = block.scores.numpy().ravel()
                indices, weights = thin_by_score(scores, BASELINE_STRATUM_ROWS, generator)
                rows, columns = np.divmod(indices, block.scores.shape[1])
                heads = head_ids[block.heads][rows]
                tails = tail_ids[block.tails][columns]
                is_negative = (heads != tails) & ~self.known.contains_pairs(relation_id, heads, tails)
                batches.append(np.stack(np.broadcast_arrays(relation_id, scores[indices], 0, weights))[:, is_negative])
        relation_ids, scores, labels, weights = np.concatenate(batches, axis=1)
        features = [Feature(np.ones(len(scores)), BASELINE_DEVIATION), Feature(scores, BASELINE_DEVIATION)]
        offsets = np.zeros(len(scores))
        return fit_by_relation(
            features, labels, weights, offsets, relation_ids.astype(int), self.dataset.relation_count
        ).by_group


def print_reliability(name: str, reliability: Reliability) -> None:
    rows = []
    bins = zip(pairwise(BIN_EDGES), reliability.expected_counts, reliability.test_counts, strict=True)
    for (lower, upper), expected_count, test_count in bins:
        ratio = f"{test_count / expected_count:.2f}" if expected_count >= MIN_EXPECTED_COUNT else ""
        rows.append((f"{lower:g} to {upper:g}", f"{expected_count:,.0f}", f"{test_count:,}", ratio))
    print_table((f"{name}: probability", "expected", "test facts", "ratio"), rows)


def plot_reliability(reliabilities: Mapping[str, Reliability], output_path: Path) -> None:
    figure = Figure((7, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.axhspan(1 - TOLERANCE, 1 + TOLERANCE, color="0.92")
    axes.axhline(1, color="0.5", linewidth=1)
    for name, reliability in reliabilities.items():
        is_shown = reliability.expected_counts >= MIN_EXPECTED_COUNT
        triple_counts, expected_counts, test_counts = (counts[is_shown] for counts in reliability)
        axes.plot(expected_counts / triple_counts, test_counts / expected_counts, marker="o", label=name)
    axes.set(xscale="log", ylim=(0.5, 1.5), xlabel="mean probability of a bin", ylabel="test facts / expected")
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(output_path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="finished run with valid and test splits")
    add_work_directory_flag(parser)
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    reliabilities = {}
    hit_rows = []
    for run_path in args.runs:
        experiment = Experiment(run_path)
        triples, probabilities = experiment.run_discover()
        hit_count = experiment.test_set.contains_triples(triples[:TOP]).sum()
        baseline_count = experiment.test_set.contains_triples(experiment.run_baseline(TOP)).sum()
        hit_rows.append(
            (run_path.name, f"{baseline_count:,}", f"{hit_count:,}", f"{hit_count / baseline_count - 1:+.1%}")
        )
        reliabilities[run_path.name] = experiment.measure_reliability(triples, probabilities)
        print_reliability(run_path.name, reliabilities[run_path.name])
    print_table((f"test facts in the top {TOP:,}", "baseline", "discover", "gain"), hit_rows)
    args.work_directory.mkdir(parents=True, exist_ok=True)
    plot_reliability(reliabilities, args.work_directory / "reliability.png")


if __name__ == "__main__":
    main()
