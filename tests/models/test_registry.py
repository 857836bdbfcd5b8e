"""A user's own models: registration, entry points, and subclasses of the built-in models."""

import sys
from typing import ClassVar

import pytest
import torch

import bigkge
from bigkge import InputError, Model, Query, register_model
from bigkge.kernels.config import NO_TRANSFORM
from bigkge.models.complex import ComplEx
from bigkge.models.distmult import DistMult
from bigkge.models.registry import MODELS, create_model
from bigkge.models.transe import TransE
from bigkge.train import main as run_train_command
from bigkge.training.defaults import resolve_config
from bigkge.training.steps.autograd import AutogradStep
from bigkge.training.steps.comparator import TorchTransformStep
from bigkge.training.steps.selection import select_step
from tests.support.model_registration import install_entry_points, isolate_registry

DIM = 20


class ScoreOnly(Model):
    relation_parameters: ClassVar = {"weight": "dim"}

    def score(self, head, relation, tail):
        return (head.tanh() * relation[..., 0, :] * tail).sum(-1)


class ScaledTranslation(TransE):
    def transform_query(self, anchor, relation, direction):
        return Query(anchor + 2 * direction * relation[..., 0, :])


class DoubledScore(DistMult):
    def score(self, head, relation, tail):
        return 2 * super().score(head, relation, tail)


class BiasedComparison(DistMult):
    def compare(self, query, candidate):
        return super().compare(query, candidate) + candidate[..., 0]


class NonNegativeEntities(DistMult):
    def constrain_entities(self, entities):
        return entities.relu()


class NonNegativeRelations(DistMult):
    def constrain_relations(self, relations):
        return relations.relu()


@pytest.fixture(autouse=True)
def registry():
    with isolate_registry():
        yield


def create_subclass(base, **attributes):
    return type("Custom", (base,), attributes)


def create_registered_model(model_class):
    """Return the registered model, and the step that trains it on the CPU."""
    register_model("custom", model_class)
    config = resolve_config({"model": "custom", "dim": DIM}, 100, 1000)
    model = create_model(config)
    return model, select_step(model, config, torch.device("cpu"), 100, 5)


@pytest.mark.parametrize(
    ("model_class", "step_class", "compute_expected_scores"),
    [
        (ScoreOnly, AutogradStep, lambda h, r, t: (h.tanh() * r * t).sum(-1)),
        (ScaledTranslation, TorchTransformStep, lambda h, r, t: -(h + 2 * r - t).norm(dim=-1)),
        (DoubledScore, AutogradStep, lambda h, r, t: 2 * (h * r * t).sum(-1)),
        (BiasedComparison, AutogradStep, lambda h, r, t: (h * r * t).sum(-1) + t[..., 0]),
        (NonNegativeRelations, TorchTransformStep, lambda h, r, t: (h * r * t).sum(-1)),
    ],
)
def test_overridden_methods_take_effect(model_class, step_class, compute_expected_scores):
    model, step = create_registered_model(model_class)
    assert model.fused_transform == NO_TRANSFORM
    assert type(step) is step_class

    heads, vectors, tails = torch.randn(3, 5, DIM, generator=torch.Generator().manual_seed(0))
    relations = vectors[:, None]
    expected_scores = compute_expected_scores(heads, vectors, tails)
    torch.testing.assert_close(model.score(heads, relations, tails), expected_scores)
    torch.testing.assert_close(model.score_target(tails, relations, -1, heads), expected_scores)
    relation_scores = model.score_relations(heads[:, None], relations, tails[:, None])
    torch.testing.assert_close(relation_scores.diagonal(), expected_scores)


def test_subclass_with_other_defaults_keeps_the_fused_transform():
    register_model("custom", create_subclass(ComplEx, defaults={"rate": 0.5}))
    assert MODELS["custom"].fused_transform == ComplEx.fused_transform
    assert resolve_config({"model": "custom"}, 100, 1000).learning_rate == 0.5


def test_entity_constraint_holds_after_training():
    register_model("custom", NonNegativeEntities)
    model = bigkge.fit("example", model="custom", dim=DIM, epochs=2, loss="margin", evaluate=False)
    embedding = model.embedding("Oslo")
    assert embedding.min() == 0 < embedding.max()


@pytest.mark.parametrize(
    ("name", "model_class", "message"),
    [
        ("transe", ScoreOnly, "'transe' is built in"),
        ("auto", ScoreOnly, "'auto' is built in"),
        ("my model", ScoreOnly, "name is 'my model'"),
        ("custom", dict, "subclass of bigkge.Model"),
        ("custom", ScoreOnly("l2", DIM), "subclass of bigkge.Model"),
        ("custom", Model, "must implement transform_query or score"),
        ("custom", create_subclass(DistMult, comparator="cosine"), "comparator is 'cosine'"),
        ("custom", create_subclass(DistMult, comparator=None), "comparator must be"),
        ("custom", create_subclass(ScoreOnly, defaults={"speed": 1}), "unknown setting 'speed'"),
        ("custom", create_subclass(ScoreOnly, defaults={"model": "transe"}), "must not contain 'model'"),
        ("custom", create_subclass(ScoreOnly, relation_parameters={"state": "dim"}), "parameter 'state'"),
        ("custom", create_subclass(ScoreOnly, shared_parameters={"weight": "dim"}), "parameter 'weight'"),
        ("custom", create_subclass(ScoreOnly, score=lambda self, h, r, t: h * t), "scores of shape"),
        (
            "custom",
            create_subclass(TransE, transform_query=lambda self, anchor, r, direction: Query(anchor + r[..., 0, :])),
            "different scores for direction 1 and -1",
        ),
    ],
)
def test_invalid_registration_changes_nothing(name, model_class, message):
    original_models = dict(MODELS)
    with pytest.raises(InputError, match=message):
        register_model(name, model_class)
    assert original_models == MODELS


def test_unknown_model_lists_the_known_ones(tmp_path, monkeypatch):
    install_entry_points(monkeypatch, tmp_path / "package", {"bigkge.models": {"installed": "absent_module:Model"}})
    register_model("registered", ScoreOnly)
    pattern = "'absent'.*transh.*installed.*registered.*auto"
    with pytest.raises(InputError, match=pattern):
        run_train_command(["--out", str(tmp_path / "run"), "--model", "absent"])
    with pytest.raises(InputError, match=pattern):
        bigkge.fit("example", model="absent")
    with pytest.raises(InputError, match="'installed' cannot be loaded from absent_module:Model"):
        bigkge.fit("example", model="installed")


def test_conflicting_entry_points_are_rejected(tmp_path, monkeypatch):
    for package in ("first", "second"):
        install_entry_points(monkeypatch, tmp_path / package, {"bigkge.models": {"custom": f"{package}:Model"}})
    with pytest.raises(InputError, match="first:Model, second:Model"):
        MODELS["custom"]


def test_export_needs_its_model_only_for_scoring(tmp_path, monkeypatch):
    name = "importable_module"
    package_directory = tmp_path / "package"
    package_directory.mkdir()
    (package_directory / f"{name}.py").touch()
    monkeypatch.syspath_prepend(package_directory)
    triple = ("Oslo", "capital_of", "Norway")
    with isolate_registry():
        register_model(name, ScoreOnly)
        trained_model = bigkge.fit("example", tmp_path / "run", model=name, dim=DIM, epochs=10)
        expected_score = trained_model.score(*triple)
        assert expected_score > trained_model.score("Oslo", "capital_of", "Peru")

    model = bigkge.load(tmp_path / "run" / "embeddings.zarr")
    assert model.embedding("Oslo").tolist() == trained_model.embedding("Oslo").tolist()
    assert len(model.neighbours("Oslo", top=3)) == 3
    with pytest.raises(InputError, match=f"the model '{name}' is not available"):
        model.score(*triple)

    install_entry_points(monkeypatch, package_directory, {"bigkge.models": {name: f"{__name__}:ScoreOnly"}})
    assert model.score(*triple) == expected_score
    assert name not in sys.modules
