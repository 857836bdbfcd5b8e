"""Rough costs in seconds of one CPU core. Work is scheduled by these, never by the clock, so runs are reproducible."""

from bigkge.config.training_config import TrainingConfig
from bigkge.kernels.config import COMPLEX_L1, DOT, L1, L2, SQUARED_L2, get_padded_dim
from bigkge.models.registry import create_model
from bigkge.training.steps.selection import has_fused_transform, has_translation_kernel

# The comparator's cost for each coordinate of a pair, by its distance.
SECONDS_PER_COORDINATE = {DOT: 0.015e-9, L2: 0.045e-9, SQUARED_L2: 0.045e-9, L1: 0.06e-9, COMPLEX_L1: 0.12e-9}


def estimate_seconds_per_triple(config: TrainingConfig, entity_count: int, relation_count: int) -> float:
    """Return the cost of training one triple."""
    model = create_model(config)
    _, negative_count = config.get_negative_sharing(entity_count)
    padded_dim = get_padded_dim(config.dim)
    if model.is_translational and config.loss == "margin":
        return 0.5e-9 * model.vectors_per_relation * (padded_dim + 32)
    if has_translation_kernel(model, config):
        distance_factor = 3 if config.distance == "l1" else 1
        return 0.045e-9 * model.vectors_per_relation * distance_factor * (padded_dim + 16) * (negative_count + 16)
    if config.loss == "margin" or not has_fused_transform(model, config):
        return 2e-6 + 1e-9 * config.dim * (negative_count + config.dim // 4)

    candidate_count = negative_count + (model.count_table_rows(relation_count) if config.relation_weight else 0)
    forward_seconds = SECONDS_PER_COORDINATE[model.kernel_distance] * model.vectors_per_relation * padded_dim + 0.7e-9
    backward_pair_count = (config.gradient_sample_count or negative_count) * (2 if config.relation_weight else 1)
    return candidate_count * forward_seconds + padded_dim * (0.25e-9 * backward_pair_count + 6e-9)


def estimate_checkpoint_seconds(config: TrainingConfig, entity_count: int) -> float:
    """Return the cost of saving one checkpoint."""
    return 0.3 + entity_count * (1e-6 + 1e-8 * get_padded_dim(config.dim))
