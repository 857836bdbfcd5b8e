import io
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from zarr.buffer import cpu

from bigkge.cli.runner import CommandParser
from bigkge.errors import CorruptDataError, InputError
from bigkge.storage.output_paths import require_unreserved_path
from bigkge.storage.run_directory import open_snapshot
from bigkge.utils.arrays import create_table
from bigkge.utils.atomic_write import stage_directory
from bigkge.utils.locations import RemotePath
from bigkge.utils.table_writers import write_tables
from tests.support.exports import run_export, write_test_export
from tests.support.runs import read_directory_bytes


def write_model(directory, vectors, model):
    """Export it once, so that its attributes are in the order in which every copy has them."""
    run_export(write_test_export(directory / "source.zarr", vectors, model), directory / "m.zarr")
    return directory / "m.zarr"


def put_directory(s3_bucket, directory, prefix):
    objects = {f"{prefix}/{name}": contents for name, contents in read_directory_bytes(directory).items()}
    s3_bucket.put_objects(objects)
    return objects


@pytest.fixture(scope="module")
def old_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("old"), np.ones((300, 4)), "transh")


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("new"), np.full((300, 4), 2), "transe")


def test_export_is_uploaded_and_downloaded_unchanged_and_without_credentials(s3_bucket, tmp_path, old_model, capsys):
    model_path = shutil.copytree(old_model, tmp_path / "model.zarr")
    (model_path / "relation" / "notes.txt").write_text("an addition")
    s3_bucket.refuse_credentials()
    url = f"s3://other-key:other/secret@{s3_bucket.name}/m.zarr?region=us-east-1"
    run_export(model_path, url)
    run_export(url, tmp_path / "copy.zarr")
    expected = read_directory_bytes(model_path)
    assert s3_bucket.get_objects() == {f"m.zarr/{name}": contents for name, contents in expected.items()}
    assert read_directory_bytes(tmp_path / "copy.zarr") == expected
    assert capsys.readouterr().err == f"Exported {s3_bucket.url}/m.zarr\nExported {tmp_path}/copy.zarr\n"


def test_usage_error_has_no_credentials():
    with pytest.raises(InputError, match="unrecognized arguments: s3://bucket/m "):
        CommandParser("export", None).parse_args(["s3://key:se/cret@bucket/m"])


def test_chunks_are_found_in_a_listing_of_over_a_thousand_objects(s3_bucket, old_model):
    """The objects that sort before the chunks fill the listing's first page."""
    put_directory(s3_bucket, old_model, "m.zarr")
    s3_bucket.put_objects({f"m.zarr/entity_embedding/a{index}": b"x" for index in range(1001)})
    assert (open_snapshot(s3_bucket.path / "m.zarr").read_array("entity_embedding") == 1).all()


def test_missing_objects_are_named(s3_bucket, old_model):
    path = s3_bucket.path / "m.zarr"
    with pytest.raises(InputError, match=f"{path} does not exist"):
        open_snapshot(path)
    put_directory(s3_bucket, old_model, "m.zarr")
    (path / "entity_embedding" / "c.1.0").unlink()
    with pytest.raises(CorruptDataError, match=f"{path} is corrupt: chunk 1 of entity_embedding is missing"):
        open_snapshot(path)


def test_run_in_a_bucket_is_rejected(s3_bucket):
    s3_bucket.put_objects({"run/run.json": b"{}"})
    with pytest.raises(InputError, match=f"a run stays on a file system: give {s3_bucket.url}/run/embeddings.zarr"):
        open_snapshot(s3_bucket.path / "run")


def test_unusable_output_is_rejected_before_any_work(s3_bucket, old_model):
    put_directory(s3_bucket, old_model, "m.zarr")
    s3_bucket.put_objects({"data/file": b"x"})
    for output, message in [
        (f"{s3_bucket.url}-absent/m.parquet", "the bucket .*-absent does not exist"),
        (s3_bucket.url, "is a bucket: add a name"),
        (f"{s3_bucket.url}/m.zarr/entity/m.tsv", "would change the files of an export"),
        (f"{s3_bucket.url}/m.zarr", "already exists.*--overwrite"),
        (f"{s3_bucket.url}/data", "already exists.*delete it"),
    ]:
        with pytest.raises(InputError, match=message):
            run_export(old_model, output)
    s3_bucket.refuse_credentials()
    with pytest.raises(OSError, match=f"cannot access {s3_bucket.url}/scores.tsv: .*ACCESS_DENIED"):
        require_unreserved_path(s3_bucket.path / "scores.tsv")


def record_states(s3_bucket, monkeypatch):
    """Return a list that receives the bucket's objects after each change: every state that an interruption leaves."""
    states = []

    def wrap_method(method):
        def call_and_record(*arguments, **keywords):
            method(*arguments, **keywords)
            states.append(s3_bucket.get_objects())

        return call_and_record

    monkeypatch.setattr("bigkge.storage.export_upload.CONCURRENT_REQUEST_COUNT", 1)
    for name in ("write_bytes", "unlink"):
        monkeypatch.setattr(RemotePath, name, wrap_method(getattr(RemotePath, name)))
    return states


def test_no_state_of_an_overwrite_opens_in_zarr(s3_bucket, old_model, new_model, monkeypatch):
    put_directory(s3_bucket, old_model, "m.zarr")
    states = record_states(s3_bucket, monkeypatch)
    run_export(new_model, f"{s3_bucket.url}/m.zarr", "--overwrite")
    assert states.pop() == {f"m.zarr/{name}": contents for name, contents in read_directory_bytes(new_model).items()}
    assert len(states) > 20
    for objects in states:
        buffers = {key: cpu.Buffer.from_bytes(contents) for key, contents in objects.items()}
        store = zarr.storage.MemoryStore(buffers, read_only=True)
        with pytest.raises(ValueError, match="Expecting value"):
            zarr.open_group(store, path="m.zarr", mode="r")
        if "m.zarr/entity_embedding/zarr.json" in objects:
            assert np.unique(zarr.open_array(store, path="m.zarr/entity_embedding", mode="r")).tolist() in ([1], [2])


def test_entities_never_accompany_the_relations_of_another_model(s3_bucket, old_model, new_model, monkeypatch):
    run_export(old_model, f"{s3_bucket.url}/m.parquet")
    states = record_states(s3_bucket, monkeypatch)
    run_export(new_model, f"{s3_bucket.url}/m.parquet", "--overwrite")
    final_objects = states.pop()
    assert final_objects.keys() == {"m.parquet", "m.relations.parquet"}
    assert pq.read_table(io.BytesIO(final_objects["m.parquet"]))["embedding"][0].as_py() == [2] * 4
    assert states
    assert not any("m.parquet" in objects for objects in states)


def test_upload_to_a_server_that_stops_is_incomplete_and_can_be_repeated(s3_bucket, old_model, new_model, monkeypatch):
    put_directory(s3_bucket, old_model, "m.zarr")
    path = s3_bucket.path / "m.zarr"
    old_snapshot = open_snapshot(path)
    write_bytes = RemotePath.write_bytes

    def stop_at_second_chunk(chunk_path, data):
        if chunk_path.name == "c.1.0":
            s3_bucket.stop_after(0)
        write_bytes(chunk_path, data)

    with monkeypatch.context() as patch:
        patch.setattr(RemotePath, "write_bytes", stop_at_second_chunk)
        with pytest.raises(OSError, match=f"cannot write {path}/.*NETWORK_CONNECTION"):
            run_export(new_model, path, "--overwrite")
    s3_bucket.restore_service()
    with pytest.raises(InputError, match=f"{path} is incomplete"):
        open_snapshot(path)

    run_export(new_model, path)
    assert (open_snapshot(path).read_array("entity_embedding") == 2).all()
    with pytest.raises(InputError, match="has been replaced or removed"):
        old_snapshot.read_array("entity_embedding")


def test_failed_output_file_leaves_the_earlier_one(s3_bucket):
    def iterate_tables():
        yield create_table(score=np.array([2]))
        raise KeyboardInterrupt

    path = s3_bucket.path / "scores.tsv"
    write_tables([create_table(score=np.array([1]))], path, None)
    with pytest.raises(KeyboardInterrupt):
        write_tables(iterate_tables(), path, None)
    with pytest.raises(InputError, match="would overwrite the input"):
        write_tables(iterate_tables(), path, path)
    assert s3_bucket.get_objects() == {"scores.tsv": b"score\n1\n"}


def test_directory_replaces_the_earlier_files(s3_bucket):
    s3_bucket.put_objects({"facts/old.tsv": b"old", "facts.tsv": b"other"})
    with stage_directory(s3_bucket.path / "facts") as directory:
        (directory / "new.tsv").write_bytes(b"new")
    assert s3_bucket.get_objects() == {"facts/new.tsv": b"new", "facts.tsv": b"other"}
