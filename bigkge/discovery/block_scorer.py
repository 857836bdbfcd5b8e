"""Float32 scores of every pair of some heads and some tails of one relation."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigkge.kernels.config import COMPLEX_L1, PROJECTION, SCALING
from bigkge.models.base import Query
from bigkge.models.functional import dot
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.partitioning import split_range, to_slice

BLOCK_SIDES = {"cpu": 1024, "cuda": 8192}
BROADCAST_VALUES = {"cpu": 1 << 20, "cuda": 1 << 27}  # bounds the temporaries of a score that is no matrix product
MAX_COPIED_VALUES = 1 << 26  # a table of up to this size is copied, since a gather from its chunks costs far more
REFERENCE_DIM = 256
ELEMENTWISE_SLOWDOWN = 64


class ScoreBlock(NamedTuple):
    heads: slice  # of the head ids that were given
    tails: slice
    scores: Tensor  # (heads, tails), which the caller may overwrite


class BlockScorer:
    """Computes the scores of `TripleScorer`, up to float32 rounding, on any device. Thread-safe."""

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        self.triple_scorer = TripleScorer.from_snapshot(snapshot)
        self.device = device
        self.entity_count = snapshot.entity_count
        self.block_side = BLOCK_SIDES[device.type]
        self._entities = snapshot.arrays["entity_embedding"]
        self._entity_table = self._entities.read_rows() if prod(self._entities.shape) <= MAX_COPIED_VALUES else None
        self._relation_table = self.triple_scorer.relation_table.to(device)
        self._model = self.triple_scorer.model.bind_shared_parameters(self._relation_table)

    @property
    def relative_cost(self) -> float:
        """The approximate cost of a pair, where 1 is that of a matrix product of up to REFERENCE_DIM floats."""
        model = self._model
        if model.comparator == "dot" or (model.comparator == "distance" and model.distance != "l1"):
            return max(1, model.dim / REFERENCE_DIM)
        return max(1, ELEMENTWISE_SLOWDOWN * model.rows_per_relation * model.values_per_pair / REFERENCE_DIM)

    def iterate_blocks(self, relation_id: int, head_ids: np.ndarray, tail_ids: np.ndarray) -> Iterator[ScoreBlock]:
        """Yield blocks that cover `head_ids` x `tail_ids`. The embeddings of all those ids are held in memory."""
        heads = self._gather_entities(head_ids)
        tails = self._gather_entities(tail_ids)
        first_row = relation_id * self._model.rows_per_relation
        relations = self._relation_table[first_row : first_row + self._model.rows_per_relation]
        for head_rows in _split_into_slices(len(heads), self.block_side):
            queries = self._build_queries(heads[head_rows], relations)
            for tail_rows in _split_into_slices(len(tails), self.block_side**2 // len(heads[head_rows])):
                if queries is None:
                    scores = self._score_by_broadcasting(heads[head_rows], relations, tails[tail_rows])
                else:
                    scores = self._compare(queries[0], tails[tail_rows])
                    if len(queries) > 1:
                        scores.lerp_(self._compare(queries[1], tails[tail_rows]), 0.5)
                yield ScoreBlock(head_rows, tail_rows, scores)

    def _gather_entities(self, ids: np.ndarray) -> Tensor:
        rows = self._entities.gather_rows(ids) if self._entity_table is None else self._entity_table.take(ids, axis=0)
        return torch.from_numpy(rows).to(self.device)

    def _build_queries(self, heads: Tensor, relations: Tensor) -> list[Query] | None:
        """Return the queries whose mean score is the triple's, or None if `_compare` does not apply."""
        model = self._model
        if model.comparator is None or model.kernel_distance == COMPLEX_L1:
            return None
        # The score of (t, inverse r, h) is that of t as a head of the inverse relation, so h is the anchor of both.
        queries = [
            model.transform_query(heads, relation[None], direction)
            for relation, direction in zip(relations, (1, -1), strict=False)
        ]
        parameters = [query.candidate_parameter for query in queries if query.candidate_parameter is not None]
        if any(parameter.numel() > model.dim for parameter in parameters):
            return None
        queries = [query._replace(vector=query.vector.expand_as(heads)) for query in queries]
        has_offsets = any(query.offset is not None for query in queries)
        if len(queries) > 1 and model.comparator == "dot" and not parameters and not has_offsets:
            return [Query(queries[0].vector.lerp(queries[1].vector, 0.5))]
        return queries

    def _compare(self, query: Query, tails: Tensor) -> Tensor:
        """Return `Model.compare` for all pairs, of shape (queries, tails). All queries have one candidate parameter."""
        model = self._model
        parameter = query.candidate_parameter
        if parameter is not None and model.candidate_transform == PROJECTION:
            tails = tails - dot(parameter, tails)[:, None] * parameter
        if parameter is not None and model.candidate_transform == SCALING:
            tails = tails * parameter
        if model.comparator == "dot":
            scores = query.vector @ tails.T
        else:
            distances = torch.cdist(query.vector, tails, p=1 if model.distance == "l1" else 2)
            scores = (distances.square_() if model.distance == "squared_l2" else distances).neg_()
        return scores if query.offset is None else scores.add_(query.offset[..., None])

    def _score_by_broadcasting(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        model = self._model
        side = max(1, int((BROADCAST_VALUES[self.device.type] / model.values_per_pair) ** 0.5))
        scores = heads.new_empty(len(heads), len(tails))
        for head_rows, tail_rows in product(_split_into_slices(len(heads), side), _split_into_slices(len(tails), side)):
            head = heads[head_rows, None]
            tail = tails[None, tail_rows]
            tile = model.score(head, relations[0], tail)
            if model.reciprocal:
                tile = tile.lerp(model.score(tail, relations[1], head), 0.5)
            scores[head_rows, tail_rows] = tile
        return scores


def _split_into_slices(length: int, slice_size: int) -> Iterator[slice]:
    return map(to_slice, split_range(range(length), slice_size))
