import shutil
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigkge
from bigkge import export, train
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.models.registry import BUILTIN_MODELS
from bigkge.storage.run_directory import RunDirectory, open_snapshot
from bigkge.training.state import read_training_state
from bigkge.training.trainer import Trainer
from bigkge.training.warm_start.initializer import WarmStart, open_init_source
from bigkge.training.warm_start.name_matching import match_names
from bigkge.utils.arrays import create_string_array
from tests.support.configs import SOFTMAX_SETTINGS
from tests.support.exports import write_test_export
from tests.support.graphs import create_dataset, generate_grid_triples, generate_random_triples, write_source
from tests.support.process_groups import run_on_ranks
from tests.support.runs import call_after_interval, flip_bit, read_directory_bytes, train_run

SIDE_LENGTH = 26  # three shards
DIM = SOFTMAX_SETTINGS["dim"]
COLD_EPOCHS = 60
ADDED_ENTITIES = np.arange(60, 600, 37)
DROPPED_ENTITIES = np.arange(45, 600, 111)
ADDED_RELATION = 6
DROPPED_RELATION = 7
NO_TRAINING = {"rate": 1e-12}


class Snapshots(NamedTuple):
    old_run: RunDirectory
    new_dataset: Dataset
    removed_triples: list[tuple[str, str, str]]


class InitialTables(NamedTuple):
    vectors: np.ndarray
    state: np.ndarray
    relations: np.ndarray


def exclude_entities(triples, entity_ids):
    return triples[~np.isin(triples[:, ::2], entity_ids).any(axis=1)]


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    """Two snapshots of a grid. The old one also has random triples, which a model can only memorize."""
    directory = tmp_path_factory.mktemp("snapshots")
    grid = np.array(generate_grid_triples(SIDE_LENGTH))
    noise = exclude_entities(generate_random_triples(200, SIDE_LENGTH**2, 6), [*ADDED_ENTITIES, *DROPPED_ENTITIES])
    old_triples = np.concatenate([exclude_entities(grid, ADDED_ENTITIES), noise, [(0, DROPPED_RELATION, 1)]])
    new_triples = np.concatenate([exclude_entities(grid, DROPPED_ENTITIES), [(0, ADDED_RELATION, 1)]])
    old_source = write_source(directory / "old", train=old_triples)
    return Snapshots(
        old_run=train_run(directory / "run", SOFTMAX_SETTINGS | {"epochs": COLD_EPOCHS}, old_source),
        new_dataset=create_dataset(directory, train=new_triples),
        removed_triples=[(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in noise],
    )


@pytest.fixture(scope="module")
def warm_run(snapshots, tmp_path_factory):
    return train_from(snapshots, snapshots.old_run.path, tmp_path_factory.mktemp("warm"))


def train_from(snapshots, init_path, output_directory, *flags):
    init_flags = ["--init", init_path] if init_path else []
    arguments = ["--data", snapshots.new_dataset.path, "--out", output_directory, "--threads", 1, *init_flags, *flags]
    train.main([str(argument) for argument in arguments])
    return RunDirectory(output_directory)


def fill_initial_tables(context, init_path, dataset_path, overrides, transport_name="auto"):
    dataset = Dataset(dataset_path)
    warm_start = WarmStart(context, open_init_source(context, init_path, overrides), dataset, overrides)
    trainer = Trainer(context, dataset, warm_start.config, transport_name)
    warm_start.fill_tables(trainer)
    shard = trainer.transport.shard.clone()
    relations = trainer.transport.gather_relations().values
    vectors = shard.values[:, 0, : trainer.config.dim]
    return InitialTables(vectors.numpy(), shard.optimizer_state[:, 0].numpy(), relations.numpy())


def fill_tables_locally(init_path, dataset, overrides=NO_TRAINING):
    return fill_initial_tables(DistributedContext(), init_path, dataset.path, overrides)


def capture_input_error(context, *arguments):
    with pytest.raises(InputError) as error:
        fill_initial_tables(context, *arguments)
    return str(error.value)


def list_entity_names(dataset):
    return dataset.entity_table(0, dataset.entity_count)["name"].to_pylist()


def read_rows_by_name(snapshot, name_array, value_array):
    return dict(zip(snapshot.read_array(name_array), snapshot.read_array(value_array), strict=True))


def write_vectors(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=100)
    return path


def test_rows_and_optimizer_state_are_matched_by_name(snapshots, tmp_path, capsys):
    old_files = read_directory_bytes(snapshots.old_run.path)
    run = train_from(snapshots, snapshots.old_run.path, tmp_path / "run", "--rate", 1e-12, "--epochs", 1)

    output = capsys.readouterr().err
    kept_count = SIDE_LENGTH**2 - len(ADDED_ENTITIES) - len(DROPPED_ENTITIES)
    assert f"Entities: {kept_count} kept, {len(ADDED_ENTITIES)} added, {len(DROPPED_ENTITIES)} dropped" in output
    assert "Relations: 6 kept, 1 added, 1 dropped\nOptimizer state: kept" in output
    old = snapshots.old_run.open_checkpoint(snapshots.old_run.list_checkpoints()[0])
    new = run.open_checkpoint(0)
    for array_name in ("entity_embedding", "entity_state", "relation_translation", "relation_normal", "relation_state"):
        kind = array_name.split("_")[0]
        old_rows = read_rows_by_name(old, kind, array_name)
        new_rows = read_rows_by_name(new, kind, array_name)
        names = sorted(old_rows.keys() & new_rows.keys())
        np.testing.assert_allclose([new_rows[name] for name in names], [old_rows[name] for name in names], atol=1e-9)
    assert read_directory_bytes(snapshots.old_run.path) == old_files


def test_new_entities_start_between_their_neighbors(snapshots):
    names = list_entity_names(snapshots.new_dataset)
    vectors = fill_tables_locally(snapshots.old_run.export_path, snapshots.new_dataset).vectors
    for entity in ADDED_ENTITIES:
        distances = np.linalg.norm(vectors - vectors[names.index(f"e{entity}")], axis=1)
        nearest_entity = int(names[np.argsort(distances)[1]][1:])
        offsets = np.subtract(divmod(nearest_entity, SIDE_LENGTH), divmod(entity, SIDE_LENGTH))
        assert np.abs(offsets).max() <= 2


def test_short_schedule_learns_added_triples_and_forgets_removed_ones(snapshots, warm_run, tmp_path):
    cold_run = train_run(tmp_path, SOFTMAX_SETTINGS | {"epochs": COLD_EPOCHS}, snapshots.new_dataset.path)
    old_model, warm_model, cold_model = (bigkge.load(run.path) for run in (snapshots.old_run, warm_run, cold_run))
    assert open_snapshot(warm_run.path).config.epochs == COLD_EPOCHS // 6

    def compute_mean_score(model, triples):
        return np.mean(model.score(triples)["score"].to_pylist())

    added_triples = [(f"e{entity - SIDE_LENGTH}", "r1", f"e{entity}") for entity in ADDED_ENTITIES]
    score_gap = compute_mean_score(cold_model, added_triples) - compute_mean_score(
        cold_model, snapshots.removed_triples
    )
    assert compute_mean_score(warm_model, added_triples) > compute_mean_score(cold_model, added_triples) - score_gap / 5

    def compute_mean_rank(model):
        ranks = []
        for head, relation, tail in snapshots.removed_triples[:40]:
            answers = model.predict(head=head, relation=relation, top=1000, keep_known=True)["tail"].to_pylist()
            ranks.append(answers.index(tail))
        return np.mean(ranks)

    old_rank, warm_rank, cold_rank = map(compute_mean_rank, (old_model, warm_model, cold_model))
    assert abs(warm_rank - cold_rank) < (cold_rank - old_rank) / 3


def test_fit_starts_from_a_run(snapshots, warm_run):
    model = bigkge.fit(snapshots.new_dataset.path, init=snapshots.old_run.path, threads=1)
    np.testing.assert_array_equal(model.embedding("e60"), bigkge.load(warm_run.path).embedding("e60"))


def test_chain_of_runs_does_not_compound_the_schedule(snapshots, warm_run, tmp_path):
    second = open_snapshot(train_from(snapshots, warm_run.path, tmp_path / "second").path)
    from_export = open_snapshot(train_from(snapshots, second.path, tmp_path / "third").path)
    assert second.config.epochs == from_export.config.epochs == COLD_EPOCHS // 6
    assert read_training_state(second).cold_schedule.inherited_state_epochs == COLD_EPOCHS + COLD_EPOCHS // 6
    assert from_export.config.learning_rate == SOFTMAX_SETTINGS["rate"]


@pytest.mark.parametrize("repeats_init", [True, False])
def test_stopped_run_resumes_exactly_after_its_model_is_deleted(snapshots, warm_run, tmp_path, repeats_init):
    init_path = shutil.copytree(snapshots.old_run.path, tmp_path / "old")

    def fail_without_saving():
        raise MemoryError

    with call_after_interval(2, fail_without_saving), pytest.raises(MemoryError):
        train_from(snapshots, init_path, tmp_path / "run")
    shutil.rmtree(init_path)
    run = train_from(snapshots, init_path if repeats_init else None, tmp_path / "run")
    assert read_directory_bytes(run.export_path) == read_directory_bytes(warm_run.export_path)


def test_run_with_only_corrupt_checkpoints_starts_from_its_model_again(snapshots, warm_run, tmp_path):
    run = RunDirectory(shutil.copytree(warm_run.path, tmp_path / "run"))
    shutil.rmtree(run.export_path)
    for position in run.list_checkpoints():
        flip_bit(run.open_checkpoint(position).arrays["entity_embedding"].get_chunk_path(0))
    train_from(snapshots, None, run.path)
    assert read_directory_bytes(run.export_path) == read_directory_bytes(warm_run.export_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "complex"], "has model transh, but model complex was requested"),
        (["--model", "auto"], "has model transh, but model auto was requested"),
        (["--dim", 32], f"has dim {DIM}, but dim 32 was requested"),
        (["--reciprocal"], "has reciprocal False, but reciprocal True was requested"),
    ],
)
def test_other_layout_is_refused(snapshots, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train_from(snapshots, snapshots.old_run.path, tmp_path / "run", *flags)


def test_init_that_did_not_start_the_run_is_refused(snapshots, warm_run):
    with pytest.raises(InputError, match=r"was started with --init .*run \(now .*zarr\)"):
        train_from(snapshots, snapshots.old_run.export_path, warm_run.path)
    with pytest.raises(InputError, match="was started without --init"):
        train_from(snapshots, snapshots.old_run.path, snapshots.old_run.path)
    assert warm_run.read_state() == snapshots.old_run.read_state() == "finished"


def test_failed_init_does_not_affect_a_later_cold_run(snapshots, tmp_path):
    with pytest.raises(InputError, match="absent does not exist"):
        train_from(snapshots, tmp_path / "absent", tmp_path / "run")
    run = train_run(tmp_path / "run", SOFTMAX_SETTINGS, snapshots.new_dataset.path)
    assert not run.init_file.exists()


def test_other_loss_takes_its_defaults_and_a_new_optimizer_state(snapshots):
    tables = fill_tables_locally(snapshots.old_run.path, snapshots.new_dataset, {"loss": "margin"})
    assert not tables.state.any()


@pytest.mark.parametrize("transport_name", ["shared", "exchange"])
def test_initial_tables_are_independent_of_the_world_size(snapshots, transport_name):
    expected = fill_tables_locally(snapshots.old_run.path, snapshots.new_dataset, {})
    shards = run_on_ranks(
        3, fill_initial_tables, snapshots.old_run.path, snapshots.new_dataset.path, {}, transport_name
    )
    np.testing.assert_allclose(np.concatenate([shard.vectors for shard in shards]), expected.vectors, atol=1e-5)
    np.testing.assert_allclose(np.concatenate([shard.state for shard in shards]), expected.state, rtol=1e-5)
    np.testing.assert_array_equal(shards[-1].relations, expected.relations)


def test_ranks_with_empty_shards_take_part(tmp_path):
    init_path = write_test_export(tmp_path / "model.zarr", model="complex", names=["e0", "e1", "e2"])
    dataset = create_dataset(tmp_path, train=generate_grid_triples(3))
    shards = run_on_ranks(3, fill_initial_tables, init_path, dataset.path, {}, "exchange")
    assert sorted(len(shard.vectors) for shard in shards) == [0, 0, 9]
    expected = fill_tables_locally(init_path, dataset, {})
    np.testing.assert_allclose(np.concatenate([shard.vectors for shard in shards]), expected.vectors, atol=1e-6)


@pytest.mark.parametrize("model_name", BUILTIN_MODELS)
def test_every_model_starts_alike_from_zarr_and_parquet_exports(snapshots, tmp_path, model_name):
    names = [f"e{entity}" for entity in range(200)]
    zarr_path = write_test_export(tmp_path / "model.zarr", model=model_name, names=names, reciprocal=True)
    export.main([str(zarr_path), "--out", str(tmp_path / "model.parquet")])
    from_zarr = fill_tables_locally(zarr_path, snapshots.new_dataset)
    from_parquet = fill_tables_locally(tmp_path / "model.parquet", snapshots.new_dataset)
    np.testing.assert_array_equal(from_zarr.vectors, from_parquet.vectors)
    np.testing.assert_array_equal(from_zarr.relations, from_parquet.relations)
    new_vector = from_zarr.vectors[list_entity_names(snapshots.new_dataset).index("e210")]
    assert 10 * SOFTMAX_SETTINGS["initial_norm"] < np.linalg.norm(new_vector) < np.inf


def test_relations_of_another_parquet_export_are_refused(snapshots, warm_run, tmp_path):
    export.main([str(snapshots.old_run.path), "--out", str(tmp_path / "old.parquet")])
    export.main([str(warm_run.path), "--out", str(tmp_path / "new.parquet")])
    (tmp_path / "new.relations.parquet").replace(tmp_path / "old.relations.parquet")
    with pytest.raises(InputError, match="belongs to another export"):
        fill_tables_locally(tmp_path / "old.parquet", snapshots.new_dataset)


@pytest.mark.parametrize("world_size", [1, 3])
def test_parquet_vectors_are_matched_by_name(snapshots, tmp_path, world_size):
    names = [f"e{entity}" for entity in range(900)]
    vectors = np.random.default_rng(0).normal(size=(len(names), DIM))
    path = write_vectors(tmp_path / "vectors.parquet", vector=vectors.tolist(), id=pa.array(names).dictionary_encode())
    shards = run_on_ranks(world_size, fill_initial_tables, path, snapshots.new_dataset.path, {})
    expected = vectors[[int(name[1:]) for name in list_entity_names(snapshots.new_dataset)]]
    np.testing.assert_array_equal(np.concatenate([shard.vectors for shard in shards]), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("last_name", "last_vector", "message"),
    [
        ("e5", [0.0] * DIM, "several rows for the name 'e5'"),
        (None, [0.0] * DIM, "row 600, has no name"),
        ("", [0.0] * DIM, "row 600, has no name"),
        ("last", None, f"row 600, has no vector of {DIM} values"),
        ("last", [0.0], f"row 600, has no vector of {DIM} values"),
        ("last", [float("nan")] * DIM, "row 600, has a missing, NaN, infinite or overflowing value"),
        ("last", [None] * DIM, "row 600, has a missing, NaN, infinite or overflowing value"),
    ],
)
def test_invalid_parquet_row_is_refused_on_every_rank(snapshots, tmp_path, last_name, last_vector, message):
    names = [*(f"e{entity}" for entity in range(599)), last_name]
    path = write_vectors(tmp_path / "vectors.parquet", entity=names, embedding=[[1.0] * DIM] * 599 + [last_vector])
    errors = run_on_ranks(3, capture_input_error, path, snapshots.new_dataset.path, {})
    assert all(message in error for error in errors)


@pytest.mark.parametrize(
    ("columns", "overrides", "message"),
    [
        ({"a": ["e1"], "b": ["e2"], "vector": [[1.0]]}, {}, "needs one column of names"),
        ({"name": ["e1"], "value": [1.0]}, {}, "needs one column of lists of numbers"),
        ({"name": [7], "vector": [[1.0]]}, {}, "its names are like '7', and those of --data like 'e"),
        ({"name": ["e1"], "vector": [[1.0]]}, {"dim": 8}, "has dim 1, but dim 8 was requested"),
        (None, {}, "is not a run, an export or a readable Parquet file"),
    ],
)
def test_unusable_file_is_refused(snapshots, tmp_path, columns, overrides, message):
    path = tmp_path / "vectors.parquet"
    path.write_text("e1\t1.0\n")
    if columns:
        write_vectors(path, **columns)
    with pytest.raises(InputError, match=message):
        fill_tables_locally(path, snapshots.new_dataset, overrides)


@pytest.mark.parametrize("name", ["model.zarr", "model.parquet"])
def test_export_in_object_storage_starts_a_run(snapshots, s3_bucket, tmp_path, capsys, name):
    export.main([str(snapshots.old_run.path), "--out", f"{s3_bucket.url}/{name}"])
    train_from(snapshots, f"{s3_bucket.url}/{name}", tmp_path / "run", "--epochs", 1)
    assert "Relations: 6 kept, 1 added, 1 dropped\nOptimizer state: new" in capsys.readouterr().err


DEGREE_BY_NAME = st.dictionaries(st.text("abé ", min_size=1, max_size=2), st.integers(0, 2))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(DEGREE_BY_NAME, DEGREE_BY_NAME)
def test_match_keeps_the_common_names_except_newly_trained_ones(old_degrees, new_degrees):
    old_names = list(old_degrees)
    new_names = list(new_degrees)
    old_indices, new_indices = match_names(
        create_string_array(old_names),
        np.array(list(old_degrees.values())),
        create_string_array(new_names),
        np.array(list(new_degrees.values())),
    )
    expected = [name for name in old_names if name in new_degrees and (old_degrees[name] or not new_degrees[name])]
    assert [old_names[index] for index in old_indices] == [new_names[index] for index in new_indices] == expected
