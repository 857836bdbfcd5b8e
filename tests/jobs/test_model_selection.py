"""`--model auto`."""

import gc
import json
import weakref
from statistics import median

import pytest

import bigkge
from bigkge.errors import InputError, JobInterrupted
from bigkge.graph.dataset import Dataset
from bigkge.parameter_server import planner
from bigkge.storage.run_directory import RunDirectory
from bigkge.training.cost_model import estimate_seconds_per_triple
from bigkge.training.defaults import resolve_dataset_config
from bigkge.training.model_selection import CANDIDATE_MODELS, plan_triple_counts
from bigkge.training.selection_record import RECORD_FILE
from bigkge.training.trainer import Trainer
from tests.support.graphs import create_dataset, generate_grid_triples, split_triples
from tests.support.process_groups import run_on_ranks
from tests.support.runs import call_after_interval, train_run

SETTINGS = {"model": "auto", "dim": 20, "loss": "softmax", "epochs": 30}


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("grid"), **split_triples(generate_grid_triples(12), 30)).path


@pytest.fixture
def trained_models(monkeypatch):
    """The model of each trainer that is created. Creating one asserts that the earlier ones have been freed."""
    model_names = []
    transports = weakref.WeakSet()
    original_init = Trainer.__init__

    def initialize_and_record(trainer, *arguments):
        assert not transports
        original_init(trainer, *arguments)
        model_names.append(trainer.config.model)
        transports.add(trainer.transport)

    monkeypatch.setattr(Trainer, "__init__", initialize_and_record)
    return model_names


def read_record(run_path):
    return json.loads((run_path / RECORD_FILE).read_text())


def train_on_rank(context, run_path, dataset_path):
    run = train_run(run_path, SETTINGS, dataset_path, context, transport_name="exchange")
    return run.read_metadata().stored_config["model"]


def test_best_candidate_is_trained_as_if_named_and_can_be_extended(tmp_path, dataset_path, trained_models, capsys):
    run_path = tmp_path / "auto"
    model = bigkge.fit(dataset_path, run_path, threads=1, **SETTINGS)
    record = read_record(run_path)
    mrrs = {name: result["mrr"] for name, result in record["results"].items()}
    selected_model = max(mrrs, key=mrrs.get)
    assert trained_models == [*CANDIDATE_MODELS, selected_model]
    log = capsys.readouterr().err
    assert all(f"{mrr:.4f}" in log for mrr in mrrs.values())
    assert f"Selected {selected_model}" in log

    named_model = bigkge.fit(dataset_path, threads=1, **SETTINGS | {"model": selected_model})
    assert model.recipe == named_model.recipe
    assert model.embedding(model.entities[0].as_py()).tolist() == (
        named_model.embedding(model.entities[0].as_py()).tolist()
    )

    trained_models.clear()
    bigkge.fit(dataset_path, run_path, **SETTINGS | {"epochs": 31})
    assert trained_models == [selected_model]
    assert RunDirectory(run_path).read_metadata().stored_config == model.recipe | {"epochs": 31}


def test_candidates_have_equal_costs_that_sum_to_a_third_of_the_median(dataset_path):
    dataset = Dataset(dataset_path)
    settings = SETTINGS | {"epochs": 30_000}
    configs = {name: resolve_dataset_config(settings | {"model": name}, dataset) for name in CANDIDATE_MODELS}
    triple_counts, _ = plan_triple_counts(configs, dataset)
    costs = {
        name: estimate_seconds_per_triple(config, dataset.entity_count, dataset.relation_count)
        for name, config in configs.items()
    }
    median_cost = median(costs.values()) * settings["epochs"] * dataset.count_triples("train")
    for name, triple_count in triple_counts.items():
        assert triple_count * costs[name] == pytest.approx(median_cost / 3 / len(configs), rel=0.01)


def test_cheap_candidates_are_trained_completely(dataset_path):
    dataset = Dataset(dataset_path)
    configs = {name: resolve_dataset_config(SETTINGS | {"model": name}, dataset) for name in CANDIDATE_MODELS}
    triple_counts, _ = plan_triple_counts(configs, dataset)
    assert set(triple_counts.values()) == {SETTINGS["epochs"] * dataset.count_triples("train")}


@pytest.mark.parametrize(("changed_settings", "repeated_index"), [({}, 1), ({"seed": 1}, 0)])
def test_stopped_selection_keeps_finished_candidates_unless_settings_change(
    tmp_path, dataset_path, trained_models, changed_settings, repeated_index
):
    run = RunDirectory(tmp_path / "run")
    with call_after_interval(25, run.stop_file.touch), pytest.raises(JobInterrupted):
        train_run(run.path, SETTINGS, dataset_path)
    assert run.read_state() == "stopped"
    assert list(read_record(run.path)["results"]) == [CANDIDATE_MODELS[0]]

    gc.collect()
    trained_models.clear()
    train_run(run.path, SETTINGS | changed_settings, dataset_path)
    assert trained_models == [*CANDIDATE_MODELS[repeated_index:], read_record(run.path)["selected_model"]]


def test_ranks_select_the_same_model(tmp_path, dataset_path):
    model_names = run_on_ranks(2, train_on_rank, tmp_path / "run", dataset_path)
    assert model_names == [read_record(tmp_path / "run")["selected_model"]] * 2


def test_diverged_candidate_loses(tmp_path, dataset_path, monkeypatch):
    original_initialize = Trainer.initialize_tables

    def initialize_with_nan(trainer):
        original_initialize(trainer)
        if trainer.config.model != "rotate":
            trainer.transport.shard.values.fill_(float("nan"))

    monkeypatch.setattr(Trainer, "initialize_tables", initialize_with_nan)
    run = train_run(tmp_path / "run", SETTINGS, dataset_path)
    assert run.read_metadata().stored_config["model"] == "rotate"
    assert "diverged" in read_record(run.path)["results"]["transh"]["failure"]


def test_candidate_that_exceeds_the_memory_loses(tmp_path, dataset_path, monkeypatch, capsys):
    # The tables need 22 kB with TransH's row-wise optimizer state, and over 36 kB with element-wise state.
    monkeypatch.setattr(planner, "get_memory_limit", lambda: planner.PROCESS_OVERHEAD_BYTES + 30_000)
    run = train_run(tmp_path / "run", SETTINGS, dataset_path)
    assert run.read_metadata().stored_config["model"] == "transh"
    assert "GB of memory" in capsys.readouterr().err

    monkeypatch.setattr(planner, "get_memory_limit", lambda: 0)
    with pytest.raises(InputError, match=r"could train no candidate .*GB of memory"):
        train_run(tmp_path / "other", SETTINGS, dataset_path)


def test_missing_valid_split_is_rejected_and_holdout_then_works(tmp_path):
    triples = generate_grid_triples(12)
    with pytest.raises(InputError, match=r"holdout=0\.05"):
        bigkge.fit(triples, tmp_path / "run", **SETTINGS)
    model = bigkge.fit(triples, tmp_path / "run", holdout=0.05, **SETTINGS)
    assert model.recipe["model"] in CANDIDATE_MODELS


def test_run_of_a_named_model_is_not_continued(finished_run):
    with pytest.raises(InputError, match="--model auto did not select"):
        train_run(finished_run.path, {"model": "auto"})
    assert finished_run.read_state() == "finished"
