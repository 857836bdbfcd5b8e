from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bigkge.scoring.filter_index import HEAD_COLUMN, TAIL_COLUMN
from bigkge.scoring.observed_entities import find_observed_entities

RELATION_COUNT = 4
ENTITY_IDS = st.sampled_from([0, 1, 2, 3, (1 << 31) - 1])
RELATION_IDS = st.integers(0, RELATION_COUNT - 1)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.tuples(ENTITY_IDS, RELATION_IDS, ENTITY_IDS)), st.none() | st.lists(RELATION_IDS))
def test_lists_have_each_entity_of_a_side_with_its_triple_count(triples, relation_ids):
    columns = np.array(triples, np.int32).reshape(-1, 3).T
    windows = [tuple(columns[:, index::2].copy()) for index in range(2)]
    observed = find_observed_entities(
        windows, RELATION_COUNT, None if relation_ids is None else np.array(relation_ids, int)
    )
    selected_triples = [triple for triple in triples if relation_ids is None or triple[1] in relation_ids]
    for relation_id in range(RELATION_COUNT):
        for column in (HEAD_COLUMN, TAIL_COLUMN):
            expected = Counter(triple[column] for triple in selected_triples if triple[1] == relation_id)
            entity_ids = observed.get_entity_ids(relation_id, column)
            triple_counts = observed.get_triple_counts(relation_id, column)
            assert list(zip(entity_ids, triple_counts, strict=True)) == sorted(expected.items())
