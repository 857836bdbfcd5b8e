"""The tools import, and those that produce reference data or results are correct on a tiny graph."""

import importlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support.configs import SOFTMAX_SETTINGS
from tests.support.graphs import (
    compute_brute_force_ranks,
    create_dataset,
    generate_grid_triples,
    generate_random_triples,
    split_triples,
)
from tests.support.steps import create_config_and_model
from tools import synth_graph
from tools.frequency_baseline import compute_frequency_ranks
from tools.simulate_ranks import simulate_training
from tools.tsv_files import SPLITS, read_split

TOOL_NAMES = sorted(path.stem for path in Path(synth_graph.__file__).parent.glob("*.py"))


@pytest.mark.parametrize("name", TOOL_NAMES)
def test_tool_imports_and_has_a_docstring(name):
    assert importlib.import_module(f"tools.{name}").__doc__


def test_synthetic_graph_has_the_requested_shape(tmp_path):
    synth_graph.main([str(tmp_path), "--entities=200", "--relations=10", "--triples=3000", "--hub=50"])
    train_triples = read_split(tmp_path, "train")
    all_triples = [triple for split in SPLITS for triple in read_split(tmp_path, split)]
    assert len(train_triples) == 3050
    assert len(set(all_triples)) == len(all_triples) > len(train_triples)
    assert len({triple.head for triple in train_triples}) == 200
    hub_tails = [triple.tail for triple in train_triples if triple.relation == "/relation/10"]
    assert len(hub_tails) == 50
    assert len(set(hub_tails)) == 1


def test_simulated_ranks_learn_as_one_rank_does(tmp_path):
    dataset = create_dataset(tmp_path, **split_triples(generate_grid_triples(24), 100))
    config, _ = create_config_and_model(**SOFTMAX_SETTINGS | {"epochs": 30})
    one_rank, three_ranks = (simulate_training(dataset, config, world_size, 64) for world_size in (1, 3))
    assert one_rank["bytes_per_triple"] == 0 < three_ranks["bytes_per_triple"]
    assert three_ranks["mr"] < 2 * one_rank["mr"] < dataset.entity_count / 10


def test_frequency_ranks_match_brute_force(tmp_path):
    dataset = create_dataset(tmp_path, **split_triples(generate_random_triples(300, 40, 4), 30))
    train_triples = dataset.read_training_triples()
    test_triples = dataset.read_triples("test")
    known_triples = np.concatenate([train_triples, dataset.read_triples("valid"), test_triples])
    count_entities = partial(np.bincount, minlength=dataset.entity_count)

    def score_by_frequency(head_ids, relation_id, tail_ids):
        heads, _, tails = train_triples[train_triples[:, 1] == relation_id].T
        return count_entities(heads)[head_ids] + count_entities(tails)[tail_ids]

    _, expected_ranks = compute_brute_force_ranks(score_by_frequency, dataset.entity_count, test_triples, known_triples)
    assert sorted(compute_frequency_ranks(dataset, test_triples)) == sorted(expected_ranks.ravel())
