import gc
from math import sqrt

import pytest
import torch

from bigkge.distributed.context import CPU, DistributedContext
from bigkge.errors import InputError
from bigkge.kernels.config import get_padded_dim
from bigkge.parameter_server.all_to_all import AllToAllTransport
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.planner import create_transport
from bigkge.parameter_server.sharded_table import CURVATURE_BY_OPTIMIZER, MIN_TOTAL_DAMPING
from bigkge.parameter_server.transport import TableConfig
from tests.support.process_groups import WORLD_SIZES, run_on_ranks

DIM = 20
ENTITY_COUNT = 600
LEARNING_RATE = 0.01
MAX_VALUE = 0.3


def create_table_config(entity_count=ENTITY_COUNT, optimizer="adagrad", constrain_entities=None):
    """Relation 0 is frequent, and relation 1 is rare."""
    return TableConfig(
        entity_count=entity_count,
        triples_per_epoch=501,
        relation_triple_counts=torch.tensor([500, 1]),
        vectors_per_relation=1,
        dim=DIM,
        chunk_size=1,
        ids_per_chunk=3,
        micro_batch_size=100,
        constrain_entities=constrain_entities,
        constrain_relations=lambda values: values,
        optimizer=optimizer,
        learning_rate=LEARNING_RATE,
        read_degrees=lambda: torch.ones(entity_count),
    )


def create_batch(entity_ids, relation_ids):
    return TrainingBatch(
        position=0,
        entity_ids=torch.tensor(entity_ids, dtype=torch.int32),
        relation_ids=torch.tensor(relation_ids, dtype=torch.int32),
        directions=torch.ones(len(relation_ids)),
        self_loop_weights=torch.zeros(0),
    )


def run_exchange_step(context, optimizer, constrain_entities=None):
    """Every rank updates the first entity and relation. Only rank 0 updates the last entity."""
    table_config = create_table_config(optimizer=optimizer, constrain_entities=constrain_entities)
    transport = create_transport(context, table_config, "exchange", step_size=1)

    def run_step(entity_table, relation_table, batch):
        entity_ids = batch.entity_ids if context.rank == 0 else batch.entity_ids[:1]
        for table, ids in ((entity_table, entity_ids), (relation_table, batch.relation_ids)):
            table.values[ids, :, :DIM] += 0.25 * (context.rank + 1)
            if optimizer == "adagrad":
                table.optimizer_state[ids] += context.rank + 1
        return 0.0

    def sample_batches(positions, max_batch_size):
        return [create_batch([0, ENTITY_COUNT - 1], [0])]

    transport.train(range(context.world_size), sample_batches, run_step)
    return transport.shard, transport.gather_relations()


def compute_merged_value(world_size, in_place_rank=-1):
    """An entity's owner updates it in place. All other deltas are rescaled to the merged state, and damped."""
    state_deltas = range(1, world_size + 1)
    merged_state = sum(state_deltas)
    stiffness = CURVATURE_BY_OPTIMIZER["adagrad"] * LEARNING_RATE
    value = 0.25 * (in_place_rank + 1)
    for state_delta in set(state_deltas) - {in_place_rank + 1}:
        contraction = stiffness * (merged_state - state_delta) / sqrt(merged_state)
        min_damping = MIN_TOTAL_DAMPING / world_size
        damping = min_damping + (1 - min_damping) / (1 + contraction)
        value += 0.25 * state_delta * sqrt(state_delta / merged_state) * damping
    return value


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_concurrent_deltas_are_rescaled_and_damped_and_a_single_delta_is_not(world_size):
    shards, relation_tables = zip(*run_on_ranks(world_size, run_exchange_step, "adagrad"), strict=True)
    entity_owner = next(rank for rank, shard in enumerate(shards) if len(shard.values))
    values = torch.cat([shard.values[:, 0, 0] for shard in shards])
    states = torch.cat([shard.optimizer_state[:, 0] for shard in shards])
    assert values[0] == pytest.approx(compute_merged_value(world_size, entity_owner))
    assert values[1:].tolist() == pytest.approx([0] * (ENTITY_COUNT - 2) + [0.25])
    assert states[[0, -1]].tolist() == [sum(range(world_size + 1)), 1]
    for table in relation_tables:
        assert table.values[:, 0, 0].tolist() == pytest.approx([compute_merged_value(world_size), 0])


def test_sgd_deltas_of_rows_that_a_rank_uses_once_are_summed():
    shard, _ = run_on_ranks(3, run_exchange_step, "sgd")[0]
    assert shard.values[0, 0, 0] == 0.25 * (1 + 2 + 3)
    assert not shard.optimizer_state.any()


def clamp_values(values):
    return values.clamp(max=MAX_VALUE)


def test_merged_rows_are_constrained():
    shard, _ = run_on_ranks(3, run_exchange_step, "sgd", clamp_values)[0]
    assert shard.values[0, 0, :DIM].tolist() == pytest.approx([MAX_VALUE] * DIM)


def add_to_every_entity(context, all_rows_remote):
    """Train three steps, each of which uses more rows than the cache was allocated for."""
    transport = AllToAllTransport(context, create_table_config(optimizer="sgd"), CPU, 1, all_rows_remote)
    transport.shard.values[:, 0, 0] = 1
    context.reset_traffic()

    def run_step(entity_table, relation_table, batch):
        entity_table.values[batch.entity_ids, 0, 0] += 0.5
        return 0.0

    def sample_batches(positions, max_batch_size):
        if context.rank:
            return []
        return [create_batch(range(ENTITY_COUNT), [0] * (ENTITY_COUNT // 2))]

    transport.train(range(3 * context.world_size), sample_batches, run_step)
    return transport.shard.values[:, 0, 0], context.sent_byte_count


@pytest.mark.parametrize(("world_size", "all_rows_remote"), [(1, True), (2, False), (2, True)])
def test_overlapping_steps_lose_no_update_and_send_only_remote_rows(world_size, all_rows_remote):
    values, byte_counts = zip(*run_on_ranks(world_size, add_to_every_entity, all_rows_remote), strict=True)
    assert torch.cat(values).tolist() == [2.5] * ENTITY_COUNT
    remote_row_count = ENTITY_COUNT - len(values[0])
    bytes_per_row = 4 + 2 * (2 * DIM + 4)  # its id, its values and its delta
    assert sum(byte_counts) == pytest.approx(3 * remote_row_count * bytes_per_row, rel=0.01)


def update_both_relations_twice(context):
    """Only the first worker has batches, because concurrent lock-free writes may be lost."""
    transport = create_transport(context, create_table_config(), "shared")

    def run_step(entity_table, relation_table, batch):
        relation_table.values[batch.relation_ids, :, :DIM] += 1
        relation_table.optimizer_state[batch.relation_ids] += 3
        return 0.0

    def sample_batches(positions, max_batch_size):
        return [create_batch([0], [0, 1])] * 2 if 0 in positions else []

    transport.train(range(context.world_size), sample_batches, run_step)
    context.barrier()
    return transport.gather_relations()


@pytest.mark.parametrize("world_size", [1, 3])
def test_frequent_relation_deltas_are_averaged_and_rare_relation_is_written_directly(world_size):
    for relation_table in run_on_ranks(world_size, update_both_relations_twice):
        assert relation_table.values[:, 0, 0].tolist() == pytest.approx([2 / world_size, 2])
        assert relation_table.optimizer_state[:, 0].tolist() == pytest.approx([6 / world_size, 6])


def measure_largest_tensor(context, entity_count):
    """Return the storage size, in bytes, of the largest tensor that exists during an exchange step."""
    transport = create_transport(context, create_table_config(entity_count), "exchange", step_size=100)
    byte_counts = []

    def run_step(entity_table, relation_table, batch):
        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
        byte_counts.extend(tensor.untyped_storage().nbytes() for tensor in tensors)
        return 0.0

    def sample_batches(positions, max_batch_size):
        return [create_batch(range(0, entity_count, 1000), [0] * 150)]

    transport.train(range(context.world_size), sample_batches, run_step)
    return max(byte_counts)


def test_exchange_stores_only_one_shard_per_rank():
    entity_count = 300_000
    table_bytes = entity_count * get_padded_dim(DIM) * 4
    for byte_count in run_on_ranks(3, measure_largest_tensor, entity_count):
        assert table_bytes / 4 < byte_count < table_bytes / 2


def get_default_transport_name(context):
    return create_transport(context, create_table_config()).name


@pytest.mark.parametrize("world_size", [1, 2])
def test_one_host_defaults_to_shared_memory(world_size):
    assert run_on_ranks(world_size, get_default_transport_name) == ["shared"] * world_size


def test_several_hosts_default_to_exchange_and_reject_shared_memory():
    context = DistributedContext(world_size=2, host_count=2)
    assert get_default_transport_name(context) == "exchange"
    with pytest.raises(InputError, match="one host"):
        create_transport(context, create_table_config(), "shared")
