"""Float64 scores of given triples, from `Model.score`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Protocol

import numpy as np
lazy import torch
lazy from torch import Tensor

from bigkge.errors import DivergedError
from bigkge.models.base import Model
from bigkge.models.functional import Array
from bigkge.models.registry import create_model
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.parallel import use_one_torch_thread
from bigkge.utils.partitioning import split_range, to_slice
lazy from bigkge.models.relation_batching import map_by_relation

VALUES_PER_SCORE_CALL = 1 << 16  # keeps the temporaries of `Model.score` in cache
VALUES_PER_GATHER = 1 << 22


class RowSource(Protocol):
    def gather_rows(self, ids: np.ndarray, /) -> np.ndarray:
        """Return the (n, dim) embeddings of n entities."""


class TripleScorer:
    """Scores triples by id, with entity embeddings from a `RowSource`."""

    def __init__(
        self, model: Model, entities: RowSource, relation_table: Array, device: torch.device | None = None
    ) -> None:
        """`relation_table` is (rows, vectors_per_relation, dim or padded_dim), in host memory.

        Without a `device`, the scores are computed on the CPU, and by numpy if the model permits it.
        """
        self.device = device
        self.uses_torch = device is not None or not model.scores_numpy_arrays
        self._entities = entities
        self._relation_array = np.asarray(relation_table)[..., : model.dim]
        self.model = model.bind_shared_parameters(self.relation_table, torch.float64) if self.uses_torch else model

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, device: torch.device | None = None) -> TripleScorer:
        model = create_model(snapshot.config)
        parameters = {name: snapshot.read_array(f"relation_{name}") for name in model.array_axes}
        relation_table = model.pack_arrays(parameters, snapshot.relation_count)
        return cls(model, snapshot.arrays["entity_embedding"], relation_table, device)

    @cached_property
    def relation_table(self) -> Tensor:
        """The (rows, vectors_per_relation, dim) table, on the scorer's device."""
        return torch.as_tensor(self._relation_array, device=self.device)

    def limit_threads(self) -> AbstractContextManager[None]:
        """Return a context in which each call of `score_triples` uses only the thread that makes it."""
        return use_one_torch_thread() if self.uses_torch else nullcontext()

    def score_triples(
        self,
        head_ids: np.ndarray | int,
        relation_ids: np.ndarray | int,
        tail_ids: np.ndarray | int,
        direction: int | None = None,
    ) -> np.ndarray:
        """Return (n,) float64 scores. Each of the first three arguments is n ids, or one id that is broadcast.

        With reciprocal relations, `direction` is 1 for the scores that rank tails, -1 for those that rank heads, and
        None for the mean of both.
        """
        head_ids, relation_ids, tail_ids = np.atleast_1d(head_ids, relation_ids, tail_ids)
        scores = np.empty(np.broadcast(head_ids, relation_ids, tail_ids).size)
        for batch in _split_into_slices(len(scores), VALUES_PER_GATHER // self.model.dim):
            heads = self._entities.gather_rows(_slice_operand(head_ids, batch))
            tails = self._entities.gather_rows(_slice_operand(tail_ids, batch))
            scores[batch] = self._score_batch(heads, _slice_operand(relation_ids, batch), tails, direction)
        return _require_finite(scores)

    def score_pairs(self, head_ids: np.ndarray, relation_ids: np.ndarray, tail_ids: np.ndarray) -> np.ndarray:
        """Return the (n, r) scores of n pairs under each of r relations. The pairs' embeddings are gathered once."""
        heads = self._entities.gather_rows(head_ids)
        tails = self._entities.gather_rows(tail_ids)
        columns = [self._score_batch(heads, relation_id, tails, None) for relation_id in relation_ids[:, None]]
        return _require_finite(np.stack(columns, axis=1))

    def _score_batch(
        self, heads: np.ndarray, relation_ids: np.ndarray, tails: np.ndarray, direction: int | None
    ) -> np.ndarray:
        if not self.model.reciprocal:
            return self._score_rows(heads, relation_ids, tails)
        if direction is None:
            tail_scores = self._score_batch(heads, relation_ids, tails, 1)
            return (tail_scores + self._score_batch(heads, relation_ids, tails, -1)) / 2
        row_ids, _ = self.model.orient_queries(relation_ids, np.array(direction))
        return self._score_rows(heads, row_ids, tails) if direction > 0 else self._score_rows(tails, row_ids, heads)

    def _score_rows(self, heads: np.ndarray, row_ids: np.ndarray, tails: np.ndarray) -> np.ndarray:
        if self.uses_torch:
            operands = (torch.as_tensor(operand, device=self.device) for operand in (heads, row_ids, tails))
            return score_embeddings(self.model, self.relation_table, *operands).numpy(force=True)
        with np.errstate(all="ignore"):  # `score_triples` raises for a score that is not finite
            return np.concatenate(list(_score_in_batches(self.model, self._relation_array, heads, row_ids, tails)))


def score_embeddings(
    model: Model, relation_table: Tensor, heads: Tensor, relation_ids: Tensor, tails: Tensor
) -> Tensor:
    """Return the (n,) float64 scores of n > 0 triples, on any device.

    `heads` and `tails` are (n, dim) and `relation_ids` is (n,); an operand of length 1 is broadcast. The ids are rows
    of `relation_table`, which has no padding. The shared parameters of `model` are bound in float64.
    """
    if len(relation_ids) == 1 or not model.groups_by_relation:
        return torch.cat(list(_score_in_batches(model, relation_table, heads, relation_ids, tails)))

    def score_tiles(relation: Tensor, head: Tensor, tail: Tensor) -> Tensor:
        return model.score(head, relation, tail)

    heads = heads.expand(len(relation_ids), -1)
    tails = tails.expand(len(relation_ids), -1)
    return map_by_relation(score_tiles, relation_table, relation_ids, heads, tails)


def _score_in_batches(
    model: Model, relation_table: Array, heads: Array, relation_ids: Array, tails: Array
) -> Iterator[Array]:
    """Yield the scores of `score_embeddings` in order. The operands are all tensors, or all numpy arrays."""
    triple_count = max(len(heads), len(relation_ids), len(tails))
    is_on_gpu = not isinstance(heads, np.ndarray) and heads.is_cuda
    values_per_call = VALUES_PER_GATHER if is_on_gpu else VALUES_PER_SCORE_CALL
    for batch in _split_into_slices(triple_count, values_per_call // model.dim):
        head = _convert_to_float64(_slice_operand(heads, batch))
        relation = _convert_to_float64(relation_table[_slice_operand(relation_ids, batch)])
        tail = _convert_to_float64(_slice_operand(tails, batch))
        if not isinstance(head, np.ndarray) and model.comparator == "dot" and not model.groups_by_relation:
            # torch's broadcast product goes to BLAS, whose order of summation would depend on the other triples.
            head, tail, _ = torch.broadcast_tensors(head, tail, relation[:, 0])
        yield model.score(head, relation, tail)


def _require_finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise DivergedError
    return scores


def _convert_to_float64(values: Array) -> Array:
    return values.astype(np.float64) if isinstance(values, np.ndarray) else values.double()


def _split_into_slices(length: int, slice_size: int) -> Iterator[slice]:
    return map(to_slice, split_range(range(length), slice_size))


def _slice_operand(operand: Array, batch: slice) -> Array:
    """An operand of length 1 is broadcast, so every batch uses all of it."""
    return operand if len(operand) == 1 else operand[batch]
