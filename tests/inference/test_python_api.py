import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller

import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
import torch

import bigkge
from bigkge.inference.python_errors import name_python_parameters
from bigkge.readers.example import generate_example_splits
from tests.support.exports import TRAINING_SETTINGS, write_test_export

TRIPLES = {"head": ["007", "7", "NA"], "relation": ["r", "r", "s"], "tail": ["7", "NA", "007"]}


def list_imported_modules(code):
    """Run `code` in a new interpreter."""
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, check=True, text=True).stdout.split())


def test_import_loads_no_heavy_library():
    modules = list_imported_modules("import bigkge")
    assert "bigkge" in modules
    assert not modules & {"torch", "numpy", "pyarrow"}


def test_one_embedding_needs_neither_torch_nor_other_chunks(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(700, 4)).astype(np.float32)
    export_path = write_test_export(tmp_path / "m.zarr", vectors)
    for chunk in ("c.0.0", "c.2.0"):
        os.truncate(export_path / "entity_embedding" / chunk, 9)
    assert bigkge.load(export_path).embedding("e300").tolist() == vectors[300].tolist()
    modules = list_imported_modules(f"import bigkge; bigkge.load({str(export_path)!r}).embedding('e300')")
    assert "numpy" in modules
    assert "torch" not in modules


def test_filtered_predict_imports_neither_torch_nor_numba(integer_model):
    command = ["predict", str(integer_model.path), "--head=7", "--relation=0"]
    modules = list_imported_modules(f"from bigkge.__main__ import dispatch_command; dispatch_command({command})")
    assert "bigkge.models.transh" in modules
    assert not modules & {"torch", "numba", "pandas"}


def test_path_table_frame_and_list_give_the_same_model(tmp_path):
    rows = list(zip(*TRIPLES.values(), strict=True))
    path = tmp_path / "graph.tsv"
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    frame = pandas.DataFrame(TRIPLES, pandas.Index([5, 9, 2], name="label"))
    sources = [path, str(path), pa.table(TRIPLES), frame, polars.DataFrame(TRIPLES), rows, np.array(rows)]
    scores = [bigkge.fit(source, **TRAINING_SETTINGS).score(source).to_pandas() for source in sources]
    assert scores[0]["head"].tolist() == TRIPLES["head"]
    assert all(other_scores.equals(scores[0]) for other_scores in scores[1:])


@pytest.fixture(scope="module")
def integer_model():
    """Entity i links to i + 1 by relation 0, and to i + 2 by relation 1. The run is temporary."""
    triples = np.array([(index, offset - 1, index + offset) for index in range(20) for offset in (1, 2)])
    test = polars.DataFrame({"head": [3, 3], "relation": [0, 1], "tail": [10, 11]})
    return bigkge.fit({"train": triples, "valid": [(7, 0, 1)], "test": test}, **TRAINING_SETTINGS)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, name: model.predict(name(3), name(0)).to_pylist(),
        lambda model, name: model.predict(relation=name(1), top=1, candidates=[name(5), name(6)]).to_pylist(),
        lambda model, name: next(model.predict_batches([(None, name(0), name(3))])).to_pylist(),
        lambda model, name: model.neighbours(name(3)).to_pylist(),
        lambda model, name: model.score(name(3), name(0), name(4)),
        lambda model, name: model.score([(name(3), name(0), name(4))]).to_pylist(),
        lambda model, name: model.embedding(name(3)).tolist(),
        lambda model, name: model.embedding([name(3), name(4)]).tolist(),
        lambda model, name: model.evaluate(triples=[(name(3), name(0), name(9))], relation=name(0)),
    ],
)
def test_integer_stands_for_its_decimal_text(integer_model, call):
    assert call(integer_model, int) == call(integer_model, np.int32) == call(integer_model, str)


@pytest.mark.parametrize("create_collection", [list, iter, np.array, pa.array, pandas.Series, polars.Series])
@pytest.mark.parametrize("names", [[4, 2, 4], ["4", "2", "4"]])
def test_names_may_be_in_any_collection(integer_model, create_collection, names):
    embeddings = integer_model.embedding(create_collection(names))
    assert embeddings.dtype == np.float32
    assert embeddings.tolist() == [integer_model.embedding(name).tolist() for name in names]
    answers = integer_model.predict(10, 0, candidates=create_collection(names))
    assert sorted(answers["tail"].to_pylist()) == ["2", "4"]


def test_no_names_give_no_embeddings(integer_model):
    assert integer_model.embedding([]).shape == (0, integer_model.dim)


@pytest.mark.parametrize("library", [pandas, polars])
def test_frames_of_integers_are_scored_and_ranked(integer_model, library):
    rows = [(3, 0, 4), (5, 1, 9)]
    frame = library.DataFrame({"head": [3, 5], "relation": [0, 1], "tail": [4, 9]})
    scores = polars.from_arrow(integer_model.score(frame))["score"]
    assert scores.to_list() == [integer_model.score(*row) for row in rows]
    assert integer_model.evaluate(triples=frame) == integer_model.evaluate(triples=rows)


def test_metrics_after_load_are_those_of_fit(integer_model, tmp_path):
    assert integer_model.metrics["triples"] == 2
    assert bigkge.load(integer_model.path).metrics == integer_model.metrics == integer_model.evaluate()
    assert bigkge.load(write_test_export(tmp_path / "m.zarr")).metrics is None


def test_discover_predict_and_score_give_the_same_probabilities():
    model = bigkge.fit("example", **TRAINING_SETTINGS, reciprocal=True)
    facts = model.discover("speaks", top=20)
    assert facts["relation"].to_pylist() == ["speaks"] * 20
    scores = model.score(facts.select(["head", "relation", "tail"]))
    np.testing.assert_allclose(scores["probability"], facts["probability"], rtol=1e-4)
    for query in (("Oslo", "speaks", None), (None, "speaks", "French"), ("Oslo", None, "French")):
        answers = model.predict(*query)
        scores = model.score(answers.select(["head", "relation", "tail"]))
        np.testing.assert_allclose(answers["probability"], scores["probability"], rtol=1e-9)
    assert model.score([("Atlantis", "speaks", "French")])["probability"].to_pylist() == [None]
    assert model.predict("Oslo", "speaks", candidates=["Oslo"]).schema == answers.schema


def test_export_writes_the_format_of_its_suffix(integer_model, tmp_path):
    integer_model.export(tmp_path / "m.parquet")
    frame = polars.read_parquet(tmp_path / "m.parquet")
    assert frame["embedding"].to_list() == integer_model.embedding(frame["entity"]).tolist()
    with pytest.raises(bigkge.InputError, match=r"^`path` .* already exists.*overwrite=True"):
        integer_model.export(tmp_path / "m.parquet")


def test_model_is_exported_to_a_url_and_loaded_from_it(integer_model, s3_bucket):
    integer_model.export(f"{s3_bucket.url}/m.zarr")
    model = pickle.loads(pickle.dumps(bigkge.load(f"{s3_bucket.url}/m.zarr")))
    assert model.predict(3, 0, keep_known=True).equals(integer_model.predict(3, 0, keep_known=True))


def test_model_answers_in_another_process(integer_model):
    expected = integer_model.predict(3, 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        answers = pool.map(methodcaller("predict", 3, 0), [integer_model, bigkge.load(integer_model.path)])
        assert [table.equals(expected) for table in answers] == [True, True]


def test_pickle_of_a_temporary_run_outlives_its_model(integer_model):
    first_copy = pickle.loads(pickle.dumps(integer_model))
    first_path = first_copy.path
    pickled_bytes = pickle.dumps(first_copy)
    del first_copy
    assert not first_path.exists()
    second_copy = pickle.loads(pickled_bytes)
    assert second_copy.predict(3, 0).equals(integer_model.predict(3, 0))
    assert second_copy.metrics == integer_model.metrics


def test_unpickled_model_rejects_a_replaced_export(tmp_path):
    pickled_bytes = pickle.dumps(bigkge.load(write_test_export(tmp_path / "m.zarr")))
    write_test_export(tmp_path / "m.zarr", distance="l1")
    model = pickle.loads(pickled_bytes)
    with pytest.raises(bigkge.InputError, match="load it again"):
        model.embedding("e1")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("give --epochs 5 or more, or choose another --out", "give epochs=5 or more, or choose another `out`"),
        ("give --no-header --columns 1,3,2 to read it", "give header=False columns='1,3,2' to read it"),
        ("--separator '--top' isn't --separator quoted-tab", "separator='--top' isn't separator='quoted-tab'"),
        ("the run's --drop-incomplete and its 'x'", "the run's drop_incomplete=True and its 'x'"),
        ("unknown entity '--dim 3' in /data/--out or --out.tsv", None),
        ("give it to `bigkge train --data`, or --step 4", None),
    ],
)
def test_flags_become_parameters_outside_names_and_paths(message, expected):
    with pytest.raises(bigkge.InputError) as raised, name_python_parameters():
        raise bigkge.InputError(message)
    assert str(raised.value) == (expected or message)


def test_fit_restores_the_thread_count_and_removes_its_temporary_directory(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(bigkge.InputError, match="does not exist"):
        bigkge.fit(tmp_path / "missing.tsv")
    model = bigkge.fit(pa.table(TRIPLES), **TRAINING_SETTINGS)
    assert model.predict("7", "r")["tail"].to_pylist() == ["007"]
    assert torch.get_num_threads() == 3
    run_path = model.path
    assert [path for path in tmp_path.glob("bigkge-*") if path.is_dir()] == [run_path]
    del model
    gc.collect()
    assert not run_path.exists()


def test_batch_iterators_restore_the_thread_count_before_each_batch(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    monkeypatch.setattr("bigkge.readers.sources.MAX_BATCH_ROWS", 1)
    monkeypatch.setattr("bigkge.inference.predictor.QUERIES_PER_BATCH", 1)
    model = bigkge.load(write_test_export(tmp_path / "m.zarr"))
    scores = model.score_batches([("e1", "r0", "e2")] * 4)
    answers = model.predict_batches([("e1", "r0", None)] * 4, keep_known=True)
    assert [torch.get_num_threads() for _ in zip(scores, answers, strict=True)] == [3] * 4
    assert torch.get_num_threads() == 3


def test_numpy_scalars_are_equivalent_to_python_values():
    settings = {"dim": np.int64(32), "epochs": np.uint8(2), "rate": np.float32(0.1), "model": np.str_("transh")}
    options = {"threads": np.int32(1), "holdout": np.float32(0.1), "holdout_seed": np.int64(1), "evaluate": np.False_}
    triples = generate_example_splits()["train"]
    model = bigkge.fit(triples, **settings, **options)
    expected = bigkge.fit(triples, dim=32, epochs=2, rate=0.1, threads=1, holdout=0.1, holdout_seed=1, evaluate=False)
    assert model.recipe == expected.recipe
    assert model.predict("Oslo", "speaks", top=np.int8(3)).equals(expected.predict("Oslo", "speaks", top=3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: bigkge.fit("example", dims=3), "unknown setting 'dims'"),
        (lambda model: bigkge.fit("example", threads=0), "threads"),
        (lambda model: bigkge.fit("example", device="gpu"), "device"),
        (lambda model: bigkge.fit(7), "cannot be read as triples"),
        (lambda model: model.score([("e1", "r0")]), r"\(head, relation, tail\)"),
        (lambda model: model.score("e1", "r0"), "give a head"),
        (lambda model: model.score("e1", "r0", "e9999"), "the nearest are"),
        (lambda model: model.predict("e1"), "exactly two"),
        (lambda model: model.neighbours("e1", 0), "top must be"),
        (lambda model: bigkge.load(None), "path must be a path"),
        (lambda model: bigkge.load(model.path, data={}), "data must be a path"),
        (lambda model: bigkge.load("run\0"), "cannot be used"),
        (lambda model: bigkge.fit(None), "cannot be read as triples"),
        (lambda model: bigkge.fit("example", 7), "out must be a path"),
        (lambda model: bigkge.fit("example", config="missing.toml"), "cannot read missing.toml"),
        (lambda model: bigkge.fit("example", preset=["a"]), "preset"),
        (lambda model: bigkge.fit("example", holdout="0.1"), "holdout"),
        (lambda model: bigkge.fit("example", columns=["a", "b", "c"]), "columns"),
        (lambda model: bigkge.fit("example", encoding=None), "encoding"),
        (lambda model: model.score({"head": "e1", "relation": "r0", "tail": "e2"}), "'head' is a str"),
        (lambda model: model.score([(1 << 70, "r0", "e1")]), "cannot be read as triples"),
        (lambda model: model.score([("e1", "r0", "e2")], reading={"strip": True}), "reading must be"),
        (lambda model: model.predict(np.array(["e1", "e2"]), "r0"), "names are text"),
        (lambda model: model.predict("e1", "r0", keep_known="no"), "keep_known"),
        (lambda model: model.predict_batches(None), "queries must be"),
        (lambda model: model.predict_batches([(np.array(["e1", "e2"]), "r0", None)]), "query 1"),
        (lambda model: model.embedding({}), "names are text"),
        (lambda model: model.embedding(True), "names are text"),
        (lambda model: model.embedding(["e1", None]), "names are text"),
        (lambda model: model.embedding(["e1", "x"]), "unknown entity 'x'"),
        (lambda model: model.predict_batches(pandas.DataFrame(TRIPLES)), "queries must be"),
        (lambda model: model.predict("e1", "r0"), "with `data`. With keep_known=True, predict needs"),
        (lambda model: model.evaluate("train"), "split"),
        (lambda model: model.evaluate(limit=0), "limit"),
        (lambda model: model.evaluate(relation=[]), "relation contains no names"),
        (lambda model: bigkge.load(model.path, device="gpu"), "device"),
        (lambda model: bigkge.fit("example", holdout=0.1), "`holdout` makes valid and test splits"),
        (lambda model: bigkge.fit(pa.table(TRIPLES), model="auto"), "model='auto' needs .* with holdout=0.05$"),
    ],
)
def test_invalid_arguments_raise(tmp_path, call, message):
    with pytest.raises(bigkge.InputError, match=message):
        call(bigkge.load(write_test_export(tmp_path / "m.zarr")))


def test_element_of_an_arrow_array_is_a_name(tmp_path):
    vectors = np.eye(4, dtype=np.float32)
    model = bigkge.load(write_test_export(tmp_path / "m.zarr", vectors))
    head = model.entities[1]
    relation = model.relations[0]
    assert model.embedding(head).tolist() == vectors[1].tolist()
    assert model.embedding(list(model.entities)).tolist() == vectors.tolist()
    answers = model.predict(head, relation, keep_known=True)
    assert answers == model.predict(head.as_py(), relation.as_py(), keep_known=True)
    assert model.score(head, relation, answers["tail"][0]) == pytest.approx(answers["score"][0].as_py())
    with pytest.raises(bigkge.InputError, match="names are text or integers"):
        model.embedding(pa.scalar(None, pa.string()))
