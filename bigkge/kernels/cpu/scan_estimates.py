"""Estimates of the scans' values from 16-bit integer products, with an interval that contains the float32 value.

Each vector is divided by a scale that leaves its norm at most MAX_NORM, and rounded. That moves it by at most
sqrt(dim) / 2, so an integer product is within MAX_NORM sqrt(dim) of the exact one. Where integers are no faster, the
estimate is the float32 value itself.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import L2, SCALING, SQUARED_L2, KernelConfig, get_padded_dim
from bigkge.kernels.cpu.candidate_block import (
    ScanWorkspace,
    add_biases,
    compute_tile,
    get_biases,
    is_l1_distance,
)
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.matmul import TILE_ROWS
from bigkge.kernels.cpu.quantized_dot import (
    IS_FASTER_THAN_FLOAT32,
    add_word_products,
    convert_sums,
    fill_sums,
    pack_words,
)
from bigkge.kernels.cpu.simd import (
    LANES,
    PANEL_WIDTH,
    Float32,
    Pointer,
    Vector,
    absolute,
    load,
    load_like,
    maximum,
    offset_pointer,
    round_to_nearest,
    sqrt,
    store,
    zeros,
)
from bigkge.kernels.cpu.vector_ops import get_row

LOWER_LIMIT = -1
UPPER_LIMIT = 1
PADDING_BOUND = np.float32(-1e38)  # below every value
MIN_QUANTIZED_DIM = 32
MAX_NORM = np.float32(46_000)  # a product fits in 32 bits
MAX_COMPONENT = np.float32(32_700)
MIN_SCALE = np.float32(1e-15)  # the product of two scales does not underflow
ERROR_FACTOR = 1.05  # covers the second-order term, and the float32 roundings of the scales and of the estimate


class ScanQueries(NamedTuple):
    """Queries in groups of any size. A tile may start at any row, so each array of rows has TILE_ROWS - 1 more."""

    vectors: np.ndarray  # (query_count, padded_dim)
    words: np.ndarray  # (query_count, padded_dim / 2): the quantized vectors
    quantization_scales: np.ndarray  # (query_count,)
    group_ids: np.ndarray  # (query_count,)
    group_offsets: np.ndarray  # exactly (group_count + 1,)
    candidate_parameters: np.ndarray  # (group_count, padded_dim): normals or scales; for biases, scales are squared


class TileRow(NamedTuple):
    """The constants of one of a tile's queries."""

    biases: Pointer
    quantization_scale: Float32
    bound: Float32  # what the values are compared with


def create_scan_queries(
    config: KernelConfig, vectors: np.ndarray, group_offsets: np.ndarray, candidate_parameters: np.ndarray
) -> ScanQueries:
    """`vectors` and `candidate_parameters` are float32, with or without padding."""
    if config.candidate_transform == SCALING and config.distance in (L2, SQUARED_L2):
        candidate_parameters = np.square(candidate_parameters)
    tile_padding = (0, TILE_ROWS - 1)
    padding = (tile_padding, (0, get_padded_dim(config.dim) - vectors.shape[1]))
    vectors = np.pad(vectors, padding)
    scales = np.maximum(np.linalg.norm(vectors, axis=1) / MAX_NORM, np.abs(vectors).max(1) / MAX_COMPONENT)
    scales = np.maximum(scales, MIN_SCALE)
    return ScanQueries(
        vectors=vectors,
        words=np.rint(vectors / scales[:, None]).astype(np.int16).view(np.float32),
        quantization_scales=scales,
        group_ids=np.pad(np.arange(len(candidate_parameters)).repeat(np.diff(group_offsets)), tile_padding),
        group_offsets=group_offsets,
        candidate_parameters=np.ascontiguousarray(np.pad(candidate_parameters, padding)),
    )


@jit_inline
def is_quantized(config: KernelConfig) -> bool:
    return IS_FASTER_THAN_FLOAT32 and config.dim >= MIN_QUANTIZED_DIM and not is_l1_distance(config)


@jit_inline
def quantize_block(config: KernelConfig, block_size: int, workspace: ScanWorkspace) -> None:
    """Quantize the panels that `load_block` has stored. With AVX2, a panel has LANES candidates."""
    if is_quantized(config):
        for offset in range(0, block_size, LANES):
            panel = offset_pointer(workspace.panels, offset * config.padded_dim)
            words = offset_pointer(workspace.quantized_panels, offset * config.padded_dim // 2)
            scales = maximum(sqrt(load(offset_pointer(workspace.squared_norms, offset), 0)) / MAX_NORM, MIN_SCALE)
            for k in range(config.dim):
                scales = maximum(scales, absolute(load(panel, k * LANES)) / MAX_COMPONENT)
            store(offset_pointer(workspace.quantization_scales, offset), 0, scales)
            for k in range(0, config.dim, 2):
                low = round_to_nearest(load(panel, k * LANES) / scales)
                high = round_to_nearest(load(panel, (k + 1) * LANES) / scales)
                store(words, k // 2 * LANES, pack_words(low, high))


@jit_inline
def get_tile_rows(
    config: KernelConfig,
    queries: ScanQueries,
    query: int,
    query_count: int,
    bounds: np.ndarray,
    workspace: ScanWorkspace,
) -> tuple[TileRow, TileRow, TileRow, TileRow]:
    """Return the rows of `query_count` queries, from `query` on, followed by padding rows."""

    def get_tile_row(row: int) -> TileRow:
        biases = get_biases(config, queries.group_ids[query + row], workspace)
        bound = bounds[query + row] if row < query_count else PADDING_BOUND
        return TileRow(biases, queries.quantization_scales[query + row], bound)

    return get_tile_row(0), get_tile_row(1), get_tile_row(2), get_tile_row(3)


@jit_inline
def _get_max_integer_error(config: KernelConfig) -> np.int32:
    return np.int32(ERROR_FACTOR * MAX_NORM * np.sqrt(config.dim))


@jit_inline
def get_max_errors(config: KernelConfig, query_scale: Float32, workspace: ScanWorkspace, offset: int) -> Vector:
    """Return the most by which the estimates for the panel at candidate `offset` differ from the float32 values."""
    if not is_quantized(config):
        return zeros(PANEL_WIDTH)
    scales = load_like(zeros(PANEL_WIDTH), offset_pointer(workspace.quantization_scales, offset), 0)
    return scales * (query_scale * np.float32(_get_max_integer_error(config)))


@jit_inline
def _multiply_words(
    config: KernelConfig, words: Pointer, panel: Pointer, initial_sum: np.int32
) -> tuple[Vector, Vector, Vector, Vector]:
    stride = config.padded_dim // 2
    row_0 = row_1 = row_2 = row_3 = fill_sums(zeros(PANEL_WIDTH), initial_sum)
    for k in range((config.dim + 1) // 2):
        candidate_words = load_like(row_0, panel, k * PANEL_WIDTH)
        row_0 = add_word_products(row_0, candidate_words, words[k])
        row_1 = add_word_products(row_1, candidate_words, words[stride + k])
        row_2 = add_word_products(row_2, candidate_words, words[2 * stride + k])
        row_3 = add_word_products(row_3, candidate_words, words[3 * stride + k])
    return row_0, row_1, row_2, row_3


@jit_inline
def _subtract_bound(config: KernelConfig, sums: Vector, row: TileRow, workspace: ScanWorkspace, offset: int) -> Vector:
    if is_quantized(config):
        scales = load_like(sums, offset_pointer(workspace.quantization_scales, offset), 0)
        sums = convert_sums(sums) * (scales * row.quantization_scale)
    return add_biases(config, sums, row.biases, offset) - row.bound


@jit_inline
def estimate_tile(
    config: KernelConfig,
    queries: ScanQueries,
    query: int,
    rows: tuple[TileRow, TileRow, TileRow, TileRow],
    error_sign: int,
    workspace: ScanWorkspace,
    offset: int,
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return estimate - bound for the TILE_ROWS queries from `query` on, and the panel at candidate `offset`.

    `error_sign` makes the estimate the LOWER_LIMIT or the UPPER_LIMIT of the value.
    """
    if is_quantized(config):
        words = offset_pointer(queries.words, query * (config.padded_dim // 2))
        panel = offset_pointer(workspace.quantized_panels, offset * (config.padded_dim // 2))
        sums = _multiply_words(config, words, panel, error_sign * _get_max_integer_error(config))
    else:
        sums = compute_tile(config, get_row(config, queries.vectors, query), workspace, offset)
    # Unrolled by hand, since a loop over the four rows would move their sums out of registers.
    return (
        _subtract_bound(config, sums[0], rows[0], workspace, offset),
        _subtract_bound(config, sums[1], rows[1], workspace, offset),
        _subtract_bound(config, sums[2], rows[2], workspace, offset),
        _subtract_bound(config, sums[3], rows[3], workspace, offset),
    )
