"""The CPU steps for models that are a query transform and a comparator."""

import threading

import numpy as np
import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig
from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.block_distances import QUERIES_PER_BLOCK
from bigkge.kernels.cpu.comparator_step import (
    ComparatorInputs,
    ComparatorSettings,
    PrecomputedQueries,
    allocate_comparator_workspace,
    create_comparator_kernel,
    create_comparator_step,
)
from bigkge.kernels.cpu.structures import allocate_aligned
from bigkge.models.base import Model, Query
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.training.steps.autograd import AutogradStep, MiniBatch, NegativeSet, TripleRows
from bigkge.training.steps.cpu import convert_batch, get_weight_array
from bigkge.training.steps.gathered_rows import GatheredRows

EXACT_SAMPLE_COUNT = 1e20  # keeps every negative whose probability is representable


class ComparatorStep(threading.local):
    """The fused step for the built-in transforms. `threading.local` gives each calling thread its own workspace."""

    def __init__(
        self, kernel_config: KernelConfig, config: TrainingConfig, entity_count: int, relation_row_count: int
    ) -> None:
        chunk_size, negative_count = config.get_negative_sharing(entity_count)
        relation_candidate_count = relation_row_count if kernel_config.use_relation_prediction else 0
        self._config = config
        self._kernel = create_comparator_step(kernel_config)
        self._workspace = allocate_comparator_workspace(
            kernel_config, chunk_size, negative_count, relation_candidate_count
        )

    def __call__(self, entities: EmbeddingTable, relations: EmbeddingTable, batch: TrainingBatch) -> float:
        return self._kernel(
            entities.to_numpy(),
            relations.to_numpy(),
            convert_batch(batch),
            _get_comparator_inputs(batch),
            _create_settings(self._config, batch),
            self._workspace,
        )


class TorchTransformStep(AutogradStep, threading.local):
    """The autograd step with the fused comparator, for a model whose query transform exists only in torch."""

    def __init__(self, model: Model, kernel_config: KernelConfig, config: TrainingConfig, entity_count: int) -> None:
        super().__init__(model, config)
        chunk_size, self._negative_count = config.get_negative_sharing(entity_count)
        self._kernel = create_comparator_kernel(kernel_config)
        self._workspace = allocate_comparator_workspace(kernel_config, chunk_size, self._negative_count, 0)
        self._queries = PrecomputedQueries(
            vectors=allocate_aligned(chunk_size + QUERIES_PER_BLOCK, 2, kernel_config.padded_dim),
            offsets=allocate_aligned(chunk_size),
            vector_grads=allocate_aligned(chunk_size, 2, kernel_config.padded_dim),
            offset_grads=allocate_aligned(chunk_size),
        )

    def _compute_entity_loss(
        self,
        entity_rows: GatheredRows,
        batch: TrainingBatch,
        mini_batch: MiniBatch,
        triples: TripleRows,
        negatives: NegativeSet,
    ) -> Tensor:
        """Return a linear function of the kernel's inputs that has the loss's value and its gradients."""
        valid_mask = mini_batch.valid_mask
        indices = mini_batch.indices[valid_mask]
        chunk = batch._replace(
            position=batch.position + int(indices[0]),
            entity_ids=torch.cat([triples.anchor_ids[valid_mask], triples.target_ids[valid_mask], negatives.ids]),
            relation_ids=batch.relation_ids[indices],
            directions=batch.directions[indices],
            self_loop_weights=batch.self_loop_weights[indices],
            negative_log_counts=negatives.log_counts,
            weights=None if batch.weights is None else batch.weights[indices],
        )
        directions = mini_batch.directions if isinstance(mini_batch.directions, int) else mini_batch.directions[..., 0]
        query = triples.model.build_query(triples.anchors, triples.relations, directions)
        query_inputs = self._store_queries(query, valid_mask)
        loss = self._kernel(
            entity_rows.table.to_numpy(),
            convert_batch(chunk),
            _get_comparator_inputs(chunk),
            self._queries,
            _create_settings(self._config, chunk),
            self._workspace,
        )

        dim = self._config.dim
        entity_grads = torch.from_numpy(self._workspace.entity_grads.values)
        triple_grads = entity_grads[len(self._workspace.negatives.biases) :][: 2 * len(indices), :dim]
        inputs_and_grads = [
            *query_inputs,
            (triples.anchors[valid_mask], triple_grads[0::2]),
            (triples.targets[valid_mask], triple_grads[1::2]),
            (entity_rows.gather_rows(negatives.ids)[:, 0], entity_grads[: self._negative_count, :dim]),
        ]
        linear_function = torch.stack([(values * grad.clone()).sum() for values, grad in inputs_and_grads]).sum()
        entity_grads.zero_()
        return linear_function - linear_function.detach() + loss

    def _store_queries(self, query: Query, valid_mask: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Copy the valid queries to the kernel's buffers. Return each of their fields with its gradient's buffer."""
        count = int(valid_mask.sum())
        vectors = torch.from_numpy(self._queries.vectors)[:count, :, : self._config.dim]
        vector_grads = torch.from_numpy(self._queries.vector_grads)[:count, :, : self._config.dim]
        offsets = torch.from_numpy(self._queries.offsets)[:count]
        offset_grads = torch.from_numpy(self._queries.offset_grads)[:count]
        fields = [
            (query.vector, vectors[:, 0], vector_grads[:, 0]),
            (query.candidate_parameter, vectors[:, 1], vector_grads[:, 1]),
            (query.offset, offsets, offset_grads),
        ]
        inputs_and_grads = []
        for values, buffer, grad_buffer in fields:
            if values is not None:
                valid_values = values.expand(*valid_mask.shape, *buffer.shape[1:])[valid_mask]
                buffer.copy_(valid_values.detach())
                inputs_and_grads.append((valid_values, grad_buffer))
        return inputs_and_grads


def _get_comparator_inputs(batch: TrainingBatch) -> ComparatorInputs:
    log_counts = batch.negative_log_counts
    return ComparatorInputs(
        triple_weights=get_weight_array(batch),
        negative_log_counts=np.empty(0, np.float32) if log_counts is None else log_counts.numpy(),
        relation_candidate_ids=batch.relation_ids.numpy()[len(batch.directions) :],
    )


def _create_settings(config: TrainingConfig, batch: TrainingBatch) -> ComparatorSettings:
    return ComparatorSettings(
        learning_rate=np.float32(config.learning_rate * batch.rate_factor),
        temperature=np.float32(config.temperature),
        margin=np.float32(config.margin),
        n3_weight=np.float32(config.n3_weight),
        relation_prediction_weight=np.float32(config.relation_weight),
        gradient_sample_count=np.float32(config.gradient_sample_count or EXACT_SAMPLE_COUNT),
        random_key=hash((config.seed, batch.position)),  # integers hash alike in every process
    )
