"""Training jobs whose ranks are killed, frozen, slow, stopped, or resumed with another world size."""

import json
import os
import signal
import time
from unittest.mock import patch

import numpy as np
import pytest
import torch
import zarr

from bigkge import train as train_command
from bigkge.distributed.device_placement import assign_devices
from bigkge.errors import InputError
from bigkge.graph.preparation import prepare
from bigkge.jobs import train as train_job
from bigkge.storage.run_directory import RunDirectory
from bigkge.training import checkpointing
from tests.support.forked import run_command_on_ranks
from tests.support.runs import call_after_interval, flip_bit, read_directory_bytes
from tools.kill_test import write_graph

DIM = 16
TRAINING_FLAGS = ("--dim", DIM, "--epochs", 2, "--loss", "margin", "--threads", 1, "--device", "cpu")
HEARTBEAT_TIMEOUT_SECONDS = 4
SHORT_TIMEOUT_ENVIRONMENT = {"BIGKGE_SILENCE_SECONDS": HEARTBEAT_TIMEOUT_SECONDS}


def run_train_command(rank, run_path, *flags):
    train_command.main([str(argument) for argument in ["--out", run_path, *TRAINING_FLAGS, *flags]])


def train_with_signal(rank, run_path, target_rank, signal_number, *flags):
    def raise_signal_on_target():
        if rank == target_rank:
            signal.raise_signal(signal_number)

    with call_after_interval(3, raise_signal_on_target):
        run_train_command(rank, run_path, *flags)


def get_error_lines(results):
    return [line for result in results for line in result.output.splitlines() if line.startswith("bigkge:")]


def get_exit_codes(results):
    return [result.exit_code for result in results]


def read_recorded_error(run_path):
    return json.loads((run_path / "status.json").read_text())["error"]


def convert_to_triples(batch):
    """Return (head, relation, tail) rows."""
    anchor_ids, target_ids, _ = batch.split_entity_ids()
    triples = torch.stack([anchor_ids, batch.relation_ids, target_ids], dim=1)
    predicts_tail = batch.directions[:, None] > 0
    return torch.where(predicts_tail, triples, triples.flip(1)).numpy()


def train_with_recording(rank, run_path, record_directory, interval_count, *flags):
    """Stop after `interval_count` sync intervals. Save this rank's initial rows and the triples that it trained."""
    run_training_loop = train_job.run_training_loop
    trained_triples = [np.zeros((0, 3), int)]

    def run_recording_loop(trainer, *arguments, **options):
        sample_batches = trainer.sample_batches

        def record_batches(positions, max_batch_size):
            for batch in sample_batches(positions, max_batch_size):
                trained_triples.append(convert_to_triples(batch))
                yield batch

        trainer.sample_batches = record_batches
        initial_rows = trainer.transport.shard.values[:, 0, :DIM].clone()
        trainer.context.barrier()
        state = run_training_loop(trainer, *arguments, **options)
        np.savez(record_directory / f"{rank}.npz", initial_rows=initial_rows, triples=np.concatenate(trained_triples))
        return state

    with (
        patch.object(train_job, "run_training_loop", run_recording_loop),
        call_after_interval(interval_count, RunDirectory(run_path).stop_file.touch),
    ):
        run_train_command(rank, run_path, "--epochs", 1, *flags)


def read_latest_embeddings(run):
    """Return the newest checkpoint's entity embeddings, by name."""
    group = zarr.open_group(run.get_checkpoint_path(run.list_checkpoints()[0]), mode="r")
    return dict(zip(group["entity"][:].tolist(), group["entity_embedding"][:].tolist(), strict=True))


@pytest.mark.parametrize("transports", [("exchange", "shared", "exchange"), ("shared", "exchange", "shared")])
def test_resuming_with_other_world_sizes_trains_each_triple_once(tmp_path, transports):
    graph_path = write_graph(tmp_path / "graph.tsv", entity_count=2500, triple_count=20_000)
    dataset = prepare(graph_path, tmp_path / "data", window=3000)
    entity_names = dataset.entity_table(0, dataset.entity_count)["name"].to_pylist()
    run = RunDirectory(tmp_path / "run")
    trained_triples = []
    saved_embeddings = None
    for world_size, interval_count, transport in zip((8, 3, 1), (5, 6, None), transports, strict=True):
        flags = ("--data", dataset.path, "--transport", transport)
        results = run_command_on_ranks(world_size, train_with_recording, run.path, tmp_path, interval_count, *flags)
        assert get_exit_codes(results) == [0] * world_size, results
        assert run.read_state() == ("stopped" if interval_count else "finished")

        records = [np.load(tmp_path / f"{rank}.npz") for rank in range(world_size)]
        for record in records:
            assert len(record["triples"]) > 0
            assert len(record["initial_rows"]) > 0
            trained_triples += record["triples"].tolist()
        if saved_embeddings is not None:
            initial_rows = np.concatenate([record["initial_rows"] for record in records])
            assert dict(zip(entity_names, initial_rows.tolist(), strict=True)) == saved_embeddings
        saved_embeddings = read_latest_embeddings(run)
    assert sorted(trained_triples) == sorted(dataset.read_training_triples().tolist())


def test_killed_rank_is_named_and_exchange_resumes_bit_identically(tmp_path):
    flags = ("--transport", "exchange", "--loss", "softmax")
    uninterrupted_run = RunDirectory(tmp_path / "uninterrupted")
    run_command_on_ranks(3, run_train_command, uninterrupted_run.path, *flags)
    expected_export = read_directory_bytes(uninterrupted_run.export_path)
    assert expected_export

    run = RunDirectory(tmp_path / "run")
    for target_rank in (2, 0):
        results = run_command_on_ranks(
            3, train_with_signal, run.path, target_rank, signal.SIGKILL, *flags, "--checkpoint-seconds", 0
        )
        assert sorted(get_exit_codes(results)) == [-signal.SIGKILL, 1, 1]
        (message,) = get_error_lines(results)
        assert f"rank {target_rank} on {os.uname().nodename} died" in message
        assert read_recorded_error(run.path) in message

    # Another rank reads this chunk, and rank 0 must report its error.
    flip_bit(run.get_checkpoint_path(run.list_checkpoints()[0]) / "entity_embedding/c.1.0")
    results = run_command_on_ranks(3, run_train_command, run.path, *flags)
    assert "entity_embedding" in results[0].output
    assert "is corrupt" in results[0].output
    assert read_directory_bytes(run.export_path) == expected_export


@pytest.mark.parametrize("frozen_rank", [0, 2])
def test_frozen_rank_fails_job_and_is_named(tmp_path, frozen_rank):
    arguments = (tmp_path, frozen_rank, signal.SIGSTOP)
    results = run_command_on_ranks(
        3, train_with_signal, *arguments, frozen_ranks=[frozen_rank], **SHORT_TIMEOUT_ENVIRONMENT
    )
    assert get_exit_codes(results) == [None if rank == frozen_rank else 1 for rank in range(3)]
    (message,) = get_error_lines(results)
    assert f"rank {frozen_rank} on {os.uname().nodename} gave no sign of life" in message
    assert RunDirectory(tmp_path).read_state() == "failed"


def train_with_delays_and_idle_rank(rank, run_path):
    def patch_with_delay(module, function_name, slow_rank):
        function = getattr(module, function_name)

        def call_after_delay(*arguments, **options):
            if rank == slow_rank:
                time.sleep(HEARTBEAT_TIMEOUT_SECONDS + 1)
            return function(*arguments, **options)

        return patch.object(module, function_name, call_after_delay)

    def leave_rank_one_idle(*arguments):
        return assign_devices(*arguments)._replace(active_ranks=[0, 2])

    with (
        patch("bigkge.distributed.context.assign_devices", leave_rank_one_idle),
        patch_with_delay(train_job, "prepare", slow_rank=0),
        patch_with_delay(checkpointing, "write_snapshot", slow_rank=2),
        patch_with_delay(train_job, "evaluate_link_prediction", slow_rank=2),
    ):
        run_train_command(rank, run_path)


def test_slow_and_idle_ranks_do_not_time_out(tmp_path):
    results = run_command_on_ranks(3, train_with_delays_and_idle_rank, tmp_path, **SHORT_TIMEOUT_ENVIRONMENT)
    assert get_exit_codes(results) == [0, 0, 0], results
    assert RunDirectory(tmp_path).read_state() == "finished"


def test_sigterm_on_one_rank_stops_every_rank(tmp_path):
    results = run_command_on_ranks(2, train_with_signal, tmp_path, 1, signal.SIGTERM)
    assert get_exit_codes(results) == [0, 0]
    assert "Stopped and saved" in results[0].output
    assert RunDirectory(tmp_path).read_state() == "stopped"


def train_with_error_on_rank_one(rank, run_path):
    def raise_on_rank_one():
        if rank == 1:
            raise InputError("injected error")

    with call_after_interval(2, raise_on_rank_one):
        run_train_command(rank, run_path)


def test_error_on_one_rank_is_printed_once(tmp_path):
    results = run_command_on_ranks(2, train_with_error_on_rank_one, tmp_path)
    assert get_error_lines(results) == ["bigkge: injected error"]
    assert read_recorded_error(tmp_path) == "injected error"


def train_in_private_directory(rank, parent_directory):
    working_directory = parent_directory / str(rank)
    working_directory.mkdir()
    os.chdir(working_directory)
    run_train_command(rank, "run")


def test_unshared_run_directory_is_rejected(tmp_path):
    results = run_command_on_ranks(2, train_in_private_directory, tmp_path)
    assert "shared file system" in get_error_lines(results)[0]
