from unittest.mock import patch

import numpy as np
import pytest

from bigkge.graph.labelled_triples import load_labelled_splits
from tests.support.graphs import create_dataset, generate_random_triples, split_triples


@pytest.fixture
def dataset(tmp_path):
    # With so many relations, some occur in only one of valid and test.
    return create_dataset(tmp_path, **split_triples(generate_random_triples(2000, 30, 40), 50))


def test_negatives_do_not_depend_on_other_requested_splits(dataset):
    together = load_labelled_splits(dataset, ["valid", "test", "valid"])
    assert list(together) == ["valid", "test"]
    for split, actual in together.items():
        expected = load_labelled_splits(dataset, [split])[split]
        assert actual.generated_negative_count == 50
        np.testing.assert_array_equal(actual.triples, expected.triples)
        np.testing.assert_array_equal(actual.labels, expected.labels)


def test_training_triples_are_read_once_for_both_splits(dataset):
    with patch.object(dataset, "read_window", wraps=dataset.read_window) as read_window:
        load_labelled_splits(dataset, ["valid", "test"])
    assert read_window.call_count == dataset.window_count
