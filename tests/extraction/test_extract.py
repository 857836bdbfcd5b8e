import json

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import bigkge
from bigkge import extract
from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import prepare
from tests.support.configs import SOFTMAX_SETTINGS
from tests.support.graphs import generate_grid_triples, write_source
from tests.support.processes import run_command
from tests.support.runs import train_run

PHRASE_BY_RELATION = {
    "r0": "lies east of",
    "r1": "lies south of",
    "r2": "touches a corner of",
    "r3": "is far east of",
    "r4": "is far south of",
    "r5": "is a leap from",
}
TRIPLE_IDS = np.random.default_rng(0).permutation(generate_grid_triples(14))
EXCLUDED_COUNT = 80


def get_triple_names(triple_ids):
    return [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in triple_ids]


TRIPLES = get_triple_names(TRIPLE_IDS)
EXCLUDED_TRIPLES = TRIPLES[:EXCLUDED_COUNT]
TRAINING_TRIPLES = TRIPLES[EXCLUDED_COUNT:]


def write_tsv(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def select_columns(facts, *names):
    return [tuple(fact[name] for name in names) for fact in facts]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on the grid without EXCLUDED_TRIPLES, whose pairs are given to --exclude-pairs reversed."""
    directory = tmp_path_factory.mktemp("grid")
    pairs_path = write_tsv(directory / "pairs.tsv", [(tail, head) for head, _, tail in EXCLUDED_TRIPLES])
    source = write_source(directory / "source", train=TRIPLE_IDS)
    settings = SOFTMAX_SETTINGS | {"epochs": 60}
    return train_run(directory / "run", settings, source, read_options=ReadOptions(exclude_pairs=pairs_path))


@pytest.fixture
def extract_facts(run, tmp_path):
    """A function that runs `extract` and returns the facts and the summary. Each keyword is an input file's rows."""

    def run_extract(*flags, output_directory=tmp_path / "out", **rows_by_flag):
        arguments = [run.path, "--out", output_directory, "--format", "parquet", *flags]
        for name, rows in rows_by_flag.items():
            arguments += [f"--{name.replace('_', '-')}", write_tsv(tmp_path / f"{name}.tsv", rows)]
        extract.main([str(argument) for argument in arguments])
        facts = pq.read_table(output_directory / "facts.parquet").to_pylist()
        summary = json.loads((output_directory / "bigkge-extract.json").read_text())
        return facts, summary

    return run_extract


def test_excluded_pairs_are_dropped_from_train_and_counted(run):
    dataset = Dataset(run.dataset_path)
    assert dataset.count_triples("train") == len(TRAINING_TRIPLES)
    assert dataset.manifest.dropped == {"training triples that link an excluded pair": EXCLUDED_COUNT}


def test_changed_excluded_pairs_are_a_different_source(tmp_path):
    source = write_source(tmp_path / "source", train=TRIPLE_IDS)
    pairs_path = write_tsv(tmp_path / "pairs", [("e0", "e1")])
    options = ReadOptions(exclude_pairs=pairs_path)
    prepare(source, tmp_path / "dataset", options)
    write_tsv(pairs_path, [("e0", "e1"), ("e1", "e2")])
    with pytest.raises(InputError, match="different source"):
        prepare(source, tmp_path / "dataset", options)


def test_combined_score_adds_one_only_for_top_relations_of_known_pairs(run, extract_facts):
    model = bigkge.load(run.path)
    head, relation, tail = EXCLUDED_TRIPLES[0]
    second_head, second_relation, second_tail = EXCLUDED_TRIPLES[1]
    third_head, third_relation, third_tail = EXCLUDED_TRIPLES[2]
    worst_relation = model.predict(head=second_head, tail=second_tail)["relation"][-1].as_py()
    scores = [
        (head, relation, tail, 0.25),
        (head, relation, tail, 0.25),
        (head, "NA", tail, 0.4),
        (second_head, worst_relation, second_tail, 0.9),
        (second_head, second_relation, second_tail, 0.1),
        (third_head, "NA", third_tail, 5),
        (third_head, third_relation, third_tail, 4),
        ("unknown", relation, tail, 1.2),
    ]
    facts, summary = extract_facts("--top-relations", 1, text_scores=scores)
    assert select_columns(facts, "head", "relation", "text", "combined") == [
        (head, relation, 0.5, 1.5),
        ("unknown", relation, 1.2, 1.2),
        (second_head, worst_relation, 0.9, 0.9),
    ]
    assert select_columns(facts, "text_rank", "combined_rank", "graph_rank") == [(3, 1, 1), (1, 2, 3), (2, 3, 2)]
    assert facts[0]["graph"] == pytest.approx(model.score(head, relation, tail))
    assert facts[1]["graph"] is None
    assert summary["pairs"] == 4
    assert summary["pairs_not_in_graph"] == 1
    assert summary["facts_not_in_graph"] == 1


def test_csv_output_replaces_an_earlier_extraction_and_escapes_formulas(run, extract_facts, tmp_path):
    scores_path = write_tsv(tmp_path / "scores.tsv", [("=unknown", "r0", "e1", 1)])
    extract_facts("--text-scores", scores_path)
    extract.main([str(run.path), "--text-scores", str(scores_path), "--out", str(tmp_path / "out"), "--format", "csv"])
    assert "'=unknown" in (tmp_path / "out/facts.csv").read_text()
    assert not (tmp_path / "out/facts.parquet").exists()


def test_graph_improves_noisy_text_scores(run, tmp_path):
    generator = np.random.default_rng(0)
    true_count = EXCLUDED_COUNT // 2
    fact_ids = TRIPLE_IDS[:EXCLUDED_COUNT].copy()
    relation_count = len(PHRASE_BY_RELATION)
    relation_shifts = generator.integers(1, relation_count, EXCLUDED_COUNT - true_count)
    fact_ids[true_count:, 1] = (fact_ids[true_count:, 1] + relation_shifts) % relation_count
    text_scores = (np.arange(EXCLUDED_COUNT) < true_count) * 0.3 + generator.random(EXCLUDED_COUNT)
    rows = [(*fact, score) for fact, score in zip(get_triple_names(fact_ids), text_scores, strict=True)]
    scores_path = write_tsv(tmp_path / "scores.tsv", rows)
    labels_path = write_tsv(tmp_path / "labels.tsv", EXCLUDED_TRIPLES)
    output_directory = tmp_path / "out"

    flags = ["--text-scores", scores_path, "--labels", labels_path, "--top-relations", 1, "--json"]
    summary = json.loads(run_command("extract", run.path, "--out", output_directory, *flags).stdout)["all"]
    assert summary["judged"] == EXCLUDED_COUNT
    assert summary["true"] == EXCLUDED_COUNT
    assert summary["average_precision"]["text"] + 0.05 < summary["average_precision"]["combined"] <= 0.5
    assert (output_directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    curves = pyarrow.csv.read_csv(
        output_directory / "curves.tsv", parse_options=pyarrow.csv.ParseOptions(delimiter="\t")
    )
    assert curves.to_pylist()[-1] == {
        "pairs": "covered",
        "method": "graph",
        "facts": EXCLUDED_COUNT,
        "precision": 0.5,
        "recall": 0.5,
    }


@pytest.mark.parametrize("gives_pairs", [False, True])
def test_learned_combination_beats_a_bonus_that_is_too_small(extract_facts, gives_pairs):
    generator = np.random.default_rng(0)
    is_true = np.arange(EXCLUDED_COUNT) % 2 == 0
    fact_ids = TRIPLE_IDS[:EXCLUDED_COUNT].copy()
    fact_ids[~is_true, 1] = (fact_ids[~is_true, 1] + 3) % len(PHRASE_BY_RELATION)
    triples = get_triple_names(fact_ids)
    scores = [(*triple, 100 * generator.random()) for triple in triples]
    valid_count = EXCLUDED_COUNT // 2
    inputs = {"pairs": [(head, tail) for head, _, tail in triples[valid_count:]]} if gives_pairs else {}
    facts, summary = extract_facts(
        text_scores=scores, valid_labels=EXCLUDED_TRIPLES[:valid_count], labels=EXCLUDED_TRIPLES, **inputs
    )
    assert set(select_columns(facts, "head", "relation", "tail")) == set(triples[valid_count:])
    assert [fact["learned_rank"] for fact in facts] == list(range(1, valid_count + 1))
    assert sum(fact["learned"] for fact in facts) == pytest.approx(valid_count / 2, rel=0.2)
    assert summary["valid_facts"] == summary["pairs"] == summary["all"]["true"] == valid_count
    average_precisions = summary["all"]["average_precision"]
    assert average_precisions["learned"] > average_precisions["combined"] + 0.1


def test_valid_labels_need_both_classes_and_no_training_pair(extract_facts):
    scores = [(*triple, 1) for triple in EXCLUDED_TRIPLES[:4]]
    with pytest.raises(InputError, match="labels 2 true and 0 false"):
        extract_facts(text_scores=scores, valid_labels=EXCLUDED_TRIPLES[:2])
    with pytest.raises(InputError, match="--exclude-pairs"):
        extract_facts(text_scores=scores, valid_labels=TRAINING_TRIPLES[:2])


def test_text_model_learns_relations_by_distant_supervision(extract_facts):
    unknown_pairs = [(f"x{index}", f"y{index}") for index in range(200)]
    mentions = [(head, tail, f"it {PHRASE_BY_RELATION[relation]} it") for head, relation, tail in TRIPLES]
    mentions += [(*pair, f"it was seen on day {index} with it") for index, pair in enumerate(unknown_pairs)]
    excluded_pairs = [(head, tail) for head, _, tail in EXCLUDED_TRIPLES]
    facts, summary = extract_facts(mentions=mentions, pairs=[*excluded_pairs, *unknown_pairs[:20], ("no", "text")])
    assert set(select_columns(facts, "head", "relation", "tail")) == set(EXCLUDED_TRIPLES)
    assert summary["pairs"] == EXCLUDED_COUNT + 20
    assert summary["pairs_without_text"] == 1
    assert summary["pairs_not_in_graph"] == 20


@pytest.mark.parametrize("leaked_triple", [TRAINING_TRIPLES[-1], TRAINING_TRIPLES[-1][::-1]], ids=["same", "reversed"])
def test_labels_of_a_training_pair_are_rejected(extract_facts, tmp_path, leaked_triple):
    triples = [EXCLUDED_TRIPLES[0], leaked_triple]
    scores = [(*triple, 1) for triple in triples]
    with pytest.raises(InputError, match=r"link 1 of the labelled pairs.*--exclude-pairs"):
        extract_facts(text_scores=scores, labels=triples)
    assert not (tmp_path / "out").exists()
    facts, _ = extract_facts(text_scores=scores)
    assert len(facts) == 2


def test_target_pair_is_not_trained_on_as_an_example_of_no_relation(extract_facts):
    """Each true target has unique words, from which a model that was trained on it would memorize its label."""
    mentions = [(head, tail, PHRASE_BY_RELATION[relation]) for head, relation, tail in TRAINING_TRIPLES[:200]]
    for index, (head, relation, tail) in enumerate(EXCLUDED_TRIPLES[:20]):
        mentions.append((head, tail, f"a{index} b{index} c{index} d{index} {PHRASE_BY_RELATION[relation]}"))
    mentions += [(f"x{index}", f"y{index}", "was named with") for index in range(100)]
    facts, _ = extract_facts(mentions=mentions)
    assert set(select_columns(facts, "head", "relation", "tail")) == set(EXCLUDED_TRIPLES[:20])


def test_labels_of_a_training_pair_are_rejected_even_if_it_is_not_a_target(extract_facts):
    triples = [EXCLUDED_TRIPLES[0], TRAINING_TRIPLES[-1]]
    mentions = [(head, tail, relation) for head, relation, tail in triples]
    with pytest.raises(InputError, match="--exclude-pairs"):
        extract_facts(mentions=mentions, labels=triples)


def test_unlabelled_training_triple_does_not_count_as_false(extract_facts):
    scores = [(*triple, 2) for triple in TRAINING_TRIPLES[-3:]] + [(*triple, 1) for triple in EXCLUDED_TRIPLES[:4]]
    _, summary = extract_facts(text_scores=scores, labels=EXCLUDED_TRIPLES[:4])
    assert summary["unjudged"] == 3
    assert summary["all"]["average_precision"]["graph"] == 1


def test_conflicting_labels_are_ignored_and_counted(extract_facts):
    conflicting_triple, true_triple = EXCLUDED_TRIPLES[:2]
    facts, summary = extract_facts(
        text_scores=[(*conflicting_triple, 2), (*true_triple, 1)],
        labels=[(*conflicting_triple, 1), (*conflicting_triple, -1), (*true_triple, 1)],
    )
    assert [fact["label"] for fact in facts] == [None, True]
    assert summary["disputed"] == 1
    assert summary["all"]["true"] == 1


def test_results_are_empty_if_no_pair_has_a_relation(extract_facts):
    head, relation, tail = EXCLUDED_TRIPLES[0]
    facts, summary = extract_facts(text_scores=[(head, "NA", tail, 1)], labels=[(head, relation, tail)])
    assert facts == []
    assert summary["all"]["average_precision"]["combined"] == 0


def test_prepared_dataset_is_rejected_as_labels(run, extract_facts):
    with pytest.raises(InputError, match="is a prepared dataset"):
        extract_facts("--labels", run.dataset_path, text_scores=[("e0", "r0", "e1", 1)])


def test_output_path_with_other_files_is_not_replaced(extract_facts, tmp_path):
    scores_path = write_tsv(tmp_path / "scores.tsv", [("e0", "r0", "e1", 1)])
    extract_facts("--text-scores", scores_path)
    with pytest.raises(InputError, match="contains the input"):
        extract_facts("--text-scores", scores_path, "--pairs", tmp_path / "out/facts.parquet")
    (tmp_path / "out/facts.csv").write_text("another file")
    with pytest.raises(InputError, match=r"did not write: 'facts\.csv'"):
        extract_facts("--text-scores", scores_path)
    with pytest.raises(InputError, match=r"did not write: 'out', 'scores\.tsv'"):
        extract_facts("--text-scores", scores_path, output_directory=tmp_path)
    with pytest.raises(InputError, match="is not a directory"):
        extract_facts("--text-scores", scores_path, output_directory=scores_path)
