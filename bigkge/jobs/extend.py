"""The extension job: merge added triples into a run's dataset, train the new rows, and export a new run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from msgspec.structs import replace

from bigkge.config.read_options import ReadOptions
from bigkge.config.training_config import TrainingConfig
from bigkge.discovery.fitting import calibrate_export
from bigkge.distributed.context import DistributedContext
from bigkge.errors import EmptySplitError, InputError
from bigkge.graph.dataset import Dataset, DatasetSubset, is_dataset
from bigkge.graph.preparation import is_prepared, log_read_report, prepare
from bigkge.graph.preprocessing.merge import merge_datasets
from bigkge.graph.source_signature import compute_source_hash, compute_source_signature
from bigkge.graph.symmetry import find_symmetric_relations
from bigkge.jobs.retractions import ADVICE, FALSE_ROWS_REASON, reject_retractions
from bigkge.jobs.run_session import RunSession, open_run_session
from bigkge.jobs.train import TrainJobConfig, run_training_in_session, write_run_labels
from bigkge.readers.batch import EDGE_LIST_RELATION, ReadReport
from bigkge.readers.sources import Source, iterate_batches, open_source
from bigkge.storage.run_directory import RunDirectory, open_snapshot, open_training_dataset
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.training.checkpoint_selection import prefer_checkpoint
from bigkge.training.checkpointing import save_checkpoint
from bigkge.training.export import export_checkpoint
from bigkge.training.extension import NewRows, find_new_rows, train_new_rows
from bigkge.training.replay import ReplayPlan, ReplayTrainer, plan_replay
from bigkge.training.resume import create_run_metadata
from bigkge.training.state import TrainingState, read_training_state
from bigkge.utils.atomic_write import atomic_path, make_temporary_path, remove_temporary_paths
from bigkge.utils.locations import Location

SAMPLED_DEGREE_FRACTION = 0.5
MIN_LEARNING_RATE = 0.1
MIN_EPOCHS = 8
MAX_EPOCHS = 200
TARGET_TOTAL_TRIPLES = 50_000  # so the fewer the triples, the more epochs
MAX_REPLAYED_TRIPLES = 400_000  # over all epochs; MIN_EPOCHS takes precedence


@dataclass(frozen=True, kw_only=True)
class ExtendJobConfig:
    """The arguments of `bigkge extend`.

    epochs, learning_rate: for the new rows. None selects a default.
    further_epochs: the number of epochs over all triples that follow, in which all rows are trained.
    """

    base_path: Path
    source: Source
    output_directory: Path
    read_options: ReadOptions
    base_dataset_path: Path | None = None
    labels_path: Location | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    further_epochs: int = 0


def run_extension(context: DistributedContext, job_config: ExtendJobConfig) -> None:
    """Leave `output_directory` as a finished run with the base run's config, on the union of both graphs."""
    run = RunDirectory(job_config.output_directory)
    base = _open_base_snapshot(job_config.base_path)
    if run.path.resolve().is_relative_to(job_config.base_path.resolve()):
        raise InputError(f"--out {run.path} is the run to extend, or is inside it: choose another directory")
    base_dataset = open_training_dataset(base, job_config.base_path, job_config.base_dataset_path, "--base-data")
    settings = base.config.to_dict()

    @cache  # the new rows and the further epochs both need it
    def find_merged_symmetric() -> np.ndarray:
        return find_symmetric_relations(Dataset(run.dataset_path))

    with open_run_session(context, run) as session:
        position = None
        if not run.has_model():
            write_run_labels(session, job_config.labels_path, job_config.base_path)
            added_triples = _write_merged_dataset(session, job_config, base, base_dataset)
            position = _write_first_checkpoint(
                session, job_config, base, base_dataset, added_triples, find_merged_symmetric
            )
        elif not _is_same_job(job_config, base, run.dataset_path):
            raise InputError(f"--out {run.path} contains a model from a different command: choose another directory")

        if position is not None and not job_config.further_epochs:
            export_checkpoint(context, run, position)
        else:  # from its first checkpoint on, the run resumes like any other
            overrides = settings | {"epochs": base.config.epochs + job_config.further_epochs}
            train_job_config = TrainJobConfig(
                run.dataset_path, run.path, overrides=overrides, labels_path=job_config.labels_path, evaluate=False
            )
            run_training_in_session(session, train_job_config, lambda _: find_merged_symmetric())
        calibrate_export(context, run.export_path, Dataset(run.dataset_path))


def _open_base_snapshot(base_path: Path) -> Snapshot:
    base_run = RunDirectory(base_path)
    if base_run.exists():
        base_run.require_finished()
    return prefer_checkpoint(open_snapshot(base_path), base_path)


def _compute_job_signature(job_config: ExtendJobConfig, base: Snapshot) -> str:
    """Hash all that determines the first checkpoint. The merged dataset stores this as its source signature."""
    if is_prepared(job_config.source, job_config.read_options):
        return _hash_job_inputs(job_config, base, Dataset(Path(str(job_config.source))).fingerprint)
    return _hash_job_inputs(job_config, base, compute_source_signature(job_config.source, job_config.read_options))


def _compute_job_hash(job_config: ExtendJobConfig, base: Snapshot) -> str | None:
    """Like `_compute_job_signature`, but from the contents of the files, so that touching them has no effect."""
    if is_prepared(job_config.source, job_config.read_options):
        return None
    source_hash = compute_source_hash(job_config.source, job_config.read_options)
    return source_hash and _hash_job_inputs(job_config, base, source_hash)


def _hash_job_inputs(job_config: ExtendJobConfig, base: Snapshot, source_digest: str) -> str:
    inputs = (
        str(base.path.resolve()),
        base.attributes["checksum"],
        source_digest,
        job_config.epochs,
        job_config.learning_rate,
    )
    return xxhash.xxh3_128_hexdigest(ascii(inputs).encode())


def _is_same_job(job_config: ExtendJobConfig, base: Snapshot, dataset_path: Path) -> bool:
    """Return whether the merged dataset at `dataset_path` was written by a job with these inputs."""
    if not is_dataset(dataset_path):
        return False
    manifest = Dataset(dataset_path).manifest
    if manifest.source_signature == _compute_job_signature(job_config, base):
        return True
    return manifest.source_hash is not None and manifest.source_hash == _compute_job_hash(job_config, base)


def _write_merged_dataset(
    session: RunSession, job_config: ExtendJobConfig, base: Snapshot, base_dataset: Dataset
) -> np.ndarray:
    """Write the run's dataset, and return the added training triples (triple_count, 3) in its ids."""
    run = session.run
    log = session.context.log_on_rank_zero
    signature = _compute_job_signature(job_config, base)
    job_hash = _compute_job_hash(job_config, base)
    with atomic_path(run.dataset_path, replace_directory=True) as staging_directory:
        read_options = job_config.read_options
        if is_prepared(job_config.source, read_options):
            added_dataset = Dataset(Path(str(job_config.source)))
        else:
            temporary_directory = make_temporary_path(run.dataset_path)
            read_options = read_options.for_vocabulary(base_dataset.has_padded_names())
            added_dataset = _prepare_added_dataset(
                job_config.source, read_options, base_dataset, temporary_directory / "added"
            )
            log_read_report(added_dataset, log)
        reject_retractions(job_config.source, read_options, added_dataset, base, base_dataset, log)
        staging_directory.mkdir()
        is_holdout = job_config.read_options.holdout > 0
        added_triples = merge_datasets(base_dataset, added_dataset, staging_directory, signature, job_hash, is_holdout)
    remove_temporary_paths(run.path, run.dataset_path.name)
    return added_triples


def _prepare_added_dataset(
    source: Source, read_options: ReadOptions, base_dataset: Dataset, directory: Path
) -> Dataset:
    try:
        added_dataset = prepare(source, directory, read_options)
    except EmptySplitError as error:
        if FALSE_ROWS_REASON in error.dropped_counts:
            raise InputError(f"{error}; extend only adds triples: {ADVICE}") from None
        raise
    has_only_edge_list_relation = added_dataset.relation_table["name"].to_pylist() == [EDGE_LIST_RELATION]
    if has_only_edge_list_relation and EDGE_LIST_RELATION not in base_dataset.relation_table["name"].to_pylist():
        # The base model lacks this relation, so the source must name it. `iterate_batches` rejects an edge list.
        next(iterate_batches(open_source(source), read_options, ReadReport()))
    return added_dataset


def _write_first_checkpoint(
    session: RunSession,
    job_config: ExtendJobConfig,
    base: Snapshot,
    base_dataset: Dataset,
    added_triples: np.ndarray,
    find_merged_symmetric: Callable[[], np.ndarray],
) -> int:
    """Train the new rows, and save the model as the end of the base run's last epoch. Return that position."""
    run = session.run
    merged_dataset = Dataset(run.dataset_path.resolve())
    run.write_metadata(create_run_metadata(run, merged_dataset, base.config, base.config.to_dict()))
    new_rows = find_new_rows(base, merged_dataset, added_triples)
    _log_new_rows(session.context, job_config, new_rows, len(added_triples))

    def find_symmetric(subset: Dataset) -> np.ndarray:
        # The merged dataset is sampled, and the sample may lack a relation that only the added triples have.
        return find_symmetric_relations(subset) | find_merged_symmetric()

    # The trainer holds the tables even if there is no new row, and its dataset must not be empty.
    subset = DatasetSubset(merged_dataset.path, new_rows.triples if len(new_rows.triples) else added_triples)
    base_state = read_training_state(base)
    # The rate of a warm-started run is raised for its optimizer state, which the new rows lack.
    cold_config = replace(base.config, learning_rate=base_state.get_cold_schedule(base.config).learning_rate)
    sampled_config = _use_sampled_negatives(cold_config)
    replay_plan = plan_replay(base_dataset, merged_dataset.entity_count, new_rows.entity_ids, sampled_config)
    config = _create_new_row_config(job_config, sampled_config, len(new_rows.triples), replay_plan)
    trainer = ReplayTrainer(session.context, subset, config, replay_plan, find_symmetric)
    train_new_rows(trainer, base, new_rows, session.is_stop_requested)

    position = base.config.epochs * merged_dataset.count_triples("train")
    state = TrainingState(triples_trained=position, cold_schedule=base_state.cold_schedule)
    save_checkpoint(trainer, run, state, base.config)
    return position


def _use_sampled_negatives(config: TrainingConfig) -> TrainingConfig:
    """Replace the full softmax by the corrected sampled softmax that estimates it: the replay needs samples."""
    if config.loss != "full-softmax":
        return config
    return replace(config, loss="softmax", degree_fraction=config.degree_fraction or SAMPLED_DEGREE_FRACTION)


def _create_new_row_config(
    job_config: ExtendJobConfig, base_config: TrainingConfig, triple_count: int, replay_plan: ReplayPlan
) -> TrainingConfig:
    target_epochs = TARGET_TOTAL_TRIPLES // max(1, triple_count)
    max_replay_epochs = int(MAX_REPLAYED_TRIPLES / max(1, replay_plan.triples_per_epoch))
    default_epochs = max(MIN_EPOCHS, min(MAX_EPOCHS, target_epochs, max_replay_epochs))
    default_learning_rate = base_config.learning_rate
    if base_config.optimizer == "sgd" or (base_config.optimizer == "adagrad" and base_config.distance == "l2"):
        default_learning_rate = max(MIN_LEARNING_RATE, default_learning_rate)
    return replace(
        base_config,
        optimizer="adagrad" if base_config.optimizer == "sgd" else base_config.optimizer,
        epochs=job_config.epochs or default_epochs,
        learning_rate=job_config.learning_rate or default_learning_rate,
    )


def _log_new_rows(
    context: DistributedContext, job_config: ExtendJobConfig, new_rows: NewRows, added_triple_count: int
) -> None:
    context.log_on_rank_zero(
        f"{len(new_rows.entity_ids):,} new entities and {len(new_rows.relation_ids):,} new relations "
        f"learn from {len(new_rows.triples):,} triples"
    )
    unused_triple_count = added_triple_count - len(new_rows.triples)
    if unused_triple_count and not job_config.further_epochs:
        context.log_on_rank_zero(f"{unused_triple_count:,} triples have no new row; --further-epochs trains on them")
