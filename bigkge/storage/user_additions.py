"""What a user has added to an export: attributes, arrays, subgroups and files. A rewrite of the export keeps them."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bigkge.storage.chunk_reader import METADATA_FILE
from bigkge.storage.snapshot_metadata import BACKUP_FILE, RESERVED_ATTRIBUTES, encode_array_metadata, read_node_metadata
from bigkge.storage.snapshot_reader import OPTIMIZER_STATE_ARRAYS, THRESHOLD_ARRAY
from bigkge.utils.atomic_write import create_temporary_directory
from bigkge.utils.locations import Location, RemotePath

CHUNK_FILE_PATTERN = re.compile(r"c(\.\d+)+")


def copy_user_additions(source_path: Location, staging_path: Path, array_names: Collection[str]) -> dict[str, Any]:
    """Copy the additions from `source_path`, which may be corrupt, and return the user's attributes of the group.

    `staging_path` already has the metadata of bigkge's arrays, `array_names`.
    """
    if isinstance(source_path, RemotePath):
        with create_temporary_directory() as directory:
            _download_additions(source_path, directory, array_names)
            return copy_user_additions(directory, staging_path, array_names)
    omitted_names = (METADATA_FILE, THRESHOLD_ARRAY, *OPTIMIZER_STATE_ARRAYS)
    for entry in source_path.iterdir():
        if entry.name in array_names:
            _copy_array_additions(entry, staging_path / entry.name)
        elif entry.name not in omitted_names:
            _copy_entry(entry, staging_path / entry.name)
    return {name: value for name, value in _read_attributes(source_path).items() if name not in RESERVED_ATTRIBUTES}


def _download_additions(source_path: RemotePath, directory: Path, array_names: Collection[str]) -> None:
    """Download every object of an export except the chunks of bigkge's arrays."""
    for path in source_path.list_files():
        relative_path = path.key.relative_to(source_path.key)
        is_chunk = str(relative_path.parent) in array_names and CHUNK_FILE_PATTERN.fullmatch(path.name)
        # A key may contain `..`, which would lead out of `directory`.
        if not is_chunk and ".." not in relative_path.parts:
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (directory / relative_path).write_bytes(path.read_bytes())


def _copy_array_additions(array_path: Path, staged_array_path: Path) -> None:
    attributes = _read_attributes(array_path)
    if attributes:
        metadata = read_node_metadata(staged_array_path)
        (staged_array_path / METADATA_FILE).write_bytes(encode_array_metadata(metadata, attributes))
    for entry in array_path.glob("*"):
        if entry.name not in (METADATA_FILE, BACKUP_FILE.name) and not CHUNK_FILE_PATTERN.fullmatch(entry.name):
            _copy_entry(entry, staged_array_path / entry.name)


def _copy_entry(source: Path, destination: Path) -> None:
    if source.is_dir(follow_symlinks=False):
        shutil.copytree(source, destination, symlinks=True)
    else:
        shutil.copy2(source, destination, follow_symlinks=False)


def _read_attributes(node_path: Path) -> dict[str, Any]:
    attributes = read_node_metadata(node_path).get("attributes")
    return attributes if isinstance(attributes, dict) else {}
