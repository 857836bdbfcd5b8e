import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch

import bigkge
from bigkge import predict
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.evaluation.ranker import Ranker
from bigkge.graph.dataset import Dataset
from bigkge.readers.batch import TRIPLE_ROLES
from bigkge.readers.example import generate_example_splits
from bigkge.storage.run_directory import open_snapshot
from bigkge.storage.table_io import create_model_from_snapshot, load_embeddings
from tests.support.exports import TRAINING_SETTINGS, write_test_export
from tests.support.processes import run_command


@pytest.fixture(scope="module")
def run_path(tmp_path_factory):
    return bigkge.fit("example", tmp_path_factory.mktemp("run"), evaluate=False, **TRAINING_SETTINGS).path


@pytest.fixture
def run_predict(capsys):
    def get_answers(*arguments):
        predict.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return get_answers


def test_position_among_the_answers_equals_the_raw_rank(run_path):
    context = DistributedContext()
    snapshot = open_snapshot(run_path)
    dataset = Dataset(run_path / "dataset")
    assert not dataset.manifest.untrained_entity_count
    triples = dataset.read_triples("test")
    ranker = Ranker(context, dataset, triples)
    ranks = ranker.compute_ranks(load_embeddings(context, snapshot), create_model_from_snapshot(snapshot))

    model = bigkge.load(run_path)
    entity_names = model.entities.to_pylist()
    relation_names = model.relations.to_pylist()
    for (head_id, relation_id, tail_id), expected_ranks in zip(triples, ranks.raw, strict=True):
        head = entity_names[head_id]
        relation = relation_names[relation_id]
        tail = entity_names[tail_id]
        top = int(expected_ranks.max()) + 1
        heads = model.predict(None, relation, tail, top=top, keep_known=True)["head"].to_pylist()
        tails = model.predict(head, relation, None, top=top, keep_known=True)["tail"].to_pylist()
        assert [heads.index(head) + 1, tails.index(tail) + 1] == expected_ranks.tolist()


@pytest.mark.parametrize("missing_role", TRIPLE_ROLES)
def test_exactly_the_training_triples_and_self_loops_are_excluded(run_path, run_predict, missing_role):
    training_triples = generate_example_splits()["train"]
    triple = next(triple for triple in training_triples if triple[1:] == ("speaks", "French"))
    flags = [f"--{role}={name}" for role, name in zip(TRIPLE_ROLES, triple, strict=True) if role != missing_role]
    all_answers = run_predict(run_path, *flags, "--top=999", "--keep-known")
    new_answers = run_predict(run_path, *flags, "--top=999")
    unknown_answers = [row for row in all_answers if tuple(row.values())[:3] not in training_triples]
    assert new_answers == [row for row in unknown_answers if row["head"] != row["tail"]]
    assert len(new_answers) < len(all_answers)
    assert run_predict(run_path, *flags) == new_answers[:10]


def test_own_entity_is_an_answer_only_for_a_relation_with_a_training_self_loop(run_predict, tmp_path):
    towns = [f"town{index}" for index in range(12)]
    edges = [*pairwise(towns), *pairwise(towns[::-1])]
    triples = [(head, relation, tail) for head, tail in edges for relation in ("borders", "trades_with")]
    model = bigkge.fit([*triples, ("town9", "trades_with", "town9")], tmp_path / "run", **TRAINING_SETTINGS)
    other_towns = set(towns) - {"town2", "town3", "town4"}
    for relation, expected in (("borders", other_towns), ("trades_with", other_towns | {"town3"})):
        query_path = tmp_path / "queries.tsv"
        query_path.write_text(f"?\t{relation}\ttown3\ntown3\t{relation}\t?\n" * 2)
        file_answers = run_predict(model.path, "--queries", query_path, "--top=99")
        for query_number, (role, given_role) in enumerate([("head", "tail"), ("tail", "head")] * 2, 1):
            flags = [model.path, f"--relation={relation}", f"--{given_role}=town3", "--top=99"]
            assert {row[role] for row in run_predict(*flags)} == expected
            assert {row[role] for row in file_answers if row["query"] == query_number} == expected
            assert {row[role] for row in run_predict(*flags, "--keep-known")} == set(towns)
    assert len(model.predict("town3", "borders", top=5)) == 5


def test_command_prints_json_or_one_error_line(run_path):
    result = run_command("predict", run_path, "--head", "Riga", "--relation", "in_region", "--json")
    answers = json.loads(result.stdout)
    assert [list(row) for row in answers] == [["head", "relation", "tail", "score"]] * 10
    assert answers == sorted(answers, key=lambda row: -row["score"])
    assert result.stderr == ""
    result = run_command("predict", run_path, "--head", "Rigga", "--relation", "in_region", expected_status=2)
    assert result.stderr.startswith("bigkge: unknown entity 'Rigga'; the nearest are 'Riga', ")
    assert result.stderr.count("\n") == 1


def test_standalone_export_needs_its_dataset_only_for_filtering(run_path, run_predict, tmp_path):
    export_path = shutil.copytree(run_path / "embeddings.zarr", tmp_path / "m.zarr")
    flags = ["--head=Oslo", "--relation=speaks"]
    with pytest.raises(InputError, match=r"--data.*--keep-known"):
        run_predict(export_path, *flags)
    assert run_predict(export_path, *flags, "--keep-known") == run_predict(run_path, *flags, "--keep-known")
    assert run_predict(export_path, *flags, "--data", run_path / "dataset") == run_predict(run_path, *flags)


def test_query_file_gives_the_answers_of_single_queries(run_path, run_predict, tmp_path):
    query_path = tmp_path / "queries.csv"
    query_path.write_text("Oslo,speaks,?\n?,capital_of,Peru\nChad,?,French\n")
    queries = ["--head=Oslo --relation=speaks", "--relation=capital_of --tail=Peru", "--head=Chad --tail=French"]
    expected = []
    for query_number, flags in enumerate(queries, 1):
        expected += [{"query": query_number} | row for row in run_predict(run_path, *flags.split())]
    assert run_predict(run_path, "--queries", query_path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Oslo\tspeaks\t?\n?\t?\tPeru\n", "query 2: exactly one"),
        ("Oslo\tspeak\t?\n", "query 1: unknown relation 'speak'; the nearest are 'speaks'"),
        ("", "no queries"),
    ],
)
def test_invalid_query_file_raises(run_path, run_predict, tmp_path, text, message):
    query_path = tmp_path / "queries.tsv"
    query_path.write_text(text)
    with pytest.raises(InputError, match=message):
        run_predict(run_path, "--queries", query_path)


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_mark_unknown_answers_the_other_queries(run_path, run_predict, tmp_path, batch_size, monkeypatch, capsys):
    monkeypatch.setattr("bigkge.inference.predictor.QUERIES_PER_BATCH", batch_size)
    query_path = tmp_path / "queries.csv"
    query_path.write_text("Atlantis,speaks,?\nOslo,speaks,?\n?,speak,French\n?,speaks,French\n")
    with pytest.raises(InputError, match=r"query 1: unknown entity 'Atlantis'.*--mark-unknown"):
        run_predict(run_path, "--queries", query_path)

    rows = run_predict(run_path, "--queries", query_path, "--mark-unknown", "--top=2")
    assert [row.pop("query") for row in rows] == [1, 2, 2, 3, 4, 4]
    assert [row.pop("status") for row in rows] == ["unknown", "ok", "ok"] * 2
    assert rows[0] == dict.fromkeys(rows[1]) | {"head": "Atlantis", "relation": "speaks"}
    assert rows[3] == dict.fromkeys(rows[1]) | {"relation": "speak", "tail": "French"}
    assert rows[1:3] == run_predict(run_path, "--head=Oslo", "--relation=speaks", "--top=2")
    assert rows[4:] == run_predict(run_path, "--tail=French", "--relation=speaks", "--top=2")

    predict.main([str(run_path), f"--queries={query_path}", "--mark-unknown"])
    output = capsys.readouterr()
    assert output.out.splitlines()[2].split() == ["1", "Atlantis", "speaks", "unknown"]
    assert "2 of 4 queries are marked unknown" in output.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="the host has a GPU")
def test_device_auto_uses_the_cpu_and_cuda_raises_without_a_gpu(run_path, run_predict):
    flags = [run_path, "--head=Oslo", "--relation=speaks"]
    assert run_predict(*flags, "--device=auto") == run_predict(*flags)
    with pytest.raises(InputError, match="--device cuda was given, but torch finds no GPU"):
        run_predict(*flags, "--device=cuda")


def test_prepared_dataset_is_not_read_as_queries_or_triples(run_path, run_predict):
    with pytest.raises(InputError, match="is a prepared dataset"):
        run_predict(run_path, "--queries", run_path / "dataset")
    with pytest.raises(InputError, match="is a prepared dataset"):
        bigkge.load(run_path).score(run_path / "dataset")


@pytest.mark.parametrize("flags", ["", "--head=a", "--head=a --relation=b --tail=c", "--head=a --tail=c --queries=q"])
def test_exactly_two_names_are_required(run_predict, flags):
    with pytest.raises(InputError, match="exactly two"):
        run_predict(".", *flags.split())


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("max_rich_rows", [0, 10])
def test_names_print_as_plain_text_and_an_untrained_one_warns(tmp_path, capsys, monkeypatch, max_rich_rows):
    monkeypatch.setattr("bigkge.cli.display.predictions.MAX_RICH_ROWS", max_rich_rows)
    names = ["untrained", "[bold]x[/bold]", ":smile:", "\x1b[2J\n", "long" * 100]
    export_path = write_test_export(tmp_path / "m.zarr", names=names, degrees=np.arange(5))
    predict.main([str(export_path), "--head=untrained", "--relation=r0", "--keep-known"])
    output = capsys.readouterr()
    assert {line.split()[2] for line in output.out.splitlines()[2:]} == {*names[1:3], r"\x1b[2J\n", names[4]}
    assert len({len(line.rstrip()) for line in output.out.splitlines()[2:]}) == 1
    assert output.err == "bigkge: the entity 'untrained' is in no training triple, so its embedding is untrained\n"


def test_labels_are_shown_beside_their_names(run_path, run_predict, tmp_path, capsys):
    labels_path = tmp_path / "labels.tsv"
    labels_path.write_text("name\tlabel\nOslo\t[bold]Kristiania\nFrench\tFranzösisch\n")
    query_path = tmp_path / "queries.tsv"
    query_path.write_text("Atlantis\tspeaks\t?\nOslo\tspeaks\t?\n")
    flags = [f"--queries={query_path}", "--mark-unknown", "--top=999", "--keep-known", f"--labels={labels_path}"]
    _, *rows = run_predict(run_path, *flags)
    assert {row["head_label"] for row in rows} == {"[bold]Kristiania"}
    assert {row["tail"]: row["tail_label"] for row in rows if row["tail_label"]}["French"] == "Französisch"
    predict.main([str(run_path), *flags])
    assert capsys.readouterr().out.splitlines()[3].split()[:4] == ["2", "Oslo", "[bold]Kristiania", "speaks"]

    model = bigkge.load(run_path, labels=labels_path)
    (row,) = model.score([("Oslo", "speaks", "French")]).to_pylist()
    assert list(row.values())[:6] == ["Oslo", "[bold]Kristiania", "speaks", None, "French", "Französisch"]
    assert model.neighbours("Oslo").column_names == ["entity", "entity_label", "distance"]
