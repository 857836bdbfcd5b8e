import shutil

import pytest

from bigkge.storage.run_directory import RunDirectory
from tests.support.runs import train_run


@pytest.fixture(scope="session")
def uninterrupted_run(tmp_path_factory):
    """A finished run with two checkpoints. Tests must not modify it."""
    return train_run(tmp_path_factory.mktemp("uninterrupted"), checkpoint_seconds=0)


@pytest.fixture
def finished_run(uninterrupted_run, tmp_path):
    """A copy of `uninterrupted_run` that the test may modify."""
    return RunDirectory(shutil.copytree(uninterrupted_run.path, tmp_path / "finished"))
