"""Defaults for the settings that the user does not give, from the graph's size and density. See docs/training.md."""

from typing import NamedTuple

from bigkge.config.training_config import ConfigOverrides, TrainingConfig, create_config
from bigkge.graph.dataset import Dataset
from bigkge.graph.redundancy import estimate_redundancy
from bigkge.kernels.config import NO_TRANSFORM, TRANSLATION_TRANSFORMS, TRILINEAR_TRANSFORMS
from bigkge.models.base import Model
from bigkge.models.registry import MODELS
from bigkge.training.comparator_defaults import (
    N3_TRANSFORMS,
    GraphStatistics,
    get_comparator_defaults,
    needs_identity_start,
)


class ModelSize(NamedTuple):
    dim: int
    negative_count: int


MODEL_SIZES = [  # in descending order of quality and cost
    ModelSize(256, 256),
    ModelSize(128, 256),
    ModelSize(128, 128),
    ModelSize(128, 64),
    ModelSize(64, 64),
    ModelSize(64, 32),
]
WORK_BUDGET = 2e12  # triples * epochs * dim * negatives; the first size within it is chosen
SMALL_GRAPH_ENTITY_COUNT = 2000  # a graph with fewer entities gains nothing from a larger size
SMALL_GRAPH_MODEL_SIZE = ModelSize(64, 64)
MIN_TOTAL_TRIPLES = 150_000  # triples * epochs
MAX_TINY_GRAPH_EPOCHS = 400
# Where most triples have an inverse or a duplicate, a translation model gains from memorizing the training triples.
MIN_REDUNDANCY = 0.5
REDUNDANT_GRAPH_DEFAULTS: ConfigOverrides = {"rate": 0.35, "decay_fraction": 1.0}

COMMON_DEFAULTS: ConfigOverrides = {
    "model": "transh",
    "seed": 0,
    "loss": "softmax",
    "unit_entities": False,
    "patience": 3,
    "slices": 1,
    "chunk": 128,
    "temperature": 4.0,
    "loop_weight": 0.0,
    "margin": 1.0,
    "penalty": 0.25,
    "epsilon": 0.001,
    "batch": 1,
}
SHARED_NEGATIVE_DEFAULTS: ConfigOverrides = {
    "distance": "l2",
    "sampling": "unif",
    "optimizer": "adagrad",
    "initial_norm": 0.01,
}
DEFAULTS_BY_LOSS: dict[str, ConfigOverrides] = {
    "softmax": SHARED_NEGATIVE_DEFAULTS,
    "full-softmax": SHARED_NEGATIVE_DEFAULTS,
    "sigmoid": SHARED_NEGATIVE_DEFAULTS | {"margin": 2.0},
    "margin": {"distance": "squared_l2", "sampling": "bern", "optimizer": "sgd", "initial_norm": 1.0, "rate": 0.01},
}
# A model's defaults for these were tuned for the softmax loss with Adagrad, and do not apply to the margin loss.
SOFTMAX_TUNED_SETTINGS = ("rate", "initial_norm", "loop_weight", "n3")


def resolve_dataset_config(overrides: ConfigOverrides, dataset: Dataset) -> TrainingConfig:
    """Return `resolve_config` for a dataset. This reads the training triples only if a default depends on them."""
    redundancy = estimate_redundancy(dataset) if _depends_on_redundancy(overrides) else 0.0
    model_class = MODELS[(COMMON_DEFAULTS | overrides)["model"]]
    has_identity = model_class.move_to_identity is not Model.move_to_identity
    prefers_identity = has_identity and "identity_start" not in overrides and needs_identity_start(dataset)
    counts = (dataset.entity_count, dataset.count_triples("train"), dataset.relation_count)
    return resolve_config(overrides, *counts, redundancy, prefers_identity)


def resolve_config(
    overrides: ConfigOverrides,
    entity_count: int,
    triple_count: int,
    relation_count: int = 1,
    redundancy: float = 0.0,
    prefers_identity_start: bool = False,
) -> TrainingConfig:
    """Complete `overrides` with the defaults of the model, the loss and the graph, in that order of precedence."""
    settings = COMMON_DEFAULTS | overrides
    model_class = MODELS[settings["model"]]
    loss = settings["loss"]

    if model_class.fused_transform in TRANSLATION_TRANSFORMS:
        is_redundant = redundancy >= MIN_REDUNDANCY and _depends_on_redundancy(overrides)
        model_defaults = dict(REDUNDANT_GRAPH_DEFAULTS) if is_redundant else {}
    elif model_class.fused_transform == NO_TRANSFORM or loss == "margin":
        model_defaults = get_autograd_defaults(triple_count)
    else:
        graph = GraphStatistics(entity_count, triple_count, relation_count, redundancy, prefers_identity_start)
        model_defaults = get_comparator_defaults(graph, overrides, model_class.fused_transform)
    model_defaults |= model_class.defaults
    if loss == "margin":
        model_defaults = {name: value for name, value in model_defaults.items() if name not in SOFTMAX_TUNED_SETTINGS}

    graph_defaults = get_graph_defaults(entity_count, triple_count) | {"identity_start": prefers_identity_start}
    return create_config(COMMON_DEFAULTS | graph_defaults | DEFAULTS_BY_LOSS[loss] | model_defaults | overrides)


def get_graph_defaults(entity_count: int, triple_count: int) -> ConfigOverrides:
    """A sparse graph gets more epochs and a lower learning rate, since an epoch has few updates for each entity."""
    density = triple_count / entity_count
    epochs = min(80, max(20, round(200 / density**0.5)))
    epochs = max(epochs, min(MAX_TINY_GRAPH_EPOCHS, MIN_TOTAL_TRIPLES // triple_count))
    learning_rate = round(min(0.1, max(0.03, density / 550)), 3)
    size = _select_model_size(entity_count, triple_count * epochs)
    return {"epochs": epochs, "dim": size.dim, "negatives": size.negative_count, "rate": learning_rate}


def get_autograd_defaults(triple_count: int) -> ConfigOverrides:
    """Return the defaults of the models whose transform runs in torch, where its cost may be quadratic in `dim`."""
    batch_size = 1024 if triple_count >= 100_000 else 128
    return {
        "dim": 64,
        "negatives": 128,
        "rate": 0.02,
        "chunk": batch_size,
        "batch": batch_size,
        "initial_norm": 0.03,
        "gradient_samples": 16,
    }


def _depends_on_redundancy(overrides: ConfigOverrides) -> bool:
    settings = COMMON_DEFAULTS | SHARED_NEGATIVE_DEFAULTS | overrides
    model_class = MODELS[settings["model"]]
    transform = model_class.fused_transform
    if transform in TRANSLATION_TRANSFORMS and model_class.relation_parameters:
        return (settings["loss"], settings["optimizer"]) == ("softmax", "adagrad") and "rate" not in overrides
    needs_relation_weight = transform in TRILINEAR_TRANSFORMS and "relation_weight" not in overrides
    return needs_relation_weight or (transform in N3_TRANSFORMS and "n3" not in overrides)


def _select_model_size(entity_count: int, total_triples: int) -> ModelSize:
    if entity_count < SMALL_GRAPH_ENTITY_COUNT:
        return SMALL_GRAPH_MODEL_SIZE
    for size in MODEL_SIZES:
        if total_triples * size.dim * size.negative_count <= WORK_BUDGET:
            return size
    return MODEL_SIZES[-1]
