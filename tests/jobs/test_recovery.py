"""Recovery from interruptions, corrupt files and failed writes."""

import json
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from bigkge.storage.snapshot_reader import Snapshot
from bigkge.training.state import read_training_state
from bigkge.training.validator import Validator
from bigkge.utils import atomic_write
from tests.support.runs import (
    CORRUPTIONS,
    call_after_interval,
    flip_bit,
    read_directory_bytes,
    train_and_stop,
    train_run,
)

EMBEDDING_CHUNK = "entity_embedding/c.0.0"
EARLY_STOPPING = {"patience": 3}


class SimulatedKill(BaseException):
    pass


class DecreasingScoreValidator(Validator):
    """Validates four times, and only the first is an improvement."""

    def get_next_position(self, position):
        interval = self._trainer.total_triples // 4
        return (position // interval + 1) * interval

    def validate_model(self, state):
        _, metrics = super().validate_model(state)
        if state.best_position is None:
            state = replace(
                state,
                best_position=state.triples_trained,
                best_validation_score=1.0,
                validation_sample_size=self._sample_size,
            )
        else:
            state = replace(state, validations_without_improvement=state.validations_without_improvement + 1)
        return state, metrics


@pytest.fixture
def decreasing_validation_scores(monkeypatch):
    monkeypatch.setattr("bigkge.jobs.train.Validator", DecreasingScoreValidator)


@pytest.fixture
def small_disk(tmp_path):
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=2m,huge=never", "tmpfs", tmp_path]
    if subprocess.run(mount_command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def get_position(snapshot):
    return read_training_state(snapshot).triples_trained


def get_newest_position(run):
    return run.list_checkpoints()[0]


def corrupt_oldest_checkpoint(run):
    flip_bit(run.get_checkpoint_path(run.list_checkpoints()[-1]) / EMBEDDING_CHUNK)


def assert_same_export(run, expected_run):
    assert read_directory_bytes(run.export_path) == read_directory_bytes(expected_run.export_path)


@pytest.mark.parametrize("loss", ["margin", "softmax"])
def test_run_stopped_mid_epoch_matches_an_uninterrupted_run(tmp_path, loss):
    settings = {"loss": loss, **EARLY_STOPPING}
    expected_run = train_run(tmp_path / "uninterrupted", settings, evaluate=True)
    triples_per_epoch = get_newest_position(expected_run) // 4
    for interval_count in (3, 4):
        run = train_and_stop(tmp_path / "stopped", interval_count, settings, evaluate=True)
        assert run.read_state() == "stopped"
        assert get_newest_position(run) % triples_per_epoch != 0
        assert not run.export_path.exists()
    assert_same_export(train_run(run.path, settings, evaluate=True), expected_run)


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("file_name", [EMBEDDING_CHUNK, "entity/c.1", "zarr.json"])
def test_corrupt_checkpoint_falls_back_to_the_previous(
    finished_run, uninterrupted_run, capsys, file_name, corrupt_file
):
    shutil.rmtree(finished_run.export_path)
    corrupt_file(finished_run.get_checkpoint_path(get_newest_position(finished_run)) / file_name)
    train_run(finished_run.path)
    assert "Falling back to the checkpoint before it" in capsys.readouterr().err
    assert_same_export(finished_run, uninterrupted_run)


def test_corrupt_checkpoints_are_quarantined(finished_run, uninterrupted_run, capsys):
    corrupt_positions = finished_run.list_checkpoints()
    for position in corrupt_positions:
        flip_bit(finished_run.get_checkpoint_path(position) / EMBEDDING_CHUNK)
    train_and_stop(finished_run.path, 3, checkpoint_seconds=0)
    assert "Falling back to the start" in capsys.readouterr().err

    newest_position, previous_position = finished_run.list_checkpoints()
    assert previous_position < newest_position < min(corrupt_positions)
    assert get_position(finished_run.open_best_snapshot()) == newest_position
    assert len(list(finished_run.checkpoint_directory.glob("*.damaged"))) == len(corrupt_positions)
    assert_same_export(train_run(finished_run.path), uninterrupted_run)


@pytest.mark.parametrize("file_name", [EMBEDDING_CHUNK, "entity/c.1", "relation_count/c.0", "zarr.json"])
def test_rerun_rewrites_a_corrupt_export(finished_run, uninterrupted_run, capsys, file_name):
    flip_bit(finished_run.export_path / file_name)
    train_run(finished_run.path)
    assert "Writing it again" in capsys.readouterr().err
    assert_same_export(finished_run, uninterrupted_run)


def test_rerun_keeps_a_valid_export(finished_run):
    inode = finished_run.export_path.stat().st_ino
    assert train_run(finished_run.path).export_path.stat().st_ino == inode


@pytest.mark.usefixtures("decreasing_validation_scores")
def test_best_checkpoint_survives_pruning_and_is_exported(tmp_path):
    run = train_run(tmp_path, EARLY_STOPPING, evaluate=True, checkpoint_seconds=0)
    last_position, _, best_position = run.list_checkpoints()
    assert get_position(Snapshot(run.export_path)) == best_position == last_position // 4


@pytest.mark.usefixtures("decreasing_validation_scores")
def test_last_checkpoint_is_exported_if_the_best_is_corrupt(tmp_path, capsys):
    run = train_and_stop(tmp_path, 10, EARLY_STOPPING, evaluate=True)
    corrupt_oldest_checkpoint(run)
    for _ in range(2):
        train_run(tmp_path, EARLY_STOPPING, evaluate=True)
        assert "the last state is exported instead" in capsys.readouterr().err
        last_checkpoint_path = run.get_checkpoint_path(get_newest_position(run))
        expected_bytes = (last_checkpoint_path / EMBEDDING_CHUNK).read_bytes()
        assert (run.export_path / EMBEDDING_CHUNK).read_bytes() == expected_bytes


@pytest.mark.usefixtures("decreasing_validation_scores")
def test_export_of_the_best_model_is_kept_if_its_checkpoint_is_corrupt(tmp_path):
    run = train_run(tmp_path, EARLY_STOPPING, evaluate=True)
    expected_files = read_directory_bytes(run.export_path)
    corrupt_oldest_checkpoint(run)
    train_run(tmp_path, EARLY_STOPPING, evaluate=True)
    assert read_directory_bytes(run.export_path) == expected_files


@pytest.mark.usefixtures("decreasing_validation_scores")
def test_more_epochs_reset_early_stopping_even_if_the_first_attempt_is_killed(tmp_path):
    def kill_job():
        raise SimulatedKill

    early_stop_position = get_newest_position(train_run(tmp_path, {"patience": 1}, evaluate=True))
    longer_settings = {"patience": 1, "epochs": 8}
    with call_after_interval(1, kill_job), pytest.raises(SimulatedKill):
        train_run(tmp_path, longer_settings, evaluate=True)
    assert get_newest_position(train_run(tmp_path, longer_settings, evaluate=True)) > early_stop_position


def test_run_with_added_epochs_opens_its_newest_model(finished_run, uninterrupted_run):
    first_end_position = get_newest_position(uninterrupted_run)
    train_and_stop(finished_run.path, 2, {"epochs": 8})
    assert get_position(finished_run.open_best_snapshot()) == get_newest_position(finished_run) > first_end_position
    assert_same_export(finished_run, uninterrupted_run)

    train_run(finished_run.path, {"epochs": 8})
    assert finished_run.open_best_snapshot().path == finished_run.export_path
    assert get_position(finished_run.open_best_snapshot()) == 2 * first_end_position


def test_unfinished_run_opens_its_newest_valid_checkpoint(tmp_path, capsys):
    run = train_and_stop(tmp_path, 2, checkpoint_seconds=0)
    newest_position, previous_position = run.list_checkpoints()
    (run.get_checkpoint_path(newest_position) / EMBEDDING_CHUNK).unlink()
    assert get_position(run.open_best_snapshot()) == previous_position
    assert "is corrupt" in capsys.readouterr().err


def test_export_exists_throughout_its_replacement(finished_run, monkeypatch):
    probe_directories = [finished_run.path / "first", finished_run.path / "second"]
    for directory in probe_directories:
        directory.mkdir()
    if not atomic_write._exchange_paths(*probe_directories):
        pytest.skip("this file system cannot exchange directories")

    original_replace = Path.replace
    observations = []

    def observe_and_replace(source, destination):
        observations.append(finished_run.export_path.exists())
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", observe_and_replace)
    train_run(finished_run.path, {"epochs": 5})
    assert set(observations) == {True}
    assert get_position(Snapshot(finished_run.export_path)) == get_newest_position(finished_run)


def test_kill_between_the_two_renames_of_the_export_loses_no_model(finished_run, monkeypatch):
    original_replace = Path.replace

    def kill_before_export_rename(source, destination):
        if destination == finished_run.export_path:
            raise SimulatedKill
        return original_replace(source, destination)

    monkeypatch.setattr(atomic_write, "_exchange_paths", lambda *paths: False)  # as on NFS
    with monkeypatch.context() as temporary_patch, pytest.raises(SimulatedKill):
        temporary_patch.setattr(Path, "replace", kill_before_export_rename)
        train_run(finished_run.path, {"epochs": 5})
    assert not finished_run.export_path.exists()
    assert get_position(finished_run.open_best_snapshot()) == get_newest_position(finished_run)

    train_run(finished_run.path, {"epochs": 5})
    assert get_position(Snapshot(finished_run.export_path)) == get_newest_position(finished_run)
    assert not list(finished_run.path.glob(".*"))


def test_failed_write_leaves_the_last_checkpoint_valid(tmp_path, uninterrupted_run):
    run = train_and_stop(tmp_path, 3)
    checkpoint_files = read_directory_bytes(run.checkpoint_directory)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, hard_limit))

    try:
        with call_after_interval(1, limit_file_size), pytest.raises(OSError, match=r"cannot write .*checkpoints"):
            train_run(tmp_path, checkpoint_seconds=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert read_directory_bytes(run.checkpoint_directory).items() >= checkpoint_files.items()
    assert "too large" in json.loads((tmp_path / "status.json").read_text())["error"]
    assert_same_export(train_run(tmp_path), uninterrupted_run)


@pytest.mark.parametrize("free_bytes", [0, 50_000])
def test_full_disk_leaves_the_last_checkpoint_valid(small_disk, uninterrupted_run, free_bytes):
    run = train_and_stop(small_disk / "run", 3)
    checkpoint_files = read_directory_bytes(run.checkpoint_directory)
    filler_path = small_disk / "filler"

    def fill_disk():
        filler_path.write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))

    with call_after_interval(1, fill_disk), pytest.raises(OSError, match="No space left"):
        train_run(run.path, checkpoint_seconds=0)
    assert read_directory_bytes(run.checkpoint_directory).items() >= checkpoint_files.items()
    assert run.list_checkpoints() == [get_position(run.open_best_snapshot())]
    filler_path.unlink()
    assert_same_export(train_run(run.path), uninterrupted_run)
