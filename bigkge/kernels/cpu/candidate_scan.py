"""The CPU scan of ranking, which counts the candidates whose values are below each query's target's."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.candidate_block import (
    ScanWorkspace,
    get_biases,
    get_groups_per_step,
    get_scan_block_size,
    has_biases,
    load_block,
    store_tile,
    transform_block,
)
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel
from bigkge.kernels.cpu.matmul import TILE_ROWS
from bigkge.kernels.cpu.scan_estimates import (
    UPPER_LIMIT,
    ScanQueries,
    estimate_tile,
    get_max_errors,
    get_tile_rows,
    is_quantized,
    quantize_block,
)
from bigkge.kernels.cpu.simd import (
    LOWEST_BIT,
    PANEL_WIDTH,
    count_bits,
    count_sign_bits,
    interval_mask,
    load_like,
    offset_pointer,
    sign_mask,
    unsigned_minimum,
    zeros,
)
from bigkge.kernels.cpu.vector_ops import dot, get_row


class Comparison(NamedTuple):
    """The bounds that a scan compares values with, and its results."""

    lower_bounds: np.ndarray  # (query_count,)
    upper_bounds: np.ndarray  # (query_count,)
    certain_counts: np.ndarray  # (query_count,): incremented for each value below the lower bound
    ambiguous_pairs: np.ndarray  # (2, capacity): the query and candidate of each value between the bounds


class _Block(NamedTuple):
    candidates: np.ndarray  # those of all blocks
    start: int
    size: int
    workspace: ScanWorkspace


@jit_inline
def _resolve_tile(
    config: KernelConfig,
    queries: ScanQueries,
    first_query: int,
    query_count: int,
    block: _Block,
    offset: int,
    comparison: Comparison,
    ambiguous_count: int,
) -> int:
    """Count or list each candidate of the stored tile, and return the new `ambiguous_count`."""
    tile = offset_pointer(block.workspace.tile, 0)
    valid_mask = ~np.uint64(0) >> np.uint64(64 - min(PANEL_WIDTH, block.size - offset))
    for query in range(first_query, first_query + query_count):
        lower_bound = comparison.lower_bounds[query]
        upper_bound = comparison.upper_bounds[query]
        excesses = load_like(zeros(PANEL_WIDTH), tile, (query - first_query) * PANEL_WIDTH)
        comparison.certain_counts[query] += count_bits(sign_mask(excesses) & valid_mask)
        errors = get_max_errors(config, queries.quantization_scales[query], block.workspace, offset)
        ambiguous_mask = interval_mask(excesses, errors * 2 + (upper_bound - lower_bound)) & valid_mask
        while ambiguous_mask:
            index = offset + count_bits(~ambiguous_mask & (ambiguous_mask - LOWEST_BIT))
            ambiguous_mask &= ambiguous_mask - LOWEST_BIT
            if is_quantized(config):
                candidate = get_row(config, block.candidates, block.start + index)
                value = dot(config, get_row(config, queries.vectors, query), candidate)
                if has_biases(config):
                    value += get_biases(config, queries.group_ids[query], block.workspace)[index]
                comparison.certain_counts[query] += value < lower_bound
                if (value < lower_bound) | (value >= upper_bound):
                    continue
            if ambiguous_count < comparison.ambiguous_pairs.shape[1]:
                comparison.ambiguous_pairs[0, ambiguous_count] = query
                comparison.ambiguous_pairs[1, ambiguous_count] = block.start + index
            ambiguous_count += 1
    return ambiguous_count


@jit_inline
def _scan_tile(
    config: KernelConfig,
    queries: ScanQueries,
    query: int,
    query_count: int,
    block: _Block,
    comparison: Comparison,
    ambiguous_count: int,
) -> int:
    """Compare up to TILE_ROWS queries, from `query` on, with `block`. Return the new `ambiguous_count`."""
    workspace = block.workspace
    rows = get_tile_rows(config, queries, query, query_count, comparison.lower_bounds, workspace)
    max_scale = max_width = np.float32(0)
    for i in range(query, query + query_count):
        max_scale = max(max_scale, queries.quantization_scales[i])
        max_width = max(max_width, comparison.upper_bounds[i] - comparison.lower_bounds[i])

    count_0 = count_1 = count_2 = count_3 = 0
    for offset in range(0, block.size, PANEL_WIDTH):
        row_0, row_1, row_2, row_3 = estimate_tile(config, queries, query, rows, UPPER_LIMIT, workspace, offset)
        smallest = unsigned_minimum(unsigned_minimum(row_0, row_1), unsigned_minimum(row_2, row_3))
        widths = get_max_errors(config, max_scale, workspace, offset) * 2 + max_width
        if interval_mask(smallest, widths) or offset + PANEL_WIDTH > block.size:
            store_tile(offset_pointer(workspace.tile, 0), PANEL_WIDTH, row_0, row_1, row_2, row_3)
            ambiguous_count = _resolve_tile(
                config, queries, query, query_count, block, offset, comparison, ambiguous_count
            )
        else:
            count_0 += count_sign_bits(row_0)
            count_1 += count_sign_bits(row_1)
            count_2 += count_sign_bits(row_2)
            count_3 += count_sign_bits(row_3)
    counts = (count_0, count_1, count_2, count_3)
    for i in range(query_count):
        comparison.certain_counts[query + i] += counts[i]
    return ambiguous_count


@cache
def create_scan_kernel(config: KernelConfig) -> Callable[..., int]:
    """Return a kernel that compares each query with each of `candidates` (candidate_count, padded_dim).

    It returns the number of ambiguous pairs, which may exceed their capacity. No value is stored.
    """
    max_block_size = get_scan_block_size(config)

    @jit_kernel
    def scan_candidates(
        candidates: np.ndarray, queries: ScanQueries, comparison: Comparison, workspace: ScanWorkspace
    ) -> int:
        group_count = len(queries.group_offsets) - 1
        groups_per_step = get_groups_per_step(config)
        ambiguous_count = 0
        for block_start in range(0, len(candidates), max_block_size):
            block = _Block(candidates, block_start, min(max_block_size, len(candidates) - block_start), workspace)
            load_block(config, get_row(config, candidates, block_start), block.size, workspace)
            quantize_block(config, block.size, workspace)
            for group in range(0, group_count, groups_per_step):
                transform_block(config, queries.candidate_parameters, group, block.size, workspace)
                stop = queries.group_offsets[min(group + groups_per_step, group_count)]
                for query in range(queries.group_offsets[group], stop, TILE_ROWS):
                    query_count = min(TILE_ROWS, stop - query)
                    ambiguous_count = _scan_tile(
                        config, queries, query, query_count, block, comparison, ambiguous_count
                    )
        return ambiguous_count

    return scan_candidates
