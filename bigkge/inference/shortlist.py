"""A float32 scan that reduces a table of candidates to a shortlist that must contain each query's top k."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bigkge.inference.candidate_table import CandidateTable
from bigkge.inference.pair_selection import PairSelector, SelectedPairs
from bigkge.inference.torch_selector import TorchSelector
from bigkge.scoring.filter_index import FilterIndex
from bigkge.scoring.queries import FLOAT32_ROUNDING, L1_DISTANCES, PackedQueries, Queries, TransformedQueries
from bigkge.scoring.query_builder import build_comparator_queries, orient_queries
from bigkge.scoring.triple_scorer import TripleScorer
lazy from bigkge.inference.kernel_selector import KernelSelector

MAX_PENDING_PAIRS = 1 << 21
FLOAT64_RELATIVE_ERROR = 1e-13
MAX_MARGIN = 1e30  # exceeds the range of the scan values, so a larger margin would keep the same candidates

# Below these sizes, in queries * candidates * dim, torch finishes a scan before numba has loaded the kernel.
MIN_KERNEL_VALUES = 1 << 32
MIN_L1_KERNEL_VALUES = 1 << 26
MIN_KERNEL_QUERIES = 4


class Shortlister:
    def __init__(self, packed_queries: PackedQueries, margins: Tensor, candidates: CandidateTable) -> None:
        """A candidate up to `margins` (slots,) above its query's k-th smallest scan value may be in the top k."""
        self._packed_queries = packed_queries
        self._margins = margins
        self._candidates = candidates

    def iterate_shortlists(
        self, block_indices: range, filter_index: FilterIndex, top: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `query_ids` and `entity_ids` of pairs that include each distinct query's `top` best in these blocks.

        There is a single shortlist unless more than MAX_PENDING_PAIRS accumulate.
        """
        selector = self._create_selector(filter_index, top)
        pending: list[SelectedPairs] = []
        pending_count = 0
        for block in map(self._candidates.read_block, block_indices):
            for pairs in selector.select_pairs(block):
                pending.append(pairs)
                pending_count += len(pairs.slots)
                if pending_count > MAX_PENDING_PAIRS:
                    yield self._filter_pairs(pending, selector.get_cutoffs())
                    pending = []
                    pending_count = 0
        if pending:
            yield self._filter_pairs(pending, selector.get_cutoffs())

    def _create_selector(self, filter_index: FilterIndex, top: int) -> PairSelector:
        vectors = self._packed_queries.vectors
        is_l1 = self._packed_queries.kernel_config.distance in L1_DISTANCES
        min_value_count = MIN_L1_KERNEL_VALUES if is_l1 else MIN_KERNEL_VALUES
        is_large = (
            len(vectors) >= MIN_KERNEL_QUERIES and vectors.numel() * self._candidates.row_count >= min_value_count
        )
        selector_class = KernelSelector if is_large and vectors.is_cpu else TorchSelector
        return selector_class(self._packed_queries, self._margins, filter_index, top)

    def _filter_pairs(self, pending: list[SelectedPairs], cutoffs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Drop the pairs that later blocks have pushed beyond their query's cutoff."""
        slots, entity_ids, values = map(np.concatenate, zip(*pending, strict=True))
        is_kept = values <= cutoffs[slots]
        return self._packed_queries.slot_queries.numpy(force=True)[slots[is_kept]], entity_ids[is_kept]


def create_shortlister(
    scorer: TripleScorer,
    anchors: np.ndarray,
    relation_ids: np.ndarray,
    predicts_tail: np.ndarray,
    candidates: CandidateTable,
) -> Shortlister | None:
    """Return None if a float32 scan cannot order the candidates of the n queries with these (n, dim) `anchors`."""
    embedded_queries = Queries(
        anchors=torch.as_tensor(anchors, device=scorer.device),
        relation_table=scorer.relation_table,
        relation_ids=torch.as_tensor(relation_ids, device=scorer.device),
        directions=torch.as_tensor(np.where(predicts_tail, 1, -1), dtype=torch.float32, device=scorer.device),
    )
    comparator_queries = build_comparator_queries(scorer.model, orient_queries(scorer.model, embedded_queries))
    if comparator_queries is None:
        return None
    queries = comparator_queries.queries
    target_distances = torch.zeros(len(anchors), device=scorer.device)
    packed_queries = PackedQueries(comparator_queries.kernel_config, queries, target_distances, tile_size=1)
    if not packed_queries.is_within_float32_range(candidates.max_norm):
        return None
    lower_bounds, upper_bounds = packed_queries.compute_error_bounds(candidates.max_norm, FLOAT32_ROUNDING)
    margins = upper_bounds - lower_bounds
    if isinstance(queries, TransformedQueries):
        # Next to a large offset, float64 scores tie for candidates whose comparator values differ.
        score_errors = FLOAT64_RELATIVE_ERROR * queries.offsets.abs()
        margins += packed_queries.convert_distance_errors(score_errors, candidates.max_norm).clamp(max=MAX_MARGIN)
    return None if margins.isnan().any() else Shortlister(packed_queries, margins, candidates)
