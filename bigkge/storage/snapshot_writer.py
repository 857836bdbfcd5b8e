"""Writing a snapshot. Each rank writes its own chunks into a staging directory, which rank 0 then commits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bigkge.errors import InputError, PeerLostError
from bigkge.storage.array_writer import (
    NamedArrays,
    NamedAxes,
    copy_chunk,
    create_array,
    open_array,
    write_relation_arrays,
)
from bigkge.storage.chunk_reader import get_chunk_file_name, get_chunk_indices
from bigkge.storage.export_copy import ExportCopy
from bigkge.storage.labels import Labels
from bigkge.storage.snapshot_metadata import write_group_metadata
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import to_numpy
from bigkge.utils.atomic_write import atomic_path, fsync_path
from bigkge.utils.locations import Location
from bigkge.utils.memory import release_free_memory
from bigkge.utils.partitioning import get_chunk_row_count, get_shard_range, split_range, to_slice
lazy from bigkge.distributed.context import DistributedContext

VOCABULARY_ARRAYS = ("entity", "entity_degree")


@dataclass(frozen=True, kw_only=True)
class SnapshotContents:
    """What one rank writes. The two functions are called only for rows of its shard, and for an empty range.

    read_vocabulary: returns the columns `name` and `degree` of the entities in [start, stop).
    read_entity_arrays: returns the given rows of the other entity arrays.
    relation_axes: the axis names of those relation arrays whose axes are not (relation,) or (relation, dim).
    """

    attributes: dict[str, Any]
    entity_count: int
    read_vocabulary: Callable[[int, int], pa.Table]
    read_entity_arrays: Callable[[range], NamedArrays]
    relation_arrays: NamedArrays
    relation_axes: NamedAxes


def write_snapshot(
    context: DistributedContext, path: Path, contents: SnapshotContents, previous_path: Path | None = None
) -> None:
    """Write or replace the snapshot `path`. Every rank must call this.

    If `previous_path` is a snapshot of the same dataset, its valid chunks of entity names and degrees are copied,
    which gives the same bytes as encoding them again.
    """
    shard_range = get_shard_range(contents.entity_count, context.rank, context.world_size)
    chunk_row_count = get_chunk_row_count(contents.entity_count)
    no_rows = shard_range[:0]
    prototypes = _read_vocabulary_arrays(contents, no_rows) | contents.read_entity_arrays(no_rows)
    attributes = contents.attributes | {"arrays": [*prototypes, *contents.relation_arrays]}
    previous = _open_matching_snapshot(previous_path, contents)
    write_metadata = partial(write_group_metadata, attributes=attributes, user_attributes={})

    with _stage_snapshot(context, path, write_metadata, replace=True) as staging_path:
        if context.rank == 0:
            for name, prototype in prototypes.items():
                axes = ("entity", "dim")[: prototype.ndim]
                create_array(staging_path / name, contents.entity_count, chunk_row_count, prototype, axes)
            write_relation_arrays(staging_path, contents.relation_arrays, contents.relation_axes)
        context.barrier()
        arrays = {name: open_array(staging_path / name) for name in prototypes}

        def write_rows(rows: range) -> None:
            row_arrays = contents.read_entity_arrays(rows)
            if not (previous and _try_copy_vocabulary(previous, staging_path, rows)):
                row_arrays = _read_vocabulary_arrays(contents, rows) | row_arrays
            for name, values in row_arrays.items():
                arrays[name][to_slice(rows)] = values
                for index in get_chunk_indices(rows, chunk_row_count):
                    # Only the host that wrote a file can flush it.
                    fsync_path(staging_path / name / get_chunk_file_name(values.ndim, index))

        list(context.map_on_threads(write_rows, split_range(shard_range, chunk_row_count)))
    release_free_memory()


def write_export(
    context: DistributedContext,
    source: Snapshot,
    path: Path,
    replace: bool = True,
    extra_relation_arrays: NamedArrays | None = None,
    additions_path: Location | None = None,
    labels: Labels | None = None,
) -> None:
    """Copy `source` to `path` without its optimizer state, verifying every chunk. Every rank must call this.

    With `replace`, an existing snapshot at `path` is replaced. The user's additions are copied from the export
    `additions_path`, by default the replaced one. Rank 0's `labels` replace those of `source`.
    """
    export_copy = ExportCopy(source, additions_path or path, labels, extra_relation_arrays or {})
    with _stage_snapshot(context, path, export_copy.write_metadata, replace) as staging_path:
        if context.rank == 0:
            export_copy.write_arrays(staging_path)
        context.barrier()

        def copy_entity_chunks(index: int) -> None:
            for name in export_copy.sharded_array_names:
                copy_chunk(source, staging_path, name, index)

        shard_range = get_shard_range(source.entity_count, context.rank, context.world_size)
        chunk_indices = get_chunk_indices(shard_range, get_chunk_row_count(source.entity_count))
        list(context.map_on_threads(copy_entity_chunks, chunk_indices))


@contextmanager
def _stage_snapshot(
    context: DistributedContext, path: Path, write_metadata: Callable[[Path], None], replace: bool
) -> Iterator[Path]:
    """Yield a directory for all ranks to fill with arrays. Then call `write_metadata` on it, and commit it."""
    try:
        with ExitStack() as stack:
            staging_name = context.run_on_rank_zero(lambda: stack.enter_context(atomic_path(path, replace)).name)
            staging_path = path.with_name(staging_name)
            yield staging_path
            context.barrier()
            if context.rank == 0:
                write_metadata(staging_path)
                # Older checkpoints are deleted once this one is committed, so first check that no chunk is missing.
                Snapshot(staging_path)
    except PeerLostError:
        raise
    except OSError as error:
        if error.errno is None:  # an error of object storage, which names its URL
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    context.barrier()


def _read_vocabulary_arrays(contents: SnapshotContents, rows: range) -> NamedArrays:
    table = contents.read_vocabulary(rows.start, rows.stop)
    # Arrow's own conversion would import pandas, where that is installed.
    return {"entity": np.array(table["name"].to_pylist(), object), "entity_degree": to_numpy(table["degree"])}


def _open_matching_snapshot(path: Path | None, contents: SnapshotContents) -> Snapshot | None:
    """Return the snapshot at `path`, or None unless it opens and has the dataset fingerprint of `contents`."""
    if path is None:
        return None
    try:
        snapshot = Snapshot(path)
    except InputError:
        return None
    return snapshot if snapshot.fingerprint == contents.attributes["fingerprint"] else None


def _try_copy_vocabulary(source: Snapshot, staging_path: Path, rows: range) -> bool:
    """Copy the chunks of names and degrees that overlap `rows`. Return False if one of them is invalid."""
    try:
        for name in VOCABULARY_ARRAYS:
            for index in get_chunk_indices(rows, source.arrays[name].chunk_row_count):
                copy_chunk(source, staging_path, name, index)
    except InputError:
        return False
    return True
