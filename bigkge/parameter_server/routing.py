"""Changes to a rank's batches that reduce the number of rows that it needs from other ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bigkge.distributed.context import AllToAllMessage, DistributedContext
from bigkge.parameter_server.batch import TrainingBatch

NEGATIVE_REUSE_COUNT = 4
INTERLEAVED_TRIPLES = 16  # consecutive triples from one source rank, which are copied as a vector


class TripleRouter:
    """Sends each triple to the rank that owns its entity of lower degree. The other is likelier to repeat.

    Every rank sorts its triples by that owner, and sends the same number to each rank. So the ranks have equal work,
    and every shape is known in advance. Ids are in hash order, so only a few triples at each cut go to a wrong rank,
    which then pulls both of their entities.
    """

    def __init__(self, context: DistributedContext, degrees: Tensor, shard_offsets: Tensor) -> None:
        self._context = context
        self._log_degrees = (8 * degrees.float().log1p()).to(shard_offsets.device, torch.uint8)
        self._shard_stops = shard_offsets[1:]

    def route_batches(self, batches: list[TrainingBatch]) -> None:
        """Replace the triples of `batches` with this rank's, in place, and keep their negatives. A collective."""
        world_size = self._context.world_size
        triple_counts = torch.zeros(world_size, dtype=torch.int64)
        triple_counts[self._context.rank] = sum(len(batch.directions) for batch in batches)
        min_triple_count = int(self._context.all_reduce_sum(triple_counts).min())
        count_per_rank = min_triple_count // (world_size * INTERLEAVED_TRIPLES) * INTERLEAVED_TRIPLES
        if count_per_rank == 0:
            return

        views_by_column = list(zip(*map(_get_triple_columns, batches), strict=True))
        columns = [torch.cat(views) for views in views_by_column]
        routed_columns = [column[: count_per_rank * world_size] for column in columns]
        order = self._find_owners(*routed_columns[:2]).argsort(stable=True)
        message = torch.stack([column.index_select(0, order).view(world_size, -1) for column in routed_columns], dim=1)
        one_per_rank = [1] * world_size
        received = self._context.all_to_all(AllToAllMessage(message, one_per_rank, one_per_rank))

        # Interleaving the sources spreads their triples, and the misrouted ones, evenly over the steps.
        for column, values in zip(routed_columns, received.unbind(1), strict=True):
            column.view(-1, world_size, INTERLEAVED_TRIPLES).copy_(
                values.view(world_size, -1, INTERLEAVED_TRIPLES).transpose(0, 1)
            )
        for views, column in zip(views_by_column, columns, strict=True):
            _copy_to_views(column, views)

    def _find_owners(self, anchor_ids: Tensor, target_ids: Tensor) -> Tensor:
        anchor_degrees = self._log_degrees.index_select(0, anchor_ids)
        target_degrees = self._log_degrees.index_select(0, target_ids)
        entity_ids = torch.where(anchor_degrees <= target_degrees, anchor_ids, target_ids)
        return torch.bucketize(entity_ids, self._shard_stops, right=True, out_int32=True).short()  # sorts faster


def reuse_remote_negatives(batches: list[TrainingBatch], local_rows: range, pool_size: int) -> None:
    """Replace, in place, all but the first `pool_size` negatives outside `local_rows` with repetitions of those.

    The draws are independent and identically distributed, so each negative keeps its distribution over all entities.
    """
    id_views = [batch.split_entity_ids()[2] for batch in batches]
    if sum(map(len, id_views)) <= pool_size:
        return
    ids = torch.cat(id_views)
    is_remote = (ids < local_rows.start) | (ids >= local_rows.stop)
    remote_counts = is_remote.cumsum(0)
    slots = torch.arange(len(ids), device=ids.device)
    pool_slots = torch.searchsorted(remote_counts, slots[:pool_size], right=True)
    source_slots = torch.where(is_remote, pool_slots[(remote_counts - 1) % pool_size], slots)

    _copy_to_views(ids.index_select(0, source_slots), id_views)


def _copy_to_views(values: Tensor, views: Sequence[Tensor]) -> None:
    """The inverse of `values = torch.cat(views)`."""
    for view, part in zip(views, values.split([len(view) for view in views]), strict=True):
        view.copy_(part)


def _get_triple_columns(batch: TrainingBatch) -> list[Tensor]:
    """Return int32 views of everything that `batch` holds for each triple."""
    anchor_ids, target_ids, _ = batch.split_entity_ids()
    float_columns = [batch.directions, batch.self_loop_weights, batch.weights]
    return [
        anchor_ids,
        target_ids,
        batch.relation_ids[: len(anchor_ids)],
        *(column.view(torch.int32) for column in float_columns if column is not None and len(column)),
    ]
