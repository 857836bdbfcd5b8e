"""The tuning job: a grid search. Each trial is a training run, and only the best one is kept."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from bigkge.config.read_options import ReadOptions
from bigkge.config.search_space import Grid, iterate_grid
from bigkge.config.training_config import ConfigOverrides, TrainingConfig, load_stored_config
from bigkge.distributed.context import DistributedContext
from bigkge.errors import DivergedError, InputError
from bigkge.evaluation.link_prediction import get_final_sample_size
from bigkge.evaluation.metrics import Report
from bigkge.evaluation.triple_classification import classify_triples
from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import is_prepared, log_read_report, prepare
from bigkge.jobs.train import TrainJobConfig, count_ranking_cores, run_training
from bigkge.models.registry import create_model
from bigkge.storage.output_paths import TUNE_BEST_CONFIG_FILE, TUNE_BEST_RUN_NAME, TUNE_HISTORY_FILE
from bigkge.storage.run_directory import RunDirectory
from bigkge.training.defaults import resolve_config
from bigkge.training.resume import read_run_metadata
from bigkge.utils.atomic_write import commit_path, delete_atomically, remove_temporary_paths, write_text_atomically
from bigkge.utils.lease import acquire_lease


@dataclass(frozen=True, kw_only=True)
class TuneJobConfig:
    """The arguments of `bigkge tune`. A `trial_count` of None means every point of `grid`."""

    source: str
    output_directory: Path
    grid: Grid
    trial_count: int | None
    metric: str
    read_options: ReadOptions


class Trial(msgspec.Struct):
    """The result of one grid point. `stored_config` and `metrics` are empty if training diverged."""

    overrides: ConfigOverrides = msgspec.field(name="settings")
    stored_config: dict[str, Any] = msgspec.field(name="recipe")
    metrics: dict[str, float]


class TrialHistory(msgspec.Struct):
    """The contents of TUNE_HISTORY_FILE. `fingerprint` is that of the dataset.

    sample_size: the number of valid triples that each of `trials` ranked. None if no sample has been chosen.
    incomparable_trials: the trials that were recorded before that, and may have ranked another sample.
    """

    fingerprint: str = ""
    trials: list[Trial] = []
    sample_size: int | None = None
    incomparable_trials: list[Trial] = []


def run_tuning(context: DistributedContext, job_config: TuneJobConfig) -> str:
    """Run the trials that have no recorded result, and return the text of best.toml."""
    directory = job_config.output_directory
    history_path = directory / TUNE_HISTORY_FILE
    best_config_path = directory / TUNE_BEST_CONFIG_FILE
    if not history_path.exists():
        _create_output_directory(directory)

    with acquire_lease(directory, context.log_on_rank_zero):
        history = _read_history(history_path)
        dataset = _open_dataset(context, job_config, history)
        best_config_text = GridSearch(context, job_config, dataset, history).run_trials()
        write_text_atomically(best_config_path, best_config_text)
    context.log_on_rank_zero(
        f"The best model is the run {directory / TUNE_BEST_RUN_NAME}; its config is {best_config_path}"
    )
    return best_config_text


class GridSearch:
    """Compares the points of one command. The caller holds the lease of the output directory."""

    def __init__(
        self, context: DistributedContext, job_config: TuneJobConfig, dataset: Dataset, history: TrialHistory
    ) -> None:
        self._context = context
        self._job_config = job_config
        self._dataset = dataset
        self._history = history
        self._history_path = job_config.output_directory / TUNE_HISTORY_FILE
        self._best_run = RunDirectory(job_config.output_directory / TUNE_BEST_RUN_NAME)
        self._points = list(iterate_grid(job_config.grid, job_config.trial_count))

    def run_trials(self) -> str:
        """Run the missing trials, keep the best model, and return its config as TOML."""
        self._check_best_run()
        history = self._history
        history.fingerprint = self._dataset.fingerprint
        if history.sample_size is None:
            self._set_sample_size()

        for number, overrides in enumerate(self._points, start=1):
            if not any(trial.overrides == overrides for trial in history.trials):
                description = _format_varied_settings(overrides, self._job_config.grid)
                self._context.log_on_rank_zero(f"Trial {number} of {len(self._points)}: {description}")
                history.trials.append(self._run_trial(overrides))
                _write_history(self._history_path, history)
            run = self._get_trial_run(overrides)
            if run.path.exists():
                best_trial = self._find_best_trial()
                if best_trial is not None and best_trial.overrides == overrides:
                    self._keep_model(best_trial)
            if run.path.exists():
                delete_atomically(run.path)

        best_trial = self._find_best_trial()
        if best_trial is None:
            raise InputError(f"all {len(self._points)} trials diverged: put lower values of `rate` in the grid")
        self._keep_model(best_trial)
        return self._format_config(best_trial)

    def _set_sample_size(self) -> None:
        """Choose the sample that every trial ranks, and discard the results that may be from another sample."""
        dataset = self._dataset
        core_count = count_ranking_cores(self._context)
        configs = (
            resolve_config(overrides, dataset.entity_count, dataset.count_triples("train"))
            for overrides in self._points
        )
        sample_size = min(self._get_max_sample_size(config, core_count) for config in configs)

        def is_comparable(trial: Trial) -> bool:
            if not trial.metrics:
                return True
            # The trial's core count is unknown, so its sample is known only if one core would rank the whole split.
            min_sample_size = self._get_max_sample_size(self._load_config(trial), core_count=1)
            return min_sample_size == sample_size == dataset.count_triples("valid")

        comparable_trials = list(filter(is_comparable, self._history.trials))
        discarded_count = len(self._history.trials) - len(comparable_trials)
        if discarded_count:
            self._context.log_on_rank_zero(
                f"{discarded_count:,} recorded trials may have ranked different samples, so they are not reused"
            )
        self._history.sample_size = sample_size
        self._history.incomparable_trials += [trial for trial in self._history.trials if trial not in comparable_trials]
        self._history.trials = comparable_trials

    def _get_max_sample_size(self, config: TrainingConfig, core_count: int) -> int:
        sample_size = get_final_sample_size(create_model(config), self._dataset.entity_count, core_count)
        return min(sample_size, self._dataset.count_triples("valid"))

    def _get_trial_run(self, overrides: ConfigOverrides) -> RunDirectory:
        digest = hashlib.sha256(json.dumps(overrides).encode()).hexdigest()
        return RunDirectory(self._job_config.output_directory / f"trial-{digest[:12]}")

    def _train_model(self, run: RunDirectory, overrides: ConfigOverrides) -> Report:
        job_config = TrainJobConfig(
            self._dataset.path,
            run.path,
            overrides=overrides,
            final_split="valid",
            final_sample_size=self._history.sample_size,
        )
        report = run_training(self._context, job_config)
        assert report is not None  # the dataset has a valid split
        return report

    def _run_trial(self, overrides: ConfigOverrides) -> Trial:
        run = self._get_trial_run(overrides)
        try:
            report = self._train_model(run, overrides)
        except DivergedError:
            self._context.log_on_rank_zero("The trial diverged.")
            return Trial(overrides, stored_config={}, metrics={})

        snapshot = run.open_best_snapshot()
        _, classification_report = classify_triples(snapshot, self._dataset, "valid")
        metrics = report["filtered"] | {"accuracy": classification_report["accuracy"]}
        self._context.log_on_rank_zero(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        return Trial(overrides, snapshot.config.to_dict(), metrics)

    def _find_best_trial(self) -> Trial | None:
        """Return the best recorded trial of this command's points, or None if all of them diverged."""
        metric = self._job_config.metric
        trials = [trial for trial in self._history.trials if trial.metrics and trial.overrides in self._points]
        select_best = min if metric == "mr" else max
        return select_best(trials, key=lambda trial: trial.metrics[metric], default=None)

    def _load_config(self, trial: Trial) -> TrainingConfig:
        return load_stored_config(trial.stored_config, self._history_path)

    def _is_model_kept(self, trial: Trial) -> bool:
        """Return whether the best run is a finished run with the config of `trial`."""
        if not trial.metrics or self._best_run.read_state() != "finished":
            return False
        metadata = read_run_metadata(self._best_run)
        config = load_stored_config(metadata.stored_config, self._best_run.path)
        return metadata.fingerprint == self._dataset.fingerprint and config == self._load_config(trial)

    def _check_best_run(self) -> None:
        """The best run may be replaced, so it must not contain training that a trial cannot repeat."""
        trials = self._history.trials + self._history.incomparable_trials
        if self._best_run.path.exists() and not any(map(self._is_model_kept, trials)):
            raise InputError(f"{self._best_run.path} is not the model of a trial, and would be replaced: rename it")

    def _keep_model(self, trial: Trial) -> None:
        """Make the model of `trial` the best run. It is trained again if it lost under another grid or metric."""
        if self._is_model_kept(trial):
            return
        run = self._get_trial_run(trial.overrides)
        if run.read_state() != "finished":
            self._context.log_on_rank_zero("Training the best trial again, since its model was not kept")
            self._train_model(run, self._load_config(trial).to_dict())
        commit_path(run.path, self._best_run.path, replace_directory=True)

    def _format_config(self, trial: Trial) -> str:
        metric = self._job_config.metric
        lines = [
            f"# The best of {len(self._points)} trials, with a validation {metric} of {trial.metrics[metric]:.4f}.\n"
        ]
        for name, value in self._load_config(trial).to_dict().items():
            lines.append(f"{name} = {json.dumps(value)}\n")
        return "".join(lines)


def _create_output_directory(directory: Path) -> None:
    remove_temporary_paths(directory, TUNE_HISTORY_FILE)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} exists and is not a bigkge search: choose another --out")
    directory.mkdir(parents=True, exist_ok=True)
    _write_history(directory / TUNE_HISTORY_FILE, TrialHistory())


def _open_dataset(context: DistributedContext, job_config: TuneJobConfig, history: TrialHistory) -> Dataset:
    source = job_config.source
    directory = job_config.output_directory
    prepared_path = directory / "dataset"
    is_new = not prepared_path.exists()
    if is_prepared(source, job_config.read_options):
        dataset = Dataset(Path(source))
        split_advice = "give its train file as --data, with --holdout 0.05"
    else:
        dataset = prepare(source, prepared_path, job_config.read_options)
        log_read_report(dataset, context.log_on_rank_zero)
        split_advice = "create one with --holdout 0.05"
        if len(dataset.manifest.splits) > 1:
            split_advice = "give only its train file as --data, with --holdout 0.05"

    if not dataset.count_triples("valid"):
        message = f"{source} has no valid split to tune on: {split_advice}"
    elif history.fingerprint != dataset.fingerprint and (history.trials or history.incomparable_trials):
        message = (
            f"{directory} was tuned on other data than {source}: give its original --data, or choose another --out"
        )
    else:
        return dataset
    if is_new and prepared_path.exists():
        delete_atomically(prepared_path)  # it would conflict with the source that the message asks for
    raise InputError(message)


def _format_varied_settings(overrides: ConfigOverrides, grid: Grid) -> str:
    return ", ".join(f"{name} {value}" for name, value in overrides.items() if len(grid[name]) > 1)


def _read_history(path: Path) -> TrialHistory:
    try:
        return msgspec.json.decode(path.read_bytes(), type=TrialHistory)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path} is corrupt ({error}): repair it, or choose another --out") from None


def _write_history(path: Path, history: TrialHistory) -> None:
    write_text_atomically(path, json.dumps(msgspec.to_builtins(history), indent=1) + "\n")
