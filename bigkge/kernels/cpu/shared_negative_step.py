"""The CPU training step for the softmax and sigmoid losses, in which a chunk of triples shares its negatives.

For a triple with anchor a, translation d and normal w, the query is q = a - (w.a) w + direction * d. With b = q.w,
p = q - b w and s = w.e, the distance to a negative e satisfies

    distance(q, e)^2 = |q|^2 - 2 p.e + |e|^2 - s^2

so one matrix product of the stacked rows [p; w] with the negatives gives every distance. The gradient of the loss with
respect to a negative's residual is c times that residual, for a scalar coefficient c. Two more products, of the stacked
rows [c; c s], then give every gradient. TransE is the special case w = 0.

Under the L1 distance, which requires w = 0, the products use the terms ABS_DIFF and SIGN_GRAD, and c is the derivative
of the loss with respect to the distance.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import ABS_DIFF, L1, L2, MULTIPLY, SIGN_GRAD, KernelConfig
from bigkge.kernels.cpu.comparators import (
    TripleGradients,
    TripleRows,
    backpropagate_residual,
    compute_distance,
    compute_distance_grad,
    compute_norm,
)
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel, jit_portable, jit_stage
from bigkge.kernels.cpu.losses import (
    MASKED_DISTANCE,
    TripleDistances,
    TripleLoss,
    compute_sigmoid_loss,
    compute_softmax_loss,
    scale_loss,
)
from bigkge.kernels.cpu.matmul import (
    TILE_ROWS,
    MatmulOperands,
    StridedMatrix,
    get_last_strip_width,
    multiply_matrices,
    transpose_matrix,
)
from bigkge.kernels.cpu.optimizer import apply_update, update_adagrad_state
from bigkge.kernels.cpu.simd import (
    LANES,
    PANEL_WIDTH,
    Float32,
    Pointer,
    Vector,
    allocate_stack,
    load,
    maximum,
    offset_pointer,
    reduce_max,
    reduce_sum,
    select_where_equal,
    sqrt,
    store,
    zeros,
)
from bigkge.kernels.cpu.structures import BatchArrays, TableArrays, allocate_aligned
from bigkge.kernels.cpu.vector_ops import (
    EPSILON_FP32,
    ONE,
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
from bigkge.utils.partitioning import ceil_div

PREFETCH_BURST_SIZE = 16  # triples of the next chunk whose rows are prefetched together, so that page walks overlap
PREFETCH_DISTANCE = 4  # in rows, for the second prefetch, which moves a row from the outer caches to L1
RELATIVE_ROUNDING_ERROR = np.float32(1e-6)  # of an expanded squared distance, relative to |q|^2 + |e|^2

# Offsets into a triple's `row_stats`. The sums are over the negatives.
NORMAL_DOT_ANCHOR = 0  # w.a
NORMAL_DOT_QUERY = 1  # b
QUERY_SQUARED_NORM = 2  # |q|^2
SUM_C = 3  # sum of c
SUM_CS = 4  # sum of c s
SUM_CS2 = 5  # sum of c s^2
ROW_STAT_COUNT = 6


class SharedNegativeHyperparameters(NamedTuple):
    learning_rate: np.float32
    temperature: np.float32
    margin: np.float32


class SharedNegativeWorkspace(NamedTuple):
    """One thread's buffers. `allocate_step_workspace` gives their shapes."""

    negative_rows: np.ndarray
    negative_rows_transposed: np.ndarray
    queries: np.ndarray  # [p; w] for each triple
    products: np.ndarray  # queries x negatives, which [c; c s] then overwrites
    weighted_negative_sums: np.ndarray  # [c; c s] x negatives
    gradients: np.ndarray  # in the order that `Chunk` describes
    mean_squares: np.ndarray  # of each gradient
    row_indices: np.ndarray  # the table row of each gradient
    row_stats: np.ndarray
    panel: np.ndarray  # for `multiply_matrices`


class StackBuffers(NamedTuple):
    """Buffers on the kernel's stack. All but the last hold one float per negative."""

    squared_norms: Pointer  # |e|^2
    coefficient_sums: Pointer  # the sum of c over the chunk's triples
    distances: Pointer  # for the current triple
    exp_logits: Pointer  # for the current triple
    self_loop_residual: Pointer


class Chunk(NamedTuple):
    """The triples of one update. Their gradients are ordered as anchors, targets, negatives, then relation vectors."""

    start: int  # the index of the first triple in the batch
    size: int
    negative_ids: Pointer
    negative_count: int
    target_offset: int  # the index of the first target's gradient
    negative_offset: int
    relation_offset: int


@jit_portable
def _get_row_stride(negative_count: int) -> int:
    """Return the row stride for one column per negative: an odd number of cache lines, to avoid cache conflicts."""
    return negative_count | LANES


def allocate_step_workspace(config: KernelConfig, chunk_size: int, negative_count: int) -> SharedNegativeWorkspace:
    padded_dim = config.padded_dim
    row_stride = _get_row_stride(negative_count)
    query_row_count = ceil_div(chunk_size * config.vectors_per_relation, TILE_ROWS) * TILE_ROWS
    gradient_count = chunk_size * (2 + config.vectors_per_relation) + negative_count
    return SharedNegativeWorkspace(
        negative_rows=allocate_aligned(negative_count, padded_dim),
        negative_rows_transposed=allocate_aligned(padded_dim, row_stride),
        queries=allocate_aligned(query_row_count, padded_dim),
        products=allocate_aligned(query_row_count, row_stride),
        weighted_negative_sums=allocate_aligned(query_row_count, padded_dim),
        gradients=allocate_aligned(gradient_count, padded_dim),
        mean_squares=allocate_aligned(gradient_count),
        row_indices=np.zeros(gradient_count, np.int64),
        row_stats=allocate_aligned(chunk_size, ROW_STAT_COUNT),
        panel=allocate_aligned(max(padded_dim, negative_count, query_row_count), PANEL_WIDTH),
    )


@cache
def create_shared_negative_kernel(config: KernelConfig, chunk_size: int, negative_count: int) -> Callable[..., float]:
    """Return a kernel that trains on a batch in place, and returns the sum of its losses, each times its weight.

    Every `chunk_size` triples share `negative_count` negatives, a multiple of LANES, and make one update.
    """
    # numba specializes a callee for the value of a closure constant, but not for that of a NamedTuple's field. So these
    # are local variables, and the loops over the negatives receive `negative_count` as a separate argument.
    padded_dim = config.padded_dim
    use_sigmoid_loss = config.use_sigmoid_loss
    forward_strip_width = get_last_strip_width(negative_count)
    backward_strip_width = get_last_strip_width(padded_dim)

    @jit_kernel
    def train_batch(
        entities: TableArrays,
        relations: TableArrays,
        batch: BatchArrays,
        triple_weights: np.ndarray,
        hyperparameters: SharedNegativeHyperparameters,
        workspace: SharedNegativeWorkspace,
    ) -> float:
        temperature = hyperparameters.temperature
        margin = hyperparameters.margin
        buffers = StackBuffers(
            squared_norms=allocate_stack(negative_count),
            coefficient_sums=allocate_stack(negative_count),
            distances=allocate_stack(negative_count),
            exp_logits=allocate_stack(negative_count),
            self_loop_residual=allocate_stack(padded_dim),
        )
        exp_logits = buffers.exp_logits
        total_loss = 0.0
        for start in range(0, len(batch.anchor_ids), chunk_size):
            chunk = _get_chunk(batch, start, chunk_size, negative_count)
            _gather_negatives(config, entities, chunk, workspace, buffers)
            _build_queries(config, entities, relations, batch, chunk, workspace)
            _multiply_forward(config, chunk, workspace, zeros(forward_strip_width))

            fill_zeros(buffers.coefficient_sums, negative_count)
            for i in range(chunk.size):
                _prefetch_upcoming_rows(config, entities, batch, chunk, workspace, chunk_size, i)
                triple = _get_triple(config, entities, relations, batch, chunk, workspace, i)
                gradients = _get_gradients(config, chunk, workspace, i)
                distances, normal_dot_x = _compute_distances(
                    config, negative_count, batch, chunk, workspace, buffers, triple, i
                )
                if use_sigmoid_loss:
                    # Specializing this loss for `negative_count` would change the rounding of its sums.
                    loss = compute_sigmoid_loss(chunk.negative_count, distances, temperature, exp_logits, margin)
                else:
                    loss = compute_softmax_loss(negative_count, distances, temperature, exp_logits)
                loss = scale_loss(loss, triple_weights[start + i])
                total_loss += loss.value
                _compute_coefficients(config, negative_count, workspace, buffers, loss.negative_grad_factor, i)
                _backpropagate_triple(config, triple, distances, normal_dot_x, loss, buffers, gradients)

            _multiply_backward(config, chunk, workspace, zeros(backward_strip_width))
            for i in range(chunk.size):
                triple = _get_triple(config, entities, relations, batch, chunk, workspace, i)
                _backpropagate_query(config, workspace, triple, _get_gradients(config, chunk, workspace, i), i)
            _complete_negative_gradients(config, chunk, workspace, buffers)
            _apply_gradients(config, entities, relations, chunk, workspace, hyperparameters.learning_rate)
            _apply_constraints(config, entities, relations, chunk, workspace)
        return total_loss

    return train_batch


@jit_stage
def _get_chunk(batch: BatchArrays, start: int, chunk_size: int, negative_count: int) -> Chunk:
    size = min(chunk_size, len(batch.anchor_ids) - start)
    return Chunk(
        start=start,
        size=size,
        negative_ids=offset_pointer(batch.negative_ids, start // chunk_size * negative_count),
        negative_count=negative_count,
        target_offset=size,
        negative_offset=2 * size,
        relation_offset=2 * size + negative_count,
    )


@jit_stage
def _get_triple(
    config: KernelConfig,
    entities: TableArrays,
    relations: TableArrays,
    batch: BatchArrays,
    chunk: Chunk,
    workspace: SharedNegativeWorkspace,
    i: int,
) -> TripleRows:
    row_indices = offset_pointer(workspace.row_indices, 0)
    translation_index = row_indices[chunk.relation_offset + i * config.vectors_per_relation]
    return TripleRows(
        anchor=get_row(config, entities.values, row_indices[i]),
        target=get_row(config, entities.values, row_indices[chunk.target_offset + i]),
        relation=get_row(config, relations.values, translation_index),
        direction=batch.directions[chunk.start + i],
    )


@jit_stage
def _get_gradients(config: KernelConfig, chunk: Chunk, workspace: SharedNegativeWorkspace, i: int) -> TripleGradients:
    return TripleGradients(
        anchor=get_row(config, workspace.gradients, i),
        target=get_row(config, workspace.gradients, chunk.target_offset + i),
        relation=get_row(config, workspace.gradients, chunk.relation_offset + i * config.vectors_per_relation),
    )


@jit_stage
def _gather_negatives(
    config: KernelConfig, entities: TableArrays, chunk: Chunk, workspace: SharedNegativeWorkspace, buffers: StackBuffers
) -> None:
    """Copy the negatives' rows and their transpose to the workspace, and store their squared norms."""
    negative_count = chunk.negative_count
    for j in range(negative_count):
        prefetch_row(config, entities, chunk.negative_ids[min(j + PREFETCH_DISTANCE, negative_count - 1)])
        workspace.row_indices[chunk.negative_offset + j] = chunk.negative_ids[j]
        negative = get_row(config, workspace.negative_rows, j)
        store_scaled(config, negative, get_row(config, entities.values, chunk.negative_ids[j]), ONE)
        buffers.squared_norms[j] = dot(config, negative, negative)
    negative_rows = offset_pointer(workspace.negative_rows, 0)
    transposed = offset_pointer(workspace.negative_rows_transposed, 0)
    transpose_matrix(negative_rows, negative_count, config.padded_dim, transposed, _get_row_stride(negative_count))


@jit_stage
def _build_queries(
    config: KernelConfig,
    entities: TableArrays,
    relations: TableArrays,
    batch: BatchArrays,
    chunk: Chunk,
    workspace: SharedNegativeWorkspace,
) -> None:
    """Store each triple's table rows, its [p; w], and its w.a, b and |q|^2."""
    vectors_per_relation = config.vectors_per_relation
    anchor_ids = offset_pointer(batch.anchor_ids, chunk.start)
    for i in range(chunk.size):
        workspace.row_indices[i] = anchor_ids[i]
        workspace.row_indices[chunk.target_offset + i] = batch.target_ids[chunk.start + i]
        translation_index = batch.relation_ids[chunk.start + i] * vectors_per_relation
        prefetch_row(config, entities, anchor_ids[min(i + PREFETCH_DISTANCE, chunk.size - 1)])
        for vector in range(vectors_per_relation):
            gradient_index = chunk.relation_offset + i * vectors_per_relation + vector
            workspace.row_indices[gradient_index] = translation_index + vector

        anchor = get_row(config, entities.values, anchor_ids[i])
        relation = get_row(config, relations.values, translation_index)
        query = get_row(config, workspace.queries, i * vectors_per_relation)
        row_stats = offset_pointer(workspace.row_stats, i * ROW_STAT_COUNT)
        _build_query(config, anchor, relation, batch.directions[chunk.start + i], query, row_stats)


@jit_inline
def _build_query(
    config: KernelConfig, anchor: Pointer, relation: Pointer, direction: Float32, query: Pointer, row_stats: Pointer
) -> None:
    store_scaled(config, query, relation, direction)
    add_scaled(config, query, anchor, ONE)
    row_stats[NORMAL_DOT_ANCHOR] = ZERO
    row_stats[NORMAL_DOT_QUERY] = ZERO
    if config.vectors_per_relation == 2:
        normal = get_normal(config, relation)
        normal_dot_anchor = dot(config, anchor, normal)
        normal_dot_query = direction * dot(config, relation, normal)
        row_stats[NORMAL_DOT_ANCHOR] = normal_dot_anchor
        row_stats[NORMAL_DOT_QUERY] = normal_dot_query
        add_scaled(config, query, normal, -normal_dot_anchor - normal_dot_query)
        store_scaled(config, get_normal(config, query), normal, ONE)
    projected_squared_norm = dot(config, query, query)
    row_stats[QUERY_SQUARED_NORM] = projected_squared_norm + row_stats[NORMAL_DOT_QUERY] * row_stats[NORMAL_DOT_QUERY]


@jit_stage
def _multiply_forward(
    config: KernelConfig, chunk: Chunk, workspace: SharedNegativeWorkspace, last_strip: Vector
) -> None:
    """Store p.e and s for each triple and negative. Under L1, store the distance itself."""
    transposed = offset_pointer(workspace.negative_rows_transposed, 0)
    operands = MatmulOperands(
        out=offset_pointer(workspace.products, 0),
        left=StridedMatrix(offset_pointer(workspace.queries, 0), config.padded_dim, 1),
        right=transposed,
        centers=transposed,  # unused
        row_count=chunk.size * config.vectors_per_relation,
        depth=config.dim,
        column_count=workspace.negative_rows.shape[0],  # read at run time, since LLVM would unroll over a constant
        stride=_get_row_stride(chunk.negative_count),
    )
    term_kind = ABS_DIFF if config.distance == L1 else MULTIPLY
    multiply_matrices(term_kind, last_strip, operands, offset_pointer(workspace.panel, 0))


@jit_stage
def _prefetch_upcoming_rows(
    config: KernelConfig,
    entities: TableArrays,
    batch: BatchArrays,
    chunk: Chunk,
    workspace: SharedNegativeWorkspace,
    chunk_size: int,
    i: int,
) -> None:
    """Prefetch a part of the next chunk's rows, so that memory latency overlaps the arithmetic of triple i."""
    triple_count = len(batch.anchor_ids)
    next_start = chunk.start + chunk_size
    if i % PREFETCH_BURST_SIZE == 0 and next_start < triple_count:
        for upcoming in range(next_start + i, min(next_start + i + PREFETCH_BURST_SIZE, triple_count)):
            prefetch_row(config, entities, offset_pointer(batch.anchor_ids, 0)[upcoming])
            prefetch_row(config, entities, offset_pointer(batch.target_ids, 0)[upcoming])
        negative_count = chunk.negative_count
        burst_start = i * negative_count // chunk_size
        burst_stop = min(negative_count, (i + PREFETCH_BURST_SIZE) * negative_count // chunk_size)
        for j in range(burst_start, burst_stop):
            prefetch_row(config, entities, chunk.negative_ids[negative_count + j])
    upcoming_target = chunk.target_offset + min(i + PREFETCH_DISTANCE, chunk.size - 1)
    prefetch_row(config, entities, workspace.row_indices[upcoming_target])


@jit_stage
def _compute_distances(
    config: KernelConfig,
    negative_count: int,
    batch: BatchArrays,
    chunk: Chunk,
    workspace: SharedNegativeWorkspace,
    buffers: StackBuffers,
    triple: TripleRows,
    i: int,
) -> tuple[TripleDistances, Float32]:
    """Return the distances of triple i, and w.(anchor - target). The residuals are kept for the backward pass."""
    anchor_id = workspace.row_indices[i]
    target_id = workspace.row_indices[chunk.target_offset + i]
    residual = get_row(config, workspace.gradients, chunk.target_offset + i)
    positive_distance, normal_dot_x = compute_distance(config, triple, residual)
    self_loop_distance = compute_norm(config, triple.relation, buffers.self_loop_residual)
    self_loop_weight = batch.self_loop_weights[chunk.start + i]
    has_self_loop = self_loop_weight > 0 and anchor_id != target_id

    row_stride = _get_row_stride(negative_count)
    products = offset_pointer(workspace.products, i * config.vectors_per_relation * row_stride)
    query_squared_norm = offset_pointer(workspace.row_stats, i * ROW_STAT_COUNT)[QUERY_SQUARED_NORM]
    min_negative = _compute_negative_distances(
        config, negative_count, chunk, products, query_squared_norm, target_id, buffers
    )
    distances = TripleDistances(
        positive=positive_distance,
        self_loop=self_loop_distance if has_self_loop else MASKED_DISTANCE,
        self_loop_weight=self_loop_weight,
        negatives=buffers.distances,
        min_negative=min_negative,
    )
    return distances, normal_dot_x


@jit_inline
def _compute_negative_distances(
    config: KernelConfig,
    negative_count: int,
    chunk: Chunk,
    products: Pointer,
    query_squared_norm: Float32,
    target_id: int,
    buffers: StackBuffers,
) -> Float32:
    """Fill `buffers.distances`, masking the negatives that equal `target_id`. Return the minimum."""
    negated_minima = zeros(LANES) - MASKED_DISTANCE
    for j in range(0, negative_count, LANES):
        distances = load(products, j)
        if config.distance != L1:
            squared_norm_sums = load(buffers.squared_norms, j) + query_squared_norm
            distances = squared_norm_sums - distances * 2
            if config.vectors_per_relation == 2:
                s = load(products, _get_row_stride(negative_count) + j)
                distances = distances - s * s
            distances = maximum(distances, squared_norm_sums * RELATIVE_ROUNDING_ERROR + EPSILON_FP32 * EPSILON_FP32)
            if config.distance == L2:
                distances = sqrt(distances)
        distances = select_where_equal(chunk.negative_ids, j, target_id, MASKED_DISTANCE, distances)
        store(buffers.distances, j, distances)
        negated_minima = maximum(negated_minima, distances * -1)
    return -reduce_max(negated_minima)


@jit_inline
def _compute_coefficients(
    config: KernelConfig,
    negative_count: int,
    workspace: SharedNegativeWorkspace,
    buffers: StackBuffers,
    negative_grad_factor: Float32,
    i: int,
) -> None:
    """Replace the products of triple i by [c; c s], and accumulate their sums per triple and per negative."""
    row_stride = _get_row_stride(negative_count)
    products = offset_pointer(workspace.products, i * config.vectors_per_relation * row_stride)
    sum_c = sum_cs = sum_cs2 = zeros(LANES)
    for j in range(0, negative_count, LANES):
        c = load(buffers.exp_logits, j) * negative_grad_factor
        if config.distance != L1:
            c = c / load(buffers.distances, j) if config.distance == L2 else c * 2
        store(products, j, c)
        store(buffers.coefficient_sums, j, load(buffers.coefficient_sums, j) + c)
        sum_c = sum_c + c
        if config.vectors_per_relation == 2:
            s = load(products, row_stride + j)
            store(products, row_stride + j, c * s)
            sum_cs = sum_cs + c * s
            sum_cs2 = sum_cs2 + c * s * s
    row_stats = offset_pointer(workspace.row_stats, i * ROW_STAT_COUNT)
    row_stats[SUM_C] = reduce_sum(sum_c)
    row_stats[SUM_CS] = reduce_sum(sum_cs)
    row_stats[SUM_CS2] = reduce_sum(sum_cs2)


@jit_stage
def _backpropagate_triple(
    config: KernelConfig,
    triple: TripleRows,
    distances: TripleDistances,
    normal_dot_x: Float32,
    loss: TripleLoss,
    buffers: StackBuffers,
    gradients: TripleGradients,
) -> None:
    """Initialize a triple's gradients with the terms of its positive and its self-loop."""
    fill_zeros(gradients.anchor, config.padded_dim)
    fill_zeros(gradients.relation, config.vectors_per_relation * config.padded_dim)
    compute_distance_grad(config, buffers.self_loop_residual, distances.self_loop, loss.self_loop_grad)
    add_scaled(config, gradients.relation, buffers.self_loop_residual, ONE)
    compute_distance_grad(config, gradients.target, distances.positive, loss.positive_grad)
    backpropagate_residual(config, triple, normal_dot_x, gradients)


@jit_stage
def _multiply_backward(
    config: KernelConfig, chunk: Chunk, workspace: SharedNegativeWorkspace, last_strip: Vector
) -> None:
    """Multiply [c; c s] by the negatives, and its transpose by the queries, which starts the negatives' gradients."""
    coefficients = offset_pointer(workspace.products, 0)
    negative_rows = offset_pointer(workspace.negative_rows, 0)
    queries = offset_pointer(workspace.queries, 0)
    panel = offset_pointer(workspace.panel, 0)
    row_stride = _get_row_stride(chunk.negative_count)
    query_row_count = chunk.size * config.vectors_per_relation
    column_count = workspace.negative_rows.shape[1]  # read at run time, since LLVM would unroll over a constant
    term_kind = SIGN_GRAD if config.distance == L1 else MULTIPLY

    query_operands = MatmulOperands(
        out=offset_pointer(workspace.weighted_negative_sums, 0),
        left=StridedMatrix(coefficients, row_stride, 1),
        right=negative_rows,
        centers=queries,
        row_count=query_row_count,
        depth=chunk.negative_count,
        column_count=column_count,
        stride=config.padded_dim,
    )
    multiply_matrices(term_kind, last_strip, query_operands, panel)
    negative_operands = MatmulOperands(
        out=get_row(config, workspace.gradients, chunk.negative_offset),
        left=StridedMatrix(coefficients, 1, row_stride),
        right=queries,
        centers=negative_rows,
        row_count=chunk.negative_count,
        depth=query_row_count,
        column_count=column_count,
        stride=config.padded_dim,
    )
    multiply_matrices(term_kind, last_strip, negative_operands, panel)


@jit_inline
def _backpropagate_query(
    config: KernelConfig, workspace: SharedNegativeWorkspace, triple: TripleRows, gradients: TripleGradients, i: int
) -> None:
    """Add the terms of all negatives to the gradients of the anchor and the relation of triple i."""
    query = get_row(config, workspace.queries, i * config.vectors_per_relation)
    weighted_sums = get_row(config, workspace.weighted_negative_sums, i * config.vectors_per_relation)
    normal_grad = get_normal(config, gradients.relation)
    row_stats = offset_pointer(workspace.row_stats, i * ROW_STAT_COUNT)
    normal_dot_anchor = row_stats[NORMAL_DOT_ANCHOR]
    b = row_stats[NORMAL_DOT_QUERY]
    sum_c = row_stats[SUM_C]
    sum_cs = row_stats[SUM_CS]
    sum_cs2 = row_stats[SUM_CS2]
    for k in range(0, config.padded_dim, LANES):
        p = load(query, k)
        sum_ce = load(weighted_sums, k)
        grad = sum_ce if config.distance == L1 else p * sum_c - sum_ce
        store(gradients.anchor, k, load(gradients.anchor, k) + grad)
        if config.vectors_per_relation == 2:
            w = load(query, config.padded_dim + k)
            store(gradients.anchor, k, load(gradients.anchor, k) + w * sum_cs)
            grad = grad + w * (sum_cs + sum_c * b)
            normal_term = (p + w * b) * sum_cs - load(weighted_sums, config.padded_dim + k) + w * sum_cs2
            normal_term = normal_term - grad * normal_dot_anchor - (load(triple.anchor, k) * sum_c - sum_ce) * b
            store(normal_grad, k, load(normal_grad, k) + normal_term)
        store(gradients.relation, k, load(gradients.relation, k) + grad * triple.direction)


@jit_stage
def _complete_negative_gradients(
    config: KernelConfig, chunk: Chunk, workspace: SharedNegativeWorkspace, buffers: StackBuffers
) -> None:
    """Set each negative's gradient to e times its sum of c, minus its product. Under L1, it equals the product."""
    if config.distance != L1:
        for j in range(chunk.negative_count):
            gradient = get_row(config, workspace.gradients, chunk.negative_offset + j)
            store_scaled(config, gradient, gradient, -ONE)
            add_scaled(config, gradient, get_row(config, workspace.negative_rows, j), buffers.coefficient_sums[j])


@jit_stage
def _apply_gradients(
    config: KernelConfig,
    entities: TableArrays,
    relations: TableArrays,
    chunk: Chunk,
    workspace: SharedNegativeWorkspace,
    learning_rate: Float32,
) -> None:
    row_indices = offset_pointer(workspace.row_indices, 0)
    mean_squares = offset_pointer(workspace.mean_squares, 0)
    gradient_count = chunk.relation_offset + chunk.size * config.vectors_per_relation * config.has_translation
    for i in range(gradient_count):
        table = entities if i < chunk.relation_offset else relations
        mean_squares[i] = update_adagrad_state(config, table, row_indices[i], get_row(config, workspace.gradients, i))
    for i in range(gradient_count):
        prefetch_row(config, entities, row_indices[min(i + PREFETCH_DISTANCE, chunk.relation_offset - 1)])
        table = entities if i < chunk.relation_offset else relations
        gradient = get_row(config, workspace.gradients, i)
        apply_update(config, table, row_indices[i], gradient, mean_squares[i], learning_rate)


@jit_stage
def _apply_constraints(
    config: KernelConfig,
    entities: TableArrays,
    relations: TableArrays,
    chunk: Chunk,
    workspace: SharedNegativeWorkspace,
) -> None:
    row_indices = offset_pointer(workspace.row_indices, 0)
    if config.vectors_per_relation == 2:
        for i in range(chunk.size):
            normal_index = row_indices[chunk.relation_offset + 2 * i + 1]
            normalize_row(config, get_row(config, relations.values, normal_index))
    if config.unit_entities:
        for i in range(chunk.relation_offset):
            normalize_row(config, get_row(config, entities.values, row_indices[i]))
