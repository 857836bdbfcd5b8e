import csv
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigkge import score
from bigkge.errors import InputError
from tests.support.exports import compute_numpy_scores, write_test_export
from tests.support.processes import run_command

NAMES = ["untrained", "007", "7", '"q", r', "=1+1", "-2", " @x", "a=b", "tab\there", "line\nbreak"]


@pytest.fixture(autouse=True)
def export_path(tmp_path, monkeypatch):
    """Also enters `tmp_path`, and makes the readers split a small file into several batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bigkge.readers.sources.MAX_BATCH_ROWS", 7)
    monkeypatch.setattr("bigkge.readers.text_blocks.CHUNK_BYTES", 100)
    monkeypatch.setattr("bigkge.readers.text_blocks.BLOCK_BYTES", 400)
    return write_test_export(tmp_path / "m.zarr", names=NAMES, degrees=np.arange(len(NAMES)))


def run_score(input_path, output_path, *flags):
    score.main(["m.zarr", str(input_path), "--out", str(output_path), *flags])


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_bytes().splitlines()))
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    with path.open(newline="") as file:
        dialect = {} if path.suffix == ".csv" else {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
        return list(csv.DictReader(file, **dialect))


def write_parquet_triples(path):
    pq.write_table(pa.table({"head": NAMES, "relation": ["r0"] * len(NAMES), "tail": NAMES[::-1]}), path)


def read_directory_bytes(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", [".tsv", ".parquet", ".json", ".jsonl"])
def test_rows_keep_their_order_and_names(export_path, tmp_path, suffix):
    ids = np.random.default_rng(0).integers([1, 0, 1], [8, 3, 8], size=(300, 3))
    triples = [(NAMES[head_id], f"r{relation_id}", NAMES[tail_id]) for head_id, relation_id, tail_id in ids]
    (tmp_path / "in.tsv").write_text("".join("\t".join(triple) + "\n" for triple in triples))
    output_path = tmp_path / f"new/out{suffix}"
    run_score("in.tsv", output_path)
    rows = read_rows(output_path)
    assert [(row["head"], row["relation"], row["tail"]) for row in rows] == triples
    scores = [float(row["score"]) for row in rows]
    np.testing.assert_allclose(scores, compute_numpy_scores(export_path, *ids.T), rtol=1e-12)


def test_unknown_and_untrained_rows_are_kept_and_marked(export_path, tmp_path):
    (tmp_path / "in.txt").write_text("7 r0 007\n0007 r0 7\n7 r9 untrained\nuntrained r0 7\n7 r3 7\n7 r0 8\n")
    result = run_command("score", export_path, "in.txt", "--out", "out.tsv")
    rows = read_rows(tmp_path / "out.tsv")
    assert [row["status"] for row in rows] == ["ok", "unknown", "unknown", "untrained", "untrained", "unknown"]
    assert [row["score"] == "" for row in rows] == [row["status"] == "unknown" for row in rows]
    assert "2 marked untrained" in result.stderr
    expected = "3 marked unknown, with no score. The first has the unknown entity '0007'; the nearest are '007'"
    assert expected in result.stderr


def test_columns_and_labels_are_read_as_in_prepare(tmp_path):
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"n;dst;src;type;ok\r\n1;7;007;r1;-1\r\n2;-2;7;r0;1\r\n"))
    run_score("in.csv.gz", "out.json", "--columns", "src,type,dst,ok")
    rows = [tuple(row.values())[:4] for row in read_rows(tmp_path / "out.json")]
    assert rows == [("007", "r1", "7", False), ("7", "r0", "-2", True)]


def test_csv_escapes_formulas(tmp_path):
    write_parquet_triples("in.parquet")
    run_score("in.parquet", "out.csv")
    rows = read_rows(tmp_path / "out.csv")
    assert [row["head"] for row in rows] == [*NAMES[:4], "'=1+1", "'-2", "' @x", *NAMES[7:]]
    assert all(float(row["score"]) < 0 for row in rows)


@pytest.mark.parametrize("suffix", [".tsv", ".csv", ".parquet", ".json", ".jsonl"])
def test_empty_file_gives_no_rows(tmp_path, suffix):
    (tmp_path / "in.tsv").touch()
    output_path = tmp_path / f"out{suffix}"
    run_score("in.tsv", output_path)
    assert read_rows(output_path) == []


@pytest.mark.parametrize(
    ("input_path", "output_path", "message"),
    [
        ("in.tsv", "in.tsv", "would overwrite the input"),
        ("in.tsv", "link.tsv", "would overwrite the input"),
        ("parts", "parts/out.parquet", "would overwrite the input"),
        ("in.tsv", "old.tsv", "line 301"),
        ("parts", "old.tsv", r"TSV cannot .*\.parquet"),
        ("missing.tsv", "old.tsv", "does not exist"),
        ("in.tsv", "out.xlsx", "must end in"),
        ("example", "old.tsv", "one file"),
    ],
)
def test_error_changes_no_file(tmp_path, input_path, output_path, message):
    (tmp_path / "in.tsv").write_text("7\tr0\t007\n" * 300 + "7\tr0\n")
    (tmp_path / "old.tsv").write_text("older scores")
    (tmp_path / "link.tsv").symlink_to("in.tsv")
    (tmp_path / "parts").mkdir()
    write_parquet_triples("parts/0.parquet")
    original_files = read_directory_bytes(tmp_path)
    with pytest.raises(InputError, match=message):
        run_score(input_path, output_path)
    assert read_directory_bytes(tmp_path) == original_files


def test_holdout_flag_is_rejected():
    with pytest.raises(InputError, match="--holdout"):
        run_score("in.tsv", "out.tsv", "--holdout", "0.1")
