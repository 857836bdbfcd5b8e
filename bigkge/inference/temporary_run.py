"""The run of a model that `fit` trained without `out`."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from bigkge.storage.run_directory import RunDirectory


class TemporaryRun:
    """A directory that is deleted with this object. Pickling copies its files, since the copy may outlive it."""

    def __init__(self, files: dict[str, bytes] | None = None) -> None:
        """`files` has the initial contents, by relative path."""
        self.path = Path(tempfile.mkdtemp(prefix="bigkge-"))
        self.delete_directory = weakref.finalize(self, _delete_directory, self.path, os.getpid())
        for name, contents in (files or {}).items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(contents)

    def __reduce__(self) -> tuple[Any, ...]:
        run = RunDirectory(self.path)
        unused_directories = {run.checkpoint_directory, run.tensorboard_directory}
        files = {
            str(path.relative_to(self.path)): path.read_bytes()
            for path in self.path.rglob("*")
            if path.is_file() and unused_directories.isdisjoint(path.parents)
        }
        return TemporaryRun, (files,)


def _delete_directory(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked process inherits the finalizer
        shutil.rmtree(path, ignore_errors=True)
