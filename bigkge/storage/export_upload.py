"""Writing a zarr export to a bucket, which has no atomic rename.

The group's zarr.json is the commit record. The first request replaces it with a marker that no reader accepts, and the
last request writes it. An array's own zarr.json follows its chunks, since zarr reads a missing chunk as zeros.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from bigkge.storage.chunk_reader import METADATA_FILE, ChunkReader
from bigkge.storage.export_copy import ExportCopy
from bigkge.storage.snapshot_metadata import INCOMPLETE_UPLOAD_MARKER
from bigkge.utils.atomic_write import create_temporary_directory
from bigkge.utils.locations import RemotePath
from bigkge.utils.parallel import map_in_order

CONCURRENT_REQUEST_COUNT = 8  # more than the cores, since a request mostly waits


def upload_export(export_copy: ExportCopy, destination: RemotePath) -> None:
    """Replace everything below `destination`. The entity chunks are verified and sent without a local copy."""
    with create_temporary_directory() as staging_path:

        def upload_staged_file(path: Path) -> None:
            (destination / str(path.relative_to(staging_path))).upload_file(path)

        def upload_chunk(chunk: tuple[ChunkReader, int]) -> None:
            array, index = chunk
            chunk_path = array.get_chunk_path(index)
            (destination / chunk_path.parent.name / chunk_path.name).write_bytes(array.read_chunk_bytes(index).data)

        export_copy.write_arrays(staging_path)
        export_copy.write_metadata(staging_path)
        group_metadata_path = staging_path / METADATA_FILE
        staged_paths = [path for path in _list_files(staging_path) if path != group_metadata_path]
        arrays = [export_copy.source.arrays[name] for name in export_copy.sharded_array_names]

        (destination / METADATA_FILE).write_bytes(INCOMPLETE_UPLOAD_MARKER)
        _delete_members(destination)
        _run_requests(upload_chunk, [(array, index) for array in arrays for index in range(array.chunk_count)])
        _run_requests(upload_staged_file, [path for path in staged_paths if path.name != METADATA_FILE])
        _run_requests(upload_staged_file, [path for path in staged_paths if path.name == METADATA_FILE])
        upload_staged_file(group_metadata_path)


def _list_files(directory: Path) -> list[Path]:
    """A bucket has no symlinks, so those among the user's additions are followed."""
    return [path for path in directory.rglob("*", recurse_symlinks=True) if path.is_file()]


def _delete_members(destination: RemotePath) -> None:
    """Delete the objects of an earlier upload, except the marker. An array's metadata is deleted before its chunks."""
    paths = [path for path in destination.list_files() if path != destination / METADATA_FILE]
    _run_requests(RemotePath.unlink, [path for path in paths if path.name == METADATA_FILE])
    _run_requests(RemotePath.unlink, [path for path in paths if path.name != METADATA_FILE])


def _run_requests[Item](function: Callable[[Item], None], items: Iterable[Item]) -> None:
    list(map_in_order(function, items, CONCURRENT_REQUEST_COUNT))
