import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bigkge.config.overrides import validate_overrides
from bigkge.distributed.context import DistributedContext
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.graph.preparation import prepare
from bigkge.models.registry import create_model
from bigkge.training.defaults import resolve_config, resolve_dataset_config
from bigkge.training.initialization import create_initial_relations
from bigkge.training.trainer import Trainer
from tools import synth_graph


@pytest.mark.parametrize(
    ("entity_count", "triple_count", "expected"),
    [
        (144, 598, (64, 64, 250, 0.03)),
        (135, 5216, (64, 64, 32, 0.07)),
        (14_541, 272_115, (256, 256, 46, 0.034)),
        (40_943, 86_835, (256, 256, 80, 0.03)),
        (538_532, 1_919_355, (128, 64, 80, 0.03)),
        (5_385_322, 19_193_556, (64, 32, 80, 0.03)),
        (50_000, 5_000_000, (128, 128, 20, 0.1)),
    ],
)
def test_defaults_match_the_documented_configs(entity_count, triple_count, expected):
    config = resolve_config({}, entity_count, triple_count)
    assert (config.model, config.loss) == ("transh", "softmax")
    assert (config.dim, config.negative_count, config.epochs, config.learning_rate) == expected


@pytest.mark.parametrize(
    ("overrides", "redundancy", "expected"),
    [
        ({}, 0.56, (0.35, 1.0)),
        ({}, 0.35, (0.03, 0.0)),
        ({"rate": 0.05}, 0.56, (0.05, 0.0)),
        ({"optimizer": "sgd"}, 0.56, (0.03, 0.0)),
        ({"loss": "margin"}, 0.56, (0.01, 0.0)),
    ],
)
def test_redundant_graph_gets_a_high_decaying_rate(overrides, redundancy, expected):
    config = resolve_config(overrides, 123_182, 1_079_040, 37, redundancy)
    assert (config.learning_rate, config.decay_fraction) == expected


@given(st.integers(1, 2**31 - 1), st.integers(1, 2**40), st.sampled_from(["softmax", "sigmoid", "margin"]))
def test_defaults_are_valid_and_independent_of_epochs(entity_count, triple_count, loss):
    settings = resolve_config({"loss": loss}, entity_count, triple_count).to_dict()
    assert validate_overrides(settings, "defaults") == settings
    config_with_epochs = resolve_config({"loss": loss, "epochs": 7}, entity_count, triple_count)
    assert config_with_epochs.to_dict() == settings | {"epochs": 7}


@given(
    st.sampled_from(["complex", "distmult", "rotate", "pairre"]),
    st.sampled_from([{}, {"loss": "sigmoid"}, {"loss": "margin"}, {"negatives": 64}]),
    st.integers(1, 2**31 - 1),
    st.integers(1, 2**40),
    st.integers(1, 2**20),
    st.floats(0, 1),
)
def test_comparator_defaults_are_valid(model, overrides, entity_count, triple_count, relation_count, redundancy):
    config = resolve_config({"model": model} | overrides, entity_count, triple_count, relation_count, redundancy)
    assert validate_overrides(config.to_dict(), "defaults") == config.to_dict()
    assert config.to_dict().items() >= overrides.items()
    assert config.reciprocal == (config.loss != "margin" and model != "pairre")
    assert (config.loss == "full-softmax") == (not overrides and entity_count <= config.negative_count)


@pytest.mark.parametrize(
    ("graph_statistics", "expected"),
    [
        pytest.param((14_541, 272_115, 237, 0.378), (0.052, 2.0), id="FB15k-237"),
        pytest.param((14_951, 483_142, 1345, 0.823), (0.0016, 0.0), id="FB15k"),
        pytest.param((40_943, 86_835, 11, 0.346), (0.1, 0.0), id="WN18RR"),
        pytest.param((40_943, 141_442, 18, 0.931), (0.048, 0.0), id="WN18"),
    ],
)
def test_complex_regularization_depends_on_density_and_redundancy(graph_statistics, expected):
    settings = resolve_config({"model": "complex"}, *graph_statistics).to_dict()
    assert (settings["n3"], settings.get("relation_weight", 0.0)) == expected


@pytest.fixture(scope="module")
def sparse_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sparse")
    synth_graph.main([str(directory / "source"), "--entities=20000", "--relations=200", "--triples=72000"])
    return prepare(directory / "source", directory / "dataset")


def test_complex_generalizes_on_a_sparse_graph_only_from_the_identity(sparse_dataset):
    def compute_mean_rank(**overrides):
        settings = {"model": "complex", "dim": 64, "negatives": 128, "epochs": 12} | overrides
        context = DistributedContext()
        trainer = Trainer(context, sparse_dataset, resolve_dataset_config(settings, sparse_dataset))
        trainer.initialize_tables()
        trainer.train_range(range(trainer.total_triples))
        report = evaluate_link_prediction(context, trainer.get_embeddings(), trainer.model, sparse_dataset, "valid")
        return report["filtered"]["mr"]

    assert compute_mean_rank() < sparse_dataset.entity_count / 4 < compute_mean_rank(identity_start=False)


@pytest.mark.parametrize("model_name", ["complex", "distmult", "rotate", "pairre"])
def test_identity_start_scores_an_entity_highest_with_itself(model_name):
    config = resolve_config({"model": model_name, "dim": 32, "identity_start": True}, 100, 1000)
    model = create_model(config)
    relation = create_initial_relations(model, config, relation_count=1).values[0]
    torch.manual_seed(0)
    entities = torch.nn.functional.normalize(torch.randn(20, 32), dim=-1)
    assert model.score(entities[:, None], relation, entities).argmax(1).tolist() == list(range(20))
