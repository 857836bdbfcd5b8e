"""A weighted sample of the triples that are not in train, labelled by whether they are in the valid split.

Scoring a block of pairs costs far less per pair than scoring single triples. So the negatives of a relation come from
blocks of sampled heads and tails, which are then thinned, the more the lower the scores are. A row's weight is the
inverse of its inclusion probability.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bigkge.discovery.block_scorer import BlockScorer
from bigkge.discovery.calibration import find_keys
from bigkge.discovery.known_triples import KnownTriples
from bigkge.distributed.context import DistributedContext
from bigkge.errors import DivergedError
from bigkge.scoring.filter_index import HEAD_COLUMN, TAIL_COLUMN
from bigkge.scoring.observed_entities import ObservedEntities

MAX_POSITIVES = 50_000
MAX_SAMPLED_RELATIONS = 2048
PAIRS_PER_TRAINING_TRIPLE = 32
MIN_SCORED_PAIRS = 1 << 18
MAX_SCORED_PAIRS = 1 << 27
MIN_PARALLEL_PAIRS_PER_RELATION = 1 << 15  # with fewer, threads only contend for the GIL
MIN_SIDE_SIZE = 16
MAX_OTHER_COUNT = 512
OTHERS_PER_UNOBSERVED_POSITIVE = 40
EXTRA_PAIR_FACTOR = 6
OTHER_ROW_SHARE = 0.2
MIN_STRATUM_ROWS = 16
MIN_TOTAL_STRATUM_ROWS = 2000
STRATUM_QUANTILE = 0.75


class TripleSample(NamedTuple):
    """Rows in ascending order of relation. There is no self-loop."""

    triples: np.ndarray  # (n, 3)
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,) bool
    weights: np.ndarray  # (n,)

    def select_rows(self, rows: np.ndarray) -> TripleSample:
        return TripleSample(*(column[rows] for column in self))


class _Budget(NamedTuple):
    """The size of one relation's sample."""

    pair_count: float  # of observed heads and tails, to be scored
    other_count: int  # entities outside the domain, and as many outside the range
    stratum_row_count: float


class _EntitySample(NamedTuple):
    entity_ids: np.ndarray
    weights: np.ndarray
    row_share: float  # a factor of `_Budget.stratum_row_count`


def draw_sample(
    context: DistributedContext,
    scorer: BlockScorer,
    observed: ObservedEntities,
    known: KnownTriples,
    valid_triples: np.ndarray,
    triple_counts: np.ndarray,
    seed: int = 0,
) -> TripleSample:
    """`known` has the train and valid triples. `triple_counts` (relations,) are those of train."""
    generator = np.random.default_rng(seed)
    relation_ids = _select_relations(triple_counts, generator)
    is_usable = np.isin(valid_triples[:, 1], relation_ids) & (valid_triples[:, 0] != valid_triples[:, 2])
    positives = generator.permutation(valid_triples[is_usable])[:MAX_POSITIVES]
    positive_weights = np.full(len(positives), is_usable.sum() / max(1, len(positives)))
    positive_scores = scorer.triple_scorer.score_triples(*positives.T)
    samples = [TripleSample(positives, positive_scores, np.ones(len(positives), bool), positive_weights)]

    total_pair_count = np.clip(PAIRS_PER_TRAINING_TRIPLE * triple_counts.sum(), MIN_SCORED_PAIRS, MAX_SCORED_PAIRS)
    total_pair_count /= scorer.relative_cost
    shares = triple_counts / triple_counts.sum()
    other_count = int(np.clip((total_pair_count / len(relation_ids)) ** 0.5, MIN_SIDE_SIZE, MAX_OTHER_COUNT))

    def sample_relation(relation_id: int) -> list[TripleSample]:
        budget = _Budget(
            pair_count=shares[relation_id] * total_pair_count,
            other_count=other_count,
            stratum_row_count=shares[relation_id] * max(MIN_TOTAL_STRATUM_ROWS, len(positives)),
        )
        relation_generator = np.random.default_rng([seed, relation_id])
        own_positives = positives[positives[:, 1] == relation_id]
        return list(_sample_negatives(scorer, observed, known, relation_id, own_positives, budget, relation_generator))

    is_parallel = total_pair_count >= MIN_PARALLEL_PAIRS_PER_RELATION * len(relation_ids)
    map_relations: Callable[..., Iterator[list[TripleSample]]] = context.map_on_threads if is_parallel else map
    for relation_samples in map_relations(sample_relation, relation_ids.tolist()):
        samples += relation_samples
    return concatenate_samples(samples)


def concatenate_samples(samples: list[TripleSample]) -> TripleSample:
    sample = TripleSample(*map(np.concatenate, zip(*samples, strict=True)))
    return sample.select_rows(np.argsort(sample.triples[:, 1], kind="stable"))


def _select_relations(triple_counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the trained relations, or if they are too many, the largest and as many random others."""
    relation_ids = np.argsort(-triple_counts, kind="stable")[: np.count_nonzero(triple_counts)]
    generator.shuffle(relation_ids[MAX_SAMPLED_RELATIONS // 2 :])
    return relation_ids[:MAX_SAMPLED_RELATIONS]


def _sample_negatives(
    scorer: BlockScorer,
    observed: ObservedEntities,
    known: KnownTriples,
    relation_id: int,
    positives: np.ndarray,
    budget: _Budget,
    generator: np.random.Generator,
) -> Iterator[TripleSample]:
    smaller_side_size = min(len(observed.get_entity_ids(relation_id, column)) for column in (HEAD_COLUMN, TAIL_COLUMN))
    side_size = budget.pair_count / min(max(MIN_SIDE_SIZE, smaller_side_size), budget.pair_count**0.5)

    def sample_observed(column: int) -> _EntitySample:
        counts = observed.get_triple_counts(relation_id, column)
        entity_ids = observed.get_entity_ids(relation_id, column)
        return _sample_observed(entity_ids, counts, max(MIN_SIDE_SIZE, side_size), generator)

    def sample_others(column: int, max_extra_count: float) -> _EntitySample:
        """Draw more for a side on which valid triples often have an unobserved entity, since it is probable there."""
        entity_ids = observed.get_entity_ids(relation_id, column)
        _, is_observed = find_keys(entity_ids, positives[:, column])
        extra_count = min(OTHERS_PER_UNOBSERVED_POSITIVE * int(np.count_nonzero(~is_observed)), int(max_extra_count))
        size = min(budget.other_count + extra_count, scorer.entity_count)
        return _sample_others(entity_ids, size, scorer.entity_count, generator)

    observed_heads = sample_observed(HEAD_COLUMN)
    observed_tails = sample_observed(TAIL_COLUMN)
    extra_pair_count = EXTRA_PAIR_FACTOR * budget.pair_count
    # Observed and other entities differ in weight by orders of magnitude, so each combination is thinned on its own.
    combinations = (
        (observed_heads, observed_tails),
        (observed_heads, sample_others(TAIL_COLUMN, extra_pair_count / (1 + len(observed_heads.entity_ids)))),
        (sample_others(HEAD_COLUMN, extra_pair_count / (1 + len(observed_tails.entity_ids))), observed_tails),
        (sample_others(HEAD_COLUMN, 0), sample_others(TAIL_COLUMN, 0)),
    )
    for heads, tails in combinations:
        pair_count = len(heads.entity_ids) * len(tails.entity_ids)
        if not pair_count:
            continue
        for block in scorer.iterate_blocks(relation_id, heads.entity_ids, tails.entity_ids):
            scores = block.scores.cpu().numpy().ravel()
            if not np.isfinite(scores).all():
                raise DivergedError
            row_count = budget.stratum_row_count * heads.row_share * tails.row_share * len(scores) / pair_count
            indices, weights = thin_by_score(scores, max(MIN_STRATUM_ROWS, int(row_count)), generator)
            rows, columns = np.divmod(indices, block.scores.shape[1])
            head_ids = heads.entity_ids[block.heads][rows]
            tail_ids = tails.entity_ids[block.tails][columns]
            weights *= heads.weights[block.heads][rows] * tails.weights[block.tails][columns]
            triples = np.stack([head_ids, np.full_like(head_ids, relation_id), tail_ids], axis=1)
            sample = TripleSample(triples, scores[indices], np.zeros(len(indices), bool), weights)
            yield sample.select_rows((head_ids != tail_ids) & ~known.contains_pairs(relation_id, head_ids, tail_ids))


def _sample_observed(
    entity_ids: np.ndarray, counts: np.ndarray, size: float, generator: np.random.Generator
) -> _EntitySample:
    """Draw about `size` entities, mostly those with a high triple count."""
    probabilities = np.ones(len(counts))
    if size < len(counts):
        probabilities = np.minimum(1, size * (counts / counts.sum() + 1 / len(counts)) / 2)
    is_drawn = generator.random(len(counts)) < probabilities
    return _EntitySample(entity_ids[is_drawn], 1 / probabilities[is_drawn], row_share=1)


def _sample_others(
    observed_ids: np.ndarray, size: int, entity_count: int, generator: np.random.Generator
) -> _EntitySample:
    """Draw at most `size` entities that are not among `observed_ids`."""
    entity_ids = generator.choice(entity_count, size, replace=False).astype(observed_ids.dtype)
    _, is_observed = find_keys(observed_ids, entity_ids)
    entity_ids = entity_ids[~is_observed]
    return _EntitySample(entity_ids, np.full(len(entity_ids), entity_count / size), OTHER_ROW_SHARE)


def thin_by_score(scores: np.ndarray, row_count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into `scores` and their weights. Each stratum has a quarter of the scores of the one below."""
    index_arrays = []
    weight_arrays = []
    indices = np.arange(len(scores))
    while len(scores) > row_count:
        drawn = generator.integers(len(scores), size=row_count)
        boundary = np.sort(scores[drawn])[int(STRATUM_QUANTILE * row_count)]
        drawn = drawn[scores[drawn] <= boundary]
        higher = np.flatnonzero(scores > boundary)
        index_arrays.append(indices[drawn])
        weight_arrays.append(np.full(len(drawn), (len(scores) - len(higher)) / len(drawn)))
        indices = indices[higher]
        scores = scores[higher]
    return np.concatenate([*index_arrays, indices]), np.concatenate([*weight_arrays, np.ones(len(indices))])
