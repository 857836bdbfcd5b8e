"""Held-out triples with labels. Missing negatives are generated as Socher et al. (2013) generated those of FB13."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from bigkge.graph.dataset import HELD_OUT_SPLITS, Dataset
from bigkge.utils.arrays import find_run_starts

ATTEMPTS_PER_CANDIDATE_SET = 32


class LabelledTriples(NamedTuple):
    triples: np.ndarray  # (n, 3) int32
    labels: np.ndarray  # (n,) bool
    generated_negative_count: int


def load_labelled_splits(dataset: Dataset, splits: Iterable[str]) -> dict[str, LabelledTriples]:
    """Return each split with its own labels if it has negatives, or else with a generated negative per positive.

    A split's negatives depend only on the dataset and the split's name.
    """
    labelled_splits = {}
    positives_by_split = {}
    for split in dict.fromkeys(splits):
        stored = dataset.read_labelled_triples(split)
        if stored and dataset.has_negatives(split):
            triples, labels = stored
            labelled_splits[split] = LabelledTriples(triples, labels, generated_negative_count=0)
        else:
            positives_by_split[split] = dataset.read_triples(split)

    generators = [np.random.default_rng(list(split.encode())) for split in positives_by_split]
    negative_sets = generate_negative_triples(dataset, list(positives_by_split.values()), generators)
    for (split, positives), negatives in zip(positives_by_split.items(), negative_sets, strict=True):
        triples = np.concatenate([positives, negatives])
        labels = np.arange(len(triples)) < len(positives)
        labelled_splits[split] = LabelledTriples(triples, labels, generated_negative_count=len(negatives))
    return labelled_splits


def generate_negative_triples(
    dataset: Dataset, positive_sets: Sequence[np.ndarray], generators: Sequence[np.random.Generator]
) -> list[np.ndarray]:
    """Return (n, 3) negatives for each set of (n, 3) positives of `dataset`, drawn with that set's generator.

    The negatives are ordered by relation. One pass over the training triples serves all sets.
    """
    positive_groups = [_group_by_relation(positives) for positives in positive_sets]
    relation_ids = sorted(set(chain.from_iterable(positive_groups)))
    if not relation_ids:
        return list(positive_sets)

    negative_blocks = [[positives[:0]] for positives in positive_sets]
    for relation, known_triples in _group_by_relation(_read_known_triples(dataset, relation_ids)).items():
        corrupter = TripleCorrupter(known_triples, dataset.entity_count)
        for groups, generator, blocks in zip(positive_groups, generators, negative_blocks, strict=True):
            if relation in groups:
                blocks.append(corrupter.corrupt_triples(groups[relation], generator))
    return [np.concatenate(blocks) for blocks in negative_blocks]


class TripleCorrupter:
    """Generates negatives for one relation, given the (n, 3) `known_triples` of that relation in all splits."""

    def __init__(self, known_triples: np.ndarray, entity_count: int) -> None:
        self._entity_count = entity_count
        self._known_keys = np.sort(_pack_entity_pairs(known_triples))
        sorted_heads = self._known_keys >> 32
        sorted_tails = np.sort(known_triples[:, 2])
        self._heads = sorted_heads[find_run_starts(sorted_heads)]
        self._tails = sorted_tails[find_run_starts(sorted_tails)]

    def corrupt_triples(self, positives: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Replace the head or the tail of each positive, redrawing until the result is not a known triple.

        The first ATTEMPTS_PER_CANDIDATE_SET draws are from the entities that occur in the same position for this
        relation, and as many more are from all entities. A positive for which every draw fails gets no negative.
        """
        negatives = []
        pending = positives
        for attempt in range(2 * ATTEMPTS_PER_CANDIDATE_SET):
            pending_count = len(pending)
            replaces_head = generator.random(pending_count) < 0.5
            new_heads = generator.choice(self._heads, pending_count)
            new_tails = generator.choice(self._tails, pending_count)
            if attempt < ATTEMPTS_PER_CANDIDATE_SET:
                replacements = np.where(replaces_head, new_heads, new_tails)
            else:
                replacements = generator.integers(self._entity_count, size=pending_count)
            candidates = pending.copy()
            candidates[np.arange(pending_count), np.where(replaces_head, 0, 2)] = replacements

            is_known = self._contains_triples(candidates)
            negatives.append(candidates[~is_known])
            pending = pending[is_known]
            if not len(pending):
                break
        return np.concatenate(negatives)

    def _contains_triples(self, triples: np.ndarray) -> np.ndarray:
        keys = _pack_entity_pairs(triples)
        indices = self._known_keys.searchsorted(keys) % len(self._known_keys)
        return self._known_keys[indices] == keys


def _read_known_triples(dataset: Dataset, relation_ids: list[int]) -> np.ndarray:
    """Return the positive triples of all splits whose relation is in `relation_ids`."""
    is_requested = np.zeros(dataset.relation_count, bool)
    is_requested[relation_ids] = True
    held_out_blocks = map(dataset.read_triples, HELD_OUT_SPLITS)
    train_blocks = map(dataset.read_window_triples, range(dataset.window_count))
    blocks = chain(held_out_blocks, train_blocks)
    return np.concatenate([triples.compress(is_requested[triples[:, 1]], axis=0) for triples in blocks])


def _group_by_relation(triples: np.ndarray) -> dict[int, np.ndarray]:
    """Return the triples of each relation, in ascending order of relation id."""
    if not len(triples):
        return {}
    relations = triples[:, 1]
    sort_keys = relations.astype(np.min_scalar_type(relations.max()))  # numpy uses radix sort for short integers
    sorted_triples = triples.take(np.argsort(sort_keys, kind="stable"), axis=0)
    group_starts = np.flatnonzero(find_run_starts(sorted_triples[:, 1]))
    return {int(group[0, 1]): group for group in np.split(sorted_triples, group_starts[1:])}


def _pack_entity_pairs(triples: np.ndarray) -> np.ndarray:
    """Return the int64 keys `head << 32 | tail`."""
    return triples[:, 0].astype(np.int64) << 32 | triples[:, 2]
