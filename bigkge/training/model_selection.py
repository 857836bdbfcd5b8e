"""`--model auto`: train each model family for an equal, small cost, and select the best on the valid split."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch

from bigkge.config.training_config import ConfigOverrides, TrainingConfig, create_config
from bigkge.distributed.context import DistributedContext
from bigkge.errors import DivergedError, InputError, JobInterrupted
from bigkge.evaluation.link_prediction import estimate_ranking_seconds, sample_split
from bigkge.evaluation.metrics import compute_metrics
from bigkge.evaluation.ranker import Ranker
from bigkge.graph.dataset import Dataset
from bigkge.models.registry import create_model
from bigkge.parameter_server.planner import select_storage_device
from bigkge.storage.run_directory import RunDirectory
from bigkge.training.cost_model import estimate_seconds_per_triple
from bigkge.training.defaults import resolve_dataset_config
from bigkge.training.loop import get_sync_interval, is_training_done, run_training_loop
from bigkge.training.metrics_logger import open_metrics_logger
from bigkge.training.selection_record import (
    CandidateResult,
    SelectionRecord,
    format_results,
    read_selection_record,
    write_selection_record,
)
from bigkge.training.state import TrainingState
from bigkge.training.trainer import Trainer
from bigkge.training.validator import MAX_SAMPLE_SIZE, MIN_SAMPLE_SIZE
from bigkge.utils.atomic_write import delete_atomically

CANDIDATE_MODELS = ("complex", "transh", "rotate")  # the first of equal MRRs is selected
SELECTION_COST_FRACTION = 1 / 3  # of the median cost of a candidate's complete training
MIN_BUDGET_SECONDS = 0.2  # a candidate that costs less than this is trained completely
RANKING_COST_FRACTION = 0.2  # of the cost of a candidate's short training


def plan_triple_counts(configs: dict[str, TrainingConfig], dataset: Dataset) -> tuple[dict[str, int], float]:
    """Return the number of triples that each candidate trains, and its budget in seconds of the cost model."""
    total_triples = {name: config.epochs * dataset.count_triples("train") for name, config in configs.items()}
    seconds_per_triple = {
        name: estimate_seconds_per_triple(config, dataset.entity_count, dataset.relation_count)
        for name, config in configs.items()
    }
    median_seconds = median(total_triples[name] * seconds_per_triple[name] for name in configs)
    budget_seconds = max(MIN_BUDGET_SECONDS, SELECTION_COST_FRACTION * median_seconds / len(configs))
    triple_counts = {
        name: min(total_triples[name], max(1, round(budget_seconds / seconds_per_triple[name]))) for name in configs
    }
    return triple_counts, budget_seconds


@dataclass(frozen=True)
class ModelSelector:
    """Every rank creates one. `overrides` are the user's settings, of which `model` is ignored."""

    context: DistributedContext
    run: RunDirectory
    dataset: Dataset
    overrides: ConfigOverrides
    transport_name: str
    step_size: int | None
    is_stop_requested: Callable[[], bool]

    def select_model(self) -> str:
        """Return the name of the model to train. After a stop request, every rank raises JobInterrupted."""
        record = read_selection_record(self.context, self.run)
        if self.context.run_on_rank_zero(self.run.has_model):
            if record is None or record.selected_model is None:
                raise InputError(
                    f"{self.run.path} has a model that --model auto did not select: "
                    "name that model with --model, or choose another --out"
                )
            return record.selected_model

        self._require_valid_split()
        if record is None or record.fingerprint != self.dataset.fingerprint or record.overrides != self.overrides:
            record = SelectionRecord(self.dataset.fingerprint, self.overrides)
        configs, rejections = self._resolve_candidates()
        if configs:
            self._evaluate_candidates(configs, record)

        results = {name: rejections.get(name) or record.results[name] for name in CANDIDATE_MODELS}
        mrrs = {name: result.mrr for name, result in results.items() if result.mrr is not None}
        if not mrrs:
            reasons = "; ".join(f"{name}: {result.failure}" for name, result in results.items())
            raise InputError(f"--model auto could train no candidate ({reasons})")
        record.selected_model = max(mrrs, key=mrrs.__getitem__)
        self._save_record(record)
        self.context.log_on_rank_zero(format_results(results))
        self.context.log_on_rank_zero(f"Selected {record.selected_model}, which has the highest validation MRR.")
        return record.selected_model

    def _require_valid_split(self) -> None:
        if self.dataset.count_triples("valid"):
            return
        self.context.barrier()  # every rank has opened the dataset
        if self.context.rank == 0 and self.dataset.path == self.run.dataset_path.resolve():
            delete_atomically(self.run.dataset_path)  # it would conflict with the dataset that --holdout creates
        raise InputError("--model auto needs a valid split, and the data has none: create one with --holdout 0.05")

    def _resolve_candidates(self) -> tuple[dict[str, TrainingConfig], dict[str, CandidateResult]]:
        """Return the configs of the candidates that can be trained, and the results of the others."""
        configs = {}
        rejections = {}
        for name in CANDIDATE_MODELS:
            config = self._resolve_config(name)
            failure = self.context.broadcast_first_error(self._find_config_error(config))
            if failure:
                rejections[name] = CandidateResult(failure=failure)
            else:
                configs[name] = config
        return configs, rejections

    def _resolve_config(self, model_name: str) -> TrainingConfig:
        overrides = self.overrides | {"model": model_name}
        settings = self.context.run_on_rank_zero(lambda: resolve_dataset_config(overrides, self.dataset).to_dict())
        return create_config(settings)

    def _find_config_error(self, config: TrainingConfig) -> str:
        """Return why the model rejects `config` or its tables exceed this host's memory, or "" if neither is so."""
        try:
            model = create_model(config)
            vector_count = model.count_table_rows(self.dataset.relation_count) * model.vectors_per_relation
            select_storage_device(
                self.context, self.dataset.entity_count, vector_count, config.dim, config.has_elementwise_state
            )
        except InputError as error:
            return str(error)
        return ""

    def _evaluate_candidates(self, configs: dict[str, TrainingConfig], record: SelectionRecord) -> None:
        """Add the result of each candidate that `record` lacks, and save it after each."""
        dataset = self.dataset
        triple_counts, budget_seconds = plan_triple_counts(configs, dataset)
        if not record.sample_size:
            models = map(create_model, configs.values())
            ranking_seconds = max(estimate_ranking_seconds(model, dataset.entity_count) for model in models)
            affordable_size = int(RANKING_COST_FRACTION * budget_seconds / ranking_seconds)
            max_size = min(MAX_SAMPLE_SIZE, dataset.count_triples("valid"))
            record.sample_size = min(max_size, max(MIN_SAMPLE_SIZE, affordable_size))
        ranker = Ranker(self.context, dataset, sample_split(dataset, "valid", record.sample_size))
        self.context.log_on_rank_zero(f"Comparing {', '.join(configs)} on {record.sample_size:,} validation triples")

        for name, config in configs.items():
            if name in record.results:
                continue
            record.results[name] = self._evaluate_candidate(config, triple_counts[name], ranker)
            # Free this candidate's tables before the next allocation, even if a reference cycle holds them.
            gc.collect()
            torch.cuda.empty_cache()
            self._save_record(record)

    def _evaluate_candidate(self, config: TrainingConfig, triple_count: int, ranker: Ranker) -> CandidateResult:
        epochs = triple_count / self.dataset.count_triples("train")
        self.context.log_on_rank_zero(f"Candidate {config.model}: dim {config.dim}, {epochs:.2f} epochs")
        trainer = Trainer(self.context, self.dataset, config, self.transport_name, self.step_size)
        trainer.total_triples = triple_count  # this also shortens the learning rate's decay
        trainer.initialize_tables()
        try:
            with open_metrics_logger(trainer) as logger:
                sync_interval = get_sync_interval(trainer)
                state = run_training_loop(trainer, TrainingState(), sync_interval, logger, self.is_stop_requested)
            if not is_training_done(trainer, state):
                raise _create_interruption()
            ranks = ranker.compute_ranks(trainer.get_embeddings(), trainer.model)
        except DivergedError:
            return CandidateResult(failure="diverged, so lower --rate")
        return CandidateResult(mrr=compute_metrics(ranks.filtered)["mrr"], epochs=epochs)

    def _save_record(self, record: SelectionRecord) -> None:
        """Write `record`, and then raise JobInterrupted if a stop was requested."""
        # The check precedes the write, since it also verifies that this job still holds the run's lease.
        [stop_requested] = self.context.all_reduce_any(self.is_stop_requested())
        write_selection_record(self.context, self.run, record)
        if stop_requested:
            raise _create_interruption()


def _create_interruption() -> JobInterrupted:
    return JobInterrupted("Stopped while comparing models. The same command continues with the unfinished candidates.")
