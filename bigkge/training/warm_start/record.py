"""The record of a run's `--init`, by which a later job is checked without opening that model."""

import json

import msgspec

from bigkge.errors import CorruptDataError, InputError
from bigkge.storage.run_directory import RunDirectory
from bigkge.utils.atomic_write import write_text_atomically
from bigkge.utils.locations import Location, validate_location


class InitRecord(msgspec.Struct, frozen=True):
    """A later job may match either path, since a symlink may have changed, or its working directory."""

    path: str
    resolved_path: str


def write_init_record(run: RunDirectory, init_path: Location | None) -> None:
    """Without `init_path`, delete the record of a job that failed before its first checkpoint."""
    if init_path is None:
        run.init_file.unlink(missing_ok=True)
        return
    record = InitRecord(str(init_path), str(init_path.resolve()))
    write_text_atomically(run.init_file, json.dumps(msgspec.to_builtins(record), indent=2) + "\n")


def find_recorded_init_path(run: RunDirectory) -> Location | None:
    """Return the `--init` that started `run`, if any."""
    record = _read_init_record(run)
    return None if record is None else validate_location(record.resolved_path, str(run.init_file))


def require_recorded_init_path(run: RunDirectory, init_path: Location | None) -> None:
    """Raise InputError if `init_path` is given, and did not start `run`."""
    if init_path is None:
        return
    record = _read_init_record(run)
    if record is None or (str(init_path) != record.path and str(init_path.resolve()) != record.resolved_path):
        start = "without --init" if record is None else f"with --init {record.path}"
        raise InputError(
            f"{run.path} was started {start} (now {init_path}): omit --init to continue it, or choose another --out"
        )


def _read_init_record(run: RunDirectory) -> InitRecord | None:
    path = run.init_file
    try:
        return msgspec.convert(json.loads(path.read_bytes()), InitRecord)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise CorruptDataError(f"{path} is corrupt ({error}): delete this file, and omit --init") from None
