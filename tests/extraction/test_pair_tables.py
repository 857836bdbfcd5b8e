import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from bigkge.extraction.pair_tables import PAIR_COLUMNS, find_unique_pairs, is_in_pairs, lookup_rows
from bigkge.utils.arrays import create_string_array

NAMES = st.text("a ", min_size=1, max_size=2)
PAIR_LISTS = st.lists(st.tuples(NAMES, NAMES))


def create_pair_table(pairs):
    heads = create_string_array([head for head, _ in pairs])
    tails = create_string_array([tail for _, tail in pairs])
    return pa.table({"head": heads, "tail": tails})


@given(PAIR_LISTS)
def test_unique_pairs_are_in_order_of_first_occurrence(pairs):
    expected_pairs = list(dict.fromkeys(pairs))
    unique_pairs = find_unique_pairs(create_pair_table(pairs))
    assert unique_pairs.pairs == create_pair_table(expected_pairs)
    assert unique_pairs.first_row_indices.tolist() == [pairs.index(pair) for pair in expected_pairs]


@given(PAIR_LISTS, PAIR_LISTS)
def test_is_in_pairs_matches_list_membership(rows, pairs):
    mask = is_in_pairs(create_pair_table(rows), create_pair_table(pairs))
    assert mask.tolist() == [row in pairs for row in rows]


@given(PAIR_LISTS, PAIR_LISTS)
def test_lookup_rows_matches_list_index(rows, pairs):
    unique_pairs = list(dict.fromkeys(pairs))
    indices = lookup_rows(create_pair_table(rows), create_pair_table(unique_pairs), PAIR_COLUMNS)
    assert indices.to_pylist() == [unique_pairs.index(row) if row in unique_pairs else None for row in rows]
