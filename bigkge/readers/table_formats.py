"""Delta, Iceberg and Hudi tables, whose directories keep the Parquet files of deleted rows."""

import json
from contextlib import suppress
from pathlib import PurePath
from urllib.parse import unquote

from bigkge.errors import InputError
from bigkge.readers.archives import open_binary
from bigkge.readers.object_storage import prefetch_objects
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location

DELTA_LOG_NAME = "_delta_log"


def is_delta_table(directory: Location) -> bool:
    return (directory / DELTA_LOG_NAME).is_dir()


def reject_unsupported_table(directory: Location) -> None:
    """Reject an Iceberg or Hudi table, and a data or partition directory of any of the three formats."""
    if (directory / ".hoodie").is_dir():
        raise _create_error(directory, "a Hudi table")
    metadata_directory = directory / "metadata"
    if metadata_directory.is_dir() and any(".metadata.json" in entry.name for entry in metadata_directory.iterdir()):
        raise _create_error(directory, "an Iceberg table")
    absolute_directory = directory.resolve() if directory.name in ("", "..") else directory
    if absolute_directory.name == "data" or "=" in absolute_directory.name:
        parent = absolute_directory.parent
        with suppress(OSError):  # a bucket's policy may allow only the source's own prefix
            if is_delta_table(parent):
                raise _create_error(directory, "part of a Delta table")
            reject_unsupported_table(parent)


def list_delta_files(directory: Location) -> list[Location]:
    """Return the files of the table's latest version, by replaying its JSON commits from version 0."""
    log_entries = (directory / DELTA_LOG_NAME).iterdir()
    commit_paths = sorted(
        (entry for entry in log_entries if entry.suffix == ".json" and entry.stem.isdecimal()), key=str
    )
    if not commit_paths or [int(path.stem) for path in commit_paths] != list(range(len(commit_paths))):
        raise _create_error(directory, "a Delta table whose log lacks some commits")
    additions: dict[str, dict] = {}
    try:
        for commit_path in prefetch_objects(commit_paths):
            with open_binary(commit_path) as file:
                actions = [json.loads(line) for line in file if line.strip()]
            # A commit may remove a file and add it again with a deletion vector, in either order.
            for action in actions:
                if action.get("remove"):
                    additions.pop(unquote(action["remove"]["path"]), None)
            additions |= {unquote(action["add"]["path"]): action["add"] for action in actions if action.get("add")}
            configurations = [action["metaData"].get("configuration") for action in actions if action.get("metaData")]
            if any((item or {}).get("delta.columnMapping.mode", "none") != "none" for item in configurations):
                raise _create_error(directory, "a Delta table with column mapping")
    except json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError:
        raise _create_error(directory, "a Delta table with an invalid log") from None
    if any(addition.get("deletionVector") for addition in additions.values()):
        raise _create_error(directory, "a Delta table with deletion vectors")
    paths = [directory / name for name in sorted(additions)]
    if not paths or not all(PurePath(str(path)).is_relative_to(str(directory)) and path.is_file() for path in paths):
        raise _create_error(directory, "a Delta table whose current files are not in its directory")
    return paths


def _create_error(directory: Location, description: str) -> InputError:
    return InputError(
        f"{escape_control_characters(directory)} is {description}, which is not read, because its files may hold "
        "deleted rows; export the table's current rows to plain Parquet"
    )
