"""A block of candidates in the layout that the scans read, and its float32 products with a tile of queries.

`bigkge.scoring.queries.PackedQueries` defines the value of a query and a candidate. Under an L2 distance, it is a dot
product plus the candidate's bias, its squared norm after the transform of the query's group.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import ABS_DIFF, COMPLEX_L1, DOT, L1, MULTIPLY, SCALING, KernelConfig
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.matmul import TILE_ROWS, multiply_tile
from bigkge.kernels.cpu.simd import (
    LANES,
    PANEL_WIDTH,
    Pointer,
    Vector,
    load_like,
    offset_pointer,
    sqrt,
    store,
    transpose_square,
    zeros,
)
from bigkge.kernels.cpu.structures import allocate_aligned
from bigkge.kernels.cpu.vector_ops import get_row

FLOATS_PER_BLOCK = 48_000  # a block of candidates stays in the L2 cache while every query is compared with it


class ScanWorkspace(NamedTuple):
    """One thread's buffers for a block of candidates. A panel is PANEL_WIDTH candidates, transposed."""

    panels: np.ndarray  # (panel_count, padded_dim, PANEL_WIDTH)
    transformed_panels: np.ndarray  # the same, after a group's transform under L1, or squared for the biases of SCALING
    quantized_panels: np.ndarray  # (panel_count, padded_dim / 2, PANEL_WIDTH) words
    quantization_scales: np.ndarray  # (block size,)
    squared_norms: np.ndarray  # (block size,)
    biases: np.ndarray  # (TILE_ROWS, block size): those of TILE_ROWS consecutive groups
    tile: np.ndarray  # (TILE_ROWS, PANEL_WIDTH)
    padded_rows: np.ndarray  # (PANEL_WIDTH, padded_dim): the rows of a partial panel, followed by zeros


def get_scan_block_size(config: KernelConfig) -> int:
    """Return the number of candidates in a full block, which is a multiple of PANEL_WIDTH."""
    return max(1, FLOATS_PER_BLOCK // (config.padded_dim * PANEL_WIDTH)) * PANEL_WIDTH


def allocate_scan_workspace(config: KernelConfig) -> ScanWorkspace:
    block_size = get_scan_block_size(config)
    panel_count = block_size // PANEL_WIDTH
    return ScanWorkspace(
        panels=allocate_aligned(panel_count, config.padded_dim, PANEL_WIDTH),
        transformed_panels=allocate_aligned(panel_count, config.padded_dim, PANEL_WIDTH),
        quantized_panels=allocate_aligned(panel_count, config.padded_dim // 2, PANEL_WIDTH),
        quantization_scales=allocate_aligned(block_size),
        squared_norms=allocate_aligned(block_size),
        biases=allocate_aligned(TILE_ROWS, block_size),
        tile=allocate_aligned(TILE_ROWS, PANEL_WIDTH),
        padded_rows=allocate_aligned(PANEL_WIDTH, config.padded_dim),
    )


@jit_inline
def is_l1_distance(config: KernelConfig) -> bool:
    return (config.distance == L1) | (config.distance == COMPLEX_L1)


@jit_inline
def has_biases(config: KernelConfig) -> bool:
    return not is_l1_distance(config) and config.distance != DOT


@jit_inline
def _has_candidate_transform(config: KernelConfig) -> bool:
    return (config.vectors_per_relation == 2) | (config.candidate_transform == SCALING)


@jit_inline
def get_groups_per_step(config: KernelConfig) -> int:
    """Return the number of groups that one call of `transform_block` serves. Those groups can share a tile."""
    return TILE_ROWS if has_biases(config) else 1


@jit_inline
def _transpose_panel(
    config: KernelConfig, rows: Pointer, row_count: int, workspace: ScanWorkspace, offset: int
) -> None:
    """Store up to PANEL_WIDTH `rows` as the panel that starts at candidate `offset`, with their squared norms."""
    padded_dim = config.padded_dim
    panel = offset_pointer(workspace.panels, offset * padded_dim)
    if row_count < PANEL_WIDTH:
        padded_rows = offset_pointer(workspace.padded_rows, 0)
        for i in range(PANEL_WIDTH * padded_dim):
            padded_rows[i] = rows[i] if i < row_count * padded_dim else 0
        rows = padded_rows
    for i in range(0, PANEL_WIDTH, LANES):
        for k in range(0, padded_dim, LANES):
            source_block = offset_pointer(rows, i * padded_dim + k)
            transpose_square(source_block, padded_dim, offset_pointer(panel, k * PANEL_WIDTH + i), PANEL_WIDTH)
    squared_panel = offset_pointer(workspace.transformed_panels, offset * padded_dim)
    sums = zeros(PANEL_WIDTH)
    for k in range(config.dim):
        components = load_like(sums, panel, k * PANEL_WIDTH)
        sums = sums + components * components
        if config.candidate_transform == SCALING and has_biases(config):
            store(squared_panel, k * PANEL_WIDTH, components * components)
    store(offset_pointer(workspace.squared_norms, offset), 0, sums)


@jit_inline
def load_block(config: KernelConfig, rows: Pointer, block_size: int, workspace: ScanWorkspace) -> None:
    for offset in range(0, block_size, PANEL_WIDTH):
        panel_rows = offset_pointer(rows, offset * config.padded_dim)
        _transpose_panel(config, panel_rows, block_size - offset, workspace, offset)


@jit_inline
def _transform_panel(config: KernelConfig, parameter: Pointer, workspace: ScanWorkspace, offset: int) -> None:
    """Scale or project the panel that starts at candidate `offset`."""
    panel = offset_pointer(workspace.panels, offset * config.padded_dim)
    transformed_panel = offset_pointer(workspace.transformed_panels, offset * config.padded_dim)
    normal_dots = zeros(PANEL_WIDTH)
    if config.candidate_transform != SCALING:
        for k in range(config.dim):
            normal_dots = normal_dots + load_like(normal_dots, panel, k * PANEL_WIDTH) * parameter[k]
    for k in range(config.dim):
        components = load_like(normal_dots, panel, k * PANEL_WIDTH)
        if config.candidate_transform == SCALING:
            store(transformed_panel, k * PANEL_WIDTH, components * parameter[k])
        else:
            store(transformed_panel, k * PANEL_WIDTH, components - normal_dots * parameter[k])


@jit_inline
def store_tile(tile: Pointer, stride: int, row_0: Vector, row_1: Vector, row_2: Vector, row_3: Vector) -> None:
    store(tile, 0, row_0)
    store(tile, stride, row_1)
    store(tile, 2 * stride, row_2)
    store(tile, 3 * stride, row_3)


@jit_inline
def _compute_biases(config: KernelConfig, parameters: Pointer, workspace: ScanWorkspace, offset: int) -> None:
    """Store |c e|^2 or |e|^2 - (c.e)^2 for TILE_ROWS `parameters` c and each candidate e of a panel."""
    panels = workspace.transformed_panels if config.candidate_transform == SCALING else workspace.panels
    panel = offset_pointer(panels, offset * config.padded_dim)
    row_0, row_1, row_2, row_3 = multiply_tile(
        MULTIPLY, zeros(PANEL_WIDTH), parameters, config.padded_dim, 1, panel, config.dim, panel, 0
    )
    if config.candidate_transform != SCALING:
        squared_norms = load_like(row_0, offset_pointer(workspace.squared_norms, offset), 0)
        row_0 = squared_norms - row_0 * row_0
        row_1 = squared_norms - row_1 * row_1
        row_2 = squared_norms - row_2 * row_2
        row_3 = squared_norms - row_3 * row_3
    store_tile(offset_pointer(workspace.biases, offset), workspace.biases.shape[1], row_0, row_1, row_2, row_3)


@jit_inline
def transform_block(
    config: KernelConfig, candidate_parameters: np.ndarray, group: int, block_size: int, workspace: ScanWorkspace
) -> None:
    """Prepare the block for `get_groups_per_step` groups, from `group` on, which is a multiple of that number."""
    if _has_candidate_transform(config):
        parameters = get_row(config, candidate_parameters, group)
        for offset in range(0, block_size, PANEL_WIDTH):
            if has_biases(config):
                _compute_biases(config, parameters, workspace, offset)
            else:
                _transform_panel(config, parameters, workspace, offset)


@jit_inline
def get_biases(config: KernelConfig, group: int, workspace: ScanWorkspace) -> Pointer:
    if _has_candidate_transform(config):
        return offset_pointer(workspace.biases, group % TILE_ROWS * workspace.biases.shape[1])
    return offset_pointer(workspace.squared_norms, 0)


@jit_inline
def add_biases(config: KernelConfig, sums: Vector, biases: Pointer, offset: int) -> Vector:
    return sums + load_like(sums, biases, offset) if has_biases(config) else sums


@jit_inline
def _compute_modulus(config: KernelConfig, real: Vector, imag: Vector, coordinate: Pointer) -> Vector:
    """Return |real + i imag - z|, where `coordinate` points to the real part of the query's coordinate z."""
    real_residual = real - coordinate[0]
    imag_residual = imag - coordinate[config.dim // 2]
    return sqrt(real_residual * real_residual + imag_residual * imag_residual)


@jit_inline
def _sum_moduli(config: KernelConfig, vectors: Pointer, panel: Pointer) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the COMPLEX_L1 distances between TILE_ROWS query `vectors` and a panel."""
    stride = config.padded_dim
    complex_dim = config.dim // 2
    row_0 = row_1 = row_2 = row_3 = zeros(PANEL_WIDTH)
    for k in range(complex_dim):
        real = load_like(row_0, panel, k * PANEL_WIDTH)
        imag = load_like(row_0, panel, (complex_dim + k) * PANEL_WIDTH)
        row_0 = row_0 + _compute_modulus(config, real, imag, offset_pointer(vectors, k))
        row_1 = row_1 + _compute_modulus(config, real, imag, offset_pointer(vectors, stride + k))
        row_2 = row_2 + _compute_modulus(config, real, imag, offset_pointer(vectors, 2 * stride + k))
        row_3 = row_3 + _compute_modulus(config, real, imag, offset_pointer(vectors, 3 * stride + k))
    return row_0, row_1, row_2, row_3


@jit_inline
def compute_tile(
    config: KernelConfig, vectors: Pointer, workspace: ScanWorkspace, offset: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the values, without biases, of TILE_ROWS query `vectors` and the panel at candidate `offset`."""
    is_transformed = _has_candidate_transform(config) and is_l1_distance(config)
    panels = workspace.transformed_panels if is_transformed else workspace.panels
    panel = offset_pointer(panels, offset * config.padded_dim)
    if config.distance == COMPLEX_L1:
        return _sum_moduli(config, vectors, panel)
    term_kind = ABS_DIFF if config.distance == L1 else MULTIPLY
    return multiply_tile(term_kind, zeros(PANEL_WIDTH), vectors, config.padded_dim, 1, panel, config.dim, panel, 0)
