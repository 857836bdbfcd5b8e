"""Counter-based random sampling: a triple's corrupted side and its negatives depend only on its position."""

from typing import Any, NamedTuple

import numpy as np

from bigkge.kernels.cpu.jit import jit_inline, jit_kernel, jit_portable
from bigkge.kernels.cpu.structures import BatchArrays

PROBABILITY_SCALE = 1 << 24  # the threshold that stands for a probability of 1


class StridedTriples(NamedTuple):
    """The rows first_row, first_row + stride, ... of a window of triples, modulo its length."""

    heads: np.ndarray
    relations: np.ndarray
    tails: np.ndarray
    first_row: int
    stride: int


@jit_inline
def _get_next_row(triples: StridedTriples, row: int) -> int:
    next_row = row + triples.stride
    return next_row - (len(triples.heads) if next_row >= len(triples.heads) else 0)


@jit_portable
def generate_random_int(key: Any, counter: Any, bound: int) -> Any:
    """Return a uniform integer in [0, bound), with bound < 2^31, from SplitMix64 in wrapping signed arithmetic.

    `counter` is an int64 under numba, or an int64 torch tensor on any device. The masks make the shifts logical.
    """
    bits = counter * -0x61C8864680B583EB + key
    bits = (bits ^ ((bits >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    bits = (bits ^ ((bits >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    # The upper 64 bits of the 128-bit product bits * bound.
    high_word = (bits >> 32) & 0xFFFFFFFF
    low_word = bits & 0xFFFFFFFF
    return (high_word * bound + ((low_word * bound) >> 32)) >> 32


@jit_kernel
def sample_negatives(key: int, first_counter: int, entity_count: int, negative_ids: np.ndarray) -> None:
    """Fill `negative_ids` with uniform entity ids."""
    for i in range(len(negative_ids)):
        negative_ids[i] = generate_random_int(key, first_counter + i, entity_count)


@jit_kernel
def gather_weights(triples: StridedTriples, window_weights: np.ndarray, weights: np.ndarray) -> None:
    """Fill `weights` with those of the first of `triples`, given the weights of their window."""
    row = triples.first_row
    for i in range(len(weights)):
        weights[i] = window_weights[row]
        row = _get_next_row(triples, row)


@jit_kernel
def sample_corruption_sides(
    triples: StridedTriples,
    key: int,
    first_counter: int,
    head_thresholds: np.ndarray,
    self_loop_weights: np.ndarray,
    batch: BatchArrays,
) -> None:
    """Fill every array of `batch` except `negative_ids`, choosing at random which side of each triple is the target.

    `head_thresholds` (relation_count,) is the probability of corrupting the head, times PROBABILITY_SCALE.
    `self_loop_weights` is (relation_count,). The loops are separate so that LLVM can vectorize them.
    """
    triple_count = len(batch.anchor_ids)
    row = triples.first_row
    for i in range(triple_count):
        batch.anchor_ids[i] = triples.heads[row]
        batch.relation_ids[i] = triples.relations[row]
        batch.target_ids[i] = triples.tails[row]
        row = _get_next_row(triples, row)

    random_values = batch.directions  # used as a buffer until the directions are known
    for i in range(triple_count):
        random_values[i] = generate_random_int(key, first_counter + i, PROBABILITY_SCALE)
    for i in range(triple_count):
        head = batch.anchor_ids[i]
        tail = batch.target_ids[i]
        corrupt_head = random_values[i] < head_thresholds[np.uint32(batch.relation_ids[i])]
        swap_bits = (head ^ tail) * corrupt_head  # a branch would be mispredicted half of the time
        batch.anchor_ids[i] = head ^ swap_bits
        batch.target_ids[i] = tail ^ swap_bits
        batch.directions[i] = 1 - 2 * corrupt_head
    for i in range(len(batch.self_loop_weights)):
        batch.self_loop_weights[i] = self_loop_weights[batch.relation_ids[i]]
