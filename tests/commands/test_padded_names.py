"""Names in the files of `score` and `predict` are stripped only if the model's names were."""

import pytest

import bigkge
from bigkge.inference.predictor import Predictor, SearchOptions
from bigkge.inference.query_file import predict_query_file
from bigkge.inference.stored_model import StoredModel


@pytest.mark.parametrize(("strip", "expected_head"), [(None, "a"), (False, "a ")])
def test_padded_name_is_found(tmp_path, strip, expected_head):
    model = bigkge.fit([("a ", "r", "b"), ("b", "r", "c")], strip=strip, epochs=1, evaluate=False)
    scores = model.score([("a ", "r", "b")])
    assert scores.select(["head", "status"]).to_pylist() == [{"head": expected_head, "status": "ok"}]

    path = tmp_path / "queries.tsv"
    path.write_text("a \tr\t ?\n")
    (answers,) = predict_query_file(Predictor(StoredModel(model.path)), path, SearchOptions(top=1))
    assert answers["head"].to_pylist() == [expected_head]
