"""The transport for ranks that share memory. All workers update one table without locks (Hogwild)."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bigkge.distributed.context import DistributedContext, count_available_cores
from bigkge.kernels.cpu.replicas import RelationReplicas, merge_replicas, refresh_replicas
from bigkge.kernels.cpu.structures import TableArrays
from bigkge.parameter_server.allocation import allocate_shared
from bigkge.parameter_server.batch import BatchSampler, TrainingBatch, TrainStep
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.parameter_server.transport import TableConfig, Transport
from bigkge.utils.partitioning import get_partition, to_slice

MIN_ROWS_PER_THREAD = 500  # with fewer entities per thread, cache line contention dominates
FREQUENT_RELATION_FRACTION = 1 / 128  # a relation with a larger fraction of the triples is replicated
REPLICA_PADDING_ROWS = 16  # keeps the optimizer states of two workers' replicas in different cache lines
MICRO_BATCHES_PER_SYNC = 100  # on each core
CORES_PER_GPU = 32  # the number of cores that a GPU counts as in the sync interval
GROUPED_BATCH_SIZE = 1 << 16  # for CPU steps that group a batch by relation
GPU_IDS_PER_BATCH = 3 << 23  # anchors, targets and negatives


class SharedMemoryTransport(Transport):
    """Each thread of each rank is a worker, which trains its own partition of the positions.

    Each worker trains private replicas of the frequent relations. After each batch it adds their deltas, divided by the
    worker count, to the shared rows. The replicas are extra rows of the relation table, so steps need no special case.
    """

    name = "shared"

    def __init__(self, context: DistributedContext, table_config: TableConfig) -> None:
        super().__init__(context, table_config)
        self._worker_count = self._get_thread_count() * context.world_size
        self._max_batch_size = self._get_max_batch_size()
        self.sync_interval = context.run_on_rank_zero(self._get_sync_interval)

        self._frequent_relation_ids = np.zeros(0, int)
        self._replica_stride = 0
        # A step that groups its triples or sums its gradients writes a relation too rarely to cause contention.
        writes_rarely = table_config.group_by_relation or table_config.has_elementwise_state
        if self._worker_count > 1 and not writes_rarely:
            triple_counts = table_config.relation_triple_counts.numpy()
            is_frequent = triple_counts > triple_counts.sum() * FREQUENT_RELATION_FRACTION
            self._frequent_relation_ids = np.flatnonzero(is_frequent)
            self._replica_stride = len(self._frequent_relation_ids) + REPLICA_PADDING_ROWS

        allocate_table = partial(
            EmbeddingTable.allocate,
            dim=table_config.dim,
            allocate_zeros=partial(allocate_shared, context=context),
            has_elementwise_state=table_config.has_elementwise_state,
        )
        self._entities = allocate_table(table_config.entity_count, 1)
        self._relations_with_replicas = allocate_table(
            table_config.relation_row_count + self._worker_count * self._replica_stride,
            table_config.vectors_per_relation,
        )
        self._relations = self._relations_with_replicas.select_rows(slice(table_config.relation_row_count))

    @property
    def shard(self) -> EmbeddingTable:
        return self._entities.select_rows(to_slice(self.shard_range))

    def train(self, positions: range, sampler: BatchSampler, train_step: TrainStep) -> Tensor | float:
        def run_worker(worker_index: int) -> Tensor | float:
            batches = sampler(get_partition(positions, worker_index, self._worker_count), self._max_batch_size)
            if len(self._frequent_relation_ids):
                return sum(self._train_with_replicas(worker_index, batches, train_step))
            return sum(train_step(self._entities, self._relations_with_replicas, batch) for batch in batches)

        local_workers = get_partition(range(self._worker_count), self.context.rank, self.context.world_size)
        if len(local_workers) == 1:
            loss = run_worker(local_workers[0])
        else:
            loss = sum(self.context.map_on_threads(run_worker, local_workers))

        if self._worker_count > 1 or self.context.device.type == "cuda":
            # Concurrent writes to one row, by workers or by GPU programs, can violate its constraint.
            self.context.barrier()
            if self.context.rank == 0:
                self._relations.values.copy_(self.table_config.constrain_relations(self._relations.values))
        return loss

    def gather_relations(self) -> EmbeddingTable:
        table = self._relations.clone()
        self.context.barrier()
        return table

    def set_relations(self, table: EmbeddingTable) -> None:
        if self.context.rank == 0:
            self._relations.copy_(table)
        self.context.barrier()

    def _get_thread_count(self) -> int:
        if self.context.device.type != "cpu":
            return 1
        max_thread_count = self.table_config.entity_count // (MIN_ROWS_PER_THREAD * self.context.world_size)
        return min(self.context.thread_count, max(1, max_thread_count))

    def _get_max_batch_size(self) -> int:
        table_config = self.table_config
        if self.context.device.type != "cpu":
            return max(1, GPU_IDS_PER_BATCH // table_config.ids_per_chunk) * table_config.chunk_size
        if table_config.group_by_relation:
            return GROUPED_BATCH_SIZE // table_config.chunk_size * table_config.chunk_size
        return table_config.micro_batch_size

    def _get_sync_interval(self) -> int:
        is_cpu = self.context.device.type == "cpu"
        core_count = min(self._worker_count, count_available_cores()) if is_cpu else CORES_PER_GPU
        return self.table_config.micro_batch_size * MICRO_BATCHES_PER_SYNC * core_count

    def _train_with_replicas(
        self, worker_index: int, batches: Iterable[TrainingBatch], train_step: TrainStep
    ) -> Iterator[Tensor | float]:
        """Yield the loss of each batch."""
        table = self._relations_with_replicas.to_numpy()
        replicas = self._create_replicas(worker_index, table)
        for batch in batches:
            relation_ids = batch.relation_ids.numpy()
            mapped_ids = np.empty_like(relation_ids)
            refresh_replicas(table, replicas, relation_ids, mapped_ids)
            mapped_batch = batch._replace(relation_ids=torch.from_numpy(mapped_ids))
            loss = train_step(self._entities, self._relations_with_replicas, mapped_batch)
            merge_replicas(table, replicas, 1 / self._worker_count)
            yield loss

    def _create_replicas(self, worker_index: int, table: TableArrays) -> RelationReplicas:
        frequent_ids = self._frequent_relation_ids
        relation_row_count = self.table_config.relation_row_count
        first_row = relation_row_count + worker_index * self._replica_stride
        row_by_relation = np.arange(relation_row_count, dtype=np.int32)
        row_by_relation[frequent_ids] = range(first_row, first_row + len(frequent_ids))
        initial = TableArrays(table.values[frequent_ids], table.optimizer_state[frequent_ids])
        return RelationReplicas(frequent_ids, first_row, row_by_relation, initial)
