"""One rank's part of a table under the all-to-all transport."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from bigkge.distributed.context import AllToAllMessage, DistributedContext, Transfer
from bigkge.parameter_server.allocation import allocate_private
from bigkge.parameter_server.row_codec import Damping, create_row_codec
from bigkge.parameter_server.table import Constraint, EmbeddingTable
from bigkge.parameter_server.transport import TableConfig

# How far a unit of learning rate moves a row towards its optimum: per unit of Adagrad's state, and per use under SGD.
CURVATURE_BY_OPTIMIZER = {"adagrad": 32, "elementwise-adagrad": 2, "sgd": 4}
MIN_TOTAL_DAMPING = 0.5  # the least damping factor times the world size: half the mean, since deltas are a step late


class TableLayout(NamedTuple):
    shard_ranges: Sequence[range]
    vectors_per_row: int
    constrain: Constraint | None
    cache_capacity: int  # the expected maximum of remote rows in a step


class IndexedRows(NamedTuple):
    """The rows that the batches of one step use."""

    remote_ids: Tensor  # unique and ascending, possibly followed by padding
    counts_by_owner: Tensor  # (world_size,)
    indices: Tensor  # the step's ids, as rows of the working table


class RowRequest(NamedTuple):
    """The rows that the ranks exchange in one step."""

    indices: Tensor  # see IndexedRows
    requested_counts: list[int]  # how many rows this rank requests from each rank
    served_counts: list[int]  # how many rows each rank requests from this one
    served_indices: Tensor  # those rows, as indices into the shard


class RowExchange(NamedTuple):
    """A step's rows or deltas in transit."""

    request: RowRequest
    sent_rows: Tensor
    transfer: Transfer


class ShardedTable:
    """The working table is this rank's shard, which steps update in place, followed by a cache of remote rows.

    With `all_rows_remote`, the working table is only the cache, and the shard is separate, on `storage_device`.
    """

    def __init__(
        self,
        context: DistributedContext,
        table_config: TableConfig,
        layout: TableLayout,
        storage_device: torch.device,
        all_rows_remote: bool,
    ) -> None:
        self.shard_range = layout.shard_ranges[context.rank]
        self.local_rows = range(0) if all_rows_remote else self.shard_range
        self.row_count = layout.shard_ranges[-1].stop
        shard_offsets = [0, *(shard_range.stop for shard_range in layout.shard_ranges)]
        self.shard_offsets = torch.tensor(shard_offsets, dtype=torch.int32, device=storage_device)
        self._context = context
        self._table_config = table_config
        self._layout = layout
        self._curvature = CURVATURE_BY_OPTIMIZER[table_config.optimizer]
        self._storage_device = storage_device
        codec_arguments = (layout.vectors_per_row, table_config.dim, table_config.optimizer)
        self._storage_codec = create_row_codec(storage_device, *codec_arguments)
        self._compute_codec = create_row_codec(context.device, *codec_arguments)
        self._separate_shard = self.allocate_rows(len(self.shard_range), storage_device) if all_rows_remote else None
        self.working_table = self._allocate_working_table(layout.cache_capacity)
        self._received_rows = torch.empty(0)

    @property
    def shard(self) -> EmbeddingTable:
        return self._separate_shard or self.working_table.select_rows(slice(len(self.shard_range)))

    def allocate_rows(self, row_count: int, device: torch.device) -> EmbeddingTable:
        return EmbeddingTable.allocate(
            row_count,
            self._layout.vectors_per_row,
            self._table_config.dim,
            partial(allocate_private, device=device),
            self._table_config.has_elementwise_state,
        )

    def request_rows(self, ids_by_step: list[list[Tensor]]) -> list[RowRequest]:
        """Given each batch's ids in several steps, send the owners how many rows each step needs, and then which."""
        steps = [self._index_rows(batch_ids) for batch_ids in ids_by_step]
        requested = torch.stack([step.counts_by_owner for step in steps], dim=1)  # (world_size, len(steps))
        one_per_rank = [1] * self._context.world_size
        served = self._context.all_to_all(AllToAllMessage(requested, one_per_rank, one_per_rank)).cpu()
        requested = requested.cpu()
        requested_counts = requested.T.tolist()
        served_counts = served.T.tolist()

        id_sets = [
            step.remote_ids[: sum(counts)].split(counts) for step, counts in zip(steps, requested_counts, strict=True)
        ]
        ids_by_owner = torch.cat(list(chain.from_iterable(zip(*id_sets, strict=True))))
        message = AllToAllMessage(ids_by_owner, requested.sum(1).tolist(), served.sum(1).tolist())
        served_indices = self._context.all_to_all(message) - self.shard_range.start
        index_sets = served_indices.split(served.flatten().tolist())  # by requester, then by step
        return [
            RowRequest(step.indices, requested_counts[i], served_counts[i], torch.cat(index_sets[i :: len(steps)]))
            for i, step in enumerate(steps)
        ]

    def start_pull(self, request: RowRequest) -> RowExchange:
        rows = self._storage_codec.pack_rows(self.shard, request.served_indices)
        message = AllToAllMessage(rows, request.served_counts, request.requested_counts)
        return RowExchange(request, rows, self._context.start_all_to_all(message))

    def finish_pull(self, pull: RowExchange) -> None:
        """Overwrite the cache with the pulled rows."""
        self._received_rows = pull.transfer.wait().to(self._context.device)
        row_count = len(self._received_rows)
        if len(self.local_rows) + row_count > len(self.working_table.values):
            self._grow_cache(row_count * 5 // 4)
        self._compute_codec.unpack_rows(self._received_rows, self._get_cache())

    def start_push(self, pull: RowExchange, learning_rate: float) -> RowExchange:
        """Send the changes of the cache since `finish_pull` to the rows' owners."""
        request = pull.request
        deltas = self._received_rows
        self._compute_codec.compute_deltas(self._get_cache(), deltas)
        if self._table_config.optimizer == "sgd":
            deltas[..., -1] = self._compute_sgd_weights(request.indices, learning_rate)[:, None]
        message = AllToAllMessage(deltas.to(self._storage_device), request.requested_counts, request.served_counts)
        return pull._replace(transfer=self._context.start_all_to_all(message))

    def finish_push(self, push: RowExchange, learning_rate: float) -> None:
        shard = self.shard
        indices = push.request.served_indices
        damping = Damping(self._curvature * learning_rate, self._get_min_damping())
        self._storage_codec.apply_deltas(shard, indices, push.transfer.wait(), push.sent_rows, damping)
        if self._layout.constrain is not None:
            shard.values[indices] = self._layout.constrain(shard.values.index_select(0, indices))

    def _index_rows(self, batch_ids: list[Tensor]) -> IndexedRows:
        no_ids = self.shard_offsets[:0]  # a rank may have no batch in a step
        ids = torch.cat([no_ids, *batch_ids])
        remote_ids, indices = self._storage_codec.index_rows(ids, self.local_rows, self.row_count)
        counts_by_owner = torch.searchsorted(remote_ids, self.shard_offsets).diff()
        return IndexedRows(remote_ids, counts_by_owner, indices.to(self._context.device))

    def _compute_sgd_weights(self, indices: Tensor, learning_rate: float) -> Tensor:
        """Damp each cached row's delta by its expected uses on the other ranks, which its repeats here estimate."""
        cache_indices = (indices - (len(self.local_rows) - 1)).relu()  # 0 collects the local rows
        use_counts = indices.new_zeros(len(self._received_rows) + 1)
        use_counts.index_add_(0, cache_indices, torch.ones_like(indices))
        other_use_counts = (use_counts[1:] - 1) * (self._context.world_size - 1)
        min_damping = self._get_min_damping()
        return min_damping + (1 - min_damping) / (1 + self._curvature * learning_rate * other_use_counts)

    def _get_min_damping(self) -> float:
        return MIN_TOTAL_DAMPING / self._context.world_size

    def _get_cache(self) -> EmbeddingTable:
        start = len(self.local_rows)
        return self.working_table.select_rows(slice(start, start + len(self._received_rows)))

    def _allocate_working_table(self, cache_capacity: int) -> EmbeddingTable:
        return self.allocate_rows(min(self.row_count, len(self.local_rows) + cache_capacity), self._context.device)

    def _grow_cache(self, cache_capacity: int) -> None:
        local_rows = slice(len(self.local_rows))
        table = self._allocate_working_table(cache_capacity)
        table.select_rows(local_rows).copy_(self.working_table.select_rows(local_rows))
        self.working_table = table
