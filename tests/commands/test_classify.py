"""Triple classification: the thresholds, the generated negatives and the `classify` command."""

import json

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

import bigkge
from bigkge import classify, export
from bigkge.errors import InputError
from bigkge.evaluation.triple_classification import find_best_threshold, fit_thresholds
from bigkge.graph.dataset import Dataset
from bigkge.graph.labelled_triples import LabelledTriples, load_labelled_splits
from tests.support.configs import SOFTMAX_SETTINGS
from tests.support.graphs import create_dataset, generate_grid_triples, split_triples
from tests.support.processes import run_command
from tests.support.runs import read_directory_bytes, train_and_stop, train_run

SETTINGS = SOFTMAX_SETTINGS | {"epochs": 30}


def convert_to_set(rows):
    return set(map(tuple, rows))


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=1))
def test_best_threshold_maximizes_accuracy(rows):
    scores = np.array([score for score, _ in rows], float)
    labels = np.array([label for _, label in rows])

    def count_correct(threshold):
        return ((scores > threshold) == labels).sum()

    assert count_correct(find_best_threshold(scores, labels)) == max(map(count_correct, range(-6, 6)))


def test_relation_without_triples_gets_overall_threshold():
    triples = np.array([[0, relation_id, 0] for relation_id in (0, 0, 0, 0, 2, 2)])
    labels = np.array([0, 0, 1, 1, 0, 1], bool)
    scores = np.array([0.0, 1, 3, 4, -7, -5])
    thresholds = fit_thresholds(scores, LabelledTriples(triples, labels, generated_negative_count=0), 3)
    assert thresholds.tolist() == [2, 2, -6]


def test_generated_negatives_are_unknown_and_use_entities_seen_in_same_position(tmp_path):
    triples = [
        (head, head % 3, 100 + 10 * (head % 3) + offset)
        for head in range(60)
        for offset in range(10)
        if (head + offset) % 4
    ]
    dataset = create_dataset(tmp_path, **split_triples(triples, 50))
    known_triples = np.concatenate(
        [dataset.read_training_triples(), dataset.read_triples("valid"), dataset.read_triples("test")]
    )
    labelled = load_labelled_splits(dataset, ["test"])["test"]
    positives = labelled.triples[labelled.labels]
    negatives = labelled.triples[~labelled.labels]

    assert len(positives) == len(negatives) == labelled.generated_negative_count == 50
    assert convert_to_set(negatives).isdisjoint(convert_to_set(known_triples))
    for columns in ([0, 1], [1, 2]):
        assert convert_to_set(negatives[:, columns]) <= convert_to_set(known_triples[:, columns])
    np.testing.assert_array_equal(load_labelled_splits(dataset, ["test"])["test"].triples, labelled.triples)


def test_relation_that_links_all_its_entities_still_gets_negatives(tmp_path):
    dataset = create_dataset(tmp_path, train=[(0, 0, 1), (2, 1, 3), (4, 1, 5)], valid=[(2, 0, 1)])
    assert load_labelled_splits(dataset, ["valid"])["valid"].labels.tolist() == [True, False]


def write_labelled_source(directory):
    """Write a grid of 144 entities. Valid and test have 60 true triples each, and a false one for each of those."""
    splits = split_triples(generate_grid_triples(12), 60)
    directory.mkdir()
    train_lines = [f"e{head}\tr{relation}\te{tail}\n" for head, relation, tail in splits["train"]]
    (directory / "train.tsv").write_text("".join(train_lines))
    for split in ("valid", "test"):
        lines = []
        for head, relation, tail in splits[split]:
            lines.append(f"e{head}\tr{relation}\te{tail}\t1\n")
            lines.append(f"e{head}\tr{relation}\te{(tail + 70) % 144}\t-1\n")
        (directory / f"{split}.tsv").write_text("".join(lines))
    return directory


def test_stored_thresholds_reproduce_reported_accuracy(tmp_path):
    source = write_labelled_source(tmp_path / "source")
    run = train_run(tmp_path / "run", SETTINGS, source)
    files_before = read_directory_bytes(run.export_path)
    assert "verdict" not in bigkge.load(run.path).score(source / "test.tsv").column_names

    report = json.loads(run_command("classify", run.path, "--json").stdout)
    assert report.items() >= {"triples": 120, "true": 60, "made": 0}.items()
    assert report["accuracy"] > 0.9
    correct_count = sum(relation["accuracy"] * relation["triples"] for relation in report["relations"].values())
    assert correct_count == pytest.approx(120 * report["accuracy"])
    files_after = read_directory_bytes(run.export_path)
    changed_files = {name for name, data in files_after.items() if files_before.get(name) != data}
    metadata_files = {"zarr.json", "relation/group_attributes.json", "relation/calibration.npz"}
    assert changed_files == metadata_files | {"relation_threshold/zarr.json", "relation_threshold/c.0"}

    # The thresholds survive a repeated `train` that has nothing to do, and an export.
    train_run(run.path, SETTINGS, source)
    export.main([str(run.path), "--out", str(tmp_path / "copy.zarr")])
    assert xarray.open_zarr(tmp_path / "copy.zarr")["relation_threshold"].dims == ("relation",)
    model = bigkge.load(tmp_path / "copy.zarr")
    scored = model.score(source / "test.tsv").to_pydict()
    assert np.mean(np.equal(scored["verdict"], scored["label"])) == report["accuracy"]
    assert model.score([("e0", "no such relation", "e1")])["verdict"].to_pylist() == [None]

    # More training gives another model, to which they do not apply.
    train_run(run.path, SETTINGS | {"epochs": 31}, source)
    assert "relation_threshold" not in xarray.open_zarr(run.export_path)


def test_unlabelled_graph_is_classified_with_generated_negatives(tmp_path, capsys):
    run = train_run(tmp_path, SETTINGS)
    classify.main([str(run.path)])

    headline, *table_lines = capsys.readouterr().out.splitlines()
    positive_count = Dataset(run.dataset_path).count_triples("test")
    assert headline.endswith(f"on {2 * positive_count} test triples, of which {positive_count} are generated negatives")
    accuracy_percent = float(headline.split()[1].rstrip("%"))
    assert accuracy_percent > 80
    assert any("in_region" in line for line in table_lines)


def test_classify_requires_finished_run_with_valid_split(tmp_path):
    unfinished_run = train_and_stop(tmp_path / "unfinished", 3)
    train_only_dataset = create_dataset(tmp_path, train=generate_grid_triples(4))
    train_only_run = train_run(tmp_path / "train only", source=train_only_dataset.path)
    expected_messages = {
        unfinished_run.path: "has not finished",
        train_only_run.path: "no valid triples",
        train_only_run.export_path: "not a bigkge run",
    }
    for path, expected_message in expected_messages.items():
        with pytest.raises(InputError, match=expected_message):
            classify.main([str(path)])
