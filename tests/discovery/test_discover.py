"""`discover` and the stored probabilities, on a graph of clusters with known edge probabilities."""

import itertools
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import bigkge
from bigkge import classify, discover, export
from bigkge.discovery import facts, fitting
from bigkge.discovery.calibration import CALIBRATION_FILE, load_calibration
from bigkge.distributed.context import DistributedContext
from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import Dataset
from bigkge.storage.snapshot_reader import Snapshot
from tests.support.configs import SOFTMAX_SETTINGS
from tests.support.graphs import create_dataset, read_named_triples, split_triples
from tests.support.process_groups import run_on_ranks
from tests.support.runs import CORRUPTIONS, train_run
from tools.discover_experiments import Experiment

SETTINGS = SOFTMAX_SETTINGS | {"epochs": 10}
CLUSTER_COUNT = 10
HEAD_IDS = range(200)
TAIL_IDS = range(200, 300)
HELD_OUT_COUNT = 500


def generate_triples():
    """r0 and r1 link heads to tails, mostly in one cluster. r2 is symmetric, and r3 gives each head one tail."""
    generator = np.random.default_rng(0)
    triples = []
    for relation, head, tail in itertools.product((0, 1), HEAD_IDS, TAIL_IDS):
        is_in_cluster = (head + relation - tail) % CLUSTER_COUNT == 0
        if generator.random() < (0.6 if is_in_cluster else 0.02):
            triples.append((head, relation, tail))
    for head, tail in itertools.combinations(TAIL_IDS, 2):
        if (head - tail) % CLUSTER_COUNT == 0 and generator.random() < 0.5:
            triples += [(head, 2, tail), (tail, 2, head)]
    return triples + [(head, 3, 300 + 2 * (head % CLUSTER_COUNT) + generator.integers(2)) for head in HEAD_IDS]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("clusters"), **split_triples(generate_triples(), HELD_OUT_COUNT))


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    run = train_run(tmp_path_factory.mktemp("run"), SETTINGS, dataset.path)
    fitting.calibrate_export(DistributedContext(), run.export_path, dataset)
    return run


@pytest.fixture(scope="module")
def all_candidates(run, dataset):
    """The output of `score` for every candidate of `discover`, with `is_test`."""
    training_triples = read_named_triples(dataset)
    candidates = set()
    for relation in {relation for _, relation, _ in training_triples}:
        heads, _, tails = zip(*(triple for triple in training_triples if triple[1] == relation), strict=True)
        candidates |= {(head, relation, tail) for head in set(heads) for tail in set(tails) - {head}}
    candidates = sorted(candidates - {*training_triples, *read_named_triples(dataset, "valid")})
    test_triples = set(read_named_triples(dataset, "test"))
    is_test = [triple in test_triples for triple in candidates]
    return bigkge.load(run.path).score(candidates).append_column("is_test", [is_test])


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "copy")


def run_discover(model_path, output_directory, *flags):
    output_path = output_directory / "facts.parquet"
    discover.main([str(argument) for argument in (model_path, "--out", output_path, "--threads", 2, *flags)])
    return pq.read_table(output_path)


def index_by_triple(table, column):
    triples = zip(*(table[role].to_pylist() for role in ("head", "relation", "tail")), strict=True)
    return dict(zip(triples, table[column].to_pylist(), strict=True))


@pytest.mark.parametrize(("top", "relations"), [(50, []), (6000, []), (10**6, []), (3000, ["r2", "r0", "r2"])])
def test_discover_equals_scoring_every_candidate(run, all_candidates, tmp_path, top, relations):
    table = run_discover(run.path, tmp_path, "--top", top, *(f"--relation={name}" for name in relations))
    assert table.column_names == ["head", "relation", "tail", "score", "probability"]
    probabilities = index_by_triple(all_candidates, "probability")
    requested = [value for triple, value in probabilities.items() if not relations or triple[1] in relations]
    np.testing.assert_allclose(table["probability"], sorted(requested, reverse=True)[:top])
    for column in ("probability", "score"):
        expected_values = index_by_triple(all_candidates, column)
        np.testing.assert_allclose(
            [expected_values[triple] for triple in index_by_triple(table, column)], table[column]
        )


def assert_calibrated(probabilities, is_test):
    for is_in_bin in (probabilities < 0.1, probabilities >= 0.1):
        assert is_test[is_in_bin].sum() == pytest.approx(probabilities[is_in_bin].sum(), rel=0.25)


def test_probabilities_predict_the_number_of_test_facts(all_candidates):
    assert_calibrated(all_candidates["probability"].to_numpy(), all_candidates["is_test"].to_numpy())


def test_graph_that_is_too_large_for_a_shortlist_is_calibrated_from_a_sample(
    run_copy, all_candidates, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "MAX_REFINED_TRIPLE_COUNT", 0)
    (run_copy / "embeddings.zarr" / CALIBRATION_FILE).unlink()
    probabilities = index_by_triple(run_discover(run_copy, tmp_path, "--top", 10**6), "probability")
    is_test = index_by_triple(all_candidates, "is_test")
    assert_calibrated(np.array([probabilities[triple] for triple in is_test]), np.array(list(is_test.values())))


def test_second_tail_of_a_functional_relation_is_improbable(all_candidates):
    probabilities = index_by_triple(all_candidates, "probability")
    assert max(value for triple, value in probabilities.items() if triple[1] == "r3") < 0.1
    assert max(probabilities.values()) > 0.3


def test_discover_finds_more_than_the_baseline(run):
    experiment = Experiment(run.path)
    triples, probabilities = experiment.run_discover()
    baseline_count = experiment.test_set.contains_triples(experiment.run_baseline(300)).sum()
    assert experiment.test_set.contains_triples(triples[:300]).sum() > baseline_count > 30
    reliability = experiment.measure_reliability(triples, probabilities)
    assert reliability.test_counts.sum() == HELD_OUT_COUNT
    assert reliability.expected_counts.sum() == pytest.approx(HELD_OUT_COUNT, rel=0.15)


def discover_on_rank(context, export_path, dataset_path):
    return facts.discover_facts(context, Snapshot(export_path), Dataset(dataset_path), None, 6000).to_pydict()


def test_shards_give_the_result_of_one_process(run, dataset):
    expected_columns = discover_on_rank(DistributedContext(), run.export_path, dataset.path)
    first_columns, *other_results = run_on_ranks(3, discover_on_rank, run.export_path, dataset.path)
    assert first_columns == expected_columns
    assert [columns["head"] for columns in other_results] == [[], []]


def test_result_depends_on_no_test_triple_and_needs_no_stored_calibration(run, run_copy, tmp_path, monkeypatch):
    expected_table = run_discover(run.path, tmp_path)
    (run_copy / "embeddings.zarr" / CALIBRATION_FILE).unlink()
    read_split = Dataset._read_held_out_split

    def read_valid_split(dataset, split):
        assert split == "valid"
        return read_split(dataset, split)

    monkeypatch.setattr(Dataset, "_read_held_out_split", read_valid_split)
    assert run_discover(run_copy, tmp_path) == expected_table


def test_long_search_is_announced(run, tmp_path, monkeypatch, capsys):
    run_discover(run.path, tmp_path)
    assert "hours" not in capsys.readouterr().err
    monkeypatch.setattr(facts, "LONG_SEARCH_SECONDS", 0)
    run_discover(run.path, tmp_path)
    error_output = capsys.readouterr().err
    assert error_output.index("hours") < error_output.index("searching")


def test_export_alone_has_the_probabilities(run, all_candidates, tmp_path):
    export.main([str(run.path), "--out", str(tmp_path / "model.zarr")])
    triples = all_candidates.select(["head", "relation", "tail"])[:100]
    assert bigkge.load(tmp_path / "model.zarr").score(triples)["probability"] == all_candidates["probability"][:100]


def test_calibration_of_an_earlier_model_is_ignored(run_copy, dataset):
    continued_run = train_run(run_copy, SETTINGS | {"epochs": 11}, dataset.path)
    assert load_calibration(Snapshot(continued_run.export_path)) is None


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS[:3])
def test_corrupt_calibration_is_reported(run_copy, tmp_path, corrupt_file):
    corrupt_file(run_copy / "embeddings.zarr" / CALIBRATION_FILE)
    with pytest.raises(CorruptDataError, match=r"calibration\.npz is corrupt.*bigkge classify"):
        run_discover(run_copy, tmp_path)


def test_classify_repairs_the_calibration_and_shortlists(run_copy, all_candidates):
    (run_copy / "embeddings.zarr" / CALIBRATION_FILE).write_bytes(b"")
    triples = all_candidates.select(["head", "relation", "tail"])
    precisions = []
    for flags in ([], ["--shortlist"]):
        classify.main([str(run_copy), *flags])
        scored = bigkge.load(run_copy).score(triples)
        precisions.append(all_candidates["is_test"].filter(scored["verdict"]).to_numpy().mean())
    assert scored["probability"] == all_candidates["probability"]
    assert precisions[1] > 1.1 * precisions[0]


def test_invalid_arguments_are_rejected_before_the_search(run, tmp_path):
    with pytest.raises(InputError, match="unknown relation 'r10'; the most similar are 'r1'"):
        run_discover(run.path, tmp_path, "--relation", "r10")
    with pytest.raises(InputError, match="must end in"):
        discover.main([str(run.path), "--out", str(tmp_path / "facts.xlsx"), "--relation", "r10"])
    with pytest.raises(InputError, match="would change the files"):
        run_discover(run.path, run.export_path)
    assert not list(tmp_path.iterdir())


def test_graph_without_a_valid_split_is_refused(tmp_path):
    dataset = create_dataset(tmp_path, train=generate_triples()[:50])
    run = train_run(tmp_path / "run", SETTINGS, dataset.path, evaluate=True)
    with pytest.raises(InputError, match="--holdout"):
        run_discover(run.path, tmp_path)
    assert "probability" not in bigkge.load(run.path).score([("e0", "r0", "e200")]).column_names


@pytest.mark.parametrize(
    ("train", "valid"),
    [
        ([(0, 0, 1)], [(1, 0, 0)]),
        ([(0, 0, 0)], [(1, 0, 1)]),
        ([(0, 0, 1), (1, 0, 2)], [(3, 1, 4)]),
        ([(0, 0, 1), (1, 0, 1), (0, 0, 0)], [(1, 0, 0)]),
        ([(0, 0, 1), (2, 0, 3)], [(0, 0, 3)]),
    ],
)
def test_tiny_graph_has_valid_probabilities(tmp_path, train, valid):
    dataset = create_dataset(tmp_path, train=train, valid=valid)
    run = train_run(tmp_path / "run", SETTINGS | {"epochs": 1}, dataset.path)
    fitting.calibrate_export(DistributedContext(), run.export_path, dataset)
    known_triples = read_named_triples(dataset) + read_named_triples(dataset, "valid")
    probabilities = index_by_triple(run_discover(run.path, tmp_path), "probability")
    assert not probabilities.keys() & known_triples
    known_probabilities = bigkge.load(run.path).score(known_triples)["probability"].to_pylist()
    assert all(0 <= value < 1 for value in [*probabilities.values(), *known_probabilities])
