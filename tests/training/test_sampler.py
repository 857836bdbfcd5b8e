from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import torch

from bigkge.config.limits import MAX_ENTITY_COUNT
from bigkge.distributed.context import CPU
from bigkge.graph.preparation import prepare
from bigkge.graph.symmetry import find_symmetric_relations
from bigkge.training.sampler import DeviceSampler, StreamingSampler
from tests.support.configs import MARGIN_SETTINGS, SETTINGS_BY_LOSS, SOFTMAX_SETTINGS
from tests.support.graphs import create_dataset
from tests.support.steps import create_config_and_model

SAMPLER_CLASSES = [StreamingSampler, DeviceSampler]


class Samples(NamedTuple):
    anchor_ids: torch.Tensor
    target_ids: torch.Tensor
    negative_ids: torch.Tensor
    relation_ids: torch.Tensor
    directions: torch.Tensor


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """r0 has nine tails for each head, r1 has three heads for each tail, and r2 is one-to-one."""
    triples = []
    for i in range(360):
        triples += [(i // 9, 0, i), (i, 1, i // 3), (i, 2, 359 - i)]
    return create_dataset(tmp_path_factory.mktemp("sides"), window_size=256, train=triples)


def collect_samples(dataset, settings, positions, max_batch_size=1000, sampler_class=StreamingSampler):
    """Return the concatenation of the batches at `positions`."""
    config, _ = create_config_and_model(**settings)
    sampler = sampler_class(dataset, config, CPU)
    batch_columns = [
        (*batch.split_entity_ids(), batch.relation_ids, batch.directions)
        for batch in sampler(positions, max_batch_size)
    ]
    return Samples._make(torch.cat(column) for column in zip(*batch_columns, strict=True))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [("bern", {"r0": 9 / 10, "r1": 1 / 4, "r2": 1 / 2}), ("unif", {"r0": 1 / 2, "r1": 1 / 2, "r2": 1 / 2})],
)
def test_head_corruption_frequency_matches_the_paper(dataset, sampling, expected):
    """Under bern it is tph / (tph + hpt), so a 1-to-n relation mostly keeps its tail."""
    samples = collect_samples(dataset, MARGIN_SETTINGS | {"sampling": sampling}, range(100_000))
    names = dataset.relation_table["name"].to_pylist()
    corrupts_head = samples.directions < 0
    frequencies = {
        name: float(corrupts_head[samples.relation_ids == relation_id].float().mean())
        for relation_id, name in enumerate(names)
    }
    assert frequencies == pytest.approx(expected, abs=0.01)

    is_one_to_n = samples.relation_ids == names.index("r0")
    assert len(samples.anchor_ids[is_one_to_n & ~corrupts_head].unique()) == 40
    assert len(samples.anchor_ids[is_one_to_n & corrupts_head].unique()) == 360


@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_negatives_are_uniform_over_all_entities(dataset, loss):
    counts = collect_samples(dataset, SETTINGS_BY_LOSS[loss], range(100_000)).negative_ids.bincount().double()
    assert len(counts) == dataset.entity_count
    assert 0.8 < counts.var() / counts.mean() < 1.25  # chi-squared divided by its degrees of freedom


@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_negatives_do_not_repeat_across_batches_epochs_or_seeds(dataset, loss):
    positions = range(2 * dataset.count_triples("train"))
    negative_ids = [
        collect_samples(dataset, SETTINGS_BY_LOSS[loss] | {"seed": seed}, positions, max_batch_size=48).negative_ids
        for seed in (0, 1)
    ]
    subsequences = torch.cat(negative_ids).unfold(0, 6, 1)
    assert len(subsequences.unique(dim=0)) == len(subsequences)


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
def test_only_asymmetric_relations_have_self_loop_negatives(tmp_path, sampler_class):
    """r0 is a chain and r1 its inverse. r2 is symmetric, as are a tenth of r3's triples and two thirds of r4's."""
    triples = []
    for i in range(500):
        triples += [(i, 0, i + 1), (i + 1, 1, i), (i, 2, i + 7), (i + 7, 2, i)]
    for relation, reversed_count in ((3, 25), (4, 250)):
        triples += [(i, relation, i + 3) for i in range(500)]
        triples += [(i + 3, relation, i) for i in range(reversed_count)]
    dataset = create_dataset(tmp_path, window_size=1024, train=triples)
    names = dataset.relation_table["name"].to_pylist()
    config, _ = create_config_and_model(loop_weight=0.5)
    sampler = sampler_class(dataset, config, CPU, find_symmetric_relations(dataset))

    weights = set()
    for batch in sampler(range(len(triples)), 100):
        relation_names = [names[relation_id] for relation_id in batch.relation_ids.tolist()]
        weights.update(zip(relation_names, batch.self_loop_weights.tolist(), strict=True))
    assert weights == {("r0", 0.5), ("r1", 0.5), ("r2", 0), ("r3", 0.5), ("r4", 0)}


def test_samples_depend_only_on_the_position(dataset):
    all_samples = collect_samples(dataset, MARGIN_SETTINGS, range(3000))
    subrange_samples = collect_samples(dataset, MARGIN_SETTINGS, range(777, 2500), max_batch_size=13)
    torch.testing.assert_close([column[777:2500] for column in all_samples], list(subrange_samples))


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
def test_shared_negatives_do_not_depend_on_the_chunks_per_batch(dataset, sampler_class):
    one_batch = collect_samples(dataset, SOFTMAX_SETTINGS, range(1024), 1024, sampler_class)
    many_batches = collect_samples(dataset, SOFTMAX_SETTINGS, range(1024), 48, sampler_class)
    assert torch.equal(one_batch.negative_ids, many_batches.negative_ids)


@pytest.mark.parametrize(
    ("loss", "positions", "max_batch_size"),
    [
        ("margin", range(100, 3000), 700),
        ("margin", range(1 << 33, (1 << 33) + 1500), 37),
        ("softmax", range(32, 3000), 112),
    ],
)
def test_device_sampler_matches_streaming_sampler(dataset, loss, positions, max_batch_size):
    settings = SETTINGS_BY_LOSS[loss] | {"sampling": "bern"}
    expected = collect_samples(dataset, settings, positions, max_batch_size, StreamingSampler)
    actual = collect_samples(dataset, settings, positions, max_batch_size, DeviceSampler)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
@pytest.mark.parametrize("settings", [SOFTMAX_SETTINGS, MARGIN_SETTINGS | {"batch": 50}])
def test_each_triple_is_sampled_with_its_weight(tmp_path, sampler_class, settings):
    rows = [{"head": f"a{index}", "relation": "r", "tail": f"b{index}", "weight": index} for index in range(200)]
    dataset = prepare(pa.Table.from_pylist(rows), tmp_path / "dataset", window=64)
    names = dataset.entity_table(0, dataset.entity_count)["name"].to_pylist()
    config, _ = create_config_and_model(**settings)
    batches = list(sampler_class(dataset, config, CPU)(range(30, 330), 100))
    anchor_ids = torch.cat([batch.split_entity_ids()[0] for batch in batches])
    weights = torch.cat([batch.weights for batch in batches])
    assert weights.tolist() == [int(names[entity_id][1:]) for entity_id in anchor_ids]


def test_sampling_beyond_2_to_the_32_triples_with_the_maximum_entity_count():
    window_size = 1 << 20
    triple_count = (1 << 32) + window_size + 1000
    last_window_index = triple_count // window_size

    def read_window(index):
        """A triple's head is its window's index, and its tail is its row in the window."""
        tails = np.arange(min(window_size, triple_count - index * window_size), dtype=np.int32)
        return np.full_like(tails, index), np.zeros_like(tails), tails

    dataset = SimpleNamespace(
        count_triples=lambda split: triple_count,
        window_size=window_size,
        window_count=last_window_index + 1,
        read_window=read_window,
        has_weights=False,
        entity_count=MAX_ENTITY_COUNT,
        relation_table=pa.table({"head_probability": [0.0]}),
    )
    end_of_epoch = range(5 * triple_count - 1000, 5 * triple_count)
    samples = collect_samples(dataset, MARGIN_SETTINGS, end_of_epoch, max_batch_size=300)
    assert (samples.anchor_ids == last_window_index).all()
    assert sorted(samples.target_ids.tolist()) == list(range(1000))
    assert 0 <= samples.negative_ids.min() < 0.01 * MAX_ENTITY_COUNT
    assert samples.negative_ids.max() > 0.99 * MAX_ENTITY_COUNT

    early_samples = collect_samples(dataset, MARGIN_SETTINGS, range(100))
    late_samples = collect_samples(dataset, MARGIN_SETTINGS, range(1 << 32, (1 << 32) + 100))
    assert (early_samples.negative_ids != late_samples.negative_ids).all()


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
def test_negatives_follow_the_degree_mixture_and_report_their_expected_counts(dataset, sampler_class):
    config, _ = create_config_and_model(**SOFTMAX_SETTINGS, degree_fraction=0.75)
    batches = list(sampler_class(dataset, config, CPU)(range(100_000), 1024))
    negative_ids = torch.cat([batch.split_entity_ids()[2] for batch in batches]).numpy()
    log_counts = torch.cat([batch.negative_log_counts for batch in batches]).numpy()

    degrees = dataset.entity_table(0, dataset.entity_count)["degree"].to_numpy()
    probabilities = 0.75 * degrees / degrees.sum() + 0.25 / len(degrees)
    expected_counts = len(negative_ids) * probabilities
    assert (np.abs(np.bincount(negative_ids) - expected_counts) < 5 * np.sqrt(expected_counts)).all()
    np.testing.assert_allclose(np.exp(log_counts), config.negative_count * probabilities[negative_ids], rtol=1e-4)


@pytest.mark.parametrize("sampler_class", SAMPLER_CLASSES)
def test_full_softmax_gives_every_chunk_all_entities(dataset, sampler_class):
    settings = SOFTMAX_SETTINGS | {"loss": "full-softmax", "degree_fraction": 0.5}
    samples = collect_samples(dataset, settings, range(3 * settings["chunk"]), sampler_class=sampler_class)
    assert samples.negative_ids.tolist() == 3 * list(range(dataset.entity_count))
