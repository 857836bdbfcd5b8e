"""The part of a zarr export that one process writes: everything except the chunks of the entity arrays."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bigkge.storage.array_writer import NamedArrays, create_array, open_array, write_relation_arrays
from bigkge.storage.chunk_reader import METADATA_FILE
from bigkge.storage.labels import Labels, read_snapshot_labels
from bigkge.storage.snapshot_metadata import CHECKSUMMED_ATTRIBUTES, write_group_metadata
from bigkge.storage.snapshot_reader import LABEL_ARRAYS, OPTIMIZER_STATE_ARRAYS, Snapshot, is_entity_array
from bigkge.storage.user_additions import copy_user_additions
from bigkge.utils.locations import Location


@dataclass
class ExportCopy:
    """A copy of `source` without its optimizer state.

    additions_path: the export whose user's additions are kept, if it exists.
    labels: unless empty, they replace the labels of `source`.
    """

    source: Snapshot
    additions_path: Location
    labels: Labels | None = None
    extra_relation_arrays: NamedArrays = field(default_factory=dict)
    _array_names: list[str] = field(default_factory=list, init=False)

    @property
    def sharded_array_names(self) -> list[str]:
        """The arrays whose chunks the caller copies from `source`."""
        return [name for name in self._list_model_arrays() if is_entity_array(name)]

    def write_arrays(self, staging_path: Path) -> None:
        """Write the metadata of the sharded arrays, and all of the other arrays."""
        for name in self.sharded_array_names:
            (staging_path / name).mkdir(parents=True)
            (staging_path / name / METADATA_FILE).write_bytes((self.source.path / name / METADATA_FILE).read_bytes())
        relation_names = [name for name in self._list_model_arrays() if not is_entity_array(name)]
        relation_arrays = {name: self.source.read_array(name) for name in relation_names} | self.extra_relation_arrays
        relation_axes = {name: self.source.arrays[name].axes for name in relation_names}
        write_relation_arrays(staging_path, relation_arrays, relation_axes)
        self._array_names = [*self.sharded_array_names, *relation_arrays]

        labels = self.labels or read_snapshot_labels(self.source)
        if labels:
            for kind, name in LABEL_ARRAYS.items():
                self._write_label_array(staging_path / name, labels, kind)
                self._array_names.append(name)

    def write_metadata(self, staging_path: Path) -> None:
        """Add the user's additions and the group's metadata, after `write_arrays`."""
        user_attributes = {}
        if self.additions_path.is_dir():
            user_attributes = copy_user_additions(self.additions_path, staging_path, self._array_names)
        attributes = {name: self.source.attributes[name] for name in CHECKSUMMED_ATTRIBUTES}
        write_group_metadata(staging_path, attributes | {"arrays": self._array_names}, user_attributes)

    def _list_model_arrays(self) -> list[str]:
        return [name for name in self.source.arrays if name not in (*OPTIMIZER_STATE_ARRAYS, *LABEL_ARRAYS.values())]

    def _write_label_array(self, path: Path, labels: Labels, kind: str) -> None:
        names = self.source.arrays[kind]
        create_array(path, names.row_count, names.chunk_row_count, np.empty(0, object), names.axes)
        array = open_array(path)
        for index in range(names.chunk_count):
            array.blocks[index] = np.array(labels.lookup_stored_labels(self.source, kind, index).to_pylist(), object)
