"""The step for a softmax over all entities, when each rank has only its shard of them.

Every rank has the same chunk of triples, and its own shard as the negatives. The softmax needs one number from each
rank for each triple: the log of the sum of the shard's exponentiated logits. The backward pass sums the ranks' parts of
the queries' gradients. So every rank returns the complete loss, and has the complete gradients of the chunk's rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from bigkge.config.training_config import TrainingConfig
from bigkge.distributed.context import DistributedContext
from bigkge.models.base import Model, Query
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.training.losses import MASKED_LOGIT
from bigkge.training.steps.autograd import MiniBatch, NegativeSet, TripleRows
from bigkge.training.steps.gathered_rows import GatheredRows
from bigkge.training.steps.matmul_logits import (
    OPERAND_ALIGNMENT,
    NegativeMatrix,
    compute_negative_logits,
    has_matmul_comparator,
)
from bigkge.training.steps.torch_gpu import MatmulStep, reshape_into_chunks

VALUES_PER_BLOCK = {"cpu": 1 << 24, "cuda": 1 << 27}  # bounds the memory of the logits

# (a block of negatives, *inputs) -> the log of the sum of each triple's exponentiated logits, (triple_count,)
type BlockReducer = Callable[..., Tensor]


class ShardedSoftmaxStep(MatmulStep):
    """Every rank calls it with one chunk at a time. It serves any model, with or without a comparator."""

    def __init__(
        self, model: Model, config: TrainingConfig, operand_dtype: torch.dtype, context: DistributedContext
    ) -> None:
        super().__init__(model, config, operand_dtype)
        self._context = context
        values_per_pair = 1 if has_matmul_comparator(model) else model.values_per_pair
        block_size = VALUES_PER_BLOCK[context.device.type] // (config.chunk_size * values_per_pair)
        self.block_size = max(1, block_size // OPERAND_ALIGNMENT) * OPERAND_ALIGNMENT

    def _compute_entity_loss(
        self,
        entity_rows: GatheredRows,
        batch: TrainingBatch,
        mini_batch: MiniBatch,
        triples: TripleRows,
        negatives: NegativeSet,
    ) -> Tensor:
        model = triples.model
        directions = self._get_directions(batch, mini_batch)
        inputs: tuple[Tensor | None, ...]
        if has_matmul_comparator(model):
            query = model.build_query(triples.anchors, triples.relations, directions)
            inputs = reshape_into_chunks(query, triples.anchors.shape, chunk_count=1)

            def reduce_block(block: NegativeMatrix, *fields: Any) -> Tensor:
                return compute_negative_logits(model, Query(*fields), block, self.logit_settings).flatten()
        else:
            inputs = (triples.anchors, triples.relations, model.shared_vectors)

            def reduce_block(block: NegativeMatrix, *fields: Any) -> Tensor:
                anchors, relations, shared_vectors = fields
                bound_model = replace(model, shared_vectors=shared_vectors)
                scores = bound_model.score_target(anchors, relations, directions, block.embeddings[0])
                logits = self._config.temperature * scores + block.logit_biases[0]
                return logits.masked_fill(block.excluded_mask[0], MASKED_LOGIT).logsumexp(-1)

        inputs = _SumGradientsOverRanks.apply(self._context, *inputs)
        shard_logits = self._reduce_shard(reduce_block, inputs, entity_rows, triples, negatives)
        negative_logits = _gather_columns(self._context, shard_logits)[:, None]

        def score_targets(targets: Tensor) -> Tensor:
            return model.score_target(triples.anchors, triples.relations, directions, targets)

        return self._sum_losses(batch, mini_batch, triples, score_targets, negative_logits)

    def _reduce_shard(
        self,
        reduce_block: BlockReducer,
        inputs: tuple[Tensor | None, ...],
        entity_rows: GatheredRows,
        triples: TripleRows,
        negatives: NegativeSet,
    ) -> Tensor:
        """Return the log of the sum of each triple's exponentiated logits over this rank's shard."""
        assert negatives.log_counts is not None
        if not negatives.ids.numel():
            # The result must depend on an input, so that this rank takes part in the backward pass's collective.
            assert inputs[0] is not None
            return MASKED_LOGIT + 0 * inputs[0].sum(-1).flatten()

        def reduce_rows(ids: Tensor, log_counts: Tensor, embeddings: Tensor, *fields: Tensor | None) -> Tensor:
            return reduce_block(NegativeMatrix.create(ids, log_counts, embeddings, triples.target_ids), *fields)

        columns = (negatives.ids, negatives.log_counts, entity_rows.gather_rows(negatives.ids).squeeze(-2))
        if negatives.ids.numel() <= self.block_size:
            return reduce_rows(*columns, *inputs)
        # Each block's logits are recomputed in the backward pass. The non-reentrant `checkpoint` would keep them.
        preserves_rng_state = False
        block_logits = [
            CheckpointFunction.apply(reduce_rows, preserves_rng_state, *block, *inputs)
            for block in zip(*(column.split(self.block_size, 1) for column in columns), strict=True)
        ]
        return torch.stack(block_logits).logsumexp(0)


def _gather_columns(context: DistributedContext, values: Tensor) -> Tensor:
    """Return (count, world_size), with each rank's `values` (count,). Only this rank's column has a gradient."""
    is_own_column = torch.arange(context.world_size, device=values.device) == context.rank
    own_columns = torch.where(is_own_column, values[:, None], 0)
    all_columns = context.all_reduce_sum(own_columns.detach().clone())
    return torch.where(is_own_column, own_columns, all_columns)


class _SumGradientsOverRanks(torch.autograd.Function):
    """The identity of tensors, or None, that are equal on all ranks. Its backward pass is one all-reduce."""

    @staticmethod
    def forward(context: Any, distributed_context: DistributedContext, *inputs: Tensor | None) -> Any:
        context.distributed_context = distributed_context
        return inputs

    @staticmethod
    def backward(context: Any, *output_grads: Any) -> Any:
        grads = [grad.flatten() for grad in output_grads if grad is not None]
        sums = iter(context.distributed_context.all_reduce_sum(torch.cat(grads)).split(list(map(len, grads))))
        return None, *(None if grad is None else next(sums).view_as(grad) for grad in output_grads)
