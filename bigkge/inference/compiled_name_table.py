"""The hash table of a large vocabulary. It is built in less time than one in numpy, even with numba's import."""

import numpy as np
import pyarrow as pa

from bigkge.kernels.cpu.name_table import EMPTY_SLOT, Names, compute_home_slots, find_ids, insert_ids
from bigkge.utils.arrays import get_string_buffers

SLOTS_PER_NAME = 3
MAX_SLOT_COUNT = 1 << 32


class CompiledNameTable:
    def __init__(self, vocabulary: pa.Array) -> None:
        self._vocabulary = _get_buffers(vocabulary)
        self._table = np.full(min(SLOTS_PER_NAME * len(vocabulary), MAX_SLOT_COUNT), EMPTY_SLOT, np.int32)
        insert_ids(self._table, self._compute_home_slots(self._vocabulary))

    def lookup_ids(self, names: pa.Array) -> np.ndarray:
        """Return the index of each of `names` in the vocabulary, or -1."""
        buffers = _get_buffers(names)
        ids = np.empty(len(names), np.int64)
        find_ids(self._table, self._vocabulary, buffers, self._compute_home_slots(buffers), ids)
        return ids

    def _compute_home_slots(self, names: Names) -> np.ndarray:
        slots = np.empty(len(names.offsets) - 1, np.int64)
        compute_home_slots(names, len(self._table), slots)
        return slots


def _get_buffers(names: pa.Array) -> Names:
    offsets, data = get_string_buffers(names)
    data.flags.writeable = False  # numba would compile once more for a writable array
    return Names(offsets, data)
