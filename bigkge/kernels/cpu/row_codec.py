"""CPU kernels for the conversions between tables and messages. `bigkge.parameter_server.row_codec` defines them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bigkge.kernels.config import get_padded_dim
from bigkge.kernels.cpu.bfloat16 import decode_row, encode_row
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel, jit_portable
from bigkge.kernels.cpu.simd import (
    LANES,
    LOWEST_BIT,
    Float32,
    Pointer,
    allocate_stack,
    count_bits,
    load,
    offset_pointer,
    prefetch,
    reduce_sum,
    sqrt,
    store,
    zeros,
)
from bigkge.kernels.cpu.structures import TableArrays
from bigkge.kernels.cpu.vector_ops import EPSILON_FP32, ONE

PREFETCHED_FLOATS = 1024  # how far ahead of the current row a loop prefetches
MIN_SQUARED_NORM = np.float32(1e-30)


class CodecKernels(NamedTuple):
    pack_rows: Callable[..., None]
    unpack_rows: Callable[..., None]
    compute_deltas: Callable[..., None]
    add_state_deltas: Callable[..., None]
    add_value_deltas: Callable[..., None]


@jit_portable
def compute_damping(sent_state: Any, state_delta: Any, merged_state: Any, stiffness: Any, min_damping: Any) -> Any:
    """Return max(1 / (1 + K), about min_damping), with K = stiffness * others' state deltas / sqrt(merged_state)."""
    other_deltas = abs(merged_state - sent_state - state_delta)
    contraction = stiffness * other_deltas / (merged_state + EPSILON_FP32) ** np.float32(0.5)
    return min_damping + (ONE - min_damping) / (ONE + contraction)


@jit_kernel
def index_rows(
    ids: np.ndarray,
    local_start: int,
    local_count: int,
    bitmap: np.ndarray,
    word_offsets: np.ndarray,
    remote_ids: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Store the sorted unique `remote_ids` and the `indices` of `ids`. Return the number of remote ids.

    `bitmap` is zeroed uint64 words, with a bit for each possible id. `word_offsets` is a buffer of the same length.
    `remote_ids` has a spare last element. The loops do not branch on whether an id is local, which is unpredictable.
    """
    for row_id in ids:
        is_remote = np.uint64(np.uint32(row_id - local_start) >= local_count)
        bitmap[np.uint32(row_id) >> 6] |= is_remote << np.uint64(row_id & 63)
    remote_count = 0
    for word in range(len(bitmap)):
        word_offsets[word] = remote_count
        remote_count += count_bits(bitmap[word])
    for i in range(len(ids)):
        word_index = np.uint32(ids[i]) >> 6
        lower_bits = (LOWEST_BIT << np.uint64(ids[i] & 63)) - LOWEST_BIT
        remote_index = word_offsets[word_index] + count_bits(bitmap[word_index] & lower_bits)
        is_local = np.uint32(ids[i] - local_start) < local_count
        indices[i] = ids[i] - local_start if is_local else local_count + remote_index
        remote_ids[np.uint32(len(ids) if is_local else remote_index)] = ids[i]
    return remote_count


class _Layout(NamedTuple):
    vectors_per_row: int
    dim: int
    padded_dim: int
    state_size: int  # floats of optimizer state for one vector: 1, or padded_dim
    record_size: int  # floats of one vector in a message


@jit_inline
def _prefetch_vector(layout: _Layout, table: TableArrays, ids: np.ndarray, record_index: int) -> None:
    upcoming = min(record_index + 1 + PREFETCHED_FLOATS // layout.padded_dim, len(ids) * layout.vectors_per_row - 1)
    vector_index = _get_vector_index(layout, ids, upcoming)
    for k in range(0, layout.state_size, LANES):
        prefetch(offset_pointer(table.optimizer_state, vector_index * layout.state_size), k)
    for k in range(0, layout.padded_dim, LANES):
        prefetch(offset_pointer(table.values, vector_index * layout.padded_dim), k)


@jit_inline
def _get_vector_index(layout: _Layout, ids: np.ndarray, record_index: int) -> int:
    row_index, vector = divmod(record_index, layout.vectors_per_row)
    return ids[row_index] * layout.vectors_per_row + vector


@jit_inline
def _get_mean_state(layout: _Layout, state: Pointer) -> Float32:
    if layout.state_size == 1:
        return state[0]
    sums = zeros(LANES)
    for k in range(0, layout.padded_dim, LANES):
        sums = sums + load(state, k)
    return reduce_sum(sums) / np.float32(layout.dim)


@cache
def create_codec_kernels(vectors_per_row: int, dim: int, optimizer: str) -> CodecKernels:
    padded_dim = get_padded_dim(dim)
    is_elementwise = optimizer == "elementwise-adagrad"
    has_state = optimizer != "sgd"
    state_size = padded_dim if is_elementwise else 1
    state_offset = (dim + 1) // 2
    record_size = state_offset + 1
    last_block_size = 2 * state_offset % LANES or LANES
    layout = _Layout(vectors_per_row, dim, padded_dim, state_size, record_size)

    @jit_kernel
    def pack_rows(table: TableArrays, ids: np.ndarray, message: np.ndarray) -> None:
        for i in range(len(ids) * vectors_per_row):
            _prefetch_vector(layout, table, ids, i)
            vector_index = _get_vector_index(layout, ids, i)
            record = offset_pointer(message, i * record_size)
            values = offset_pointer(table.values, vector_index * padded_dim)
            encode_row(padded_dim, zeros(last_block_size), values, record)
            state = offset_pointer(table.optimizer_state, vector_index * state_size)
            record[state_offset] = _get_mean_state(layout, state)

    @jit_kernel
    def unpack_rows(message: np.ndarray, table: TableArrays) -> None:
        for i in range(len(message) * vectors_per_row):
            record = offset_pointer(message, i * record_size)
            decode_row(padded_dim, zeros(last_block_size), record, offset_pointer(table.values, i * padded_dim))
            state = offset_pointer(table.optimizer_state, i * state_size)
            for k in range(dim if is_elementwise else 1):
                state[k] = record[state_offset]

    @jit_kernel
    def compute_deltas(table: TableArrays, message: np.ndarray) -> None:
        delta = allocate_stack(padded_dim)
        for i in range(len(message) * vectors_per_row):
            record = offset_pointer(message, i * record_size)
            values = offset_pointer(table.values, i * padded_dim)
            decode_row(padded_dim, zeros(last_block_size), record, delta)
            for k in range(0, padded_dim, LANES):
                store(delta, k, load(values, k) - load(delta, k))
            encode_row(padded_dim, zeros(last_block_size), delta, record)
            state = _get_mean_state(layout, offset_pointer(table.optimizer_state, i * state_size))
            record[state_offset] = max(state - record[state_offset], np.float32(0))

    @jit_kernel
    def add_state_deltas(table: TableArrays, ids: np.ndarray, deltas: np.ndarray) -> None:
        delta = allocate_stack(padded_dim)
        for i in range(len(ids) * vectors_per_row):
            record = offset_pointer(deltas, i * record_size)
            state = offset_pointer(table.optimizer_state, _get_vector_index(layout, ids, i) * state_size)
            if is_elementwise:
                _prefetch_vector(layout, table, ids, i)
                decode_row(padded_dim, zeros(last_block_size), record, delta)
                squares = zeros(LANES)
                for k in range(0, padded_dim, LANES):
                    squares = squares + load(delta, k) * load(delta, k)
                inverse_norm = ONE / np.sqrt(reduce_sum(squares) + MIN_SQUARED_NORM)
                for k in range(0, padded_dim, LANES):
                    direction = load(delta, k) * inverse_norm
                    store(state, k, load(state, k) + direction * direction * (record[state_offset] * np.float32(dim)))
            else:
                state[0] += record[state_offset]

    @jit_kernel
    def add_value_deltas(
        table: TableArrays,
        ids: np.ndarray,
        deltas: np.ndarray,
        sent_rows: np.ndarray,
        stiffness: Float32,
        min_damping: Float32,
    ) -> None:
        delta = allocate_stack(padded_dim)
        for i in range(len(ids) * vectors_per_row):
            _prefetch_vector(layout, table, ids, i)
            vector_index = _get_vector_index(layout, ids, i)
            record = offset_pointer(deltas, i * record_size)
            values = offset_pointer(table.values, vector_index * padded_dim)
            state = offset_pointer(table.optimizer_state, vector_index * state_size)
            weight = record[state_offset]
            if has_state:
                state_delta = record[state_offset]
                sent_state = offset_pointer(sent_rows, i * record_size)[state_offset]
                merged_state = _get_mean_state(layout, state)
                weight = compute_damping(sent_state, state_delta, merged_state, stiffness, min_damping)
                weight *= np.sqrt(sent_state + state_delta + EPSILON_FP32)
                if not is_elementwise:
                    weight /= np.sqrt(merged_state + EPSILON_FP32)
            decode_row(padded_dim, zeros(last_block_size), record, delta)
            for k in range(0, padded_dim, LANES):
                update = load(delta, k) * weight
                if is_elementwise:
                    update = update / sqrt(load(state, k) + EPSILON_FP32)
                store(values, k, load(values, k) + update)

    return CodecKernels(pack_rows, unpack_rows, compute_deltas, add_state_deltas, add_value_deltas)
