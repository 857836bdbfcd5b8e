import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr

from bigkge.errors import InputError
from bigkge.models.registry import MODELS
from bigkge.readers.labels import read_labels
from bigkge.storage import table_export
from bigkge.storage.labels import Labels, open_labels
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import create_string_array, create_table
from tests.support.exports import run_export, write_test_export
from tests.support.runs import flip_bit, read_directory_bytes, train_run


def read_tsv(path):
    return pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False))


def read_values(path, column):
    """Return a column of either format as (rows, values) float32."""
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        return np.array(table[column].to_pylist(), np.float32).reshape(len(table), -1)
    table = read_tsv(path)
    names = [name for name in table.column_names if name == column or name.rstrip("0123456789") == f"{column}_"]
    return np.array([table[name].to_pylist() for name in names], np.float32).T


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_test_export(tmp_path_factory.mktemp("export") / "model.zarr")


@pytest.mark.parametrize(("model", "reciprocal"), [*((name, False) for name in MODELS), ("complex", True)])
def test_tables_have_every_parameter_exactly(tmp_path, model, reciprocal):
    vectors = np.random.default_rng(0).normal(size=(5, 4)) * [1e-30, 1, 1e5, 1e30]
    path = write_test_export(tmp_path / "m.zarr", vectors, model=model, reciprocal=reciprocal)
    snapshot = Snapshot(path)
    for suffix, read_table in ((".parquet", pq.read_table), (".tsv", read_tsv)):
        run_export(path, tmp_path / f"m{suffix}")
        np.testing.assert_array_equal(read_values(tmp_path / f"m{suffix}", "embedding"), vectors.astype(np.float32))
        relation_path = tmp_path / f"m.relations{suffix}"
        assert read_table(relation_path)["relation"].to_pylist() == ["r0", "r1", "r2", "r3"]
        for name in filter(lambda name: name.startswith("relation_"), snapshot.arrays):
            if snapshot.arrays[name].axes[0] == "relation":
                values = read_values(relation_path, name)
            else:
                rows = read_table(tmp_path / f"m.shared{suffix}").to_pylist()
                values = np.array([row["value"] for row in rows if row["array"] == name], np.float32)
            np.testing.assert_array_equal(values.ravel(), snapshot.read_array(name).ravel())


def test_parquet_is_streamed_in_row_groups(tmp_path, model_path, monkeypatch):
    monkeypatch.setattr(table_export, "MIN_VALUES_PER_TABLE", 1)
    run_export(model_path, tmp_path / "m.parquet")
    file = pq.ParquetFile(tmp_path / "m.parquet")
    assert file.num_row_groups == 3
    assert file.schema_arrow.names == ["entity", "embedding"]
    assert file.schema_arrow.field("embedding").type == pa.list_(pa.float32(), 12)
    assert json.loads(file.schema_arrow.metadata[b"bigkge"])["shapes"]["relation_normal"] == [4, 12]
    assert file.read()["entity"].to_pylist() == [f"e{row}" for row in range(700)]
    expected = zarr.open_array(model_path / "entity_embedding")[:]
    np.testing.assert_array_equal(read_values(tmp_path / "m.parquet", "embedding"), expected)


@pytest.mark.parametrize("name", ["m.zarr", "m.parquet", "m.tsv"])
def test_earlier_export_is_replaced_only_with_overwrite_and_a_valid_model(tmp_path, model_path, name):
    directory = tmp_path / "out"
    run_export(write_test_export(tmp_path / "old.zarr", np.ones((3, 4)), model="lfm"), directory / name)
    old_files = read_directory_bytes(directory)
    with pytest.raises(InputError, match=r"already exists.*--overwrite"):
        run_export(model_path, directory / name)
    flip_bit(shutil.copytree(model_path, tmp_path / "corrupt.zarr") / "entity_embedding" / "c.2.0")
    with pytest.raises(InputError, match="fails its checksum"):
        run_export(tmp_path / "corrupt.zarr", directory / name, "--overwrite")
    assert read_directory_bytes(directory) == old_files

    run_export(model_path, directory / name, "--overwrite")
    run_export(model_path, (tmp_path / "new" / name).as_uri())
    assert read_directory_bytes(directory) == read_directory_bytes(tmp_path / "new")


def test_overwrite_spares_other_directories_and_the_model(tmp_path, model_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="already exists: choose another path, or delete it"):
        run_export(model_path, tmp_path, "--overwrite")
    with pytest.raises(InputError, match="is the model itself"):
        run_export(model_path, model_path, "--overwrite")


def test_name_with_a_tab_is_rejected_in_tsv(tmp_path):
    path = write_test_export(tmp_path / "m.zarr", names=["a", "b\tc"])
    with pytest.raises(InputError, match="TSV cannot hold the name"):
        run_export(path, tmp_path / "m.tsv")
    assert list(tmp_path.iterdir()) == [path]


def test_labels_are_stored_in_zarr_and_follow_it_into_tables(tmp_path, model_path):
    (tmp_path / "labels.csv").write_text("id,label\ne1,one\ne699,last\nr2,knows\nabsent,x\n")
    run_export(model_path, tmp_path / "labelled.zarr", "--labels", tmp_path / "labels.csv")
    group = zarr.open_group(tmp_path / "labelled.zarr", mode="r")
    assert group["entity_label"][:].tolist() == ["", "one", *[""] * 697, "last"]
    assert group["relation_label"][:].tolist() == ["", "", "knows", ""]

    run_export(tmp_path / "labelled.zarr", tmp_path / "m.parquet")
    table = pq.read_table(tmp_path / "m.parquet")
    assert table.column_names == ["entity", "entity_label", "embedding"]
    assert table["entity_label"].to_pylist() == [None, "one", *[None] * 697, "last"]
    assert pq.read_table(tmp_path / "m.relations.parquet")["relation_label"].to_pylist() == [None, None, "knows", None]


def test_labels_of_other_names_are_rejected(tmp_path, model_path):
    (tmp_path / "labels.tsv").write_text("one\te1\n")
    with pytest.raises(InputError, match=r"labels none of the model's names.*'one'.*'e0'"):
        run_export(model_path, tmp_path / "m.parquet", "--labels", tmp_path / "labels.tsv")


def test_numbered_relation_does_not_take_an_entitys_label():
    names = create_string_array(["0"])
    labels = Labels(create_table(name=names, label=create_string_array(["zero"])))
    table = labels.add_columns(create_table(head=names, relation=names))
    assert table.to_pylist() == [{"head": "0", "head_label": "zero", "relation": "0", "relation_label": None}]
    assert labels.add_columns(create_table(tail=names[:0])).column_names == ["tail", "tail_label"]


def test_labels_of_a_run_reach_its_export_and_the_projector(tmp_path):
    run = train_run(tmp_path / "run")
    for label, epochs in (("capital", 4), ("city", 4), ("town", 5)):
        (tmp_path / "labels.tsv").write_text(f"Oslo\t{label}\n")
        run.write_labels(read_labels(tmp_path / "labels.tsv"))
        train_run(run.path, {"epochs": epochs})
        stored_labels = open_labels(Snapshot(run.export_path), run.export_path)
        assert stored_labels.table.to_pylist() == [{"name": "Oslo", "label": label}]
        rows = read_tsv(run.tensorboard_directory / "entities.tsv").to_pylist()
        assert {row["entity"]: row["label"] for row in rows if row["label"] != row["entity"]} == {"Oslo": label}
