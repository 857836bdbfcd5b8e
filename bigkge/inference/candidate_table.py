"""The embeddings of a search's candidates, in blocks that are read on demand."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from bigkge.storage.chunk_reader import ChunkReader
from bigkge.utils.parallel import map_in_order
from bigkge.utils.partitioning import ceil_div, to_slice

GATHERED_ROWS_PER_BLOCK = 1 << 13


class CandidateBlock(NamedTuple):
    entity_ids: np.ndarray  # (n,) int32, ascending
    is_allowed: np.ndarray  # (n,)
    embeddings: np.ndarray  # (n, dim)
    squared_norms: np.ndarray  # (n,)

    def select_rows(self, rows: range) -> CandidateBlock:
        return CandidateBlock(*(values[to_slice(rows)] for values in self))


class CandidateTable:
    """The entities in `allowed_mask` (entities,). With the ascending `entity_ids`, only those among them."""

    def __init__(self, entities: ChunkReader, allowed_mask: np.ndarray, entity_ids: np.ndarray | None = None) -> None:
        self._entities = entities
        self._allowed_mask = allowed_mask
        self._listed_ids = None if entity_ids is None else entity_ids[allowed_mask[entity_ids]].astype(np.int32)
        self.row_count = entities.row_count if self._listed_ids is None else len(self._listed_ids)
        self._block_size = entities.chunk_row_count if self._listed_ids is None else GATHERED_ROWS_PER_BLOCK
        self.block_count = ceil_div(self.row_count, self._block_size)

    def list_allowed_ids(self) -> np.ndarray:
        return np.flatnonzero(self._allowed_mask) if self._listed_ids is None else self._listed_ids

    def read_block(self, index: int) -> CandidateBlock:
        entity_ids = self._get_block_ids(index)
        squared_norms = self._squared_norms_by_block[index]
        return CandidateBlock(entity_ids, self._allowed_mask[entity_ids], self._read_embeddings(index), squared_norms)

    @cached_property
    def max_norm(self) -> float:
        # Unlike Python's `max`, numpy's propagates NaN.
        return float(np.max([squared_norms.max() for squared_norms in self._squared_norms_by_block]) ** 0.5)

    @cached_property
    def _squared_norms_by_block(self) -> list[np.ndarray]:
        def compute_squared_norms(index: int) -> np.ndarray:
            embeddings = self._read_embeddings(index)
            return np.einsum("ij,ij->i", embeddings, embeddings)

        return list(map_in_order(compute_squared_norms, range(self.block_count)))

    def _get_block_ids(self, index: int) -> np.ndarray:
        start = index * self._block_size
        stop = min(start + self._block_size, self.row_count)
        return np.arange(start, stop, dtype=np.int32) if self._listed_ids is None else self._listed_ids[start:stop]

    def _read_embeddings(self, index: int) -> np.ndarray:
        if self._listed_ids is None:
            return self._entities.read_numeric_chunk(index)
        return self._entities.gather_rows(self._get_block_ids(index))
