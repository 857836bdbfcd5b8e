"""Atomic creation and deletion of files and directories: after a crash, a path is complete or absent."""

import ctypes
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bigkge.utils.locations import Location

AT_FDCWD = -100
RENAME_EXCHANGE = 2
TOKEN_BYTES = 6


@contextmanager
def atomic_path(path: Path, replace_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path, at which the caller creates a file or directory. On success, commit it as `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_temporary_paths(path.parent, path.name)
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
        commit_path(temporary_path, path, replace_directory)
    finally:
        _delete_path(temporary_path)


@contextmanager
def stage_file(location: Location) -> Iterator[Path]:
    """Yield a local path, at which the caller creates a file. On success, rename or upload it to `location`."""
    if isinstance(location, Path):
        with atomic_path(location.resolve()) as temporary_path:
            yield temporary_path
        return
    with create_temporary_directory() as directory:
        yield directory / "file"
        location.upload_file(directory / "file")


@contextmanager
def stage_directory(location: Location) -> Iterator[Path]:
    """Yield an empty local directory, whose files replace those at `location` on success.

    A bucket has no atomic rename. There, files are deleted in descending and uploaded in ascending order of their
    names, so the last name exists only in a complete directory.
    """
    if isinstance(location, Path):
        with atomic_path(location.resolve(), replace_directory=True) as temporary_path:
            temporary_path.mkdir()
            yield temporary_path
        return
    with create_temporary_directory() as directory:
        yield directory
        for replaced_path in reversed(list(location.iterdir())):
            replaced_path.unlink(missing_ok=True)
        for path in sorted(directory.iterdir()):
            (location / path.name).upload_file(path)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bigkge-") as directory:
        yield Path(directory)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the file `path`. Unlike `atomic_path`, this allows concurrent writers, such as ranks on several hosts."""
    temporary_path = make_temporary_path(path)
    try:
        temporary_path.write_text(text)
        commit_path(temporary_path, path)
    finally:
        _delete_path(temporary_path)


def delete_atomically(path: Path) -> None:
    """Delete a directory. It is renamed first, so a partly deleted directory never has the original name."""
    _delete_path(path.rename(make_temporary_path(path)))


def make_temporary_path(path: Path) -> Path:
    """Return a hidden, unique name beside `path`."""
    return path.with_name(f".{path.name}.bigkge-{secrets.token_hex(TOKEN_BYTES)}")


def remove_temporary_paths(directory: Path, name: str | None = None) -> None:
    """Delete the temporary paths that killed jobs left in `directory`, for the entry `name` or for all entries."""
    name_pattern = glob.escape(name) if name else "*"
    token_pattern = "[0-9a-f]" * 2 * TOKEN_BYTES
    for path in directory.glob(f".{name_pattern}.bigkge-{token_pattern}"):
        _delete_path(path)


def commit_path(temporary_path: Path, path: Path, replace_directory: bool = False) -> None:
    """Flush the file or directory `temporary_path`, then rename it to `path`.

    A non-empty directory at `path` is replaced only with `replace_directory`. On a file system that cannot exchange two
    directories, `path` is then briefly absent.
    """
    for entry in (*temporary_path.rglob("*"), temporary_path):
        if not entry.is_symlink():  # its target may not exist
            fsync_path(entry)
    replaced_path = None
    if not (replace_directory and path.is_dir()):
        temporary_path.replace(path)
    elif _exchange_paths(temporary_path, path):
        replaced_path = temporary_path
    else:
        replaced_path = path.rename(make_temporary_path(path))
        temporary_path.replace(path)
    fsync_path(path.parent)
    if replaced_path:
        _delete_path(replaced_path)


def fsync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete_path(path: Path) -> None:
    # NFS cannot delete a file that a reader has open. The next `remove_temporary_paths` retries.
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False where the C library or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0
