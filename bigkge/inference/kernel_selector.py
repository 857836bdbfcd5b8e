"""The scan of top-k search by the compiled CPU kernel, which stores no matrix of values."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from bigkge.inference.candidate_table import CandidateBlock
from bigkge.inference.pair_selection import INITIAL_VALUE, SelectedPairs
from bigkge.kernels.config import get_padded_dim
from bigkge.kernels.cpu.candidate_block import allocate_scan_workspace, get_scan_block_size
from bigkge.kernels.cpu.candidate_selection import Selection, SelectionQueries, create_selection_kernel
from bigkge.scoring.filter_index import FilterIndex
from bigkge.scoring.queries import PackedQueries

SPARE_PAIR_CAPACITY = 1 << 16  # the kernel returns once it has listed more pairs than this
EXCLUDED_ID = -1


class KernelSelector:
    """Implements `PairSelector` for `packed_queries`, which have no padding."""

    def __init__(self, packed_queries: PackedQueries, margins: Tensor, filter_index: FilterIndex, top: int) -> None:
        dim = packed_queries.kernel_config.dim
        kernel_config = packed_queries.kernel_config._replace(padded_dim=get_padded_dim(dim))
        self._kernel = create_selection_kernel(kernel_config)
        self._workspace = allocate_scan_workspace(kernel_config)
        self._padded_rows = np.empty((0, kernel_config.padded_dim), np.float32)

        list_ids = filter_index.list_ids[packed_queries.slot_queries.numpy()]
        self._queries = SelectionQueries(
            scanned=packed_queries.cpu_scan_queries,
            margins=margins.numpy(),
            known_starts=filter_index.list_offsets[list_ids],
            known_stops=filter_index.list_offsets[list_ids + 1],
            known_ids=filter_index.answer_ids,
        )

        slot_count = len(margins)
        block_size = get_scan_block_size(kernel_config)
        pair_capacity = slot_count * block_size + SPARE_PAIR_CAPACITY
        self._selection = Selection(
            heaps=np.full((slot_count, top), INITIAL_VALUE, np.float32),
            cutoffs=np.full(slot_count, INITIAL_VALUE, np.float32),
            pair_queries=np.empty(pair_capacity, np.int32),
            pair_ids=np.empty(pair_capacity, np.int32),
            pair_values=np.empty(pair_capacity, np.float32),
        )

    def select_pairs(self, block: CandidateBlock) -> Iterator[SelectedPairs]:
        selection = self._selection
        rows = self._pad_rows(block.embeddings)
        entity_ids = np.where(block.is_allowed, block.entity_ids, EXCLUDED_ID)
        while len(rows):
            row_count, pair_count = self._kernel(rows, entity_ids, self._queries, selection, self._workspace)
            rows = rows[row_count:]
            entity_ids = entity_ids[row_count:]
            yield SelectedPairs(
                slots=selection.pair_queries[:pair_count].copy(),
                entity_ids=selection.pair_ids[:pair_count].copy(),
                values=selection.pair_values[:pair_count].copy(),
            )

    def get_cutoffs(self) -> np.ndarray:
        return self._selection.cutoffs

    def _pad_rows(self, embeddings: np.ndarray) -> np.ndarray:
        row_count, dim = embeddings.shape
        if len(self._padded_rows) < row_count:
            self._padded_rows = np.zeros((row_count, self._padded_rows.shape[1]), np.float32)
        self._padded_rows[:row_count, :dim] = embeddings
        return self._padded_rows[:row_count]
