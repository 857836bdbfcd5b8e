"""The training job: prepare, resume, train, export, evaluate."""

import time
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from bigkge.config.model_names import AUTO_MODEL
from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.config.training_config import ConfigOverrides, TrainingConfig, create_config
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError, JobInterrupted
from bigkge.evaluation.link_prediction import evaluate_link_prediction, get_final_sample_size
from bigkge.evaluation.metrics import Report
from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import is_prepared, log_read_report, prepare
from bigkge.graph.symmetry import find_symmetric_relations
from bigkge.jobs.run_session import RunSession, open_run_session
from bigkge.readers.labels import read_labels
from bigkge.readers.sources import Source
from bigkge.storage.labels import open_labels
from bigkge.storage.run_directory import RunDirectory, open_snapshot
from bigkge.training.checkpointing import Checkpointer, find_resume_positions, load_newest_checkpoint, save_checkpoint
from bigkge.training.export import export_best_model, load_export
from bigkge.training.gpu_defaults import apply_gpu_defaults
from bigkge.training.loop import get_sync_interval, is_training_done, run_training_loop
from bigkge.training.metrics_logger import format_epochs_trained, open_metrics_logger
from bigkge.training.model_selection import ModelSelector
from bigkge.training.resume import create_run_metadata, read_run_metadata, resolve_run_config
from bigkge.training.state import TrainingState
from bigkge.training.trainer import SymmetryFinder, Trainer
from bigkge.training.validator import Validator
from bigkge.training.warm_start.initializer import WarmStart, open_init_source
from bigkge.training.warm_start.record import find_recorded_init_path, require_recorded_init_path, write_init_record
from bigkge.training.warm_start.sources import InitSource, SnapshotSource
from bigkge.utils.atomic_write import delete_atomically
from bigkge.utils.formatting import format_count
from bigkge.utils.locations import Location
from bigkge.utils.memory import release_free_memory
lazy from bigkge.discovery.fitting import calibrate_export

CORES_PER_GPU = 100  # a GPU's equivalent in CPU cores, for the sample size of the final evaluation


@dataclass(frozen=True)
class TrainJobConfig:
    """The arguments of `bigkge train`.

    init_path: the run, export or Parquet file to start from. It is not opened if the run has a valid checkpoint.
    labels_path: a file of names and labels, which replaces the run's labels.
    step_size: the number of triples that a rank trains between two exchanges of the all-to-all transport.
    evaluate: whether to validate during training, and to calibrate the export and rank `final_split` after it.
    final_sample_size: the maximum number of triples to rank. None derives it from the model's cost.
    """

    source: Source
    output_directory: Path
    _: KW_ONLY
    overrides: ConfigOverrides = field(default_factory=dict)
    init_path: Location | None = None
    labels_path: Location | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    transport_name: str = "auto"
    step_size: int | None = None
    evaluate: bool = True
    checkpoint_seconds: float = 300
    final_split: str = "test"
    final_sample_size: int | None = None


def run_training(context: DistributedContext, job_config: TrainJobConfig) -> Report | None:
    """Every rank calls this. Return the metrics of the final split, if it was ranked.

    After a stop signal or a stop file, every rank raises JobInterrupted.
    """
    with open_run_session(context, RunDirectory(job_config.output_directory)) as session:
        return run_training_in_session(session, job_config)


def run_training_in_session(
    session: RunSession, job_config: TrainJobConfig, find_symmetric: SymmetryFinder = find_symmetric_relations
) -> Report | None:
    """Like `run_training`, for a caller that has opened the session of `job_config.output_directory`."""
    init_source = _open_new_init_source(session, job_config)
    labelled_model_path = job_config.init_path if isinstance(init_source, SnapshotSource) else None
    write_run_labels(session, job_config.labels_path, labelled_model_path)
    dataset = _open_dataset(session, job_config)
    if job_config.overrides.get("model") == AUTO_MODEL:
        job_config = _select_model(session, job_config, dataset, init_source)
    warm_start = WarmStart(session.context, init_source, dataset, job_config.overrides) if init_source else None
    config = warm_start.config if warm_start else _resolve_config(session, job_config, dataset)
    trainer = _create_trainer(session, job_config, dataset, config, find_symmetric)
    if find_resume_positions(trainer, session.run) is None:
        session.context.log_on_rank_zero(f"Keeping the finished model in {session.run.export_path}")
        load_export(trainer, session.run)
    else:
        state = load_newest_checkpoint(trainer, session.run) or _start_run(session, job_config, trainer, warm_start)
        resume_position = state.triples_trained
        if not is_training_done(trainer, state):
            state = _train_until_done(session, job_config, trainer, state)
        elif resume_position > trainer.total_triples:
            epochs_trained = format_epochs_trained(trainer, resume_position)
            session.context.log_on_rank_zero(f"Keeping the finished model, which has trained {epochs_trained}")
        export_best_model(trainer, session.run, state, resume_position)
    if job_config.evaluate and job_config.final_split == "test":  # a trial of `tune` needs no probabilities
        calibrate_export(session.context, session.run.export_path, dataset)
    if job_config.evaluate and dataset.count_triples(job_config.final_split):
        return _evaluate_final_model(session, trainer, job_config)
    return None


def count_ranking_cores(context: DistributedContext) -> int:
    """Return the job's capacity for ranking, in CPU cores. Every rank must call this."""
    return context.count_cores() if context.device.type == "cpu" else context.world_size * CORES_PER_GPU


def write_run_labels(session: RunSession, labels_path: Location | None, model_path: Location | None) -> None:
    """Store the labels of the file `labels_path`, or else any that `model_path` has. Every rank must call this."""

    def write_labels() -> None:
        if labels_path is not None:
            session.run.write_labels(read_labels(labels_path))
        elif model_path is not None and (labels := open_labels(open_snapshot(model_path), model_path)):
            session.run.write_labels(labels.table)

    session.context.run_on_rank_zero(write_labels)


def _open_new_init_source(session: RunSession, job_config: TrainJobConfig) -> InitSource | None:
    """Open `init_path` if the run is new. Otherwise check only that it is the path that started the run."""
    context = session.context
    run = session.run
    init_path = job_config.init_path
    if context.run_on_rank_zero(run.has_model):
        context.run_on_rank_zero(lambda: require_recorded_init_path(run, init_path))
        return None
    context.run_on_rank_zero(lambda: write_init_record(run, init_path))
    return open_init_source(context, init_path, job_config.overrides) if init_path else None


def _start_run(
    session: RunSession, job_config: TrainJobConfig, trainer: Trainer, warm_start: WarmStart | None
) -> TrainingState:
    """Fill the tables of a run that is new, or has lost its checkpoints. Return the state at position 0."""
    context = session.context
    init_path = job_config.init_path or find_recorded_init_path(session.run)
    if init_path is None:
        trainer.initialize_tables()
        return TrainingState()
    if warm_start is None:
        settings = trainer.config.to_dict()
        warm_start = WarmStart(context, open_init_source(context, init_path, settings), trainer.dataset, settings)
    state = warm_start.fill_tables(trainer)
    context.all_reduce_any(session.is_stop_requested())  # rank 0 raises if it has lost the lease
    save_checkpoint(trainer, session.run, state, trainer.config)  # so that a later job does not need `init_path`
    return state


def _open_dataset(session: RunSession, job_config: TrainJobConfig) -> Dataset:
    path = session.context.run_on_rank_zero(lambda: _prepare_dataset(session, job_config))
    if path is None:
        raise _create_interruption("while preparing the dataset")
    return Dataset(Path(path))


def _prepare_dataset(session: RunSession, job_config: TrainJobConfig) -> str | None:
    """Prepare the source, unless it is a dataset. Return the dataset's path, or None if a stop was requested."""
    source = job_config.source
    if is_prepared(source, job_config.read_options):
        return str(Path(str(source)).resolve())

    def check_stop_request(status: str) -> None:
        if session.is_stop_requested():
            raise JobInterrupted

    dataset_path = session.run.dataset_path
    is_new = not dataset_path.exists()
    start_time = time.monotonic()
    try:
        dataset = prepare(source, dataset_path, job_config.read_options, progress=check_stop_request)
    except JobInterrupted:
        return None
    release_free_memory()
    if is_new and session.run.has_model() and read_run_metadata(session.run).fingerprint != dataset.fingerprint:
        delete_atomically(dataset_path)  # it would make the run reject its original source
        advice = "give its original --data, or choose another --out"
        if dataset.has_weights:
            advice += "; if it started before weight columns were read, add --no-weights"
        raise InputError(f"{session.run.path} was trained on other data: {advice}")
    if is_new:
        session.context.log_on_rank_zero(f"Prepared {dataset_path} in {time.monotonic() - start_time:.1f} s")
    log_read_report(dataset, session.context.log_on_rank_zero)
    return str(dataset_path.resolve())


def _resolve_config(session: RunSession, job_config: TrainJobConfig, dataset: Dataset) -> TrainingConfig:
    def resolve_settings() -> ConfigOverrides:
        config = resolve_run_config(session.run, dataset, job_config.overrides)
        if not session.run.has_model():
            config = apply_gpu_defaults(session.context, config, job_config.overrides, dataset)
        return config.to_dict()

    return create_config(session.context.run_on_rank_zero(resolve_settings))


def _create_trainer(
    session: RunSession,
    job_config: TrainJobConfig,
    dataset: Dataset,
    config: TrainingConfig,
    find_symmetric: SymmetryFinder,
) -> Trainer:
    """Allocate the tables. The run's metadata and status change only if that succeeds."""
    context = session.context
    run = session.run
    trainer = Trainer(context, dataset, config, job_config.transport_name, job_config.step_size, find_symmetric)

    session.mark_running()
    metadata = create_run_metadata(run, dataset, config, job_config.overrides)
    context.run_on_rank_zero(lambda: run.write_metadata(metadata))
    _log_job_summary(trainer)
    return trainer


def _log_job_summary(trainer: Trainer) -> None:
    context = trainer.context
    dataset = trainer.dataset
    config = trainer.config
    hardware = context.description
    if context.thread_count > 1 and context.device.type == "cpu":
        hardware += f", {context.thread_count} threads each"
    context.log_on_rank_zero(
        f"{dataset.count_triples('train'):,} triples, {dataset.entity_count:,} entities, "
        f"{format_count(dataset.relation_count, 'relation')}"
    )
    context.log_on_rank_zero(
        f"{config.model}, dim {config.dim}, {config.loss} loss, {format_count(config.epochs, 'epoch')}"
    )
    context.log_on_rank_zero(f"{hardware}, {trainer.transport.name} transport")


def _train_until_done(
    session: RunSession, job_config: TrainJobConfig, trainer: Trainer, state: TrainingState
) -> TrainingState:
    """Return the final state, or raise JobInterrupted. Either way, the last state is in a checkpoint."""
    context = session.context
    run = session.run
    if state.triples_trained:
        context.log_on_rank_zero(f"Resuming after {format_epochs_trained(trainer, state.triples_trained)}")

    validator = None
    if job_config.evaluate and trainer.dataset.count_triples("valid"):
        validator = Validator(trainer)
        state = validator.revalidate_best(run, state)
    else:
        if state.best_position is not None:
            context.log_on_rank_zero("Without validation the last state is exported, not the best so far.")
        state = state.reset_validation()

    checkpointer = Checkpointer(trainer, run, job_config.checkpoint_seconds)
    sync_interval = get_sync_interval(trainer)
    with open_metrics_logger(trainer, state.triples_trained, run.tensorboard_directory) as logger:
        state = run_training_loop(
            trainer, state, sync_interval, logger, session.is_stop_requested, validator, checkpointer
        )
    if not is_training_done(trainer, state):
        raise _create_interruption(f"and saved after {format_epochs_trained(trainer, state.triples_trained)}")
    return state


def _evaluate_final_model(session: RunSession, trainer: Trainer, job_config: TrainJobConfig) -> Report:
    context = session.context
    [stop_requested] = context.all_reduce_any(session.is_stop_requested())
    if stop_requested:
        raise _create_interruption("before the final evaluation")
    dataset = trainer.dataset
    limit = job_config.final_sample_size
    if limit is None:
        limit = get_final_sample_size(trainer.model, dataset.entity_count, count_ranking_cores(context))
    embeddings = trainer.get_embeddings()
    return evaluate_link_prediction(context, embeddings, trainer.model, dataset, job_config.final_split, limit)


def _select_model(
    session: RunSession, job_config: TrainJobConfig, dataset: Dataset, init_source: InitSource | None
) -> TrainJobConfig:
    """Return `job_config` with the selected model's name instead of AUTO_MODEL."""
    selector = ModelSelector(
        context=session.context,
        run=session.run,
        dataset=dataset,
        overrides=job_config.overrides | ({"dim": init_source.dim} if init_source else {}),
        transport_name=job_config.transport_name,
        step_size=job_config.step_size,
        is_stop_requested=session.is_stop_requested,
    )
    return replace(job_config, overrides=job_config.overrides | {"model": selector.select_model()})


def _create_interruption(stage: str) -> JobInterrupted:
    return JobInterrupted(f"Stopped {stage}. The same command continues the run.")
