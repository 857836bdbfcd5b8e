"""The check that keeps `--out` away from the files of any run, dataset, export or hyperparameter search."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from bigkge.errors import InputError
from bigkge.graph.dataset import is_dataset
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import is_snapshot
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.lease import LEASE_PATTERN
from bigkge.utils.locations import Location, RemotePath

TUNE_HISTORY_FILE = "bigkge-trials.json"
TUNE_BEST_CONFIG_FILE = "best.toml"
TUNE_BEST_RUN_NAME = "best"
DATASET_ENTRY = "dataset"
JOB_ENTRY_PATTERNS = (DATASET_ENTRY, LEASE_PATTERN, ".*.bigkge-*", ".*.preparing")
TUNE_ENTRY_PATTERNS = (TUNE_HISTORY_FILE, TUNE_BEST_CONFIG_FILE, TUNE_BEST_RUN_NAME, "trial-" + "[0-9a-f]" * 12)


def require_unreserved_path(output_path: Location, is_dataset_output: bool = False) -> None:
    """Raise InputError if `output_path` is inside a dataset or an export, or is reserved by a run or a search.

    With `is_dataset_output`, it may be the dataset of a run or a search, which `prepare` restores but never replaces.
    """
    flag = f"--out {escape_control_characters(output_path)}"
    if isinstance(output_path, RemotePath):
        _validate_remote_output(output_path, flag)
        return
    # A symlink may lead into a run, and a run's own entry may be a symlink to another file system.
    for path in (output_path.resolve(), Path(os.path.normpath(output_path.absolute()))):
        for entry in (path, *path.parents[:-1]):
            directory = escape_control_characters(entry.parent)
            if entry.parent.is_file():
                raise InputError(f"{flag} is inside {directory}, which is a file: choose another --out")
            is_restored_dataset = is_dataset_output and entry == path and entry.name == DATASET_ENTRY
            owner = _find_owner(entry, is_restored_dataset)
            if owner:
                raise InputError(f"{flag} would change the files of the {owner} {directory}: choose another --out")


def require_unreserved_job_path(output_path: Path) -> None:
    """Like `require_unreserved_path`, except that an existing run or search may be resumed wherever it is."""
    if not RunDirectory(output_path).exists() and not _is_search(output_path):
        require_unreserved_path(output_path)


def _validate_remote_output(output_path: RemotePath, flag: str) -> None:
    """Also report a refused credential or a missing bucket, before the command computes its output."""
    if output_path.exists() and not output_path.name:
        raise InputError(f"{flag} is a bucket: add a name, as in {output_path / 'NAME'}")
    bucket_root = RemotePath(output_path.bucket, PurePosixPath())
    is_bucket_missing = False
    is_inside_export = False
    # A policy may deny access to everything above the output's own prefix.
    with suppress(OSError):
        is_inside_export = any(is_snapshot(bucket_root / prefix) for prefix in output_path.key.parents)
        is_bucket_missing = not bucket_root.exists()
    if is_bucket_missing:
        raise InputError(f"{flag}: the bucket {bucket_root} does not exist")
    if is_inside_export:
        raise InputError(f"{flag} would change the files of an export: choose another --out")


def _find_owner(entry: Path, is_restored_dataset: bool) -> str | None:
    """Return the kind of the directory that contains `entry`, if bigkge manages that entry."""
    directory = entry.parent
    if is_dataset(directory):
        return "dataset"
    if is_snapshot(directory):
        return "model"
    if is_restored_dataset:
        return None
    run = RunDirectory(directory)
    if _matches_any(entry.name, (*JOB_ENTRY_PATTERNS, *run.list_entry_names())) and run.exists():
        return "run"
    if _matches_any(entry.name, (*JOB_ENTRY_PATTERNS, *TUNE_ENTRY_PATTERNS)) and _is_search(directory):
        # The best run's own entries are checked like any run's, so other files may be written into it.
        return None if RunDirectory(entry).exists() and entry.name == TUNE_BEST_RUN_NAME else "search"
    return None


def _is_search(directory: Path) -> bool:
    return (directory / TUNE_HISTORY_FILE).is_file()


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
