"""A snapshot's metadata and its verification, which permits the changes that zarr and xarray make for a user."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from bigkge.errors import CorruptDataError, InputError
from bigkge.storage.chunk_reader import METADATA_FILE
from bigkge.utils.locations import Location

SNAPSHOT_FORMAT_VERSION = 2  # the latest; every earlier version is read too
CHECKSUMMED_ATTRIBUTES = ("format_version", "model", "distance", "recipe", "fingerprint", "arrays", "progress")
RESERVED_ATTRIBUTES = (*CHECKSUMMED_ATTRIBUTES, "checksum", "has_backup")
GROUP_FIELDS = {"zarr_format": 3, "node_type": "group"}
CONSOLIDATED_FIELDS = {"kind": "inline", "must_understand": False}

# xarray's `to_zarr(mode="a")` replaces all of a group's attributes, so they have a backup. It is in an array's
# directory because zarr warns about an unknown file in a group's.
BACKUP_FILE = PurePosixPath("relation/group_attributes.json")
# The group's zarr.json during an upload. It is not JSON, so that zarr cannot open the group either.
INCOMPLETE_UPLOAD_MARKER = b"bigkge: the upload of this export has not finished\n"


def compute_checksum(path: Location, attributes: dict[str, Any]) -> int:
    """Return the CRC-32 of CHECKSUMMED_ATTRIBUTES and of every array's metadata, without the user's attributes.

    Every format version must use this definition, since it distinguishes a later version from a corrupt snapshot.
    """
    attribute_values = [attributes.get(name) for name in CHECKSUMMED_ATTRIBUTES]
    checksum = zlib.crc32(json.dumps(attribute_values, sort_keys=True).encode())
    for name in attributes["arrays"]:
        metadata_bytes = (path / name / METADATA_FILE).read_bytes()
        metadata = json.loads(metadata_bytes)
        if metadata["attributes"]:
            metadata_bytes = encode_array_metadata(metadata, attributes={})
        checksum = zlib.crc32(metadata_bytes, checksum)
    return checksum


def encode_array_metadata(metadata: dict[str, Any], attributes: dict[str, Any]) -> bytes:
    """Return the zarr.json that zarr writes for an array with these attributes."""
    return json.dumps(metadata | {"attributes": attributes}, indent=2).encode()


def read_node_metadata(path: Location) -> dict[str, Any]:
    """Return the zarr.json of an array or a group, or an empty dict if `path` has no valid one."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        metadata = json.loads((path / METADATA_FILE).read_bytes())
        if isinstance(metadata, dict):
            return metadata
    return {}


def build_group_metadata(path: Path, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the group's zarr.json, with the consolidated copy of its members' metadata that zarr and xarray read."""
    arrays = {name: read_node_metadata(path / name) for name in attributes["arrays"]}
    members = arrays | dict(_iterate_members(path, prefix=""))
    return GROUP_FIELDS | {
        "attributes": attributes,
        "consolidated_metadata": CONSOLIDATED_FIELDS | {"metadata": members},
    }


def write_group_metadata(path: Path, attributes: dict[str, Any], user_attributes: dict[str, Any]) -> None:
    attributes = dict(attributes)
    attributes["checksum"] = compute_checksum(path, attributes)
    (path / BACKUP_FILE).write_text(json.dumps(attributes))
    metadata = build_group_metadata(path, attributes | {"has_backup": True} | user_attributes)
    (path / METADATA_FILE).write_text(json.dumps(metadata, indent=2))


def read_group_metadata(path: Location) -> tuple[bytes, dict[str, Any]]:
    """Return the verified contents of the group's zarr.json, and the group's attributes."""
    try:
        metadata_bytes = (path / METADATA_FILE).read_bytes()
        metadata = json.loads(metadata_bytes)
        attributes = metadata["attributes"]
        if "format_version" not in attributes and "checksum" not in attributes:
            attributes = attributes | _read_backup(path)
        version = attributes["format_version"]
        is_valid = _has_valid_checksum(path, attributes)
        if is_valid and version <= SNAPSHOT_FORMAT_VERSION:
            is_backup_valid = "has_backup" not in attributes or _has_valid_checksum(path, _read_backup(path))
            is_valid = is_backup_valid and _is_group_consistent(path, metadata, attributes["arrays"])
    except (ValueError, KeyError, TypeError, RuntimeError, FileNotFoundError, NotADirectoryError) as error:
        raise CorruptDataError(f"{path} is corrupt: its metadata cannot be read ({type(error).__name__})") from error
    if not is_valid:
        raise CorruptDataError(f"{path} is corrupt: its metadata fails its checksum")
    if version > SNAPSHOT_FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this bigkge reads up to {SNAPSHOT_FORMAT_VERSION}: upgrade bigkge"
        )
    return metadata_bytes, attributes


def is_incomplete_upload(path: Location) -> bool:
    metadata_path = path / METADATA_FILE
    return metadata_path.is_file() and metadata_path.read_bytes() == INCOMPLETE_UPLOAD_MARKER


def is_snapshot_replaced(path: Location, metadata_bytes: bytes, checksum: int) -> bool:
    """Return whether `path` no longer has the model that was opened with this zarr.json and this checksum."""
    try:
        if (path / METADATA_FILE).read_bytes() == metadata_bytes:
            return False
        _, attributes = read_group_metadata(path)
    except FileNotFoundError, InputError:
        return True
    return attributes["checksum"] != checksum


def _read_backup(path: Location) -> dict[str, Any]:
    return json.loads((path / BACKUP_FILE).read_bytes())


def _has_valid_checksum(path: Location, attributes: dict[str, Any]) -> bool:
    return attributes["checksum"] == compute_checksum(path, attributes)


def _is_group_consistent(path: Location, metadata: dict[str, Any], array_names: list[str]) -> bool:
    """Return whether zarr would see the arrays as their own metadata describes them, apart from attributes."""
    if _omit_keys(metadata, "attributes", "consolidated_metadata") != GROUP_FIELDS:
        return False
    consolidated = metadata.get("consolidated_metadata")
    if consolidated is None:
        return True
    return _omit_keys(consolidated, "metadata") == CONSOLIDATED_FIELDS and all(
        _omit_keys(consolidated["metadata"][name], "attributes")
        == _omit_keys(read_node_metadata(path / name), "attributes")
        for name in array_names
    )


def _omit_keys(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: mapping[key] for key in mapping if key not in keys}


def _iterate_members(group_path: Path, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and metadata of every array and group below a group, in zarr's flat consolidated layout."""
    for path in sorted(group_path.iterdir()):
        metadata = read_node_metadata(path)
        name = prefix + path.name
        if metadata.get("node_type") == "array":
            yield name, metadata
        elif metadata.get("node_type") == "group":
            yield name, metadata | {"consolidated_metadata": CONSOLIDATED_FIELDS | {"metadata": {}}}
            yield from _iterate_members(path, f"{name}/")
