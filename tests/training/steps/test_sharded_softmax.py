"""The softmax over all entities on several ranks, against the autograd step on one."""

import pytest
import torch

from bigkge.distributed.context import DistributedContext
from bigkge.graph.dataset import Dataset
from bigkge.training.steps.sharded_softmax import ShardedSoftmaxStep
from bigkge.training.steps.torch_gpu import UngroupedStep
from bigkge.training.trainer import Trainer
from tests.support.graphs import create_dataset, generate_random_triples
from tests.support.process_groups import run_on_ranks
from tests.support.steps import create_config_and_model

WORLD_SIZE = 3
TRIPLE_COUNT = 40
BASE_SETTINGS = {
    "loss": "full-softmax",
    "dim": 6,
    "slices": 2,
    "chunk": 16,
    "initial_norm": 1.0,
    "loop_weight": 0.5,
    "decay_fraction": 0.0,  # the rate decays between batches, whose size depends on the transport
}
CASES = {
    "complex": {"model": "complex", "n3": 0.05, "relation_weight": 0.5},
    "transh": {"model": "transh"},
    "ntn": {"model": "ntn"},
    # These have gradients that cancel exactly, whose rounding errors Adagrad would amplify.
    "pairre l1": {"model": "pairre", "distance": "l1", "temperature": 1.0, "optimizer": "sgd"},
    "lfm": {"model": "lfm", "optimizer": "sgd"},
}


@pytest.fixture(scope="module")
def dataset_paths(tmp_path_factory):
    """The small graph leaves some ranks with an empty shard."""
    graphs = {"large": generate_random_triples(3000, 4000, 5), "small": generate_random_triples(100, 50, 5)}
    return {name: create_dataset(tmp_path_factory.mktemp(name), train=triples).path for name, triples in graphs.items()}


def train_tables(context, dataset_path, settings, block_size=None):
    """Return the mean loss, and the changes of this rank's shard and of the relations."""
    config, model = create_config_and_model(**BASE_SETTINGS | settings)
    trainer = Trainer(context, Dataset(dataset_path), config, "exchange" if context.world_size > 1 else "shared")
    if context.world_size == 1:
        trainer.step = UngroupedStep(model, config)
    else:
        assert isinstance(trainer.step, ShardedSoftmaxStep)
        trainer.step.block_size = block_size or trainer.step.block_size
    trainer.initialize_tables()
    initial_entities, initial_relations = (values.clone() for values in trainer.get_embeddings())
    loss = trainer.train_range(range(TRIPLE_COUNT))
    entities, relations = trainer.get_embeddings()
    return loss, entities - initial_entities, relations - initial_relations


@pytest.mark.parametrize(("graph_name", "block_size"), [("large", None), ("large", 400), ("small", None)])
@pytest.mark.parametrize("case", CASES)
def test_several_ranks_match_one(dataset_paths, case, graph_name, block_size):
    path = dataset_paths[graph_name]
    expected_loss, expected_entity_changes, expected_relation_changes = train_tables(
        DistributedContext(), path, CASES[case]
    )
    losses, entity_changes, relation_changes = zip(
        *run_on_ranks(WORLD_SIZE, train_tables, path, CASES[case], block_size), strict=True
    )
    assert all(map(len, entity_changes)) == (graph_name == "large")
    assert losses == pytest.approx([expected_loss] * WORLD_SIZE, rel=1e-4)
    assert (torch.cat(entity_changes) - expected_entity_changes).norm() < 1e-4 * expected_entity_changes.norm()
    for changes in relation_changes:
        assert (changes - expected_relation_changes).norm() < 1e-4 * expected_relation_changes.norm()
