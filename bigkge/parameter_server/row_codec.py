"""Converts between table rows and messages, and merges other ranks' deltas into rows.

A message is float32 of shape (rows, vectors_per_row, ceil(dim / 2) + 1). A vector's record holds its values as
bfloat16, then one float32: the mean of its optimizer state. Element-wise state is never sent, which halves the traffic.
The owner's rows stay float32, and a delta is relative to the rounded copy, so rounding errors do not accumulate.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigkge.kernels.config import EPSILON
from bigkge.kernels.cpu.row_codec import MIN_SQUARED_NORM, compute_damping, create_codec_kernels, index_rows
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.utils.partitioning import ceil_div

BITS_PER_WORD = 64


class Damping(NamedTuple):
    """The parameters of `compute_damping`."""

    stiffness: float
    minimum: float


class RowCodec:
    """The torch implementation. Its output shapes depend only on its input shapes, so it never waits for a GPU."""

    def __init__(self, vectors_per_row: int, dim: int, optimizer: str) -> None:
        self._dim = dim
        self._row_shape = (vectors_per_row, ceil_div(dim, 2) + 1)
        self._has_state = optimizer != "sgd"
        self._is_elementwise = optimizer == "elementwise-adagrad"

    def index_rows(self, ids: Tensor, local_rows: range, row_count: int) -> tuple[Tensor, Tensor]:
        """Return the unique int32 `ids` outside `local_rows`, and each id's index in `local_rows` followed by those.

        The unique ids ascend, and may be followed by padding with the value `row_count`, which exceeds every id.
        """
        is_local = (ids >= local_rows.start) & (ids < local_rows.stop)
        sorted_ids, order = ids.masked_fill(is_local, row_count).sort()
        unique_indices = (sorted_ids.diff(prepend=sorted_ids[:1]) != 0).cumsum(0)
        remote_ids = torch.full_like(ids, row_count).scatter_(0, unique_indices, sorted_ids)
        remote_indices = torch.empty_like(ids).scatter_(0, order, unique_indices.int())
        return remote_ids, torch.where(is_local, ids - local_rows.start, remote_indices + len(local_rows))

    def pack_rows(self, table: EmbeddingTable, ids: Tensor) -> Tensor:
        """Return a message with the rows `ids` of `table`."""
        message = table.values.new_zeros(len(ids), *self._row_shape)
        self._get_values(message).copy_(table.values[ids, :, : self._dim])
        message[..., -1] = self._get_states(table)[ids].mean(-1)
        return message

    def unpack_rows(self, message: Tensor, table: EmbeddingTable) -> None:
        """Overwrite `table`, which has as many rows as `message`."""
        table.values[..., : self._dim] = self._get_values(message)
        self._get_states(table).copy_(message[..., -1:])

    def compute_deltas(self, table: EmbeddingTable, message: Tensor) -> None:
        """Replace `message` with `table - message`."""
        values = self._get_values(message)
        values.copy_(table.values[..., : self._dim] - values)
        message[..., -1] = (self._get_states(table).mean(-1) - message[..., -1]).relu()

    def apply_deltas(
        self, table: EmbeddingTable, ids: Tensor, deltas: Tensor, sent_rows: Tensor, damping: Damping
    ) -> None:
        """Add `deltas`, which other ranks computed from `sent_rows`, to the rows `ids`, which may repeat.

        State deltas are summed; element-wise state takes them in proportion to the squares of the value delta. A value
        delta is rescaled as if Adagrad had accumulated every rank's gradients before scaling any, and is damped:

            weight = sqrt((sent state + its state delta) / merged state) * compute_damping(...)

        SGD has no state, so the sender stores the weight where the state delta would be.
        """
        value_deltas = self._get_values(deltas).float()
        weights = deltas[..., -1:]
        if self._has_state:
            state_deltas = deltas[..., -1:]
            sent_states = sent_rows[..., -1:]
            states = self._get_states(table)
            squares = value_deltas.square()
            shares = self._dim * squares / (squares.sum(-1, keepdim=True) + float(MIN_SQUARED_NORM))
            states.index_add_(0, ids, state_deltas * shares if self._is_elementwise else state_deltas)
            merged_states = states[ids]
            weights = ((sent_states + state_deltas + EPSILON) / (merged_states + EPSILON)).sqrt()
            mean_states = merged_states.mean(-1, keepdim=True)
            weights *= compute_damping(sent_states, state_deltas, mean_states, damping.stiffness, damping.minimum)
        table.values[..., : self._dim].index_add_(0, ids, value_deltas * weights)

    def _get_values(self, message: Tensor) -> Tensor:
        return message.view(torch.bfloat16)[..., : self._dim]

    def _get_states(self, table: EmbeddingTable) -> Tensor:
        """Return a view of shape (rows, vectors_per_row, 1 or dim)."""
        return table.optimizer_state[..., : self._dim] if self._is_elementwise else table.optimizer_state[..., None]


class CpuRowCodec(RowCodec):
    """The same operations as numba kernels, which are several times faster on the CPU."""

    def __init__(self, vectors_per_row: int, dim: int, optimizer: str) -> None:
        super().__init__(vectors_per_row, dim, optimizer)
        self._kernels = create_codec_kernels(vectors_per_row, dim, optimizer)

    def index_rows(self, ids: Tensor, local_rows: range, row_count: int) -> tuple[Tensor, Tensor]:
        word_count = row_count // BITS_PER_WORD + 1
        bitmap = np.zeros(word_count, np.uint64)
        word_offsets = np.empty(word_count, np.int32)
        remote_ids = ids.new_empty(len(ids) + 1)
        indices = torch.empty_like(ids)
        remote_count = index_rows(
            ids.numpy(), local_rows.start, len(local_rows), bitmap, word_offsets, remote_ids.numpy(), indices.numpy()
        )
        return remote_ids[:remote_count], indices

    def pack_rows(self, table: EmbeddingTable, ids: Tensor) -> Tensor:
        message = torch.empty(len(ids), *self._row_shape)
        self._kernels.pack_rows(table.to_numpy(), ids.numpy(), message.numpy())
        return message

    def unpack_rows(self, message: Tensor, table: EmbeddingTable) -> None:
        self._kernels.unpack_rows(message.numpy(), table.to_numpy())

    def compute_deltas(self, table: EmbeddingTable, message: Tensor) -> None:
        self._kernels.compute_deltas(table.to_numpy(), message.numpy())

    def apply_deltas(
        self, table: EmbeddingTable, ids: Tensor, deltas: Tensor, sent_rows: Tensor, damping: Damping
    ) -> None:
        arguments = (table.to_numpy(), ids.numpy(), deltas.numpy())
        if self._has_state:
            self._kernels.add_state_deltas(*arguments)
        self._kernels.add_value_deltas(
            *arguments, sent_rows.numpy(), np.float32(damping.stiffness), np.float32(damping.minimum)
        )


def create_row_codec(device: torch.device, vectors_per_row: int, dim: int, optimizer: str) -> RowCodec:
    codec_class = CpuRowCodec if device.type == "cpu" else RowCodec
    return codec_class(vectors_per_row, dim, optimizer)
