"""Listing the data files in a directory or an archive."""

import re

from bigkge.readers.archives import mount_archive
from bigkge.readers.table_formats import is_delta_table, list_delta_files, reject_unsupported_table
from bigkge.utils.locations import Location

DOCUMENTATION_PATTERN = re.compile(
    r"(?:readme|licen[cs]e|citation|changelog)(?:\.(?:txt|rst|cff))?|.*\.md|dataset_infos?\.json", re.IGNORECASE
)


def list_visible_entries(directory: Location) -> list[Location]:
    """Return the sorted entries, without hidden files and Spark's marker files, such as _SUCCESS."""
    return sorted((entry for entry in directory.iterdir() if not entry.name.startswith((".", "_"))), key=str)


def list_data_entries(directory: Location) -> list[Location]:
    """Return the visible entries, without documentation such as README.md."""
    return [entry for entry in list_visible_entries(directory) if not DOCUMENTATION_PATTERN.fullmatch(entry.name)]


def list_files_recursively(path: Location) -> list[Location]:
    """Return `path`, or the data files below it. An archive counts as a directory."""
    path = mount_archive(path)
    if not path.is_dir():
        return [path]
    if is_delta_table(path):
        return list_delta_files(path)
    reject_unsupported_table(path)
    return [file_path for entry in list_data_entries(path) for file_path in list_files_recursively(entry)]
