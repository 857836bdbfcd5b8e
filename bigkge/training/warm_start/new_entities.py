"""The initial values of new entities, estimated from their triples with kept entities.

Such a triple is a query whose anchor is the kept entity, and whose target is the new one. Under a distance, the new
entity starts at the mean of its query vectors, which minimizes the sum of the squared distances. Under a dot product or
a scaled distance, it starts in the direction in which their scores rise fastest from the origin, at the kept entities'
mean norm. If the relation is new too, or the model has no comparator, the anchor takes the role of the query vector.
A query counts in proportion to its triple's weight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bigkge.distributed.routing import find_owner_ranks, iterate_in_lockstep, route_rows
from bigkge.kernels.config import SCALING
from bigkge.models.base import Model
from bigkge.training.trainer import Trainer
from bigkge.utils.partitioning import to_slice

VALUES_PER_BLOCK = 1 << 22  # of the relation parameters that are gathered for a block of queries
STATE_FRACTION = 0.1  # of the kept entities' mean Adagrad sum; from 0, the first step would discard the estimate


class QueryBlock(NamedTuple):
    queries: np.ndarray  # (n, 4) int64: anchor, relation, direction and target
    weights: np.ndarray  # (n,) float32


def initialize_new_entities(trainer: Trainer, is_kept_in_shard: np.ndarray, is_kept_relation: np.ndarray) -> None:
    """Estimate the entities that are not kept. One with no kept neighbor keeps its value. Every rank must call this."""
    context = trainer.context
    entity_count = trainer.dataset.entity_count
    shard_range = trainer.transport.shard_range
    is_kept = np.zeros(entity_count, np.uint8)
    is_kept[to_slice(shard_range)] = is_kept_in_shard
    context.all_reduce_sum(torch.from_numpy(is_kept))
    if is_kept.all():
        return

    values = trainer.transport.shard.values[:, 0, : trainer.config.dim]
    relation_table = trainer.transport.gather_relations().values.cpu()
    model = trainer.model.bind_shared_parameters(relation_table)
    new_ids = np.flatnonzero(~is_kept_in_shard) + shard_range.start
    vector_sums = torch.zeros(len(new_ids), model.dim)
    weight_sums = torch.zeros(len(new_ids))
    empty_block = QueryBlock(np.zeros((0, 4), np.int64), np.zeros(0, np.float32))
    for block in iterate_in_lockstep(context, _iterate_queries(trainer, is_kept.view(bool)), empty_block):
        queries, weights = route_rows(context, find_owner_ranks(context, entity_count, block.queries[:, 0]), *block)
        anchor_ids, relation_ids, directions, target_ids = torch.from_numpy(queries).T
        vectors = values[anchor_ids - shard_range.start].cpu()
        has_query = torch.from_numpy(is_kept_relation[queries[:, 1]])
        if model.comparator is not None and has_query.any():
            row_ids, directions = model.orient_queries(relation_ids[has_query], directions[has_query])
            relations = relation_table[row_ids, :, : model.dim]
            vectors[has_query] = _compute_query_vectors(model, vectors[has_query], relations, directions)

        owner_ranks = find_owner_ranks(context, entity_count, target_ids.numpy())
        received_ids, received_vectors, weights = route_rows(
            context, owner_ranks, target_ids.numpy(), vectors.numpy(), weights
        )
        indices = torch.from_numpy(new_ids.searchsorted(received_ids))
        vector_sums.index_add_(0, indices, torch.from_numpy(received_vectors * weights[:, None]))
        weight_sums.index_add_(0, indices, torch.from_numpy(weights))

    has_estimate = weight_sums > 0
    estimates = vector_sums[has_estimate] / weight_sums[has_estimate, None]
    if model.comparator == "dot" or model.candidate_transform == SCALING:
        mean_norm = _compute_kept_mean(trainer, values.norm(dim=-1), is_kept_in_shard)
        estimates = normalize(estimates, dim=-1) * mean_norm
    shard_indices = torch.from_numpy(new_ids - shard_range.start)
    values[shard_indices[has_estimate]] = model.constrain_entities(estimates).to(values.device)

    state = trainer.transport.shard.optimizer_state.flatten(1)[:, : model.dim]
    mean_state = _compute_kept_mean(trainer, state.mean(dim=-1), is_kept_in_shard)
    state[shard_indices[has_estimate]] = STATE_FRACTION * mean_state


def _iterate_queries(trainer: Trainer, is_kept: np.ndarray) -> Iterator[QueryBlock]:
    """Yield the queries of this rank's windows whose anchor is kept and whose target is not."""
    context = trainer.context
    block_size = max(1, VALUES_PER_BLOCK // (trainer.model.vectors_per_relation * trainer.model.dim))
    for window_index in range(context.rank, trainer.dataset.window_count, context.world_size):
        heads, relations, tails, weights = trainer.dataset.read_weighted_window(window_index)
        is_query = is_kept[heads] != is_kept[tails]
        heads, relations, tails, weights = (column[is_query] for column in (heads, relations, tails, weights))
        predicts_tail = is_kept[heads]
        anchors = np.where(predicts_tail, heads, tails)
        targets = np.where(predicts_tail, tails, heads)
        queries = np.stack([anchors, relations, np.where(predicts_tail, 1, -1), targets], axis=1)
        for start in range(0, len(queries), block_size):
            yield QueryBlock(queries[start : start + block_size], weights[start : start + block_size])


def _compute_query_vectors(model: Model, anchors: Tensor, relations: Tensor, directions: Tensor) -> Tensor:
    query = model.build_query(anchors, relations, directions)
    if query.candidate_parameter is not None and model.candidate_transform == SCALING:
        return query.vector * query.candidate_parameter
    return query.vector


def _compute_kept_mean(trainer: Trainer, shard_values: Tensor, is_kept_in_shard: np.ndarray) -> float:
    """Return the mean of `shard_values`, (shard rows,), over the kept entities of all ranks."""
    kept_values = shard_values.cpu().numpy()[is_kept_in_shard]
    local_totals = torch.tensor([kept_values.sum(dtype=np.float64), len(kept_values)], dtype=torch.float64)
    total, kept_count = trainer.context.all_reduce_sum(local_totals).tolist()
    return float(total / kept_count)
