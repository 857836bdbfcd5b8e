"""Small training runs in this process, and helpers that interrupt them or corrupt their files."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from bigkge.distributed.context import DistributedContext
from bigkge.errors import JobInterrupted
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.storage.run_directory import RunDirectory
from bigkge.training.trainer import Trainer

DEFAULT_SETTINGS = {"dim": 16, "epochs": 4, "loss": "margin", "patience": 0}


def train_run(output_directory, settings=(), source="example", context=None, evaluate=False, **job_options):
    overrides = DEFAULT_SETTINGS | dict(settings)
    job_config = TrainJobConfig(source, output_directory, overrides=overrides, evaluate=evaluate, **job_options)
    run_training(context or DistributedContext(), job_config)
    return RunDirectory(output_directory)


def train_and_stop(output_directory, interval_count, settings=(), **options):
    """Train for `interval_count` sync intervals, then stop the job with its stop file."""
    run = RunDirectory(output_directory)
    with call_after_interval(interval_count, run.stop_file.touch), pytest.raises(JobInterrupted):
        train_run(output_directory, settings, **options)
    return run


@contextmanager
def call_after_interval(interval_count, action):
    """Call `action` once, when training has completed `interval_count` sync intervals."""
    original_train_range = Trainer.train_range
    completed_count = 0

    def train_and_count(trainer, positions):
        nonlocal completed_count
        loss = original_train_range(trainer, positions)
        completed_count += 1
        if completed_count == interval_count:
            action()
        return loss

    with patch.object(Trainer, "train_range", train_and_count):
        yield


def read_directory_bytes(directory):
    """Return the contents of every file under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-5])


def clear_file(path):
    path.write_bytes(b"")


def delete_file(path):
    path.unlink()


CORRUPTIONS = (flip_bit, truncate_file, clear_file, delete_file)
