"""Training only the new rows of an extended model, in a single process. The base model's rows stay bit-identical."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bigkge.errors import JobInterrupted
from bigkge.graph.dataset import Dataset
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.storage.table_io import read_entity_shard, read_entity_state, read_relation_state, read_relation_table
from bigkge.training.loop import run_training_loop
from bigkge.training.metrics_logger import open_metrics_logger
from bigkge.training.replay import ReplayTrainer
from bigkge.training.state import TrainingState
from bigkge.training.trainer import Trainer
from bigkge.training.warm_start.transfer import list_table_rows

# An Adagrad accumulator this large makes every update vanish, so no kernel needs a mask of the frozen rows.
FROZEN_ACCUMULATOR = 1e30


class NewRows(NamedTuple):
    """The rows that the base model has not trained, and that occur in an added triple."""

    entity_ids: Tensor
    relation_ids: Tensor
    triples: np.ndarray  # (triple_count, 3): the added triples that contain at least one of these rows


def find_new_rows(base: Snapshot, merged_dataset: Dataset, added_triples: np.ndarray) -> NewRows:
    is_trained_entity = np.zeros(merged_dataset.entity_count, bool)
    is_trained_entity[: base.entity_count] = base.read_array("entity_degree") > 0
    is_trained_relation = np.zeros(merged_dataset.relation_count, bool)
    is_trained_relation[: base.relation_count] = base.read_array("relation_count") > 0

    heads, relations, tails = added_triples.T
    has_only_trained_rows = is_trained_entity[heads] & is_trained_relation[relations] & is_trained_entity[tails]
    entity_ids = np.union1d(heads, tails)
    relation_ids = np.unique(relations)
    return NewRows(
        entity_ids=torch.from_numpy(entity_ids[~is_trained_entity[entity_ids]]),
        relation_ids=torch.from_numpy(relation_ids[~is_trained_relation[relation_ids]]),
        triples=added_triples[~has_only_trained_rows],
    )


def train_new_rows(
    trainer: ReplayTrainer, base: Snapshot, new_rows: NewRows, is_stop_requested: Callable[[], bool]
) -> None:
    """Fill the trainer's tables from `base`, and train `new_rows`. The trainer's optimizer must be Adagrad."""
    trainer.initialize_tables()
    _restore_base_rows(trainer, base, new_rows, freeze=True)
    if len(new_rows.triples):
        with open_metrics_logger(trainer) as logger:
            run_training_loop(trainer, TrainingState(), trainer.get_sync_interval(), logger, is_stop_requested)
            if is_stop_requested():
                raise JobInterrupted("Stopped before the new rows were saved. The same command trains them again.")
    # Frozen rows get no gradient update, but the constraints may have changed their last bits.
    _restore_base_rows(trainer, base, new_rows, freeze=False)


def _restore_base_rows(trainer: Trainer, base: Snapshot, new_rows: NewRows, freeze: bool) -> None:
    """Set all rows but `new_rows` to the values of `base`, with its optimizer state or, with `freeze`, a frozen one."""
    entities = trainer.transport.shard
    relations = trainer.transport.gather_relations()
    new_entities = entities.select_rows(new_rows.entity_ids)
    rows_per_relation = trainer.model.rows_per_relation
    new_relation_rows = (new_rows.relation_ids[:, None] * rows_per_relation + torch.arange(rows_per_relation)).flatten()
    new_relations = relations.select_rows(new_relation_rows)

    read_entity_shard(trainer.context, base, range(base.entity_count), entities.values)
    base_relation_values = read_relation_table(base)
    # The rows of the shared parameters follow the relations, so added relations shift them.
    base_relation_rows = list_table_rows(trainer.model, np.arange(base.relation_count), trainer.dataset.relation_count)
    relations.values[base_relation_rows] = base_relation_values.to(relations.values.device)

    for table in (entities, relations):
        table.optimizer_state.fill_(FROZEN_ACCUMULATOR if freeze else 0)
    if not freeze and "entity_state" in base.arrays:
        read_entity_state(base, range(base.entity_count), entities.optimizer_state)
        base_relation_state = read_relation_state(base)
        relations.optimizer_state[base_relation_rows] = base_relation_state.to(relations.optimizer_state.device)

    entities.values[new_rows.entity_ids] = new_entities.values
    entities.optimizer_state[new_rows.entity_ids] = new_entities.optimizer_state
    relations.values[new_relation_rows] = new_relations.values
    relations.optimizer_state[new_relation_rows] = new_relations.optimizer_state
    trainer.transport.set_relations(relations)
