import numpy as np
import pytest

from bigkge.scoring import filter_index
from bigkge.scoring.filter_index import MISSING, build_filter_index

ID_BOUNDS = [30, 4, 30]


@pytest.fixture(scope="module")
def triples():
    """Some of the triples are repeated."""
    return np.random.default_rng(0).integers(ID_BOUNDS, size=(1500, 3), dtype=np.int32)


def generate_queries(query_count):
    generator = np.random.default_rng(1)
    queries = generator.integers(ID_BOUNDS, size=(query_count, 3))
    queries[np.arange(query_count), generator.integers(3, size=query_count)] = MISSING
    return queries


def split_into_windows(triples):
    return (tuple(window.T.copy()) for window in np.array_split(triples, 4))


def find_expected_answers(triples, query):
    is_match = ((triples == query) | (query == MISSING)).all(axis=1)
    return np.unique(triples[is_match][:, query == MISSING]).tolist()


@pytest.mark.parametrize("query_count", [1, 2, 400])
@pytest.mark.parametrize("max_bucket_bits", [3, 26], ids=["colliding", "sparse"])
def test_answers_equal_brute_force(triples, query_count, max_bucket_bits, monkeypatch):
    monkeypatch.setattr(filter_index, "MAX_BUCKET_BITS", max_bucket_bits)
    queries = generate_queries(query_count)
    index = build_filter_index(queries, split_into_windows(triples))
    expected = [find_expected_answers(triples, query) for query in queries]
    assert any(expected)
    assert [index.get_answers(query_id).tolist() for query_id in range(query_count)] == expected


def test_answer_range_gives_offsets_into_the_shard(triples):
    queries = generate_queries(100)
    index = build_filter_index(queries, split_into_windows(triples), answer_range=range(10, 20))
    for query_id, query in enumerate(queries):
        expected = [answer_id - 10 for answer_id in find_expected_answers(triples, query) if 10 <= answer_id < 20]
        assert index.get_answers(query_id).tolist() == expected


def test_selected_queries_keep_their_answers_and_share_equal_lists(triples):
    queries = generate_queries(400)
    selected_ids = np.arange(399, 0, -3)
    index = build_filter_index(queries, split_into_windows(triples)).select_queries(selected_ids)
    selected_queries = queries[selected_ids]
    for query_id, query in enumerate(selected_queries):
        assert index.get_answers(query_id).tolist() == find_expected_answers(triples, query)

    unique_queries = np.unique(selected_queries, axis=0)
    assert len(unique_queries) < len(selected_queries)
    expected = [(*query, answer_id) for query in unique_queries for answer_id in find_expected_answers(triples, query)]
    query_ids, answer_ids = index.get_pairs()
    assert sorted(map(tuple, np.column_stack([selected_queries[query_ids], answer_ids]))) == expected


def test_no_queries_read_no_window(triples):
    windows = split_into_windows(triples)
    query_ids, answer_ids = build_filter_index(generate_queries(0), windows).get_pairs()
    assert len(query_ids) == len(answer_ids) == 0
    assert len(list(windows)) == 4
