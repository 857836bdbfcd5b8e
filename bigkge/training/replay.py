"""Replaying a base graph's triples while a model is extended, with the new entities among their negatives.

In a graph of N entities and T triples, with K uniform negatives for each triple, an epoch uses each entity as a
negative T K / N times. That gradient keeps its score low for the queries that it does not answer, and the added triples
alone supply almost none of it. If k of a replayed triple's negatives are drawn from the M new entities, then

    R = (T K / N) M / k

replayed triples in each epoch restore that count. R depends on M and on the graph's density, but not on its size.
A softmax that is corrected for sampling gives the same gradient if their expected number of draws is taken as K / N.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig
from bigkge.distributed.context import DistributedContext
from bigkge.graph.dataset import Dataset
from bigkge.kernels.cpu.sampling import generate_random_int
from bigkge.parameter_server.batch import BatchSampler, TrainingBatch
from bigkge.training.sampler import StreamingSampler
from bigkge.training.trainer import SymmetryFinder, Trainer
from bigkge.utils.partitioning import ceil_div

# The other negatives are base entities, which keep the softmax's normalizer close to its value in training.
NEW_NEGATIVE_FRACTION = 0.25
MIN_BATCHES_PER_EPOCH = 16  # so that the gradients of the added and the replayed triples alternate within an epoch
REPLAY_SEED_KEY = 3  # distinguishes this random stream from those of `epoch_order` and `initialization`


class ReplayPlan(NamedTuple):
    base_dataset: Dataset
    new_entity_ids: Tensor  # (M,)
    new_negative_count: int  # k
    triples_per_epoch: float  # R


def plan_replay(base_dataset: Dataset, entity_count: int, new_entity_ids: Tensor, config: TrainingConfig) -> ReplayPlan:
    """`entity_count` is that of the merged graph. R is at most T, and is 0 if there is no new entity."""
    _, negative_count = config.get_negative_sharing(entity_count)
    new_entity_count = len(new_entity_ids)
    expected_count = negative_count * new_entity_count / entity_count  # of new entities among K uniform negatives
    preferred_count = min(new_entity_count, int(NEW_NEGATIVE_FRACTION * negative_count))
    new_negative_count = max(1, preferred_count, math.ceil(expected_count))
    triples_per_epoch = base_dataset.count_triples("train") * expected_count / new_negative_count
    return ReplayPlan(base_dataset, new_entity_ids, new_negative_count, triples_per_epoch)


class ReplayTrainer(Trainer):
    """Trains on `dataset`, the added triples, and replays base triples in proportion. Positions index `dataset`."""

    def __init__(
        self,
        context: DistributedContext,
        dataset: Dataset,
        config: TrainingConfig,
        plan: ReplayPlan,
        find_symmetric: SymmetryFinder,
    ) -> None:
        super().__init__(context, dataset, config, find_symmetric=find_symmetric)
        self._plan = plan
        self._replay_ratio = plan.triples_per_epoch / dataset.count_triples("train")
        self._chunk_size, self._negatives_per_chunk = config.get_negative_sharing(dataset.entity_count)
        self._new_entity_ids = plan.new_entity_ids.to(self._storage_device, torch.int32)
        self._negative_key = int(np.random.default_rng([config.seed, REPLAY_SEED_KEY]).integers(1 << 63))

    def get_sync_interval(self) -> int:
        """Return the number of positions that train as many triples as the transport's interval."""
        return math.ceil(self.transport.sync_interval / (1 + self._replay_ratio))

    @override
    def train_range(self, positions: range) -> float:
        return super().train_range(positions) * len(positions) / (len(positions) + len(self._map_positions(positions)))

    @override
    def _create_sampler(self, symmetric_mask: np.ndarray | None) -> BatchSampler:
        sample_added = super()._create_sampler(symmetric_mask)
        base_dataset = self._plan.base_dataset
        base_mask = None if symmetric_mask is None else symmetric_mask[: base_dataset.relation_count]
        # A `DeviceSampler` would read the whole base graph.
        sample_base = StreamingSampler(
            base_dataset, self.config, self._storage_device, base_mask, self.context.thread_count
        )
        update_size = max(self._chunk_size, self._alignment)
        updates_per_batch = ceil_div(self.dataset.count_triples("train"), MIN_BATCHES_PER_EPOCH * update_size)

        def sample_interleaved(positions: range, max_batch_size: int) -> Iterator[TrainingBatch]:
            for added_batch in sample_added(positions, min(max_batch_size, updates_per_batch * update_size)):
                yield added_batch
                added_positions = range(added_batch.position, added_batch.position + len(added_batch.directions))
                for base_batch in sample_base(self._map_positions(added_positions), max_batch_size):
                    self._insert_new_negatives(base_batch)
                    yield base_batch._replace(position=added_batch.position)

        return sample_interleaved

    def _map_positions(self, positions: range) -> range:
        """Return the positions in the base graph's stream to replay with `positions`, as a whole number of chunks."""
        start_chunk = math.ceil(positions.start * self._replay_ratio / self._chunk_size)
        stop_chunk = math.ceil(positions.stop * self._replay_ratio / self._chunk_size)
        return range(start_chunk * self._chunk_size, stop_chunk * self._chunk_size)

    def _insert_new_negatives(self, batch: TrainingBatch) -> None:
        """Overwrite the first k negatives of each chunk with uniform samples of the new entities."""
        new_negative_count = self._plan.new_negative_count
        _, _, negative_ids = batch.split_entity_ids()
        replaced_ids = negative_ids.view(-1, self._negatives_per_chunk)[:, :new_negative_count]
        counters = torch.arange(replaced_ids.numel(), device=negative_ids.device).view(replaced_ids.shape)
        counters += batch.position // self._chunk_size * new_negative_count
        indices = generate_random_int(self._negative_key, counters, len(self._new_entity_ids))
        replaced_ids[:] = self._new_entity_ids[indices]
        if batch.negative_log_counts is not None:
            log_counts = batch.negative_log_counts.view(-1, self._negatives_per_chunk)
            log_counts[:, :new_negative_count] = math.log(self._negatives_per_chunk / self.dataset.entity_count)
