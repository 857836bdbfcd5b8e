"""Random initial values of the tables. They depend on the seed and the row, never on the world size."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bigkge.config.training_config import TrainingConfig
from bigkge.models.base import INVERSE_PREFIX, Model
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.parameter_server.transport import Transport
from bigkge.utils.partitioning import get_chunk_row_count, split_range, to_slice

ENTITY_SEED_KEY = 1
RELATION_SEED_KEY = 2


def initialize_entity_shard(transport: Transport, model: Model, config: TrainingConfig) -> None:
    """Give each entity of this rank a random direction and the norm `initial_norm`, and zero its optimizer state."""
    reset_entities(transport, model, config, reset_fraction=1.0)
    transport.shard.optimizer_state.zero_()


def reset_entities(transport: Transport, model: Model, config: TrainingConfig, reset_fraction: float) -> None:
    """Move this rank's entities toward their random initial values, which shrinks and perturbs them.

    entity = constrain((1 - reset_fraction) * entity + reset_fraction * random)
    """
    values = transport.shard.values

    def reset_chunk(rows: range) -> None:
        chunk = values[to_slice(rows, transport.shard_range.start), :, : config.dim]
        noise = _generate_unit_vectors((len(rows), 1, config.dim), [config.seed, ENTITY_SEED_KEY, rows.start])
        entities = noise.mul_(config.initial_norm)
        if reset_fraction < 1:
            entities = chunk.cpu().lerp(model.constrain_entities(entities), reset_fraction)
        chunk.copy_(model.constrain_entities(entities))

    chunks = split_range(transport.shard_range, get_chunk_row_count(transport.table_config.entity_count))
    list(transport.context.map_on_threads(reset_chunk, chunks))


def create_initial_relations(model: Model, config: TrainingConfig, relation_count: int) -> EmbeddingTable:
    """Return the initial relation table, in which the rows of the shared parameters follow the relations."""
    row_count = model.count_table_rows(relation_count)
    shape = (row_count, model.vectors_per_relation, config.dim)
    noise_by_name = model.unpack_table(_generate_unit_vectors(shape, [config.seed, RELATION_SEED_KEY]))
    parameters = {
        name: model.initialize_parameter(name.removeprefix(INVERSE_PREFIX), noise, config.initial_norm)
        for name, noise in noise_by_name.items()
    }
    if config.identity_start:
        parameters = {name: model.move_to_identity(value) for name, value in parameters.items()}
    values = model.pack_table(parameters, relation_count)
    first_shared_row = row_count - model.shared_row_count
    relation_values = model.constrain_relations(values[:first_shared_row])

    table = EmbeddingTable.allocate(
        row_count, model.vectors_per_relation, config.dim, torch.zeros, config.has_elementwise_state
    )
    table.values[..., : config.dim] = torch.cat([relation_values, values[first_shared_row:]])
    return table


def _generate_unit_vectors(shape: tuple[int, ...], seed_sequence: list[int]) -> Tensor:
    uniform = np.random.default_rng(seed_sequence).random(shape, np.float32)
    return normalize(torch.from_numpy(uniform).sub_(0.5), dim=-1)
