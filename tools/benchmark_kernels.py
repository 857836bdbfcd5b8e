"""Measure this CPU's peak throughput on the two inner loops, without I/O, sampling or communication.

    python -m tools.benchmark_kernels [--entities N] [--relations N] [--dim K] [--threads T]

It prints TransH margin-loss triples per second, with an update for every triple, and ranking scores per second.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from bigkge.kernels.config import get_padded_dim
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import (
    LANES,
    PANEL_WIDTH,
    count_bits,
    less_than_mask,
    load_like,
    offset_pointer,
    prefetch,
    reduce_sum,
    store,
    zeros,
)
from tools.arguments import create_parser
from tools.synth_graph import FB5M_ENTITY_COUNT, FB5M_RELATION_COUNT
from tools.timing import measure_seconds

PREFETCH_DISTANCE = 8  # in triples
PANELS_PER_BLOCK = 16  # a block stays in the L2 cache for all queries
CACHE_LINE_BYTES = 64
TRIPLES_PER_THREAD = 2_000_000
QUERY_COUNT = 512
CANDIDATE_COUNT = 1 << 20
REPEAT_COUNT = 4
LEARNING_RATE = np.float32(1e-4)
MARGIN = np.float32(100)  # large enough that every triple violates it

# The columns of a batch.
HEAD = 0
RELATION = 1
TAIL = 2
NEGATIVE = 3

jit_uncached = njit(fastmath=True, nogil=True, error_model="numpy", _nrt=False)


class Throughput(NamedTuple):
    triples_per_second: float
    scores_per_second: float


@jit_inline
def _apply_sgd_update(row: Any, gradient: Any, learning_rate: Any) -> Any:
    updated = load_like(gradient, row, 0) - gradient * learning_rate
    store(row, 0, updated)
    return updated


def create_margin_kernel(padded_dim: int) -> Any:
    """Return in-place SGD on TransH's margin loss, with each row in one SIMD vector.

    With normal w, translation d, head h, p = h - tail and q = h - negative, the residuals are u = p - (w.p) w + d and
    v = q - (w.q) w + d, and the loss is max(0, margin + |u|^2 - |v|^2).
    """

    @jit_uncached
    def train_batch(
        entities: Any, translations: Any, normals: Any, batch: Any, learning_rate: Any, margin: Any
    ) -> None:
        template = zeros(padded_dim)
        for i in range(len(batch)):
            prefetch_index = min(i + PREFETCH_DISTANCE, len(batch) - 1)
            for column in (HEAD, TAIL, NEGATIVE):
                for offset in range(0, padded_dim, LANES):
                    prefetch(offset_pointer(entities, batch[prefetch_index, column] * padded_dim), offset)
            head_row = offset_pointer(entities, batch[i, HEAD] * padded_dim)
            tail_row = offset_pointer(entities, batch[i, TAIL] * padded_dim)
            negative_row = offset_pointer(entities, batch[i, NEGATIVE] * padded_dim)
            normal_row = offset_pointer(normals, batch[i, RELATION] * padded_dim)
            translation_row = offset_pointer(translations, batch[i, RELATION] * padded_dim)

            w = load_like(template, normal_row, 0)
            d = load_like(template, translation_row, 0)
            h = load_like(template, head_row, 0)
            p = h - load_like(template, tail_row, 0)
            q = h - load_like(template, negative_row, 0)
            w_dot_p = reduce_sum(p * w)
            w_dot_q = reduce_sum(q * w)
            u = p - w * w_dot_p + d
            v = q - w * w_dot_q + d
            if margin + reduce_sum(u * u - v * v) <= 0:
                continue

            u_grad = u * 2
            v_grad = v * 2
            w_dot_u_grad = reduce_sum(u_grad * w)
            w_dot_v_grad = reduce_sum(v_grad * w)
            _apply_sgd_update(translation_row, u_grad - v_grad, learning_rate)
            normal_grad = v_grad * w_dot_q + q * w_dot_v_grad - u_grad * w_dot_p - p * w_dot_u_grad
            normal = _apply_sgd_update(normal_row, normal_grad, learning_rate)
            store(normal_row, 0, normal * (np.float32(1) / np.sqrt(reduce_sum(normal * normal))))
            p_grad = u_grad - w * w_dot_u_grad
            q_grad = v_grad - w * w_dot_v_grad
            _apply_sgd_update(head_row, p_grad - q_grad, learning_rate)
            _apply_sgd_update(tail_row, p_grad, -learning_rate)
            _apply_sgd_update(negative_row, q_grad, learning_rate)

    return train_batch


def create_ranking_kernel(dim: int) -> Any:
    """Return a kernel that counts candidates with `bias + query . candidate < limit`, unrolled over four queries."""

    @jit_uncached
    def count_candidates(panels: Any, biases: Any, queries: Any, limits: Any, counts: Any) -> None:
        for first_panel in range(0, len(biases) // PANEL_WIDTH, PANELS_PER_BLOCK):
            for i in range(0, len(queries), 4):
                for panel in range(first_panel, first_panel + PANELS_PER_BLOCK):
                    bias = load_like(zeros(PANEL_WIDTH), offset_pointer(biases, 0), panel * PANEL_WIDTH)
                    scores_0 = scores_1 = scores_2 = scores_3 = bias
                    for k in range(dim):
                        candidates = load_like(bias, offset_pointer(panels, 0), (panel * dim + k) * PANEL_WIDTH)
                        scores_0 = scores_0 + candidates * queries[i, k]
                        scores_1 = scores_1 + candidates * queries[i + 1, k]
                        scores_2 = scores_2 + candidates * queries[i + 2, k]
                        scores_3 = scores_3 + candidates * queries[i + 3, k]
                    counts[i] += count_bits(less_than_mask(scores_0, limits[i]))
                    counts[i + 1] += count_bits(less_than_mask(scores_1, limits[i + 1]))
                    counts[i + 2] += count_bits(less_than_mask(scores_2, limits[i + 2]))
                    counts[i + 3] += count_bits(less_than_mask(scores_3, limits[i + 3]))

    return count_candidates


def measure_peak_throughput(entity_count: int, relation_count: int, dim: int, thread_count: int) -> Throughput:
    rng = np.random.default_rng(0)
    return Throughput(
        triples_per_second=_measure_margin_throughput(rng, entity_count, relation_count, dim, thread_count),
        scores_per_second=_measure_ranking_throughput(rng, dim, thread_count),
    )


def _measure_margin_throughput(
    rng: np.random.Generator, entity_count: int, relation_count: int, dim: int, thread_count: int
) -> float:
    padded_dim = get_padded_dim(dim)
    entities = _create_random_table(rng, entity_count, dim, padded_dim)
    translations = _create_random_table(rng, relation_count, dim, padded_dim)
    normals = _create_random_table(rng, relation_count, dim, padded_dim)
    id_bounds = [entity_count, relation_count, entity_count, entity_count]
    batches = rng.integers(id_bounds, size=(thread_count, TRIPLES_PER_THREAD, len(id_bounds)))
    train_batch = create_margin_kernel(padded_dim)

    def run_thread(thread_index: int) -> None:
        train_batch(entities, translations, normals, batches[thread_index], LEARNING_RATE, MARGIN)

    return thread_count * TRIPLES_PER_THREAD / _measure_min_seconds(run_thread, thread_count)


def _measure_ranking_throughput(rng: np.random.Generator, dim: int, thread_count: int) -> float:
    panel_count = CANDIDATE_COUNT // PANEL_WIDTH
    panels = _create_random_table(rng, panel_count * dim, PANEL_WIDTH, PANEL_WIDTH)
    biases = _create_random_table(rng, panel_count, PANEL_WIDTH, PANEL_WIDTH)
    queries = rng.random((QUERY_COUNT, dim), np.float32)
    limits = np.zeros(QUERY_COUNT, np.float32)
    count_candidates = create_ranking_kernel(dim)

    def run_thread(_thread_index: int) -> None:
        count_candidates(panels, biases, queries, limits, np.zeros(QUERY_COUNT, np.uint64))

    return thread_count * QUERY_COUNT * CANDIDATE_COUNT / _measure_min_seconds(run_thread, thread_count)


def _create_random_table(rng: np.random.Generator, row_count: int, dim: int, padded_dim: int) -> np.ndarray:
    """Return random unit rows as a flat (row_count * padded_dim,) array that is aligned to a cache line."""
    value_count = row_count * padded_dim
    buffer = np.zeros(value_count + LANES, np.float32)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    table = buffer[offset : offset + value_count]
    values = rng.random((row_count, dim), np.float32) - 0.5
    table.reshape(row_count, padded_dim)[:, :dim] = values / np.linalg.norm(values, axis=1, keepdims=True)
    return table


def _measure_min_seconds(run_thread: Callable[[int], None], thread_count: int) -> float:
    with ThreadPoolExecutor(thread_count) as pool:

        def run_all_threads() -> None:
            list(pool.map(run_thread, range(thread_count)))

        return min(measure_seconds(run_all_threads) for _ in range(REPEAT_COUNT))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--entities", type=int, default=FB5M_ENTITY_COUNT, metavar="N")
    parser.add_argument("--relations", type=int, default=FB5M_RELATION_COUNT, metavar="N")
    parser.add_argument("--dim", type=int, default=50, metavar="K")
    parser.add_argument("--threads", type=int, default=2, metavar="T")
    args = parser.parse_args()
    throughput = measure_peak_throughput(args.entities, args.relations, args.dim, args.threads)
    print(json.dumps(throughput._asdict()))


if __name__ == "__main__":
    main()
