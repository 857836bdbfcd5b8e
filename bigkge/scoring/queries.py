"""Queries with their embeddings, and the float32 layout in which a scan takes them."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bigkge.distributed.context import MAX_NORM
from bigkge.kernels.config import COMPLEX_L1, DOT, L1, L2, SCALING, KernelConfig
from bigkge.utils.partitioning import split_range, to_slice
lazy from bigkge.kernels.cpu.scan_estimates import ScanQueries, create_scan_queries

FLOAT32_ROUNDING = 2.0**-24
PACKED_VALUES_PER_BATCH = 1 << 15  # float64 temporaries of this size stay in a core's cache
MIN_RELIABLE_NORM = 1e-18  # the square of a smaller norm underflows in float32
UNDERFLOW_ERROR = 1e-33
PADDING_BOUND = -torch.finfo(torch.float32).max  # no scan value is below it
SQUARE_ROOT_ROUNDINGS = 12  # a modulus's error in roundings, with the square root that fast-math approximates
L1_DISTANCES = (L1, COMPLEX_L1)  # the comparators that no matrix product computes


class Queries(NamedTuple):
    anchors: Tensor  # (queries, padded_dim): the embedding of the given entity
    relation_table: Tensor  # (rows, vectors_per_relation, padded_dim)
    relation_ids: Tensor  # (queries,) int32
    directions: Tensor  # (queries,) float32: +1 predicts the tail, -1 the head

    def select_queries(self, query_ids: Tensor) -> Queries:
        return self._replace(
            anchors=self.anchors[query_ids],
            relation_ids=self.relation_ids[query_ids],
            directions=self.directions[query_ids],
        )


class TransformedQueries(NamedTuple):
    """The float64 results of `Model.build_query`. A candidate's score increases with offset - comparator value."""

    vectors: Tensor  # (queries, padded_dim)
    offsets: Tensor  # (queries,)
    candidate_parameters: Tensor | None  # (queries, padded_dim), if the candidates are projected or scaled
    group_query_ids: Tensor  # (queries,): the first query of each one's group, which shares a candidate parameter


class PackedQueries:
    """Queries in slots, grouped by candidate parameter, with each group padded to a multiple of `tile_size`.

    The scan value of a candidate e increases with its distance. With a slot's `vector` and its group's parameter c:

                          without a transform (c = 0), or PROJECTION    SCALING, with each |c_i| <= 1
        L2, squared L2    |e|^2 - (c.e)^2 + vector.e                    |c e|^2 + vector.e
        L1, COMPLEX_L1    distance(vector - e + (c.e) c)                distance(vector - c e)
        DOT               vector.e

    The first form follows from the squared distance |q|^2 - 2 (q - (q.w) w).e + |e|^2 - (2 - |w|^2) (w.e)^2, for the
    query vector q and the normal w. `Queries` have q = a - (w.a) w + direction d, for the anchor a and the relation's
    translation d. Queries without a candidate transform form a single group.
    """

    def __init__(
        self,
        kernel_config: KernelConfig,
        queries: Queries | TransformedQueries,
        target_distances: Tensor,
        tile_size: int,
    ) -> None:
        """`target_distances` (queries,) float64 are the distances that candidates are compared with."""
        self.kernel_config = kernel_config
        has_hyperplanes = kernel_config.vectors_per_relation == 2
        group_ids, group_sizes, parameters = _group_queries(queries, has_hyperplanes)
        query_count = len(group_ids)

        padding_sizes = -group_sizes % tile_size
        preceding_padding = padding_sizes.cumsum(0) - padding_sizes
        self.group_offsets = torch.cat([group_sizes.new_zeros(1), (group_sizes + padding_sizes).cumsum(0)])
        self.query_slots = group_ids.argsort().argsort() + preceding_padding[group_ids]
        self.slot_queries = self._scatter_to_slots(torch.arange(query_count, device=group_ids.device), 0)

        self.candidate_parameters = parameters.float()
        if has_hyperplanes and kernel_config.distance not in L1_DISTANCES:
            self.candidate_parameters = (parameters * (2 - parameters.square().sum(1, keepdim=True)).sqrt()).float()

        self.vectors = self.candidate_parameters.new_zeros(len(self.slot_queries), kernel_config.padded_dim)
        self._target_values = torch.empty_like(target_distances)
        self._vector_norms = torch.empty_like(target_distances)
        batch_size = query_count if group_ids.is_cuda else PACKED_VALUES_PER_BATCH // kernel_config.padded_dim
        for batch in map(to_slice, split_range(range(query_count), batch_size)):
            query_parameters = parameters[group_ids[batch]]
            query_points = _compute_query_points(queries, batch, query_parameters)
            self._pack_batch(batch, query_points, query_parameters, target_distances[batch])

    @cached_property
    def cpu_scan_queries(self) -> ScanQueries:
        return create_scan_queries(
            self.kernel_config, self.vectors.numpy(), self.group_offsets.numpy(), self.candidate_parameters.numpy()
        )

    def compute_error_bounds(self, max_norm: float, rounding_error: float) -> tuple[Tensor, Tensor]:
        """Return the (slots,) bounds between which a scan value cannot be told from the target's.

        They hold for candidates with norms up to `max_norm`: the error of a sum of k terms is at most
        k * `rounding_error` * the sum of their magnitudes. No candidate transform increases a norm.
        """
        dim = self.kernel_config.dim
        if self.kernel_config.distance in L1_DISTANCES:
            magnitudes = self._vector_norms + 3 * dim**0.5 * max(max_norm, MIN_RELIABLE_NORM)
        elif self.kernel_config.distance == DOT:
            magnitudes = self._vector_norms * max(max_norm, MIN_RELIABLE_NORM)
        else:
            magnitudes = self._vector_norms * max_norm + 4 * max_norm**2 + 1e-6 * self._vector_norms**2
        errors = rounding_error * ((dim + 4) * magnitudes + 4 * self._target_values.abs()) + UNDERFLOW_ERROR
        if self.kernel_config.distance == COMPLEX_L1:  # a modulus whose square underflows is lost entirely
            errors += SQUARE_ROOT_ROUNDINGS * rounding_error * magnitudes + dim * MIN_RELIABLE_NORM
        lower_bounds = self._scatter_to_slots((self._target_values - errors).float(), PADDING_BOUND)
        upper_bounds = self._scatter_to_slots((self._target_values + errors).float(), PADDING_BOUND)
        return lower_bounds, upper_bounds

    def convert_distance_errors(self, errors: Tensor, max_norm: float) -> Tensor:
        """Return (slots,) bounds on the change of a scan value whose distance changes by `errors` (queries,)."""
        if self.kernel_config.distance == L2:  # the scan value is a squared distance
            errors = errors * (self._vector_norms + 2 * max_norm + errors)
        return self._scatter_to_slots(errors, 0)

    def is_within_float32_range(self, max_norm: float) -> bool:
        """Return whether scan values are finite for candidates with norms up to `max_norm`. NaN gives False."""
        max_query_norm = float(torch.cat([self.vectors, self.candidate_parameters]).norm(dim=1).max())
        return max_norm < MAX_NORM and max_query_norm < MAX_NORM

    def _pack_batch(self, batch: slice, query_points: Tensor, parameters: Tensor, target_distances: Tensor) -> None:
        """Store the vectors of the queries in `batch`, bounds on their norms, and their targets' scan values."""
        distance = self.kernel_config.distance
        if distance == DOT:
            vectors = -query_points
            self._target_values[batch] = target_distances
            self._vector_norms[batch] = query_points.norm(dim=1)
        elif distance in L1_DISTANCES:
            vectors = query_points
            self._target_values[batch] = target_distances
            self._vector_norms[batch] = query_points.abs().sum(1)
        else:
            is_scaling = self.kernel_config.candidate_transform == SCALING
            vectors = -2 * (query_points * parameters if is_scaling else project_vectors(query_points, parameters))
            squared_distances = target_distances.square() if distance == L2 else target_distances
            self._target_values[batch] = squared_distances - query_points.square().sum(1)
            self._vector_norms[batch] = 2 * query_points.norm(dim=1)
        self.vectors[self.query_slots[batch]] = vectors.float()

    def _scatter_to_slots(self, values: Tensor, padding_value: float) -> Tensor:
        slot_values = values.new_full((int(self.group_offsets[-1]),), padding_value)
        slot_values[self.query_slots] = values
        return slot_values


def project_vectors(vectors: Tensor, normals: Tensor) -> Tensor:
    return vectors - (normals * vectors).sum(1, keepdim=True) * normals


def _group_queries(queries: Queries | TransformedQueries, has_hyperplanes: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each query's group, each group's size, and each group's float64 candidate parameter, or zeros."""
    if isinstance(queries, Queries):
        group_keys = queries.relation_ids.long() * has_hyperplanes
        relation_ids, group_ids, group_sizes = group_keys.unique(return_inverse=True, return_counts=True)
        return group_ids, group_sizes, queries.relation_table[relation_ids, -1].double() * has_hyperplanes
    query_ids, group_ids, group_sizes = queries.group_query_ids.unique(return_inverse=True, return_counts=True)
    if queries.candidate_parameters is None:
        return group_ids, group_sizes, torch.zeros_like(queries.vectors[query_ids])
    return group_ids, group_sizes, queries.candidate_parameters[query_ids]


def _compute_query_points(queries: Queries | TransformedQueries, batch: slice, normals: Tensor) -> Tensor:
    """Return the float64 query vectors q of `batch`."""
    if isinstance(queries, TransformedQueries):
        return queries.vectors[batch]
    translations = queries.directions[batch, None] * queries.relation_table[queries.relation_ids[batch], 0]
    return project_vectors(queries.anchors[batch].double(), normals) + translations
