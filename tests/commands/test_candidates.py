"""`predict` and `evaluate` on chosen candidates, relations and triples, against numpy on the export."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import zarr

import bigkge
from bigkge import evaluate, predict
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.inference.model_evaluation import EvaluationOptions, evaluate_stored_model
from bigkge.inference.stored_model import StoredModel
from bigkge.scoring.scanner import CpuScanner
from tests.support.exports import TRAINING_SETTINGS, compute_numpy_scores
from tests.support.graphs import split_triples, write_source
from tests.support.process_groups import run_on_ranks

HEAD_COLUMN = 0
TAIL_COLUMN = 2
TOP = 5


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Each relation has its own ranges of heads and of tails. The entities fill several chunks."""
    directory = tmp_path_factory.mktemp("candidates")
    generator = np.random.default_rng(0)
    relation_ids = generator.integers(3, size=1500)
    head_ids = 100 * relation_ids + generator.integers(60, size=1500)
    tail_ids = 150 * relation_ids + generator.integers(300, size=1500)
    triples = np.stack([head_ids, relation_ids, tail_ids], 1)
    write_source(directory / "source", **split_triples(triples[triples[:, 0] != triples[:, 2]], 30))
    model = bigkge.fit(directory / "source", directory / "run", evaluate=False, **TRAINING_SETTINGS)

    dataset = Dataset(model.path / "dataset")
    export_path = model.path / "embeddings.zarr"
    export = zarr.open_group(export_path, mode="r")
    entity_names = export["entity"][:].tolist()
    listed_ids = np.arange(0, len(entity_names), 3)
    list_path = directory / "candidates.txt"
    lines = [f" {entity_names[entity_id]}\r\n" for entity_id in [*listed_ids[::-1], 0]]
    list_path.write_text("".join([*lines, "\n"]), "utf-8-sig")
    splits = {split: dataset.read_triples(split) for split in ("valid", "test")}
    return SimpleNamespace(
        path=model.path,
        export_path=export_path,
        entity_names=entity_names,
        relation_names=export["relation"][:].tolist(),
        is_trained=export["entity_degree"][:] > 0,
        listed_ids=listed_ids,
        list_path=list_path,
        train=dataset.read_training_triples(),
        **splits,
    )


@pytest.fixture
def run_json(graph, capsys):
    def run_command(command, *arguments):
        command.main([str(graph.path), *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run_command


def get_flags(graph, kind):
    return {"all": [], "observed": ["--candidates=observed"], "file": [f"--candidates={graph.list_path}"]}[kind]


def get_names(graph, triple):
    head_id, relation_id, tail_id = triple
    return [graph.entity_names[head_id], graph.relation_names[relation_id], graph.entity_names[tail_id]]


def list_candidate_triples(graph, kind, triple, column):
    """Return `triple` with each candidate in `column`."""
    entity_ids = {
        "all": np.arange(len(graph.entity_names)),
        "observed": np.unique(graph.train[graph.train[:, 1] == triple[1], column]),
        "file": graph.listed_ids,
    }[kind]
    candidates = np.tile(triple, (len(entity_ids), 1))
    candidates[:, column] = entity_ids
    return candidates


def is_in_triples(triples, other_triples):
    weights = np.array([1 << 40, 1 << 20, 1])
    return np.isin(triples @ weights, other_triples @ weights)


def score_candidates(graph, candidate_lists):
    scores = compute_numpy_scores(graph.export_path, *np.concatenate(candidate_lists).T)
    return np.split(scores, np.cumsum([len(candidates) for candidates in candidate_lists])[:-1])


def compute_expected_answers(graph, kind, queries):
    """`queries` has pairs of a triple and the column to predict."""
    candidate_lists = []
    for triple, column in queries:
        candidates = list_candidate_triples(graph, kind, triple, column)
        is_new = ~is_in_triples(candidates, graph.train) & (candidates[:, 0] != candidates[:, 2])
        candidate_lists.append(candidates[is_new & graph.is_trained[candidates[:, column]]])
    return [
        [*get_names(graph, candidates[index]), pytest.approx(scores[index], rel=1e-12)]
        for candidates, scores in zip(candidate_lists, score_candidates(graph, candidate_lists), strict=True)
        for index in np.argsort(-scores)[:TOP]
    ]


def get_answers(rows):
    return [[row["head"], row["relation"], row["tail"], row["score"]] for row in rows]


def assert_report_equals_numpy(graph, kind, triples, report):
    known_triples = np.concatenate([graph.train, graph.valid, graph.test, triples])
    outside_count = 0
    for side, column in (("head", HEAD_COLUMN), ("tail", TAIL_COLUMN)):
        candidate_lists = [list_candidate_triples(graph, kind, triple, column) for triple in triples]
        *score_lists, target_scores = score_candidates(graph, [*candidate_lists, triples])
        raw_ranks = []
        filtered_ranks = []
        for candidates, scores, target_score in zip(candidate_lists, score_lists, target_scores, strict=True):
            raw_ranks.append(1 + np.sum(scores > target_score))
            filtered_ranks.append(1 + np.sum((scores > target_score) & ~is_in_triples(candidates, known_triples)))
            outside_count += target_score not in scores
        for protocol, ranks in (("raw", raw_ranks), ("filtered", filtered_ranks)):
            assert report[side][protocol]["mr"] == pytest.approx(np.mean(ranks), rel=1e-12)
            assert report[side][protocol]["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)), rel=1e-12)
    assert report["triples"] == len(triples)
    assert report.get("targets_outside_candidates", 0) == outside_count


@pytest.mark.parametrize("kind", ["observed", "file"])
@pytest.mark.parametrize("max_shortlist_top", [TOP, 0], ids=["shortlist", "exhaustive"])
@pytest.mark.filterwarnings("ignore:.*untrained")
def test_predictions_equal_numpy(graph, run_json, tmp_path, monkeypatch, kind, max_shortlist_top):
    monkeypatch.setattr("bigkge.inference.top_k.MAX_SHORTLIST_TOP", max_shortlist_top)
    monkeypatch.setattr("bigkge.inference.candidate_table.GATHERED_ROWS_PER_BLOCK", 50)
    queries = [(triple, column) for triple in graph.test for column in (HEAD_COLUMN, TAIL_COLUMN)]
    lines = []
    for triple, column in queries:
        names = get_names(graph, triple)
        names[column] = "?"
        lines.append("\t".join(names))
    (tmp_path / "queries.tsv").write_text("\n".join(lines))
    rows = run_json(predict, "--queries", tmp_path / "queries.tsv", "--top", TOP, *get_flags(graph, kind))
    assert get_answers(rows) == compute_expected_answers(graph, kind, queries)


@pytest.mark.parametrize("kind", ["all", "observed"])
def test_relation_alone_is_predicted_for_every_observed_head(graph, run_json, monkeypatch, kind):
    monkeypatch.setattr("bigkge.inference.predictor.QUERIES_PER_BATCH", 25)
    head_ids = np.unique(graph.train[graph.train[:, 1] == 1, HEAD_COLUMN])
    queries = [(np.array([head_id, 1, 0]), TAIL_COLUMN) for head_id in head_ids]
    rows = run_json(predict, "--relation", graph.relation_names[1], "--top", TOP, *get_flags(graph, kind))
    assert get_answers(rows) == compute_expected_answers(graph, kind, queries)


@pytest.mark.parametrize("kind", ["all", "observed", "file"])
@pytest.mark.parametrize("relation_ids", [[], [1], [2, 0]])
def test_metrics_equal_numpy(graph, run_json, kind, relation_ids, monkeypatch):
    monkeypatch.setattr("bigkge.evaluation.ranker.QUERY_VALUES_PER_BATCH", 500)
    flags = [f"--relation={graph.relation_names[relation_id]}" for relation_id in relation_ids]
    triples = graph.test[np.isin(graph.test[:, 1], relation_ids or [0, 1, 2])]
    assert_report_equals_numpy(graph, kind, triples, run_json(evaluate, *flags, *get_flags(graph, kind)))


def test_table_by_relation_shows_labels(graph, tmp_path, capsys):
    (tmp_path / "labels.tsv").write_text("name\tlabel\nr1\tborders\n")
    evaluate.main([str(graph.path), "--by-relation", f"--labels={tmp_path / 'labels.tsv'}"])
    rows = [line.split()[:-4] for line in capsys.readouterr().out.splitlines()]
    assert ["r0"] in rows
    assert ["r1", "(borders)"] in rows


def test_only_the_selected_queries_and_candidates_are_scanned(graph, run_json):
    with patch.object(CpuScanner, "scan", autospec=True, side_effect=CpuScanner.scan) as scan:
        report = run_json(evaluate, "--relation", graph.relation_names[1], "--candidates=observed", "--threads=1")
    sizes = [(len(call.args[1]), len(call.args[2].query_slots)) for call in scan.call_args_list]
    training_triples = graph.train[graph.train[:, 1] == 1]
    assert sizes == [
        (len(set(training_triples[:, column])), report["triples"]) for column in (HEAD_COLUMN, TAIL_COLUMN)
    ]


def evaluate_on_rank(context, run_path, candidates):
    return evaluate_stored_model(context, StoredModel(run_path), EvaluationOptions(candidates=candidates))


def test_metrics_are_independent_of_the_shards(graph):
    """The second list has no candidate in the last shard."""
    for candidates in ("observed", graph.entity_names[:9]):
        expected = bigkge.load(graph.path).evaluate(candidates=candidates)
        assert run_on_ranks(2, evaluate_on_rank, graph.path, candidates) == [expected] * 2


@pytest.mark.parametrize("kind", ["all", "file"])
def test_given_triples_are_ranked_and_filtered(graph, run_json, tmp_path, kind, capsys):
    """They include a training triple, and new answers to one query."""
    triples = np.array([graph.train[0], *([5, 1, tail_id] for tail_id in range(6, 26))])
    rows = [[*get_names(graph, triple), "1"] for triple in [*triples, triples[0]]]
    rows += [[*get_names(graph, [5, 1, 30]), "0"], ["Atlantis", *rows[0][1:]]]
    path = tmp_path / "triples.tsv"
    path.write_text("\n".join(["head\trelation\ttail\tlabel", *map("\t".join, rows)]))
    with pytest.raises(InputError, match=r"unknown entity 'Atlantis'.*--skip-unknown"):
        run_json(evaluate, "--triples", path)

    flags = [f"--triples={path}", "--skip-unknown", *get_flags(graph, kind)]
    assert_report_equals_numpy(graph, kind, triples, run_json(evaluate, *flags))
    evaluate.main([str(graph.path), *flags])
    output = capsys.readouterr().out
    candidate_count = len(graph.entity_names if kind == "all" else graph.listed_ids)
    assert output.startswith(f"Link prediction on all 21 given triples, among {candidate_count} entities\n")
    assert "1 skipped: the triple has an unknown name" in output


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "is observed or a file of names"),
        (b"\n \n", "contains no names"),
        (b"\xff\n", "is not utf-8 text"),
        (b"Atlantis\n", "lacks 1 of the 1 names. The first: unknown entity 'Atlantis'; the nearest are"),
    ],
)
def test_invalid_candidate_file_raises(run_json, tmp_path, contents, message):
    path = tmp_path / "candidates.txt"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(InputError, match=message):
        run_json(evaluate, "--candidates", path)


def test_invalid_selection_raises(graph, run_json):
    head, relation, tail = get_names(graph, [1, 0, 2])
    model = bigkge.load(graph.path)
    with pytest.raises(InputError, match="query for a relation"):
        run_json(predict, "--head", head, "--tail", tail, "--candidates=observed")
    with pytest.raises(InputError, match="unknown relation 'speaks'"):
        run_json(evaluate, "--relation=speaks")
    with pytest.raises(InputError, match="no given triple has a relation of"):
        model.evaluate(triples=[(head, relation, tail)], relation=graph.relation_names[1])
    with pytest.raises(InputError, match="either `split` or `triples`"):
        model.evaluate("valid", triples=[(head, relation, tail)])
