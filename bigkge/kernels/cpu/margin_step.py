"""The CPU training step for the margin loss: one negative per triple, and an update after every triple."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.comparators import (
    TripleGradients,
    TripleRows,
    backpropagate_residual,
    compute_distance,
    compute_distance_grad,
)
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel
from bigkge.kernels.cpu.optimizer import apply_update, update_adagrad_state
from bigkge.kernels.cpu.simd import Float32, Pointer, allocate_stack
from bigkge.kernels.cpu.structures import BatchArrays, TableArrays
from bigkge.kernels.cpu.vector_ops import (
    EPSILON_FP32,
    ONE,
    TWO,
    ZERO,
    add_scaled,
    dot,
    fill_zeros,
    get_normal,
    get_row,
    normalize_row,
    prefetch_row,
    store_scaled,
)

PREFETCH_DISTANCE = 8  # in triples


class MarginHyperparameters(NamedTuple):
    learning_rate: np.float32
    margin: np.float32
    penalty: np.float32
    epsilon: np.float32


@jit_inline
def _add_norm_penalty(config: KernelConfig, entity: Pointer, gradient: Pointer, penalty: Float32) -> Float32:
    """Return penalty * max(|entity|^2 - 1, 0), and add its gradient to `gradient`."""
    excess = dot(config, entity, entity) - ONE
    add_scaled(config, gradient, entity, TWO * penalty if excess > 0 else ZERO)
    return penalty * max(excess, ZERO)


@jit_inline
def _add_orthogonality_penalty(
    config: KernelConfig, relation: Pointer, gradient: Pointer, penalty: Float32, epsilon: Float32
) -> Float32:
    """Return penalty * max((w.d)^2 / |d|^2 - epsilon^2, 0), and add its gradient to `gradient`."""
    normal = get_normal(config, relation)
    normal_dot_translation = dot(config, normal, relation)
    ratio = normal_dot_translation / (dot(config, relation, relation) + EPSILON_FP32)
    excess = normal_dot_translation * ratio - epsilon * epsilon
    factor = TWO * penalty * ratio if excess > 0 else ZERO
    add_scaled(config, gradient, normal, factor)
    add_scaled(config, gradient, relation, -factor * ratio)
    add_scaled(config, get_normal(config, gradient), relation, factor)
    return penalty * max(excess, ZERO)


@cache
def create_margin_kernel(config: KernelConfig) -> Callable[..., float]:
    """Return a kernel that trains on a batch in place, and returns the sum of its losses, each times its weight."""
    padded_dim = config.padded_dim
    vectors_per_relation = config.vectors_per_relation
    relation_size = vectors_per_relation * padded_dim

    @jit_kernel
    def train_batch(
        entities: TableArrays,
        relations: TableArrays,
        batch: BatchArrays,
        triple_weights: np.ndarray,
        hyperparameters: MarginHyperparameters,
    ) -> float:
        learning_rate = hyperparameters.learning_rate
        anchor_grad = allocate_stack(padded_dim)
        target_grad = allocate_stack(padded_dim)
        negative_grad = allocate_stack(padded_dim)
        relation_grad = allocate_stack(relation_size)
        normal_grad = get_normal(config, relation_grad)
        positive_gradients = TripleGradients(anchor_grad, target_grad, relation_grad)
        negative_gradients = TripleGradients(anchor_grad, negative_grad, relation_grad)

        triple_count = len(batch.anchor_ids)
        total_loss = 0.0
        for i in range(triple_count):
            upcoming = min(i + PREFETCH_DISTANCE, triple_count - 1)
            prefetch_row(config, entities, batch.anchor_ids[upcoming])
            prefetch_row(config, entities, batch.target_ids[upcoming])
            prefetch_row(config, entities, batch.negative_ids[upcoming])
            for vector in range(vectors_per_relation):
                prefetch_row(config, relations, batch.relation_ids[upcoming] * vectors_per_relation + vector)

            # Forward pass.
            anchor_id = batch.anchor_ids[i]
            target_id = batch.target_ids[i]
            negative_id = batch.negative_ids[i]
            translation_index = batch.relation_ids[i] * vectors_per_relation
            direction = batch.directions[i]
            anchor = get_row(config, entities.values, anchor_id)
            target = get_row(config, entities.values, target_id)
            negative = get_row(config, entities.values, negative_id)
            relation = get_row(config, relations.values, translation_index)
            positive_triple = TripleRows(anchor, target, relation, direction)
            negative_triple = TripleRows(anchor, negative, relation, direction)
            positive_distance, positive_normal_dot_x = compute_distance(config, positive_triple, target_grad)
            negative_distance, negative_normal_dot_x = compute_distance(config, negative_triple, negative_grad)
            loss = hyperparameters.margin + positive_distance - negative_distance
            if loss <= 0:
                continue

            # Backward pass.
            weight = triple_weights[i]
            penalty = weight * hyperparameters.penalty
            loss *= weight
            fill_zeros(anchor_grad, padded_dim)
            fill_zeros(relation_grad, relation_size)
            compute_distance_grad(config, target_grad, positive_distance, ONE)
            compute_distance_grad(config, negative_grad, negative_distance, -ONE)
            if weight != ONE:  # without the branch, fast-math would reorder the division, and change its rounding
                store_scaled(config, target_grad, target_grad, weight)
                store_scaled(config, negative_grad, negative_grad, weight)
            backpropagate_residual(config, positive_triple, positive_normal_dot_x, positive_gradients)
            backpropagate_residual(config, negative_triple, negative_normal_dot_x, negative_gradients)
            if config.use_penalty:
                loss += _add_norm_penalty(config, anchor, anchor_grad, penalty)
                loss += _add_norm_penalty(config, target, target_grad, penalty)
                loss += _add_norm_penalty(config, negative, negative_grad, penalty)
                if vectors_per_relation == 2:
                    epsilon = hyperparameters.epsilon
                    loss += _add_orthogonality_penalty(config, relation, relation_grad, penalty, epsilon)
            total_loss += np.float64(loss)

            # Optimizer step, then constraints.
            anchor_mean_square = update_adagrad_state(config, entities, anchor_id, anchor_grad)
            target_mean_square = update_adagrad_state(config, entities, target_id, target_grad)
            negative_mean_square = update_adagrad_state(config, entities, negative_id, negative_grad)
            apply_update(config, entities, anchor_id, anchor_grad, anchor_mean_square, learning_rate)
            apply_update(config, entities, target_id, target_grad, target_mean_square, learning_rate)
            apply_update(config, entities, negative_id, negative_grad, negative_mean_square, learning_rate)
            if config.has_translation:
                mean_square = update_adagrad_state(config, relations, translation_index, relation_grad)
                apply_update(config, relations, translation_index, relation_grad, mean_square, learning_rate)
            if vectors_per_relation == 2:
                normal_index = translation_index + 1
                mean_square = update_adagrad_state(config, relations, normal_index, normal_grad)
                apply_update(config, relations, normal_index, normal_grad, mean_square, learning_rate)
                normalize_row(config, get_normal(config, relation))
            if config.unit_entities:
                normalize_row(config, anchor)
                normalize_row(config, target)
                normalize_row(config, negative)
        return total_loss

    return train_batch
