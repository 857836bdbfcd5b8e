"""Rows of a table as leaves of an autograd graph, and the optimizers that write their gradients back."""

import torch
from torch import Tensor

from bigkge.kernels.config import EPSILON
from bigkge.parameter_server.table import EmbeddingTable


class GatheredRows:
    """The rows that one update uses. Each use of a row has its own copy and its own gradient."""

    def __init__(self, table: EmbeddingTable, dim: int) -> None:
        self.table = table
        self.id_sets: list[Tensor] = []
        self._leaves: list[Tensor] = []
        self._dim = dim

    def gather_rows(self, ids: Tensor) -> Tensor:
        """Return the rows (*ids.shape, vectors_per_row, dim)."""
        self.id_sets.append(ids.flatten())
        leaf = self.table.values.index_select(0, ids.flatten())[..., : self._dim].requires_grad_()
        self._leaves.append(leaf)
        return leaf.unflatten(0, ids.shape)

    def apply_gradients(self, optimizer: str, learning_rate: float) -> None:
        """Update the table, after the backward pass."""
        for ids, update in self._compute_updates(optimizer):
            self.table.values[..., : self._dim].index_add_(0, ids, update, alpha=-learning_rate)

    def _get_gradients(self) -> list[Tensor]:
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self._leaves]

    def _compute_updates(self, optimizer: str) -> list[tuple[Tensor, Tensor]]:
        """Update the optimizer's state. Return sets of ids, each with its gradients as the optimizer scales them."""
        gradients = self._get_gradients()
        if optimizer == "elementwise-adagrad":
            ids = torch.cat(self.id_sets)
            return [(ids, self._scale_by_element(ids, torch.cat(gradients)))]
        if optimizer == "adagrad":
            gradients = self._scale_by_row(gradients)
        return list(zip(self.id_sets, gradients, strict=True))

    def _scale_by_row(self, gradients: list[Tensor]) -> list[Tensor]:
        """Add each gradient's mean square to its vector's accumulator. Then return gradient / sqrt(accumulator)."""
        mean_squares = [torch.linalg.vector_norm(gradient, dim=-1).square() / self._dim for gradient in gradients]
        for ids, mean_square in zip(self.id_sets, mean_squares, strict=True):
            self.table.optimizer_state.index_add_(0, ids, mean_square)

        scaled_gradients = []
        for ids, gradient, mean_square in zip(self.id_sets, gradients, mean_squares, strict=True):
            # Another thread may have overwritten the addition, since the tables are updated without locks.
            accumulator = self.table.optimizer_state.index_select(0, ids).maximum(mean_square)
            scaled_gradients.append(gradient * (accumulator + EPSILON).rsqrt()[..., None])
        return scaled_gradients

    def _scale_by_element(self, ids: Tensor, gradients: Tensor) -> Tensor:
        """Sum each row's gradients into its first use, and take one step of Adagrad's accumulator with that sum.

        Return sum / sqrt(accumulator), which is zero for the other uses.
        """
        summed_gradients = torch.zeros_like(gradients).index_add_(0, _find_first_uses(ids), gradients)
        squares = summed_gradients.square()
        state = self.table.optimizer_state[..., : self._dim]
        accumulators = state.index_select(0, ids) + squares
        state.index_add_(0, ids, squares)
        return summed_gradients * (accumulators + EPSILON).rsqrt()


class DenselyUpdatedRows(GatheredRows):
    """Applies element-wise Adagrad to the whole table if it has fewer rows than uses, which halves the memory traffic.

    No other thread or stream may write to the table meanwhile.
    """

    def apply_gradients(self, optimizer: str, learning_rate: float) -> None:
        if optimizer != "elementwise-adagrad" or sum(map(len, self.id_sets)) < len(self.table.values):
            super().apply_gradients(optimizer, learning_rate)
            return
        values = self.table.values[..., : self._dim]
        state = self.table.optimizer_state[..., : self._dim]
        summed_gradients = torch.zeros_like(values)
        for ids, gradient in zip(self.id_sets, self._get_gradients(), strict=True):
            summed_gradients.index_add_(0, ids, gradient)
        state.addcmul_(summed_gradients, summed_gradients)
        values.addcdiv_(summed_gradients, (state + EPSILON).sqrt_(), value=-learning_rate)


class AveragedRows(GatheredRows):
    """Applies the mean of each row's non-zero updates instead of their sum."""

    def _compute_updates(self, optimizer: str) -> list[tuple[Tensor, Tensor]]:
        id_sets, update_sets = zip(*super()._compute_updates(optimizer), strict=True)
        ids = torch.cat(id_sets)
        updates = torch.cat(update_sets)
        is_nonzero = updates.any(-1, keepdim=True).to(updates.dtype)
        first_uses = _find_first_uses(ids)
        update_counts = torch.zeros_like(is_nonzero).index_add_(0, first_uses, is_nonzero)[first_uses]
        return [(ids, updates / update_counts.clamp(min=1))]


def _find_first_uses(ids: Tensor) -> Tensor:
    """Return, for each of `ids`, the index of one occurrence, the same for equal ids. No shape depends on the ids."""
    sorted_ids, order = ids.sort()
    return order[torch.searchsorted(sorted_ids, ids)]
