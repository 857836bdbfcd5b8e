"""The names of a snapshot, and which of them were trained."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from bigkge.inference.name_index import UNKNOWN, NameIndex
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import combine_chunks
from bigkge.utils.formatting import quote_value

TRIPLE_COUNT_ARRAYS = {"entity": "entity_degree", "relation": "relation_count"}
PACKAGE_PREFIX = f"{Path(__file__).parents[1]}/"  # a warning names the first caller outside the package


class SnapshotVocabulary(NameIndex):
    """A name is trained if it occurs in a training triple. The others still have their initial embeddings."""

    def __init__(self, snapshot: Snapshot, kind: str) -> None:
        super().__init__(snapshot, kind)
        self._triple_counts = snapshot.arrays[TRIPLE_COUNT_ARRAYS[kind]]

    @cached_property
    def trained_mask(self) -> np.ndarray:
        chunks = map(self._triple_counts.read_numeric_chunk, range(self._triple_counts.chunk_count))
        return np.concatenate([chunk > 0 for chunk in chunks])

    def lookup_trained_ids(self, names: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the id of each name, or UNKNOWN if it is unknown or untrained."""
        ids = self.lookup_ids(combine_chunks(names))
        return np.where(self.trained_mask[ids], ids, UNKNOWN)

    def resolve_name(self, name: object) -> int:
        """Like `lookup_id`, with a warning if the name is untrained. It reads only one chunk of the counts."""
        name_id = self.lookup_id(name)
        if not self._triple_counts.gather_rows(np.array([name_id]))[0]:
            quoted_name = quote_value(str(name))
            message = f"the {self.kind} {quoted_name} is in no training triple, so its embedding is untrained"
            warnings.warn(message, skip_file_prefixes=(PACKAGE_PREFIX,), stacklevel=2)
        return name_id

    def resolve_names(self, names: Sequence[object]) -> np.ndarray:
        """Like `resolve_name` for each of `names`, but with a warning for the first untrained one only."""
        ids = self.lookup_unchecked_values(names)
        for is_invalid in (ids == UNKNOWN, ~self.trained_mask[ids]):
            if is_invalid.any():
                self.resolve_name(names[is_invalid.argmax()])
        return ids
