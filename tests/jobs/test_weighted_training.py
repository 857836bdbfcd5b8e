"""Whole runs on weighted triples, and on sources in a bucket."""

import pytest

from bigkge import extend, train
from bigkge.config.read_options import ReadOptions
from bigkge.graph.dataset import Dataset
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import Snapshot
from tests.support.configs import SETTINGS_BY_LOSS, format_flags
from tests.support.graphs import generate_grid_triples, read_weight_by_triple
from tests.support.runs import DEFAULT_SETTINGS, read_directory_bytes, train_and_stop, train_run

HEADER = "head,relation,tail,weight\n"
TRIPLES = [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in generate_grid_triples(8)]
SETTING_FLAGS = [*format_flags(DEFAULT_SETTINGS), "--threads", "1"]
SETTINGS_BY_CASE = SETTINGS_BY_LOSS | {
    "comparator": {"model": "complex", "dim": 20, "loss": "softmax", "n3": 0.01, "rate": 0.05}
}


def write_weighted_source(path, weights):
    rows = [",".join([*triple, str(weight)]) + "\n" for triple, weight in zip(TRIPLES, weights, strict=True)]
    path.write_text(HEADER + "".join(rows))
    return path


def read_export_bytes(run):
    snapshot = Snapshot(run.export_path)
    return {name: snapshot.read_array(name).tobytes() for name in snapshot.arrays if name not in ("entity", "relation")}


@pytest.mark.parametrize("case", SETTINGS_BY_CASE)
def test_weights_of_one_give_the_unweighted_run_bit_for_bit(tmp_path, case):
    settings = SETTINGS_BY_CASE[case]
    source = write_weighted_source(tmp_path / "ones.csv", [1] * len(TRIPLES))
    unweighted = train_run(tmp_path / "unweighted", settings, source, read_options=ReadOptions(weights=False))
    weighted = train_run(tmp_path / "ones", settings, source)
    assert Dataset(weighted.dataset_path).has_weights
    assert read_export_bytes(weighted) == read_export_bytes(unweighted)

    write_weighted_source(source, [0.5] + [1] * (len(TRIPLES) - 1))
    assert read_export_bytes(train_run(tmp_path / "other", settings, source)) != read_export_bytes(unweighted)


def test_run_that_started_without_its_weight_column_resumes_without_it(tmp_path, monkeypatch):
    source = write_weighted_source(tmp_path / "graph.csv", range(len(TRIPLES)))
    ignoring_options = ReadOptions(weights=False)
    expected = train_run(tmp_path / "expected", source=source, read_options=ignoring_options)
    with monkeypatch.context() as patch:
        patch.setattr("bigkge.graph.manifest.DATASET_FORMAT_VERSION", 1)
        run = train_and_stop(tmp_path / "run", 3, source=source, read_options=ignoring_options)
    train_run(run.path, source=source)
    assert read_export_bytes(run) == read_export_bytes(expected)


def test_train_and_extend_read_weighted_sources_from_a_bucket(s3_bucket, tmp_path, capsys):
    source = write_weighted_source(tmp_path / "graph.csv", [0.5] * len(TRIPLES))
    s3_bucket.put_objects({"graph.csv": source.read_bytes(), "new.csv": f"{HEADER}new,r0,e1,3\n".encode()})
    bucket_url = f"s3://user:hunter2@{s3_bucket.name}"
    extended = RunDirectory(tmp_path / "extended")
    train.main(["--data", f"{bucket_url}/graph.csv", "--out", str(tmp_path / "run"), *SETTING_FLAGS])
    extend_flags = ["--data", f"{bucket_url}/new.csv", "--out", str(extended.path), "--epochs", "2", "--threads", "1"]
    extend.main([str(tmp_path / "run"), *extend_flags])

    expected_weights = dict.fromkeys(TRIPLES, 0.5) | {("new", "r0", "e1"): 3}
    assert read_weight_by_triple(Dataset(extended.dataset_path)) == expected_weights
    assert "hunter2" not in str(capsys.readouterr())
    assert not any(b"hunter2" in contents for contents in read_directory_bytes(tmp_path).values())
