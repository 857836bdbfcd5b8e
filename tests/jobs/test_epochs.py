"""Changing `epochs` between the jobs of a run, and early stopping."""

import shutil

import pytest

from bigkge import classify, extend
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.training.state import read_training_state
from tests.support.runs import read_directory_bytes, train_and_stop, train_run

MISTAKEN_SETTINGS = {"epochs": 300_000}


@pytest.fixture(autouse=True)
def short_sync_interval(monkeypatch):
    monkeypatch.setattr("bigkge.jobs.train.get_sync_interval", lambda trainer: trainer.dataset.count_triples("train"))


@pytest.fixture
def flat_validation_scores(monkeypatch):
    monkeypatch.setattr("bigkge.training.validator.plan_validation", lambda *costs: (10, 100))
    metrics = {"mrr": 0.5, "mr": 2.0, "hits@1": 0.0, "hits@3": 1.0, "hits@10": 1.0}
    monkeypatch.setattr("bigkge.training.validator.compute_metrics", lambda ranks: metrics)


def get_epochs(run, position):
    return position / Dataset(run.dataset_path).count_triples("train")


def get_exported_epochs(run):
    return get_epochs(run, read_training_state(Snapshot(run.export_path)).triples_trained)


@pytest.mark.parametrize(("epochs", "has_checkpoint"), [(2, True), (4, False)])
def test_finished_model_is_restored_after_too_many_epochs(finished_run, tmp_path, epochs, has_checkpoint):
    classify.main([str(finished_run.path)])
    final_checkpoint = finished_run.get_checkpoint_path(finished_run.list_checkpoints()[0])
    checkpoint_files = read_directory_bytes(final_checkpoint)
    export_files = read_directory_bytes(finished_run.export_path)
    train_and_stop(finished_run.path, 2, MISTAKEN_SETTINGS, checkpoint_seconds=0)
    assert read_directory_bytes(final_checkpoint) == checkpoint_files
    if not has_checkpoint:
        shutil.rmtree(final_checkpoint)

    for _ in range(2):
        assert train_run(finished_run.path, {"epochs": epochs}, evaluate=True).read_state() == "finished"
        assert read_directory_bytes(finished_run.export_path) == export_files
    classify.main([str(finished_run.path)])
    (tmp_path / "added.tsv").write_text("new\tborders\tnewer\n")
    flags = ["--data", str(tmp_path / "added.tsv"), "--out", str(tmp_path / "extended"), "--epochs", "1"]
    extend.main([str(finished_run.path), *flags])
    assert RunDirectory(tmp_path / "extended").read_state() == "finished"


@pytest.mark.parametrize("epochs", [6, 12])
def test_stopped_run_finishes_at_an_intermediate_epoch_count(finished_run, epochs):
    train_and_stop(finished_run.path, 5, MISTAKEN_SETTINGS)
    assert get_exported_epochs(train_run(finished_run.path, {"epochs": epochs})) == epochs


def test_restoring_the_finished_model_keeps_the_later_training(finished_run, capsys):
    train_and_stop(finished_run.path, 5, MISTAKEN_SETTINGS)
    train_run(finished_run.path)
    train_run(finished_run.path, {"epochs": 10})
    assert "Resuming after 9" in capsys.readouterr().err


def test_run_that_never_finished_names_its_minimum_epochs(tmp_path):
    run = train_and_stop(tmp_path, 5, MISTAKEN_SETTINGS)
    run_files = read_directory_bytes(run.path)
    with pytest.raises(InputError, match="give --epochs 6 or more"):
        train_run(run.path)
    assert read_directory_bytes(run.path) == run_files
    assert get_exported_epochs(train_run(run.path, {"epochs": 6})) == 6


@pytest.mark.usefixtures("flat_validation_scores")
def test_flat_validation_score_stops_early_and_stays_stopped(tmp_path):
    settings = {"epochs": 10, "patience": 2}
    run = train_run(tmp_path, settings, evaluate=True)
    assert get_epochs(run, run.list_checkpoints()[0]) == 3
    assert get_exported_epochs(run) == 1

    train_and_stop(tmp_path, 2, settings | MISTAKEN_SETTINGS, evaluate=True)
    positions = run.list_checkpoints()
    assert train_run(tmp_path, settings, evaluate=True).list_checkpoints() == positions
    assert get_exported_epochs(run) == 1
