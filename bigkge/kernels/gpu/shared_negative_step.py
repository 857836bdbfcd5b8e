"""The GPU training step for the softmax and sigmoid losses, whose negatives a chunk of triples shares.

The algebra is that of `bigkge.kernels.cpu.shared_negative_step`. For an anchor a, a translation d times the triple's
direction, a normal w and a negative e, let q = a - (w.a) w + d, p = q - (w.d) w and s = w.e. Then

    distance^2 = |q|^2 - 2 p.e + |e|^2 - s^2

The weight c of a triple and a negative is 2 dloss/d(distance^2), or dloss/ddistance under L1.

A program takes one chunk at a time through the stages below. Its workspace stays in the L2 cache, and a barrier
separates the stages. Updates are atomic additions: only renormalizing a row can overwrite another program's update.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from bigkge.kernels.gpu.comparators import (
    L1,
    L2,
    backpropagate_residual,
    compute_distance,
    compute_distance_grad,
    compute_residual,
)
from bigkge.kernels.gpu.losses import MASKED_DISTANCE, Distances, compute_shared_negative_loss
from bigkge.kernels.gpu.matmul import ABS_DIFF, MULTIPLY, SIGN_GRAD, StridedMatrix, matmul, transpose_matrix
from bigkge.kernels.gpu.optimizer import TablePointers, apply_atomic_update, update_adagrad_state
from bigkge.kernels.gpu.vector_ops import EPSILON, dot, load_rows, load_stacked_rows, normalize_rows, store_rows
from bigkge.kernels.gpu.workspace import (
    POSITIVE_DISTANCE,
    POSITIVE_DISTANCE_GRAD,
    QUERY_SQUARED_NORM,
    SELF_LOOP_DISTANCE,
    SELF_LOOP_DISTANCE_GRAD,
    SUM_C,
    SUM_CS,
    SUM_CS2,
    WorkspaceBuffers,
    get_buffer_pointers,
    load_row_stat,
    store_row_stat,
)

CANCELLATION_FLOOR = constexpr(1e-6)  # the fraction of |q|^2 + |e|^2 below which distance^2 is rounding error


class SharedNegativeHyperparameters(NamedTuple):
    learning_rate: float
    temperature: float
    margin: float


class ChunkShape(NamedTuple):
    """The compile-time sizes of the step, which the kernels call `shape`."""

    chunk_size: int
    negative_count: int
    tile_rows: int  # of a tile of embeddings
    weight_tile_rows: int  # of a tile with a column for each negative
    workspace_size: int  # floats for each program


class ChunkPointers(NamedTuple):
    """One chunk of a batch. The batch's last chunk may have fewer than `chunk_size` triples."""

    anchor_ids: tensor
    target_ids: tensor
    negative_ids: tensor
    relation_ids: tensor
    directions: tensor
    self_loop_weights: tensor
    triple_weights: tensor
    triple_count: tensor


@triton.jit
def _gather_negatives(
    config: constexpr, shape: constexpr, entities: TablePointers, chunk: ChunkPointers, buffers: WorkspaceBuffers
) -> None:
    for first_negative in range(0, shape.negative_count, shape.tile_rows):
        j = first_negative + tl.arange(0, shape.tile_rows)
        valid_mask = j < shape.negative_count
        negative_ids = tl.load(chunk.negative_ids + j, valid_mask, 0)
        negatives = load_rows(entities.embeddings, negative_ids, valid_mask, config.padded_dim)
        store_rows(buffers.negative_rows, j, valid_mask, config.padded_dim, negatives)
        tl.store(buffers.negative_squared_norms + j, tl.sum(negatives * negatives, 1), valid_mask)


@triton.jit
def _build_queries(
    config: constexpr,
    shape: constexpr,
    entities: TablePointers,
    relations: TablePointers,
    chunk: ChunkPointers,
    buffers: WorkspaceBuffers,
) -> None:
    """Store each triple's [p; w], |q|^2, positive distance and self-loop distance."""
    for first_triple in range(0, chunk.triple_count, shape.tile_rows):
        i = first_triple + tl.arange(0, shape.tile_rows)
        valid_mask = i < chunk.triple_count
        anchor_ids = tl.load(chunk.anchor_ids + i, valid_mask, 0)
        anchor = load_rows(entities.embeddings, anchor_ids, valid_mask, config.padded_dim)
        target_ids = tl.load(chunk.target_ids + i, valid_mask, 0)
        target = load_rows(entities.embeddings, target_ids, valid_mask, config.padded_dim)
        relation_ids = tl.load(chunk.relation_ids + i, valid_mask, 0)
        translation, normal = load_stacked_rows(
            config, relations.embeddings, relation_ids, valid_mask, config.padded_dim
        )
        translation *= tl.load(chunk.directions + i, valid_mask, 0.0)[:, None]

        query = compute_residual(config, anchor, translation, normal)
        store_row_stat(buffers, i, valid_mask, QUERY_SQUARED_NORM, dot(query, query))
        residual = compute_residual(config, anchor - target, translation, normal)
        store_row_stat(buffers, i, valid_mask, POSITIVE_DISTANCE, compute_distance(config, residual))
        store_row_stat(buffers, i, valid_mask, SELF_LOOP_DISTANCE, compute_distance(config, translation))

        stacked_indices = i * config.vectors_per_relation
        if config.vectors_per_relation == 2:
            projected_query = query - normal * dot(translation, normal)
            store_rows(buffers.queries, stacked_indices, valid_mask, config.padded_dim, projected_query)
            store_rows(buffers.queries, stacked_indices + 1, valid_mask, config.padded_dim, normal)
        else:
            store_rows(buffers.queries, stacked_indices, valid_mask, config.padded_dim, query)

        # Other programs may update these rows meanwhile, so the gradient buffers keep a copy for the backward pass.
        store_rows(buffers.anchor_grads, i, valid_mask, config.padded_dim, anchor)
        store_rows(buffers.target_grads, i, valid_mask, config.padded_dim, target)
        store_rows(buffers.relation_grads, stacked_indices, valid_mask, config.padded_dim, translation)


@triton.jit
def _compare_queries_with_negatives(
    config: constexpr, shape: constexpr, chunk: ChunkPointers, buffers: WorkspaceBuffers
) -> None:
    """Store [p.e; w.e] for every triple and negative in `weights`. Under L1, store the distance itself."""
    TERM: constexpr = ABS_DIFF if config.distance == L1 else MULTIPLY
    matmul(
        TERM,
        output=buffers.weights,
        left=StridedMatrix(buffers.queries, config.padded_dim, 1),
        right=transpose_matrix(StridedMatrix(buffers.negative_rows, config.padded_dim, 1)),
        centers=None,
        row_count=chunk.triple_count * config.vectors_per_relation,
        inner_count=config.padded_dim,
        COLUMN_COUNT=shape.negative_count,
    )


@triton.jit
def _expand_distances(
    config: constexpr, query_dot_negative: tensor, normal_dot_negative: tensor, squared_norm_sum: tensor
) -> tensor:
    """Return the L2 or squared L2 distances from p.e, s and |q|^2 + |e|^2."""
    distances = squared_norm_sum - 2 * query_dot_negative - normal_dot_negative * normal_dot_negative
    distances = tl.maximum(distances, squared_norm_sum * CANCELLATION_FLOOR + EPSILON * EPSILON)
    if config.distance == L2:
        distances = tl.sqrt(distances)
    return distances


@triton.jit
def _compute_weights(
    config: constexpr,
    shape: constexpr,
    chunk: ChunkPointers,
    buffers: WorkspaceBuffers,
    hyperparameters: SharedNegativeHyperparameters,
) -> tensor:
    """Replace the products in `weights` with [c; c s], store the sums of the weights, and return the chunk's loss."""
    TILE_ROWS: constexpr = shape.weight_tile_rows
    j = tl.arange(0, triton.next_power_of_2(shape.negative_count))
    negative_mask = j < shape.negative_count
    negative_ids = tl.load(chunk.negative_ids + j, negative_mask, 0)[None, :]
    negative_squared_norms = tl.load(buffers.negative_squared_norms + j, negative_mask, 0.0)[None, :]
    column_sums = tl.zeros((TILE_ROWS, j.shape[0]), tl.float32)
    loss_sums = tl.zeros((TILE_ROWS, 1), tl.float32)
    for first_triple in range(0, chunk.triple_count, TILE_ROWS):
        i = first_triple + tl.arange(0, TILE_ROWS)
        valid_mask = i < chunk.triple_count
        products, normal_dot_negative = load_stacked_rows(config, buffers.weights, i, valid_mask, shape.negative_count)
        if config.distance == L1:
            negative_distances = products
        else:
            squared_norm_sum = negative_squared_norms + load_row_stat(buffers, i, valid_mask, QUERY_SQUARED_NORM)
            negative_distances = _expand_distances(config, products, normal_dot_negative, squared_norm_sum)

        target_ids = tl.load(chunk.target_ids + i, valid_mask, 0)[:, None]
        is_masked = (negative_ids == target_ids) | (j[None, :] >= shape.negative_count)
        negative_distances = tl.where(is_masked, MASKED_DISTANCE, negative_distances)
        self_loop_weight = tl.load(chunk.self_loop_weights + i, valid_mask, 0.0)[:, None]
        anchor_ids = tl.load(chunk.anchor_ids + i, valid_mask, 0)[:, None]
        has_self_loop = (anchor_ids != target_ids) & (self_loop_weight > 0)
        distances = Distances(
            positive=load_row_stat(buffers, i, valid_mask, POSITIVE_DISTANCE),
            negatives=negative_distances,
            self_loop=tl.where(
                has_self_loop, load_row_stat(buffers, i, valid_mask, SELF_LOOP_DISTANCE), MASKED_DISTANCE
            ),
        )
        triple_weight = tl.load(chunk.triple_weights + i, valid_mask, 0.0)[:, None]
        loss, distance_grads = compute_shared_negative_loss(
            config,
            distances,
            self_loop_weight,
            triple_weight,
            valid_mask,
            hyperparameters.temperature,
            hyperparameters.margin,
        )
        loss_sums += loss

        if config.distance == L1:
            weights = distance_grads.negatives
        elif config.distance == L2:
            weights = distance_grads.negatives / negative_distances
        else:
            weights = distance_grads.negatives * 2
        column_sums += weights
        tl.debug_barrier()  # every warp must have read the products before any overwrites them
        store_rows(buffers.weights, i * config.vectors_per_relation, valid_mask, shape.negative_count, weights)
        store_row_stat(buffers, i, valid_mask, SUM_C, tl.sum(weights, 1, keep_dims=True))
        store_row_stat(buffers, i, valid_mask, POSITIVE_DISTANCE_GRAD, distance_grads.positive)
        store_row_stat(buffers, i, valid_mask, SELF_LOOP_DISTANCE_GRAD, distance_grads.self_loop)
        if config.vectors_per_relation == 2:
            normal_weights = weights * normal_dot_negative
            store_rows(buffers.weights, i * 2 + 1, valid_mask, shape.negative_count, normal_weights)
            store_row_stat(buffers, i, valid_mask, SUM_CS, dot(weights, normal_dot_negative))
            store_row_stat(buffers, i, valid_mask, SUM_CS2, dot(normal_weights, normal_dot_negative))
    tl.store(buffers.column_sums + j, tl.sum(column_sums, 0), negative_mask)
    return tl.sum(loss_sums)


@triton.jit
def _compute_weighted_sums(
    config: constexpr, shape: constexpr, chunk: ChunkPointers, buffers: WorkspaceBuffers
) -> None:
    """Store the weighted sum of the negatives for each query, and of the queries for each negative."""
    TERM: constexpr = SIGN_GRAD if config.distance == L1 else MULTIPLY
    stacked_row_count = chunk.triple_count * config.vectors_per_relation
    weights = StridedMatrix(buffers.weights, shape.negative_count, 1)
    matmul(
        TERM,
        output=buffers.weighted_negative_sums,
        left=weights,
        right=StridedMatrix(buffers.negative_rows, config.padded_dim, 1),
        centers=buffers.queries,
        row_count=stacked_row_count,
        inner_count=shape.negative_count,
        COLUMN_COUNT=config.padded_dim,
    )
    matmul(
        TERM,
        output=buffers.negative_grads,
        left=transpose_matrix(weights),
        right=StridedMatrix(buffers.queries, config.padded_dim, 1),
        centers=buffers.negative_rows,
        row_count=shape.negative_count,
        inner_count=stacked_row_count,
        COLUMN_COUNT=config.padded_dim,
    )


@triton.jit
def _store_gradient(
    config: constexpr,
    gradient_buffer: tensor,
    buffer_indices: tensor,
    table: TablePointers,
    row_indices: tensor,
    valid_mask: tensor,
    gradient: tensor,
) -> None:
    """Keep a gradient until the chunk's update, and add it to the Adagrad state of its row in `table`."""
    store_rows(gradient_buffer, buffer_indices, valid_mask, config.padded_dim, gradient)
    update_adagrad_state(config, table, row_indices, valid_mask, gradient)


@triton.jit
def _compute_triple_gradients(
    config: constexpr,
    shape: constexpr,
    entities: TablePointers,
    relations: TablePointers,
    chunk: ChunkPointers,
    buffers: WorkspaceBuffers,
) -> None:
    """Replace the copies of the anchors, targets and relations in the gradient buffers with their gradients."""
    for first_triple in range(0, chunk.triple_count, shape.tile_rows):
        i = first_triple + tl.arange(0, shape.tile_rows)
        valid_mask = i < chunk.triple_count
        stacked_indices = i * config.vectors_per_relation
        anchor = load_rows(buffers.anchor_grads, i, valid_mask, config.padded_dim)
        target = load_rows(buffers.target_grads, i, valid_mask, config.padded_dim)
        translation = load_rows(buffers.relation_grads, stacked_indices, valid_mask, config.padded_dim)
        query, normal = load_stacked_rows(config, buffers.queries, i, valid_mask, config.padded_dim)
        sum_ce, sum_cse = load_stacked_rows(config, buffers.weighted_negative_sums, i, valid_mask, config.padded_dim)
        sum_c = load_row_stat(buffers, i, valid_mask, SUM_C)

        # The positive triple.
        difference = anchor - target
        residual = compute_residual(config, difference, translation, normal)
        distance = compute_distance(config, residual)
        distance_grad = load_row_stat(buffers, i, valid_mask, POSITIVE_DISTANCE_GRAD)
        residual_grad = compute_distance_grad(config, residual, distance, distance_grad)
        difference_grad, normal_grad = backpropagate_residual(config, difference, normal, residual_grad)

        # The negatives. `query_grad` is the gradient of their residuals, summed.
        query_grad = sum_ce if config.distance == L1 else query * sum_c - sum_ce
        anchor_grad = difference_grad + query_grad
        if config.vectors_per_relation == 2:
            normal_dot_translation = dot(translation, normal)
            sum_cs = load_row_stat(buffers, i, valid_mask, SUM_CS)
            sum_cs2 = load_row_stat(buffers, i, valid_mask, SUM_CS2)
            anchor_grad += normal * sum_cs
            query_grad += normal * (sum_cs + sum_c * normal_dot_translation)
            normal_grad += (query + normal * normal_dot_translation) * sum_cs - sum_cse + normal * sum_cs2
            normal_grad -= query_grad * dot(anchor, normal) + (anchor * sum_c - sum_ce) * normal_dot_translation

        # The self-loop, whose residual is the translation.
        self_loop_distance = compute_distance(config, translation)
        self_loop_distance_grad = load_row_stat(buffers, i, valid_mask, SELF_LOOP_DISTANCE_GRAD)
        self_loop_grad = compute_distance_grad(config, translation, self_loop_distance, self_loop_distance_grad)
        translation_grad = residual_grad + (query_grad + self_loop_grad)

        anchor_ids = tl.load(chunk.anchor_ids + i, valid_mask, 0)
        target_ids = tl.load(chunk.target_ids + i, valid_mask, 0)
        relation_rows = tl.load(chunk.relation_ids + i, valid_mask, 0) * config.vectors_per_relation
        direction = tl.load(chunk.directions + i, valid_mask, 0.0)[:, None]
        _store_gradient(config, buffers.anchor_grads, i, entities, anchor_ids, valid_mask, anchor_grad)
        _store_gradient(config, buffers.target_grads, i, entities, target_ids, valid_mask, -difference_grad)
        if config.has_translation:
            translation_grad *= direction
            _store_gradient(
                config, buffers.relation_grads, stacked_indices, relations, relation_rows, valid_mask, translation_grad
            )
        if config.vectors_per_relation == 2:
            normal_indices = stacked_indices + 1
            _store_gradient(
                config, buffers.relation_grads, normal_indices, relations, relation_rows + 1, valid_mask, normal_grad
            )


@triton.jit
def _compute_negative_gradients(
    config: constexpr, shape: constexpr, entities: TablePointers, chunk: ChunkPointers, buffers: WorkspaceBuffers
) -> None:
    """Complete `negative_grads`, which holds the weighted sums of the queries. Under L1 those are the gradients."""
    for first_negative in range(0, shape.negative_count, shape.tile_rows):
        j = first_negative + tl.arange(0, shape.tile_rows)
        valid_mask = j < shape.negative_count
        gradient = load_rows(buffers.negative_grads, j, valid_mask, config.padded_dim)
        if config.distance != L1:
            negatives = load_rows(buffers.negative_rows, j, valid_mask, config.padded_dim)
            gradient = negatives * tl.load(buffers.column_sums + j, valid_mask, 0.0)[:, None] - gradient
        negative_ids = tl.load(chunk.negative_ids + j, valid_mask, 0)
        _store_gradient(config, buffers.negative_grads, j, entities, negative_ids, valid_mask, gradient)


@triton.jit
def _apply_gradients(
    config: constexpr,
    shape: constexpr,
    table: TablePointers,
    ids: tensor,
    id_count: tensor,
    gradient_buffer: tensor,
    learning_rate: tensor,
    VECTORS_PER_ID: constexpr,
) -> None:
    for first_vector in range(0, id_count * VECTORS_PER_ID, shape.tile_rows):
        i = first_vector + tl.arange(0, shape.tile_rows)
        valid_mask = i < id_count * VECTORS_PER_ID
        row_indices = tl.load(ids + i // VECTORS_PER_ID, valid_mask, 0) * VECTORS_PER_ID + i % VECTORS_PER_ID
        gradient = load_rows(gradient_buffer, i, valid_mask, config.padded_dim)
        apply_atomic_update(config, table, row_indices, valid_mask, gradient, learning_rate)


@triton.jit
def _update_tables(
    config: constexpr,
    shape: constexpr,
    entities: TablePointers,
    relations: TablePointers,
    chunk: ChunkPointers,
    buffers: WorkspaceBuffers,
    learning_rate: tensor,
) -> None:
    triple_count = chunk.triple_count
    _apply_gradients(config, shape, entities, chunk.anchor_ids, triple_count, buffers.anchor_grads, learning_rate, 1)
    _apply_gradients(config, shape, entities, chunk.target_ids, triple_count, buffers.target_grads, learning_rate, 1)
    _apply_gradients(
        config, shape, entities, chunk.negative_ids, shape.negative_count, buffers.negative_grads, learning_rate, 1
    )
    if config.has_translation:
        _apply_gradients(
            config,
            shape,
            relations,
            chunk.relation_ids,
            triple_count,
            buffers.relation_grads,
            learning_rate,
            config.vectors_per_relation,
        )


@triton.jit
def _normalize_last_vectors(
    config: constexpr, shape: constexpr, table: TablePointers, ids: tensor, id_count: tensor, VECTORS_PER_ID: constexpr
) -> None:
    """Scale the last vector of each id to norm 1: an entity's embedding, or a relation's normal."""
    for first_id in range(0, id_count, shape.tile_rows):
        i = first_id + tl.arange(0, shape.tile_rows)
        valid_mask = i < id_count
        row_indices = tl.load(ids + i, valid_mask, 0) * VECTORS_PER_ID + VECTORS_PER_ID - 1
        unit_rows = normalize_rows(load_rows(table.embeddings, row_indices, valid_mask, config.padded_dim))
        tl.debug_barrier()  # an id may repeat, and no warp may read a row that another has partly written
        store_rows(table.embeddings, row_indices, valid_mask, config.padded_dim, unit_rows)
        tl.debug_barrier()


@triton.jit
def _apply_constraints(
    config: constexpr, shape: constexpr, entities: TablePointers, relations: TablePointers, chunk: ChunkPointers
) -> None:
    if config.vectors_per_relation == 2:
        _normalize_last_vectors(config, shape, relations, chunk.relation_ids, chunk.triple_count, 2)
    if config.unit_entities:
        _normalize_last_vectors(config, shape, entities, chunk.anchor_ids, chunk.triple_count, 1)
        _normalize_last_vectors(config, shape, entities, chunk.target_ids, chunk.triple_count, 1)
        _normalize_last_vectors(config, shape, entities, chunk.negative_ids, shape.negative_count, 1)


@triton.jit(
    do_not_specialize=["triple_count"],
    do_not_specialize_on_alignment=[
        "anchor_ids",
        "target_ids",
        "negative_ids",
        "relation_ids",
        "directions",
        "self_loop_weights",
        "triple_weights",
    ],
)
def run_shared_negative_step(
    config: constexpr,
    shape: constexpr,
    entities: TablePointers,
    relations: TablePointers,
    anchor_ids: tensor,
    target_ids: tensor,
    negative_ids: tensor,
    relation_ids: tensor,
    directions: tensor,
    self_loop_weights: tensor,
    triple_weights: tensor,
    triple_count: tensor,
    hyperparameters: SharedNegativeHyperparameters,
    program_losses: tensor,
    workspaces: tensor,
    buffer_offsets: constexpr,
) -> None:
    """Train on a batch in place, with one update for each chunk. Each program stores the sum of its losses.

    `workspaces` is (programs, shape.workspace_size), and `buffer_offsets` comes from `plan_workspace`.
    """
    buffers = get_buffer_pointers(workspaces + tl.program_id(0).to(tl.int64) * shape.workspace_size, buffer_offsets)
    loss_sum = 0.0
    for first_triple in range(tl.program_id(0) * shape.chunk_size, triple_count, tl.num_programs(0) * shape.chunk_size):
        chunk = ChunkPointers(
            anchor_ids=anchor_ids + first_triple,
            target_ids=target_ids + first_triple,
            negative_ids=negative_ids + first_triple // shape.chunk_size * shape.negative_count,
            relation_ids=relation_ids + first_triple,
            directions=directions + first_triple,
            self_loop_weights=self_loop_weights + first_triple,
            triple_weights=triple_weights + first_triple,
            triple_count=tl.minimum(triple_count - first_triple, shape.chunk_size),
        )
        _gather_negatives(config, shape, entities, chunk, buffers)
        _build_queries(config, shape, entities, relations, chunk, buffers)
        tl.debug_barrier()
        _compare_queries_with_negatives(config, shape, chunk, buffers)
        tl.debug_barrier()
        loss_sum += _compute_weights(config, shape, chunk, buffers, hyperparameters)
        tl.debug_barrier()
        _compute_weighted_sums(config, shape, chunk, buffers)
        tl.debug_barrier()
        _compute_triple_gradients(config, shape, entities, relations, chunk, buffers)
        _compute_negative_gradients(config, shape, entities, chunk, buffers)
        tl.debug_barrier()
        _update_tables(config, shape, entities, relations, chunk, buffers, hyperparameters.learning_rate)
        tl.debug_barrier()
        _apply_constraints(config, shape, entities, relations, chunk)
    tl.store(program_losses + tl.program_id(0), loss_sum)
