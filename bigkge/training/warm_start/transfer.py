"""Copying the matched rows of a source into a trainer's tables. Every rank must call the functions that copy."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bigkge.distributed.routing import find_owner_ranks, iterate_in_lockstep, route_rows
from bigkge.graph.dataset import Dataset
from bigkge.models.base import Model
from bigkge.training.trainer import Trainer
from bigkge.training.warm_start.name_matching import DROPPED, EntityMatch, match_names
from bigkge.training.warm_start.stored_model import StoredModel
from bigkge.utils.arrays import combine_chunks, to_numpy


def copy_entity_rows(trainer: Trainer, match: EntityMatch, blocks: Iterator[np.ndarray], shard: Tensor) -> np.ndarray:
    """Write each matched row of `blocks`, which cover `match.source_rows`, to its owner's `shard`.

    `shard` is the entities' values or their optimizer state. Return the mask of its rows that were written.
    """
    context = trainer.context
    unpadded_shard = shard[:, 0] if shard.ndim == 2 else shard[:, 0, : trainer.config.dim]
    is_written = np.zeros(len(shard), bool)
    block_start = 0
    for block in iterate_in_lockstep(context, blocks, np.zeros((0, *unpadded_shard.shape[1:]), np.float32)):
        block_ids = match.entity_ids[block_start : block_start + len(block)]
        block_start += len(block)
        is_kept = block_ids != DROPPED
        owner_ranks = find_owner_ranks(context, trainer.dataset.entity_count, block_ids[is_kept])
        entity_ids, rows = route_rows(context, owner_ranks, block_ids[is_kept], block[is_kept])
        shard_indices = entity_ids - trainer.transport.shard_range.start
        unpadded_shard[torch.from_numpy(shard_indices)] = torch.from_numpy(rows).to(shard.device)
        is_written[shard_indices] = True
    return is_written


def match_relations(stored: StoredModel, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of the kept relations in `stored`, and their ids in `dataset`."""
    return match_names(
        stored.relation_names,
        stored.relation_counts,
        combine_chunks(dataset.relation_table["name"]),
        to_numpy(dataset.relation_table["count"]),
    )


def copy_relation_rows(
    trainer: Trainer, stored: StoredModel, old_ids: np.ndarray, new_ids: np.ndarray, copies_state: bool
) -> None:
    """Give the relations `new_ids` the rows of `old_ids` in `stored`, and copy the shared parameters."""
    relations = trainer.transport.gather_relations()
    device = relations.values.device
    old_rows = list_table_rows(trainer.model, old_ids, len(stored.relation_names))
    new_rows = list_table_rows(trainer.model, new_ids, trainer.dataset.relation_count)
    relations.values[new_rows, :, : trainer.config.dim] = stored.relation_values[old_rows].to(device)
    if copies_state and stored.relation_state is not None:
        relations.optimizer_state[new_rows] = stored.relation_state[old_rows].to(device)
    trainer.transport.set_relations(relations)


def list_table_rows(model: Model, relation_ids: np.ndarray, relation_count: int) -> Tensor:
    """Return the rows of `relation_ids` in a table of `relation_count` relations, then those of shared parameters."""
    relation_rows = relation_ids[:, None] * model.rows_per_relation + np.arange(model.rows_per_relation)
    shared_rows = np.arange(relation_count * model.rows_per_relation, model.count_table_rows(relation_count))
    return torch.from_numpy(np.concatenate([relation_rows.ravel(), shared_rows]))
