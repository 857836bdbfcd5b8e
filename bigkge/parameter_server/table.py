"""Embedding tables."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from bigkge.kernels.config import get_padded_dim
from bigkge.kernels.cpu.structures import TableArrays

# Projects values of shape (rows, vectors_per_row, padded_dim) onto the set that the model allows.
Constraint = Callable[[Tensor], Tensor]


class EmbeddingTable(NamedTuple):
    """Embeddings and their optimizer state. An entity row has one vector; a relation row may have several."""

    values: Tensor  # (rows, vectors_per_row, padded_dim) float32; the columns from `dim` on are zero
    optimizer_state: Tensor  # Adagrad's accumulators: (rows, vectors_per_row), or the shape of `values` if element-wise

    @staticmethod
    def allocate(
        row_count: int,
        vectors_per_row: int,
        dim: int,
        allocate_zeros: Callable[[tuple[int, ...]], Tensor],
        has_elementwise_state: bool = False,
    ) -> EmbeddingTable:
        values = allocate_zeros((row_count, vectors_per_row, get_padded_dim(dim)))
        optimizer_state = allocate_zeros(tuple(values.shape) if has_elementwise_state else (row_count, vectors_per_row))
        return EmbeddingTable(values, optimizer_state)

    def select_rows(self, index: slice | Tensor) -> EmbeddingTable:
        """Return a view if `index` is a slice, and a copy if it is a tensor."""
        return EmbeddingTable(self.values[index], self.optimizer_state[index])

    def to_numpy(self) -> TableArrays:
        """Return views of `values` and `optimizer_state`, for a CPU kernel."""
        return TableArrays(self.values.numpy(), self.optimizer_state.numpy())

    def clone(self) -> EmbeddingTable:
        return EmbeddingTable(self.values.clone(), self.optimizer_state.clone())

    def copy_(self, source: EmbeddingTable) -> None:
        self.values.copy_(source.values)
        self.optimizer_state.copy_(source.optimizer_state)


class ShardedEmbeddings(NamedTuple):
    """The embeddings that one rank needs for evaluation."""

    entity_shard: Tensor  # (rows of this rank, 1, padded_dim), on the context's device or in host memory
    relation_table: Tensor  # (relations + shared parameter rows, vectors_per_relation, padded_dim)
