"""Samplers turn positions in the triple stream into batches: they choose each corrupted side, and the negatives."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig
from bigkge.graph.dataset import Dataset
from bigkge.kernels.cpu.sampling import (
    PROBABILITY_SCALE,
    StridedTriples,
    gather_weights,
    generate_random_int,
    sample_corruption_sides,
    sample_negatives,
)
from bigkge.kernels.cpu.structures import BatchArrays
from bigkge.parameter_server.batch import BatchSampler, TrainingBatch
from bigkge.training.epoch_order import EpochPermutation, TripleStream
from bigkge.training.negative_distribution import NegativeDistribution
from bigkge.utils.arrays import to_numpy
from bigkge.utils.partitioning import ceil_div

MAX_DEVICE_MEMORY_FRACTION = 0.25  # of a GPU's free memory, for the training triples
BYTES_PER_TRIPLE = 12


class StreamingSampler:
    """Reads windows from Parquet, and samples on the CPU.

    `symmetric_mask` (relation_count,) marks the relations that get no self-loop negative. Batches are put on `device`.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: TrainingConfig,
        device: torch.device,
        symmetric_mask: np.ndarray | None = None,
        reader_count: int = 1,
    ) -> None:
        self._stream = TripleStream(dataset, config.seed, reader_count)
        self._entity_count = dataset.entity_count
        self._device = device
        self._chunk_size, self._negatives_per_chunk = config.get_negative_sharing(dataset.entity_count)
        self._uses_all_entities = config.loss == "full-softmax"
        self._corrects_sampling = config.corrects_sampling
        uses_degrees = config.degree_fraction > 0 and not self._uses_all_entities
        self._negative_distribution = NegativeDistribution(dataset, config, device) if uses_degrees else None

        head_probabilities = to_numpy(dataset.relation_table["head_probability"])
        if config.sampling == "unif":
            head_probabilities = np.full_like(head_probabilities, 0.5)
        self._scaled_head_probabilities = (PROBABILITY_SCALE * head_probabilities).astype(np.float32)

        self._split_at_windows = config.loss != "margin" or config.batch_size == 1
        self._has_self_loop_negatives = config.loss != "margin"
        self._self_loop_weights = np.full(len(head_probabilities), config.self_loop_weight, np.float32)
        if symmetric_mask is not None:
            # No translation ranks both (h, r, t) and (t, r, h) above their self-loops, and trying harms other ranks.
            self._self_loop_weights[symmetric_mask] = 0

    def __call__(self, positions: range, max_batch_size: int) -> Iterator[TrainingBatch]:
        for batch_positions in self._stream.split_positions(positions, max_batch_size, self._split_at_windows):
            window_ranges = self._stream.split_positions(batch_positions, max_batch_size)
            yield _concatenate_batches([self._sample_batch(window_range) for window_range in window_ranges])

    def _sample_batch(self, positions: range) -> TrainingBatch:
        epoch, epoch_offset = divmod(positions.start, self._stream.triple_count)
        permutation = self._stream.get_permutation(epoch)
        batch_size = len(positions)

        entity_ids = np.empty(2 * batch_size + self._count_negatives(batch_size), np.int32)
        arrays = BatchArrays(
            anchor_ids=entity_ids[:batch_size],
            target_ids=entity_ids[batch_size : 2 * batch_size],
            negative_ids=entity_ids[2 * batch_size :],
            relation_ids=np.empty(batch_size, np.int32),
            directions=np.empty(batch_size, np.float32),
            self_loop_weights=np.empty(batch_size if self._has_self_loop_negatives else 0, np.float32),
        )
        triples, window_weights = self._read_triples(permutation, epoch_offset)
        sample_corruption_sides(
            triples,
            permutation.side_rng_key,
            epoch_offset,
            self._scaled_head_probabilities,
            self._self_loop_weights,
            arrays,
        )
        first_counter = self._get_first_negative_counter(epoch_offset)
        sample_negatives(permutation.negative_rng_key, first_counter, self._get_sample_bound(), arrays.negative_ids)

        batch = TrainingBatch(
            position=positions.start,
            entity_ids=self._to_device(entity_ids),
            relation_ids=self._to_device(arrays.relation_ids),
            directions=self._to_device(arrays.directions),
            self_loop_weights=self._to_device(arrays.self_loop_weights),
        )
        if window_weights is not None:
            weights = np.empty(batch_size, np.float32)
            gather_weights(triples, window_weights, weights)
            batch = batch._replace(weights=self._to_device(weights))
        return self._convert_negative_samples(batch)

    def _get_sample_bound(self) -> int:
        return self._negative_distribution.sample_bound if self._negative_distribution else self._entity_count

    def _convert_negative_samples(self, batch: TrainingBatch) -> TrainingBatch:
        """Turn the negatives of `batch`, which are uniform samples below `_get_sample_bound()`, into entity ids."""
        if self._uses_all_entities:
            _, _, negative_ids = batch.split_entity_ids()
            negative_ids.view(-1, self._entity_count)[:] = torch.arange(self._entity_count, device=self._device)
        elif self._negative_distribution:
            _, _, negative_ids = batch.split_entity_ids()
            negative_ids[:] = self._negative_distribution.find_entities(negative_ids)
            if self._corrects_sampling:
                return batch._replace(negative_log_counts=self._negative_distribution.get_log_counts(negative_ids))
        return batch

    def _read_triples(
        self, permutation: EpochPermutation, epoch_offset: int
    ) -> tuple[StridedTriples, np.ndarray | None]:
        """Return the window whose first row is triple `epoch_offset` of the epoch, and its weights if it has any."""
        order_index, window_offset = divmod(epoch_offset, self._stream.window_size)
        heads, relations, tails, *weights = self._stream.read_window(int(permutation.window_indices[order_index]))
        stride = permutation.strides[order_index]
        first_row = (permutation.starts[order_index] + window_offset * stride) % permutation.lengths[order_index]
        return StridedTriples(heads, relations, tails, first_row, stride), weights[0] if weights else None

    def _count_negatives(self, batch_size: int) -> int:
        return ceil_div(batch_size, self._chunk_size) * self._negatives_per_chunk

    def _get_first_negative_counter(self, epoch_offset: int) -> int:
        return epoch_offset // self._chunk_size * self._negatives_per_chunk

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)


class DeviceSampler(StreamingSampler):
    """Keeps all training triples on `device`, and draws the same samples there as `StreamingSampler`."""

    def __init__(
        self, dataset: Dataset, config: TrainingConfig, device: torch.device, symmetric_mask: np.ndarray | None = None
    ) -> None:
        super().__init__(dataset, config, device, symmetric_mask)
        self._triples = torch.empty(dataset.count_triples("train"), 3, dtype=torch.int32, device=device)
        self._weights = None
        if dataset.has_weights:
            weights = np.concatenate([dataset.read_window_weights(index) for index in range(dataset.window_count)])
            self._weights = torch.from_numpy(weights).to(device)
        for index, window in enumerate(self._triples.split(dataset.window_size)):
            columns = torch.from_numpy(np.stack(dataset.read_window(index)))
            window.copy_(columns.to(device).T)
        self._device_scaled_head_probabilities = self._to_device(self._scaled_head_probabilities)
        self._device_self_loop_weights = self._to_device(self._self_loop_weights)

    def __call__(self, positions: range, max_batch_size: int) -> Iterator[TrainingBatch]:
        for batch_positions in self._stream.split_positions(positions, max_batch_size, split_at_windows=False):
            yield self._sample_batch(batch_positions)

    def _sample_batch(self, positions: range) -> TrainingBatch:
        epoch, first_offset = divmod(positions.start, self._stream.triple_count)
        permutation = self._stream.get_permutation(epoch)
        batch_size = len(positions)

        epoch_offsets = torch.arange(first_offset, first_offset + batch_size, device=self._device)
        rows = self._find_rows(permutation, epoch_offsets)
        heads, relation_ids, tails = self._triples[rows].unbind(1)
        side_samples = generate_random_int(permutation.side_rng_key, epoch_offsets, PROBABILITY_SCALE)
        corrupts_head = side_samples < self._device_scaled_head_probabilities[relation_ids]
        anchor_ids = tails.where(corrupts_head, heads)
        target_ids = heads.where(corrupts_head, tails)

        counters = torch.arange(self._count_negatives(batch_size), device=self._device)
        counters += self._get_first_negative_counter(first_offset)
        negative_ids = generate_random_int(permutation.negative_rng_key, counters, self._get_sample_bound()).int()

        self_loop_count = batch_size if self._has_self_loop_negatives else 0
        batch = TrainingBatch(
            position=positions.start,
            entity_ids=torch.cat([anchor_ids, target_ids, negative_ids]),
            relation_ids=relation_ids.contiguous(),
            directions=1 - 2 * corrupts_head.float(),
            self_loop_weights=self._device_self_loop_weights[relation_ids[:self_loop_count]],
            weights=None if self._weights is None else self._weights[rows],
        )
        return self._convert_negative_samples(batch)

    def _find_rows(self, permutation: EpochPermutation, epoch_offsets: Tensor) -> Tensor:
        """Return the rows of the triples at these offsets of the epoch."""
        window_size = self._stream.window_size
        window_orders = np.stack(
            [permutation.window_indices, permutation.lengths, permutation.starts, permutation.strides]
        )
        window_indices, lengths, starts, strides = self._to_device(window_orders)[:, epoch_offsets // window_size]
        window_rows = (starts + epoch_offsets % window_size * strides) % lengths
        return window_indices * window_size + window_rows


def _concatenate_batches(batches: list[TrainingBatch]) -> TrainingBatch:
    """Join consecutive batches. If there are several, each triple must have its own negative."""
    if len(batches) == 1:
        return batches[0]
    weights = [batch.weights for batch in batches if batch.weights is not None]
    return TrainingBatch(
        position=batches[0].position,
        entity_ids=torch.cat([batch.entity_ids.view(3, -1) for batch in batches], dim=1).flatten(),
        relation_ids=torch.cat([batch.relation_ids for batch in batches]),
        directions=torch.cat([batch.directions for batch in batches]),
        self_loop_weights=torch.cat([batch.self_loop_weights for batch in batches]),
        weights=torch.cat(weights) if weights else None,
    )


def create_sampler(
    dataset: Dataset, config: TrainingConfig, device: torch.device, symmetric_mask: np.ndarray | None, thread_count: int
) -> BatchSampler:
    """Return a sampler whose batches are on `device`: a `DeviceSampler` if that is a GPU that the triples fit on."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if BYTES_PER_TRIPLE * dataset.count_triples("train") < MAX_DEVICE_MEMORY_FRACTION * free_bytes:
            return DeviceSampler(dataset, config, device, symmetric_mask)
    return StreamingSampler(dataset, config, device, symmetric_mask, thread_count)
