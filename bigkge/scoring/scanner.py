"""The two ways in which a device compares candidates with queries: a float32 scan, and exact float64 distances."""

import threading
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from bigkge.kernels.config import COMPLEX_L1, SCALING, KernelConfig
from bigkge.kernels.cpu.candidate_block import allocate_scan_workspace
from bigkge.kernels.cpu.candidate_distances import (
    ComparisonQueries,
    DistanceQueries,
    create_comparison_kernel,
    create_distance_kernel,
)
from bigkge.kernels.cpu.candidate_scan import Comparison, create_scan_kernel
from bigkge.scoring.queries import FLOAT32_ROUNDING, PackedQueries, Queries, TransformedQueries
lazy from bigkge.kernels.gpu.availability import is_triton_usable
lazy from bigkge.scoring.gpu_scanner import GpuScanner


class Scanner(Protocol):
    tile_size: int  # each group of queries is padded to a multiple of it
    rounding_error: float  # the relative error of one operation of the scan
    block_size: int  # the maximum number of rows in one call of `scan`
    pair_capacity: int  # the number of ambiguous pairs to allocate for one call

    def scan(
        self,
        rows: Tensor,
        packed_queries: PackedQueries,
        lower_bounds: Tensor,
        upper_bounds: Tensor,
        certain_counts: Tensor,
        ambiguous_pairs: Tensor,
    ) -> int:
        """Compare `rows` (n, padded_dim) with every slot of `packed_queries`.

        Scan values below `lower_bounds` are counted in `certain_counts` (slots,). Those from there up to `upper_bounds`
        are listed in `ambiguous_pairs` (2, capacity) int32, as slots and rows. Return the number of ambiguous pairs,
        which may exceed the capacity.
        """

    def score_pairs_fp64(self, queries: Queries, rows: Tensor, query_ids: Tensor, row_ids: Tensor) -> Tensor:
        """Return the float64 distance between query `query_ids[i]` and row `row_ids[i]`, for each i."""

    def compare_pairs_fp64(
        self, queries: TransformedQueries, rows: Tensor, query_ids: Tensor, row_ids: Tensor
    ) -> Tensor:
        """The equivalent of `score_pairs_fp64` for given query vectors. Under DOT, a distance is minus the product."""


class CpuScanner(threading.local):
    """Each thread that uses an instance gets its own workspace."""

    tile_size = 1
    rounding_error = FLOAT32_ROUNDING
    block_size = 1 << 15
    pair_capacity = 1 << 20

    def __init__(self, kernel_config: KernelConfig) -> None:
        self._scan_kernel = create_scan_kernel(kernel_config)
        self._distance_kernel = create_distance_kernel(kernel_config)
        self._comparison_kernel = create_comparison_kernel(kernel_config)
        self._workspace = allocate_scan_workspace(kernel_config)

    def scan(
        self,
        rows: Tensor,
        packed_queries: PackedQueries,
        lower_bounds: Tensor,
        upper_bounds: Tensor,
        certain_counts: Tensor,
        ambiguous_pairs: Tensor,
    ) -> int:
        comparison = Comparison(
            lower_bounds.numpy(), upper_bounds.numpy(), certain_counts.numpy(), ambiguous_pairs.numpy()
        )
        return self._scan_kernel(rows.numpy(), packed_queries.cpu_scan_queries, comparison, self._workspace)

    def score_pairs_fp64(self, queries: Queries, rows: Tensor, query_ids: Tensor, row_ids: Tensor) -> Tensor:
        distance_queries = DistanceQueries(
            anchors=queries.anchors.numpy(),
            relations=queries.relation_table.numpy(),
            relation_ids=queries.relation_ids.numpy(),
            directions=queries.directions.numpy(),
        )
        return _run_pair_kernel(self._distance_kernel, distance_queries, rows, query_ids, row_ids)

    def compare_pairs_fp64(
        self, queries: TransformedQueries, rows: Tensor, query_ids: Tensor, row_ids: Tensor
    ) -> Tensor:
        parameters = queries.vectors if queries.candidate_parameters is None else queries.candidate_parameters
        comparison_queries = ComparisonQueries(queries.vectors.numpy(), parameters.numpy())
        return _run_pair_kernel(self._comparison_kernel, comparison_queries, rows, query_ids, row_ids)


def create_scanner(kernel_config: KernelConfig, device: torch.device) -> Scanner | None:
    """Return None if the device has no scan for this comparator."""
    if device.type != "cuda":
        return CpuScanner(kernel_config)
    if kernel_config.distance == COMPLEX_L1 or kernel_config.candidate_transform == SCALING:
        return None
    return GpuScanner(kernel_config) if is_triton_usable(device) else None


def _run_pair_kernel(
    kernel: Callable[..., None],
    queries: DistanceQueries | ComparisonQueries,
    rows: Tensor,
    query_ids: Tensor,
    row_ids: Tensor,
) -> Tensor:
    distances = torch.empty(len(query_ids), dtype=torch.float64)
    kernel(queries, rows.numpy(), query_ids.int().numpy(), row_ids.int().numpy(), distances.numpy())
    return distances
