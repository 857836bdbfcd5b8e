"""Copying a model to a path or a URL, in the format that its suffix selects."""

from pathlib import Path

from bigkge.config.export_formats import is_table_export, validate_export_suffix
from bigkge.errors import InputError
from bigkge.storage.labels import Labels
from bigkge.storage.output_paths import require_unreserved_path
from bigkge.storage.run_directory import find_run
from bigkge.storage.snapshot_metadata import is_incomplete_upload
from bigkge.storage.snapshot_reader import Snapshot, is_snapshot
from bigkge.storage.table_export import list_table_paths, write_table_export
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location, RemotePath
from bigkge.utils.parallel import get_thread_count
lazy from bigkge.distributed.context import DistributedContext
lazy from bigkge.storage.export_copy import ExportCopy
lazy from bigkge.storage.export_upload import upload_export
lazy from bigkge.storage.snapshot_writer import write_export


def export_model(
    snapshot: Snapshot, model_path: Location, output: Location, labels: Labels, overwrite: bool = False
) -> None:
    """Write `snapshot`, the model of the run or export `model_path`, from this process alone."""
    validate_export_output(snapshot, output, overwrite)
    if is_table_export(output):
        write_table_export(snapshot, output, labels)
    elif isinstance(output, RemotePath):
        upload_export(ExportCopy(snapshot, _find_additions_path(model_path), labels), output)
    else:
        context = DistributedContext(thread_count=get_thread_count())
        export_shards(context, snapshot, model_path, output, labels, overwrite)


def export_shards(
    context: DistributedContext, snapshot: Snapshot, model_path: Location, output: Path, labels: Labels, overwrite: bool
) -> None:
    """Write a local zarr export, of which each rank copies its shard. Every rank must call this."""
    additions_path = _find_additions_path(model_path)
    write_export(context, snapshot, output.resolve(), overwrite, additions_path=additions_path, labels=labels)


def validate_export_output(snapshot: Snapshot, output: Location, overwrite: bool) -> None:
    """Raise InputError unless `output` is unused or, with `overwrite`, an earlier export other than `snapshot`."""
    validate_export_suffix(output)
    require_unreserved_path(output)
    if output.resolve() == snapshot.path.resolve():
        raise InputError(f"--out {escape_control_characters(output)} is the model itself: choose another path")
    if is_table_export(output):
        used_paths = [path for path in list_table_paths(output) if path.exists()]
        is_replaceable = all(path.is_file() for path in used_paths)
    else:
        used_paths = [] if _is_unused_directory(output) else [output]
        is_replaceable = is_snapshot(output)
    if used_paths and not (overwrite and is_replaceable):
        advice = "give --overwrite" if is_replaceable else "delete it"
        raise InputError(
            f"--out {escape_control_characters(used_paths[0])} already exists: choose another path, or {advice}"
        )


def _is_unused_directory(path: Location) -> bool:
    if not path.exists():
        return True
    return path.is_dir() and (not any(path.iterdir()) or is_incomplete_upload(path))


def _find_additions_path(model_path: Location) -> Location:
    """While a run trains further, its model is a checkpoint, but the user's additions are still in its export."""
    run = find_run(model_path)
    return run.export_path if run else model_path
