import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import bigkge
from bigkge import predict, score
from bigkge.errors import InputError
from bigkge.inference.compiled_name_table import CompiledNameTable
from bigkge.inference.name_index import UNKNOWN, NameIndex
from bigkge.inference.vocabulary import SnapshotVocabulary
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.arrays import create_string_array
from bigkge.utils.hashing import hash_names
from tests.support.exports import TRAINING_SETTINGS, write_test_export

NUMBER_LIKE_NAMES = ["NA", "nan", "null", "007", "7", "1e5"]
SYNTAX_LIKE_NAMES = ['"quoted"', "it's", "a,b", "#1", "-x", "--", "--json", "a  b", "?", " a", "=1+1", "[bold]x"]
UNICODE_NAMES = ["北京", "مصر", "é", "e\u0301", "🙂", "\x1b[2J"]
EDGE_CASE_NAMES = [*NUMBER_LIKE_NAMES, *SYNTAX_LIKE_NAMES, *UNICODE_NAMES, "a", "long " * 2000]


def write_triples(directory, rows):
    """Write TSV, or Parquet if a name contains a character that TSV cannot represent."""
    if any(set(row["head"]) & set("\t\r\n\0") for row in rows):
        path = directory / "graph.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path = directory / "graph.tsv"
        lines = ["head\trelation\ttail", *("\t".join(row.values()) for row in rows)]
        path.write_bytes("\n".join(lines).encode())
    return path


@settings(max_examples=10)
@given(st.lists(st.text(min_size=1) | st.sampled_from(EDGE_CASE_NAMES), min_size=2, max_size=6, unique=True))
@example(EDGE_CASE_NAMES)
@example(["a", "a\0", "a\tb", "a\r\n"])
def test_names_round_trip_from_input_to_predict_and_score(tmp_path_factory, names):
    directory = tmp_path_factory.mktemp("names")
    rows = [{"head": name, "relation": name, "tail": names[index - 1]} for index, name in enumerate(names)]
    source_path = write_triples(directory, rows)
    run_path = str(bigkge.fit(source_path, directory / "run", strip=False, **TRAINING_SETTINGS | {"epochs": 1}).path)
    output_path = directory / "out.json"
    output_flag = f"--out={output_path}"

    for name in names:
        predict.main([run_path, f"--head={name}", f"--relation={name}", "--top=99", "--keep-known", output_flag])
        answers = json.loads(output_path.read_bytes())
        assert sorted(row["tail"] for row in answers) == sorted(names)
        assert {(row["head"], row["relation"]) for row in answers} == {(name, name)}
    score.main([run_path, str(source_path), output_flag])
    scored_rows = json.loads(output_path.read_bytes())
    assert [row | {"score": 0} for row in scored_rows] == [row | {"score": 0, "status": "ok"} for row in rows]


@pytest.fixture(scope="module")
def entity_names():
    """They fill many chunks, and are sorted by hash as `prepare` sorts them."""
    names = [*EDGE_CASE_NAMES, "Northern Europe", *(f"/m/{number:05}" for number in range(8000))]
    return [names[index] for index in np.argsort(hash_names(create_string_array(names)))]


@pytest.fixture
def name_index(tmp_path, entity_names):
    return NameIndex(Snapshot(write_test_export(tmp_path / "m.zarr", names=entity_names)), "entity")


def test_single_lookups_do_not_load_all_names(name_index, entity_names):
    for entity_id in (0, len(entity_names) - 1, *map(entity_names.index, EDGE_CASE_NAMES)):
        assert name_index.lookup_id(entity_names[entity_id]) == entity_id
        assert name_index.get_names(np.array([entity_id])).to_pylist() == [entity_names[entity_id]]
    assert "all_names" not in vars(name_index)
    name_index.build_index()
    assert "all_names" in vars(name_index)


@pytest.mark.parametrize("hash_bits", [64, 6])
def test_index_finds_every_name_despite_hash_collisions(name_index, entity_names, monkeypatch, hash_bits):
    dropped_bits = 64 - hash_bits
    monkeypatch.setattr(
        "bigkge.inference.name_index.hash_names", lambda names: hash_names(names) >> dropped_bits << dropped_bits
    )
    unknown_names = [name + "!" for name in entity_names]
    assert name_index.lookup_ids(create_string_array(entity_names)).tolist() == list(range(len(entity_names)))
    assert (name_index.lookup_ids(create_string_array(unknown_names)) == UNKNOWN).all()


@pytest.mark.parametrize("slots_per_name", [2, 3])
def test_compiled_table_finds_exactly_the_known_names(name_index, entity_names, monkeypatch, slots_per_name):
    monkeypatch.setattr("bigkge.inference.name_index.MIN_NAMES_FOR_COMPILED_TABLE", 0)
    monkeypatch.setattr("bigkge.inference.compiled_name_table.SLOTS_PER_NAME", slots_per_name)
    id_by_name = {name: entity_id for entity_id, name in enumerate(entity_names)}
    names = [variant for name in entity_names for variant in (name, name + "\0", name[:-1], name[:-1] + "!")]
    for start in (0, 1, len(names)):
        ids = name_index.lookup_ids(create_string_array(names)[start:])
        assert ids.tolist() == [id_by_name.get(name, UNKNOWN) for name in names[start:]]
    assert isinstance(name_index.build_index(), CompiledNameTable)


def test_often_repeated_names_are_found(name_index, entity_names):
    names = create_string_array([entity_names[5], "Atlantis", entity_names[2]] * 30_000)
    assert name_index.lookup_ids(names).tolist() == [5, UNKNOWN, 2] * 30_000


@pytest.mark.parametrize(
    ("name", "suggestion"), [("northen europe", "Northern Europe"), ("m/04711", "/m/04711"), ("北京市", "北京")]
)
def test_error_for_an_unknown_name_suggests_the_most_similar(name_index, name, suggestion):
    with pytest.raises(InputError, match=f"unknown entity '{name}'; the nearest are '{suggestion}'"):
        name_index.lookup_id(name)


@pytest.mark.parametrize("value", ["", "\udcff", 7.0])
def test_value_that_cannot_be_a_name_raises(name_index, value):
    with pytest.raises(InputError, match="entity"):
        name_index.lookup_id(value)


def test_untrained_and_unknown_names_have_no_trained_id(tmp_path):
    snapshot = Snapshot(write_test_export(tmp_path / "m.zarr", names=["a", "b", "c"], degrees=np.array([2, 0, 1])))
    entity_ids = SnapshotVocabulary(snapshot, "entity").lookup_trained_ids(create_string_array(["c", "b", "x", "a"]))
    relation_ids = SnapshotVocabulary(snapshot, "relation").lookup_trained_ids(create_string_array(["r3", "r1"]))
    assert entity_ids.tolist() == [2, UNKNOWN, UNKNOWN, 0]
    assert relation_ids.tolist() == [UNKNOWN, 1]
