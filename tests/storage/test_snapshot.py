import json
import re
import shutil
import warnings

import numpy as np
import pytest
import xarray
import zarr

from bigkge import export
from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import Dataset
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_metadata import SNAPSHOT_FORMAT_VERSION, compute_checksum
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.atomic_write import make_temporary_path
from tests.support.runs import CORRUPTIONS, flip_bit, read_directory_bytes, train_run


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("storage") / "run", checkpoint_seconds=0)


@pytest.fixture
def run(read_only_run, tmp_path):
    """A copy of the finished run, which a test may modify."""
    return RunDirectory(shutil.copytree(read_only_run.path, tmp_path / "run"))


def read_all_arrays(path):
    snapshot = Snapshot(path)
    return {name: snapshot.read_array(name) for name in snapshot.arrays}


def get_latest_checkpoint_path(run):
    return run.get_checkpoint_path(run.list_checkpoints()[0])


def edit_attributes(path, edit):
    """Apply `edit` to a snapshot's attributes and update the checksum, as another version of bigkge would."""
    metadata = json.loads((path / "zarr.json").read_text())
    attributes = metadata["attributes"]
    edit(attributes)
    attributes["checksum"] = compute_checksum(path, attributes)
    (path / "zarr.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("kind", ["export", "checkpoint"])
def test_corruption_of_any_file_is_detected(run, kind, corrupt_file):
    path = run.export_path if kind == "export" else get_latest_checkpoint_path(run)
    for name, original in read_directory_bytes(path).items():
        corrupt_file(path / name)
        with pytest.raises(CorruptDataError):
            read_all_arrays(path)
        (path / name).write_bytes(original)


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_dataset_is_never_trained_on_or_ranked(run, tmp_path, corrupt_file):
    for index, (name, original) in enumerate(read_directory_bytes(run.dataset_path).items()):
        corrupt_file(run.dataset_path / name)
        with pytest.raises(CorruptDataError, match="prepare it again"):
            train_run(tmp_path / str(index), source=run.dataset_path, evaluate=True)
        (run.dataset_path / name).write_bytes(original)


def test_bit_flip_in_any_number_of_group_metadata_is_detected(run):
    metadata_file = run.export_path / "zarr.json"
    for first_digit in re.finditer(rb"(?<!\d)\d", metadata_file.read_bytes()):
        flip_bit(metadata_file, first_digit.start())
        with pytest.raises(CorruptDataError):
            Snapshot(run.export_path)
        flip_bit(metadata_file, first_digit.start())


def test_newer_format_is_rejected_and_not_quarantined(run):
    path = get_latest_checkpoint_path(run)
    edit_attributes(path, lambda attributes: attributes.update(format_version=SNAPSHOT_FORMAT_VERSION + 1))
    with pytest.raises(InputError, match="upgrade bigkge"):
        train_run(run.path)
    assert path.exists()


def test_unknown_stored_setting_is_rejected(run):
    assert Snapshot(run.export_path).config.dim == 16
    edit_attributes(run.export_path, lambda attributes: attributes["recipe"].update(dropout=0.5))
    snapshot = Snapshot(run.export_path)
    with pytest.raises(InputError, match=r"'dropout'.*upgrade bigkge"):
        _ = snapshot.config


def test_xarray_and_zarr_read_an_export_without_warnings(read_only_run):
    with warnings.catch_warnings(action="error"):
        xarray_dataset = xarray.open_zarr(read_only_run.export_path, consolidated=True).load()
        group = zarr.open_group(read_only_run.export_path, mode="r")
    dataset = Dataset(read_only_run.dataset_path)
    assert xarray_dataset.entity.values.tolist() == dataset.entity_table(0, dataset.entity_count)["name"].to_pylist()
    for name, values in read_all_arrays(read_only_run.export_path).items():
        np.testing.assert_array_equal(xarray_dataset[name], values)
        np.testing.assert_array_equal(group[name][:], values)


def test_export_removes_only_its_own_temporary_directories(read_only_run, tmp_path):
    output_path = tmp_path / "model[1].zarr"
    user_directories = [tmp_path / f".{output_path.name}.{suffix}" for suffix in ("draft", "old", "bigkge-notes")]
    for directory in (*user_directories, make_temporary_path(output_path)):
        directory.mkdir()
        (directory / "notes").touch()
    export.main([str(read_only_run.path), "--out", str(output_path)])
    assert read_directory_bytes(output_path) == read_directory_bytes(read_only_run.export_path)
    assert set(tmp_path.glob("*/notes")) == {directory / "notes" for directory in user_directories}


def test_export_rejects_non_empty_directory(read_only_run, tmp_path):
    (tmp_path / "notes").write_text("user text")
    with pytest.raises(InputError, match="already exists"):
        export.main([str(read_only_run.path), "--out", str(tmp_path)])
    assert read_directory_bytes(tmp_path) == {"notes": b"user text"}
