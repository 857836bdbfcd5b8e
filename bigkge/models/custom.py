"""Validation of a user's model class, and removal of the inherited fast paths that would bypass its methods."""

import re
from dataclasses import fields
from inspect import getattr_static
from typing import Any

lazy import torch
lazy from torch import Tensor

from bigkge.config.overrides import validate_overrides
from bigkge.errors import InputError
from bigkge.kernels.config import NO_TRANSFORM
from bigkge.models.base import INVERSE_PREFIX, Model, Query

# A subclass that overrides only these attributes computes what its base class's kernels compute.
KERNEL_INDEPENDENT_ATTRIBUTES = {"defaults", "initialize_parameter", "represents_symmetry"}
# The fused comparator and the ranking scan never call these methods.
COMPARATOR_METHODS = {"score", "score_target", "build_query", "compare", "compute_distance"}
PARAMETER_NAME_PATTERN = "[a-z][a-z0-9_]*"
RESERVED_PARAMETER_NAMES = ("state", "threshold", "count")  # a snapshot uses relation_<name> for other arrays
PROBE_DIM = 64
PROBE_TRIPLE_COUNT = 3


def validate_declarations(model_class: type[Model]) -> None:
    """Raise InputError for a missing method or an invalid class attribute."""
    class_name = model_class.__name__
    comparator = model_class.comparator
    if comparator not in ("dot", "distance", None):
        raise InputError(f"{class_name}.comparator is {comparator!r}, but must be 'dot', 'distance' or None")
    has_transform = model_class.transform_query is not Model.transform_query
    has_score = model_class.score is not Model.score
    if not (has_transform or has_score):
        raise InputError(f"{class_name} must implement transform_query or score")
    if comparator is None and not has_score and model_class.compare is Model.compare:
        raise InputError(f"{class_name} implements transform_query, so its comparator must be 'dot' or 'distance'")

    if "model" in model_class.defaults:
        raise InputError(f"{class_name}.defaults must not contain 'model'")
    validate_overrides(model_class.defaults, f"{class_name}.defaults")

    parameter_names = [*model_class.relation_parameters, *model_class.shared_parameters]
    for name in parameter_names:
        is_reserved = name in RESERVED_PARAMETER_NAMES or name.startswith(INVERSE_PREFIX)
        if is_reserved or not re.fullmatch(PARAMETER_NAME_PATTERN, name) or parameter_names.count(name) > 1:
            raise InputError(
                f"{class_name} has the parameter {name!r}, but a name must be unique, match {PARAMETER_NAME_PATTERN}, "
                f"not start with {INVERSE_PREFIX!r}, and not be one of {', '.join(RESERVED_PARAMETER_NAMES)}"
            )


def remove_stale_fast_paths(model_class: type[Model], builtin_class: type[Model]) -> type[Model]:
    """Return a subclass of `model_class` in which every method that it overrides takes effect.

    `builtin_class` is its nearest built-in ancestor, or `Model`.
    """
    overridden_names = {
        name
        for name in dir(builtin_class)
        if not name.startswith("__") and getattr_static(model_class, name) is not getattr_static(builtin_class, name)
    }
    if overridden_names <= KERNEL_INDEPENDENT_ATTRIBUTES:
        return model_class

    attributes: dict[str, Any] = {"fused_transform": NO_TRANSFORM, "__module__": model_class.__module__}
    # A built-in model with a comparator implements these two only as faster forms of its own transform.
    if builtin_class.comparator is not None or "transform_query" in overridden_names:
        attributes |= {name: getattr(Model, name) for name in {"score", "score_relations"} - overridden_names}
    if overridden_names & COMPARATOR_METHODS:
        attributes |= _disable_comparator(model_class)
        if attributes.get("score", model_class.score) is Model.score:
            attributes["score"] = _score_by_tail_query
    if "constrain_entities" in overridden_names:  # training calls it only under `unit_entities`
        attributes["defaults"] = {"unit_entities": True} | model_class.defaults
    return type(model_class.__name__, (model_class,), attributes)


def validate_scores(model_class: type[Model]) -> None:
    """Score random triples. Raise InputError for a wrong shape, or a query for heads that contradicts `score`."""
    defaults = model_class.defaults
    model = model_class(
        distance=defaults.get("distance", "l2"),
        dim=defaults.get("dim", PROBE_DIM),
        slice_count=defaults.get("slices", 1),
    )
    generator = torch.Generator().manual_seed(0)
    table_shape = (model.count_table_rows(PROBE_TRIPLE_COUNT), model.vectors_per_relation, model.dim)
    table = torch.randn(table_shape, generator=generator, dtype=torch.float64)
    heads, tails = torch.randn((2, PROBE_TRIPLE_COUNT, model.dim), generator=generator, dtype=torch.float64)
    model = model.bind_shared_parameters(table)
    relations = model.constrain_relations(table[:PROBE_TRIPLE_COUNT])

    scores = model.score(heads, relations, tails)
    if scores.shape != (PROBE_TRIPLE_COUNT,):
        raise InputError(
            f"{model_class.__name__} returns scores of shape {tuple(scores.shape)} for entities of shape "
            f"{tuple(heads.shape)}, but the shape must be ({PROBE_TRIPLE_COUNT},)"
        )
    if defaults.get("reciprocal"):  # its queries all have direction 1
        return
    if not torch.allclose(scores, model.score_target(tails, relations, -1, heads), equal_nan=True):
        raise InputError(
            f"{model_class.__name__}.transform_query gives a triple different scores for direction 1 and -1: "
            "correct the query for heads, or put 'reciprocal': True in its defaults"
        )


def _score_by_tail_query(model: Model, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
    """An override of `score` also answers the queries for heads, so a user's comparison need not be symmetric."""
    return Model.score(model, head, relation, tail)


def _disable_comparator(model_class: type[Model]) -> dict[str, Any]:
    """Return the attributes that hide the comparator from the kernels, while `compare` still applies it."""

    def compare(model: Model, query: Query, candidate: Tensor) -> Tensor:
        field_values = {field.name: getattr(model, field.name) for field in fields(model)}
        return model_class(**field_values).compare(query, candidate)

    return {"comparator": None, "compare": compare}
