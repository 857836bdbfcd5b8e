"""The CPU step for any model that is a query transform and a comparator, under the losses with shared negatives.

A chunk of triples shares its negatives and makes one update. Its triples are processed in blocks:

    transform the queries -> score the negatives -> loss -> backpropagate to the queries and candidates -> to the inputs

`create_comparator_step` fuses all of that for the built-in transforms. `create_comparator_kernel` is the middle part
alone, for a transform that runs in torch.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bigkge.kernels.config import PROJECTED_TRANSLATION, ROTATION, KernelConfig
from bigkge.kernels.cpu.block_distances import QUERIES_PER_BLOCK
from bigkge.kernels.cpu.candidate_loss import (
    CandidateSet,
    Example,
    LossSettings,
    allocate_candidate_set,
    backpropagate_loss,
    get_capacity,
    load_candidates,
    score_candidates,
)
from bigkge.kernels.cpu.jit import jit_inline, jit_kernel
from bigkge.kernels.cpu.query_transforms import QueryInputs, add_query, backpropagate_query
from bigkge.kernels.cpu.regularizers import backpropagate_n3
from bigkge.kernels.cpu.row_gradients import (
    RowGradients,
    activate_gradient,
    allocate_row_gradients,
    apply_row_gradients,
)
from bigkge.kernels.cpu.sampling import PROBABILITY_SCALE, generate_random_int
from bigkge.kernels.cpu.simd import Float32, Pointer, offset_pointer
from bigkge.kernels.cpu.structures import BatchArrays, TableArrays, allocate_aligned
from bigkge.kernels.cpu.vector_ops import ZERO, fill_zeros, get_row, prefetch_vector

PREFETCH_DISTANCE = 2


class ComparatorSettings(NamedTuple):
    learning_rate: Float32
    temperature: Float32
    margin: Float32
    n3_weight: Float32
    relation_prediction_weight: Float32
    gradient_sample_count: Float32
    random_key: int


class ComparatorInputs(NamedTuple):
    """What a batch has for the comparator step, besides its `BatchArrays`."""

    triple_weights: np.ndarray  # (triple_count,) float32: the factor of each triple's loss
    negative_log_counts: np.ndarray  # the log of each negative's expected number of draws; empty for no correction
    relation_candidate_ids: np.ndarray  # int32: the candidates of relation prediction


class ComparatorWorkspace(NamedTuple):
    """The arrays of one thread."""

    entity_grads: RowGradients  # the uses are the negatives, then each triple's anchor and target
    relation_grads: RowGradients  # the uses are the candidates of relation prediction, then each triple's relation
    negatives: CandidateSet
    relation_candidates: CandidateSet
    queries: np.ndarray  # (QUERIES_PER_BLOCK, 2, padded_dim)
    query_grad: np.ndarray  # (2, padded_dim)
    unused_grad: np.ndarray  # (padded_dim,)
    chunk_size: int
    negative_count: int


class PrecomputedQueries(NamedTuple):
    """The queries of one chunk, and their gradients."""

    vectors: np.ndarray  # (at least chunk_size + QUERIES_PER_BLOCK, 2, padded_dim)
    offsets: np.ndarray
    vector_grads: np.ndarray
    offset_grads: np.ndarray


class Triple(NamedTuple):
    """One triple of a chunk, by its uses in the workspace."""

    batch_index: int
    anchor_use: int
    target_use: int
    relation_use: int  # of the relation's first vector


def allocate_comparator_workspace(
    config: KernelConfig, chunk_size: int, negative_count: int, relation_candidate_count: int
) -> ComparatorWorkspace:
    relation_use_count = get_capacity(relation_candidate_count) + chunk_size * config.vectors_per_relation
    return ComparatorWorkspace(
        entity_grads=allocate_row_gradients(config, get_capacity(negative_count) + 2 * chunk_size),
        relation_grads=allocate_row_gradients(config, relation_use_count),
        negatives=allocate_candidate_set(config, negative_count),
        relation_candidates=allocate_candidate_set(config, relation_candidate_count),
        queries=allocate_aligned(QUERIES_PER_BLOCK, 2, config.padded_dim),
        query_grad=allocate_aligned(2, config.padded_dim),
        unused_grad=allocate_aligned(config.padded_dim),
        chunk_size=chunk_size,
        negative_count=negative_count,
    )


@jit_inline
def _get_triple(config: KernelConfig, workspace: ComparatorWorkspace, batch_index: int) -> Triple:
    chunk_index = batch_index % workspace.chunk_size
    anchor_use = len(workspace.negatives.biases) + 2 * chunk_index
    relation_use = len(workspace.relation_candidates.biases) + chunk_index * config.vectors_per_relation
    return Triple(batch_index, anchor_use, anchor_use + 1, relation_use)


@jit_inline
def _load_chunk(
    config: KernelConfig,
    entities: TableArrays,
    batch: BatchArrays,
    negative_log_counts: np.ndarray,
    chunk_start: int,
    settings: ComparatorSettings,
    workspace: ComparatorWorkspace,
) -> None:
    """Record the rows that the chunk uses, and gather its negatives."""
    first_negative = chunk_start // workspace.chunk_size * workspace.negative_count
    for j in range(workspace.negative_count):
        workspace.entity_grads.ids[j] = batch.negative_ids[first_negative + j]
        if len(negative_log_counts):
            workspace.negatives.biases[j] = negative_log_counts[first_negative + j] / settings.temperature
    load_candidates(config, entities, workspace.entity_grads, workspace.negatives)

    for batch_index in range(chunk_start, min(chunk_start + workspace.chunk_size, len(batch.anchor_ids))):
        triple = _get_triple(config, workspace, batch_index)
        workspace.entity_grads.ids[triple.anchor_use] = batch.anchor_ids[batch_index]
        workspace.entity_grads.ids[triple.target_use] = batch.target_ids[batch_index]
        for vector in range(config.vectors_per_relation):
            vector_id = batch.relation_ids[batch_index] * config.vectors_per_relation + vector
            workspace.relation_grads.ids[triple.relation_use + vector] = vector_id


@jit_inline
def _draw_fraction(settings: ComparatorSettings, counter: int) -> Float32:
    return np.float32(generate_random_int(settings.random_key, counter, PROBABILITY_SCALE) / PROBABILITY_SCALE)


@jit_inline
def _backpropagate_entity_loss(
    config: KernelConfig,
    entities: TableArrays,
    batch: BatchArrays,
    triple: Triple,
    query: Pointer,
    query_grad: Pointer,
    offset: Float32,
    weight: Float32,
    settings: ComparatorSettings,
    workspace: ComparatorWorkspace,
) -> tuple[Float32, Float32]:
    """Store the gradient of a triple's loss over the negatives in `query_grad`. See `backpropagate_loss`."""
    fill_zeros(query_grad, 2 * config.padded_dim)
    example = Example(
        block_index=triple.batch_index % workspace.chunk_size % QUERIES_PER_BLOCK,
        query=query,
        query_grad=query_grad,
        offset=offset,
        target_use=triple.target_use,
        anchor_use=triple.anchor_use,
        self_loop_weight=batch.self_loop_weights[triple.batch_index],
        random_fraction=_draw_fraction(settings, triple.batch_index),
    )
    loss_settings = LossSettings(
        config.use_sigmoid_loss, weight, settings.temperature, settings.margin, settings.gradient_sample_count
    )
    return backpropagate_loss(config, entities, workspace.entity_grads, workspace.negatives, example, loss_settings)


@jit_inline
def _get_inputs(
    config: KernelConfig, entities: TableArrays, relations: TableArrays, batch: BatchArrays, batch_index: int
) -> QueryInputs:
    return QueryInputs(
        anchor=get_row(config, entities.values, batch.anchor_ids[batch_index]),
        relation=get_row(config, relations.values, batch.relation_ids[batch_index] * config.vectors_per_relation),
    )


@jit_inline
def _activate_input_grads(config: KernelConfig, triple: Triple, workspace: ComparatorWorkspace) -> QueryInputs:
    for vector in range(1, config.vectors_per_relation):
        activate_gradient(config, workspace.relation_grads, triple.relation_use + vector)
    return QueryInputs(
        anchor=activate_gradient(config, workspace.entity_grads, triple.anchor_use),
        relation=activate_gradient(config, workspace.relation_grads, triple.relation_use),
    )


@jit_inline
def _predict_entities(
    config: KernelConfig,
    entities: TableArrays,
    relations: TableArrays,
    batch: BatchArrays,
    triple_weights: np.ndarray,
    block: range,
    settings: ComparatorSettings,
    workspace: ComparatorWorkspace,
) -> float:
    """Backpropagate the loss over the negatives, and N3, for a block of triples. Return their sum."""
    queries = offset_pointer(workspace.queries, 0)
    query_grad = offset_pointer(workspace.query_grad, 0)
    fill_zeros(queries, workspace.queries.size)
    for batch_index in block:
        prefetch_index = min(batch_index + PREFETCH_DISTANCE, len(batch.anchor_ids) - 1)
        prefetch_vector(config, entities.values, batch.anchor_ids[prefetch_index])
        prefetch_vector(config, entities.values, batch.target_ids[batch_index])
        inputs = _get_inputs(config, entities, relations, batch, batch_index)
        query = get_row(config, queries, 2 * (batch_index - block.start))
        add_query(config, inputs, batch.directions[batch_index], query)
    score_candidates(config, queries, len(block), workspace.negatives)

    loss_sum = 0.0
    for batch_index in block:
        triple = _get_triple(config, workspace, batch_index)
        query = get_row(config, queries, 2 * (batch_index - block.start))
        weight = triple_weights[batch_index]
        loss, _ = _backpropagate_entity_loss(
            config, entities, batch, triple, query, query_grad, ZERO, weight, settings, workspace
        )
        inputs = _get_inputs(config, entities, relations, batch, batch_index)
        input_grads = _activate_input_grads(config, triple, workspace)
        backpropagate_query(config, inputs, batch.directions[batch_index], query, query_grad, input_grads)
        if config.use_n3:
            n3_weight = weight * settings.n3_weight
            target = get_row(config, entities.values, batch.target_ids[batch_index])
            target_grad = activate_gradient(config, workspace.entity_grads, triple.target_use)
            loss += backpropagate_n3(config, inputs.anchor, n3_weight, input_grads.anchor)
            loss += backpropagate_n3(config, target, n3_weight, target_grad)
            for vector in range(0 if config.query_transform == ROTATION else config.vectors_per_relation):
                relation_grad = get_row(config, input_grads.relation, vector)
                loss += backpropagate_n3(config, get_row(config, inputs.relation, vector), n3_weight, relation_grad)
        loss_sum += loss
    return loss_sum


@jit_inline
def _predict_relations(
    config: KernelConfig,
    entities: TableArrays,
    relations: TableArrays,
    batch: BatchArrays,
    triple_weights: np.ndarray,
    block: range,
    settings: ComparatorSettings,
    workspace: ComparatorWorkspace,
) -> float:
    """Backpropagate the cross-entropy over all relations for a block of triples, and return its sum.

    The score must be trilinear in the anchor, the relation and the target. Then the query for the relation is the
    score's gradient in the relation, and that query's gradient takes the relation's part in the backward pass.
    """
    queries = offset_pointer(workspace.queries, 0)
    query_grad = offset_pointer(workspace.query_grad, 0)
    unused_grad = offset_pointer(workspace.unused_grad, 0)
    fill_zeros(queries, workspace.queries.size)
    fill_zeros(unused_grad, config.padded_dim)
    for batch_index in block:
        inputs = _get_inputs(config, entities, relations, batch, batch_index)
        target = get_row(config, entities.values, batch.target_ids[batch_index])
        query = get_row(config, queries, 2 * (batch_index - block.start))
        backpropagate_query(
            config, inputs, batch.directions[batch_index], query, target, QueryInputs(unused_grad, query)
        )
    score_candidates(config, queries, len(block), workspace.relation_candidates)

    loss_sum = 0.0
    for batch_index in block:
        triple = _get_triple(config, workspace, batch_index)
        fill_zeros(query_grad, config.padded_dim)
        example = Example(
            block_index=batch_index - block.start,
            query=get_row(config, queries, 2 * (batch_index - block.start)),
            query_grad=query_grad,
            offset=ZERO,
            target_use=triple.relation_use,
            anchor_use=triple.relation_use,
            self_loop_weight=ZERO,
            random_fraction=_draw_fraction(settings, -1 - batch_index),
        )
        weight = triple_weights[batch_index] * settings.relation_prediction_weight
        loss_settings = LossSettings(False, weight, settings.temperature, ZERO, settings.gradient_sample_count)
        loss, _ = backpropagate_loss(
            config, relations, workspace.relation_grads, workspace.relation_candidates, example, loss_settings
        )
        loss_sum += loss

        inputs = QueryInputs(get_row(config, entities.values, batch.anchor_ids[batch_index]), query_grad)
        target = get_row(config, entities.values, batch.target_ids[batch_index])
        direction = batch.directions[batch_index]
        anchor_grad = activate_gradient(config, workspace.entity_grads, triple.anchor_use)
        backpropagate_query(config, inputs, direction, example.query, target, QueryInputs(anchor_grad, unused_grad))
        add_query(config, inputs, direction, activate_gradient(config, workspace.entity_grads, triple.target_use))
    return loss_sum


@cache
def create_comparator_step(config: KernelConfig) -> Any:
    """Return a kernel that trains on a batch in place, and returns its summed loss."""
    entity_unit_period = int(config.unit_entities)
    relation_unit_period = 2 if config.query_transform == PROJECTED_TRANSLATION else 0  # the normal is a unit vector
    use_relation_prediction = config.use_relation_prediction

    @jit_kernel
    def run_comparator_step(
        entities: TableArrays,
        relations: TableArrays,
        batch: BatchArrays,
        inputs: ComparatorInputs,
        settings: ComparatorSettings,
        workspace: ComparatorWorkspace,
    ) -> float:
        for j in range(len(inputs.relation_candidate_ids)):
            workspace.relation_grads.ids[j] = inputs.relation_candidate_ids[j]
        weights = inputs.triple_weights
        loss_sum = 0.0
        for chunk_start in range(0, len(batch.anchor_ids), workspace.chunk_size):
            chunk_stop = min(chunk_start + workspace.chunk_size, len(batch.anchor_ids))
            _load_chunk(config, entities, batch, inputs.negative_log_counts, chunk_start, settings, workspace)
            if use_relation_prediction:
                load_candidates(config, relations, workspace.relation_grads, workspace.relation_candidates)
            for block_start in range(chunk_start, chunk_stop, QUERIES_PER_BLOCK):
                block = range(block_start, min(block_start + QUERIES_PER_BLOCK, chunk_stop))
                loss_sum += _predict_entities(config, entities, relations, batch, weights, block, settings, workspace)
                if use_relation_prediction:
                    loss_sum += _predict_relations(
                        config, entities, relations, batch, weights, block, settings, workspace
                    )
            apply_row_gradients(config, entities, workspace.entity_grads, settings.learning_rate, entity_unit_period)
            apply_row_gradients(
                config, relations, workspace.relation_grads, settings.learning_rate, relation_unit_period
            )
        return loss_sum

    return run_comparator_step


@cache
def create_comparator_kernel(config: KernelConfig) -> Any:
    """Return a kernel that gives the summed loss of one chunk of precomputed queries.

    It stores the gradients of the queries, and adds those of the entities to `workspace.entity_grads`.
    """

    @jit_kernel
    def compare_queries(
        entities: TableArrays,
        batch: BatchArrays,
        inputs: ComparatorInputs,
        queries: PrecomputedQueries,
        settings: ComparatorSettings,
        workspace: ComparatorWorkspace,
    ) -> float:
        _load_chunk(config, entities, batch, inputs.negative_log_counts, 0, settings, workspace)
        triple_count = len(batch.anchor_ids)
        loss_sum = 0.0
        for block_start in range(0, triple_count, QUERIES_PER_BLOCK):
            block = range(block_start, min(block_start + QUERIES_PER_BLOCK, triple_count))
            score_candidates(config, get_row(config, queries.vectors, 2 * block_start), len(block), workspace.negatives)
            for index in block:
                triple = _get_triple(config, workspace, index)
                query = get_row(config, queries.vectors, 2 * index)
                query_grad = get_row(config, queries.vector_grads, 2 * index)
                offset = queries.offsets[index]
                weight = inputs.triple_weights[index]
                loss, queries.offset_grads[index] = _backpropagate_entity_loss(
                    config, entities, batch, triple, query, query_grad, offset, weight, settings, workspace
                )
                loss_sum += loss
        return loss_sum

    return compare_queries
