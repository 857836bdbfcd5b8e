"""Complete jobs on a real GPU."""

import json

import numpy as np
import pytest
import torch
import zarr

from bigkge.distributed.context import DistributedContext
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.training.defaults import resolve_config
from bigkge.training.sampler import DeviceSampler, StreamingSampler
from bigkge.training.trainer import Trainer
from bigkge.utils.partitioning import split_range
from tests.support.configs import MARGIN_SETTINGS, SETTINGS_BY_LOSS, SOFTMAX_SETTINGS, format_flags
from tests.support.graphs import create_dataset, generate_grid_triples, split_triples
from tests.support.processes import run_command

pytestmark = pytest.mark.gpu
CPU_CONTEXT = DistributedContext()
GPU_CONTEXT = DistributedContext(device=torch.device("cuda", 0))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("grid"), **split_triples(generate_grid_triples(20), 100))


def create_trainer(context, dataset, settings, transport_name="auto"):
    config = resolve_config(settings, dataset.entity_count, dataset.count_triples("train"))
    trainer = Trainer(context, dataset, config, transport_name)
    trainer.initialize_tables()
    return trainer


def train_and_compute_mean_rank(trainer):
    dataset = trainer.dataset
    for epoch_positions in split_range(range(trainer.total_triples), dataset.count_triples("train")):
        trainer.train_range(epoch_positions)
    report = evaluate_link_prediction(trainer.context, trainer.get_embeddings(), trainer.model, dataset, "test")
    return report["filtered"]["mr"]


@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
@pytest.mark.parametrize("placement", ["shared", "exchange", "host memory", "streamed triples"])
def test_gpu_learns_as_well_as_cpu(dataset, loss, placement, monkeypatch):
    settings = SETTINGS_BY_LOSS[loss] | {"epochs": 30}
    if placement == "host memory":
        monkeypatch.setattr("bigkge.parameter_server.planner.MAX_GPU_MEMORY_FRACTION", 0)
    if placement == "streamed triples":
        monkeypatch.setattr("bigkge.training.sampler.MAX_DEVICE_MEMORY_FRACTION", 0)
    trainer = create_trainer(GPU_CONTEXT, dataset, settings, "exchange" if placement == "exchange" else "auto")
    assert trainer.transport.shard.values.is_cuda == (placement != "host memory")

    gpu_mean_rank = train_and_compute_mean_rank(trainer)
    cpu_mean_rank = train_and_compute_mean_rank(create_trainer(CPU_CONTEXT, dataset, settings))
    assert gpu_mean_rank < 1 + 1.5 * cpu_mean_rank < dataset.entity_count / 5


@pytest.mark.parametrize("distance", ["l1", "l2"])
@pytest.mark.parametrize("model_name", ["transh", "se", "rescal", "lfm", "complex", "rotate", "pairre"])
def test_torch_steps_learn_as_well_as_cpu(dataset, model_name, distance):
    """Under L1, there are few negatives. Under L2, there are enough for products in bfloat16."""
    negative_count = 32 if distance == "l1" else 1024
    settings = SOFTMAX_SETTINGS | {"model": model_name, "distance": distance, "negatives": negative_count}
    settings |= {"epochs": 3, "rate": 0.03}
    gpu_mean_rank = train_and_compute_mean_rank(create_trainer(GPU_CONTEXT, dataset, settings))
    cpu_mean_rank = train_and_compute_mean_rank(create_trainer(CPU_CONTEXT, dataset, settings))
    assert gpu_mean_rank == pytest.approx(cpu_mean_rank, rel=0.3)


def collect_samples(sampler, positions):
    """Return the anchor ids, target ids, negative ids and directions of all batches, on the CPU."""
    batch_columns = [(*batch.split_entity_ids(), batch.directions) for batch in sampler(positions, 999)]
    return [torch.cat(column).cpu() for column in zip(*batch_columns, strict=True)]


def test_device_sampler_matches_streaming_sampler(dataset):
    config = resolve_config(MARGIN_SETTINGS, 1, 1)
    positions = range(100, 3 * dataset.count_triples("train"))
    expected = collect_samples(StreamingSampler(dataset, config, CPU_CONTEXT.device), positions)
    actual = collect_samples(DeviceSampler(dataset, config, GPU_CONTEXT.device), positions)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [*SETTINGS_BY_LOSS.values(), {"model": "complex"}, {"model": "complex", "loss": "softmax"}, {"model": "rescal"}],
)
def test_training_does_not_synchronize_with_host(dataset, settings):
    trainer = create_trainer(GPU_CONTEXT, dataset, settings | {"epochs": 3})
    trainer.train_range(range(1000))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_sum = trainer.transport.train(range(1000, trainer.total_triples), trainer.sample_batches, trainer.step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert float(loss_sum) > 0


@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_job_without_a_triton_cache_trains_through_torch(dataset, tmp_path, monkeypatch, loss):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    flags = [*format_flags(SETTINGS_BY_LOSS[loss]), "--epochs", 20]
    result = run_command("train", "--data", dataset.path, "--out", tmp_path / "run", *flags)
    assert result.stderr.count("Using torch instead of the faster Triton kernels") == 1
    report = json.loads(run_command("evaluate", tmp_path / "run", "--json").stdout)
    assert report["filtered"]["mr"] < dataset.entity_count / 5


def test_run_resumes_on_another_device(dataset, tmp_path):
    def train_until(context, epochs):
        overrides = SOFTMAX_SETTINGS | {"epochs": epochs, "patience": 0}
        return run_training(context, TrainJobConfig(dataset.path, tmp_path, overrides=overrides))["filtered"]["mr"]

    # The second call with the same number of epochs trains nothing, and ranks the first call's checkpoint.
    mean_rank_20 = train_until(GPU_CONTEXT, 20)
    assert train_until(CPU_CONTEXT, 20) == mean_rank_20
    mean_rank_21 = train_until(CPU_CONTEXT, 21)
    assert train_until(GPU_CONTEXT, 21) == mean_rank_21
    mean_rank_22 = train_until(GPU_CONTEXT, 22)
    assert max(mean_rank_20, mean_rank_21, mean_rank_22) < dataset.entity_count / 10


@pytest.mark.parametrize(
    ("world_size", "transport_name", "expected_description"),
    [(3, "auto", "2 ranks left idle"), (1, "exchange", "1 rank on 1 GPU"), (2, "exchange", "2 ranks sharing")],
)
def test_torchrun_on_one_gpu(dataset, tmp_path, monkeypatch, world_size, transport_name, expected_description):
    """A single rank with `exchange` sends to itself over NCCL. Two ranks that share the GPU use gloo."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    flags = [*format_flags(SOFTMAX_SETTINGS), "--epochs", 20, "--transport", transport_name]
    result = run_command("train", "--data", dataset.path, "--out", tmp_path, *flags, world_size=world_size)
    assert expected_description in result.stderr
    assert np.isfinite(zarr.open_group(tmp_path / "embeddings.zarr")["entity_embedding"][:]).all()
    report = json.loads(run_command("evaluate", tmp_path, "--json", world_size=world_size).stdout)
    assert report["filtered"]["mr"] < dataset.entity_count / 10
