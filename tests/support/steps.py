"""Random tables and batches, and the comparison of a fused step with the autograd step."""

import math

import torch

from bigkge.kernels.config import get_padded_dim
from bigkge.models.registry import create_model
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.training.defaults import resolve_config
from bigkge.training.steps.autograd import AutogradStep
from bigkge.training.steps.selection import create_kernel_config
from bigkge.utils.partitioning import ceil_div


def create_config_and_model(**settings):
    """`settings` are given by their public names."""
    config = resolve_config({"rate": 0.02} | settings, 1000, 10_000)
    return config, create_model(config)


def create_random_table(row_count, vectors_per_row, dim, constrain, has_elementwise_state=False):
    """The vectors have norms on both sides of 1, so that the norm penalty applies to some of them."""
    noise = torch.randn(row_count, vectors_per_row, dim)
    norms = 0.6 + 0.8 * torch.rand(row_count, vectors_per_row, 1)
    values = torch.zeros(row_count, vectors_per_row, get_padded_dim(dim))
    values[..., :dim] = noise * norms / dim**0.5
    optimizer_state = torch.rand(row_count, vectors_per_row) * 0.05 + 0.01
    if has_elementwise_state:
        optimizer_state = torch.rand_like(values) * 0.05 + 0.01
    return EmbeddingTable(constrain(values), optimizer_state)


def create_random_tables(config, model, entity_count, relation_count):
    elementwise = config.has_elementwise_state
    row_count = model.count_table_rows(relation_count)
    entities = create_random_table(entity_count, 1, config.dim, model.constrain_entities, elementwise)
    constrain = torch.clone if model.shared_parameters else model.constrain_relations
    return entities, create_random_table(row_count, model.vectors_per_relation, config.dim, constrain, elementwise)


def create_random_batch(config, triple_count, entity_count, relation_count):
    """The self-loop weights are 0, 1 or 2 times the config's."""
    chunk_size, negative_count = config.get_negative_sharing(entity_count)
    id_count = 2 * triple_count + ceil_div(triple_count, chunk_size) * negative_count
    return TrainingBatch(
        position=0,
        entity_ids=torch.randint(entity_count, (id_count,), dtype=torch.int32),
        directions=torch.randint(2, (triple_count,)) * 2.0 - 1,
        self_loop_weights=config.self_loop_weight * torch.randint(3, (triple_count,)).float(),
        relation_ids=torch.randint(relation_count, (triple_count,), dtype=torch.int32),
    )


def copy_table(table, device_or_dtype):
    return EmbeddingTable(
        table.values.to(device_or_dtype, copy=True), table.optimizer_state.to(device_or_dtype, copy=True)
    )


def assert_step_matches_autograd(
    step, config, model, batch, entity_count, relation_count, device="cpu", tolerance=2e-5, reference_class=AutogradStep
):
    """Run `step` in float32 and the autograd step in float64, from the same random tables.

    The triples get the weights 0, 0.5, 1 and 1.5.
    """
    entities, relations = create_random_tables(config, model, entity_count, relation_count)
    if not model.relation_parameters:
        relations.values.zero_()
    batch = batch._replace(weights=torch.randperm(len(batch.directions)) % 4 / 2)
    actual_entities = copy_table(entities, device)
    actual_relations = copy_table(relations, device)
    expected_entities = copy_table(entities, torch.float64)
    expected_relations = copy_table(relations, torch.float64)

    actual_loss = float(step(actual_entities, actual_relations, batch.to_device(device)))
    expected_loss = float(reference_class(model, config)(expected_entities, expected_relations, batch))

    # The comparison is meaningful only if the update is much larger than the tolerance.
    assert (expected_entities.values - entities.values).abs().max() > 20 * tolerance
    relations_changed = (expected_relations.values - relations.values).abs().max() > 20 * tolerance
    assert relations_changed == bool(model.relation_parameters)

    assert abs(actual_loss - expected_loss) <= 10 * tolerance * expected_loss
    for actual, expected in [(actual_entities, expected_entities), (actual_relations, expected_relations)]:
        torch.testing.assert_close(actual.values.cpu().double(), expected.values, atol=tolerance, rtol=0)
        torch.testing.assert_close(
            actual.optimizer_state.cpu().double(), expected.optimizer_state, atol=tolerance, rtol=10 * tolerance
        )
        assert not actual.values[..., config.dim :].any()


def assert_constant_weights_are_exact(step, config, model, batch, entity_count, relation_count, device="cpu"):
    """Weights of 1 give the unweighted result bit for bit. Weights of 0 change nothing, even with no Adagrad state."""
    initial_tables = create_random_tables(config, model, entity_count, relation_count)
    for table in initial_tables:
        table.optimizer_state.zero_()

    def train_with_weights(weights):
        tables = [copy_table(table, device) for table in initial_tables]
        loss = step(*tables, batch._replace(weights=weights).to_device(device))
        return float(loss), [(table.values.cpu(), table.optimizer_state.cpu()) for table in tables]

    unit_weights = torch.ones_like(batch.directions)
    torch.testing.assert_close(train_with_weights(unit_weights), train_with_weights(None), atol=0, rtol=0)
    unchanged_tables = [(table.values, table.optimizer_state) for table in initial_tables]
    # Renormalizing a unit vector can change its last bit.
    torch.testing.assert_close(train_with_weights(0 * unit_weights), (0.0, unchanged_tables), atol=1e-6, rtol=0)


def assert_zero_weight_self_loop_is_ignored(create_step, device="cpu"):
    """`create_step(kernel_config, config)` returns the step to test.

    The self-loop has distance 0, and the 17 candidates all have the same large distance. If the softmax subtracted the
    self-loop's logit, all their exponentials would underflow.
    """
    config, model = create_config_and_model(model="transe", dim=16, chunk=1, negatives=16, loop_weight=0.0)
    entities = EmbeddingTable(100 * torch.eye(3, 16, device=device)[:, None], torch.zeros(3, 1, device=device))
    relations = EmbeddingTable(torch.zeros(1, 1, 16, device=device), torch.zeros(1, 1, device=device))
    batch = TrainingBatch(
        position=0,
        entity_ids=torch.tensor([0, 1] + [2] * 16, dtype=torch.int32),
        relation_ids=torch.zeros(1, dtype=torch.int32),
        directions=torch.ones(1),
        self_loop_weights=torch.zeros(1),
    )
    step = create_step(create_kernel_config(model, config), config)
    loss = step(entities, relations, batch.to_device(device))
    assert abs(float(loss) - math.log(17)) < 1e-3
    assert entities.values.isfinite().all()
