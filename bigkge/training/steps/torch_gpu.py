"""The GPU steps in plain torch. No shape depends on a tensor's values, so the host never waits for the device."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from bigkge.config.training_config import TrainingConfig
from bigkge.models.base import Model, Query
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.training.losses import MASKED_LOGIT, TargetScorer, compute_logit_loss
from bigkge.training.steps.autograd import AutogradStep, MiniBatch, NegativeSet, TripleRows, get_self_loop_weights
from bigkge.training.steps.concurrency import MARGIN_ENTITIES_PER_TRIPLE, count_concurrent_chunks
from bigkge.training.steps.gathered_rows import AveragedRows, DenselyUpdatedRows, GatheredRows
from bigkge.training.steps.matmul_logits import (
    OPERAND_ALIGNMENT,
    LogitSettings,
    NegativeMatrix,
    compute_negative_logits,
)
from bigkge.utils.partitioning import ceil_div


class UngroupedStep(AutogradStep):
    """The autograd step for any model and loss. It gathers a relation for each triple, since grouping synchronizes."""

    def _split_batch(self, batch: TrainingBatch) -> list[MiniBatch]:
        return self._split_in_order(batch, self._mini_batch_size)


class ConcurrentMarginStep(UngroupedStep):
    """Replaces the Triton margin kernel. Where concurrent writes would leave one of a row's updates, it averages."""

    MAX_CONCURRENT_TRIPLES = 1 << 13  # about as many as the kernel has in flight
    rows_class = AveragedRows

    def __init__(self, model: Model, config: TrainingConfig, entity_count: int) -> None:
        super().__init__(model, config)
        self._mini_batch_size = min(self.MAX_CONCURRENT_TRIPLES, max(1, entity_count // MARGIN_ENTITIES_PER_TRIPLE))


class MatmulStep(AutogradStep):
    """The step for shared negatives and a comparator that is a matrix product, with operands of `operand_dtype`.

    An update has up to `max_chunk_count` chunks, each with its own negatives, which amortizes the kernel launches.
    """

    rows_class = DenselyUpdatedRows

    def __init__(
        self, model: Model, config: TrainingConfig, operand_dtype: torch.dtype, max_chunk_count: int = 1
    ) -> None:
        super().__init__(model, config)
        self.logit_settings = LogitSettings(config.temperature, operand_dtype, reduces_logits=config.loss != "sigmoid")
        self.max_chunk_count = max_chunk_count

    def _split_batch(self, batch: TrainingBatch) -> list[MiniBatch]:
        """Return mini-batches of complete chunks, followed by the incomplete chunk if there is one."""
        chunk_size = self._config.chunk_size
        complete_chunk_count, remainder = divmod(len(batch.directions), chunk_size)
        sizes = []
        chunk_index = 0
        while chunk_index < complete_chunk_count:
            max_chunk_count = min(self.max_chunk_count, complete_chunk_count - chunk_index)
            triples_trained = batch.position + chunk_index * chunk_size
            chunk_count = count_concurrent_chunks(triples_trained, chunk_size, max_chunk_count)
            sizes.append(chunk_count * chunk_size)
            chunk_index += chunk_count
        return self._split_in_order(batch, [*sizes, remainder] if remainder else sizes)

    def _assign_negatives(self, batch: TrainingBatch, mini_batches: list[MiniBatch]) -> list[NegativeSet]:
        """Return sets of shape (chunk_count, negative_count). The padding repeats an id, with a probability of zero."""
        chunk_counts = [ceil_div(len(mini_batch.indices), self._config.chunk_size) for mini_batch in mini_batches]
        _, _, negative_ids = batch.split_entity_ids()
        ids = negative_ids.view(sum(chunk_counts), -1)
        if batch.negative_log_counts is None:
            log_counts = batch.directions.new_zeros(ids.shape)
        else:
            log_counts = batch.negative_log_counts.view_as(ids)
        if padding := -ids.shape[1] % OPERAND_ALIGNMENT:
            ids = torch.cat([ids, ids[:, :1].expand(-1, padding)], 1)
            log_counts = pad(log_counts, (0, padding), value=-MASKED_LOGIT)
        return list(map(NegativeSet, ids.split(chunk_counts), log_counts.split(chunk_counts), strict=True))

    def _compute_entity_loss(
        self,
        entity_rows: GatheredRows,
        batch: TrainingBatch,
        mini_batch: MiniBatch,
        triples: TripleRows,
        negatives: NegativeSet,
    ) -> Tensor:
        model = triples.model
        assert negatives.log_counts is not None
        embeddings = entity_rows.gather_rows(negatives.ids).squeeze(-2)
        negative_matrix = NegativeMatrix.create(negatives.ids, negatives.log_counts, embeddings, triples.target_ids)
        query = model.build_query(triples.anchors, triples.relations, self._get_directions(batch, mini_batch))
        chunk_query = reshape_into_chunks(query, triples.anchors.shape, chunk_count=len(negatives.ids))
        chunk_logits = compute_negative_logits(model, chunk_query, negative_matrix, self.logit_settings)
        negative_logits = chunk_logits.flatten(0, 1)[:, None]
        return self._sum_losses(batch, mini_batch, triples, partial(model.compare, query), negative_logits)

    def _get_directions(self, batch: TrainingBatch, mini_batch: MiniBatch) -> Tensor | int:
        """A reciprocal relation always predicts a tail, so the queries for a head need not be computed."""
        return 1 if self._model.reciprocal else batch.directions[mini_batch.indices]

    def _sum_losses(
        self,
        batch: TrainingBatch,
        mini_batch: MiniBatch,
        triples: TripleRows,
        score_targets: TargetScorer,
        negative_logits: Tensor,
    ) -> Tensor:
        """`negative_logits` is (triple_count, 1, count). Under the softmax, one logit may stand for several."""

        def compute_logits(targets: Tensor) -> Tensor:
            return self._config.temperature * score_targets(targets)[..., None]

        losses = compute_logit_loss(
            self._config,
            positive_logits=compute_logits(triples.targets),
            negative_logits=negative_logits,
            self_loop_logits=compute_logits(triples.anchors) if self._config.self_loop_weight else None,
            self_loop_weights=get_self_loop_weights(batch, mini_batch, triples),
        )
        return mini_batch.sum_losses(losses)


def reshape_into_chunks(query: Query, vector_shape: torch.Size, chunk_count: int) -> Query:
    """Convert fields that broadcast to (triple_count, 1, ...) to (chunk_count, chunk_size, ...)."""
    parameter = query.candidate_parameter
    chunk_shape = (chunk_count, -1, vector_shape[-1])
    return Query(
        vector=query.vector.expand(vector_shape).reshape(chunk_shape),
        candidate_parameter=None if parameter is None else parameter.expand(vector_shape).reshape(chunk_shape),
        offset=None if query.offset is None else query.offset.expand(vector_shape[:-1]).reshape(chunk_count, -1),
    )
