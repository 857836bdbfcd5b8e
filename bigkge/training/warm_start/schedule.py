"""The config of a run that starts from a model: that model's settings, with a short schedule. See docs/extending.md."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from bigkge.config.training_config import ConfigOverrides, TrainingConfig, create_config
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.redundancy import estimate_redundancy
from bigkge.training.defaults import MIN_REDUNDANCY, resolve_dataset_config
from bigkge.training.state import ColdSchedule
from bigkge.training.warm_start.stored_model import StoredModel

LAYOUT_SETTINGS = ("model", "dim", "slices", "reciprocal")  # these determine the shapes of the tables
SCORE_SETTINGS = (*LAYOUT_SETTINGS, "distance", "unit_entities")
MIN_EPOCH_FRACTION = 1 / 6
EPOCHS_PER_ADDED_FRACTION = 2  # a graph that is half new gets the complete schedule
# With a lower factor the entities do not regain their norm after the reset, and a chain of runs loses quality.
RATE_FACTOR_BY_OPTIMIZER = {"adagrad": 7.0, "elementwise-adagrad": 2.0}
MAX_RAISED_RATE = 0.5  # the factors are for a low cold rate; a redundant graph's is high already
MAX_RESET_FRACTION = 0.7
MAX_UNIT_RESET_FRACTION = 0.4  # unit entities cannot shrink, so their reset is all noise
MAX_REDUNDANT_RESET_FRACTION = 0.3  # such a graph is predicted from memorized triples, which a short run cannot relearn


class WarmStartPlan(NamedTuple):
    """reset_fraction: the weight of the random values in each entity's initial value. See `reset_entities`."""

    config: TrainingConfig
    cold_schedule: ColdSchedule
    keeps_optimizer_state: bool
    reset_fraction: float


def require_same_layout(stored_settings: ConfigOverrides, overrides: ConfigOverrides, origin: object) -> None:
    """Raise InputError if `overrides` contradict one of LAYOUT_SETTINGS that `origin` has in `stored_settings`."""
    for name in LAYOUT_SETTINGS:
        if name in overrides and name in stored_settings and overrides[name] != stored_settings[name]:
            raise InputError(
                f"--init {origin} has {name} {stored_settings[name]}, but {name} {overrides[name]} was requested: "
                f"omit --{name}, or train without --init"
            )


def plan_warm_start(
    context: DistributedContext,
    stored: StoredModel,
    dataset: Dataset,
    overrides: ConfigOverrides,
    added_degree_fraction: float,
) -> WarmStartPlan:
    """Plan the training of `dataset` from `stored`. `overrides` take precedence. Every rank must call this."""
    if _can_inherit_settings(stored, dataset, overrides):
        base_config = stored.config
        cold_schedule = stored.cold_schedule
        keeps_state = stored.relation_state is not None and base_config.optimizer != "sgd"
    else:
        score_settings = {name: stored.config.to_dict()[name] for name in SCORE_SETTINGS}
        base_config = resolve_dataset_config(score_settings | overrides, dataset)
        cold_schedule = ColdSchedule(base_config.epochs, base_config.learning_rate)
        keeps_state = False

    state_epochs = 0
    rate_factor = 1.0
    if keeps_state:  # Adagrad's sums grow with the epochs, and its steps shrink with their square root
        state_epochs = cold_schedule.inherited_state_epochs + base_config.epochs
        max_factor = max(1, MAX_RAISED_RATE / cold_schedule.learning_rate)
        rate_factor = min(max_factor, RATE_FACTOR_BY_OPTIMIZER[base_config.optimizer])
        rate_factor *= math.sqrt(state_epochs / cold_schedule.epochs)
    learning_rate = float(f"{rate_factor * cold_schedule.learning_rate:.3g}")
    epoch_fraction = min(1, max(MIN_EPOCH_FRACTION, EPOCHS_PER_ADDED_FRACTION * added_degree_fraction))
    epochs = math.ceil(epoch_fraction * cold_schedule.epochs)
    schedule = {
        "epochs": epochs,
        "rate": learning_rate,
        "decay_fraction": 1.0,
        "patience": 0,  # the rate must decay before validation says anything about the final model
    }
    config = create_config(base_config.to_dict() | schedule | overrides)

    # Less training than planned would not recover from a complete reset.
    training_fraction = min(1, config.epochs * config.learning_rate / (epochs * learning_rate))
    reset_fraction = 0.0
    if stored.fingerprint != dataset.fingerprint:
        reset_fraction = training_fraction * context.run_on_rank_zero(lambda: _get_max_reset_fraction(config, dataset))
    return WarmStartPlan(
        config, replace(cold_schedule, inherited_state_epochs=state_epochs), keeps_state, reset_fraction
    )


def _get_max_reset_fraction(config: TrainingConfig, dataset: Dataset) -> float:
    if estimate_redundancy(dataset) >= MIN_REDUNDANCY:
        return MAX_REDUNDANT_RESET_FRACTION
    return MAX_UNIT_RESET_FRACTION if config.unit_entities else MAX_RESET_FRACTION


def _can_inherit_settings(stored: StoredModel, dataset: Dataset, overrides: ConfigOverrides) -> bool:
    """The stored settings suit only their loss and optimizer, and a small graph's full softmax no larger graph."""
    config = stored.config
    is_outgrown = stored.entity_count <= config.negative_count < dataset.entity_count
    if config.loss == "full-softmax" and is_outgrown and "loss" not in overrides:
        return False
    stored_settings = config.to_dict()
    return all(overrides.get(name) in (None, stored_settings[name]) for name in ("loss", "optimizer"))
