"""The arguments that several CPU kernels share. Every array is C-contiguous."""

from typing import NamedTuple

import numpy as np
lazy import torch


class TableArrays(NamedTuple):
    """An embedding table. Kernels address its vectors by flat index: row * vectors_per_row + vector."""

    values: np.ndarray  # (row_count, vectors_per_row, padded_dim) float32
    optimizer_state: np.ndarray  # (row_count, vectors_per_row) float32


class BatchArrays(NamedTuple):
    """A training batch."""

    anchor_ids: np.ndarray  # (triple_count,) int32
    target_ids: np.ndarray  # (triple_count,) int32
    negative_ids: np.ndarray  # int32: one for each triple under the margin loss, otherwise negative_count per chunk
    relation_ids: np.ndarray  # (triple_count,) int32
    directions: np.ndarray  # (triple_count,) float32: 1 where the target is the tail, -1 where it is the head
    self_loop_weights: np.ndarray  # (triple_count,) float32; empty under the margin loss


def allocate_aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, which torch guarantees and numpy does not."""
    return torch.zeros(shape).numpy()
