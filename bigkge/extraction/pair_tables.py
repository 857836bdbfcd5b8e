"""Operations on Arrow tables that have `head` and `tail` columns. All of them preserve the order of the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigkge.utils.arrays import to_arrow, to_numpy

PAIR_COLUMNS = ["head", "tail"]


class UniquePairs(NamedTuple):
    pairs: pa.Table  # head, tail, in order of first occurrence
    first_row_indices: np.ndarray  # the first occurrence of each pair


def find_unique_pairs(table: pa.Table) -> UniquePairs:
    groups = _add_row_indices(table, PAIR_COLUMNS).group_by(PAIR_COLUMNS, use_threads=False)
    first_rows = groups.aggregate([("row_index", "min")]).sort_by("row_index_min")
    return UniquePairs(first_rows.select(PAIR_COLUMNS), to_numpy(first_rows["row_index_min"]))


def is_in_pairs(table: pa.Table, pairs: pa.Table) -> np.ndarray:
    """Return whether each row's (head, tail) is a row of `pairs`."""
    indexed_rows = _add_row_indices(table, PAIR_COLUMNS)
    matches = indexed_rows.join(pairs.select(PAIR_COLUMNS), PAIR_COLUMNS, join_type="left semi", use_threads=False)
    mask = np.zeros(len(table), bool)
    mask[to_numpy(matches["row_index"])] = True
    return mask


def lookup_rows(table: pa.Table, unique_rows: pa.Table, key_columns: Sequence[str]) -> pa.ChunkedArray:
    """Return, for each row of `table`, the index of the row of `unique_rows` with the same keys, or null."""
    candidates = _add_row_indices(unique_rows, key_columns).rename_columns({"row_index": "match_index"})
    matches = _add_row_indices(table, key_columns).join(candidates, list(key_columns), use_threads=False)
    return matches.select(["row_index", "match_index"]).sort_by("row_index")["match_index"]


def _add_row_indices(table: pa.Table, key_columns: Sequence[str]) -> pa.Table:
    """Return the key columns and `row_index`, since joins and aggregations reorder rows."""
    return table.select(key_columns).append_column("row_index", to_arrow(np.arange(len(table))))
