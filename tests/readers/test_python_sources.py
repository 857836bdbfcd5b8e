"""Arrays, lists and dicts of splits, as `fit` takes them."""

import numpy as np
import pyarrow as pa
import pytest

from bigkge.errors import InputError
from bigkge.readers.sources import normalize_source
from tests.support.graphs import read_named_triples, read_weight_by_triple

ID_TRIPLES = [(1, 0, 2), (2, 0, 10)]
NAMED_TRIPLES = [("1", "0", "2"), ("2", "0", "10")]


@pytest.mark.parametrize(
    "triples",
    [
        np.array(ID_TRIPLES),
        np.array(NAMED_TRIPLES),
        np.array(NAMED_TRIPLES, np.dtypes.StringDType()),
        np.array([ID_TRIPLES[0], NAMED_TRIPLES[1]], object),
        [(np.int64(1), 0, "2"), ("2", 0, 10)],
    ],
)
def test_integers_and_strings_are_names(prepare_source, triples):
    assert read_named_triples(prepare_source(normalize_source(triples))) == NAMED_TRIPLES


def test_each_split_of_a_dict_has_its_own_form(prepare_source, tmp_path):
    (tmp_path / "test.csv").write_text("head,relation,tail,weight\n10,0,1,\n")
    train = pa.table({"head": [1, 2], "relation": [0, 0], "tail": [2, 10], "weight": [0.5, 2]})
    source = normalize_source({"test": tmp_path / "test.csv", "validation": np.array([[1, 0, 10]]), "train": train})
    dataset = prepare_source(source)
    assert read_weight_by_triple(dataset) == dict(zip(NAMED_TRIPLES, [0.5, 2], strict=True))
    assert read_named_triples(dataset, "valid") == [("1", "0", "10")]
    assert read_named_triples(dataset, "test") == [("10", "0", "1")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 2), int), r"shape \(n, 3\), not \(3, 2\)"),
        (np.ones((2, 3)), "names are text or integers"),
        ({"test": ID_TRIPLES}, "must have the key train"),
        ({"train": ID_TRIPLES, "tset": ID_TRIPLES}, "found 'train', 'tset'"),
        ({"train": ID_TRIPLES, "valid": ID_TRIPLES, "dev": ID_TRIPLES}, "found 'train', 'valid', 'dev'"),
        ({"train": "example"}, "example contains the splits"),
        ({"train": ID_TRIPLES, "test": [("a", "", "b")]}, "the test table, row 1: the relation is empty"),
    ],
)
def test_invalid_source_is_refused(prepare_source, source, message):
    with pytest.raises(InputError, match=message):
        prepare_source(normalize_source(source))
