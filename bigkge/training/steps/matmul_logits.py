"""The logits of all pairs of a chunk's queries and negatives, as matrix products with float32 sums.

A dot product is one matrix product. So is a squared distance, whose norms are extra columns of the operands:

    |q - e|^2           = [-2 q, |q|^2, 1] . [e, 1, |e|^2]
    |q - c e|^2         = [-2 q c, c^2, |q|^2] . [e, e^2, 1]
    |q - e + (w.e) w|^2 = |p - e|^2 + |q|^2 - |p|^2 - (v.e)^2, with p = q - (q.w) w and v = sqrt(2 - |w|^2) w

The operands may be rounded to bfloat16. The norms are then those of the rounded vectors, and take two columns each, so
that the expanded square does not cancel. Autograd differentiates the operands. The backward pass over the pairs is
written out, since its time is proportional to the number of passes over a (triples, negatives) matrix.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bigkge.kernels.config import DOT, EPSILON, L2, NO_TRANSFORM, PROJECTION, SCALING, SQUARED_L2
from bigkge.models.base import Model, Query
from bigkge.models.functional import dot
from bigkge.training.losses import MASKED_LOGIT

OPERAND_ALIGNMENT = 16  # the tensor cores need aligned row lengths, in the operands and in the logits
# The fraction of |q|^2 below which an expanded squared distance is rounding error.
CANCELLATION_FLOORS = {torch.float32: 1e-6, torch.bfloat16: 2.0**-12}


class LogitSettings(NamedTuple):
    temperature: float
    operand_dtype: torch.dtype
    reduces_logits: bool  # whether the result is the log of the sum of each query's exponentiated logits


class NegativeMatrix(NamedTuple):
    embeddings: Tensor  # (chunk_count, negative_count, dim)
    logit_biases: Tensor  # (chunk_count, 1, negative_count)
    excluded_mask: Tensor  # (chunk_count, chunk_size, negative_count)

    @staticmethod
    def create(ids: Tensor, log_counts: Tensor, embeddings: Tensor, target_ids: Tensor) -> NegativeMatrix:
        """`ids` and `log_counts` are (chunk_count, negative_count). A triple's own target is excluded."""
        return NegativeMatrix(embeddings, -log_counts[:, None], ids[:, None] == target_ids.view(len(ids), -1, 1))


class _Operands(NamedTuple):
    queries: Tensor  # (chunk_count, chunk_size, width)
    candidates: Tensor  # (chunk_count, negative_count, width)
    normals: Tensor | None = None  # v, with the shape of `queries`


def has_matmul_comparator(model: Model) -> bool:
    if model.comparator is None:
        return False
    if model.kernel_distance == DOT:
        return model.candidate_transform == NO_TRANSFORM
    # Only the built-in projection guarantees |w|^2 < 2.
    has_real_normal = model.candidate_transform != PROJECTION or model.is_translational
    return model.kernel_distance in (L2, SQUARED_L2) and has_real_normal


def compute_negative_logits(model: Model, query: Query, negatives: NegativeMatrix, settings: LogitSettings) -> Tensor:
    """Return temperature * score + bias for queries (chunk_count, chunk_size, dim), with MASKED_LOGIT where excluded.

    The result is (chunk_count, chunk_size, negative_count). With `settings.reduces_logits`, its last dimension is 1.
    """
    operands = _build_operands(model, query, negatives.embeddings, settings.operand_dtype)
    distance_floors = None
    if model.kernel_distance == L2:
        squared_norms = _compute_squared_norms(query.vector.detach())
        distance_floors = CANCELLATION_FLOORS[settings.operand_dtype] * squared_norms + EPSILON**2
    logit_factor = settings.temperature if model.kernel_distance == DOT else -settings.temperature
    logits: Tensor = _PairLogits.apply(*operands, distance_floors, logit_factor, negatives, settings)
    return logits if query.offset is None else logits + settings.temperature * query.offset[..., None]


def _build_operands(model: Model, query: Query, candidates: Tensor, dtype: torch.dtype) -> _Operands:
    vectors = query.vector
    parameter = query.candidate_parameter
    if model.kernel_distance == DOT:
        return _Operands(_concatenate_columns(vectors), _concatenate_columns(candidates))

    candidates = _round_values(candidates, dtype)
    candidate_ones = candidates.new_ones(*candidates.shape[:-1], 2)
    if parameter is not None and model.candidate_transform == SCALING:
        query_norms = _split_values(_compute_squared_norms(vectors), dtype)
        return _Operands(
            queries=_concatenate_columns(-2 * vectors * parameter, parameter.square(), query_norms),
            candidates=_concatenate_columns(candidates, candidates.square(), candidate_ones),
        )

    normals = None
    norm_differences: Tensor | float = 0.0
    if parameter is not None and model.candidate_transform == PROJECTION:
        normals = parameter * (2 - _compute_squared_norms(parameter)).sqrt()
        vectors = vectors - dot(vectors, parameter)[..., None] * parameter
        norm_differences = _compute_squared_norms(query.vector) - _compute_squared_norms(vectors)
    vectors = _round_values(vectors, dtype)
    query_norms = _split_values(_compute_squared_norms(vectors) + norm_differences, dtype)
    candidate_norms = _split_values(_compute_squared_norms(candidates), dtype)
    queries = _concatenate_columns(-2 * vectors, query_norms, torch.ones_like(query_norms))
    return _Operands(
        queries=queries,
        candidates=_concatenate_columns(candidates, candidate_ones, candidate_norms),
        normals=None if normals is None else pad(normals, (0, queries.shape[-1] - model.dim)),
    )


def _compute_squared_norms(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1, keepdim=True)


def _round_values(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values` rounded to the precision of `dtype`. Their gradient stays in float32, since its terms cancel."""
    if dtype == values.dtype:
        return values
    with torch.no_grad():
        rounding_errors = values.to(dtype) - values
    return values + rounding_errors


def _split_values(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (..., 2) whose sum is `values` (..., 1), with twice the precision of `dtype` when rounded to it."""
    high_parts = _round_values(values, dtype)
    return torch.cat([high_parts, (values - high_parts).detach()], -1)


def _concatenate_columns(*blocks: Tensor) -> Tensor:
    """Concatenate along the last dimension, with zeros up to a multiple of OPERAND_ALIGNMENT."""
    padding = -sum(block.shape[-1] for block in blocks) % OPERAND_ALIGNMENT
    if len(blocks) == 1 and not padding:
        return blocks[0]
    return torch.cat([*blocks, blocks[0].new_zeros(*blocks[0].shape[:-1], padding)], -1)


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return the batched product in float32. `left` is first rounded to the type of `right`."""
    left = left.to(right.dtype)
    if right.dtype == torch.float32 or right.is_cpu:  # the CPU has no `out_dtype`; this gives the same sums
        return torch.bmm(left.float(), right.float())
    return torch.bmm(left, right, out_dtype=torch.float32)


class _PairLogits(torch.autograd.Function):
    """logit = logit_factor * f(query . candidate - (normal . candidate)^2) + bias

    f is the square root if there are `distance_floors`, and otherwise the identity.
    """

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        candidates: Tensor,
        normals: Tensor | None,
        distance_floors: Tensor | None,
        logit_factor: float,
        negatives: NegativeMatrix,
        settings: LogitSettings,
    ) -> Tensor:
        candidates = candidates.to(settings.operand_dtype)
        context.save_for_backward(queries, candidates, normals)
        context.logit_factor = logit_factor
        context.distances = None
        context.exp_logits = None

        values = _multiply_matrices(queries, candidates.mT)
        if normals is not None:
            context.normal_products = _multiply_matrices(normals, candidates.mT)
            values.addcmul_(context.normal_products, context.normal_products, value=-1)
        if distance_floors is not None:
            context.distances = values.clamp_(min=distance_floors).sqrt_()
        logits = torch.add(negatives.logit_biases, values, alpha=logit_factor)
        logits.masked_fill_(negatives.excluded_mask, MASKED_LOGIT)
        if not settings.reduces_logits:
            return logits

        # Rounding after the subtraction is accurate for the logits near the maximum, which dominate the sum.
        max_logits = logits.amax(-1, keepdim=True)
        shifted_logits = torch.sub(logits, max_logits, out=torch.empty_like(logits, dtype=settings.operand_dtype))
        context.exp_logits = shifted_logits.exp_()
        context.exp_sums = context.exp_logits.sum(-1, keepdim=True, dtype=torch.float32)
        return max_logits + context.exp_sums.log()

    @staticmethod
    def backward(context: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient of a pair's value is pair_grads * row_factors. The factors scale the smaller operands."""
        (output_grad,) = output_grads
        queries, candidates, normals = context.saved_tensors
        dtype = candidates.dtype
        if context.exp_logits is None:
            pair_grads = output_grad.to(dtype, copy=True)
            row_factors = context.logit_factor
        else:
            pair_grads = context.exp_logits
            row_factors = context.logit_factor * output_grad / context.exp_sums
        if context.distances is not None:
            pair_grads.div_(context.distances)
            row_factors = row_factors / 2

        query_grads = row_factors * _multiply_matrices(pair_grads, candidates)
        candidate_grads = _multiply_matrices(pair_grads.mT, (row_factors * queries).to(dtype))
        normal_grads = None
        if normals is not None:
            pair_grads.mul_(context.normal_products)
            row_factors = -2 * row_factors
            normal_grads = row_factors * _multiply_matrices(pair_grads, candidates)
            candidate_grads += _multiply_matrices(pair_grads.mT, (row_factors * normals).to(dtype))
        return query_grads, candidate_grads, normal_grads, None, None, None, None
