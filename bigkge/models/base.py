"""The interface of a model.

An entity is one vector (..., dim). A relation is a stack of vectors (..., vectors_per_relation, dim), into which its
parameters are packed. Leading dimensions broadcast, on any device and in any float type. A model that
`scores_numpy_arrays` computes its score without importing torch, which takes longer than a small query.

A relation table has `rows_per_relation` such stacks for each relation, followed by `shared_row_count` stacks that hold
the parameters shared by all relations. With reciprocal relations, row 2r answers relation r's queries for a tail, and
row 2r + 1 its queries for a head.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
lazy import torch
lazy from torch import Tensor
lazy from torch.nn.functional import normalize

from bigkge.errors import InputError
from bigkge.kernels.config import (
    COMPLEX_L1,
    DISTANCES,
    DOT,
    NO_TRANSFORM,
    PROJECTION,
    SCALING,
    TRANSLATION_TRANSFORMS,
)
from bigkge.models.functional import Array, compute_moduli, compute_norms, dot, get_array_module
from bigkge.models.parameter_layout import ParameterAxes, ParameterLayout
from bigkge.utils.partitioning import ceil_div

INVERSE_PREFIX = "inverse_"  # of the names of a reciprocal relation's parameters


class Query(NamedTuple):
    """The result of `Model.transform_query`: all that the comparator needs to score a candidate."""

    vector: Array  # (..., dim)
    candidate_parameter: Array | None = None  # (..., dim): the parameter of `Model.candidate_transform`
    offset: Array | None = None  # (...): added to every candidate's score


@dataclass(frozen=True)
class Model:
    """A score function: score = compare(transform_query(anchor, relation, direction), target).

    A subclass declares its parameters and its `comparator`, and implements `transform_query`. One whose score has no
    such form implements `score` instead, and trains and ranks far more slowly.
    """

    distance: str
    dim: int
    unit_entities: bool = False
    slice_count: int = 1
    reciprocal: bool = False
    shared_vectors: Array | None = field(default=None, compare=False, repr=False)  # see `bind_shared_parameters`

    relation_parameters: ClassVar[ParameterAxes] = {}
    shared_parameters: ClassVar[ParameterAxes] = {}
    defaults: ClassVar[dict[str, Any]] = {}  # overrides of the general default settings, by their public names
    comparator: ClassVar[Literal["dot", "distance"] | None] = None
    candidate_transform: ClassVar[int] = NO_TRANSFORM  # or PROJECTION or SCALING, before a distance
    fused_transform: ClassVar[int] = NO_TRANSFORM  # the kernels' equivalent of `transform_query`, if they have one
    is_complex: ClassVar[bool] = False  # an entity is dim / 2 real parts, followed by their imaginary parts
    represents_symmetry: ClassVar[bool] = False  # whether (h, r, t) and (t, r, h) can both outscore their self-loops

    def __post_init__(self) -> None:
        if self.is_complex and self.dim % 2:
            raise InputError(f"dim is {self.dim}, but must be even: it counts the floats of a complex vector")

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        """Return the query for the tails of `anchor` if `direction` is 1, and for its heads if it is -1."""
        raise NotImplementedError(f"{type(self).__name__} must implement transform_query or score")

    def build_query(self, anchor: Tensor, relation: Tensor, direction: Tensor | int) -> Query:
        """Return `transform_query` for one direction, or for a tensor (...) of directions."""
        if isinstance(direction, int):
            return self.transform_query(anchor, relation, direction)
        tail_query = self.transform_query(anchor, relation, 1)
        head_query = self.transform_query(anchor, relation, -1)

        def select_field(name: str, predicts_tail: Tensor) -> Any:
            tail_value = getattr(tail_query, name)
            return None if tail_value is None else torch.where(predicts_tail, tail_value, getattr(head_query, name))

        return Query(
            vector=select_field("vector", direction[..., None] > 0),
            candidate_parameter=select_field("candidate_parameter", direction[..., None] > 0),
            offset=select_field("offset", direction > 0),
        )

    def compare(self, query: Query, candidate: Tensor) -> Tensor:
        """Return the scores (...) of candidates (..., dim)."""
        parameter = query.candidate_parameter
        if parameter is not None and self.candidate_transform == PROJECTION:
            candidate = candidate - dot(parameter, candidate)[..., None] * parameter
        if parameter is not None and self.candidate_transform == SCALING:
            candidate = candidate * parameter
        if self.comparator == "dot":
            scores = dot(query.vector, candidate)
        else:
            scores = -self.compute_distance(query.vector - candidate)
        return scores if query.offset is None else scores + query.offset

    def score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        """Return the scores (...) of triples under one row of the relation table. Higher is more plausible."""
        return self.compare(self.transform_query(head, relation, 1), tail)

    def score_target(self, anchor: Tensor, relation: Tensor, direction: Tensor | int, target: Tensor) -> Tensor:
        """Return the scores with `target` as the tail where `direction` (...) is 1, and as the head where it is -1."""
        if type(self).score is Model.score:
            return self.compare(self.build_query(anchor, relation, direction), target)
        if isinstance(direction, int):
            return self.score(anchor, relation, target) if direction > 0 else self.score(target, relation, anchor)
        predicts_tail = direction[..., None] > 0
        head = torch.where(predicts_tail, anchor, target)
        tail = torch.where(predicts_tail, target, anchor)
        return self.score(head, relation, tail)

    def score_relations(self, head: Tensor, relations: Tensor, tail: Tensor) -> Tensor:
        """Return the scores (..., n) of entities (..., 1, dim) under `relations` (n, vectors_per_relation, dim)."""
        return self.score(head, relations, tail)

    def orient_queries(self, relation_ids: Array, directions: Array) -> tuple[Array, Array]:
        """Return the table row and the direction that answer each query. A reciprocal row always predicts a tail."""
        if not self.reciprocal:
            return relation_ids, directions
        return 2 * relation_ids + (directions < 0), get_array_module(directions).ones_like(directions)

    def compute_distance(self, residual: Tensor) -> Tensor:
        """Reduce `residual` (..., dim) to (...) with the model's distance function."""
        if self.distance == "squared_l2":
            return get_array_module(residual).square(residual).sum(-1)
        if self.distance == "l1" and self.is_complex:
            return compute_moduli(residual).sum(-1)
        return compute_norms(residual, 1 if self.distance == "l1" else 2)

    def initialize_parameter(self, name: str, noise: Tensor, initial_norm: float) -> Tensor:
        """Return the initial value of a parameter.

        `noise` has the parameter's shape, and is cut from random vectors of norm 1. `initial_norm` is the entities'.
        """
        if self.fused_transform != NO_TRANSFORM:
            return noise * initial_norm
        return noise * (0 if name.startswith("bias") else 1)

    def move_to_identity(self, initial_value: Tensor) -> Tensor:
        """Return a parameter near the one that leaves an entity unchanged, given its random `initial_value`."""
        return initial_value

    def constrain_entities(self, entities: Tensor) -> Tensor:
        """Project entities onto their feasible set. This follows initialization, updates and merges."""
        return normalize(entities, dim=-1) if self.unit_entities else entities

    def constrain_relations(self, relations: Tensor) -> Tensor:
        """Project relations onto their feasible set. This follows initialization, updates and merges."""
        return relations

    def compute_entity_penalty(self, entity: Tensor) -> Tensor:
        """Return the soft constraint max(|entity|^2 - 1, 0), of shape (...)."""
        return (entity.square().sum(-1) - 1).relu()

    def compute_relation_penalty(self, relation: Tensor, epsilon: float) -> Tensor:
        """Return the soft constraint on a relation, of shape (...). It is zero for a model that has none."""
        return relation.new_zeros(relation.shape[:-2])

    def compute_n3(self, values: Tensor) -> Tensor:
        """Return the N3 regularizer (...) of vectors (..., dim): the sum of their coordinates' cubed moduli."""
        return (compute_moduli(values) if self.is_complex else values.abs()).pow(3).sum(-1)

    def compute_relation_n3(self, relation: Tensor) -> Tensor:
        return self.compute_n3(relation).sum(-1)

    @property
    def kernel_distance(self) -> int:
        """The comparator, as a value of `KernelConfig.distance`."""
        if self.comparator == "dot":
            return DOT
        return COMPLEX_L1 if self.distance == "l1" and self.is_complex else DISTANCES[self.distance]

    @property
    def is_translational(self) -> bool:
        """Whether the query is a translation of the anchor, for which there are specialized kernels."""
        return self.fused_transform in TRANSLATION_TRANSFORMS

    @property
    def groups_by_relation(self) -> bool:
        """Whether a relation's parameters should be gathered once for many triples, since they may be large."""
        return self.fused_transform == NO_TRANSFORM

    @property
    def scores_numpy_arrays(self) -> bool:
        """Whether `score` also takes numpy arrays. Only a built-in transform is fused, and each of those does."""
        return self.fused_transform != NO_TRANSFORM

    @property
    def rows_per_relation(self) -> int:
        return 2 if self.reciprocal else 1

    @property
    def array_axes(self) -> dict[str, list[str]]:
        """The axis names of each array of `unpack_table`."""
        axes = {
            prefix + name: ["relation", *axis_names.split()]
            for prefix in self._name_prefixes
            for name, axis_names in self.relation_parameters.items()
        }
        return axes | {name: axis_names.split() for name, axis_names in self.shared_parameters.items()}

    @property
    def values_per_pair(self) -> int:
        """The number of intermediate values per (head, tail) pair, when `score` broadcasts heads against tails."""
        return self.dim

    @property
    def vectors_per_relation(self) -> int:
        return max(1, self._relation_layout.vector_count)

    @property
    def shared_row_count(self) -> int:
        """The number of rows at the end of a relation table that hold the shared parameters."""
        return ceil_div(self._shared_layout.vector_count, self.vectors_per_relation)

    def count_table_rows(self, relation_count: int) -> int:
        return relation_count * self.rows_per_relation + self.shared_row_count

    def bind_shared_parameters(self, table: Tensor, dtype: torch.dtype | None = None) -> Self:
        """Return a copy of this model that scores with the shared parameters in the last rows of `table`."""
        shared_rows = table[len(table) - self.shared_row_count :, :, : self.dim]
        return replace(self, shared_vectors=shared_rows.flatten(0, 1).to(dtype or table.dtype))

    def unpack_parameters(self, relation: Tensor) -> dict[str, Tensor]:
        """Return the parameters of `relation`, followed by the shared parameters, by name."""
        parameters = self._relation_layout.unpack_parameters(relation)
        if self.shared_parameters:
            assert self.shared_vectors is not None, "call bind_shared_parameters before using the shared parameters"
            parameters |= self._shared_layout.unpack_parameters(self.shared_vectors)
        return parameters

    def unpack_table(self, table: Tensor) -> dict[str, Tensor]:
        """Return every parameter of a relation table, by name."""
        relation_rows = table[: len(table) - self.shared_row_count, :, : self.dim]
        arrays: dict[str, Tensor] = {}
        for index, prefix in enumerate(self._name_prefixes):
            parameters = self._relation_layout.unpack_parameters(relation_rows[index :: self.rows_per_relation])
            arrays |= {prefix + name: values for name, values in parameters.items()}
        shared_vectors = table[len(relation_rows) :, :, : self.dim].flatten(0, 1)
        return arrays | self._shared_layout.unpack_parameters(shared_vectors)

    def pack_table(self, arrays: Mapping[str, Tensor], relation_count: int) -> Tensor:
        """Invert `unpack_table`. The result is (count_table_rows(relation_count), vectors_per_relation, dim)."""
        numpy_arrays = {name: values.numpy(force=True) for name, values in arrays.items()}
        return torch.from_numpy(self.pack_arrays(numpy_arrays, relation_count))

    def pack_arrays(self, arrays: Mapping[str, np.ndarray], relation_count: int) -> np.ndarray:
        """The equivalent of `pack_table` in numpy."""
        row_size = self.vectors_per_relation
        rows_by_prefix = []
        for prefix in self._name_prefixes:
            parameters = {name: arrays[prefix + name] for name in self.relation_parameters}
            rows_by_prefix.append(self._relation_layout.pack_parameters(parameters, relation_count, row_size))
        relation_rows = np.stack(rows_by_prefix, 1).reshape(-1, row_size, self.dim)
        shared_vectors = self._shared_layout.pack_parameters(arrays, 1, self.shared_row_count * row_size)
        shared_rows = shared_vectors.reshape(self.shared_row_count, row_size, self.dim)
        return np.concatenate([relation_rows, shared_rows])

    @property
    def _name_prefixes(self) -> list[str]:
        return ["", INVERSE_PREFIX] if self.reciprocal else [""]

    @cached_property
    def _relation_layout(self) -> ParameterLayout:
        return ParameterLayout(self.relation_parameters, self.dim, self.slice_count)

    @cached_property
    def _shared_layout(self) -> ParameterLayout:
        return ParameterLayout(self.shared_parameters, self.dim, self.slice_count)
