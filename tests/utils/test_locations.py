import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkge.errors import InputError
from bigkge.utils.argument_checks import validate_path
from bigkge.utils.locations import validate_location
from tests.support.s3 import SECRET_KEY


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://bucket", "s3://bucket"),
        ("S3://bucket/a b/c%20d.tsv/", "s3://bucket/a b/c%20d.tsv"),
        ("s3://bucket/user@host/10:30@x", "s3://bucket/user@host/10:30@x"),
        ("s3://key:se/cr+et@bucket/m.zarr?region=eu-west-1", "s3://bucket/m.zarr"),
        ("gs://anonymous@bucket/m.zarr", "gs://bucket/m.zarr"),
    ],
)
def test_url_is_printed_without_credentials_or_options(url, expected):
    location = validate_location(url, "path")
    assert str(location) == expected
    assert repr(location) == f"RemotePath({expected!r})"


def test_file_url_is_a_local_path(tmp_path):
    assert validate_location((tmp_path / "a b").as_uri(), "path") == tmp_path / "a b"
    assert validate_location("a/b", "path") == Path("a/b")


@given(secret=st.text("abcXYZ019/+=", max_size=40), template=st.sampled_from(["key:{}@host/m", "host/m?signature={}"]))
def test_rejected_url_is_reported_without_credentials(secret, template):
    url = "https://" + template.format(f"SECRET{secret}SECRET")
    for validate, value in [(validate_location, url), (validate_path, url), (validate_path, Path(url))]:
        with pytest.raises(InputError, match=r"https:/+host/m is a URL"):
            validate(value, "path")


def test_objects_are_written_listed_read_and_deleted(s3_bucket):
    s3_bucket.put_objects({f"graph/part-{index:04}": b"x" for index in range(1010)})
    directory = s3_bucket.path / "graph"
    path = directory / "nested" / "a b.gz"
    path.write_bytes(b"contents")
    assert s3_bucket.get_objects()["graph/nested/a b.gz"] == b"contents"
    files = directory.list_files()
    assert len(files) == 1011
    assert files[path].size == 8
    assert list(path.parent.iterdir()) == [path]
    assert path.is_file()
    assert path.parent.is_dir()
    assert SECRET_KEY.encode() not in pickle.dumps(path)
    assert pickle.loads(pickle.dumps(path)).read_bytes() == b"contents"
    path.unlink()
    assert not path.exists()
    with pytest.raises(FileNotFoundError, match=f"{path} does not exist"):
        path.read_bytes()


def test_credentials_in_the_url_replace_those_of_the_environment(s3_bucket):
    s3_bucket.put_objects({"file": b"contents"})
    s3_bucket.refuse_credentials()
    with pytest.raises(OSError, match=f"cannot read {s3_bucket.url}/file: .*ACCESS_DENIED"):
        (s3_bucket.path / "file").read_bytes()
    assert validate_location(f"s3://other:se/cret@{s3_bucket.name}/file", "path").read_bytes() == b"contents"


def test_stopped_server_is_an_error_not_a_missing_object(s3_bucket):
    s3_bucket.stop_after(0)
    with pytest.raises(OSError, match=f"cannot access {s3_bucket.url}/file: .*NETWORK_CONNECTION"):
        (s3_bucket.path / "file").exists()


def test_upload_in_parts_is_complete_or_leaves_the_earlier_object(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("bigkge.utils.locations.MAX_PENDING_UPLOAD_BYTES", 11 << 20)
    contents = bytes(range(251)) * 50_000
    (tmp_path / "file").write_bytes(contents)
    s3_bucket.put_objects({"file": b"old"})
    s3_bucket.refuse_part(1)
    with pytest.raises(OSError, match=f"cannot write {s3_bucket.url}/file: .*UploadPart"):
        (s3_bucket.path / "file").upload_file(tmp_path / "file")
    assert s3_bucket.get_objects() == {"file": b"old"}
    s3_bucket.restore_service()
    (s3_bucket.path / "file").upload_file(tmp_path / "file")
    assert s3_bucket.get_objects() == {"file": contents}
