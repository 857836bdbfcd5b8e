"""The GPU steps in plain torch: their results, on the CPU or a GPU, and that they never synchronize with the host."""

from itertools import cycle

import pytest
import torch

from bigkge.models.registry import MODELS
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.training.steps.autograd import AutogradStep
from bigkge.training.steps.selection import select_step
from bigkge.training.steps.torch_gpu import ConcurrentMarginStep, MatmulStep, UngroupedStep
from tests.support.gpus import DEVICES, GPU, simulate_gpu
from tests.support.steps import (
    assert_constant_weights_are_exact,
    assert_step_matches_autograd,
    copy_table,
    create_config_and_model,
    create_random_batch,
    create_random_tables,
)

ENTITY_COUNT = 70
RELATION_COUNT = 5
BASE_SETTINGS = {
    "dim": 20,
    "slices": 3,
    "chunk": 24,
    "batch": 24,
    "negatives": 48,
    "loss": "softmax",
    "distance": "l2",
    "optimizer": "adagrad",
    "temperature": 2.0,
    "reciprocal": False,
    "loop_weight": 0.5,
    "n3": 0.05,
    "relation_weight": 0.0,
    "degree_fraction": 0.0,
}
ELEMENTWISE = {"optimizer": "elementwise-adagrad"}
MATMUL_CASES = {
    "complex": ELEMENTWISE | {"model": "complex", "relation_weight": 0.7, "degree_fraction": 0.5},
    "complex over all entities": ELEMENTWISE | {"model": "complex", "loss": "full-softmax", "reciprocal": True},
    "distmult": {"model": "distmult", "loss": "sigmoid", "dim": 32, "loop_weight": 0.0},
    "rotate": ELEMENTWISE | {"model": "rotate", "negatives": 16},
    "pairre": {"model": "pairre", "degree_fraction": 0.5},
    "transh": {"model": "transh"},
    "transh over all entities": {"model": "transh", "loss": "full-softmax", "optimizer": "sgd"},
    "transh sigmoid": {"model": "transh", "loss": "sigmoid", "distance": "squared_l2"},
    "transe": {"model": "transe", "distance": "squared_l2", "unit_entities": True},
    "lfm": {"model": "lfm", "loss": "sigmoid"},
    "hadamard": {"model": "hadamard"},
    "rescal": {"model": "rescal"},
}


def create_case(settings, triple_count=60):
    config, model = create_config_and_model(**BASE_SETTINGS | settings)
    torch.manual_seed(0)
    batch = create_random_batch(config, triple_count, ENTITY_COUNT, RELATION_COUNT)
    relation_ids, directions = model.orient_queries(batch.relation_ids, batch.directions)
    row_ids = torch.arange(model.count_table_rows(RELATION_COUNT), dtype=torch.int32)
    candidate_ids, shared_ids = row_ids.tensor_split([len(row_ids) - model.shared_row_count])
    _, _, negative_ids = batch.split_entity_ids()
    batch = batch._replace(
        relation_ids=torch.cat([relation_ids, shared_ids, candidate_ids[: None if config.relation_weight else 0]]),
        directions=directions,
        negative_log_counts=torch.randn(len(negative_ids)) if config.corrects_sampling else None,
        rate_factor=0.8,
    )
    return config, model, batch


def compute_updates(step, tables, batch, device="cpu"):
    """Return the loss, and the change of each table's values."""
    copies = [copy_table(table, device) for table in tables]
    loss = float(step(*copies, batch.to_device(device)))
    return loss, [copy.values.cpu() - table.values for copy, table in zip(copies, tables, strict=True)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", MATMUL_CASES)
def test_float32_matmul_step_matches_autograd(case, device):
    config, model, batch = create_case(MATMUL_CASES[case])
    step = MatmulStep(model, config, torch.float32)
    assert_step_matches_autograd(
        step, config, model, batch, ENTITY_COUNT, RELATION_COUNT, device, 1e-4, reference_class=UngroupedStep
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", MATMUL_CASES)
def test_bfloat16_update_is_within_one_percent_of_float32(case, device):
    config, model, batch = create_case(MATMUL_CASES[case], triple_count=BASE_SETTINGS["chunk"])
    tables = create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)
    expected_loss, expected_updates = compute_updates(UngroupedStep(model, config), tables, batch)
    loss, updates = compute_updates(MatmulStep(model, config, torch.bfloat16), tables, batch, device)
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    for update, expected_update in zip(updates, expected_updates, strict=True):
        assert (update - expected_update).norm() < 0.01 * expected_update.norm()
    assert (updates[0] - expected_updates[0]).norm() > 1e-4 * expected_updates[0].norm()  # the operands were rounded


@pytest.mark.parametrize("model_name", ["transe", "transh"])
def test_bfloat16_distances_do_not_cancel_between_long_vectors(model_name):
    """The entities' norms are ten times their distances. Norms of unrounded vectors would be wrong by about 0.3."""
    config, model, batch = create_case({"model": model_name, "n3": 0.0}, triple_count=BASE_SETTINGS["chunk"])
    entities, relations = create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)
    entities.values[..., : config.dim] += 3.0
    expected_loss, (expected_update, _) = compute_updates(UngroupedStep(model, config), (entities, relations), batch)
    loss, (update, _) = compute_updates(MatmulStep(model, config, torch.bfloat16), (entities, relations), batch)
    assert loss == pytest.approx(expected_loss, rel=3e-3)
    assert (update - expected_update).norm() < 0.03 * expected_update.norm()


@pytest.mark.parametrize("case", ["complex", "transh", "transh sigmoid"])
def test_constant_weights_are_exact(case):
    config, model, batch = create_case(MATMUL_CASES[case])
    step = MatmulStep(model, config, torch.bfloat16)
    assert_constant_weights_are_exact(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT)


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_negatives_that_all_equal_the_target_are_excluded(loss):
    config, model, batch = create_case({"model": "transh", "loss": loss})
    anchor_ids, target_ids, negative_ids = batch.split_entity_ids()
    anchor_ids.fill_(1)
    target_ids.fill_(0)
    negative_ids.fill_(0)
    step = MatmulStep(model, config, torch.float32)
    assert_step_matches_autograd(step, config, model, batch, ENTITY_COUNT, RELATION_COUNT, tolerance=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["softmax", "margin"])
def test_concurrent_triples_without_common_rows_match_sequential_ones(loss, device):
    settings = {"model": "transh", "loss": loss, "batch": 1, "chunk": 5, "negatives": 16, "degree_fraction": 0.5}
    config, model, batch = create_case(settings, triple_count=38)
    entity_count = len(batch.entity_ids)
    relation_count = len(batch.relation_ids)
    batch = batch._replace(
        position=10**6,  # past the warm-up
        entity_ids=torch.randperm(entity_count, dtype=torch.int32),
        relation_ids=torch.randperm(relation_count, dtype=torch.int32),
    )
    if loss == "margin":
        step = ConcurrentMarginStep(model, config, entity_count=300)
    else:
        step = MatmulStep(model, config, torch.float32, max_chunk_count=3)
    assert len(step._split_batch(batch)) <= 4
    assert_step_matches_autograd(step, config, model, batch, entity_count, relation_count, device, 1e-4)


def test_concurrent_copies_of_a_triple_make_one_update():
    settings = {"model": "transe", "loss": "margin", "optimizer": "sgd", "batch": 1, "margin": 10.0}
    config, model, batch = create_case(settings, triple_count=1)
    repeated_batch = batch._replace(
        entity_ids=batch.entity_ids.repeat_interleave(50),
        relation_ids=batch.relation_ids.repeat(50),
        directions=batch.directions.repeat(50),
        weights=torch.arange(50.0) % 2,  # a triple without a gradient does not count in the mean
    )
    tables = create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)
    _, expected_updates = compute_updates(AutogradStep(model, config), tables, batch)
    _, updates = compute_updates(ConcurrentMarginStep(model, config, 10**6), tables, repeated_batch)
    assert expected_updates[1].abs().max() > 1e-3
    torch.testing.assert_close(updates, expected_updates)


def run_on_meta_device(step, config, model, batch):
    """A meta tensor has no values, so an operator raises if it would copy one to the host or derive a shape from it."""
    tables = create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)
    meta_tables = [EmbeddingTable(table.values.to("meta"), table.optimizer_state.to("meta")) for table in tables]
    return step(*meta_tables, batch._replace(weights=torch.ones_like(batch.directions)).to_device("meta"))


def list_synchronization_cases():
    """Every model with every loss. The optimizers and the other settings alternate."""
    optimizers = cycle(["adagrad", "elementwise-adagrad", "sgd"])
    variants = cycle([{}, {"negatives": 1024, "degree_fraction": 0.5}, {"distance": "l1"}, {"relation_weight": 1}, {}])
    return [
        {"model": model_name, "loss": loss, "optimizer": next(optimizers)} | next(variants)
        for model_name in MODELS
        for loss in ("softmax", "full-softmax", "sigmoid", "margin")
    ] + [{"model": "transh", "loss": "margin", "batch": 1, "n3": 0.0}]


SYNCHRONIZATION_CASES = list_synchronization_cases()


def format_test_id(settings):
    return "-".join(map(str, settings.values()))


@pytest.mark.parametrize("settings", SYNCHRONIZATION_CASES, ids=format_test_id)
def test_selected_step_needs_no_tensor_values_on_the_host(settings):
    config, model, batch = create_case(settings, triple_count=4)
    with simulate_gpu(has_triton=False):
        step = select_step(model, config, GPU, ENTITY_COUNT, RELATION_COUNT)
    assert run_on_meta_device(step, config, model, batch).is_meta


def test_meta_device_rejects_grouping_by_relation():
    config, model, batch = create_case({"model": "rescal"})
    with pytest.raises((RuntimeError, NotImplementedError), match="nonzero"):
        run_on_meta_device(AutogradStep(model, config), config, model, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SYNCHRONIZATION_CASES, ids=format_test_id)
def test_selected_step_does_not_synchronize_on_a_gpu(settings):
    config, model, batch = create_case(settings)
    with simulate_gpu(has_triton=False):
        step = select_step(model, config, GPU, ENTITY_COUNT, RELATION_COUNT)
    tables = [copy_table(table, GPU) for table in create_random_tables(config, model, ENTITY_COUNT, RELATION_COUNT)]
    batch = batch.to_device(GPU)
    step(*tables, batch)  # initializes the libraries
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(*tables, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
