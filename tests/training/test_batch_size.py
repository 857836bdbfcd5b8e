"""Each update of the margin loss has `batch` triples, however the stream is partitioned."""

import pytest
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.graph.preparation import prepare
from bigkge.training.defaults import resolve_config
from bigkge.training.sampler import DeviceSampler
from bigkge.training.steps.autograd import AutogradStep
from bigkge.training.trainer import Trainer
from tests.support.configs import MARGIN_SETTINGS
from tests.support.runs import train_run


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return prepare("example", tmp_path_factory.mktemp("batch") / "dataset", window=250)


@pytest.mark.parametrize(("transport_name", "batch_size"), [("shared", 700), ("exchange", 90), ("exchange", 10**6)])
def test_only_the_last_update_of_an_epoch_is_smaller(dataset, tmp_path, monkeypatch, transport_name, batch_size):
    update_sizes = []

    def record_update(step, entity_table, relation_table, batch, mini_batch, negative_ids):
        update_sizes.append(len(mini_batch.indices))
        return torch.ones(())

    monkeypatch.setattr(AutogradStep, "_train_mini_batch", record_update)
    settings = MARGIN_SETTINGS | {"batch": batch_size, "epochs": 2}
    train_run(tmp_path, settings, source=dataset.path, transport_name=transport_name, evaluate=True)
    full_count, remainder = divmod(dataset.count_triples("train"), batch_size)
    assert sorted(update_sizes) == [remainder] * 2 + [batch_size] * 2 * full_count


def test_partitions_sample_each_update_once_and_across_windows(dataset):
    config = resolve_config(MARGIN_SETTINGS | {"batch": 300}, dataset.entity_count, dataset.count_triples("train"))
    trainer = Trainer(DistributedContext(), dataset, config)
    partitions = (range(100), range(100, 200), range(200, 601))
    batches = [batch for positions in partitions for batch in trainer.sample_batches(positions, 7)]
    expected_batches = list(DeviceSampler(dataset, config, torch.device("cpu"))(range(900), 300))
    for batch, expected in zip(batches, expected_batches, strict=True):
        assert batch.position == expected.position
        assert batch.entity_ids.equal(expected.entity_ids)
        assert batch.relation_ids.equal(expected.relation_ids)
        assert batch.directions.equal(expected.directions)


def test_step_below_the_batch_size_is_rejected(dataset, tmp_path):
    settings = MARGIN_SETTINGS | {"batch": 200, "epochs": 1}
    with pytest.raises(InputError, match="give --step 200 or more"):
        train_run(tmp_path, settings, source=dataset.path, transport_name="exchange", step_size=199)
    run = train_run(tmp_path, settings, source=dataset.path, transport_name="exchange", step_size=200)
    assert run.read_state() == "finished"
