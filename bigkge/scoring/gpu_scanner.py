"""The scanner for a GPU. Tensor cores compute the scan, so its rounding error is larger than float32's."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import next_power_of_2

from bigkge.kernels.config import DOT, L1, SQUARED_L2, KernelConfig
from bigkge.kernels.gpu.candidate_scan import (
    DOT_BLOCK,
    WORD_BITS,
    PairQueryPointers,
    ScanCandidatePointers,
    ScanQueryPointers,
    ScanResultPointers,
    ScanShape,
    compute_pair_distances_fp64,
    scan_candidates,
)
from bigkge.scoring.queries import FLOAT32_ROUNDING, PackedQueries, Queries, TransformedQueries, project_vectors
from bigkge.utils.partitioning import ceil_div

QUERIES_PER_PROGRAM = 128
CANDIDATES_PER_TILE = 64
CANDIDATES_PER_PROGRAM = 2048
WARP_COUNT = 4
PIPELINE_STAGE_COUNT = 3
FP64_VALUES_PER_TILE = 1024
FP64_VALUES_PER_BATCH = 1 << 24

# The order in which an operand's row concatenates the bfloat16 halves of a vector.
QUERY_HALVES = ("high", "high", "low")
CANDIDATE_HALVES = ("high", "low", "high")


class GpuScanner:
    """Implements `bigkge.scoring.scanner.Scanner`.

    Each float32 is split into two bfloat16 values, x = x_high + x_low. One product of the concatenated halves then
    gives x_high y_high + x_high y_low + x_low y_high. The L1 distance needs no product, and uses the float32 values.
    """

    tile_size = 1
    block_size = 1 << 15
    pair_capacity = 1 << 23
    operand_dtype = torch.bfloat16

    def __init__(self, kernel_config: KernelConfig) -> None:
        self._kernel_config = kernel_config
        # Consecutive calls scan different rows with the same queries.
        self._get_query_operands = lru_cache(1)(self._create_query_operands)
        if kernel_config.distance == L1:
            self.rounding_error = FLOAT32_ROUNDING
        else:
            # The split loses 2^-15 of each term once, whereas the error bounds multiply by dim + 4. Each of a term's
            # three additions may truncate, which doubles its error.
            self.rounding_error = 2.0**-15 / (kernel_config.dim + 4) + 6 * FLOAT32_ROUNDING

    def scan(
        self,
        rows: Tensor,
        packed_queries: PackedQueries,
        lower_bounds: Tensor,
        upper_bounds: Tensor,
        certain_counts: Tensor,
        ambiguous_pairs: Tensor,
    ) -> int:
        slot_count = len(certain_counts)
        row_operand = self._create_operand(rows, CANDIDATE_HALVES)
        squared_norms = rows.new_zeros(len(rows)) if self._kernel_config.distance == DOT else rows.square().sum(1)
        vectors, normals = self._get_query_operands(packed_queries)
        results = ScanResultPointers(
            certain_counts=certain_counts,
            ambiguous_counts=torch.zeros_like(certain_counts),
            ambiguous_bits=certain_counts.new_empty(ceil_div(len(rows), WORD_BITS.value), slot_count),
        )
        grid = (ceil_div(slot_count, QUERIES_PER_PROGRAM), ceil_div(len(rows), CANDIDATES_PER_PROGRAM))
        scan_candidates[grid](
            config=self._kernel_config,
            shape=ScanShape(row_operand.shape[1], QUERIES_PER_PROGRAM, CANDIDATES_PER_TILE, CANDIDATES_PER_PROGRAM),
            queries=ScanQueryPointers(vectors, normals, lower_bounds, upper_bounds),
            query_count=slot_count,
            candidates=ScanCandidatePointers(row_operand, squared_norms),
            candidate_count=len(rows),
            results=results,
            num_warps=WARP_COUNT,
            num_stages=PIPELINE_STAGE_COUNT,
            enable_fp_fusion=True,
        )
        ambiguous_count = int(results.ambiguous_counts.sum())
        if ambiguous_count <= ambiguous_pairs.shape[1]:
            slots, row_ids = _find_set_bits(results.ambiguous_bits)
            ambiguous_pairs[0, :ambiguous_count] = slots
            ambiguous_pairs[1, :ambiguous_count] = row_ids
        return ambiguous_count

    def score_pairs_fp64(self, queries: Queries, rows: Tensor, query_ids: Tensor, row_ids: Tensor) -> Tensor:
        device = query_ids.device
        if rows.device != device:  # the table is in host memory: copy only the rows that the pairs use
            unique_ids, inverse_indices = row_ids.unique(return_inverse=True)
            rows = rows[unique_ids].to(device)
            row_ids = inverse_indices.to(device)
        pair_count = len(query_ids)
        distances = torch.empty(pair_count, dtype=torch.float64, device=device)
        tile_rows = max(1, FP64_VALUES_PER_TILE // next_power_of_2(self._kernel_config.padded_dim))
        query_pointers = PairQueryPointers(
            anchors=queries.anchors,
            relations=queries.relation_table,
            relation_ids=queries.relation_ids,
            directions=queries.directions,
        )
        compute_pair_distances_fp64[(ceil_div(pair_count, tile_rows),)](
            config=self._kernel_config,
            queries=query_pointers,
            candidate_rows=rows,
            query_ids=query_ids.int(),
            candidate_ids=row_ids.int(),
            pair_count=pair_count,
            distances=distances,
            TILE_ROWS=tile_rows,
            enable_fp_fusion=True,
        )
        return distances

    def compare_pairs_fp64(
        self, queries: TransformedQueries, rows: Tensor, query_ids: Tensor, row_ids: Tensor
    ) -> Tensor:
        batch_size = max(1, FP64_VALUES_PER_BATCH // rows.shape[1])
        distances = []
        for batch_query_ids, batch_row_ids in zip(query_ids.split(batch_size), row_ids.split(batch_size), strict=True):
            candidates = rows[batch_row_ids].to(query_ids.device).double()
            if queries.candidate_parameters is not None:
                candidates = project_vectors(candidates, queries.candidate_parameters[batch_query_ids])
            distances.append(self._compute_distances(queries.vectors[batch_query_ids], candidates))
        return torch.cat(distances)

    def _compute_distances(self, vectors: Tensor, candidates: Tensor) -> Tensor:
        distance = self._kernel_config.distance
        if distance == DOT:
            return -(vectors * candidates).sum(1)
        if distance == SQUARED_L2:
            return (vectors - candidates).square().sum(1)
        return torch.linalg.vector_norm(vectors - candidates, 1 if distance == L1 else 2, dim=1)

    def _create_query_operands(self, packed_queries: PackedQueries) -> tuple[Tensor, Tensor]:
        """Return the operands of the vectors and of the normals, each with a row for every slot."""
        slot_normals = packed_queries.candidate_parameters.repeat_interleave(packed_queries.group_offsets.diff(), 0)
        vector_operand = self._create_operand(packed_queries.vectors, QUERY_HALVES)
        return vector_operand, self._create_operand(slot_normals, QUERY_HALVES)

    def _create_operand(self, vectors: Tensor, half_names: tuple[str, ...]) -> Tensor:
        """Convert (n, padded_dim) to (n, 3 dim rounded up to DOT_BLOCK). Under L1, return `vectors` itself."""
        if self._kernel_config.distance == L1:
            return vectors
        vectors = vectors[:, : self._kernel_config.dim]
        high = vectors.bfloat16()
        halves = {"high": high, "low": (vectors - high).bfloat16()}
        operand = torch.cat([halves[name] for name in half_names], 1)
        padding = -operand.shape[1] % DOT_BLOCK.value
        return pad(operand, (0, padding)).to(self.operand_dtype)


def _find_set_bits(words: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slot and the row of every set bit in `words`, (rows / WORD_BITS, slots)."""
    word_indices, slots = words.nonzero(as_tuple=True)
    shifts = torch.arange(WORD_BITS.value, dtype=torch.int32, device=words.device)
    bits = (words[word_indices, slots, None] >> shifts) & 1
    nonzero_word_indices, bit_indices = bits.nonzero(as_tuple=True)
    return slots[nonzero_word_indices], word_indices[nonzero_word_indices] * WORD_BITS.value + bit_indices
