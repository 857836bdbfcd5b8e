"""From triple files to an evaluated, exported model, through `train`, `evaluate` and `export`."""

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import xarray
import zarr
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bigkge.__main__ import dispatch_command
from bigkge.errors import InputError
from bigkge.evaluation.metrics import compute_metrics
from bigkge.storage.snapshot_reader import Snapshot
from tests.support.configs import MARGIN_SETTINGS, SOFTMAX_SETTINGS, format_flags
from tests.support.graphs import (
    compute_brute_force_ranks,
    create_dataset,
    generate_grid_triples,
    split_triples,
    write_source,
)
from tests.support.processes import run_command

SPLITS = split_triples(generate_grid_triples(24), 100)
SPLITS["test"][0, 2] = 9999  # an entity that is in no training triple
TRAIN_TRIPLE_COUNT = len(SPLITS["train"])
ENTITY_COUNT = 24 * 24 + 1
EXPORT_NAME = "embeddings.zarr"


class TrainedRun(NamedTuple):
    path: Path
    export_path: Path
    stdout: str
    stderr: str


def format_softmax_flags(**overrides):
    return format_flags(SOFTMAX_SETTINGS | overrides)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("grid") / "source", **SPLITS)


@pytest.fixture(scope="module")
def trained_run(source, tmp_path_factory):
    """A run that a single process trained."""
    run_path = tmp_path_factory.mktemp("single_process") / "run"
    result = run_command("train", "--data", source, "--out", run_path, *format_softmax_flags(epochs=30))
    return TrainedRun(run_path, run_path / EXPORT_NAME, result.stdout, result.stderr)


@pytest.fixture
def call_command(capsys):
    """A function that runs a command in this process, which avoids importing torch again, and returns its output."""

    def dispatch_and_capture(*arguments):
        dispatch_command([str(argument) for argument in arguments])
        return capsys.readouterr()

    return dispatch_and_capture


def read_arrays(export_path):
    return {name: array[:] for name, array in zarr.open_group(export_path, mode="r").arrays()}


def compute_numpy_report(export_path, split="test"):
    """Compute the metrics as a user would: from the export and the named triples, with the documented formula."""
    arrays = read_arrays(export_path)
    attributes = zarr.open_group(export_path, mode="r").attrs
    embeddings = arrays["entity_embedding"].astype(float)
    translations = arrays["relation_translation"]
    normals = arrays["relation_normal"] if attributes["model"] == "transh" else np.zeros_like(translations)
    norm_order = {"l1": 1, "l2": 2}[attributes["distance"]]
    id_by_name = {name: index for axis in ("entity", "relation") for index, name in enumerate(arrays[axis])}

    def lookup_ids(triples):
        named_triples = [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in triples]
        return np.array([[id_by_name[name] for name in triple] for triple in named_triples])

    def compute_scores(head_ids, relation_id, tail_ids):
        differences = embeddings[head_ids] - embeddings[tail_ids]
        normal = normals[relation_id]
        residuals = differences - (differences @ normal)[:, None] * normal + translations[relation_id]
        return -np.linalg.norm(residuals, norm_order, axis=1)

    known_triples = lookup_ids(np.concatenate(list(SPLITS.values())))
    raw_ranks, filtered_ranks = compute_brute_force_ranks(
        compute_scores, len(embeddings), lookup_ids(SPLITS[split]), known_triples
    )
    return {"raw": compute_metrics(raw_ranks), "filtered": compute_metrics(filtered_ranks), "queries": raw_ranks.size}


def assert_output_matches_export(stdout, run_path):
    """`train` printed one table, with the metrics of the exported model, and that model has learned the graph."""
    expected = compute_numpy_report(run_path / EXPORT_NAME)["filtered"]
    rows = [line.split() for line in stdout.splitlines()]
    printed_metrics = [row[1:3] for row in rows if row[:1] == ["filtered"]]
    assert printed_metrics == [[f"{expected['mr']:.1f}", f"{expected['mrr']:.4f}"]]
    assert expected["mr"] < ENTITY_COUNT / 10


def read_scalars(run_path):
    """Return TensorBoard's values by tag and step."""
    events = EventAccumulator(str(run_path / "tensorboard")).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_train_prints_results_to_stdout_and_progress_to_stderr(trained_run):
    assert_output_matches_export(trained_run.stdout, trained_run.path)
    assert "triples/s" in trained_run.stderr
    assert "triples/s" not in trained_run.stdout


@pytest.mark.parametrize(
    ("world_size", "transport_name", "settings"), [(8, "shared", SOFTMAX_SETTINGS), (2, "exchange", MARGIN_SETTINGS)]
)
def test_train_under_torchrun(source, tmp_path, world_size, transport_name, settings):
    flags = [*format_flags(settings), "--epochs", 30, "--transport", transport_name, "--device", "cpu"]
    result = run_command("train", "--data", source, "--out", tmp_path, *flags, world_size=world_size)
    assert_output_matches_export(result.stdout, tmp_path)
    assert result.stderr.count(f"{world_size} ranks on the CPU") == 1
    assert result.stderr.count(f"{transport_name} transport") == 1
    assert ("relation_normal" in read_arrays(tmp_path / EXPORT_NAME)) == (settings["model"] == "transh")
    scalars = read_scalars(tmp_path)
    assert all(0 < fraction < 1 for fraction in scalars["traffic/wait_fraction"].values())
    assert (min(scalars["traffic/bytes_per_triple"].values()) > 10) == (transport_name == "exchange")
    assert result.stderr.count("of the training time, and sent") == 1


@pytest.mark.parametrize("split", ["test", "valid"])
def test_evaluate_matches_numpy(trained_run, call_command, split):
    report = json.loads(call_command("evaluate", trained_run.path, "--split", split, "--json").out)
    expected = compute_numpy_report(trained_run.export_path, split)
    assert report["raw"] == pytest.approx(expected["raw"])
    assert report["filtered"] == pytest.approx(expected["filtered"])
    assert report["queries"] == expected["queries"]


def test_evaluate_under_torchrun_prints_same_report(trained_run, call_command):
    arguments = ("evaluate", trained_run.path, "--limit", 40, "--json")
    report = json.loads(run_command(*arguments, world_size=2).stdout)
    assert report == json.loads(call_command(*arguments).out)
    assert report["queries"] == 80


def test_export_has_documented_layout(trained_run):
    export = xarray.open_zarr(trained_run.export_path, consolidated=False)
    assert dict(export.sizes) == {"entity": ENTITY_COUNT, "relation": 6, "dim": 20}
    assert {name: array.dims for name, array in export.data_vars.items()} == {
        "entity_embedding": ("entity", "dim"),
        "entity_degree": ("entity",),
        "relation_translation": ("relation", "dim"),
        "relation_normal": ("relation", "dim"),
        "relation_count": ("relation",),
    }
    assert export.entity_embedding.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(export.relation_normal, axis=1), 1, rtol=1e-5)
    degrees = Counter(f"e{entity}" for entity in SPLITS["train"][:, ::2].flat)
    assert dict(zip(export.entity.values, export.entity_degree.values, strict=True)) == {**degrees, "e9999": 0}
    triple_counts = Counter(f"r{relation}" for relation in SPLITS["train"][:, 1])
    assert dict(zip(export.relation.values, export.relation_count.values, strict=True)) == triple_counts
    assert export.attrs.items() >= {"format_version": 1, "model": "transh", "distance": "l2"}.items()
    assert export.attrs["recipe"].items() >= SOFTMAX_SETTINGS.items()


def test_export_copies_model_with_and_without_torchrun(trained_run, call_command, tmp_path):
    call_command("export", trained_run.path, "--out", tmp_path / "single.zarr")
    run_command("export", trained_run.path, "--out", tmp_path / "new/distributed.zarr", world_size=2)
    for copy_name in ("single.zarr", "new/distributed.zarr"):
        np.testing.assert_equal(read_arrays(tmp_path / copy_name), read_arrays(trained_run.export_path))


def test_export_outside_run_needs_its_training_dataset(trained_run, call_command, tmp_path):
    export_path = shutil.copytree(trained_run.export_path, tmp_path / "copy.zarr")
    other_dataset = create_dataset(tmp_path, **split_triples(generate_grid_triples(24), 99))
    with pytest.raises(InputError, match="--data"):
        call_command("evaluate", export_path)
    with pytest.raises(InputError, match="other data"):
        call_command("evaluate", export_path, "--data", other_dataset.path)
    output = call_command("evaluate", export_path, "--data", trained_run.path / "dataset")
    assert output.out == call_command("evaluate", trained_run.path).out


def test_tensorboard_has_loss_throughput_and_validation(trained_run):
    scalars = read_scalars(trained_run.path)
    losses = list(scalars["train/loss"].values())
    assert len(losses) >= 10
    assert losses[-1] < losses[0] / 2
    assert min(scalars["train/triples_per_second"].values()) > 0
    expected = compute_numpy_report(trained_run.export_path, "valid")["filtered"]
    best_step = max(scalars["valid/mrr"], key=scalars["valid/mrr"].get)
    assert {name: scalars[f"valid/{name}"][best_step] for name in expected} == pytest.approx(expected)


def mock_validation_plan(monkeypatch, validation_count, sample_size):
    monkeypatch.setattr("bigkge.training.validator.plan_validation", lambda *_: (validation_count, sample_size))


def mock_validation_scores(monkeypatch, scores):
    """Make the validations report these MRRs, in order."""
    remaining_scores = iter(scores)

    def compute_mock_metrics(ranks):
        return compute_metrics(ranks) | {"mrr": next(remaining_scores)}

    monkeypatch.setattr("bigkge.training.validator.compute_metrics", compute_mock_metrics)


@pytest.fixture
def third_validation_is_best(monkeypatch):
    mock_validation_plan(monkeypatch, validation_count=10, sample_size=100)
    mock_validation_scores(monkeypatch, [0.1, 0.05, 0.5, 0.4, 0.45, 0.3, 0.3, 0.3, 0.3, 0.3])


@pytest.mark.usefixtures("third_validation_is_best")
@pytest.mark.parametrize(("patience", "validation_count", "exported_validation"), [(2, 5, 3), (0, 10, 10)])
def test_early_stopping_exports_best_model(
    source, call_command, tmp_path, patience, validation_count, exported_validation
):
    flags = format_softmax_flags(patience=patience, epochs=30)
    output = call_command("train", "--data", source, "--out", tmp_path, *flags)

    validation_interval = 3 * TRAIN_TRIPLE_COUNT
    mean_ranks = read_scalars(tmp_path)["valid/mr"]
    assert list(mean_ranks) == [validation_interval * number for number in range(1, validation_count + 1)]
    assert len(set(mean_ranks.values())) > validation_count / 2, "the mean rank must identify a checkpoint"
    expected = compute_numpy_report(tmp_path / EXPORT_NAME, "valid")["filtered"]
    assert mean_ranks[validation_interval * exported_validation] == pytest.approx(expected["mr"])
    assert_output_matches_export(output.out, tmp_path)


@pytest.mark.usefixtures("third_validation_is_best")
def test_no_evaluate_trains_every_epoch_without_ranking(source, call_command, tmp_path):
    flags = format_softmax_flags(patience=1, epochs=7)
    output = call_command("train", "--data", source, "--out", tmp_path, *flags, "--no-evaluate")

    assert output.out == ""
    scalars = read_scalars(tmp_path)
    assert max(scalars["train/loss"]) == 7 * TRAIN_TRIPLE_COUNT
    assert not [tag for tag in scalars if tag.startswith("valid")]
    assert len(read_arrays(tmp_path / EXPORT_NAME)["entity"]) == ENTITY_COUNT


@pytest.mark.usefixtures("third_validation_is_best")
def test_no_evaluate_keeps_best_model_of_finished_run(source, call_command, tmp_path):
    arguments = ("train", "--data", source, "--out", tmp_path, *format_softmax_flags(patience=2, epochs=30))
    call_command(*arguments)
    best_embeddings = read_arrays(tmp_path / EXPORT_NAME)["entity_embedding"]
    call_command(*arguments, "--no-evaluate")
    np.testing.assert_array_equal(read_arrays(tmp_path / EXPORT_NAME)["entity_embedding"], best_embeddings)


def test_best_model_is_revalidated_when_sample_size_changes(source, call_command, tmp_path, monkeypatch):
    """The first model scores 0.9 on the small sample and 0.2 on the large one, where the second model scores 0.3."""
    mock_validation_scores(monkeypatch, [0.9, 0.2, 0.3])
    for epochs, sample_size in [(5, 10), (10, 50)]:
        mock_validation_plan(monkeypatch, validation_count=1, sample_size=sample_size)
        call_command("train", "--data", source, "--out", tmp_path, *format_softmax_flags(patience=1, epochs=epochs))
    assert Snapshot(tmp_path / EXPORT_NAME).attributes["progress"]["position"] == 10 * TRAIN_TRIPLE_COUNT


def test_train_without_data_reports_using_example_graph(call_command, tmp_path):
    output = call_command("train", "--out", tmp_path, *format_softmax_flags(epochs=1))
    assert "example" in output.err.splitlines()[0]
    assert "Paris" in read_arrays(tmp_path / EXPORT_NAME)["entity"]


def test_graph_without_splits_is_exported_but_not_evaluated(source, call_command, tmp_path):
    output = call_command("train", "--data", source / "test.txt", "--out", tmp_path, *format_softmax_flags(epochs=1))
    assert output.out == ""
    assert read_arrays(tmp_path / EXPORT_NAME)["relation_count"].sum() == 100
    with pytest.raises(InputError, match="no test triples"):
        call_command("evaluate", tmp_path)


def test_table_larger_than_memory_is_rejected_before_training(source, call_command, tmp_path, monkeypatch):
    monkeypatch.setattr("bigkge.parameter_server.planner.get_memory_limit", lambda: 10**8)
    with pytest.raises(InputError, match=r"need [\d.]+ GB .* has 0\.1 GB"):
        call_command("train", "--data", source, "--out", tmp_path)
    assert not list(tmp_path.glob("checkpoints/*"))
    assert not (tmp_path / "tensorboard").exists()
