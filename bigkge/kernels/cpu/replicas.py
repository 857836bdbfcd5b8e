"""A worker's private replicas of frequent relations, which are stored as extra rows of the relation table.

Each operation is a single kernel, since a thread must reacquire the GIL after every numpy call that releases it.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.cpu.jit import jit_kernel
from bigkge.kernels.cpu.structures import TableArrays


class RelationReplicas(NamedTuple):
    frequent_relation_ids: np.ndarray
    first_row: int  # the replica of frequent_relation_ids[i] is row first_row + i
    row_by_relation: np.ndarray  # the row that this worker trains for each relation: its replica, if it has one
    initial: TableArrays  # the replicas' values at the last refresh


@jit_kernel
def refresh_replicas(
    table: TableArrays, replicas: RelationReplicas, relation_ids: np.ndarray, mapped_ids: np.ndarray
) -> None:
    """Copy the shared rows to their replicas, and store the row to train for each of `relation_ids` in `mapped_ids`."""
    _, vectors_per_relation, padded_dim = table.values.shape
    for i, shared_row in enumerate(replicas.frequent_relation_ids):
        replica_row = replicas.first_row + i
        for vector in range(vectors_per_relation):
            state = table.optimizer_state[shared_row, vector]
            table.optimizer_state[replica_row, vector] = state
            replicas.initial.optimizer_state[i, vector] = state
            for k in range(padded_dim):
                value = table.values[shared_row, vector, k]
                table.values[replica_row, vector, k] = value
                replicas.initial.values[i, vector, k] = value
    for i in range(len(relation_ids)):
        mapped_ids[i] = replicas.row_by_relation[relation_ids[i]]


@jit_kernel
def merge_replicas(table: TableArrays, replicas: RelationReplicas, weight: float) -> None:
    """Add `weight` times each replica's change since the last refresh to its shared row."""
    _, vectors_per_relation, padded_dim = table.values.shape
    for i, shared_row in enumerate(replicas.frequent_relation_ids):
        replica_row = replicas.first_row + i
        for vector in range(vectors_per_relation):
            state_delta = table.optimizer_state[replica_row, vector] - replicas.initial.optimizer_state[i, vector]
            table.optimizer_state[shared_row, vector] += weight * state_delta
            for k in range(padded_dim):
                delta = table.values[replica_row, vector, k] - replicas.initial.values[i, vector, k]
                table.values[shared_row, vector, k] += weight * delta
