"""Checks of a graph's rows against the column order that was assumed for a file without a header."""

import re
import threading
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bigkge.errors import InputError
from bigkge.readers.batch import TRIPLE_ROLES, AssumedOrder, TripleBatch
from bigkge.readers.column_mapping import format_columns_flag
from bigkge.utils.arrays import to_arrow

SAMPLE_ROW_COUNT = 2048  # in each batch
MIN_SHARED_NAME_COUNT = 2
MIN_SHARED_NAME_COUNT_OF_EDGE_LIST = 5
# For a graph whose heads and tails are disjoint: the least number of distinct "relations", and their least ratio to the
# distinct names of the column that is suspected to be the relation. A head sometimes has many relations, so that
# column needs more evidence.
MIN_RELATION_COUNT_BY_ROLE = {"tail": 10, "head": 16}
MIN_RELATION_RATIO_BY_ROLE = {"tail": 3, "head": 8}
# Relations outnumber the tails in many graphs, so they must also be about as many as the entities of the other column,
# or else outnumber the tails by far.
MIN_ENTITY_COUNT = 10
MAX_ENTITY_COLUMN_RATIO = 2
DECISIVE_RELATION_COUNT = 100
DECISIVE_RELATION_RATIO = 30
# For a file in which no "relation" occurs twice.
MIN_DISTINCT_ROW_COUNT = 8
MAX_DISTINCT_TAIL_FRACTION = 0.7
WEIGHT_PATTERN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|true|false", re.IGNORECASE)


class ColumnChecker:
    """Rejects a source whose rows contradict the roles of its columns. `add_batch` is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._edge_list_flags: set[bool] = set()
        # Keyed by an error message, or None. A sorted file may have atypical batches, so the majority of rows decides.
        self._row_counts: dict[str, Counter[str | None]] = {}

    def add_batch(self, batch: TripleBatch, split: str) -> None:
        if not len(batch):
            return
        with self._lock:
            self._edge_list_flags.add(batch.is_edge_list)
        order = batch.assumed_order
        if split != "train" or order is None or batch.is_edge_list:
            return
        if batch.labels is not None and not batch.labels.all():
            raise InputError(_describe_unnamed_label(order))
        row_indices = np.linspace(0, len(batch) - 1, min(len(batch), SAMPLE_ROW_COUNT)).astype(np.int64)
        columns = [
            column.take(to_arrow(row_indices)).to_pylist() for column in (batch.head, batch.relation, batch.tail)
        ]
        relation_role = find_misplaced_relation(*columns)
        message = None
        if relation_role:
            is_weighted = relation_role == "tail" and are_weights(columns[2], columns[0])
            message = _describe_misplaced_relation(order, relation_role, is_weighted)
        with self._lock:
            self._row_counts.setdefault(order.location, Counter())[message] += len(batch)

    def validate_columns(self) -> None:
        """Call this after the last batch."""
        if len(self._edge_list_flags) > 1:
            raise InputError("some files of the source have a relation column, and others have only two columns")
        for _, row_counts in sorted(self._row_counts.items()):
            message, _ = row_counts.most_common(1)[0]
            if message:
                raise InputError(message)


def find_misplaced_relation(heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> str | None:
    """If `relations` look like entities, return "head" or "tail": the column that looks like the relation."""
    names_by_role = {"head": set(heads), "tail": set(tails)}
    relation_names = set(relations)
    entity_overlap = len(names_by_role["head"] & names_by_role["tail"])
    for role, other_role in (("tail", "head"), ("head", "tail")):
        name_count = len(names_by_role[role])
        other_names = names_by_role[other_role]
        relation_overlap = len(relation_names & other_names)
        # Relation ids coincide with some entity ids by chance, and with few of the heads if the rows are sorted.
        is_coincidence = (
            all(map(str.isdecimal, relation_names))
            and 2 * relation_overlap < len(relation_names) < len(other_names) / MAX_ENTITY_COLUMN_RATIO
        )
        if relation_overlap >= MIN_SHARED_NAME_COUNT and relation_overlap > 2 * entity_overlap and not is_coincidence:
            # The third column of a weighted edge list may have more distinct values than the second.
            is_edge_list = relation_overlap >= max(MIN_SHARED_NAME_COUNT_OF_EDGE_LIST, len(relation_names) / 2)
            if name_count < len(relation_names) or is_edge_list:
                return role
        is_bipartite = 2 * entity_overlap < len(other_names)
        has_too_many = _has_too_many_relations(role, name_count, len(relation_names), len(other_names), len(heads))
        if is_bipartite and has_too_many:
            return role
    return None


def _has_too_many_relations(role: str, name_count: int, relation_count: int, entity_count: int, row_count: int) -> bool:
    """`name_count` counts the distinct names of the column of `role`, and `entity_count` those of the opposite one."""
    if entity_count < MIN_ENTITY_COUNT and 2 * entity_count <= row_count:
        return False
    if role == "tail":
        if relation_count == row_count >= MIN_DISTINCT_ROW_COUNT:
            return name_count <= MAX_DISTINCT_TAIL_FRACTION * min(row_count, entity_count)
        if relation_count >= max(DECISIVE_RELATION_COUNT, DECISIVE_RELATION_RATIO * name_count):
            return True
    elif name_count == 1:
        return False
    min_relation_count = max(MIN_RELATION_COUNT_BY_ROLE[role], MIN_RELATION_RATIO_BY_ROLE[role] * name_count)
    return relation_count >= max(min_relation_count, entity_count / MAX_ENTITY_COLUMN_RATIO)


def are_weights(values: Sequence[str], entities: Sequence[str]) -> bool:
    """Return whether `values` are numbers or booleans, and not relation ids beside `entities` that are ids too."""
    are_ids = all(text.isdecimal() for text in (*values, *entities))
    return not are_ids and all(map(WEIGHT_PATTERN.fullmatch, values))


def swap_relation(column_indices: dict[str, int], relation_role: str) -> list[int]:
    """Return the columns of head, relation, tail and any label, if the column of `relation_role` is the relation."""
    first, second, third, *label = column_indices.values()
    return [first, third, second, *label] if relation_role == "tail" else [second, first, third, *label]


def _describe_misplaced_relation(order: AssumedOrder, relation_role: str, is_weighted: bool) -> str:
    indices = order.column_indices
    swapped_indices = swap_relation(indices, relation_role)
    head_index, _, tail_index, *_ = swapped_indices
    edge_list_flag = format_columns_flag([head_index, tail_index])
    column_number = indices[relation_role] + 1
    if is_weighted:
        advice = f"{edge_list_flag} for an edge list whose weights in column {column_number} are ignored"
        advice += f" (append ,weight={column_number} to use them)"
    else:
        swap_flag = format_columns_flag(swapped_indices)
        advice = f"{swap_flag} if the relation is column {column_number}, {edge_list_flag} if there is none"
    return (
        f"{order.location}: column {indices['relation'] + 1} looks like entities, not relations; give {advice}, "
        f"or {format_columns_flag(indices.values())} to keep the order"
    )


def _describe_unnamed_label(order: AssumedOrder) -> str:
    indices = order.column_indices
    return (
        f"{order.location}: column {indices['label'] + 1} has no header, and as a label it would drop training rows; "
        f"give {format_columns_flag(indices[role] for role in TRIPLE_ROLES)} to ignore it, "
        f"or {format_columns_flag(indices.values())} to drop the rows that it labels false"
    )
