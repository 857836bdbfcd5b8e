"""Complete training jobs, with the losses and batch sizes that the other tests do not use."""

import pytest

from bigkge.distributed.context import DistributedContext
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_reader import Snapshot
from tests.support.configs import MARGIN_SETTINGS, SOFTMAX_SETTINGS
from tests.support.graphs import create_dataset, generate_grid_triples, split_triples

SETTINGS_BY_CASE = {
    "sigmoid loss, fused kernel": SOFTMAX_SETTINGS | {"loss": "sigmoid", "epochs": 30},
    "sigmoid loss, autograd": {"model": "rescal", "loss": "sigmoid", "dim": 20, "rate": 0.1, "epochs": 40},
    "margin loss, batch of 32": MARGIN_SETTINGS | {"batch": 32, "epochs": 30},
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("grid"), **split_triples(generate_grid_triples(16), 50))


@pytest.mark.parametrize("case", SETTINGS_BY_CASE)
def test_job_exports_a_model_that_ranks_test_triples_well(dataset, tmp_path, case):
    overrides = SETTINGS_BY_CASE[case]
    report = run_training(DistributedContext(), TrainJobConfig(dataset.path, tmp_path, overrides=overrides))
    run = RunDirectory(tmp_path)
    assert run.read_state() == "finished"
    assert Snapshot(run.export_path).config.to_dict().items() >= overrides.items()
    assert report["filtered"]["mr"] < dataset.entity_count / 10  # a random model has half the entity count
