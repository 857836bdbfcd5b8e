"""Prediction of each pair's relation from text alone: from a table of scores, or from mentions."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from bigkge.errors import InputError
from bigkge.extraction.graph_scorer import GraphScorer
from bigkge.extraction.pair_tables import PAIR_COLUMNS, find_unique_pairs, is_in_pairs, lookup_rows
from bigkge.extraction.sm2r import MentionFeatures, Sm2r
from bigkge.readers.batch import TRIPLE_ROLES
from bigkge.utils.arrays import to_numpy

# Class 0 of the text model is "no relation". Class i > 0 is the i-th most frequent relation.
NO_RELATION_CLASS = 0
MAX_CLASS_COUNT = 50
MENTIONS_PER_BATCH = 1 << 16
FOLD_COUNT = 2


class TextPredictions(NamedTuple):
    mentioned_pairs: pa.Table  # head, tail
    target_pairs: pa.Table  # the mentioned pairs for which a relation was predicted
    facts: pa.Table  # head, relation, tail, text (the score): the predictions other than "no relation"
    candidate_relations: pa.ChunkedArray  # the names of all relations that could have been predicted


class PairLabels(NamedTuple):
    """The training labels of the text model. A pair may have several."""

    pair_indices: np.ndarray
    class_ids: np.ndarray
    class_relation_ids: np.ndarray  # the relation of each class, starting at class 1


def predict_from_scores(scores: pa.Table, requested_pairs: pa.Table | None, no_relation_name: str) -> TextPredictions:
    """Sum the scores of each triple over its rows, and predict the relation with the highest sum for each pair."""
    if requested_pairs is not None:
        scores = scores.filter(is_in_pairs(scores, requested_pairs))
        if not len(scores):
            raise InputError("none of --pairs has a text score")
    sums = scores.group_by(list(TRIPLE_ROLES), use_threads=False).aggregate([("score", "sum")])
    sums = sums.rename_columns({"score_sum": "text"}).sort_by([("text", "descending"), ("relation", "ascending")])
    unique_pairs = find_unique_pairs(sums)
    is_relation = pc.field("relation") != no_relation_name
    return TextPredictions(
        mentioned_pairs=unique_pairs.pairs,
        target_pairs=unique_pairs.pairs,
        facts=sums.take(unique_pairs.first_row_indices).filter(is_relation),
        candidate_relations=pa.chunked_array([sums.filter(is_relation)["relation"].unique()]),
    )


def predict_from_mentions(
    mentions: pa.Table, requested_pairs: pa.Table | None, graph_scorer: GraphScorer
) -> TextPredictions:
    """Train Sm2r by distant supervision, and predict the class with the highest sum of scores for each target pair.

    The targets are `requested_pairs`, or else the pairs that the graph does not link. The latter are also the only
    examples of no relation, so they are split into folds. No model is trained on the pairs that it predicts.
    """
    pairs = find_unique_pairs(mentions).pairs
    mention_pair_indices = to_numpy(lookup_rows(mentions, pairs, PAIR_COLUMNS))
    linked_pair_indices, relation_ids = graph_scorer.find_linking_triples(pairs)
    if requested_pairs is None:
        is_target = ~np.isin(np.arange(len(pairs)), linked_pair_indices)
        if not is_target.any():
            raise InputError("the graph links every mentioned pair")
        fold_masks = _split_into_folds(is_target)
    else:
        is_target = is_in_pairs(pairs, requested_pairs)
        if not is_target.any():
            raise InputError("none of --pairs is mentioned")
        fold_masks = [is_target]

    features = MentionFeatures(mentions["text"].to_pylist())
    fold_score_sums = []
    for is_in_fold in fold_masks:
        # Every fold has the same linked training pairs, and therefore the same classes.
        labels = _label_training_pairs(linked_pair_indices, relation_ids, is_training_pair=~is_in_fold)
        model = _train_text_model(features, mention_pair_indices, labels)
        fold_score_sums.append(_sum_pair_scores(model, mention_pair_indices, is_in_fold))
    best_classes = reduce(torch.Tensor.add_, fold_score_sums).max(dim=1)
    best_class_ids = best_classes.indices.numpy()
    fact_indices = np.flatnonzero(is_target & (best_class_ids != NO_RELATION_CLASS))
    relation_names = graph_scorer.dataset.relation_table["name"].take(labels.class_relation_ids)
    facts = pairs.take(fact_indices).add_column(1, "relation", relation_names.take(best_class_ids[fact_indices] - 1))
    return TextPredictions(
        mentioned_pairs=pairs,
        target_pairs=pairs.filter(is_target),
        facts=facts.append_column("text", pa.array(best_classes.values.numpy()[fact_indices])),
        candidate_relations=relation_names,
    )


def _split_into_folds(is_target: np.ndarray) -> list[np.ndarray]:
    """Return a mask for each of at most FOLD_COUNT non-empty random subsets of the target pairs."""
    target_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_target))
    folds = np.array_split(target_indices, min(FOLD_COUNT, len(target_indices)))
    return [np.isin(np.arange(len(is_target)), fold) for fold in folds]


def _label_training_pairs(
    linked_pair_indices: np.ndarray, relation_ids: np.ndarray, is_training_pair: np.ndarray
) -> PairLabels:
    """Label each training pair with every relation that links it in the graph, or with NO_RELATION_CLASS."""
    is_training_link = is_training_pair[linked_pair_indices]
    positive_pairs = linked_pair_indices[is_training_link]
    positive_relation_ids = relation_ids[is_training_link]
    if not len(positive_pairs):
        raise InputError("no training triple links a mention's head to its tail, so the text model has no examples")

    relation_counts = np.bincount(positive_relation_ids)
    relation_class_count = min(MAX_CLASS_COUNT - 1, int(np.count_nonzero(relation_counts)))
    class_relation_ids = np.argsort(-relation_counts, kind="stable")[:relation_class_count]
    class_by_relation = np.full(len(relation_counts), NO_RELATION_CLASS)  # rarer relations keep this class
    class_by_relation[class_relation_ids] = 1 + np.arange(relation_class_count)

    # Most mentioned pairs are unlinked. Without downsampling, the model would predict no relation for nearly all.
    unlinked_pairs = np.setdiff1d(np.flatnonzero(is_training_pair), positive_pairs)
    negative_pairs = np.random.default_rng(0).permutation(unlinked_pairs)[: len(positive_pairs)]
    return PairLabels(
        pair_indices=np.append(positive_pairs, negative_pairs),
        class_ids=np.append(class_by_relation[positive_relation_ids], np.full(len(negative_pairs), NO_RELATION_CLASS)),
        class_relation_ids=class_relation_ids,
    )


def _train_text_model(features: MentionFeatures, mention_pair_indices: np.ndarray, labels: PairLabels) -> Sm2r:
    """Train on every combination of a mention and a label of its pair."""
    label_table = pa.table({"pair_index": labels.pair_indices, "class_id": labels.class_ids})
    mention_table = pa.table({"pair_index": mention_pair_indices, "mention_id": np.arange(len(mention_pair_indices))})
    examples = label_table.join(mention_table, "pair_index", join_type="inner")
    examples = examples.sort_by([("mention_id", "ascending"), ("class_id", "ascending")])
    model = Sm2r(features, class_count=1 + len(labels.class_relation_ids))
    model.fit_examples(examples["mention_id"].to_numpy(), examples["class_id"].to_numpy())
    return model


def _sum_pair_scores(model: Sm2r, mention_pair_indices: np.ndarray, is_target: np.ndarray) -> torch.Tensor:
    """Return the (pairs, classes) float64 sums of scores over each target pair's mentions. Other rows are 0."""
    score_sums = torch.zeros(len(is_target), model.class_count, dtype=torch.float64)
    pair_indices = torch.tensor(mention_pair_indices)
    target_mention_ids = torch.from_numpy(np.flatnonzero(is_target[mention_pair_indices]))
    for mention_ids in target_mention_ids.split(MENTIONS_PER_BATCH):
        score_sums.index_add_(0, pair_indices[mention_ids], model.score_mentions(mention_ids).double())
    return score_sums
