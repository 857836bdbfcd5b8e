import pytest

from bigkge.utils.atomic_write import atomic_path, make_temporary_path


def test_failed_write_keeps_the_old_file_and_leaves_no_temporary(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(KeyError), atomic_path(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyError
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_write_removes_the_temporary_of_a_killed_job(tmp_path):
    path = tmp_path / "file.txt"
    make_temporary_path(path).write_text("partial")
    with atomic_path(path) as temporary_path:
        temporary_path.write_text("new")
    assert list(tmp_path.iterdir()) == [path]


def test_non_empty_directory_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "directory"
    (path / "old").mkdir(parents=True)
    with pytest.raises(OSError, match="not empty"), atomic_path(path) as temporary_path:
        (temporary_path / "new").mkdir(parents=True)
    assert [entry.name for entry in path.iterdir()] == ["old"]

    with atomic_path(path, replace_directory=True) as temporary_path:
        (temporary_path / "new").mkdir(parents=True)
    assert [entry.name for entry in path.iterdir()] == ["new"]
    assert list(tmp_path.iterdir()) == [path]
