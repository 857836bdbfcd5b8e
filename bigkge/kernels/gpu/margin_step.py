"""The GPU training step for the margin loss, max(0, margin + positive distance - negative distance).

Programs write to the tables without locks, as the CPU's threads do.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels.gpu.comparators import (
    backpropagate_residual,
    compute_distance,
    compute_distance_grad,
    compute_residual,
)
from bigkge.kernels.gpu.losses import add_norm_penalty, compute_orthogonality_penalty
from bigkge.kernels.gpu.optimizer import RowGradient, TablePointers, compute_mean_square, overwrite_with_update
from bigkge.kernels.gpu.vector_ops import load_rows, load_stacked_rows


class MarginHyperparameters(NamedTuple):
    learning_rate: float
    margin: float
    penalty: float
    epsilon: float


class TripleTile(NamedTuple):
    """The embeddings that a tile of triples uses, or their gradients."""

    anchor: tensor
    target: tensor
    negative: tensor
    translation: tensor
    normal: tensor


class TripleIds(NamedTuple):
    anchor: tensor
    target: tensor
    negative: tensor
    relation: tensor


@triton.jit
def _load_embeddings(
    config: constexpr, entities: TablePointers, relations: TablePointers, ids: TripleIds, valid_mask: tensor
) -> TripleTile:
    anchor = load_rows(entities.embeddings, ids.anchor, valid_mask, config.padded_dim)
    target = load_rows(entities.embeddings, ids.target, valid_mask, config.padded_dim)
    negative = load_rows(entities.embeddings, ids.negative, valid_mask, config.padded_dim)
    translation, normal = load_stacked_rows(config, relations.embeddings, ids.relation, valid_mask, config.padded_dim)
    return TripleTile(anchor, target, negative, translation, normal)


@triton.jit
def _compute_margin_gradients(
    config: constexpr, rows: TripleTile, direction: tensor, weight: tensor, margin: tensor
) -> tuple[tensor, TripleTile]:
    """Return weight * (margin + positive distance - negative distance), and its gradients."""
    translation = rows.translation * direction
    positive_difference = rows.anchor - rows.target
    positive_residual = compute_residual(config, positive_difference, translation, rows.normal)
    positive_distance = compute_distance(config, positive_residual)
    negative_difference = rows.anchor - rows.negative
    negative_residual = compute_residual(config, negative_difference, translation, rows.normal)
    negative_distance = compute_distance(config, negative_residual)
    loss = weight * (margin + positive_distance - negative_distance)

    positive_residual_grad = compute_distance_grad(config, positive_residual, positive_distance, weight)
    negative_residual_grad = compute_distance_grad(config, negative_residual, negative_distance, -weight)
    positive_difference_grad, positive_normal_grad = backpropagate_residual(
        config, positive_difference, rows.normal, positive_residual_grad
    )
    negative_difference_grad, negative_normal_grad = backpropagate_residual(
        config, negative_difference, rows.normal, negative_residual_grad
    )
    return loss, TripleTile(
        anchor=positive_difference_grad + negative_difference_grad,
        target=-positive_difference_grad,
        negative=-negative_difference_grad,
        translation=(positive_residual_grad + negative_residual_grad) * direction,
        normal=positive_normal_grad + negative_normal_grad,
    )


@triton.jit
def _add_penalties(
    config: constexpr, rows: TripleTile, loss: tensor, grads: TripleTile, penalty: tensor, epsilon: tensor
) -> tuple[tensor, TripleTile]:
    """Return `loss` and `grads` with the soft constraints added."""
    anchor_grad, loss = add_norm_penalty(rows.anchor, grads.anchor, loss, penalty)
    target_grad, loss = add_norm_penalty(rows.target, grads.target, loss, penalty)
    negative_grad, loss = add_norm_penalty(rows.negative, grads.negative, loss, penalty)
    translation_grad = grads.translation
    normal_grad = grads.normal
    if config.vectors_per_relation == 2:
        penalty_loss, translation_penalty_grad, normal_penalty_grad = compute_orthogonality_penalty(
            rows.translation, rows.normal, penalty, epsilon
        )
        translation_grad += translation_penalty_grad
        normal_grad += normal_penalty_grad
        loss += penalty_loss
    return loss, TripleTile(anchor_grad, target_grad, negative_grad, translation_grad, normal_grad)


@triton.jit
def _update_entities(
    config: constexpr,
    entities: TablePointers,
    ids: TripleIds,
    update_mask: tensor,
    rows: TripleTile,
    grads: TripleTile,
    learning_rate: tensor,
) -> None:
    """An entity with several roles in a triple is written once, in its first role, with the sum of its gradients."""
    target_is_anchor = (ids.anchor == ids.target).to(tl.float32)
    negative_is_anchor = (ids.anchor == ids.negative).to(tl.float32)
    negative_is_target = (ids.target == ids.negative).to(tl.float32)
    anchor_square = compute_mean_square(config, grads.anchor)
    target_square = compute_mean_square(config, grads.target)
    negative_square = compute_mean_square(config, grads.negative)
    merged_into_anchor = target_is_anchor[:, None] * grads.target + negative_is_anchor[:, None] * grads.negative
    anchor_update = RowGradient(
        gradient=grads.anchor + merged_into_anchor,
        mean_square=anchor_square + target_is_anchor * target_square + negative_is_anchor * negative_square,
    )
    target_update = RowGradient(
        gradient=grads.target + negative_is_target[:, None] * grads.negative,
        mean_square=target_square + negative_is_target * negative_square,
    )
    negative_update = RowGradient(gradient=grads.negative, mean_square=negative_square)

    overwrite_with_update(
        config, entities, ids.anchor, update_mask, rows.anchor, anchor_update, learning_rate, config.unit_entities
    )
    target_mask = update_mask & (ids.anchor != ids.target)
    overwrite_with_update(
        config, entities, ids.target, target_mask, rows.target, target_update, learning_rate, config.unit_entities
    )
    negative_mask = update_mask & (ids.anchor != ids.negative) & (ids.target != ids.negative)
    overwrite_with_update(
        config,
        entities,
        ids.negative,
        negative_mask,
        rows.negative,
        negative_update,
        learning_rate,
        config.unit_entities,
    )


@triton.jit
def _update_relations(
    config: constexpr,
    relations: TablePointers,
    ids: TripleIds,
    update_mask: tensor,
    rows: TripleTile,
    grads: TripleTile,
    learning_rate: tensor,
) -> None:
    row_indices = ids.relation * config.vectors_per_relation
    if config.has_translation:
        update = RowGradient(grads.translation, compute_mean_square(config, grads.translation))
        overwrite_with_update(
            config, relations, row_indices, update_mask, rows.translation, update, learning_rate, NORMALIZE=False
        )
    if config.vectors_per_relation == 2:
        update = RowGradient(grads.normal, compute_mean_square(config, grads.normal))
        overwrite_with_update(
            config, relations, row_indices + 1, update_mask, rows.normal, update, learning_rate, NORMALIZE=True
        )


@triton.jit(
    do_not_specialize=["triple_count"],
    do_not_specialize_on_alignment=["anchor_ids", "target_ids", "negative_ids", "triple_weights"],
)
def run_margin_step(
    config: constexpr,
    entities: TablePointers,
    relations: TablePointers,
    anchor_ids: tensor,
    target_ids: tensor,
    negative_ids: tensor,
    relation_ids: tensor,
    directions: tensor,
    triple_weights: tensor,
    triple_count: tensor,
    hyperparameters: MarginHyperparameters,
    program_losses: tensor,
    TILE_ROWS: constexpr,
) -> None:
    """Train on a batch in place. Each program takes TILE_ROWS triples at a time, and stores the sum of its losses."""
    loss_sums = tl.zeros((TILE_ROWS, 1), tl.float32)
    for first_triple in range(tl.program_id(0) * TILE_ROWS, triple_count, tl.num_programs(0) * TILE_ROWS):
        i = first_triple + tl.arange(0, TILE_ROWS)
        valid_mask = i < triple_count
        ids = TripleIds(
            anchor=tl.load(anchor_ids + i, valid_mask, 0),
            target=tl.load(target_ids + i, valid_mask, 0),
            negative=tl.load(negative_ids + i, valid_mask, 0),
            relation=tl.load(relation_ids + i, valid_mask, 0),
        )
        direction = tl.load(directions + i, valid_mask, 0.0)[:, None]
        weight = tl.load(triple_weights + i, valid_mask, 0.0)[:, None]
        rows = _load_embeddings(config, entities, relations, ids, valid_mask)

        loss, grads = _compute_margin_gradients(config, rows, direction, weight, hyperparameters.margin)
        update_mask = valid_mask & (tl.reshape(loss, (TILE_ROWS,)) > 0)
        if config.use_penalty:
            penalty = weight * hyperparameters.penalty
            loss, grads = _add_penalties(config, rows, loss, grads, penalty, hyperparameters.epsilon)
        loss_sums += tl.where(update_mask[:, None], loss, 0.0)

        _update_entities(config, entities, ids, update_mask, rows, grads, hyperparameters.learning_rate)
        _update_relations(config, relations, ids, update_mask, rows, grads, hyperparameters.learning_rate)
        tl.debug_barrier()
    tl.store(program_losses + tl.program_id(0), tl.sum(loss_sums))
