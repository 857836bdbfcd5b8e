"""Runs stored by earlier versions must stay usable. `tools/write_samples.py` writes a sample.

The expected results are computed with numpy from each sample's `values.json`.
"""

import json
import shutil

import numpy as np
import pytest

import bigkge
from bigkge import classify, evaluate, extend, train
from bigkge.config.training_config import load_stored_config
from bigkge.graph.dataset import Dataset
from bigkge.graph.labelled_triples import load_labelled_splits
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.storage.table_io import unpad_optimizer_state
from bigkge.training.trainer import Trainer
from bigkge.utils.parallel import use_one_torch_thread
from tests.support.configs import format_flags
from tests.support.graphs import compute_brute_force_ranks
from tests.support.runs import read_directory_bytes
from tools.write_samples import (
    CURRENT_SAMPLE_PATH,
    SAMPLES_DIRECTORY,
    read_run_values,
    read_snapshot_values,
    write_sample,
)

HARDWARE_FLAGS = ("--device", "cpu", "--threads", 1)
PARAMETER_ARRAYS = ("entity_embedding", "relation_translation", "relation_normal")


@pytest.fixture(params=sorted(SAMPLES_DIRECTORY.glob("dataset-*")), ids=lambda path: path.name)
def sample_path(request):
    return request.param


@pytest.fixture
def run(sample_path, tmp_path):
    """A writable copy of the sample's run."""
    return RunDirectory(shutil.copytree(sample_path / "run", tmp_path / "run"))


@pytest.fixture
def values(sample_path):
    return read_values(sample_path)


def read_values(sample_path):
    return json.loads((sample_path / "values.json").read_text())


def call_command(command_module, *arguments):
    with use_one_torch_thread():
        command_module.main([str(argument) for argument in arguments])


def compute_scores(values, head_ids, relation_ids, tail_ids, direction=None):
    """Return TransH's score, -|x - (w.x) w + d|^2 with x = head - tail, for ids that broadcast.

    Reciprocal relations score each `direction` separately. Without a direction, this is the mean of both.
    """
    if direction is None:
        return sum(compute_scores(values, head_ids, relation_ids, tail_ids, sign) for sign in (1, -1)) / 2
    uses_inverse = direction < 0 and "relation_inverse_normal" in values["export"]
    prefix = "relation_inverse" if uses_inverse else "relation"
    entities = np.array(values["export"]["entity_embedding"])
    w = np.array(values["export"][f"{prefix}_normal"])[relation_ids]
    d = np.array(values["export"][f"{prefix}_translation"])[relation_ids]
    x = (entities[head_ids] - entities[tail_ids]) * (-1 if uses_inverse else 1)
    residual = x - (w * x).sum(-1, keepdims=True) * w + d
    return -np.square(residual).sum(-1)


def get_train_triples(values):
    return np.array(values["train"]).T


def test_current_format_versions_have_a_sample():
    assert CURRENT_SAMPLE_PATH.is_dir()


def test_write_sample_reproduces_the_current_sample(tmp_path):
    write_sample(tmp_path / "sample")
    actual = read_values(tmp_path / "sample")
    expected = read_values(CURRENT_SAMPLE_PATH)
    for key in ("train", "weights", "valid", "test", "entities", "relations"):
        assert actual[key] == expected[key]
    # The trained values depend on the default hyperparameters, which may change within a format version.
    for key in ("checkpoint", "export"):
        assert actual[key].keys() == expected[key].keys()


def test_sample_contains_the_recorded_values(run, values):
    Dataset(run.dataset_path).verify_checksums()
    assert read_run_values(run) == values


@pytest.mark.parametrize("split", ["valid", "test"])
def test_evaluate_matches_brute_force_ranks(run, values, split, capsys):
    call_command(evaluate, run.path, "--split", split, "--json", *HARDWARE_FLAGS)
    report = json.loads(capsys.readouterr().out)

    entity_count = len(values["entities"]["name"])
    known_triples = np.concatenate([get_train_triples(values), values["valid"], values["test"]])

    def score(head_ids, relation_id, tail_ids):
        return compute_scores(values, head_ids, relation_id, tail_ids, direction=1 if len(head_ids) == 1 else -1)

    raw_ranks, filtered_ranks = compute_brute_force_ranks(score, entity_count, values[split], known_triples)
    assert report["queries"] == raw_ranks.size
    for rank_type, ranks in (("raw", raw_ranks), ("filtered", filtered_ranks)):
        assert report[rank_type]["mr"] == pytest.approx(ranks.mean())
        assert report[rank_type]["mrr"] == pytest.approx((1 / ranks).mean())


@pytest.mark.parametrize("keep_known", [False, True])
def test_predict_matches_numpy_scores(run, values, keep_known):
    model = bigkge.load(run.path)
    entity_names = np.array(values["entities"]["name"])
    relation_names = values["relations"]["name"]
    # Each (head, relation) pair has exactly one training tail.
    for head_id, relation_id, known_tail_id in get_train_triples(values):
        scores = compute_scores(values, head_id, relation_id, np.arange(len(entity_names)), direction=1)
        excluded_ids = () if keep_known else (known_tail_id, head_id)
        expected_ids = [tail_id for tail_id in np.argsort(-scores) if tail_id not in excluded_ids]
        predictions = model.predict(str(entity_names[head_id]), relation_names[relation_id], keep_known=keep_known)
        assert predictions["tail"].to_pylist() == entity_names[expected_ids].tolist()
        np.testing.assert_allclose(predictions["score"], scores[expected_ids], rtol=1e-9)


def test_classify_stores_optimal_thresholds(run, values, capsys):
    call_command(classify, run.path, "--json")
    report = json.loads(capsys.readouterr().out)
    export = read_snapshot_values(Snapshot(run.export_path))
    thresholds = np.array(export.pop("relation_threshold"))
    assert export == values["export"]

    labelled_splits = load_labelled_splits(Dataset(run.dataset_path), ["valid", "test"])

    def compute_accuracy(split, thresholds_by_relation):
        triples = labelled_splits[split].triples
        predictions = compute_scores(values, *triples.T) > thresholds_by_relation[triples[:, 1]]
        return (predictions == labelled_splits[split].labels).mean()

    # The valid split has one relation, so trying one threshold for all relations covers every outcome.
    valid_scores = compute_scores(values, *labelled_splits["valid"].triples.T)
    accuracies = [compute_accuracy("valid", np.full_like(thresholds, score)) for score in [-np.inf, *valid_scores]]
    assert compute_accuracy("valid", thresholds) == max(accuracies)
    assert report["true"] == len(values["test"])
    assert report["accuracy"] == pytest.approx(compute_accuracy("test", thresholds))


def test_extend_trains_new_rows_and_keeps_old_rows(run, values, tmp_path):
    source = tmp_path / "new.tsv"
    source.write_text("Lima\tnext\tOslo\nLima\tnear\t007\n")
    extended_run = RunDirectory(tmp_path / "extended")
    base_files = read_directory_bytes(run.path)
    call_command(extend, run.path, "--data", source, "--out", extended_run.path, "--rate", 0.3, *HARDWARE_FLAGS)

    assert read_directory_bytes(run.path) == base_files
    export = read_snapshot_values(Snapshot(extended_run.export_path))
    assert export["entity"] == [*values["export"]["entity"], "Lima"]
    assert export["relation"] == [*values["export"]["relation"], "near"]
    for name in PARAMETER_ARRAYS:
        assert export[name][:-1] == values["export"][name]
    predictions = bigkge.load(extended_run.path).predict("Lima", "near", top=1, keep_known=True)
    assert predictions["tail"].to_pylist() == ["007"]


def test_training_resumes_from_the_stored_values(run, values, monkeypatch):
    metadata = run.read_metadata()
    (stored_position,) = run.list_checkpoints()
    overrides = {name: metadata.stored_config[name] for name in metadata.explicit_settings}
    overrides["epochs"] *= 2
    flags = format_flags(overrides)
    trained_positions = []
    initial_tables = []
    original_train_range = Trainer.train_range

    def record_and_train(trainer, positions):
        if not trained_positions:
            initial_tables.append(trainer.transport.shard.clone())
        trained_positions.extend(positions)
        return original_train_range(trainer, positions)

    monkeypatch.setattr(Trainer, "train_range", record_and_train)
    call_command(train, "--data", run.dataset_path, "--out", run.path, "--no-evaluate", *flags, *HARDWARE_FLAGS)

    assert trained_positions == list(range(stored_position, 2 * stored_position))
    (initial_table,) = initial_tables
    checkpoint = values["checkpoint"]
    assert initial_table.values[:, 0, : overrides["dim"]].tolist() == checkpoint["entity_embedding"]
    assert (
        unpad_optimizer_state(initial_table.optimizer_state, overrides["dim"])[:, 0].tolist()
        == checkpoint["entity_state"]
    )
    export = run.open_best_snapshot()
    assert export.attributes["progress"]["position"] == 2 * stored_position
    assert export.config == load_stored_config(metadata.stored_config | overrides, run.path)
    assert export.read_array("entity_embedding").tolist() != checkpoint["entity_embedding"]
