"""Running a job again on an existing run: which changes are rejected, and which work is not repeated."""

import json
import os
import shutil
from unittest.mock import Mock

import msgspec
import pytest

from bigkge.config.training_config import TrainingConfig
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.preprocessing.builder import build_dataset
from bigkge.storage.snapshot_metadata import build_group_metadata, compute_checksum
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.training.defaults import resolve_config
from bigkge.training.sampler import create_sampler
from tests.support.configs import SOFTMAX_SETTINGS
from tests.support.graphs import generate_grid_triples, write_source
from tests.support.runs import read_directory_bytes, train_and_stop, train_run


class ConfigWithAddedSetting(TrainingConfig, frozen=True, kw_only=True):
    """The config as it would be declared if `loop_weight` had been added after the first release."""

    self_loop_weight: float = msgspec.field(default=0.0, name="loop_weight")


def edit_checkpoint_config(run, edit_settings):
    """Apply `edit_settings` to the config of the run's only checkpoint, and update the checksum."""
    [position] = run.list_checkpoints()
    path = run.get_checkpoint_path(position)
    attributes = Snapshot(path).attributes
    edit_settings(attributes["recipe"])
    attributes["checksum"] = compute_checksum(path, attributes)
    (path / "zarr.json").write_text(json.dumps(build_group_metadata(path, attributes)))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"dim": 32}, r"dim 16 \(now 32\)"), ({"epochs": 3}, r"epochs 4 \(now 3\)"), ({"seed": 7}, r"seed \d \(now 7\)")],
)
def test_changed_config_is_rejected_without_modifying_the_run(finished_run, uninterrupted_run, change, message):
    with pytest.raises(InputError, match=message):
        train_run(finished_run.path, change)
    assert read_directory_bytes(finished_run.path) == read_directory_bytes(uninterrupted_run.path)


def test_other_data_is_rejected_without_modifying_the_run(finished_run, uninterrupted_run, tmp_path):
    other_source = tmp_path / "other.tsv"
    other_source.write_text("a\tr\tb\nb\tr\tc\n")
    other_run = train_run(tmp_path / "other", source=other_source)
    for source, message in ((other_source, "different source"), (other_run.dataset_path, "other data")):
        with pytest.raises(InputError, match=message):
            train_run(finished_run.path, source=source)
    assert read_directory_bytes(finished_run.path) == read_directory_bytes(uninterrupted_run.path)


@pytest.mark.parametrize(("name", "delete_path"), [("checkpoints", shutil.rmtree), ("run.json", os.remove)])
def test_changed_config_is_rejected_in_a_partly_deleted_run(finished_run, uninterrupted_run, name, delete_path):
    delete_path(finished_run.path / name)
    with pytest.raises(InputError, match="dim 16"):
        train_run(finished_run.path, {"dim": 32})
    assert read_directory_bytes(finished_run.export_path) == read_directory_bytes(uninterrupted_run.export_path)
    assert train_run(finished_run.path).read_state() == "finished"


def test_defaulted_settings_keep_their_values_when_the_defaults_change(tmp_path, uninterrupted_run, monkeypatch):
    def resolve_with_other_defaults(overrides, entity_count, triple_count):
        return resolve_config({"rate": 0.777} | overrides, entity_count, triple_count)

    run = train_and_stop(tmp_path, 3)
    monkeypatch.setattr("bigkge.training.resume.resolve_config", resolve_with_other_defaults)
    train_run(run.path)
    assert read_directory_bytes(run.export_path) == read_directory_bytes(uninterrupted_run.export_path)


def test_omitting_an_explicit_setting_is_rejected(tmp_path):
    train_and_stop(tmp_path, 1, {"rate": 0.777})
    with pytest.raises(InputError, match=r"rate 0\.777"):
        train_run(tmp_path)


def test_unknown_setting_in_run_metadata_is_rejected(finished_run):
    metadata = finished_run.read_metadata()
    metadata.stored_config["dropout"] = 0.1
    finished_run.write_metadata(metadata)
    with pytest.raises(InputError, match=r"does not know \('dropout'\)"):
        train_run(finished_run.path)


def test_unknown_setting_in_a_checkpoint_is_rejected_and_not_quarantined(tmp_path):
    run = train_and_stop(tmp_path, 1)
    edit_checkpoint_config(run, lambda settings: settings.update(dropout=0.1))
    with pytest.raises(InputError, match=r"does not know \('dropout'\)"):
        train_run(run.path)
    assert len(run.list_checkpoints()) == 1


def test_run_that_predates_a_setting_resumes_with_its_old_behaviour(tmp_path, monkeypatch):
    old_settings = SOFTMAX_SETTINGS | {"loop_weight": 0.0}
    assert resolve_config(SOFTMAX_SETTINGS, 1000, 10_000).self_loop_weight > 0, "a new run's default must differ"
    expected_run = train_run(tmp_path / "uninterrupted", old_settings)

    run = train_and_stop(tmp_path / "old", 5, old_settings)
    edit_checkpoint_config(run, lambda settings: settings.pop("loop_weight"))
    metadata = run.read_metadata()
    del metadata.stored_config["loop_weight"]
    metadata.explicit_settings.remove("loop_weight")
    run.write_metadata(metadata)

    monkeypatch.setattr("bigkge.config.training_config.TrainingConfig", ConfigWithAddedSetting)
    with pytest.raises(InputError, match=r"loop_weight 0\.0 \(now 0\.5\)"):
        train_run(run.path, SOFTMAX_SETTINGS | {"loop_weight": 0.5})
    train_run(run.path, SOFTMAX_SETTINGS)
    assert read_directory_bytes(run.export_path) == read_directory_bytes(expected_run.export_path)


def test_resume_does_not_rebuild_the_dataset_of_a_touched_source(tmp_path, monkeypatch):
    build_spy = Mock(wraps=build_dataset)
    monkeypatch.setattr("bigkge.graph.preparation.build_dataset", build_spy)
    source = write_source(tmp_path / "source", train=generate_grid_triples(8))
    run = train_and_stop(tmp_path / "run", 3, source=source)
    assert build_spy.call_count == 1

    os.utime(source / "train.txt", (0, 0))
    assert train_run(run.path, source=source).read_state() == "finished"
    assert build_spy.call_count == 1


def test_finished_run_creates_no_sampler(finished_run, monkeypatch):
    sampler_spy = Mock(wraps=create_sampler)
    monkeypatch.setattr("bigkge.training.trainer.create_sampler", sampler_spy)
    train_run(finished_run.path)
    assert sampler_spy.call_count == 0
    train_run(finished_run.path, {"epochs": 5})
    assert sampler_spy.call_count == 1


def test_only_the_first_checkpoint_reads_entity_names(tmp_path, monkeypatch):
    original_entity_table = Dataset.entity_table
    row_counts = []

    def count_and_read_entities(dataset, start, stop):
        table = original_entity_table(dataset, start, stop)
        row_counts.append(len(table))
        return table

    monkeypatch.setattr(Dataset, "entity_table", count_and_read_entities)
    train_and_stop(tmp_path, 3, checkpoint_seconds=0)
    run = train_run(tmp_path, checkpoint_seconds=0)
    assert sum(row_counts) == Dataset(run.dataset_path).entity_count
