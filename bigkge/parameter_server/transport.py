"""The interface between the training loop and the sharded tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from bigkge.distributed.context import DistributedContext
from bigkge.parameter_server.batch import BatchSampler, TrainStep
from bigkge.parameter_server.table import Constraint, EmbeddingTable
from bigkge.utils.partitioning import get_shard_range


class TableConfig(NamedTuple):
    """The properties of the graph and the model that a transport needs."""

    entity_count: int
    triples_per_epoch: int
    relation_triple_counts: Tensor  # the training triples of each relation row
    vectors_per_relation: int
    dim: int
    chunk_size: int  # batch sizes should be a multiple of this
    ids_per_chunk: int  # the anchors, targets and negatives of one chunk
    micro_batch_size: int  # the triples that one core trains in about 10 ms
    constrain_entities: Constraint | None
    constrain_relations: Constraint
    optimizer: str
    learning_rate: float
    read_degrees: Callable[[], Tensor]  # returns (entity_count,)
    shared_row_count: int = 0  # rows of parameters that every batch uses; they follow the relations in their table
    group_by_relation: bool = False  # whether the step groups a batch by relation, which needs large batches
    negative_source: Literal["uniform", "degree", "all"] = "uniform"  # how the negatives of a chunk are chosen

    @property
    def has_elementwise_state(self) -> bool:
        return self.optimizer == "elementwise-adagrad"

    @property
    def needs_sharded_softmax(self) -> bool:
        """Whether a chunk's negatives are more rows than its anchors and targets, which can be sent instead."""
        return self.negative_source == "all" and self.entity_count > 2 * self.chunk_size

    @property
    def relation_row_count(self) -> int:
        return len(self.relation_triple_counts) + self.shared_row_count


class Transport(ABC):
    """Owns the tables, and runs training steps on them. Every method is a collective."""

    name: str  # the value of --transport
    sync_interval: int  # triples per `train` call: enough to amortize the synchronization between two calls

    def __init__(self, context: DistributedContext, table_config: TableConfig) -> None:
        self.context = context
        self.table_config = table_config
        self.shard_range = get_shard_range(table_config.entity_count, context.rank, context.world_size)

    @property
    @abstractmethod
    def shard(self) -> EmbeddingTable:
        """A view of the entity rows in `shard_range`, which is valid until the next call of `train`."""

    @abstractmethod
    def train(self, positions: range, sampler: BatchSampler, train_step: TrainStep) -> Tensor | float:
        """Train this rank's partition of `positions`, and return its summed loss."""

    @abstractmethod
    def gather_relations(self) -> EmbeddingTable:
        """Return a copy of the complete relation table."""

    @abstractmethod
    def set_relations(self, table: EmbeddingTable) -> None:
        """Overwrite the complete relation table. Every rank must pass the same values."""
