from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch
import xarray

import bigkge
from bigkge.errors import CorruptDataError, InputError
from bigkge.models.registry import MODELS
from tests.models.formulas import score_from_export
from tests.support.custom_models import CUSTOM_MODELS
from tests.support.exports import compute_numpy_scores, write_test_export

ENTITY_COUNT = 700
TRAINED_RELATION_COUNT = 3
TRANSLATION_MODELS = [(name, distance) for name in ("transh", "transe") for distance in ("l1", "l2", "squared_l2")]
LINEAR_MODELS = ["rescal", "sme-linear", "sme-bilinear", "lfm", "hadamard"]
FUSED_MODELS = [
    ("complex", "l2"),
    ("distmult", "l2"),
    ("rotate", "l1"),
    ("rotate", "l2"),
    ("pairre", "l1"),
    ("pairre", "l2"),
    ("pairre", "squared_l2"),
    ("transh", "l1"),
]
MIXED_QUERIES = [
    *((f"e{index}", f"r{index % 3}", None) for index in range(1, 8)),
    *((None, f"r{index % 2}", f"e{index}") for index in range(1, 6)),
]


def generate_tables():
    generator = np.random.default_rng(0)
    shape = (ENTITY_COUNT, 12)
    return {
        "ordinary": generator.normal(size=shape),
        # Far from the origin and close together, so float32 products cannot distinguish the rows.
        "clustered": 100 + 1e-4 * generator.normal(size=shape),
        "mixed norms": generator.normal(size=shape) * 10 ** generator.uniform(-6, 4, size=(ENTITY_COUNT, 1)),
        "duplicate rows": generator.normal(size=(7, 12)).repeat(100, 0),
        "squares that overflow": 1e20 * generator.normal(size=shape),
    }


TABLES = generate_tables()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("bigkge.scoring.triple_scorer.VALUES_PER_SCORE_CALL", 600)
    monkeypatch.setattr("bigkge.scoring.triple_scorer.VALUES_PER_GATHER", 2000)
    monkeypatch.setattr("bigkge.inference.torch_selector.VALUES_PER_BLOCK", 100)
    monkeypatch.setattr("bigkge.inference.shortlist.MAX_PENDING_PAIRS", 1000)
    monkeypatch.setattr("bigkge.inference.top_k.VALUES_PER_TASK", 5000)
    monkeypatch.setattr("bigkge.inference.top_k.MAX_SHORTLIST_TOP", 800)
    monkeypatch.setattr("bigkge.inference.top_k.MIN_SHORTLIST_VALUES", 0)
    monkeypatch.setattr("bigkge.inference.predictor.QUERIES_PER_BATCH", 16)


@pytest.fixture
def load_export(tmp_path):
    return lambda *arguments, **options: bigkge.load(write_test_export(tmp_path / "m.zarr", *arguments, **options))


def parse_ids(column):
    return [int(name[1:]) for name in column.to_pylist()]


@pytest.mark.parametrize(("name", "distance"), TRANSLATION_MODELS)
@pytest.mark.parametrize("table_name", TABLES)
def test_top_k_equals_scoring_every_candidate(load_export, name, distance, table_name):
    degrees = np.arange(ENTITY_COUNT) % 9
    model = load_export(TABLES[table_name], name, distance, degrees=degrees)
    trained_ids = np.flatnonzero(degrees)
    for role, anchor_role, ids in [("tail", "head", (5, 1, trained_ids)), ("head", "tail", (trained_ids, 1, 5))]:
        scores = model._model.scorer.score_triples(*ids)
        np.testing.assert_allclose(scores, compute_numpy_scores(model.path, *ids), rtol=1e-9)
        for top in (1, 10, 650, 1000):
            answers = model.predict(relation="r1", **{anchor_role: "e5"}, top=top, keep_known=True)
            best_indices = np.argsort(-scores, kind="stable")[:top]
            assert parse_ids(answers[role]) == trained_ids[best_indices].tolist()
            assert answers["score"].to_pylist() == scores[best_indices].tolist()


@pytest.mark.parametrize("name", LINEAR_MODELS)
@pytest.mark.parametrize("table_name", ["ordinary", "clustered", "mixed norms", "squares that overflow"])
def test_dot_product_shortlist_keeps_the_best_candidates(load_export, name, table_name, monkeypatch):
    model = load_export(TABLES[table_name], name, degrees=np.arange(ENTITY_COUNT) % 9)
    queries = [("e5", "r1", None), (None, "r1", "e5"), ("e7", "r0", None), (None, "r2", "e8"), ("e5", "r1", None)]
    answers = pa.concat_tables(model.predict_batches(queries, keep_known=True))
    monkeypatch.setattr("bigkge.inference.top_k.MAX_SHORTLIST_TOP", 0)
    expected = pa.concat_tables(model.predict_batches(queries, keep_known=True))
    assert answers.drop_columns("score").equals(expected.drop_columns("score"))
    np.testing.assert_allclose(answers["score"], expected["score"], rtol=1e-12)


def assert_shortlist_equals_exhaustive_search(model):
    answers = pa.concat_tables(model.predict_batches(MIXED_QUERIES, keep_known=True))
    with patch("bigkge.inference.top_k.MAX_SHORTLIST_TOP", 0):
        expected = pa.concat_tables(model.predict_batches(MIXED_QUERIES, keep_known=True))
    assert answers.equals(expected)


@pytest.mark.parametrize(("name", "distance"), FUSED_MODELS)
@pytest.mark.parametrize("table_name", TABLES)
def test_shortlist_keeps_the_best_candidates_under_every_comparator(load_export, name, distance, table_name):
    degrees = np.arange(ENTITY_COUNT) % 9
    reciprocal = table_name in ("ordinary", "clustered")
    model = load_export(TABLES[table_name], name, distance, degrees=degrees, reciprocal=reciprocal)
    assert_shortlist_equals_exhaustive_search(model)


@pytest.fixture
def kernel_scan(monkeypatch):
    monkeypatch.setattr("bigkge.inference.shortlist.MIN_KERNEL_VALUES", 0)
    monkeypatch.setattr("bigkge.inference.shortlist.MIN_L1_KERNEL_VALUES", 0)
    monkeypatch.setattr("bigkge.inference.shortlist.MIN_KERNEL_QUERIES", 0)
    monkeypatch.setattr("bigkge.inference.shortlist.TorchSelector", lambda *_: pytest.fail("torch scanned"))


@pytest.mark.parametrize(
    ("name", "distance"), [("rotate", "l1"), ("pairre", "l1"), ("pairre", "l2"), ("transh", "l2"), ("complex", "l2")]
)
def test_kernel_keeps_the_best_candidates(load_export, name, distance, kernel_scan):
    for table_name in ("ordinary", "clustered", "duplicate rows"):
        degrees = np.arange(ENTITY_COUNT) % 9
        model = load_export(TABLES[table_name], name, distance, degrees=degrees, reciprocal=table_name == "ordinary")
        assert_shortlist_equals_exhaustive_search(model)


@pytest.mark.parametrize("name", ["transh", "pairre", "complex"])
def test_integer_estimates_keep_the_best_candidates(load_export, name, kernel_scan):
    for table_name in ("ordinary", "clustered", "mixed norms"):
        assert_shortlist_equals_exhaustive_search(load_export(np.tile(TABLES[table_name], 3), name, "l2"))


def test_kernel_resumes_when_its_list_of_pairs_is_full(load_export, kernel_scan, monkeypatch):
    """All 8,000 candidates tie, and they are in one block of the table but in three of the kernel."""
    monkeypatch.setattr("bigkge.inference.kernel_selector.SPARE_PAIR_CAPACITY", 0)
    vectors = np.ones((8000, 12))
    vectors[-1] = 2
    model = load_export(vectors)
    answers = model.predict("e7999", "r0", top=3, keep_known=True, candidates=model.entities)
    assert parse_ids(answers["tail"]) == [7999, 0, 1]


def test_kernel_excludes_the_training_triples(load_export, kernel_scan):
    assert_training_triples_are_excluded(load_export())


@pytest.mark.parametrize("name", CUSTOM_MODELS)
@pytest.mark.parametrize("distance", ["l1", "l2"])
def test_shortlist_keeps_the_best_candidates_of_a_custom_model(load_export, name, distance, monkeypatch):
    monkeypatch.setitem(MODELS, "transe", CUSTOM_MODELS[name])
    for table_name in ("ordinary", "clustered"):
        assert_shortlist_equals_exhaustive_search(load_export(TABLES[table_name], "transe", distance))


@pytest.mark.parametrize("distance", ["l1", "l2", "squared_l2"])
def test_distances_that_tie_beside_a_large_offset_are_ordered_by_id(load_export, distance, monkeypatch):
    class OffsetModel(CUSTOM_MODELS["gated"]):
        def transform_query(self, anchor, relation, direction):
            return super().transform_query(anchor, relation, direction)._replace(offset=anchor[..., 0] + 1e20)

    monkeypatch.setitem(MODELS, "transe", OffsetModel)
    answers = load_export(model="transe", distance=distance).predict("e5", "r1", keep_known=True)
    assert parse_ids(answers["tail"]) == list(range(10))


@pytest.mark.parametrize("name", MODELS)
def test_reciprocal_model_predicts_by_direction_and_scores_by_the_mean(load_export, name):
    model = load_export(TABLES["ordinary"][:40], name, "l1", reciprocal=True)
    export = xarray.open_zarr(model.path).load()
    for query, direction in [(("e5", "r1", None), 1), ((None, "r1", "e5"), -1), (("e5", None, "e6"), None)]:
        answers = model.predict(*query, top=3, keep_known=True)
        triples = list(zip(*(parse_ids(answers[role]) for role in ("head", "relation", "tail")), strict=True))
        expected = [score_from_export(export, *triple, direction) for triple in triples]
        np.testing.assert_allclose(answers["score"], expected, rtol=1e-9)
    assert model.score("e5", "r2", "e6") == pytest.approx(score_from_export(export, 5, 2, 6), rel=1e-9)


def test_candidates_that_tie_beside_a_large_constant_are_ordered_by_id(load_export):
    model = load_export(1e-20 * TABLES["ordinary"], "sme-linear")
    answers = model.predict("e5", "r1", keep_known=True)
    assert len(set(answers["score"].to_pylist())) == 1
    assert parse_ids(answers["tail"]) == list(range(10))


def test_linear_model_predicts_in_inference_mode(load_export):
    with torch.inference_mode():
        answers = load_export(model="lfm").predict("e5", "r1", keep_known=True)
    assert answers.equals(load_export(model="lfm").predict("e5", "r1", keep_known=True))


@pytest.mark.parametrize(
    ("name", "distance", "table_name"),
    [
        *(("transh", "l2", table_name) for table_name in TABLES),
        *(("transe", "squared_l2", table_name) for table_name in TABLES),
        *(("transe", "l1", table_name) for table_name in TABLES),
        ("rescal", "l2", "ordinary"),
    ],
)
def test_batch_excludes_the_training_triples_of_each_query(load_export, name, distance, table_name):
    assert_training_triples_are_excluded(load_export(TABLES[table_name], name, distance))


def assert_training_triples_are_excluded(model):
    """There are few anchors, so queries repeat. e0 is a hub, and nearly every tail is known for e1."""
    generator = np.random.default_rng(1)
    known_triples = {(head_id, 0, 0) for head_id in range(300)} | {(1, 1, tail_id) for tail_id in range(697)}
    known_triples |= set(map(tuple, generator.integers([6, 3, ENTITY_COUNT], size=(900, 3)).tolist()))
    known_columns = np.array(sorted(known_triples), np.int32).T
    model._model.training_windows = [tuple(known_columns[:, index::3].copy()) for index in range(3)]
    triples = [(0, 0, 0), (1, 1, 0), *generator.integers([4, 3, 4], size=(40, 3)).tolist()]
    missing_columns = [0, 2, *generator.integers(3, size=40).tolist()]

    self_loop_relation_ids = {relation_id for head_id, relation_id, tail_id in known_triples if head_id == tail_id}
    queries = []
    expected = []
    for query_number, (triple, column) in enumerate(zip(triples, missing_columns, strict=True), 1):
        candidate_count = TRAINED_RELATION_COUNT if column == 1 else ENTITY_COUNT
        candidates = [(*triple[:column], answer_id, *triple[column + 1 :]) for answer_id in range(candidate_count)]
        if column != 1 and triple[1] not in self_loop_relation_ids:
            candidates = [candidate for candidate in candidates if candidate[0] != candidate[2]]
        candidates = np.array([candidate for candidate in candidates if candidate not in known_triples]).reshape(-1, 3)
        best_triples = candidates[np.argsort(-model._model.scorer.score_triples(*candidates.T), kind="stable")[:5]]
        expected += [(query_number, *format_names(best_triple)) for best_triple in best_triples]
        query = format_names(triple)
        query[column] = None
        queries.append(query)
    answers = pa.concat_tables(model.predict_batches(queries, top=5)).drop_columns("score")
    assert [tuple(row.values()) for row in answers.to_pylist()] == expected


def format_names(triple):
    head_id, relation_id, tail_id = triple
    return [f"e{head_id}", f"r{relation_id}", f"e{tail_id}"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("e1", "expected a tuple"),
        (("e1", None), "expected a tuple"),
        (("e1", None, None), "exactly one"),
        ((7.0, "r0", None), "names are text"),
        (("", "r0", None), "unknown entity"),
        (("e1", "\udcff", None), "unknown relation"),
    ],
)
def test_error_gives_the_number_of_the_invalid_query(load_export, query, message):
    with pytest.raises(InputError, match=f"query 2: {message}"):
        load_export().predict_batches([("e1", "r0", None), query])


@pytest.mark.parametrize("query_count", [0, 2])
def test_any_iterable_of_queries_gives_a_table(load_export, query_count):
    queries = ((f"e{index}", "r0", None) for index in range(query_count))
    table = pa.concat_tables(load_export().predict_batches(queries, top=np.int16(3), keep_known=True))
    assert table["query"].to_pylist() == [1, 1, 1, 2, 2, 2][: 3 * query_count]


@pytest.mark.parametrize(("name", "distance"), [*FUSED_MODELS, *((name, "l2") for name in ("transh", *LINEAR_MODELS))])
def test_few_candidates_are_scored_in_float64(load_export, name, distance):
    model = load_export(model=name, distance=distance)
    with patch.object(model._model.scorer, "score_triples", wraps=model._model.scorer.score_triples) as score_triples:
        model.predict("e1", "r0", keep_known=True)
    assert 10 <= max(len(call.args[2]) for call in score_triples.call_args_list) < 20


@pytest.mark.parametrize(("name", "distance"), TRANSLATION_MODELS)
def test_scores_and_predicted_relations_agree_with_numpy(load_export, name, distance):
    model = load_export(model=name, distance=distance)
    triples = np.random.default_rng(0).integers([ENTITY_COUNT, TRAINED_RELATION_COUNT, ENTITY_COUNT], size=(500, 3))
    table = model.score([format_names(triple) for triple in triples])
    np.testing.assert_allclose(table["score"], compute_numpy_scores(model.path, *triples.T), rtol=1e-12)
    expected = compute_numpy_scores(model.path, 3, [0, 1, 2], 4)
    assert parse_ids(model.predict("e3", tail="e4", keep_known=True)["relation"]) == np.argsort(-expected).tolist()
    assert model.score("e3", "r2", "e4") == pytest.approx(expected[2], rel=1e-12)


@pytest.mark.parametrize(("name", "distance"), [*FUSED_MODELS, ("transe", "squared_l2"), ("unstructured", "l2")])
def test_torch_device_gives_the_answers_of_numpy(load_export, name, distance):
    model = load_export(model=name, distance=distance, reciprocal=name == "rotate")
    device_model = bigkge.load(model.path)
    device_model._model.device = torch.device("cpu")
    answers = pa.concat_tables(device_model.predict_batches(MIXED_QUERIES, keep_known=True))
    expected = pa.concat_tables(model.predict_batches(MIXED_QUERIES, keep_known=True))
    assert device_model._model.scorer.uses_torch
    assert not model._model.scorer.uses_torch
    assert answers.drop_columns("score").equals(expected.drop_columns("score"))
    np.testing.assert_allclose(answers["score"], expected["score"], rtol=1e-12)


def test_neighbours_are_the_nearest_other_trained_entities(load_export):
    vectors = TABLES["ordinary"].astype(np.float32)
    degrees = np.arange(ENTITY_COUNT) % 2
    neighbours = load_export(vectors, degrees=degrees).neighbours("e1", 7)
    distances = np.linalg.norm(vectors - vectors[1], axis=1)
    expected_ids = [entity_id for entity_id in np.argsort(distances)[1:] if degrees[entity_id]][:7]
    assert parse_ids(neighbours["entity"]) == expected_ids
    np.testing.assert_allclose(neighbours["distance"], distances[expected_ids], rtol=1e-6)


def test_only_entity_has_no_neighbours(load_export):
    assert len(load_export(names=["one"]).neighbours("one")) == 0


@pytest.mark.parametrize(("name", "distance"), [("transh", "l1"), ("transh", "l2"), ("rescal", "l2")])
def test_nan_embedding_raises(load_export, name, distance):
    vectors = TABLES["ordinary"].copy()
    vectors[400, 3] = np.nan
    with pytest.raises(InputError, match="NaN"):
        load_export(vectors, name, distance).predict("e1", "r0", keep_known=True)


@pytest.mark.parametrize(
    "chunk", ["entity_embedding/c.2.0", "entity/c.2", "entity_degree/c.2", "relation_normal/c.0.0"]
)
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: bytes([data[0] ^ 1]) + data[1:], lambda data: data[:9], lambda _: b""],
    ids=["flipped bit", "truncated", "empty"],
)
def test_corrupt_chunk_raises(tmp_path, chunk, corrupt_bytes):
    chunk_path = write_test_export(tmp_path / "m.zarr") / chunk
    chunk_path.write_bytes(corrupt_bytes(chunk_path.read_bytes()))
    with pytest.raises(CorruptDataError):
        bigkge.load(tmp_path / "m.zarr").predict("e1", "r0", keep_known=True)


def test_replaced_export_must_be_loaded_again(load_export):
    model = load_export()
    write_test_export(model.path, distance="l1")
    with pytest.raises(InputError, match="load it again"):
        model.embedding("e1")
