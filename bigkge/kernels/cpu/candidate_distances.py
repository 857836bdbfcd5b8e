"""The float64 distances that resolve the ambiguous comparisons of a scan."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import COMPLEX_L1, DOT, L1, L2, SCALING, KernelConfig
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel
from bigkge.kernels.cpu.simd import LANES, Pointer, offset_pointer, prefetch
from bigkge.kernels.cpu.vector_ops import get_row

PREFETCH_DISTANCE = 8  # in pairs


class DistanceQueries(NamedTuple):
    anchors: np.ndarray  # (query_count, padded_dim)
    relations: np.ndarray  # the relation table's values
    relation_ids: np.ndarray  # (query_count,)
    directions: np.ndarray  # (query_count,)


class ComparisonQueries(NamedTuple):
    vectors: np.ndarray  # (query_count, padded_dim) float64
    candidate_parameters: np.ndarray  # the same shape; read only under a candidate transform


@jit_inline
def _prefetch_candidate(config: KernelConfig, candidates: np.ndarray, candidate_ids: np.ndarray, pair: int) -> None:
    upcoming_id = candidate_ids[min(pair + PREFETCH_DISTANCE, len(candidate_ids) - 1)]
    for k in range(0, config.padded_dim, LANES):
        prefetch(get_row(config, candidates, upcoming_id), k)


@cache
def create_distance_kernel(config: KernelConfig) -> Callable[..., None]:
    """Return a kernel that sets distances[i] to the float64 distance of query_ids[i] and candidate_ids[i]."""
    padded_dim = config.padded_dim
    vectors_per_relation = config.vectors_per_relation

    @jit_kernel
    def compute_distances_fp64(
        queries: DistanceQueries,
        candidates: np.ndarray,
        query_ids: np.ndarray,
        candidate_ids: np.ndarray,
        distances: np.ndarray,
    ) -> None:
        for i in range(len(distances)):
            _prefetch_candidate(config, candidates, candidate_ids, i)
            query = query_ids[i]
            anchor = get_row(config, queries.anchors, query)
            candidate = get_row(config, candidates, candidate_ids[i])
            translation = get_row(config, queries.relations, queries.relation_ids[query] * vectors_per_relation)
            normal = offset_pointer(translation, padded_dim)
            normal_dot_x = 0.0
            if vectors_per_relation == 2:
                for k in range(padded_dim):
                    normal_dot_x += (np.float64(anchor[k]) - candidate[k]) * normal[k]
            total = 0.0
            for k in range(padded_dim):
                residual = np.float64(anchor[k]) - candidate[k] + np.float64(queries.directions[query]) * translation[k]
                if vectors_per_relation == 2:
                    residual -= normal_dot_x * normal[k]
                total += abs(residual) if config.distance == L1 else residual * residual
            distances[i] = np.sqrt(total) if config.distance == L2 else total

    return compute_distances_fp64


@jit_inline
def _transform_coordinate(
    config: KernelConfig, candidate: Pointer, parameter: Pointer, normal_dot: float, k: int
) -> np.float64:
    coordinate = np.float64(candidate[k])
    if config.candidate_transform == SCALING:
        return coordinate * parameter[k]
    if config.vectors_per_relation == 2:
        return coordinate - normal_dot * parameter[k]
    return coordinate


@cache
def create_comparison_kernel(config: KernelConfig) -> Callable[..., None]:
    """Return the equivalent of `create_distance_kernel` for given float64 query vectors, under any comparator."""
    padded_dim = config.padded_dim
    complex_dim = config.dim // 2
    term_count = complex_dim if config.distance == COMPLEX_L1 else padded_dim

    @jit_kernel
    def compare_pairs_fp64(
        queries: ComparisonQueries,
        candidates: np.ndarray,
        query_ids: np.ndarray,
        candidate_ids: np.ndarray,
        distances: np.ndarray,
    ) -> None:
        for i in range(len(distances)):
            _prefetch_candidate(config, candidates, candidate_ids, i)
            vector = offset_pointer(queries.vectors, query_ids[i] * padded_dim)
            parameter = offset_pointer(queries.candidate_parameters, query_ids[i] * padded_dim)
            candidate = get_row(config, candidates, candidate_ids[i])
            normal_dot = 0.0
            if config.vectors_per_relation == 2:
                for k in range(padded_dim):
                    normal_dot += parameter[k] * candidate[k]
            total = 0.0
            for k in range(term_count):
                coordinate = _transform_coordinate(config, candidate, parameter, normal_dot, k)
                residual = vector[k] - coordinate
                if config.distance == DOT:
                    total -= vector[k] * coordinate
                elif config.distance == COMPLEX_L1:
                    imag = _transform_coordinate(config, candidate, parameter, normal_dot, complex_dim + k)
                    imag_residual = vector[complex_dim + k] - imag
                    total += np.sqrt(residual * residual + imag_residual * imag_residual)
                else:
                    total += abs(residual) if config.distance == L1 else residual * residual
            distances[i] = np.sqrt(total) if config.distance == L2 else total

    return compare_pairs_fp64
