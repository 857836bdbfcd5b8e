"""The GPU scan that counts the candidates nearer than each query's target, and the float64 distances of pairs.

A query is a vector v and a normal w. The scan computes a float32 value for each candidate e, which orders the
candidates as their distances do. `bigkge.scoring.queries` derives v and the error bounds of these values.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels.gpu.comparators import L1, compute_distance, compute_residual
from bigkge.kernels.gpu.vector_ops import load_rows, load_stacked_rows

WORD_BITS = constexpr(32)
DOT_BLOCK = constexpr(32)  # columns in one `tl.dot`; the operands' row length is a multiple of it


class ScanShape(NamedTuple):
    """The compile-time sizes of the scan."""

    row_length: int  # of the query and candidate operands
    queries_per_program: int
    candidates_per_tile: int
    candidates_per_program: int


class ScanQueryPointers(NamedTuple):
    vectors: tensor  # (queries, row_length)
    normals: tensor  # (queries, row_length)
    lower_bounds: tensor  # (queries,): a smaller value is certainly nearer than the target
    upper_bounds: tensor  # (queries,): a value from the lower bound up to this one is ambiguous


class ScanCandidatePointers(NamedTuple):
    rows: tensor  # (candidates, row_length)
    squared_norms: tensor  # (candidates,)


class ScanResultPointers(NamedTuple):
    certain_counts: tensor  # (queries,), added to
    ambiguous_counts: tensor  # (queries,), added to
    ambiguous_bits: tensor  # (words, queries): candidate j is bit j % WORD_BITS of word j // WORD_BITS


class PairQueryPointers(NamedTuple):
    anchors: tensor  # (queries, padded_dim)
    relations: tensor  # (relations, vectors_per_relation, padded_dim)
    relation_ids: tensor  # (queries,)
    directions: tensor  # (queries,)


@triton.jit
def _compute_quadratic_values(
    config: constexpr, shape: constexpr, vectors: tensor, normals: tensor, rows: tensor, squared_norms: tensor
) -> tensor:
    """Return v.e + |e|^2 - (w.e)^2, from pointers: `vectors` and `normals` (queries, 1), `rows` (1, candidates)."""
    k = tl.arange(0, DOT_BLOCK)
    normal_dot_candidate = tl.zeros((vectors.shape[0], rows.shape[1]), tl.float32)
    vector_dot_candidate = tl.zeros_like(normal_dot_candidate)
    for first_column in range(0, shape.row_length, DOT_BLOCK):
        candidate_block = tl.load(rows + first_column + k[:, None])
        vector_block = tl.load(vectors + first_column + k[None, :])
        vector_dot_candidate = tl.dot(vector_block, candidate_block, vector_dot_candidate)
        if config.vectors_per_relation == 2:
            normal_block = tl.load(normals + first_column + k[None, :])
            normal_dot_candidate = tl.dot(normal_block, candidate_block, normal_dot_candidate)
    return vector_dot_candidate + squared_norms - normal_dot_candidate * normal_dot_candidate


@triton.jit
def _compute_l1_distances(config: constexpr, vectors: tensor, normals: tensor, rows: tensor) -> tensor:
    """Return |v - e + (w.e) w|_1. The pointers are those of `_compute_quadratic_values`."""
    normal_dot_candidate = tl.zeros((vectors.shape[0], rows.shape[1]), tl.float32)
    distances = tl.zeros_like(normal_dot_candidate)
    if config.vectors_per_relation == 2:
        for k in range(config.dim):
            normal_dot_candidate += tl.load(normals + k) * tl.load(rows + k)
    for k in range(config.dim):
        residual = tl.load(vectors + k) - tl.load(rows + k)
        if config.vectors_per_relation == 2:
            residual += normal_dot_candidate * tl.load(normals + k)
        distances += tl.abs(residual)
    return distances


@triton.jit
def _pack_bits(mask: tensor) -> tensor:
    """Pack a (queries, candidates) mask into (queries, candidates / WORD_BITS) words."""
    bit_values = 1 << tl.arange(0, mask.shape[1])[None, :] % WORD_BITS
    bits = tl.where(mask, bit_values, 0)
    return tl.sum(tl.reshape(bits, (mask.shape[0], mask.shape[1] // WORD_BITS, WORD_BITS)), 2)


@triton.jit
def _count_bits(words: tensor) -> tensor:
    """Return the population count of each word, by summing over fields of 2, 4 and 8 bits."""
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit(do_not_specialize=["query_count", "candidate_count"])
def scan_candidates(
    config: constexpr,
    shape: constexpr,
    queries: ScanQueryPointers,
    query_count: tensor,
    candidates: ScanCandidatePointers,
    candidate_count: tensor,
    results: ScanResultPointers,
) -> None:
    """Count each query's certain and ambiguous candidates, and mark the latter. The grid is (queries, candidates)."""
    i = tl.program_id(0) * shape.queries_per_program + tl.arange(0, shape.queries_per_program)
    query_mask = i < query_count
    query_offsets = tl.minimum(i, query_count - 1).to(tl.int64)[:, None] * shape.row_length
    vectors = queries.vectors + query_offsets
    normals = queries.normals + query_offsets
    lower_bounds = tl.load(queries.lower_bounds + i, query_mask, 0.0)[:, None]
    upper_bounds = tl.load(queries.upper_bounds + i, query_mask, 0.0)[:, None]
    certain_counts = tl.zeros(i.shape, tl.int32)
    ambiguous_counts = tl.zeros(i.shape, tl.int32)

    start = tl.program_id(1) * shape.candidates_per_program
    stop = tl.minimum(start + shape.candidates_per_program, candidate_count)
    for first_candidate in range(start, stop, shape.candidates_per_tile):
        j = first_candidate + tl.arange(0, shape.candidates_per_tile)[None, :]
        rows = candidates.rows + tl.minimum(j, candidate_count - 1).to(tl.int64) * shape.row_length
        # Infinity past the last candidate keeps those columns out of both counts.
        squared_norms = tl.load(candidates.squared_norms + j, j < candidate_count, float("inf"))
        if config.distance == L1:
            values = tl.where(j < candidate_count, _compute_l1_distances(config, vectors, normals, rows), squared_norms)
        else:
            values = _compute_quadratic_values(config, shape, vectors, normals, rows, squared_norms)

        certain_words = _pack_bits(values < lower_bounds)
        ambiguous_words = _pack_bits(values < upper_bounds) ^ certain_words
        certain_counts += tl.sum(_count_bits(certain_words), 1)
        ambiguous_counts += tl.sum(_count_bits(ambiguous_words), 1)
        word_indices = first_candidate // WORD_BITS + tl.arange(0, shape.candidates_per_tile // WORD_BITS)[None, :]
        word_pointers = results.ambiguous_bits + word_indices.to(tl.int64) * query_count + i[:, None]
        tl.store(word_pointers, ambiguous_words, query_mask[:, None] & (word_indices * WORD_BITS < candidate_count))
    tl.atomic_add(results.certain_counts + i, certain_counts, query_mask, sem="relaxed")
    tl.atomic_add(results.ambiguous_counts + i, ambiguous_counts, query_mask, sem="relaxed")


@triton.jit(do_not_specialize=["pair_count"], do_not_specialize_on_alignment=["query_ids", "candidate_ids"])
def compute_pair_distances_fp64(
    config: constexpr,
    queries: PairQueryPointers,
    candidate_rows: tensor,
    query_ids: tensor,
    candidate_ids: tensor,
    pair_count: tensor,
    distances: tensor,
    TILE_ROWS: constexpr,
) -> None:
    """Set distances[i] to the float64 distance between query query_ids[i] and candidate candidate_ids[i]."""
    i = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    valid_mask = i < pair_count
    query_indices = tl.load(query_ids + i, valid_mask, 0)
    difference = load_rows(queries.anchors, query_indices, valid_mask, config.padded_dim).to(tl.float64)
    difference -= load_rows(candidate_rows, tl.load(candidate_ids + i, valid_mask, 0), valid_mask, config.padded_dim)
    relation_ids = tl.load(queries.relation_ids + query_indices)
    translation, normal = load_stacked_rows(config, queries.relations, relation_ids, valid_mask, config.padded_dim)
    translation *= tl.load(queries.directions + query_indices)[:, None]
    residual = compute_residual(config, difference, translation.to(tl.float64), normal.to(tl.float64))
    tl.store(distances + i[:, None], compute_distance(config, residual), valid_mask[:, None])
