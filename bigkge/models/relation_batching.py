"""Grouping of triples into tiles of one relation each, so that a relation's parameters are gathered once per tile."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_TILE_SIZE = 64
VALUES_PER_BATCH = 1 << 18  # few enough to stay in the CPU cache
GPU_BATCH_FACTOR = 64


class RelationTiles(NamedTuple):
    indices: Tensor  # (tile_count, tile_size): indices of triples. A partial tile is padded with its first index.
    valid_mask: Tensor  # (tile_count, tile_size): false for the padding

    def split_tiles(self, tile_count: int) -> list[RelationTiles]:
        """Split into batches of at most `tile_count` tiles."""
        batches = zip(self.indices.split(tile_count), self.valid_mask.split(tile_count), strict=True)
        return [RelationTiles(indices, valid_mask) for indices, valid_mask in batches]


def group_by_relation(relation_ids: Tensor, max_tile_size: int = MAX_TILE_SIZE) -> RelationTiles:
    """Group the indices of a non-empty `relation_ids` into tiles, which are ordered by their first index.

    The tile size is the mean number of triples per relation, rounded down to a power of two and then capped.
    """
    device = relation_ids.device
    sorted_ids, sort_order = relation_ids.sort(stable=True)
    _, triple_counts = sorted_ids.unique_consecutive(return_counts=True)
    mean_triple_count = len(relation_ids) // len(triple_counts)
    tile_size = min(max_tile_size, MAX_TILE_SIZE, 1 << (mean_triple_count.bit_length() - 1))

    # A group is the run of one relation in `sorted_ids`.
    tile_counts = (triple_counts + tile_size - 1) // tile_size
    first_tiles = tile_counts.cumsum(0) - tile_counts
    first_triples = triple_counts.cumsum(0) - triple_counts
    tile_groups = torch.repeat_interleave(tile_counts)
    index_in_group = torch.arange(len(tile_groups), device=device) - first_tiles[tile_groups]

    offsets = index_in_group[:, None] * tile_size + torch.arange(tile_size, device=device)
    valid_mask = offsets < triple_counts[tile_groups, None]
    padded_offsets = offsets.where(valid_mask, offsets[:, :1])
    indices = sort_order[first_triples[tile_groups, None] + padded_offsets]
    tile_order = indices[:, 0].argsort()
    return RelationTiles(indices[tile_order], valid_mask[tile_order])


def map_by_relation(
    function: Callable[..., Tensor], relation_table: Tensor, relation_ids: Tensor, *columns: Tensor
) -> Tensor:
    """Return `function(relation, *columns)` in float64, of shape (triple_count, ...), for at least one triple.

    `relation_table` is (relation_count, vectors_per_relation, dim), and each column is (triple_count, ...).
    `function` receives relations (tile_count, 1, vectors_per_relation, dim) and columns (tile_count, tile_size, ...),
    and returns (tile_count, tile_size, ...).
    """
    tiles = group_by_relation(relation_ids)
    _, vectors_per_relation, dim = relation_table.shape
    tile_size = tiles.indices.shape[1]
    values_per_tile = (vectors_per_relation + 3 * tile_size) * dim  # a head, a tail and a result for each triple
    values_per_batch = VALUES_PER_BATCH * (GPU_BATCH_FACTOR if relation_table.is_cuda else 1)

    results = []
    for batch in tiles.split_tiles(max(1, values_per_batch // values_per_tile)):
        relations = relation_table[relation_ids[batch.indices[:, :1]]].double()
        tiled_columns = [column[batch.indices].double() for column in columns]
        results.append(function(relations, *tiled_columns)[batch.valid_mask])
    input_order = tiles.indices[tiles.valid_mask].argsort()
    return torch.cat(results)[input_order]
