"""Sources in a bucket, served by moto on loopback."""

import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigkge import prepare as prepare_command
from bigkge.config.search_space import read_grid
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import prepare
from tests.support.graphs import read_named_triples
from tests.support.runs import read_directory_bytes

TRIPLES = [(f"e{index}", f"r{index % 3}", f"e{index * 7 % 100}") for index in range(100)]
TEXT = "".join("\t".join(triple) + "\n" for triple in TRIPLES).encode()
VALID_TEXT = b"e1\tr0\te2\n"


def encode_parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def encode_zip(contents_by_name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, contents in contents_by_name.items():
            archive.writestr(name, contents)
    return file.getvalue()


PAIRS = encode_parquet(head=["a", "b"], tail=["b", "c"])
PARQUET = encode_parquet(head=["a", "b"], relation=["r", "r"], tail=["b", "c"], weight=[0.5, 2])
DELTA_COMMIT = json.dumps({"add": {"path": "current.parquet"}}).encode()
DIRECTORIES = {
    "splits": {"train.tsv.gz": gzip.compress(TEXT), "dev.txt.xz": lzma.compress(VALID_TEXT), "README.md": b"text"},
    "nested": {"data/train/part 1": PARQUET, "data/test.tsv": VALID_TEXT},
    "partitions": {"relation=r%2F1/0.parquet": PAIRS, "relation=s/0.parquet": PAIRS, "_SUCCESS": b""},
    "delta": {"_delta_log/0.json": DELTA_COMMIT, "current.parquet": PARQUET, "deleted.parquet": PAIRS},
    "libkge": {"train.del": b"0\t0\t1\n", "entity_ids.del": b"0\ta\n1\tb\n", "relation_ids.del": b"0\tr\n"},
    "archives": {"train.zip": encode_zip({"b.tsv": VALID_TEXT, "a.tsv": TEXT}), "test.zip": encode_zip({"a": PARQUET})},
}


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr("bigkge.readers.object_storage.REQUEST_BYTES", 300)


@pytest.mark.parametrize("name", DIRECTORIES)
def test_prefix_is_read_like_a_directory(s3_bucket, prepare_source, small_requests, name):
    s3_bucket.put_objects({f"graph/{key}": contents for key, contents in DIRECTORIES[name].items()})
    s3_bucket.put_objects({"graph.old/train.tsv": b"x\ty\tz\n"})
    remote = prepare_source(s3_bucket.path / "graph")
    local = prepare_source(DIRECTORIES[name])
    assert (remote.fingerprint, remote.manifest.notes) == (local.fingerprint, local.manifest.notes)


@pytest.mark.parametrize(("key", "contents"), [("g.tsv", TEXT), ("g.zip", encode_zip({"g/train.txt": TEXT}))])
def test_object_is_read_like_a_file(s3_bucket, tmp_path, small_requests, key, contents):
    s3_bucket.put_objects({key: contents})
    assert read_named_triples(prepare(f"{s3_bucket.url}/{key}", tmp_path / "dataset")) == sorted(TRIPLES)


def test_file_url_is_a_local_path(tmp_path):
    source = tmp_path / "my graph.tsv"
    source.write_bytes(TEXT)
    prepare_command.main([source.as_uri(), "--out", str(tmp_path / "dataset")])
    assert read_named_triples(Dataset(tmp_path / "dataset")) == sorted(TRIPLES)


def test_listing_continues_after_a_thousand_objects(s3_bucket, prepare_source):
    s3_bucket.put_objects({f"train/_marker-{index}": b"" for index in range(1_100)})
    s3_bucket.put_objects({"train/0.tsv": TEXT, "train/last.tsv": VALID_TEXT})
    assert read_named_triples(prepare_source(s3_bucket.path)) == sorted([*TRIPLES, ("e1", "r0", "e2")])
    assert s3_bucket.request_count < 30


def test_unchanged_source_is_not_read_again_and_a_changed_one_is_refused(s3_bucket, tmp_path):
    s3_bucket.put_objects({"g/train.tsv": TEXT})
    url = f"{s3_bucket.url}/g/"
    prepare(url, tmp_path / "dataset")
    prepare(url, tmp_path / "dataset", progress=pytest.fail)
    s3_bucket.put_objects({"moved/train.tsv": TEXT, "g/train.tsv": TEXT + VALID_TEXT})
    prepare(f"{s3_bucket.url}/moved", tmp_path / "dataset")
    with pytest.raises(InputError, match="different source"):
        prepare(url, tmp_path / "dataset")


def test_credentials_of_a_url_are_neither_printed_nor_stored(s3_bucket, tmp_path, capsys):
    s3_bucket.put_objects({"g.tsv": TEXT, "pairs.tsv": b"e1\te7\n", "bad.tsv": TEXT + b"a\tb\n"})
    s3_bucket.refuse_credentials()  # those of the environment

    def run_prepare(key, secret):
        source, pairs = (f"s3://user:{secret}@{s3_bucket.name}/{name}?region=us-east-1" for name in (key, "pairs.tsv"))
        flags = ["--exclude-pairs", pairs, "--columns", "1,2,3", "--out", str(tmp_path / secret)]
        prepare_command.main([source, *flags])
        return read_directory_bytes(tmp_path / secret)

    assert list(run_prepare("g.tsv", "secret1").values()) == list(run_prepare("g.tsv", "secret2").values())
    assert Dataset(tmp_path / "secret1").count_triples("train") == len(TRIPLES) - 1
    with pytest.raises(InputError, match=f"^{s3_bucket.url}/bad.tsv, line 101: ") as error:
        run_prepare("bad.tsv", "secret3")
    assert "secret" not in f"{capsys.readouterr()}{error.value}"


def test_grid_is_read_from_a_bucket(s3_bucket):
    s3_bucket.put_objects({"grid.toml": b"dim = [8, 16]\n"})
    assert read_grid(f"{s3_bucket.url}/grid.toml", {}, {}) == {"dim": [8, 16]}
    with pytest.raises(InputError, match=f"^'{s3_bucket.url}/missing' is neither a file nor a grid"):
        read_grid(f"s3://user:secret@{s3_bucket.name}/missing", {}, {})


def test_missing_object_is_named(s3_bucket, prepare_source):
    with pytest.raises(InputError, match=f"^{s3_bucket.url}/g.tsv does not exist"):
        prepare_source(s3_bucket.path / "g.tsv")


def test_refused_credential_is_not_reported_as_a_missing_object(s3_bucket, prepare_source):
    s3_bucket.put_objects({"g.tsv": TEXT})
    s3_bucket.refuse_credentials()
    with pytest.raises(OSError, match=f"cannot access {s3_bucket.url}/g.tsv: .*ACCESS_DENIED"):
        prepare_source(s3_bucket.path / "g.tsv")


def test_server_that_stops_halfway_leaves_no_dataset(s3_bucket, tmp_path, small_requests):
    s3_bucket.put_objects({"g.tsv": TEXT * 4})
    url = f"{s3_bucket.url}/g.tsv"
    expected = prepare(url, tmp_path / "expected")
    s3_bucket.stop_after(s3_bucket.request_count - len(TEXT) * 2 // 300)
    with pytest.raises(InputError, match=f"cannot read {url}"):
        prepare(url, tmp_path / "dataset")
    assert list(tmp_path.iterdir()) == [expected.path]
    s3_bucket.restore_service()
    assert prepare(url, tmp_path / "dataset").fingerprint == expected.fingerprint


def test_object_that_is_replaced_while_it_is_read_is_refused(s3_bucket, tmp_path, small_requests, small_buffers):
    s3_bucket.put_objects({"g.tsv": TEXT * 8})
    with pytest.raises(InputError, match=r"g\.tsv was replaced while it was read"):
        prepare(
            f"{s3_bucket.url}/g.tsv",
            tmp_path / "dataset",
            progress=lambda status: s3_bucket.put_objects({"g.tsv": TEXT.upper() * 8}),
        )


def test_dataset_in_a_bucket_is_refused(s3_bucket, tmp_path):
    url = f"{s3_bucket.url}/dataset"
    with pytest.raises(InputError, match="is a URL"):
        prepare_command.main(["example", "--out", url])
    with pytest.raises(InputError, match="is a URL"):
        prepare("example", url)
    s3_bucket.put_objects({"dataset/dataset.json": b"{}", "dataset/entities.parquet": PAIRS})
    with pytest.raises(InputError, match=r"is a prepared dataset.*copy it to a file system"):
        prepare(url, tmp_path / "dataset")
