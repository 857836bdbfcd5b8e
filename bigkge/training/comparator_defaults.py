"""Defaults for ComplEx, DistMult, RotatE and PairRE, from the graph's statistics. See docs/training.md."""

from math import log2
from typing import NamedTuple

from bigkge.config.training_config import ConfigOverrides
from bigkge.graph.dataset import Dataset
from bigkge.graph.redundancy import estimate_redundancy
from bigkge.kernels.config import ROTATION, TRILINEAR_TRANSFORMS

N3_TRANSFORMS = (*TRILINEAR_TRANSFORMS, ROTATION)  # PairRE's entities have norm 1, so N3 only shrinks its relations
MODEL_SIZES = [(512, 1024), (256, 1024), (256, 512), (128, 512), (128, 256)]  # dim and negatives, best first
WORK_BUDGET = 4e13  # triples * epochs * dim * (negatives + ROW_COST_IN_NEGATIVES)
ROW_COST_IN_NEGATIVES = 768  # a triple's own rows and its sampled gradients cost as much as scoring this many
MIN_EPOCHS = 20
SMALL_GRAPH_TRIPLE_COUNT = 50_000
MAX_PREDICTED_RELATIONS = 512
MIN_RELATION_WEIGHT = 0.2  # a smaller weight is not worth the cost of scoring the relations
MIN_DENSE_SHARE = 0.2
MIN_IDENTITY_START_ENTITY_COUNT = 10_000
MAX_IDENTITY_START_DENSITY = 8
MAX_IDENTITY_START_REDUNDANCY = 0.25
REDUNDANCY_RAMP = (0.4, 0.6)  # graphs without inverse or duplicate relations reach the lower bound too


class GraphStatistics(NamedTuple):
    entity_count: int
    triple_count: int
    relation_count: int
    redundancy: float  # see `estimate_redundancy`
    prefers_identity_start: bool  # see `needs_identity_start`

    @property
    def density(self) -> float:
        return self.triple_count / self.entity_count

    @property
    def effective_redundancy(self) -> float:
        lower, upper = REDUNDANCY_RAMP
        return self.redundancy * min(1, max(0, (self.redundancy - lower) / (upper - lower)))


def get_comparator_defaults(graph: GraphStatistics, overrides: ConfigOverrides, transform: int) -> ConfigOverrides:
    settings: ConfigOverrides = {
        "reciprocal": True,
        "optimizer": "elementwise-adagrad",
        "rate": 0.2,
        "decay_fraction": 1.0,
        "initial_norm": 0.1,
        "temperature": 1.0,
        "degree_fraction": 0.5,
        "gradient_samples": 16,
        "loop_weight": 1.0,
        "chunk": 128 if graph.triple_count < SMALL_GRAPH_TRIPLE_COUNT else 1024,
    }
    settings |= _select_size_and_epochs(graph)
    if graph.entity_count <= settings["negatives"] and not overrides.keys() & {"loss", "negatives"}:
        settings |= {"loss": "full-softmax", "loop_weight": 0.0}
    if transform in N3_TRANSFORMS:
        settings["n3"] = _select_n3_weight(graph)
    # Relation prediction pushes the relations apart, and so away from the identity.
    if transform in TRILINEAR_TRANSFORMS and not overrides.get("identity_start", graph.prefers_identity_start):
        settings["relation_weight"] = _select_relation_weight(graph)
    return settings


def needs_identity_start(dataset: Dataset) -> bool:
    """From random relations, a large, sparse graph without repeated pairs is only memorized."""
    density = dataset.count_triples("train") / dataset.entity_count
    if dataset.entity_count < MIN_IDENTITY_START_ENTITY_COUNT or density >= MAX_IDENTITY_START_DENSITY:
        return False
    return estimate_redundancy(dataset, use_valid_split=False) < MAX_IDENTITY_START_REDUNDANCY


def _select_size_and_epochs(graph: GraphStatistics) -> ConfigOverrides:
    """Take the best size within the budget. If even the smallest exceeds it, train fewer epochs."""
    is_small = graph.triple_count < SMALL_GRAPH_TRIPLE_COUNT
    epochs = 100 if is_small else min(100, max(40, round(100 / graph.density**0.5)))
    for dim, negative_count in MODEL_SIZES:
        affordable_epochs = int(WORK_BUDGET / (graph.triple_count * dim * (negative_count + ROW_COST_IN_NEGATIVES)))
        if affordable_epochs >= epochs:
            break
    return {"dim": dim, "negatives": negative_count, "epochs": max(MIN_EPOCHS, min(epochs, affordable_epochs))}


def _select_n3_weight(graph: GraphStatistics) -> float:
    """A sparse graph overfits most. In a dense, redundant one, memorizing a triple predicts its inverse."""
    dense_share = min(1, max(MIN_DENSE_SHARE, log2(graph.density / 4)))
    weight = 0.1 * min(1, (5 / graph.density) ** 0.5) / 50 ** (graph.effective_redundancy * dense_share)
    return float(f"{weight:.2g}")


def _select_relation_weight(graph: GraphStatistics) -> float:
    """Relation prediction helps where there are many relations, and a pair of entities determines its relation."""
    weight = round(2 * (1 - graph.effective_redundancy) ** 2 * min(1, graph.relation_count / 200), 1)
    return weight if weight >= MIN_RELATION_WEIGHT and graph.relation_count <= MAX_PREDICTED_RELATIONS else 0.0
