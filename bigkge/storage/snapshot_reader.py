"""Reading a snapshot: an export, or a checkpoint, which adds the optimizer state. docs/formats.md has the layout."""

from collections.abc import Collection
from functools import cached_property, partial

import numpy as np

from bigkge.config.training_config import TrainingConfig, load_stored_config
from bigkge.errors import CorruptDataError, InputError
from bigkge.storage.chunk_reader import METADATA_FILE, ChunkReader, get_chunk_indices
from bigkge.storage.snapshot_metadata import is_incomplete_upload, is_snapshot_replaced, read_group_metadata
from bigkge.utils.locations import Location

OPTIMIZER_STATE_ARRAYS = ("entity_state", "relation_state")  # only in a checkpoint
THRESHOLD_ARRAY = "relation_threshold"  # only in an export that `classify` has updated
LABEL_ARRAYS = {"entity": "entity_label", "relation": "relation_label"}  # only in an export that has labels


def get_format_version(config: TrainingConfig) -> int:
    """Return the earliest version that describes the arrays. Version 2 adds reciprocal and element-wise ones."""
    return 2 if config.reciprocal or config.has_elementwise_state else 1


def is_entity_array(name: str) -> bool:
    """Return whether the array has a row for each entity, and is therefore sharded across ranks."""
    return name.startswith("entity")


def is_snapshot(path: Location) -> bool:
    """Return whether `path` has the entries of an export or a checkpoint, which may be corrupt."""
    return (path / "entity_embedding").is_dir() and (path / "entity_degree").is_dir()


class Snapshot:
    """An open snapshot. Opening verifies the metadata and that every chunk exists; a read verifies its chunks."""

    def __init__(self, path: Location) -> None:
        self.path = path
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not (path / METADATA_FILE).exists() and not (path / "entity_embedding").exists():
            raise InputError(f"{path} is not a bigkge run or export in zarr")
        if is_incomplete_upload(path):
            raise CorruptDataError(f"{path} is incomplete: its upload is still running, or must be repeated")
        metadata_bytes, self.attributes = read_group_metadata(path)
        is_replaced = partial(is_snapshot_replaced, path, metadata_bytes, self.attributes["checksum"])
        self.arrays = {name: ChunkReader(path, name, is_replaced) for name in self.attributes["arrays"]}
        for array in self.arrays.values():
            array.check_chunks_exist()
        self.entity_count, self.dim = self.arrays["entity_embedding"].shape
        self.relation_count = self.arrays["relation"].row_count

    @cached_property
    def config(self) -> TrainingConfig:
        return load_stored_config(self.attributes["recipe"], str(self.path))

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the dataset that the model was trained on."""
        return self.attributes["fingerprint"]

    def read_array(self, name: str, rows: range | None = None) -> np.ndarray:
        return self.arrays[name].read_rows(rows)

    def verify_checksums(self, rows: range, skip: Collection[str] = ()) -> None:
        """Check every chunk of the relation arrays, and the chunks of the entity arrays that overlap `rows`."""
        for name, array in self.arrays.items():
            if name in skip:
                continue
            checked_rows = rows if is_entity_array(name) else range(array.row_count)
            for index in get_chunk_indices(checked_rows, array.chunk_row_count):
                array.read_chunk_bytes(index)
