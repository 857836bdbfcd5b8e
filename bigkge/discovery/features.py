"""The features of a triple that depend on its score, or on one of its entities."""

from dataclasses import dataclass

import numpy as np

from bigkge.discovery.calibration import find_sides
from bigkge.discovery.known_triples import KnownTriples
from bigkge.discovery.regression import COEFFICIENT_DEVIATION, INTERCEPT_DEVIATION, Feature
from bigkge.discovery.sampling import TripleSample
from bigkge.scoring.filter_index import pack_ids
from bigkge.scoring.observed_entities import ObservedEntities
from bigkge.scoring.triple_scorer import TripleScorer

CENTER_TRIPLES_PER_RELATION = 32
MAX_TABULATED_COUNT = 16
OBSERVED_DEVIATIONS = (COEFFICIENT_DEVIATION, COEFFICIENT_DEVIATION, 0)
UNOBSERVED_DEVIATIONS = (2 * INTERCEPT_DEVIATION, 0, 0)


@dataclass(frozen=True)
class ScoreNormalizer:
    """Makes scores comparable across relations and models, so that one prior suits all."""

    centers: np.ndarray  # (relations,): the mean score of known triples
    scale: float  # the median over relations of the standard deviation of other triples' scores

    @classmethod
    def from_sample(cls, sample: TripleSample, known: KnownTriples, scorer: TripleScorer) -> ScoreNormalizer:
        triples = known.sample_triples(CENTER_TRIPLES_PER_RELATION)
        relation_count = len(known.self_loop_counts)
        score_sums = np.bincount(triples[:, 1], scorer.score_triples(*triples.T), relation_count)
        centers = score_sums / np.maximum(1, np.bincount(triples[:, 1], minlength=relation_count))

        _, groups = np.unique(sample.triples[:, 1], return_inverse=True)
        weight_sums = np.bincount(groups, sample.weights)
        means = np.bincount(groups, sample.weights * sample.scores) / weight_sums
        variances = np.bincount(groups, sample.weights * np.square(sample.scores - means[groups])) / weight_sums
        variances = variances[variances > 0]
        return cls(centers, float(np.median(variances) ** 0.5) if len(variances) else 1.0)


class TripleFeatures:
    """Statistics of the training triples. As in `ObservedEntities`, list 2r has r's heads, and 2r + 1 its tails."""

    def __init__(
        self,
        observed: ObservedEntities,
        triple_counts: np.ndarray,
        degrees: np.ndarray,
        normalizer: ScoreNormalizer,
        valid_count: int,
    ) -> None:
        """`triple_counts` is (relations,), and `degrees` is (entities,)."""
        self.normalizer = normalizer
        self._observed = observed
        sizes = np.diff(observed.list_offsets)
        list_ids = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        self.keys = pack_ids(list_ids, observed.entity_ids)
        self.side_sizes = np.maximum(1, sizes).reshape(-1, 2)
        self._log_mean_counts = np.log(np.maximum(1, triple_counts)[:, None] / self.side_sizes).ravel()
        self._relative_log_degrees = np.log((degrees + 1) / (degrees.mean() + 1))
        self._log_observed_ratios = np.log((sizes + 1) / (len(degrees) - sizes + 1))
        self._log_missing_ratios = _estimate_log_missing_ratios(list_ids, observed.triple_counts, len(sizes))

        log_densities = np.log(np.maximum(1, triple_counts) / self.side_sizes.prod(axis=1))
        self.relation_features = np.column_stack([log_densities, self._log_mean_counts.reshape(-1, 2)])
        self.base_log_odds = log_densities + np.log(valid_count / triple_counts.sum())  # of a random observed pair

    def get_observed_columns(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        """Return the logs of the count, of the degree and of the missing count of `keys[rows]`, each relative."""
        list_ids = self.keys[rows] >> 32
        counts = self._observed.triple_counts[rows]
        return [
            np.log(counts) - self._log_mean_counts[list_ids],
            self._relative_log_degrees[self._observed.entity_ids[rows]],
            self._log_missing_ratios[list_ids, np.minimum(counts, MAX_TABULATED_COUNT)],
        ]

    def get_unobserved_columns(self, list_ids: np.ndarray) -> list[np.ndarray]:
        """Return the features of an entity that is not in its list."""
        return [np.ones(len(list_ids)), self._log_observed_ratios[list_ids], self._log_mean_counts[list_ids]]

    def is_observed(self, triples: np.ndarray) -> np.ndarray:
        """Return whether each of `triples` (n, 3) is in its relation's observed domain and range."""
        heads, tails = find_sides(self.keys, *triples.T)
        return heads.is_found & tails.is_found

    def compute_features(self, triples: np.ndarray, scores: np.ndarray) -> list[Feature]:
        """Return a constant, the score, `relation_features`, and each side's observed and unobserved columns."""
        relation_ids = triples[:, 1]
        features = [
            Feature(np.ones(len(triples)), INTERCEPT_DEVIATION),
            Feature((scores - self.normalizer.centers[relation_ids]) / self.normalizer.scale, COEFFICIENT_DEVIATION),
            *(Feature(column[relation_ids], 0) for column in self.relation_features.T),
        ]
        for list_ids, rows, is_found in find_sides(self.keys, *triples.T):
            columns = [column * is_found for column in self.get_observed_columns(rows)]
            columns += [column * ~is_found for column in self.get_unobserved_columns(list_ids)]
            features += map(Feature, columns, OBSERVED_DEVIATIONS + UNOBSERVED_DEVIATIONS, strict=True)
        return features


def _estimate_log_missing_ratios(list_ids: np.ndarray, counts: np.ndarray, list_count: int) -> np.ndarray:
    """Return log(m[c] / c), of shape (list_count, MAX_TABULATED_COUNT + 1), and 0 in the first and last column.

    If n[c] entities of a list have c triples, each lacks m[c] = (c + 1) n[c + 1] / n[c] triples, up to a common factor
    (Good and Turing). So m[1] is near 0 for the heads of a relation that has one tail for each head. One more entity
    with m[c] = c smooths the estimate.
    """
    width = MAX_TABULATED_COUNT + 2
    cells = list_ids * np.int64(width) + np.minimum(counts, width - 1)
    frequencies = np.bincount(cells, minlength=list_count * width).reshape(-1, width)
    tabulated = np.arange(1, MAX_TABULATED_COUNT)
    missing_counts = ((tabulated + 1) * frequencies[:, tabulated + 1] + tabulated) / (frequencies[:, tabulated] + 1)
    return np.pad(np.log(missing_counts / tabulated), ((0, 0), (1, 1)))
