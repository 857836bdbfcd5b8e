import pytest

from bigkge.graph.redundancy import estimate_redundancy
from tests.support.graphs import create_dataset


def test_redundancy_counts_inverses_and_duplicates_in_any_window(tmp_path):
    chain = [(i, 0, i + 1) for i in range(1000)]
    inverses = [(i + 1, 1, i) for i in range(300)]
    duplicates = [(i, 2, i + 1) for i in range(300, 500)]
    assert estimate_redundancy(create_dataset(tmp_path / "chain", train=chain)) == 0
    dataset = create_dataset(tmp_path / "redundant", window_size=500, train=chain + inverses + duplicates)
    assert estimate_redundancy(dataset) == pytest.approx(1000 / 1500, abs=0.06)


def test_redundancy_is_measured_on_the_valid_split_if_there_is_one(tmp_path):
    train = [(i, 0, i + 1) for i in range(100)] + [(i + 1, 1, i) for i in range(90)]
    valid = [(i + 1, 1, i) for i in range(90, 100)] + [(i, 0, i + 2) for i in range(30)]
    assert estimate_redundancy(create_dataset(tmp_path, train=train, valid=valid)) == 10 / 40
