"""From a model's queries to the inputs of a comparator, for both ranking and top-k search.

A comparator is a distance (L1, L2, SQUARED_L2, COMPLEX_L1) or DOT. Its value for a query and a candidate decreases as
their score increases, and a scan computes it for all candidates at once.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bigkge.distributed.context import MAX_NORM
from bigkge.kernels.config import DOT, NO_TRANSFORM, PROJECTION, SCALING, SQUARED_L2, KernelConfig
from bigkge.models.base import Model, Query
from bigkge.models.relation_batching import map_by_relation
from bigkge.scoring.queries import Queries, TransformedQueries, project_vectors

CPU_VALUES_PER_BATCH = 1 << 16  # keeps the float64 temporaries of `Model.build_query` in cache
MAX_NORMAL_NORM = 1.001  # the scan's error bounds assume a normal of norm at most 1, up to rounding


class ComparatorQueries(NamedTuple):
    kernel_config: KernelConfig  # its `distance` is the comparator
    queries: Queries | TransformedQueries  # the first if the kernels compute the query, by translating the anchor


def has_comparator(model: Model) -> bool:
    """Without a comparator, every candidate goes through `Model.score`."""
    return model.comparator is not None


def orient_queries(model: Model, queries: Queries) -> Queries:
    """Replace the relation ids and directions of `queries` with the table rows and directions that answer them."""
    row_ids, directions = model.orient_queries(queries.relation_ids, queries.directions)
    return queries._replace(relation_ids=row_ids, directions=directions)


def build_comparator_queries(model: Model, queries: Queries) -> ComparatorQueries | None:
    """Return None if no float32 scan applies to the oriented `queries`. The result has their padding."""
    if not has_comparator(model):
        return None
    padded_dim = queries.anchors.shape[1]
    kernel_config = KernelConfig(model.dim, padded_dim, model.vectors_per_relation, model.kernel_distance)
    if model.is_translational:
        return ComparatorQueries(kernel_config, queries)

    transformed_queries = _transform_queries(model, queries)
    has_parameters = transformed_queries.candidate_parameters is not None
    candidate_transform = model.candidate_transform if has_parameters else NO_TRANSFORM
    if not _satisfies_scan_bounds(transformed_queries, candidate_transform):
        return None
    # The scans project their candidates if a relation has two vectors.
    vector_count = 2 if candidate_transform == PROJECTION else 1
    kernel_config = kernel_config._replace(vectors_per_relation=vector_count, candidate_transform=candidate_transform)
    return ComparatorQueries(kernel_config, transformed_queries)


def _transform_queries(model: Model, queries: Queries) -> TransformedQueries:
    """Evaluate `Model.build_query` in float64, once for each query."""
    model = model.bind_shared_parameters(queries.relation_table, torch.float64)
    relation_table = queries.relation_table[..., : model.dim]
    query_count, padded_dim = queries.anchors.shape
    batch_size = query_count if queries.anchors.is_cuda else max(1, CPU_VALUES_PER_BATCH // model.dim)
    vectors = queries.anchors.new_zeros(query_count, padded_dim, dtype=torch.float64)
    offsets = vectors.new_zeros(query_count)
    parameters = None
    for direction in map(int, queries.directions.unique()):
        direction_query_ids = (queries.directions == direction).nonzero()[:, 0]
        for query_ids in direction_query_ids.split(query_count if model.groups_by_relation else batch_size):
            anchors = queries.anchors.index_select(0, query_ids)[:, : model.dim]
            query = _build_query_batch(model, relation_table, queries.relation_ids[query_ids], anchors, direction)
            query = _normalize_query(model, query)
            vectors[query_ids, : model.dim] = query.vector
            if query.offset is not None:
                offsets[query_ids] = query.offset
            if query.candidate_parameter is not None:
                parameters = torch.zeros_like(vectors) if parameters is None else parameters
                parameters[query_ids, : model.dim] = query.candidate_parameter
    return TransformedQueries(vectors, offsets, parameters, _find_group_query_ids(queries, parameters))


def _build_query_batch(
    model: Model, relation_table: Tensor, relation_ids: Tensor, anchors: Tensor, direction: int
) -> Query:
    """Return the float64 queries of `anchors` (n, dim). Each field that is present has n rows."""
    if not model.groups_by_relation:
        return model.build_query(anchors.double(), relation_table.index_select(0, relation_ids).double(), direction)
    columns = map_by_relation(partial(_build_query_columns, model, direction), relation_table, relation_ids, anchors)
    parameters = columns[:, model.dim + 1 :]
    return Query(
        vector=columns[:, : model.dim],
        candidate_parameter=parameters if parameters.shape[1] else None,
        offset=columns[:, model.dim],
    )


def _build_query_columns(model: Model, direction: int, relations: Tensor, anchors: Tensor) -> Tensor:
    """Concatenate each query's vector, its offset and its candidate parameter, if it has one."""
    query = model.build_query(anchors, relations, direction)
    columns = pad(query.vector.expand_as(anchors), (0, 1))
    if query.offset is not None:
        columns[..., -1] = query.offset
    if query.candidate_parameter is None:
        return columns
    return torch.cat([columns, query.candidate_parameter.expand_as(anchors)], -1)


def _normalize_query(model: Model, query: Query) -> Query:
    """Return a query that orders the candidates identically, and whose products stay in float32's range.

    Its scores are divided by a power of two, which is exact. Under DOT, its vector has a norm below 1 and includes the
    candidate transform. Under SCALING, its parameters have magnitudes below 1.
    """
    vectors = query.vector
    parameters = None if model.candidate_transform == NO_TRANSFORM else query.candidate_parameter
    if model.kernel_distance == DOT:
        if parameters is not None:  # both transforms are symmetric linear maps
            is_scaling = model.candidate_transform == SCALING
            vectors = vectors * parameters if is_scaling else project_vectors(vectors, parameters)
        scales = _get_next_power_of_two(vectors.norm(dim=1))
        parameters = None
    elif parameters is not None and model.candidate_transform == SCALING:
        scales = _get_next_power_of_two(parameters.abs().amax(1))
        parameters = parameters / scales[:, None]
    else:
        return query._replace(candidate_parameter=parameters)
    score_scales = scales.square() if model.kernel_distance == SQUARED_L2 else scales
    offsets = None if query.offset is None else query.offset / score_scales
    return Query(vectors / scales[:, None], parameters, offsets)


def _get_next_power_of_two(magnitudes: Tensor) -> Tensor:
    """Return the smallest power of two above each magnitude, or 1 for zero."""
    return torch.where(magnitudes == 0, 1, magnitudes / torch.frexp(magnitudes).mantissa)


def _find_group_query_ids(queries: Queries, parameters: Tensor | None) -> Tensor:
    """Return the first query with each query's table row and direction, if both have the same candidate parameter."""
    if parameters is None:
        return torch.zeros_like(queries.relation_ids)
    query_ids = torch.arange(len(parameters), device=parameters.device)
    _, group_ids = (2 * queries.relation_ids + (queries.directions > 0)).unique(return_inverse=True)
    first_query_ids = query_ids.scatter_reduce(0, group_ids, query_ids, "amin", include_self=False)[group_ids]
    # A parameter may depend on the anchor, in which case the query is a group of its own.
    return torch.where((parameters == parameters[first_query_ids]).all(1), first_query_ids, query_ids)


def _satisfies_scan_bounds(queries: TransformedQueries, candidate_transform: int) -> bool:
    """Return whether the assumptions of `PackedQueries.compute_error_bounds` hold. NaN gives False."""
    if queries.candidate_parameters is not None:
        max_parameter_norm = MAX_NORMAL_NORM if candidate_transform == PROJECTION else MAX_NORM
        if not queries.candidate_parameters.norm(dim=1).max() < max_parameter_norm:
            return False
    return bool(queries.vectors.norm(dim=1).max() < MAX_NORM)
