"""The transport for a softmax over all entities, on ranks with separate memory. The queries travel, not the table."""

from functools import partial

import torch
from torch import Tensor

from bigkge.distributed.context import DistributedContext
from bigkge.parameter_server.allocation import allocate_private
from bigkge.parameter_server.batch import BatchSampler, TrainingBatch, TrainStep
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.parameter_server.transport import TableConfig, Transport

CHUNKS_PER_SYNC = 16


class ShardedSoftmaxTransport(Transport):
    """Every rank trains every chunk, with its own shard as the negatives. The step sums their parts of the softmax.

    All ranks so compute the same gradients for the chunk's own rows. Each updates its replica of the relations, and
    the anchors and targets that it owns. Its copies of the other anchors and targets are discarded.
    """

    name = "exchange"

    def __init__(self, context: DistributedContext, table_config: TableConfig) -> None:
        super().__init__(context, table_config)
        self.sync_interval = CHUNKS_PER_SYNC * table_config.chunk_size
        allocate_table = partial(
            EmbeddingTable.allocate,
            dim=table_config.dim,
            allocate_zeros=partial(allocate_private, device=context.device),
            has_elementwise_state=table_config.has_elementwise_state,
        )
        row_count = len(self.shard_range) + 2 * table_config.chunk_size
        self._entities = allocate_table(row_count, 1)
        self._relations = allocate_table(table_config.relation_row_count, table_config.vectors_per_relation)
        row_indices = torch.arange(row_count, dtype=torch.int32, device=context.device)
        self._shard_indices, self._copy_indices = row_indices.tensor_split([len(self.shard_range)])

    @property
    def shard(self) -> EmbeddingTable:
        return self._entities.select_rows(slice(len(self.shard_range)))

    def train(self, positions: range, sampler: BatchSampler, train_step: TrainStep) -> Tensor | float:
        batches = map(self._share_rows, sampler(positions, self.table_config.chunk_size))
        loss = sum(train_step(self._entities, self._relations, batch) for batch in batches)
        self._relations.copy_(self.gather_relations())  # a GPU's atomic additions let the replicas drift apart
        return loss / self.context.world_size

    def gather_relations(self) -> EmbeddingTable:
        is_source = self.context.rank == 0
        return EmbeddingTable(*(self.context.all_reduce_sum(array * is_source) for array in self._relations))

    def set_relations(self, table: EmbeddingTable) -> None:
        self._relations.copy_(table)

    def _share_rows(self, batch: TrainingBatch) -> TrainingBatch:
        """Copy the batch's anchors and targets from their owners, and return it with indices into this rank's table."""
        anchor_ids, target_ids, _ = batch.split_entity_ids()
        ids = torch.cat([anchor_ids, target_ids])
        is_local = (ids >= self.shard_range.start) & (ids < self.shard_range.stop)
        copy_indices = self._copy_indices[: len(ids)]
        indices = torch.where(is_local, ids - self.shard_range.start, copy_indices)
        local_rows = torch.where(is_local[:, None, None], self._entities.values[indices], 0)
        self._entities.values[copy_indices] = self.context.all_reduce_sum(local_rows)
        return batch._replace(
            entity_ids=torch.cat([indices, self._shard_indices]),
            self_loop_weights=batch.self_loop_weights * (anchor_ids != target_ids),
        )
