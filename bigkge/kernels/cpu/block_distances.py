"""The distances between a block of queries and many candidates: the inner loop of the comparator step.

Candidates are stored in panels (padded_dim, PANEL_WIDTH), one candidate to a lane. A tile of queries passes over a
panel with its sums in registers. `bigkge.kernels.cpu.pair_distance` describes a query and the distances.
"""

from bigkge.kernels.config import COMPLEX_L1, DOT, L1, L2, PROJECTION, SCALING, KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.quantized_dot import (
    add_word_products,
    convert_sums,
    get_word_count,
    quantize_row,
    uses_quantized_dot,
)
from bigkge.kernels.cpu.simd import (
    LANES,
    PANEL_WIDTH,
    Pointer,
    Vector,
    absolute,
    allocate_stack,
    load_like,
    offset_pointer,
    sqrt,
    store,
    transpose_square,
    zeros,
)
from bigkge.kernels.cpu.structures import TableArrays
from bigkge.kernels.cpu.vector_ops import ONE, get_row, prefetch_vector, store_scaled

DOT_TILE_ROWS = 6
DISTANCE_TILE_ROWS = 4  # a residual takes registers of its own
QUERIES_PER_BLOCK = 48  # a multiple of both
TILE_FLOATS = DOT_TILE_ROWS * PANEL_WIDTH


@jit_inline
def pack_panels(
    config: KernelConfig, table: TableArrays, ids: Pointer, count: int, staging_rows: Pointer, panels: Pointer
) -> None:
    """Transpose `count` rows, a multiple of PANEL_WIDTH, into `panels`. It overwrites LANES `staging_rows`."""
    is_quantized = uses_quantized_dot(config)
    for first in range(0, count, LANES):
        for i in range(LANES):
            prefetch_vector(config, table.values, ids[min(first + LANES + i, count - 1)])
            row = get_row(config, table.values, ids[first + i])
            if is_quantized:
                quantize_row(config, row, get_row(config, staging_rows, i))
            else:
                store_scaled(config, get_row(config, staging_rows, i), row, ONE)
        lane = first % PANEL_WIDTH
        panel = get_row(config, panels, first - lane)
        for k in range(0, get_word_count(config) + 1 if is_quantized else config.padded_dim, LANES):
            destination = offset_pointer(panel, k * PANEL_WIDTH + lane)
            transpose_square(offset_pointer(staging_rows, k), config.padded_dim, destination, PANEL_WIDTH)


@jit_inline
def _load_panel_row(panel: Pointer, index: int) -> Vector:
    return load_like(zeros(PANEL_WIDTH), panel, index * PANEL_WIDTH)


@jit_inline
def _compute_term(config: KernelConfig, query: Pointer, panel: Pointer, k: int, normal_dots: Vector) -> Vector:
    """Return what coordinate `k` adds to each candidate's sum."""
    coordinates = _load_panel_row(panel, k)
    if config.distance == DOT:
        return coordinates * query[k]
    if config.candidate_transform == SCALING:
        coordinates = coordinates * query[config.padded_dim + k]
    if config.candidate_transform == PROJECTION:
        coordinates = coordinates - normal_dots * query[config.padded_dim + k]
    residual = coordinates - query[k]
    if config.distance == COMPLEX_L1:
        imag_index = config.dim // 2 + k
        imag_residual = _load_panel_row(panel, imag_index) - query[imag_index]
        return sqrt(residual * residual + imag_residual * imag_residual)
    return absolute(residual) if config.distance == L1 else residual * residual


@jit_inline
def _get_tile_rows(config: KernelConfig) -> int:
    return DOT_TILE_ROWS if config.distance == DOT else DISTANCE_TILE_ROWS


@jit_inline
def _compute_tile(config: KernelConfig, queries: Pointer, panel: Pointer, distances: Pointer, stride: int) -> None:
    # The loops over `i` have constant bounds, so LLVM unrolls them and keeps these two arrays in registers.
    sums = allocate_stack(TILE_FLOATS)
    normal_dots = allocate_stack(TILE_FLOATS)
    tile_rows = _get_tile_rows(config)
    for i in range(tile_rows):
        store(sums, i * PANEL_WIDTH, zeros(PANEL_WIDTH))
        store(normal_dots, i * PANEL_WIDTH, zeros(PANEL_WIDTH))

    if config.candidate_transform == PROJECTION:
        for k in range(config.dim):
            for i in range(tile_rows):
                normal = get_row(config, queries, 2 * i + 1)
                store(
                    normal_dots,
                    i * PANEL_WIDTH,
                    _load_panel_row(normal_dots, i) + _load_panel_row(panel, k) * normal[k],
                )

    for k in range(config.dim // 2 if config.distance == COMPLEX_L1 else config.dim):
        for i in range(tile_rows):
            term = _compute_term(config, get_row(config, queries, 2 * i), panel, k, _load_panel_row(normal_dots, i))
            store(sums, i * PANEL_WIDTH, _load_panel_row(sums, i) + term)

    for i in range(tile_rows):
        result = _load_panel_row(sums, i)
        if config.distance == DOT:
            result = result * -1
        store(distances, i * stride, sqrt(result) if config.distance == L2 else result)


@jit_inline
def _compute_quantized_tile(
    config: KernelConfig, queries: Pointer, panel: Pointer, distances: Pointer, stride: int
) -> None:
    sums = allocate_stack(TILE_FLOATS)
    word_count = get_word_count(config)
    for i in range(DOT_TILE_ROWS):
        store(sums, i * PANEL_WIDTH, zeros(PANEL_WIDTH))
    for k in range(word_count):
        for i in range(DOT_TILE_ROWS):
            word = get_row(config, queries, 2 * i + 1)[k]
            store(sums, i * PANEL_WIDTH, add_word_products(_load_panel_row(sums, i), _load_panel_row(panel, k), word))
    for i in range(DOT_TILE_ROWS):
        scales = _load_panel_row(panel, word_count) * -get_row(config, queries, 2 * i + 1)[word_count]
        store(distances, i * stride, convert_sums(_load_panel_row(sums, i)) * scales)


@jit_inline
def compute_block_distances(
    config: KernelConfig,
    queries: Pointer,
    query_count: int,
    panels: Pointer,
    count: int,
    distances: Pointer,
    stride: int,
) -> None:
    """Fill `distances` (query_count, count), whose rows are `stride` apart. Rows are computed in complete tiles.

    A dot product has no candidate parameter, so the quantized query takes that vector's space.
    """
    if uses_quantized_dot(config):
        for i in range(query_count):
            quantize_row(config, get_row(config, queries, 2 * i), get_row(config, queries, 2 * i + 1))
    for j in range(0, count, PANEL_WIDTH):
        panel = get_row(config, panels, j)
        for i in range(0, query_count, _get_tile_rows(config)):
            tile_queries = get_row(config, queries, 2 * i)
            tile_distances = offset_pointer(distances, i * stride + j)
            if uses_quantized_dot(config):
                _compute_quantized_tile(config, tile_queries, panel, tile_distances, stride)
            else:
                _compute_tile(config, tile_queries, panel, tile_distances, stride)
