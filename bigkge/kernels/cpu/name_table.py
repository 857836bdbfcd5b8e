"""A hash table of names with linear probing, for vocabularies that are too large for the CPU's caches."""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.cpu.jit import jit_inline, jit_kernel
from bigkge.kernels.cpu.simd import offset_pointer, prefetch

EMPTY_SLOT = -1
PREFETCH_DISTANCE = 8  # in names, between two dependent loads
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
HALF_WORD_BITS = np.uint64(32)


class Names(NamedTuple):
    offsets: np.ndarray  # (n + 1,): name i is data[offsets[i] : offsets[i + 1]]
    data: np.ndarray  # UTF-8 bytes


@jit_kernel
def compute_home_slots(names: Names, slot_count: int, slots: np.ndarray) -> None:
    """Set `slots` (n,) to the first slot of each name's probe sequence, with `slot_count` at most 2^32."""
    for i in range(len(slots)):
        state = HASH_MULTIPLIER
        for k in range(names.offsets[i], names.offsets[i + 1]):
            state = (state ^ (state >> HALF_WORD_BITS) ^ np.uint64(names.data[k])) * HASH_MULTIPLIER
        state = (state ^ (state >> HALF_WORD_BITS)) * HASH_MULTIPLIER
        slots[i] = ((state >> HALF_WORD_BITS) * np.uint64(slot_count)) >> HALF_WORD_BITS


@jit_inline
def _get_upcoming_slot(slots: np.ndarray, index: int, distance: int) -> int:
    return slots[min(index + distance, len(slots) - 1)]


@jit_inline
def _get_next_slot(table: np.ndarray, slot: int) -> int:
    return slot + 1 if slot + 1 < len(table) else 0


@jit_kernel
def insert_ids(table: np.ndarray, home_slots: np.ndarray) -> None:
    """Insert the ids 0 to n - 1, which have the (n,) `home_slots`, into an empty `table` of more than n slots."""
    for name_id in range(len(home_slots)):
        prefetch(offset_pointer(table, 0), _get_upcoming_slot(home_slots, name_id, 2 * PREFETCH_DISTANCE))
        slot = home_slots[name_id]
        while table[slot] != EMPTY_SLOT:
            slot = _get_next_slot(table, slot)
        table[slot] = name_id


@jit_inline
def _are_names_equal(left: Names, left_index: int, right: Names, right_index: int) -> bool:
    left_start = left.offsets[left_index]
    right_start = right.offsets[right_index]
    length = left.offsets[left_index + 1] - left_start
    if length != right.offsets[right_index + 1] - right_start:
        return False
    k = 0
    while k < length and left.data[left_start + k] == right.data[right_start + k]:
        k += 1
    return k == length


@jit_kernel
def find_ids(table: np.ndarray, vocabulary: Names, names: Names, home_slots: np.ndarray, ids: np.ndarray) -> None:
    """Set `ids` (n,) to the id of each of `names` in `vocabulary`, or to EMPTY_SLOT."""
    for i in range(len(ids)):
        # A lookup reads a slot, then an offset, then a name, and each is a cache miss.
        prefetch(offset_pointer(table, 0), _get_upcoming_slot(home_slots, i, 3 * PREFETCH_DISTANCE))
        later_id = max(0, table[_get_upcoming_slot(home_slots, i, 2 * PREFETCH_DISTANCE)])
        prefetch(offset_pointer(vocabulary.offsets, 0), later_id)
        sooner_id = max(0, table[_get_upcoming_slot(home_slots, i, PREFETCH_DISTANCE)])
        prefetch(offset_pointer(vocabulary.data, 0), vocabulary.offsets[sooner_id])

        slot = home_slots[i]
        while table[slot] != EMPTY_SLOT and not _are_names_equal(vocabulary, table[slot], names, i):
            slot = _get_next_slot(table, slot)
        ids[i] = table[slot]
