"""The text model Sm2r (Weston et al. 2013).

score(mention, relation) = dot(sum of the mention's feature embeddings, the relation's embedding)
"""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from bigkge.utils.progress import show_progress

EMBEDDING_DIM = 50
BATCH_SIZE = 256
LEARNING_RATE = 0.01
MARGIN = 1
MIN_EPOCH_COUNT = 10
MIN_UPDATE_COUNT = 500  # gives a small corpus more epochs

MentionFeature = str | tuple[str, ...]


class MentionFeatures:
    """The feature ids of each mention. Its features are its words, its word bigrams and its complete text."""

    def __init__(self, texts: Sequence[str]) -> None:
        id_by_feature: dict[MentionFeature, int] = {}
        feature_ids = []
        bag_sizes = []
        for text in texts:
            words = re.findall(r"\w+", text.lower())
            features: list[MentionFeature] = [*words, *pairwise(words), (text,)]
            unique_features = dict.fromkeys(features)
            feature_ids += [id_by_feature.setdefault(feature, len(id_by_feature)) for feature in unique_features]
            bag_sizes.append(len(unique_features))
        self.feature_count = len(id_by_feature)
        self._feature_ids = torch.tensor(feature_ids)
        self._bag_sizes = torch.tensor(bag_sizes)
        self._bag_offsets = self._bag_sizes.cumsum(0) - self._bag_sizes

    def gather_bags(self, mention_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mentions' concatenated feature ids and the offset of each mention, as `embedding_bag` takes."""
        bag_sizes = self._bag_sizes[mention_ids]
        bag_offsets = bag_sizes.cumsum(0) - bag_sizes
        index_shifts = (self._bag_offsets[mention_ids] - bag_offsets).repeat_interleave(bag_sizes)
        return self._feature_ids[torch.arange(len(index_shifts)) + index_shifts], bag_offsets


class Sm2r:
    """A class is a relation, or the absence of one."""

    def __init__(self, features: MentionFeatures, class_count: int) -> None:
        self._features = features
        self.class_count = class_count
        self._generator = torch.Generator().manual_seed(0)
        self._feature_embeddings = torch.zeros(features.feature_count, EMBEDDING_DIM)
        self._class_embeddings = _clip_norm(torch.randn(class_count, EMBEDDING_DIM, generator=self._generator))

    def fit_examples(self, mention_ids: np.ndarray, class_ids: np.ndarray) -> None:
        """Train on the examples (mention_ids[i], class_ids[i]). A mention may have several classes."""
        example_mentions = torch.tensor(mention_ids, dtype=torch.int64)
        example_classes = torch.tensor(class_ids, dtype=torch.int64)
        positive_keys = self._encode_keys(example_mentions, example_classes).sort().values
        example_count = len(mention_ids)
        epoch_count = max(MIN_EPOCH_COUNT, MIN_UPDATE_COUNT * BATCH_SIZE // max(BATCH_SIZE, example_count))
        with show_progress("training the text model", epoch_count * example_count, "mentions") as progress_bar:
            for _ in range(epoch_count):
                for indices in torch.randperm(example_count, generator=self._generator).split(BATCH_SIZE):
                    self._train_batch(example_mentions[indices], example_classes[indices], positive_keys)
                    progress_bar.advance(len(indices))

    def score_mentions(self, mention_ids: Tensor) -> Tensor:
        """Return the scores, of shape (mentions, class_count)."""
        feature_ids, bag_offsets = self._features.gather_bags(mention_ids)
        return _compute_scores(feature_ids, bag_offsets, self._feature_embeddings, self._class_embeddings)

    def _train_batch(self, mention_ids: Tensor, class_ids: Tensor, positive_keys: Tensor) -> None:
        """Take one SGD step on the sum of max(0, MARGIN - positive score + negative score).

        Each example has two negatives: a random class for its own mention, and one for another mention of the batch.
        The second makes scores comparable between mentions, which the ranking of facts requires.
        """
        feature_ids, bag_offsets = self._features.gather_bags(mention_ids)
        unique_feature_ids, inverse_indices = feature_ids.unique(return_inverse=True)
        feature_embeddings = self._feature_embeddings[unique_feature_ids].requires_grad_()
        class_embeddings = self._class_embeddings.clone().requires_grad_()
        scores = _compute_scores(inverse_indices, bag_offsets, feature_embeddings, class_embeddings)

        rows = torch.arange(len(mention_ids))
        negative_rows = torch.stack([rows, rows.roll(1)])
        negative_class_ids = torch.randint(self.class_count, negative_rows.shape, generator=self._generator)
        negative_keys = self._encode_keys(mention_ids[negative_rows], negative_class_ids)
        nearest_indices = torch.searchsorted(positive_keys, negative_keys) % len(positive_keys)
        is_true_negative = positive_keys[nearest_indices] != negative_keys
        violations = (MARGIN - scores[rows, class_ids] + scores[negative_rows, negative_class_ids]).relu()
        loss = (violations * is_true_negative).sum()

        feature_grad, class_grad = torch.autograd.grad(loss, (feature_embeddings, class_embeddings))
        updated_features = feature_embeddings.detach() - LEARNING_RATE * feature_grad
        self._feature_embeddings[unique_feature_ids] = _clip_norm(updated_features)
        self._class_embeddings = _clip_norm(self._class_embeddings - LEARNING_RATE * class_grad)

    def _encode_keys(self, mention_ids: Tensor, class_ids: Tensor) -> Tensor:
        return mention_ids * self.class_count + class_ids


def _compute_scores(
    feature_ids: Tensor, bag_offsets: Tensor, feature_embeddings: Tensor, class_embeddings: Tensor
) -> Tensor:
    return embedding_bag(feature_ids, feature_embeddings, bag_offsets, mode="sum") @ class_embeddings.T


def _clip_norm(vectors: Tensor) -> Tensor:
    """Scale each row to an L2 norm of at most 1."""
    return vectors.renorm(p=2, dim=0, maxnorm=1)
