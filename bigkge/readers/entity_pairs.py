"""Pairs of entity names: reading them, and testing membership in a set of them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config.read_options import ReadOptions
from bigkge.readers.schema import EXCLUDED_PAIR_SCHEMA, PAIR_SCHEMA
from bigkge.readers.sources import read_records
from bigkge.utils.arrays import TEXT, combine_chunks, create_string_array, to_arrow, to_numpy
from bigkge.utils.hashing import hash_names
from bigkge.utils.locations import Location


def read_pairs(path: Location, options: ReadOptions) -> pa.Table:
    return read_records(path, PAIR_SCHEMA, options)


def read_excluded_pairs(path: Location, options: ReadOptions) -> pa.Table:
    """--header describes the source. Applied to this file, it could discard a pair, whose triples would then leak."""
    return read_records(path, EXCLUDED_PAIR_SCHEMA, replace(options, header=None))


class EntityPairSet:
    """A set of unordered pairs. It is indexed once, whereas a join would rebuild its hash table for each batch."""

    def __init__(self, pairs: pa.Table) -> None:
        forward_keys = _encode_pair_keys(pairs["head"], pairs["tail"])
        reverse_keys = _encode_pair_keys(pairs["tail"], pairs["head"])
        keys = pa.concat_arrays([forward_keys, reverse_keys])
        hashes = hash_names(keys)
        order = np.argsort(hashes)
        self._sorted_hashes = hashes[order]
        self._sorted_keys = keys.take(to_arrow(order))

    def contains_pairs(self, heads: pa.Array, tails: pa.Array) -> np.ndarray:
        """Return whether each (head, tail) is in the set, in either direction."""
        keys = _encode_pair_keys(heads, tails)
        indices = np.searchsorted(self._sorted_hashes, hash_names(keys)) % len(self._sorted_hashes)
        return to_numpy(pc.equal(keys, self._sorted_keys.take(to_arrow(indices))))


def _encode_pair_keys(heads: pa.Array | pa.ChunkedArray, tails: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one string for each pair. It starts with the head's length, since a name may contain the separator."""
    head_lengths = pc.binary_length(heads).cast(TEXT)
    separator = create_string_array([" "])[0]
    return combine_chunks(pc.binary_join_element_wise(head_lengths, heads, tails, separator))
