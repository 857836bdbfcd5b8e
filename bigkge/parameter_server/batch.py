"""A training batch, and the interfaces of the sampler that produces it and the step that consumes it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bigkge.parameter_server.table import EmbeddingTable


class TrainingBatch(NamedTuple):
    """`n` triples, each as an anchor, a relation and a target. The negatives replace the target."""

    position: int  # of the first triple in the training stream
    entity_ids: Tensor  # int32 row indices: n anchors, n targets, then the negatives
    relation_ids: Tensor  # int32 row indices: n relations, the shared parameter rows, then any relation candidates
    directions: Tensor  # (n,) float32: +1 if the target is the tail, -1 if it is the head
    self_loop_weights: Tensor  # (n,) float32: the weight of the anchor as its own negative; empty for the margin loss
    negative_log_counts: Tensor | None = None  # the log of each negative's expected draws, if sampling is corrected
    rate_factor: float = 1.0  # multiplies the learning rate
    weights: Tensor | None = None  # (n,) float32: the factor of each triple's loss, if the dataset is weighted

    def to_device(self, device: torch.device) -> TrainingBatch:
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in self._asdict().items() if isinstance(value, Tensor)
        }
        return self._replace(**tensors)

    def split_entity_ids(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the anchor ids, the target ids and the negative ids."""
        triple_count = len(self.directions)
        anchor_ids = self.entity_ids[:triple_count]
        target_ids = self.entity_ids[triple_count : 2 * triple_count]
        negative_ids = self.entity_ids[2 * triple_count :]
        return anchor_ids, target_ids, negative_ids


class BatchSampler(Protocol):
    def __call__(self, positions: range, max_batch_size: int, /) -> Iterator[TrainingBatch]:
        """Yield the triples at `positions` of the training stream, in batches of at most `max_batch_size`."""


class TrainStep(Protocol):
    def __call__(
        self, entity_table: EmbeddingTable, relation_table: EmbeddingTable, batch: TrainingBatch, /
    ) -> Tensor | float:
        """Update in place the rows that `batch` indexes, and return the summed loss."""
