import json
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
import xarray

import bigkge
from bigkge import evaluate, extend
from bigkge.errors import InputError, JobInterrupted
from bigkge.graph.dataset import Dataset, DatasetSubset
from bigkge.graph.symmetry import find_symmetric_relations
from bigkge.parameter_server.planner import create_transport
from bigkge.readers.batch import EDGE_LIST_RELATION
from bigkge.storage.run_directory import RunDirectory
from bigkge.training.sampler import create_sampler
from tests.support.configs import MARGIN_SETTINGS, SOFTMAX_SETTINGS
from tests.support.graphs import generate_grid_triples, split_triples, write_source
from tests.support.processes import run_command
from tests.support.runs import call_after_interval, read_directory_bytes, train_and_stop, train_run

GRID_SIDE_LENGTH = 16
ENTITY_COUNT = GRID_SIDE_LENGTH**2
ADDED_RELATION = 5
ADDED_ENTITIES = np.arange(20, ENTITY_COUNT, 23)
ATTRIBUTE_COUNT = 6
VALUE_COUNT = 10
SETTINGS_BY_CASE = {
    "reciprocal": {"model": "complex", "dim": 20, "epochs": 60, "n3": 0.01, "rate": 0.05},
    "softmax": SOFTMAX_SETTINGS | {"epochs": 60},
    "margin": MARGIN_SETTINGS | {"epochs": 100},
    "shared parameters": {"model": "sme-linear", "loss": "softmax", "dim": 20, "epochs": 2},
}


class Sources(NamedTuple):
    base: Path
    added: Path


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The grid without ADDED_RELATION and ADDED_ENTITIES, and the remaining triples with a test split."""
    directory = tmp_path_factory.mktemp("sources")
    triples = np.array(generate_grid_triples(GRID_SIDE_LENGTH))
    is_added = (triples[:, 1] == ADDED_RELATION) | np.isin(triples[:, ::2], ADDED_ENTITIES).any(1)
    return Sources(
        base=write_source(directory / "base", train=triples[~is_added]),
        added=write_source(directory / "added", **split_triples(triples[is_added], 20)),
    )


@pytest.fixture(scope="module")
def base_run(sources, tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("base"), SETTINGS_BY_CASE["softmax"], sources.base)


def extend_run(base_run, source, output_directory, *flags):
    arguments = [base_run.path, "--data", source, "--out", output_directory, "--threads", 1, *flags]
    extend.main([str(argument) for argument in arguments])
    return RunDirectory(output_directory)


@pytest.mark.parametrize("case", SETTINGS_BY_CASE)
def test_base_rows_stay_bit_identical_and_new_rows_are_trained(sources, tmp_path, capsys, case):
    base_run = train_run(tmp_path / "base", SETTINGS_BY_CASE[case], sources.base)
    base_files = read_directory_bytes(base_run.path)
    extended_run = extend_run(base_run, sources.added, tmp_path / "extended")
    assert read_directory_bytes(base_run.path) == base_files

    base = xarray.open_zarr(base_run.export_path)
    extended = xarray.open_zarr(extended_run.export_path)
    assert extended.sizes["entity"] - base.sizes["entity"] == len(ADDED_ENTITIES)
    assert extended["relation"].values[-1] == f"r{ADDED_RELATION}"
    base_rows = extended.isel(entity=slice(base.sizes["entity"]), relation=slice(-1))
    for name in set(base.variables) - {"entity_degree", "relation_count"}:
        assert np.array_equal(base_rows[name].values, base[name].values), name
    assert (base_rows["entity_degree"] > base["entity_degree"]).any()

    if case != "shared parameters":
        capsys.readouterr()
        evaluate.main([str(extended_run.path), "--json"])
        assert json.loads(capsys.readouterr().out)["filtered"]["mr"] < ENTITY_COUNT / 15


@pytest.mark.parametrize(
    ("case", "triples_per_entity", "max_fraction"), [("softmax", ATTRIBUTE_COUNT, 0.25), ("margin", 1, 0.08)]
)
def test_new_entities_do_not_dominate_the_answers_to_old_queries(tmp_path, case, triples_per_entity, max_fraction):
    """Each person has one random value of each attribute. One in twenty persons is new."""
    person_count = 400
    values = np.random.default_rng(0).integers(VALUE_COUNT, size=(person_count, ATTRIBUTE_COUNT))
    triples = np.array(
        [
            (person, attribute, person_count + attribute * VALUE_COUNT + value)
            for (person, attribute), value in np.ndenumerate(values)
        ]
    )
    is_new = triples[:, 0] % 20 == 0
    added_triples = triples[is_new & (triples[:, 1] < triples_per_entity)]
    base_source = write_source(tmp_path / "base-source", train=triples[~is_new])
    base_run = train_run(tmp_path / "base", SETTINGS_BY_CASE[case], base_source)
    added_source = write_source(tmp_path / "added-source", train=added_triples)
    model = bigkge.load(extend_run(base_run, added_source, tmp_path / "extended").path)

    queries = [(None, f"r{relation}", f"e{tail}") for relation, tail in np.unique(triples[:, 1:], axis=0)]
    answers = pa.concat_tables(model.predict_batches(queries, top=1))["head"].to_pylist()
    new_answer_fraction = np.isin(answers, [f"e{head}" for head in added_triples[:, 0]]).mean()
    assert new_answer_fraction < max_fraction


def test_added_names_are_stripped_only_if_the_base_names_were(base_run, tmp_path):
    (tmp_path / "added.tsv").write_text("e0 \tr0\tAtlantis\n")
    stripped_run = extend_run(base_run, tmp_path / "added.tsv", tmp_path / "stripped")
    assert "e0 " not in bigkge.load(stripped_run.path).entities.to_pylist()

    padded_run = extend_run(base_run, tmp_path / "added.tsv", tmp_path / "padded", "--no-strip")
    (tmp_path / "more.tsv").write_text("Atlantis \tr1\te0 \n")
    extended_run = extend_run(padded_run, tmp_path / "more.tsv", tmp_path / "extended")
    assert bigkge.load(extended_run.path).entities[-1].as_py() == "Atlantis "


def test_edge_list_extends_only_a_model_with_its_relation(base_run, tmp_path):
    (tmp_path / "edges.tsv").write_text("e0\tAtlantis\ne1\tAtlantis\n")
    with pytest.raises(InputError, match="only a head and a tail"):
        extend_run(base_run, tmp_path / "edges.tsv", tmp_path / "refused")

    (tmp_path / "triples.tsv").write_text(f"e0\t{EDGE_LIST_RELATION}\te1\n")
    linked_run = extend_run(base_run, tmp_path / "triples.tsv", tmp_path / "linked")
    assert extend_run(linked_run, tmp_path / "edges.tsv", tmp_path / "extended").read_state() == "finished"


def test_extended_run_contains_both_graphs_and_can_be_extended_again(base_run, sources, tmp_path):
    run_command("extend", base_run.path, "--data", sources.added, "--out", tmp_path / "second")
    (tmp_path / "more.csv").write_text("Head,Relation,Tail\nNA,r0,e1\ne0,r0,e1\n")
    third_run = extend_run(RunDirectory(tmp_path / "second"), tmp_path / "more.csv", tmp_path / "third")

    line_count = sum((source / "train.txt").read_text().count("\n") for source in sources)
    assert Dataset(third_run.dataset_path).count_triples("train") == line_count + 1
    model = bigkge.load(third_run.path)
    assert model.entities[-1].as_py() == "NA"
    assert "e1" in model.predict("NA", "r0", top=3, keep_known=True)["tail"].to_pylist()
    assert "e1" not in model.predict("NA", "r0", top=1000)["tail"].to_pylist()


def test_held_out_entity_is_trained_once_it_has_a_training_triple(tmp_path):
    base_source = write_source(tmp_path / "base-source", train=generate_grid_triples(4), test=[(99, 0, 1)])
    added_source = write_source(tmp_path / "added-source", train=[(99, 0, 2)])
    base_run = train_run(tmp_path / "base", source=base_source)
    extended_run = extend_run(base_run, added_source, tmp_path / "extended")

    base = xarray.open_zarr(base_run.export_path)["entity_embedding"]
    extended = xarray.open_zarr(extended_run.export_path)["entity_embedding"]
    is_changed = (base != extended).any("dim").values
    assert base["entity"][is_changed].values.tolist() == ["e99"]


def test_further_epochs_update_the_base_rows(base_run, sources, tmp_path):
    frozen = bigkge.load(extend_run(base_run, sources.added, tmp_path).path).embedding("e0")
    updated = bigkge.load(extend_run(base_run, sources.added, tmp_path, "--further-epochs", 2).path).embedding("e0")
    assert np.array_equal(frozen, bigkge.load(base_run.path).embedding("e0"))
    assert 0 < np.linalg.norm(updated - frozen) < np.linalg.norm(frozen) / 4, "the Adagrad state is restored"


def test_extension_allocates_the_tables_once(base_run, sources, tmp_path, monkeypatch):
    transport_spy = Mock(wraps=create_transport)
    monkeypatch.setattr("bigkge.training.trainer.create_transport", transport_spy)
    assert extend_run(base_run, sources.added, tmp_path).read_state() == "finished"
    assert transport_spy.call_count == 1


def test_symmetry_combines_the_added_triples_with_one_pass_over_the_merged_graph(tmp_path, monkeypatch):
    """r0 is symmetric only in the added triples, r1 only in the base graph, and r2 in neither."""
    base_triples = []
    for i in range(50):
        base_triples += [(i, 0, i + 1), (i, 1, i + 2), (i + 2, 1, i), (i, 2, i + 3)]
    added_triples = [(0, 0, 99), (99, 0, 0), (0, 1, 99), (0, 2, 99)]
    settings = SOFTMAX_SETTINGS | {"loop_weight": 0.5}
    base_run = train_run(tmp_path / "base", settings, write_source(tmp_path / "base-source", train=base_triples))
    added_source = write_source(tmp_path / "added-source", train=added_triples)

    symmetry_spy = Mock(wraps=find_symmetric_relations)
    symmetric_names = []

    def record_symmetric_names(dataset, config, device, symmetric_mask, thread_count):
        symmetric_names.append(set(dataset.relation_table["name"].to_numpy()[symmetric_mask]))
        return create_sampler(dataset, config, device, symmetric_mask, thread_count)

    monkeypatch.setattr("bigkge.jobs.extend.find_symmetric_relations", symmetry_spy)
    monkeypatch.setattr("bigkge.training.trainer.create_sampler", record_symmetric_names)
    extend_run(base_run, added_source, tmp_path / "extended", "--further-epochs", 1)
    assert symmetric_names == [{"r0", "r1"}, {"r1"}]
    assert [type(call.args[0]) for call in symmetry_spy.call_args_list] == [DatasetSubset, Dataset]


def test_stopped_extension_is_completed_by_the_same_command(base_run, sources, tmp_path):
    stopped_run = RunDirectory(tmp_path / "stopped")
    with call_after_interval(1, stopped_run.stop_file.touch), pytest.raises(JobInterrupted):
        extend_run(base_run, sources.added, stopped_run.path)
    extend_run(base_run, sources.added, stopped_run.path)
    expected_run = extend_run(base_run, sources.added, tmp_path / "uninterrupted")
    assert read_directory_bytes(stopped_run.export_path) == read_directory_bytes(expected_run.export_path)


def test_held_out_splits_are_merged_without_duplicates_and_stay_balanced(tmp_path):
    base_run = train_run(tmp_path / "base")
    test_count = Dataset(base_run.dataset_path).count_triples("test")
    same_graph_run = extend_run(base_run, "example", tmp_path / "same-graph")
    assert Dataset(same_graph_run.dataset_path).count_triples("test") == test_count

    source = tmp_path / "source"
    source.mkdir()
    (source / "train.tsv").write_text("Atlantis\tspeaks\tGreek\n")
    (source / "test.tsv").write_text("Atlantis\tspeaks\tFrench\t1\nAtlantis\tspeaks\tOslo\t-1\n")
    extended_run = extend_run(base_run, source, tmp_path / "extended")
    _, labels = Dataset(extended_run.dataset_path).read_labelled_triples("test")
    assert labels.sum() == test_count + 1
    assert len(labels) == 2 * test_count + 2


def test_base_run_must_be_finished_and_its_dataset_may_be_moved(tmp_path):
    output_directory = tmp_path / "extended"
    base_run = train_and_stop(tmp_path / "base", 2)
    with pytest.raises(InputError, match="has not finished"):
        extend_run(base_run, "example", output_directory)

    moved_path = train_run(base_run.path).dataset_path.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--base-data"):
        extend_run(base_run, "example", output_directory)
    assert extend_run(base_run, "example", output_directory, "--base-data", moved_path).read_state() == "finished"


def test_other_models_are_not_overwritten(base_run, sources, tmp_path):
    unrelated_run = train_run(tmp_path / "unrelated")
    extended_run = extend_run(base_run, sources.added, tmp_path / "extended")
    for run, flags in [(base_run, []), (unrelated_run, []), (extended_run, ["--epochs", 3])]:
        expected_files = read_directory_bytes(run.export_path)
        with pytest.raises(InputError, match="choose another"):
            extend_run(base_run, sources.added, run.path, *flags)
        assert read_directory_bytes(run.export_path) == expected_files


def test_source_with_only_false_rows_points_to_init(base_run, tmp_path):
    source = tmp_path / "retractions.tsv"
    source.write_text("head\trelation\ttail\tlabel\ne0\tr0\te1\tfalse\n")
    with pytest.raises(InputError, match=r"1 training rows labelled false; extend only adds triples.*train --init"):
        extend_run(base_run, source, tmp_path / "run")


def test_false_row_is_refused_only_if_the_run_was_trained_on_it(base_run, tmp_path):
    source = tmp_path / "added.tsv"
    rows = "head\trelation\ttail\tlabel\nnew\tr0\te1\t1\ne1\tr0\te0\t0\nunknown\tr0\te0\t0\n"
    source.write_text(rows + "e0\tr0\te1\tfalse\n")
    with pytest.raises(InputError, match=r"has 1 training triples .*\('e0', 'r0', 'e1'\).*train --init"):
        extend_run(base_run, source, tmp_path / "run")
    source.write_text(rows)
    assert extend_run(base_run, source, tmp_path / "run", "--epochs", 1).read_state() == "finished"
