"""The stages of `--init`: open the source, match its names, plan the config, and fill the tables."""

import numpy as np

from bigkge.config.training_config import ConfigOverrides
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.storage.run_directory import open_snapshot_on_all_ranks
from bigkge.training.checkpoint_selection import prefer_checkpoint
from bigkge.training.defaults import resolve_dataset_config
from bigkge.training.initialization import reset_entities
from bigkge.training.state import TrainingState
from bigkge.training.trainer import Trainer
from bigkge.training.warm_start.name_matching import MatchCounts, match_entities
from bigkge.training.warm_start.new_entities import initialize_new_entities
from bigkge.training.warm_start.schedule import WarmStartPlan, plan_warm_start, require_same_layout
from bigkge.training.warm_start.sources import InitSource, ParquetSource, SnapshotSource
from bigkge.training.warm_start.stored_model import StoredModel
from bigkge.training.warm_start.transfer import copy_entity_rows, copy_relation_rows, match_relations
from bigkge.utils.formatting import quote_value
from bigkge.utils.locations import Location
from bigkge.utils.memory import release_free_memory


def open_init_source(context: DistributedContext, path: Location, overrides: ConfigOverrides) -> InitSource:
    """Open a run, an export or a Parquet file, and check `overrides` against it. Every rank must call this."""
    source: InitSource
    if path.is_file():
        source = ParquetSource(path)
    else:
        source = SnapshotSource(prefer_checkpoint(open_snapshot_on_all_ranks(context, path), path))
    require_same_layout(source.model.config.to_dict() if source.model else {"dim": source.dim}, overrides, path)
    return source


class WarmStart:
    """A source matched to a dataset. Every rank creates one. `config` has the settings to train with."""

    def __init__(
        self, context: DistributedContext, source: InitSource, dataset: Dataset, overrides: ConfigOverrides
    ) -> None:
        self._source = source
        self._match = match_entities(context, source, dataset)
        release_free_memory()
        if not self._match.counts.kept:
            raise _create_no_match_error(source, dataset)
        self._plan = None
        if source.model:
            self._plan = plan_warm_start(context, source.model, dataset, overrides, self._match.added_degree_fraction)
            self.config = self._plan.config
        else:
            self.config = resolve_dataset_config(overrides | {"dim": source.dim}, dataset)

    def fill_tables(self, trainer: Trainer) -> TrainingState:
        """Fill the tables of `trainer`, and return the state at position 0. Every rank must call this."""
        source = self._source
        match = self._match
        log = trainer.context.log_on_rank_zero
        log(f"Starting from {source.path}")
        log(_format_counts("Entities", match.counts))
        trainer.initialize_tables()
        vector_blocks = source.iterate_vectors(match.source_rows)
        is_kept_entity = copy_entity_rows(trainer, match, vector_blocks, trainer.transport.shard.values)

        state = TrainingState()
        reset_fraction = 0.0
        is_kept_relation = np.zeros(trainer.dataset.relation_count, bool)
        if source.model and self._plan:
            is_kept_relation[self._copy_stored_model(trainer, source.model, self._plan)] = True
            state = TrainingState(cold_schedule=self._plan.cold_schedule)
            reset_fraction = self._plan.reset_fraction

        initialize_new_entities(trainer, is_kept_entity, is_kept_relation)
        if reset_fraction:
            log(f"Resetting the entities by {reset_fraction:.0%}, so that removed triples are forgotten")
        if reset_fraction or trainer.model.unit_entities:  # a source's vectors may violate the constraint
            reset_entities(trainer.transport, trainer.model, trainer.config, reset_fraction)
        return state

    def _copy_stored_model(self, trainer: Trainer, stored: StoredModel, plan: WarmStartPlan) -> np.ndarray:
        """Copy the relations and the optimizer state. Return the ids of the kept relations."""
        if plan.keeps_optimizer_state:
            assert isinstance(self._source, SnapshotSource)
            state_blocks = self._source.iterate_array("entity_state", self._match.source_rows)
            copy_entity_rows(trainer, self._match, state_blocks, trainer.transport.shard.optimizer_state)
        old_ids, new_ids = match_relations(stored, trainer.dataset)
        copy_relation_rows(trainer, stored, old_ids, new_ids, plan.keeps_optimizer_state)

        added_count = trainer.dataset.relation_count - len(new_ids)
        counts = MatchCounts(len(new_ids), added_count, len(stored.relation_names) - len(old_ids))
        trainer.context.log_on_rank_zero(_format_counts("Relations", counts))
        trainer.context.log_on_rank_zero(f"Optimizer state: {'kept' if plan.keeps_optimizer_state else 'new'}")
        return new_ids


def _create_no_match_error(source: InitSource, dataset: Dataset) -> InputError:
    source_name = next(source.iterate_names(range(1))).names[0].as_py()
    dataset_name = dataset.entity_table(0, 1)["name"][0].as_py()
    return InputError(
        f"--init {source.path} has no trained entity of --data: its names are like {quote_value(source_name)}, "
        f"and those of --data like {quote_value(dataset_name)}"
    )


def _format_counts(label: str, counts: MatchCounts) -> str:
    return f"{label}: {counts.kept:,} kept, {counts.added:,} added, {counts.dropped:,} dropped"
