"""The scan of top-k search in plain torch, which runs on any device and needs no compilation."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bigkge.inference.candidate_table import CandidateBlock
from bigkge.inference.pair_selection import INITIAL_VALUE, SelectedPairs
from bigkge.kernels.config import COMPLEX_L1, DOT, SCALING
from bigkge.models.functional import compute_moduli
from bigkge.scoring.filter_index import FilterIndex, find_sorted_indices
from bigkge.scoring.queries import L1_DISTANCES, PackedQueries
from bigkge.utils.partitioning import split_range

VALUES_PER_BLOCK = 1 << 20  # queries * candidates in one matrix product
GPU_BLOCK_FACTOR = 32
RESIDUALS_PER_BATCH = 1 << 20  # queries * candidates * dim in one L1 operation


class TorchSelector:
    """Implements `PairSelector` on the device of `packed_queries`, which have no padding."""

    def __init__(self, packed_queries: PackedQueries, margins: Tensor, filter_index: FilterIndex, top: int) -> None:
        is_on_gpu = margins.is_cuda
        self._kernel_config = packed_queries.kernel_config
        self._size_factor = GPU_BLOCK_FACTOR if is_on_gpu else 1
        self._top = top
        # A GPU may multiply float32 matrices in TF32, whose rounding error exceeds the margins.
        dtype = torch.float64 if is_on_gpu else torch.float32
        self._vectors = packed_queries.vectors.to(dtype)
        self._parameters = packed_queries.candidate_parameters.to(dtype)
        self._group_sizes = packed_queries.group_offsets.diff()
        self._slot_groups = torch.repeat_interleave(self._group_sizes)
        self._margins = margins
        self._smallest_values = self._vectors.new_full((len(margins), top), INITIAL_VALUE)

        known_query_ids, known_entity_ids = filter_index.get_pairs()
        known_order = np.argsort(known_entity_ids)
        self._known_slots = packed_queries.query_slots.numpy(force=True)[known_query_ids[known_order]]
        self._known_entity_ids = known_entity_ids[known_order]

    def select_pairs(self, block: CandidateBlock) -> Iterator[SelectedPairs]:
        row_count = max(self._top, self._size_factor * VALUES_PER_BLOCK // len(self._margins))
        for rows in map(block.select_rows, split_range(range(len(block.entity_ids)), row_count)):
            values = self._compute_values(rows)
            self._exclude_known_answers(values, rows.entity_ids)
            slots = (values.amin(1) <= self._compute_cutoffs()).nonzero()[:, 0]
            if not len(slots):
                continue
            values = values[slots]
            merged_values = torch.cat([self._smallest_values[slots], values], 1)
            self._smallest_values[slots] = merged_values.topk(self._top, largest=False).values
            indices, columns = (values <= self._compute_cutoffs()[slots, None]).nonzero(as_tuple=True)
            yield SelectedPairs(
                slots=slots[indices].numpy(force=True),
                entity_ids=rows.entity_ids[columns.numpy(force=True)],
                values=values[indices, columns].numpy(force=True),
            )

    def get_cutoffs(self) -> np.ndarray:
        return self._compute_cutoffs().numpy(force=True)

    def _compute_cutoffs(self) -> Tensor:
        return self._smallest_values[:, -1] + self._margins

    def _exclude_known_answers(self, values: Tensor, entity_ids: np.ndarray) -> None:
        start = np.searchsorted(self._known_entity_ids, entity_ids[0])
        stop = np.searchsorted(self._known_entity_ids, entity_ids[-1], side="right")
        if start == stop:
            return
        columns, is_in_block = find_sorted_indices(entity_ids, self._known_entity_ids[start:stop])
        slots = self._known_slots[start:stop][is_in_block]
        values[torch.from_numpy(slots), torch.from_numpy(columns[is_in_block])] = torch.inf

    def _compute_values(self, block: CandidateBlock) -> Tensor:
        """Return the (slots, n) values of `PackedQueries`, with infinity for a row that is not allowed."""
        rows = torch.from_dlpack(block.embeddings).to(self._vectors)  # `from_numpy` warns of a read-only array
        mask_biases = torch.from_numpy(np.where(block.is_allowed, np.float32(0), np.inf)).to(rows)
        if self._kernel_config.distance == DOT:
            return torch.addmm(mask_biases, self._vectors, rows.T)
        if self._kernel_config.distance in L1_DISTANCES:
            return self._compute_l1_distances(rows).add_(mask_biases)
        if self._kernel_config.candidate_transform == SCALING:
            group_biases = torch.addmm(mask_biases, self._parameters.square(), rows.square().T)
        else:
            normal_dots = self._parameters @ rows.T
            squared_norms = torch.from_numpy(block.squared_norms).to(rows)
            group_biases = torch.addcmul(squared_norms + mask_biases, normal_dots, normal_dots, value=-1)
        return group_biases.index_select(0, self._slot_groups).addmm_(self._vectors, rows.T)

    def _compute_l1_distances(self, rows: Tensor) -> Tensor:
        vectors_by_group = self._vectors.split(self._group_sizes.tolist())
        batch_size = max(1, self._size_factor * RESIDUALS_PER_BATCH // rows.numel())
        distances = []
        for parameter, group_vectors in zip(self._parameters, vectors_by_group, strict=True):
            candidates = rows
            if self._kernel_config.candidate_transform == SCALING:
                candidates = rows * parameter
            elif self._kernel_config.vectors_per_relation == 2:
                candidates = torch.addr(rows, rows @ parameter, parameter, alpha=-1)
            for vectors in group_vectors.split(batch_size):
                residuals = candidates - vectors[:, None]
                moduli = compute_moduli(residuals) if self._kernel_config.distance == COMPLEX_L1 else residuals.abs_()
                distances.append(moduli.sum(-1))
        return torch.cat(distances)
