import shutil

import numpy as np
import pytest
import xarray
import zarr

import bigkge
from bigkge import classify, export
from bigkge.errors import CorruptDataError
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import THRESHOLD_ARRAY, Snapshot
from tests.support.runs import flip_bit, train_and_stop, train_run

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("additions") / "run")


@pytest.fixture
def run(read_only_run, tmp_path):
    return RunDirectory(shutil.copytree(read_only_run.path, tmp_path / "run"))


def add_with_zarr(path, use_consolidated=None):
    group = zarr.open_group(path, mode="r+", use_consolidated=use_consolidated)
    group.attrs["note"] = "user text"
    for name in ("entity_embedding", "relation_count"):
        zarr.open_array(path / name, mode="r+").attrs["unit"] = name
    group.create_array("entity_cluster", data=np.arange(group["entity"].shape[0]), dimension_names=["entity"])
    group.create_group("analysis", attributes={"version": 2}).create_array("counts", data=np.arange(3))
    (path / "README.md").write_text("user text")
    (path / "entity" / "notes.txt").write_text("user text")
    (path / "link").symlink_to("missing")


def assert_has_additions(path):
    snapshot = Snapshot(path)
    snapshot.verify_checksums(range(snapshot.entity_count))
    for use_consolidated in (True, False):
        group = zarr.open_group(path, mode="r", use_consolidated=use_consolidated)
        assert group.attrs["note"] == "user text"
        assert group["entity_embedding"].attrs["unit"] == "entity_embedding"
        assert group["relation_count"].attrs["unit"] == "relation_count"
        assert group["analysis"].attrs["version"] == 2
        assert group["analysis/counts"][:].tolist() == [0, 1, 2]
    assert xarray.open_zarr(path).entity_cluster.values.tolist() == list(range(snapshot.entity_count))
    assert (path / "README.md").read_text() == (path / "entity" / "notes.txt").read_text() == "user text"
    assert (path / "link").is_symlink()


@pytest.mark.parametrize(("use_consolidated", "consolidate"), [(None, False), (False, False), (False, True)])
def test_classify_and_export_keep_additions(run, tmp_path, use_consolidated, consolidate):
    add_with_zarr(run.export_path, use_consolidated)
    if consolidate:
        zarr.consolidate_metadata(run.export_path)
    classify.main([str(run.path)])
    assert THRESHOLD_ARRAY in Snapshot(run.export_path).arrays
    assert_has_additions(run.export_path)
    export.main([str(run.path), "--out", str(tmp_path / "first.zarr")])
    export.main([str(tmp_path / "first.zarr"), "--out", str(tmp_path / "second.zarr")])
    assert_has_additions(tmp_path / "second.zarr")


def test_training_further_keeps_additions_and_discards_thresholds(run, tmp_path):
    classify.main([str(run.path)])
    add_with_zarr(run.export_path)
    train_and_stop(run.path, 1, {"epochs": 400})
    export.main([str(run.path), "--out", str(tmp_path / "unfinished.zarr")])
    train_run(run.path, {"epochs": 400})
    for path in (tmp_path / "unfinished.zarr", run.export_path):
        assert_has_additions(path)
        assert not (path / THRESHOLD_ARRAY).exists()


@pytest.mark.parametrize("file_name", ["entity_embedding/c.0.0", "entity_degree/zarr.json"])
def test_corruption_is_detected_and_its_repair_keeps_additions(run, file_name):
    add_with_zarr(run.export_path, use_consolidated=False)
    flip_bit(run.export_path / file_name)
    with pytest.raises(CorruptDataError):
        Snapshot(run.export_path).read_array("entity_embedding")
    train_run(run.path)
    assert_has_additions(run.export_path)


@pytest.mark.parametrize("consolidated", [True, False])
def test_xarray_may_replace_the_group_attributes(run, consolidated):
    model = bigkge.load(run.path)
    clusters = np.arange(len(model.entities))
    addition = xarray.Dataset({"cluster": ("entity", clusters)}, attrs={"note": "user text"})
    addition.to_zarr(run.export_path, mode="a", consolidated=consolidated)
    assert model.score("Oslo", "speaks", "French") == bigkge.load(run.path).score("Oslo", "speaks", "French")
    classify.main([str(run.path)])
    dataset = xarray.open_zarr(run.export_path)
    assert dataset.cluster.values.tolist() == clusters.tolist()
    assert dataset.attrs["note"] == "user text"
    assert dataset.attrs["recipe"] == model.recipe
