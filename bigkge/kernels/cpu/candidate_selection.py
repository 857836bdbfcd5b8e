"""The CPU scan of top-k search, which lists the candidates whose float32 values are near each query's k smallest."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.candidate_block import (
    ScanWorkspace,
    add_biases,
    compute_tile,
    get_groups_per_step,
    get_scan_block_size,
    load_block,
    store_tile,
    transform_block,
)
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel
from bigkge.kernels.cpu.matmul import TILE_ROWS
from bigkge.kernels.cpu.scan_estimates import LOWER_LIMIT, ScanQueries, estimate_tile, get_tile_rows, quantize_block
from bigkge.kernels.cpu.simd import PANEL_WIDTH, Pointer, count_sign_bits, offset_pointer
from bigkge.kernels.cpu.vector_ops import get_row


class SelectionQueries(NamedTuple):
    scanned: ScanQueries
    margins: np.ndarray  # (query_count,)
    known_starts: np.ndarray  # (query_count,): query i excludes known_ids[known_starts[i] : known_stops[i]]
    known_stops: np.ndarray
    known_ids: np.ndarray  # ascending for each query


class Selection(NamedTuple):
    """One thread's state. The first two fields persist between calls, and each call overwrites the others."""

    heaps: np.ndarray  # (query_count, k): each query's k smallest values so far, as a max-heap
    cutoffs: np.ndarray  # (query_count,): the root of the heap plus the margin
    pair_queries: np.ndarray  # (capacity,)
    pair_ids: np.ndarray  # (capacity,)
    pair_values: np.ndarray  # (capacity,)


@jit_inline
def _is_known_answer(queries: SelectionQueries, query: int, entity_id: int) -> bool:
    low = queries.known_starts[query]
    high = queries.known_stops[query]
    while low < high:
        middle = (low + high) // 2
        if queries.known_ids[middle] < entity_id:
            low = middle + 1
        else:
            high = middle
    return low < queries.known_stops[query] and queries.known_ids[low] == entity_id


@jit_inline
def _replace_heap_root(heap: Pointer, heap_size: int, value: np.float32) -> None:
    parent = 0
    child = 1
    while child < heap_size:
        if child + 1 < heap_size and heap[child + 1] > heap[child]:
            child += 1
        if heap[child] <= value:
            break
        heap[parent] = heap[child]
        parent = child
        child = 2 * parent + 1
    heap[parent] = value


@jit_inline
def _select_from_tile(
    tile: np.ndarray,
    queries: SelectionQueries,
    first_query: int,
    query_count: int,
    entity_ids: Pointer,
    candidate_count: int,
    selection: Selection,
    pair_count: int,
) -> int:
    """List the values of `tile` that are below their cutoffs, and return the new `pair_count`."""
    heap_size = selection.heaps.shape[1]
    for query in range(first_query, first_query + query_count):
        heap = offset_pointer(selection.heaps, query * heap_size)
        for lane in range(candidate_count):
            value = tile[query - first_query, lane]
            entity_id = entity_ids[lane]
            if value >= selection.cutoffs[query] or entity_id < 0 or _is_known_answer(queries, query, entity_id):
                continue
            selection.pair_queries[pair_count] = query
            selection.pair_ids[pair_count] = entity_id
            selection.pair_values[pair_count] = value
            pair_count += 1
            if value < heap[0]:
                _replace_heap_root(heap, heap_size, value)
                selection.cutoffs[query] = heap[0] + queries.margins[query]
    return pair_count


@jit_inline
def _scan_tile(
    config: KernelConfig,
    queries: SelectionQueries,
    query: int,
    query_count: int,
    entity_ids: Pointer,
    block_size: int,
    selection: Selection,
    workspace: ScanWorkspace,
    pair_count: int,
) -> int:
    """Compare up to TILE_ROWS queries, from `query` on, with the block. Return the new `pair_count`."""
    # Cutoffs only decrease, so their copies in `rows` remain valid for the whole block.
    rows = get_tile_rows(config, queries.scanned, query, query_count, selection.cutoffs, workspace)
    for offset in range(0, block_size, PANEL_WIDTH):
        row_0, row_1, row_2, row_3 = estimate_tile(config, queries.scanned, query, rows, LOWER_LIMIT, workspace, offset)
        if count_sign_bits(row_0) + count_sign_bits(row_1) + count_sign_bits(row_2) + count_sign_bits(row_3):
            sums = compute_tile(config, get_row(config, queries.scanned.vectors, query), workspace, offset)
            store_tile(
                offset_pointer(workspace.tile, 0),
                PANEL_WIDTH,
                add_biases(config, sums[0], rows[0].biases, offset),
                add_biases(config, sums[1], rows[1].biases, offset),
                add_biases(config, sums[2], rows[2].biases, offset),
                add_biases(config, sums[3], rows[3].biases, offset),
            )
            panel_ids = offset_pointer(entity_ids, offset)
            lane_count = min(PANEL_WIDTH, block_size - offset)
            pair_count = _select_from_tile(
                workspace.tile, queries, query, query_count, panel_ids, lane_count, selection, pair_count
            )
    return pair_count


@cache
def create_selection_kernel(config: KernelConfig) -> Callable[..., tuple[int, int]]:
    """Return a kernel that compares each query with `candidates` (candidate_count, padded_dim).

    `bigkge.scoring.queries.PackedQueries` defines the value of a query and a candidate. The kernel lists each pair
    whose value is below the query's cutoff at that time. It skips known answers, and negative `entity_ids`.

    It returns the number of candidates that it scanned and the number of pairs. It stops early if the pairs of one more
    block might exceed the capacity, which must be at least query_count * `get_scan_block_size`.
    """
    max_block_size = get_scan_block_size(config)

    @jit_kernel
    def select_candidates(
        candidates: np.ndarray,
        entity_ids: np.ndarray,
        queries: SelectionQueries,
        selection: Selection,
        workspace: ScanWorkspace,
    ) -> tuple[int, int]:
        group_offsets = queries.scanned.group_offsets
        group_count = len(group_offsets) - 1
        groups_per_step = get_groups_per_step(config)
        pair_count = 0
        for block_start in range(0, len(candidates), max_block_size):
            block_size = min(max_block_size, len(candidates) - block_start)
            if pair_count + len(queries.margins) * block_size > len(selection.pair_ids):
                return block_start, pair_count
            load_block(config, get_row(config, candidates, block_start), block_size, workspace)
            quantize_block(config, block_size, workspace)
            block_ids = offset_pointer(entity_ids, block_start)
            for group in range(0, group_count, groups_per_step):
                transform_block(config, queries.scanned.candidate_parameters, group, block_size, workspace)
                stop = group_offsets[min(group + groups_per_step, group_count)]
                for query in range(group_offsets[group], stop, TILE_ROWS):
                    query_count = min(TILE_ROWS, stop - query)
                    pair_count = _scan_tile(
                        config, queries, query, query_count, block_ids, block_size, selection, workspace, pair_count
                    )
        return len(candidates), pair_count

    return select_candidates
