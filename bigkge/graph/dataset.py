"""Reading a prepared dataset. docs/data.md describes the format."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config.example_source import is_example_source
from bigkge.errors import InputError
from bigkge.graph.manifest import MANIFEST_FILE, read_manifest
from bigkge.graph.parquet_io import CheckedParquetReader
from bigkge.utils.arrays import to_numpy
from bigkge.utils.partitioning import ceil_div

DEFAULT_WINDOW_SIZE = 131_072  # a window is a row group of training triples; only the dataset's last may be shorter
WINDOWS_PER_FILE = 64
ROWS_PER_GROUP = 65_536  # the row group size of every other file
ENTITIES_FILE = "entities.parquet"
RELATIONS_FILE = "relations.parquet"
HELD_OUT_SPLITS = ("valid", "test")
CATEGORIES = ("1-to-1", "1-to-n", "n-to-1", "n-to-n")
ID_DTYPES = ("<i4", "<i4", "<i4")  # of head, relation and tail
WEIGHT_DTYPE = "<f4"


class WindowLocation(NamedTuple):
    file_name: str
    row_group: int
    triple_count: int


def get_train_file_name(file_index: int) -> str:
    return f"train/part-{file_index:05}.parquet"


def get_held_out_file_name(split: str) -> str:
    return f"{split}.parquet"


def get_lease_directory(dataset_path: Path) -> Path:
    """Return the hidden directory that exists beside a dataset while `prepare` builds it."""
    return dataset_path.with_name(f".{dataset_path.name}.preparing")


def locate_window(index: int, window_size: int, train_triple_count: int) -> WindowLocation:
    file_index, row_group = divmod(index, WINDOWS_PER_FILE)
    triple_count = min(window_size, train_triple_count - index * window_size)
    return WindowLocation(get_train_file_name(file_index), row_group, triple_count)


def is_dataset(path: Path) -> bool:
    """Return whether `prepare` wrote `path`. Two of three files suffice, so a corrupt dataset is recognised too."""
    file_names = (MANIFEST_FILE, ENTITIES_FILE, get_train_file_name(0))
    return sum((path / name).is_file() for name in file_names) >= 2


class Dataset:
    """Integer triples and their vocabularies. Every read verifies its checksums. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        if not is_dataset(self.path):
            if self.path.exists() or is_example_source(path):
                raise InputError(f"{path} is not a dataset; `bigkge prepare` makes one")
            raise InputError(f"{path} does not exist")
        self.format_version, self.manifest = read_manifest(self.path)
        self.has_weights = self.manifest.weights is not None
        self.fingerprint = self.manifest.fingerprint
        self.entity_count = self.manifest.entity_count
        self.relation_count = self.manifest.relation_count
        self.window_size = self.manifest.window_size
        self.window_count = ceil_div(self.count_triples("train"), self.window_size)
        self._readers = {
            name: CheckedParquetReader(self.path / name, checksums) for name, checksums in self.manifest.files.items()
        }

    @property
    def entities(self) -> int:
        """The public name of `entity_count`."""
        return self.entity_count

    def count_triples(self, split: str) -> int:
        """Return the number of triples that training or link prediction uses, or 0 for a missing split."""
        summary = self.manifest.splits.get(split)
        return summary.triple_count if summary else 0

    def has_negatives(self, split: str) -> bool:
        """Return whether the source labelled any row of `split` false."""
        return split in self.manifest.splits and self.manifest.splits[split].negative_count > 0

    def read_window(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the heads, relations and tails of window `index`, as new contiguous int32 arrays."""
        heads, relations, tails, *_ = self._read_window_columns(index)
        return heads, relations, tails

    def read_weighted_window(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the arrays of `read_window`, and the (n,) float32 weights, which are 1 unless `has_weights`."""
        heads, relations, tails, *weights = self._read_window_columns(index)
        return heads, relations, tails, weights[0] if weights else np.ones(len(heads), np.float32)

    def read_window_weights(self, index: int) -> np.ndarray:
        """Return the (n,) float32 weights of the triples of `read_window(index)`."""
        return self.read_weighted_window(index)[-1]

    def read_window_triples(self, index: int) -> np.ndarray:
        """Return window `index` as (n, 3) int32 triples."""
        return np.stack(self.read_window(index), axis=1)

    def read_training_triples(self) -> np.ndarray:
        """Return all training triples, (n, 3) int32."""
        return np.concatenate([self.read_window_triples(index) for index in range(self.window_count)])

    def read_triples(self, split: str) -> np.ndarray:
        """Return the (n, 3) int32 triples of valid or test that link prediction ranks: positive, and not in train."""
        if split not in self.manifest.splits:
            return np.empty((0, 3), np.int32)
        triples, table = self._read_held_out_split(split)
        is_ranked = ~to_numpy(table["in_train"])
        if self.manifest.splits[split].is_labelled:
            is_ranked &= to_numpy(table["label"])
        return triples[is_ranked]

    def read_labelled_triples(self, split: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return every triple of valid or test, (n, 3) int32, and the (n,) bool labels; None if it has no labels."""
        if split not in self.manifest.splits or not self.manifest.splits[split].is_labelled:
            return None
        triples, table = self._read_held_out_split(split)
        return triples, to_numpy(table["label"]).copy()

    def read_held_out_weights(self, split: str) -> np.ndarray:
        """Return the (n,) float32 weights of the rows of valid or test: 1, unless --holdout took them from train."""
        _, table = self._read_held_out_split(split)
        return to_numpy(table["weight"]) if "weight" in table.column_names else np.ones(len(table), np.float32)

    def entity_table(self, start: int, stop: int) -> pa.Table:
        """Return the columns `name` and `degree` of the entity ids in [start, stop)."""
        reader = self._readers[ENTITIES_FILE]
        stop = min(stop, self.entity_count)
        if start >= stop:
            return reader.read_table(row_groups=[])
        row_groups = range(start // ROWS_PER_GROUP, ceil_div(stop, ROWS_PER_GROUP))
        return reader.read_table(row_groups).slice(start % ROWS_PER_GROUP, stop - start)

    @cached_property
    def relation_table(self) -> pa.Table:
        """The columns `name`, `count`, `tph`, `hpt`, `head_probability` and `category`, with a row for each id."""
        return self._readers[RELATIONS_FILE].read_table()

    def iterate_names(self) -> Iterator[pa.ChunkedArray]:
        """Yield the names of the relations, then those of the entities in batches, in order of their ids."""
        yield self.relation_table["name"]
        for start in range(0, self.entity_count, ROWS_PER_GROUP):
            yield self.entity_table(start, start + ROWS_PER_GROUP)["name"]

    def has_padded_names(self) -> bool:
        """Return whether any name has leading or trailing white space."""
        return any(not names.equals(pc.utf8_trim_whitespace(names)) for names in self.iterate_names())

    def verify_checksums(self) -> None:
        """Check every byte of every file."""
        for reader in self._readers.values():
            reader.verify_checksums()

    def _read_window_columns(self, index: int) -> list[np.ndarray]:
        if not 0 <= index < self.window_count:
            raise IndexError(f"window index {index} is out of range for {self.window_count} windows")
        location = locate_window(int(index), self.window_size, self.count_triples("train"))
        dtypes = (*ID_DTYPES, WEIGHT_DTYPE) if self.has_weights else ID_DTYPES
        return self._readers[location.file_name].read_plain_columns(location.row_group, location.triple_count, dtypes)

    def _read_held_out_split(self, split: str) -> tuple[np.ndarray, pa.Table]:
        if split not in HELD_OUT_SPLITS:
            raise ValueError(f"split must be valid or test, not {split!r}; read_window reads the training triples")
        table = self._readers[get_held_out_file_name(split)].read_table()
        triples = np.stack([to_numpy(table[column]) for column in ("head", "relation", "tail")], axis=1)
        return triples, table


class DatasetSubset(Dataset):
    """The dataset at `path`, with the (n, 3) `triples` in place of its training triples.

    A triple has its weight in that dataset, or 1 if the dataset lacks it.
    """

    def __init__(self, path: Path, triples: np.ndarray) -> None:
        self._triples = triples
        super().__init__(path)

    @override
    def count_triples(self, split: str) -> int:
        return len(self._triples) if split == "train" else super().count_triples(split)

    @override
    def _read_window_columns(self, index: int) -> list[np.ndarray]:
        rows = slice(index * self.window_size, (index + 1) * self.window_size)
        columns = list(self._triples[rows].T.copy())
        return [*columns, self._weights[rows].copy()] if self.has_weights else columns

    @cached_property
    def _weights(self) -> np.ndarray:
        stored = Dataset(self.path)
        is_head = np.zeros(self.entity_count, bool)
        is_tail = np.zeros(self.entity_count, bool)
        is_head[self._triples[:, 0]] = True
        is_tail[self._triples[:, 2]] = True
        triple_blocks = [self._triples]
        weight_blocks = []
        for heads, relations, tails, weights in map(stored.read_weighted_window, range(stored.window_count)):
            indices = np.flatnonzero(is_head[heads] & is_tail[tails])
            triple_blocks.append(np.stack([heads[indices], relations[indices], tails[indices]], axis=1))
            weight_blocks.append(weights[indices])

        distinct_triples, inverse_indices = np.unique(np.concatenate(triple_blocks), axis=0, return_inverse=True)
        subset_indices, stored_indices = np.split(inverse_indices, [len(self._triples)])
        distinct_weights = np.ones(len(distinct_triples), np.float32)
        distinct_weights[stored_indices] = np.concatenate(weight_blocks)
        return distinct_weights[subset_indices]
