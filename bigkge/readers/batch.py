"""The results of reading: batches of records, and a report of the rows that were dropped."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from bigkge.errors import InputError
from bigkge.readers.schema import TRIPLE_SCHEMA
from bigkge.utils.arrays import create_string_array, to_arrow, to_numpy

ROLES = TRIPLE_SCHEMA.roles
TRIPLE_ROLES = TRIPLE_SCHEMA.required_roles
EDGE_LIST_RELATION = "linked_to"  # the relation of a file that has only heads and tails

RecordColumns = dict[str, pa.Array]  # columns of equal length, keyed by role


class AssumedOrder(NamedTuple):
    """The roles of a file's columns, where neither their names nor --columns gave them."""

    location: str
    column_indices: dict[str, int]


class MappedColumns(Protocol):
    assumed_order: AssumedOrder | None


@dataclass
class TripleBatch:
    """Triples as three arrays of names of type TEXT, with boolean labels and float32 weights if the input has them."""

    head: pa.Array
    relation: pa.Array
    tail: pa.Array
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None
    is_edge_list: bool = False
    assumed_order: AssumedOrder | None = None

    def __len__(self) -> int:
        return len(self.head)

    def require_relations(self, location: str) -> None:
        if self.is_edge_list:
            raise InputError(f"{location}: expected head, relation and tail, found only a head and a tail")

    def filter_rows(self, mask: np.ndarray) -> TripleBatch:
        """Return the rows where `mask` is true, without labels."""
        arrow_mask = to_arrow(mask)
        heads, relations, tails = (names.filter(arrow_mask) for names in (self.head, self.relation, self.tail))
        return TripleBatch(heads, relations, tails, weights=None if self.weights is None else self.weights[mask])

    def slice_rows(self, start: int, stop: int) -> TripleBatch:
        labels = None if self.labels is None else self.labels[start:stop]
        weights = None if self.weights is None else self.weights[start:stop]
        return TripleBatch(self.head[start:stop], self.relation[start:stop], self.tail[start:stop], labels, weights)


# One thread reads a file sequentially and creates a task for each block. Any thread may run a task, which parses it.
RecordTask = Callable[[], RecordColumns]
ParseTask = Callable[[], TripleBatch]


def parse_triples(task: RecordTask, mapper: MappedColumns | None = None) -> TripleBatch:
    """Run a task whose schema is TRIPLE_SCHEMA. `mapper` mapped its columns, unless the format fixes them."""
    columns = task()
    is_edge_list = "relation" not in columns
    if is_edge_list:
        columns["relation"] = pa.repeat(create_string_array([EDGE_LIST_RELATION])[0], len(columns["head"]))
    labels = to_numpy(columns["label"]) if "label" in columns else None
    weights = to_numpy(columns["weight"]) if "weight" in columns else None
    assumed_order = mapper.assumed_order if mapper else None
    return TripleBatch(
        columns["head"], columns["relation"], columns["tail"], labels, weights, is_edge_list, assumed_order
    )


class ReadReport:
    """The count of dropped rows for each reason, and notes for the user. It is thread-safe."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.notes: set[str] = set()
        self._lock = threading.Lock()

    def count_dropped(self, reason: str, count: int | np.integer) -> None:
        if count:
            with self._lock:
                self.dropped[reason] += int(count)

    def add_note(self, text: str) -> None:
        self.notes.add(text)
