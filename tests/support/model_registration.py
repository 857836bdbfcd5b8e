"""Installing and registering a user's models for the duration of one test."""

import configparser
import os
from contextlib import contextmanager
from unittest.mock import patch

from bigkge.config.model_names import registered_model_names
from bigkge.models.registry import MODELS


@contextmanager
def isolate_registry():
    """On exit, remove the models that were registered or loaded from entry points."""
    original_names = set(registered_model_names)
    try:
        with patch.dict(MODELS):
            yield
    finally:
        registered_model_names.intersection_update(original_names)


def install_entry_points(monkeypatch, directory, entry_points_by_group):
    """Write the metadata that pip would, and put `directory` on the path of this process and its subprocesses."""
    metadata_directory = directory / f"{directory.name.replace('-', '_')}-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {directory.name}\nVersion: 1.0\n")
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(entry_points_by_group)
    with (metadata_directory / "entry_points.txt").open("w") as file:
        entry_points.write(file)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
