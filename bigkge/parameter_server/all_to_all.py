"""The transport for ranks with separate memory. A rank trains its own rows in place, and copies of the others'."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bigkge.distributed.context import DistributedContext
from bigkge.parameter_server.batch import BatchSampler, TrainingBatch, TrainStep
from bigkge.parameter_server.routing import NEGATIVE_REUSE_COUNT, TripleRouter, reuse_remote_negatives
from bigkge.parameter_server.sharded_table import RowExchange, RowRequest, ShardedTable, TableLayout
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.parameter_server.transport import TableConfig, Transport
from bigkge.utils.partitioning import ceil_div, get_partition, get_shard_range, split_range, to_slice

MIN_STEPS_PER_EPOCH = 64
STEPS_PER_PLAN = 16  # the host synchronizes with the device once per plan, to read the message sizes of all its steps
PLANS_PER_SYNC = 4
MAX_STEP_SIZES = {"cpu": 1 << 16, "cuda": 1 << 18}
SPARE_CHUNK_COUNT = 4  # a batch that is split at the end of a window has an additional chunk


def get_default_step_size(table_config: TableConfig, world_size: int, device: torch.device) -> int:
    """Return the number of triples that one rank trains between two exchanges."""
    step_size = min(MAX_STEP_SIZES[device.type], table_config.triples_per_epoch // (MIN_STEPS_PER_EPOCH * world_size))
    return max(1, step_size // table_config.chunk_size) * table_config.chunk_size


class StepPlan(NamedTuple):
    batches: list[TrainingBatch]  # their ids index the working tables
    requests: Sequence[RowRequest]  # for the entity table and the relation table


class AllToAllTransport(Transport):
    """Shards the relations as well as the entities, so that only the rows that a step uses are sent.

    `storage_device` is the context's device, or the CPU if the table does not fit on the GPUs. In that case, or with
    `all_rows_remote`, a rank pulls its own rows too.
    """

    name = "exchange"

    def __init__(
        self,
        context: DistributedContext,
        table_config: TableConfig,
        storage_device: torch.device,
        step_size: int | None = None,
        all_rows_remote: bool = False,
    ) -> None:
        super().__init__(context, table_config)
        world_size = context.world_size
        step_size = step_size or get_default_step_size(table_config, world_size, context.device)
        self._global_step_size = step_size * world_size
        thread_count = context.thread_count if context.device.type == "cpu" else 1
        self._map_on_threads: Callable[..., Iterator[Any]] = context.map_on_threads if thread_count > 1 else map
        chunks_per_batch = ceil_div(step_size, 2 * thread_count * table_config.chunk_size)
        self._max_batch_size = chunks_per_batch * table_config.chunk_size
        self.sync_interval = self._global_step_size * STEPS_PER_PLAN * PLANS_PER_SYNC

        chunk_count = ceil_div(step_size, table_config.chunk_size)
        negatives_per_chunk = table_config.ids_per_chunk - 2 * table_config.chunk_size
        remote_negative_count = chunk_count * negatives_per_chunk * (world_size - 1) // world_size
        self._negative_pool_size = max(negatives_per_chunk, remote_negative_count // NEGATIVE_REUSE_COUNT)

        ranks = range(world_size)
        entity_layout = TableLayout(
            shard_ranges=[get_shard_range(table_config.entity_count, rank, world_size) for rank in ranks],
            vectors_per_row=1,
            constrain=table_config.constrain_entities,
            cache_capacity=(chunk_count + SPARE_CHUNK_COUNT) * table_config.ids_per_chunk,
        )
        relation_layout = TableLayout(
            shard_ranges=[get_partition(range(table_config.relation_row_count), rank, world_size) for rank in ranks],
            vectors_per_row=table_config.vectors_per_relation,
            constrain=table_config.constrain_relations,
            cache_capacity=table_config.relation_row_count,
        )
        all_rows_remote |= storage_device != context.device
        self._entities = ShardedTable(context, table_config, entity_layout, storage_device, all_rows_remote)
        # Every rank trains the frequent relations. In place, their owner's triples would outweigh the others'.
        relations_remote = all_rows_remote or world_size > 1
        self._relations = ShardedTable(context, table_config, relation_layout, storage_device, relations_remote)
        self._tables = (self._entities, self._relations)
        self._router: TripleRouter | None = None
        self._routes_triples = world_size > 1 and not all_rows_remote

    @property
    def shard(self) -> EmbeddingTable:
        return self._entities.shard

    def train(self, positions: range, sampler: BatchSampler, train_step: TrainStep) -> Tensor | float:
        """The previous step's deltas travel during the first half of a step, and the next step's rows in the second."""
        loss: Tensor | float = 0.0
        learning_rate = self.table_config.learning_rate  # until this rank has a batch
        pulls: list[RowExchange] = []
        pushes: list[RowExchange] = []
        for plan, next_plan in pairwise(chain(self._plan_steps(positions, sampler), [None])):
            assert plan is not None
            pulls = pulls or self._start_pulls(plan)
            for table, pull in zip(self._tables, pulls, strict=True):
                table.finish_pull(pull)
            middle = ceil_div(len(plan.batches), 2)
            loss = loss + self._train_batches(plan.batches[:middle], train_step)
            learning_rate = self._get_learning_rate(plan.batches[:middle], learning_rate)

            self._finish_pushes(pushes, learning_rate)
            next_pulls = self._start_pulls(next_plan) if next_plan else []
            loss = loss + self._train_batches(plan.batches[middle:], train_step)
            learning_rate = self._get_learning_rate(plan.batches[middle:], learning_rate)

            pushes = self._start_pushes(pulls, learning_rate)
            pulls = next_pulls
        self._finish_pushes(pushes, learning_rate)
        return loss

    def gather_relations(self) -> EmbeddingTable:
        table = self._relations.allocate_rows(self._relations.row_count, self.shard.values.device)
        table.select_rows(to_slice(self._relations.shard_range)).copy_(self._relations.shard)
        self.context.all_reduce_sum(table.values)
        self.context.all_reduce_sum(table.optimizer_state)
        return table

    def set_relations(self, table: EmbeddingTable) -> None:
        self._relations.shard.copy_(table.select_rows(to_slice(self._relations.shard_range)))

    def _start_pulls(self, plan: StepPlan) -> list[RowExchange]:
        return [table.start_pull(request) for table, request in zip(self._tables, plan.requests, strict=True)]

    def _start_pushes(self, pulls: list[RowExchange], learning_rate: float) -> list[RowExchange]:
        return [table.start_push(pull, learning_rate) for table, pull in zip(self._tables, pulls, strict=True)]

    def _finish_pushes(self, pushes: list[RowExchange], learning_rate: float) -> None:
        for table, push in zip(self._tables, pushes, strict=False):  # the first step has none
            table.finish_push(push, learning_rate)

    def _get_learning_rate(self, batches: list[TrainingBatch], previous_rate: float) -> float:
        return self.table_config.learning_rate * batches[0].rate_factor if batches else previous_rate

    def _train_batches(self, batches: list[TrainingBatch], train_step: TrainStep) -> Tensor | float:
        train_batch = partial(train_step, self._entities.working_table, self._relations.working_table)
        return sum(self._map_on_threads(train_batch, batches))

    def _plan_steps(self, positions: range, sampler: BatchSampler) -> Iterator[StepPlan]:
        """Yield this rank's steps. The ranks exchange their triples and requests for STEPS_PER_PLAN steps at a time."""

        def sample_step(step_range: range) -> list[TrainingBatch]:
            local_range = get_partition(step_range, self.context.rank, self.context.world_size)
            return list(sampler(local_range, self._max_batch_size))

        for step_ranges in self._split_into_plans(positions):
            steps = list(self._map_on_threads(sample_step, step_ranges))
            if self._routes_triples:
                self._route_steps(steps)
            entity_requests = self._entities.request_rows([[batch.entity_ids for batch in step] for step in steps])
            relation_requests = self._relations.request_rows([[batch.relation_ids for batch in step] for step in steps])
            for batches, *requests in zip(steps, entity_requests, relation_requests, strict=True):
                yield StepPlan(self._remap_batches(batches, *requests), requests)

    def _split_into_plans(self, positions: range) -> Iterator[Sequence[range]]:
        """Routing permutes the triples of a plan, so a plan stays within one epoch."""
        epoch_size = self.table_config.triples_per_epoch
        for epoch_start in range(positions.start - positions.start % epoch_size, positions.stop, epoch_size):
            epoch_positions = range(max(positions.start, epoch_start), min(positions.stop, epoch_start + epoch_size))
            yield from batched(split_range(epoch_positions, self._global_step_size), STEPS_PER_PLAN, strict=False)

    def _route_steps(self, steps: list[list[TrainingBatch]]) -> None:
        if self._router is None:
            self._router = TripleRouter(self.context, self.table_config.read_degrees(), self._entities.shard_offsets)
        self._router.route_batches(list(chain.from_iterable(steps)))
        if self.table_config.negative_source == "uniform":  # those drawn by degree already repeat
            for batches in steps:
                reuse_remote_negatives(batches, self.shard_range, self._negative_pool_size)

    def _remap_batches(
        self, batches: list[TrainingBatch], entities: RowRequest, relations: RowRequest
    ) -> list[TrainingBatch]:
        entity_indices = entities.indices.split([len(batch.entity_ids) for batch in batches])
        relation_indices = relations.indices.split([len(batch.relation_ids) for batch in batches])
        return [
            batch._replace(entity_ids=entity_ids, relation_ids=relation_ids).to_device(self.context.device)
            for batch, entity_ids, relation_ids in zip(batches, entity_indices, relation_indices, strict=True)
        ]
