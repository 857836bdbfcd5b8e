"""The run directory: the files that a training job writes, and how other commands find its model and dataset."""

import json
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
lazy import pyarrow.parquet as pq

from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import Dataset, get_lease_directory
from bigkge.storage.chunk_reader import METADATA_FILE
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.atomic_write import (
    atomic_path,
    commit_path,
    delete_atomically,
    remove_temporary_paths,
    write_text_atomically,
)
from bigkge.utils.lease import LEASE_PATTERN, acquire_lease
from bigkge.utils.locations import Location, RemotePath
lazy from bigkge.distributed.context import DistributedContext

POSITION_DIGITS = 15
EXPORT_NAME = "embeddings.zarr"
RUN_METADATA_FILE = "run.json"


class RunMetadata(msgspec.Struct, frozen=True):
    """The contents of run.json.

    stored_config: the training config, to be read with `load_stored_config`.
    dataset_path: relative to the run if the dataset is inside it, so that the run can be moved.
    explicit_settings: the names of the settings that the user gave. The others came from the default rules.
    """

    stored_config: dict[str, Any] = msgspec.field(name="recipe")
    fingerprint: str
    dataset_path: str = msgspec.field(name="dataset")
    explicit_settings: list[str] = msgspec.field(name="chosen", default_factory=list)


class RunDirectory:
    """The paths and files of a run. A checkpoint is identified by its position: the number of triples trained."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dataset_path = path / "dataset"
        self.checkpoint_directory = path / "checkpoints"
        self.export_path = path / EXPORT_NAME
        self.tensorboard_directory = path / "tensorboard"
        self.stop_file = path / "stop"
        self.labels_file = path / "name-labels.parquet"
        self.init_file = path / "init.json"
        self._metadata_file = path / RUN_METADATA_FILE
        self._status_file = path / "status.json"

    def list_entry_names(self) -> list[str]:
        """Return the names that a run reserves, whether or not they exist."""
        directories = (self.dataset_path, self.checkpoint_directory, self.export_path, self.tensorboard_directory)
        files = (self.stop_file, self.labels_file, self.init_file, self._metadata_file, self._status_file)
        return [path.name for path in (*directories, *files)]

    def exists(self) -> bool:
        """Return whether `path` is a run. Other programs use the same file names, so the contents are checked."""
        with suppress(CorruptDataError):
            return self.read_state() is not None or self.read_metadata() is not None
        return False

    def create(self) -> None:
        """Create the directory, unless it is a run already. A directory with other contents is rejected."""
        if self.path.exists() and not self._is_unused() and not self.exists():
            raise InputError(f"{self.path} exists and is not a bigkge run: choose another --out")
        self.checkpoint_directory.mkdir(parents=True, exist_ok=True)

    def remove_temporary_files(self) -> None:
        """Delete the temporary files of earlier jobs. The caller must hold the run's lease."""
        self.stop_file.unlink(missing_ok=True)
        remove_temporary_paths(self.path)
        remove_temporary_paths(self.checkpoint_directory)
        # Otherwise `prepare` would wait again for the lease of a job that was killed on another host.
        shutil.rmtree(get_lease_directory(self.dataset_path), ignore_errors=True)

    def read_metadata(self) -> RunMetadata | None:
        if not self._metadata_file.is_file():
            return None
        try:
            return msgspec.json.decode(self._metadata_file.read_bytes(), type=RunMetadata)
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise CorruptDataError(
                f"{self._metadata_file} is corrupt ({error}): delete this file, and repeat the run's command"
            ) from None

    def write_metadata(self, metadata: RunMetadata) -> None:
        _write_json(self._metadata_file, msgspec.to_builtins(metadata))

    def read_labels(self) -> pa.Table | None:
        """Return the columns `name` and `label`, or None if the run has no labels."""
        if not self.labels_file.is_file():
            return None
        try:
            return pq.ParquetFile(self.labels_file, page_checksum_verification=True).read()
        except (pa.ArrowException, OSError) as error:
            raise CorruptDataError(
                f"{self.labels_file} is corrupt ({error}): delete this file, or give --labels again"
            ) from None

    def write_labels(self, table: pa.Table) -> None:
        """Replace the run's labels. The caller must hold the run's lease."""
        with atomic_path(self.labels_file) as temporary_path:
            pq.write_table(table, temporary_path, use_dictionary=False, write_page_checksum=True)

    def read_state(self) -> str | None:
        """Return the `state` in status.json, or None if bigkge has written no such file."""
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            match json.loads(self._status_file.read_bytes()):
                case {"state": str(state), "program": "bigkge"}:
                    return state
        return None

    def write_status(self, state: str, **details: Any) -> None:
        _write_json(self._status_file, {"state": state, **details, "program": "bigkge"})

    def require_finished(self) -> None:
        if self.read_state() != "finished":
            raise InputError(f"{self.path} has not finished: repeat its command, with fewer --epochs to finish sooner")

    def get_checkpoint_path(self, position: int) -> Path:
        return self.checkpoint_directory / f"{position:0{POSITION_DIGITS}}.zarr"

    def list_checkpoints(self) -> list[int]:
        """Return the positions of the committed checkpoints, newest first."""
        paths = self.checkpoint_directory.glob("[0-9]" * POSITION_DIGITS + ".zarr")
        return sorted((int(path.stem) for path in paths), reverse=True)

    def has_model(self) -> bool:
        return bool(self.list_checkpoints()) or self.export_path.exists()

    def prune_checkpoints(self, keep: Collection[int | None]) -> None:
        """Delete every checkpoint whose position is not in `keep`."""
        for position in set(self.list_checkpoints()) - set(keep):
            delete_atomically(self.get_checkpoint_path(position))

    def quarantine_checkpoint(self, position: int) -> None:
        """Rename a corrupt checkpoint so that it is not listed. It is kept, as the fault may be the file server's."""
        path = self.get_checkpoint_path(position)
        if path.exists():
            commit_path(path, path.with_suffix(".damaged"), replace_directory=True)

    def open_checkpoint(self, position: int) -> Snapshot:
        path = self.get_checkpoint_path(position)
        if not (path / METADATA_FILE).exists():
            raise CorruptDataError(f"{path} is corrupt or missing")
        return Snapshot(path)

    def open_best_snapshot(self) -> Snapshot:
        """Return a finished run's export, or else the checkpoint that would be exported if training ended now."""
        if self.export_path.exists() and self.read_state() == "finished":
            return Snapshot(self.export_path)
        for position in self.list_checkpoints():
            latest = self._try_open_checkpoint(position)
            if latest is None:
                continue
            best_position = latest.attributes["progress"]["best"]
            if best_position in (None, position):
                return latest
            return self._try_open_checkpoint(best_position) or latest
        if self.export_path.exists():
            return Snapshot(self.export_path)
        raise InputError(f"{self.path} has no valid checkpoint")

    def _try_open_checkpoint(self, position: int) -> Snapshot | None:
        try:
            return self.open_checkpoint(position)
        except CorruptDataError as error:
            print(f"{error}. Using another checkpoint.", file=sys.stderr)
            return None

    def _is_unused(self) -> bool:
        """Return whether the directory is empty, or contains only what a job writes before its first status."""
        if not self.path.is_dir():
            return False
        entries = list(self.path.iterdir())
        if not self.checkpoint_directory.is_dir():
            return not entries
        if any(self.checkpoint_directory.iterdir()):
            return False
        temporary_status_pattern = f".{self._status_file.name}.bigkge-*"
        patterns = (self.checkpoint_directory.name, self.stop_file.name, LEASE_PATTERN, temporary_status_pattern)
        return all(any(entry.match(pattern) for pattern in patterns) for entry in entries)


def find_run(model_path: Location) -> RunDirectory | None:
    """Return the run that a MODEL argument names, or None if it names an export."""
    if isinstance(model_path, RemotePath):
        return None
    run = RunDirectory(model_path)
    return run if run.exists() else None


def open_snapshot(path: Location) -> Snapshot:
    """Open a MODEL argument, which is a run or an export."""
    if isinstance(path, RemotePath) and (path / RUN_METADATA_FILE).is_file():
        raise InputError(f"{path} is a URL of a run, and a run stays on a file system: give {path / EXPORT_NAME}")
    run = find_run(path)
    return run.open_best_snapshot() if run else Snapshot(path)


def open_snapshot_on_all_ranks(context: DistributedContext, path: Location) -> Snapshot:
    """Like `open_snapshot`, but all ranks open the same checkpoint of a run that is still training."""
    if isinstance(path, RemotePath):
        return open_snapshot(path)
    return Snapshot(Path(context.run_on_rank_zero(lambda: str(open_snapshot(path).path))))


@contextmanager
def lock_finished_run(path: Path, log: Callable[[str], None]) -> Iterator[Snapshot]:
    """Yield the export of a finished run while holding the run's lease, so that no other job can replace it."""
    run = RunDirectory(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not run.exists():
        raise InputError(f"{path} is not a bigkge run")
    with acquire_lease(path, log):
        run.require_finished()
        yield Snapshot(run.export_path)


def find_dataset_path(model_path: Location) -> Path | None:
    """Return the dataset path recorded by the run `model_path`, or by the run that contains the export `model_path`."""
    if isinstance(model_path, RemotePath):
        return None
    for run in (RunDirectory(model_path), RunDirectory(model_path.resolve().parent)):
        metadata = run.read_metadata() if run.exists() else None
        if metadata is not None:
            return run.path / metadata.dataset_path
    return None


def open_training_dataset(
    snapshot: Snapshot, model_path: Location, dataset_path: Path | None, flag: str = "--data"
) -> Dataset:
    """Open the dataset that `snapshot` was trained on: `dataset_path`, or else the one that its run recorded.

    `flag` is the command's name for `dataset_path`, for error messages.
    """
    if dataset_path is None:
        advice = f"give the prepared dataset with {flag}"
        dataset_path = find_dataset_path(model_path)
        if dataset_path is None:
            raise InputError(f"{model_path} is not in a run that records its dataset: {advice}")
        if not dataset_path.exists():
            raise InputError(f"{dataset_path} no longer exists: {advice}")
    dataset = Dataset(dataset_path)
    if dataset.fingerprint != snapshot.fingerprint:
        raise InputError(f"{model_path} was trained on other data than {dataset_path}")
    return dataset


def _write_json(path: Path, value: Any) -> None:
    write_text_atomically(path, json.dumps(value, indent=2) + "\n")
