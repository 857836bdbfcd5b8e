"""The trainer connects a model, a sampler and a step to the transport that holds the tables."""

import operator
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.symmetry import find_symmetric_relations
from bigkge.models.base import Model
from bigkge.models.registry import create_model
from bigkge.parameter_server.batch import BatchSampler, TrainingBatch, TrainStep
from bigkge.parameter_server.planner import create_transport
from bigkge.parameter_server.sharded_softmax import ShardedSoftmaxTransport
from bigkge.parameter_server.table import ShardedEmbeddings
from bigkge.parameter_server.transport import TableConfig
from bigkge.training.cost_model import estimate_seconds_per_triple
from bigkge.training.initialization import create_initial_relations, initialize_entity_shard
from bigkge.training.negative_distribution import read_degrees
from bigkge.training.sampler import create_sampler
from bigkge.training.steps.selection import select_operand_dtype, select_step
from bigkge.training.steps.sharded_softmax import ShardedSoftmaxStep
from bigkge.utils.partitioning import ceil_div

MICRO_BATCH_SECONDS = 0.01

type SymmetryFinder = Callable[[Dataset], np.ndarray]  # returns a (relation_count,) mask of the symmetric relations


class Traffic(NamedTuple):
    """The communication during some training, summed over the ranks."""

    triple_count: int = 0
    sent_byte_count: float = 0
    wait_seconds: float = 0
    seconds: float = 0

    @property
    def wait_fraction(self) -> float:
        return self.wait_seconds / self.seconds

    @property
    def bytes_per_triple(self) -> float:
        return self.sent_byte_count / self.triple_count


class Trainer:
    """Every rank creates one, and makes the same calls. `initialize_tables` or a checkpoint fills the tables."""

    def __init__(
        self,
        context: DistributedContext,
        dataset: Dataset,
        config: TrainingConfig,
        transport_name: str = "auto",
        step_size: int | None = None,
        find_symmetric: SymmetryFinder = find_symmetric_relations,
    ) -> None:
        self.context = context
        self.dataset = dataset
        self.config = config
        self.total_triples = config.epochs * dataset.count_triples("train")
        self.model = create_model(config)
        self._alignment = _get_batch_alignment(dataset, self.model, config)
        table_config = _create_table_config(dataset, self.model, config)
        self.transport = create_transport(context, table_config, transport_name, step_size)
        if step_size is not None and step_size < self._alignment and self.transport.name == "exchange":
            raise InputError(
                f"--step {step_size} is too small for --batch {config.batch_size}: "
                f"give --step {self._alignment} or more, or omit it"
            )
        self.step: TrainStep
        if isinstance(self.transport, ShardedSoftmaxTransport):
            operand_dtype = select_operand_dtype(context.device, dataset.entity_count)
            self.step = ShardedSoftmaxStep(self.model, config, operand_dtype, context)
        else:
            self.step = select_step(self.model, config, context.device, dataset.entity_count, dataset.relation_count)
        self.total_traffic = Traffic()
        self.last_traffic = Traffic()  # of the last call of `train_range`
        self._find_symmetric = find_symmetric
        self._storage_device = self.transport.shard.values.device
        row_ids = torch.arange(table_config.relation_row_count, dtype=torch.int32, device=self._storage_device)
        relation_row_ids, shared_row_ids = row_ids.tensor_split([len(table_config.relation_triple_counts)])
        predicts_relations = config.relation_weight > 0
        self._appended_row_ids = torch.cat([shared_row_ids, relation_row_ids]) if predicts_relations else shared_row_ids

    def initialize_tables(self) -> None:
        initialize_entity_shard(self.transport, self.model, self.config)
        self.transport.set_relations(create_initial_relations(self.model, self.config, self.dataset.relation_count))

    def train_range(self, positions: range) -> float:
        """Train the triples at these positions of the stream, divided among all ranks, and return their mean loss."""
        # Creating the sampler is a collective operation, so it must not be left to the transport's threads.
        _ = self._sampler
        context = self.context
        start_time = time.monotonic()
        context.reset_traffic()
        rank_loss = float(self.transport.train(positions, self.sample_batches, self.step))
        rank_totals = [rank_loss, context.sent_byte_count, context.wait_seconds, time.monotonic() - start_time]
        totals = context.all_reduce_sum(torch.tensor(rank_totals, dtype=torch.float64))
        loss, sent_byte_count, wait_seconds, seconds = totals.tolist()
        self.last_traffic = Traffic(len(positions), sent_byte_count, wait_seconds, seconds)
        self.total_traffic = Traffic(*map(operator.add, self.total_traffic, self.last_traffic, strict=True))
        return loss / len(positions)

    def align_position(self, position: int) -> int:
        """Return the first position from `position` on at which an update starts. Each epoch starts with one."""
        triple_count = self.dataset.count_triples("train")
        epoch_offset = position % triple_count
        aligned_offset = ceil_div(epoch_offset, self._alignment) * self._alignment
        return position - epoch_offset + min(aligned_offset, triple_count)

    def sample_batches(self, positions: range, max_batch_size: int) -> Iterator[TrainingBatch]:
        """Yield the sampler's batches, with `relation_ids` as rows of the relation table, and the rate's factor.

        The batches contain the complete updates that start in `positions`, however a transport partitions the stream.
        """
        aligned_positions = range(self.align_position(positions.start), self.align_position(positions.stop))
        aligned_batch_size = max(1, max_batch_size // self._alignment) * self._alignment
        for batch in self._sampler(aligned_positions, aligned_batch_size):
            row_ids, directions = self.model.orient_queries(batch.relation_ids, batch.directions)
            if len(self._appended_row_ids):
                row_ids = torch.cat([row_ids, self._appended_row_ids])
            yield batch._replace(
                relation_ids=row_ids, directions=directions, rate_factor=self._get_rate_factor(batch.position)
            )

    def get_embeddings(self) -> ShardedEmbeddings:
        return ShardedEmbeddings(self.transport.shard.values, self.transport.gather_relations().values)

    def _get_rate_factor(self, position: int) -> float:
        remaining_fraction = 1 - position / self.total_triples
        return (
            remaining_fraction / self.config.decay_fraction if remaining_fraction < self.config.decay_fraction else 1.0
        )

    @cached_property
    def _sampler(self) -> BatchSampler:
        """Created on first use, since that reads all training triples, and a finished run never needs it."""
        uses_self_loops = self.config.loss != "margin" and self.config.self_loop_weight > 0
        exempts_symmetric = uses_self_loops and not self.model.represents_symmetry
        symmetric_mask = self._broadcast_symmetric_mask() if exempts_symmetric else None
        return self._create_sampler(symmetric_mask)

    def _create_sampler(self, symmetric_mask: np.ndarray | None) -> BatchSampler:
        thread_count = self.context.thread_count
        return create_sampler(self.dataset, self.config, self._storage_device, symmetric_mask, thread_count)

    def _broadcast_symmetric_mask(self) -> np.ndarray:
        def find_symmetric_ids() -> list[int]:
            return np.flatnonzero(self._find_symmetric(self.dataset)).tolist()

        symmetric_mask = np.zeros(self.dataset.relation_count, bool)
        symmetric_mask[self.context.run_on_rank_zero(find_symmetric_ids)] = True
        return symmetric_mask


def _get_batch_alignment(dataset: Dataset, model: Model, config: TrainingConfig) -> int:
    """Return the number of consecutive triples that must reach a step together, for updates of `batch` triples."""
    if config.loss != "margin" or config.batch_size == 1:
        return 1
    direction_count = 2 if model.groups_by_relation else 1  # grouping updates each direction separately
    return min(direction_count * config.batch_size, dataset.count_triples("train"))


def _create_table_config(dataset: Dataset, model: Model, config: TrainingConfig) -> TableConfig:
    chunk_size, negative_count = config.get_negative_sharing(dataset.entity_count)
    if config.loss == "margin":
        chunk_size = _get_batch_alignment(dataset, model, config)
        negative_count = chunk_size
    seconds_per_triple = estimate_seconds_per_triple(config, dataset.entity_count, dataset.relation_count)
    chunks_per_micro_batch = max(1, int(MICRO_BATCH_SECONDS / seconds_per_triple) // chunk_size)
    triple_counts = torch.tensor(dataset.relation_table["count"].to_pylist())
    return TableConfig(
        entity_count=dataset.entity_count,
        triples_per_epoch=dataset.count_triples("train"),
        relation_triple_counts=(triple_counts // model.rows_per_relation).repeat_interleave(model.rows_per_relation),
        vectors_per_relation=model.vectors_per_relation,
        dim=config.dim,
        chunk_size=chunk_size,
        ids_per_chunk=2 * chunk_size + negative_count,
        micro_batch_size=chunks_per_micro_batch * chunk_size,
        constrain_entities=model.constrain_entities if model.unit_entities else None,
        # A transport cannot distinguish a relation from a row of shared parameters, so only the step constrains those.
        constrain_relations=_skip_constraint if model.shared_parameters else model.constrain_relations,
        shared_row_count=model.shared_row_count,
        group_by_relation=model.groups_by_relation,
        negative_source="all" if config.loss == "full-softmax" else "degree" if config.degree_fraction else "uniform",
        optimizer=config.optimizer,
        learning_rate=config.learning_rate,
        read_degrees=lambda: torch.from_numpy(read_degrees(dataset)),
    )


def _skip_constraint(values: Tensor) -> Tensor:
    return values
