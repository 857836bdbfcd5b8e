"""The hashes that give entities and triples a pseudo-random order, independent of their order in the input.

Correctness never depends on a hash being unique: callers compare the names or triples themselves.
"""

import numpy as np
import pyarrow as pa

from bigkge.utils.arrays import compute_offsets, get_string_buffers

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
WORD_BYTES = 8
LOW_BYTE_MASKS = np.array([(1 << 8 * byte_count) - 1 for byte_count in range(WORD_BYTES + 1)], np.uint64)
NAMES_PER_BATCH = 1 << 14  # keeps the temporaries in cache, which makes hashing several times as fast


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a bijection of uint64, in place."""
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def hash_names(names: pa.Array) -> np.ndarray:
    """Return the uint64 hashes of non-empty names.

    With w[i] the name's little-endian 8-byte words, the last padded with zeros, and n[i] the byte count from w[i] on:

        hash = mix_bits(sum of mix_bits(w[i] + GOLDEN_RATIO * n[i]))
    """
    offsets, data = get_string_buffers(names)
    padded_data = np.concatenate([data, np.zeros(WORD_BYTES, np.uint8)])
    words_by_offset = np.ndarray(len(data) + 1, "<u8", padded_data, strides=(1,))
    hashes = np.empty(len(names), np.uint64)
    for start in range(0, len(names), NAMES_PER_BATCH):
        stop = start + NAMES_PER_BATCH
        hashes[start:stop] = _hash_batch(words_by_offset, offsets[start : stop + 1])
    return hashes


def _hash_batch(words_by_offset: np.ndarray, name_offsets: np.ndarray) -> np.ndarray:
    """Hash the n names between n + 1 byte offsets. `words_by_offset[i]` is the 8-byte word that starts at byte i."""
    word_counts = (np.diff(name_offsets) + WORD_BYTES - 1) >> 3
    first_words = compute_offsets(word_counts)
    name_indices = np.repeat(np.arange(len(word_counts)), word_counts)

    byte_offsets = (name_offsets - WORD_BYTES * first_words)[name_indices]
    byte_offsets += np.arange(0, WORD_BYTES * first_words[-1], WORD_BYTES)
    remaining_bytes = name_offsets[1:][name_indices] - byte_offsets
    words = words_by_offset[byte_offsets] & LOW_BYTE_MASKS[np.minimum(remaining_bytes, WORD_BYTES)]
    words += remaining_bytes.view(np.uint64) * GOLDEN_RATIO

    prefix_sums = np.cumsum(mix_bits(words))[first_words[1:] - 1]
    return mix_bits(np.diff(prefix_sums, prepend=np.uint64(0)))


def hash_triples(triples: np.ndarray, seed: int) -> np.ndarray:
    """Return the uint64 hashes of (n, 3) int32 triples. Different triples of one relation never collide."""
    heads, relations, tails = (triples[:, column].astype(np.uint64) for column in range(3))
    relations += (seed << 32) + 1
    return mix_bits((heads << 32 | tails) ^ mix_bits(relations))


def hash_entity_pairs(triples: np.ndarray, seed: int) -> np.ndarray:
    """Return the uint64 hash of each triple's unordered pair of head and tail. Different pairs never collide."""
    lower_ids = np.minimum(triples[:, 0], triples[:, 2]).astype(np.uint64)
    higher_ids = np.maximum(triples[:, 0], triples[:, 2]).astype(np.uint64)
    seed_key = mix_bits(np.array([seed], np.uint64) + GOLDEN_RATIO)
    return mix_bits((lower_ids << 32 | higher_ids) ^ seed_key)
