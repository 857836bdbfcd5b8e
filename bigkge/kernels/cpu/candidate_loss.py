"""The loss of one query over a set of shared candidates, and its backward pass.

The forward pass scores every candidate, but few have a probability p that matters. So the backward pass keeps a
candidate with probability min(1, gradient_sample_count p), and divides its gradient by that. The result is unbiased,
and costs at most `gradient_sample_count` pairs on average in place of two matrix products.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.block_distances import QUERIES_PER_BLOCK, compute_block_distances, pack_panels
from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.losses import (
    MASKED_DISTANCE,
    TripleDistances,
    TripleLoss,
    compute_sigmoid_loss,
    compute_softmax_loss,
)
from bigkge.kernels.cpu.pair_distance import Pair, backpropagate_pair, compute_pair_distance
from bigkge.kernels.cpu.row_gradients import RowGradients, activate_gradient
from bigkge.kernels.cpu.simd import (
    LANES,
    LOWEST_BIT,
    PANEL_WIDTH,
    Float32,
    Pointer,
    absolute,
    count_bits,
    less_than_mask,
    load,
    maximum,
    offset_pointer,
    reduce_max,
    round_to_nearest,
    select_where_equal,
    store,
    zeros,
)
from bigkge.kernels.cpu.structures import TableArrays, allocate_aligned
from bigkge.kernels.cpu.vector_ops import ZERO, get_row, prefetch_vector
from bigkge.utils.partitioning import ceil_div

GOLDEN_FRACTION = (5**0.5 - 1) / 2  # its multiples are spread evenly modulo 1, which lowers the sampling variance
PREFETCH_DISTANCE = 2


class CandidateSet(NamedTuple):
    """The workspace for one set of candidates. They are the first uses of a `RowGradients`, which has their ids."""

    panels: np.ndarray  # (capacity / PANEL_WIDTH, padded_dim, PANEL_WIDTH)
    biases: np.ndarray  # (capacity,): added to the distances; MASKED_DISTANCE for padding
    distances: np.ndarray  # (QUERIES_PER_BLOCK, stride)
    exp_logits: np.ndarray  # (capacity,)
    sampling_points: np.ndarray  # (capacity,) constants
    staging_rows: np.ndarray  # (LANES, padded_dim)
    sampled_uses: np.ndarray  # (capacity + 2,) int32: the uses that the backward pass visits, for one query
    sampled_grads: np.ndarray  # (capacity + 2,): the loss's gradient in each of their distances


class LossSettings(NamedTuple):
    use_sigmoid: bool
    weight: Float32
    temperature: Float32
    margin: Float32
    gradient_sample_count: Float32


class Example(NamedTuple):
    """One query of a block, with the uses of its target and its anchor."""

    block_index: int
    query: Pointer
    query_grad: Pointer
    offset: Float32  # added to every score
    target_use: int
    anchor_use: int
    self_loop_weight: Float32
    random_fraction: Float32  # uniform in [0, 1)


def get_capacity(candidate_count: int) -> int:
    return ceil_div(candidate_count, PANEL_WIDTH) * PANEL_WIDTH


def allocate_candidate_set(config: KernelConfig, candidate_count: int) -> CandidateSet:
    capacity = get_capacity(candidate_count)
    biases = allocate_aligned(capacity)
    biases[candidate_count:] = MASKED_DISTANCE
    return CandidateSet(
        panels=allocate_aligned(capacity // PANEL_WIDTH, config.padded_dim, PANEL_WIDTH),
        biases=biases,
        # Rows that are an odd number of cache lines apart do not compete for one cache set.
        distances=allocate_aligned(QUERIES_PER_BLOCK, capacity | LANES),
        exp_logits=allocate_aligned(capacity),
        sampling_points=(np.arange(capacity) * GOLDEN_FRACTION % 1).astype(np.float32),
        staging_rows=allocate_aligned(LANES, config.padded_dim),
        sampled_uses=np.zeros(capacity + 2, np.int32),
        sampled_grads=np.zeros(capacity + 2, np.float32),
    )


@jit_inline
def load_candidates(config: KernelConfig, table: TableArrays, grads: RowGradients, candidates: CandidateSet) -> None:
    """Gather the rows of the first uses in `grads`."""
    ids = offset_pointer(grads.ids, 0)
    staging_rows = offset_pointer(candidates.staging_rows, 0)
    pack_panels(config, table, ids, len(candidates.biases), staging_rows, offset_pointer(candidates.panels, 0))


@jit_inline
def score_candidates(config: KernelConfig, queries: Pointer, query_count: int, candidates: CandidateSet) -> None:
    """Fill `candidates.distances` for a block of queries."""
    panels = offset_pointer(candidates.panels, 0)
    distances = offset_pointer(candidates.distances, 0)
    stride = candidates.distances.shape[1]
    compute_block_distances(config, queries, query_count, panels, len(candidates.biases), distances, stride)


@jit_inline
def _collect_distances(
    config: KernelConfig, table: TableArrays, grads: RowGradients, candidates: CandidateSet, example: Example
) -> TripleDistances:
    """Return the distances less the query's offset. Candidates that equal the target are masked."""
    target_id = grads.ids[example.target_use]
    anchor_id = grads.ids[example.anchor_use]
    residual = offset_pointer(candidates.staging_rows, 0)
    positive = compute_pair_distance(config, Pair(example.query, get_row(config, table.values, target_id)), residual)
    self_loop = MASKED_DISTANCE
    if example.self_loop_weight > 0 and anchor_id != target_id:
        self_loop_pair = Pair(example.query, get_row(config, table.values, anchor_id))
        self_loop = compute_pair_distance(config, self_loop_pair, residual) - example.offset

    distances = offset_pointer(candidates.distances, example.block_index * candidates.distances.shape[1])
    max_scores = zeros(LANES) - MASKED_DISTANCE
    for j in range(0, len(candidates.biases), LANES):
        biased = load(distances, j) + load(offset_pointer(candidates.biases, 0), j) - example.offset
        masked = select_where_equal(offset_pointer(grads.ids, 0), j, target_id, MASKED_DISTANCE, biased)
        store(distances, j, masked)
        max_scores = maximum(max_scores, masked * -1)
    return TripleDistances(
        positive=positive - example.offset,
        self_loop=self_loop,
        self_loop_weight=example.self_loop_weight,
        negatives=distances,
        min_negative=-reduce_max(max_scores),
    )


@jit_inline
def _sample_negatives(
    candidates: CandidateSet, distances: TripleDistances, loss: TripleLoss, example: Example, settings: LossSettings
) -> int:
    """Keep each negative with probability min(1, exp_logit / threshold), and return the number kept."""
    exp_logits = offset_pointer(candidates.exp_logits, 0)
    threshold = settings.temperature / (-loss.negative_grad_factor * settings.gradient_sample_count)
    kept_count = 0
    for first in range(0, len(candidates.biases), LANES):
        points = load(offset_pointer(candidates.sampling_points, 0), first) + example.random_fraction
        uniforms = absolute(points - round_to_nearest(points)) * 2
        kept_lanes = less_than_mask(uniforms * threshold - load(exp_logits, first), ZERO)
        while kept_lanes:
            use = first + count_bits(~kept_lanes & (kept_lanes - LOWEST_BIT))
            kept_lanes &= kept_lanes - LOWEST_BIT
            candidates.sampled_uses[kept_count] = use
            candidates.sampled_grads[kept_count] = loss.negative_grad_factor * max(exp_logits[use], threshold)
            kept_count += distances.negatives[use] < MASKED_DISTANCE
    return kept_count


@jit_inline
def backpropagate_loss(
    config: KernelConfig,
    table: TableArrays,
    grads: RowGradients,
    candidates: CandidateSet,
    example: Example,
    settings: LossSettings,
) -> tuple[Float32, Float32]:
    """Add the loss's gradients to `example.query_grad` and `grads`. Return the loss, and the offset's gradient."""
    distances = _collect_distances(config, table, grads, candidates, example)
    exp_logits = offset_pointer(candidates.exp_logits, 0)
    if settings.use_sigmoid:
        loss = compute_sigmoid_loss(
            len(candidates.biases), distances, settings.temperature, exp_logits, settings.margin
        )
    else:
        loss = compute_softmax_loss(len(candidates.biases), distances, settings.temperature, exp_logits)

    use_count = _sample_negatives(candidates, distances, loss, example, settings)
    if loss.self_loop_grad:
        candidates.sampled_uses[use_count] = example.anchor_use
        candidates.sampled_grads[use_count] = loss.self_loop_grad
        use_count += 1
    negative_grad_sum = ZERO
    for n in range(use_count):
        negative_grad_sum += candidates.sampled_grads[n]
    # The softmax's gradients sum to zero. Keeping that true of the sampled ones lowers the variance.
    positive_grad = loss.positive_grad if settings.use_sigmoid else -negative_grad_sum
    candidates.sampled_uses[use_count] = example.target_use
    candidates.sampled_grads[use_count] = positive_grad
    use_count += 1

    residual = offset_pointer(candidates.staging_rows, 0)
    for n in range(use_count):
        prefetch_use = candidates.sampled_uses[min(n + PREFETCH_DISTANCE, use_count - 1)]
        prefetch_vector(config, table.values, grads.ids[prefetch_use])
        prefetch_vector(config, grads.values, prefetch_use)
        use = candidates.sampled_uses[n]
        pair = Pair(example.query, get_row(config, table.values, grads.ids[use]))
        pair_grads = Pair(example.query_grad, activate_gradient(config, grads, use))
        backpropagate_pair(config, pair, settings.weight * candidates.sampled_grads[n], pair_grads, residual)
    return settings.weight * loss.value, -settings.weight * (positive_grad + negative_grad_sum)
