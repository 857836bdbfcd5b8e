"""Conversion between names and ids: by reading single chunks for a few names, and by a hash table for many."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.errors import InputError
from bigkge.readers.validation import strip_names
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import (
    TEXT,
    compute_offsets,
    create_string_array,
    dictionary_encode,
    get_byte_lengths,
    to_arrow,
    to_numpy,
)
from bigkge.utils.formatting import format_list, quote_value
from bigkge.utils.hashing import hash_names
from bigkge.utils.partitioning import ceil_div
lazy from bigkge.inference.compiled_name_table import CompiledNameTable

type Name = str | int | np.integer[Any] | pa.StringScalar  # an integer stands for its decimal text

UNKNOWN = -1
CACHED_CHUNK_COUNT = 4
MIN_NAMES_FOR_PA_ARRAY = 1 << 20  # `pa.array` is faster, but may import pandas, which dominates for fewer names
MIN_NAMES_FOR_COMPILED_TABLE = 1 << 21
MIN_REPEATS = 8  # where names occur this often on average, as relations do, only the distinct ones are looked up

SUGGESTION_COUNT = 3
MAX_COMPARED_NAMES = 2000  # difflib is slow
MAX_COMPARED_CHARACTERS = 200  # difflib is quadratic in the length of a name
SUBSTRING_COUNT = 6
SUBSTRING_MATCH_BONUS = 1000  # outweighs any difference in length


class _SortedHashTable:
    """The hashes of a vocabulary in ascending order, with the start of each of as many equal ranges of hashes."""

    def __init__(self, vocabulary: pa.Array) -> None:
        hashes = hash_names(vocabulary)
        bucket_sizes = np.bincount(_compute_buckets(hashes, len(hashes)), minlength=len(hashes))
        self._vocabulary = vocabulary
        self._ids = np.argsort(hashes, kind="stable").astype(np.int32)
        self._sorted_hashes = hashes[self._ids]
        self._bucket_starts = compute_offsets(bucket_sizes)[:-1].astype(np.int32)

    def lookup_ids(self, names: pa.Array) -> np.ndarray:
        ids = np.full(len(names), UNKNOWN)
        pending_indices = np.arange(len(names))
        hashes = hash_names(names)
        slots = self._bucket_starts.take(_compute_buckets(hashes, len(self._bucket_starts)))
        while len(pending_indices):
            slot_hashes = self._sorted_hashes.take(slots, mode="clip")
            hash_matches = np.flatnonzero(slot_hashes == hashes)
            candidate_ids = self._ids.take(slots[hash_matches], mode="clip")
            candidate_names = self._vocabulary.take(to_arrow(candidate_ids))
            is_equal = to_numpy(pc.equal(candidate_names, names.take(to_arrow(pending_indices[hash_matches]))))
            name_matches = hash_matches[is_equal]
            ids[pending_indices[name_matches]] = candidate_ids[is_equal]

            # Probing continues past an equal hash, since two names may share one.
            is_pending = (slot_hashes <= hashes) & (slots < len(self._sorted_hashes) - 1)
            is_pending[name_matches] = False
            pending_indices = pending_indices[is_pending]
            hashes = hashes[is_pending]
            slots = slots[is_pending] + 1
        return ids


class NameIndex:
    """The names of a snapshot's entities or relations. `kind` is "entity" or "relation"."""

    def __init__(self, snapshot: Snapshot, kind: str) -> None:
        self.kind = kind
        self._reader = snapshot.arrays[kind]
        self._read_cached_chunk = lru_cache(CACHED_CHUNK_COUNT)(self._reader.read_string_chunk)
        self._hash_table: _SortedHashTable | CompiledNameTable | None = None

    @cached_property
    def all_names(self) -> pa.Array:
        is_large = self._reader.row_count >= MIN_NAMES_FOR_PA_ARRAY
        convert_chunk = partial(pa.array, type=TEXT) if is_large else create_string_array
        chunks = map(self._reader.read_string_chunk, range(self._reader.chunk_count))
        return pa.concat_arrays([convert_chunk(chunk) for chunk in chunks])

    @cached_property
    def has_padded_names(self) -> bool:
        """Whether a name has leading or trailing white space."""
        return not strip_names(self.all_names).equals(self.all_names)

    def get_names(self, ids: np.ndarray) -> pa.Array:
        is_loaded = "all_names" in vars(self)
        if not is_loaded:
            unique_ids, indices = np.unique(ids, return_inverse=True)
            if 2 * len(unique_ids) <= self._reader.chunk_count:
                names = create_string_array([self._reader.read_string(row) for row in unique_ids.tolist()])
                return names.take(to_arrow(indices))
        return self.all_names.take(to_arrow(ids))

    def convert_name(self, value: object) -> str:
        """Return a caller's `value` as text. Raise InputError unless it is a `Name`."""
        if not _has_name_type(value):
            raise InputError(
                f"names are text or integers, but the {self.kind} {reprlib.repr(value)} has the type "
                f"{type(value).__name__}"
            )
        return str(value)

    def lookup_id(self, value: object) -> int:
        """Return the id of the name `value`. The error for an unknown name suggests similar ones."""
        name = self.convert_name(value)
        name_id = UNKNOWN
        if _is_valid_name(name):
            if self._hash_table is None:
                name_id = self._probe_by_hash(name)
            if name_id == UNKNOWN:
                name_id = int(self.lookup_ids(create_string_array([name]))[0])
        if name_id == UNKNOWN:
            raise InputError(self.describe_unknown(replace_surrogates(name)))
        return name_id

    def lookup_ids(self, names: pa.Array) -> np.ndarray:
        """Return the id of each of the non-empty `names`, or UNKNOWN."""
        if len(names) < MIN_REPEATS * self._reader.row_count:
            return self.build_index().lookup_ids(names)
        unique_names, indices = dictionary_encode(names)
        return self.build_index().lookup_ids(unique_names)[indices]

    def lookup_unchecked_values(self, values: Sequence[object]) -> np.ndarray:
        """Like `lookup_ids`, for a caller's Python values. A value that cannot be a name is UNKNOWN."""
        valid_indices = [index for index, value in enumerate(values) if _is_valid_name(value)]
        ids = np.full(len(values), UNKNOWN)
        if valid_indices:
            ids[valid_indices] = self.lookup_ids(create_string_array([str(values[index]) for index in valid_indices]))
        return ids

    def describe_unknown(self, name: str) -> str:
        return f"unknown {self.kind} {quote_value(name)}; the nearest are {format_list(self._suggest_names(name))}"

    def build_index(self) -> _SortedHashTable | CompiledNameTable:
        """Build the hash table unless it exists. Call this before starting threads, or each would build its own."""
        if self._hash_table is None:
            names = self.all_names
            pa.default_memory_pool().release_unused()  # the chunks from which `all_names` was concatenated
            is_large = len(names) >= MIN_NAMES_FOR_COMPILED_TABLE
            self._hash_table = CompiledNameTable(names) if is_large else _SortedHashTable(names)
        return self._hash_table

    def _probe_by_hash(self, name: str) -> int:
        """`prepare` sorts n entities by hash, so an id is within a few sqrt(n) of n * hash / 2^64."""
        name_count = self._reader.row_count
        chunk_row_count = self._reader.chunk_row_count
        expected_id = int(hash_names(create_string_array([name]))[0]) * name_count >> 64
        radius = 3 * int(name_count**0.5)
        first_chunk = max(0, expected_id - radius) // chunk_row_count
        last_chunk = min(name_count - 1, expected_id + radius) // chunk_row_count
        for chunk_index in range(first_chunk, last_chunk + 1):
            chunk = self._read_cached_chunk(chunk_index)
            if name in chunk:
                return chunk_index * chunk_row_count + chunk.index(name)
        return UNKNOWN

    def _suggest_names(self, name: str) -> list[str]:
        """Return the known names that are most similar to `name` by difflib's ratio, ignoring case."""
        name = name[:MAX_COMPARED_CHARACTERS].lower()
        matcher = difflib.SequenceMatcher(b=name, autojunk=False)

        def compute_similarity(candidate: str) -> float:
            matcher.set_seq1(candidate[:MAX_COMPARED_CHARACTERS].lower())
            return matcher.ratio()

        candidates = _shortlist_by_substrings(self.all_names, name).to_pylist()
        return sorted(candidates, key=compute_similarity, reverse=True)[:SUGGESTION_COUNT]


def _shortlist_by_substrings(candidates: pa.Array, name: str) -> pa.Array:
    """Return the MAX_COMPARED_NAMES candidates that contain the most substrings of the lower-case `name`."""
    if len(candidates) <= MAX_COMPARED_NAMES:
        return candidates
    length_differences = np.abs(get_byte_lengths(candidates) - len(name.encode()))
    costs = length_differences.clip(max=SUBSTRING_MATCH_BONUS - 1).astype(np.int16)
    lower_case_candidates = pc.utf8_lower(candidates)
    substring_length = max(2, ceil_div(len(name), SUBSTRING_COUNT))
    for start in range(0, len(name), substring_length):
        is_match = pc.match_substring(lower_case_candidates, name[start : start + substring_length])
        costs[to_numpy(is_match)] -= SUBSTRING_MATCH_BONUS
    return candidates.take(to_arrow(np.argsort(costs, kind="stable")[:MAX_COMPARED_NAMES]))


def is_name_collection(value: object) -> bool:
    """Return whether `value` is a list, an array, a series or another iterable, but not text, a mapping or a table."""
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return is_iterable and getattr(value, "ndim", 1) > 0 and not hasattr(value, "columns")


def list_names(values: Any, parameter_name: str) -> list[Any]:
    """Return the elements of a collection of names as Python values, without validating them."""
    if not is_name_collection(values):
        raise InputError(f"{parameter_name} must be a collection of names, not a {type(values).__name__}")
    return values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else list(values)


def _has_name_type(value: object) -> bool:
    if isinstance(value, str | int | np.integer):
        return not isinstance(value, bool)
    return isinstance(value, pa.StringScalar) and value.is_valid  # an element of `TrainedModel.entities` or a result


def _is_valid_name(value: object) -> bool:
    return _has_name_type(value) and str(value) != "" and replace_surrogates(str(value)) == str(value)


def replace_surrogates(name: str) -> str:
    """Command-line bytes that are not UTF-8 arrive as surrogates."""
    return name.encode(errors="replace").decode()


def _compute_buckets(hashes: np.ndarray, bucket_count: int) -> np.ndarray:
    """Return the index of each hash among `bucket_count` equal ranges of uint64."""
    return ((hashes >> 32) * bucket_count >> 32).view(np.int64)
