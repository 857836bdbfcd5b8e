from itertools import chain

import pytest
import torch

from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.routing import TripleRouter, reuse_remote_negatives
from tests.support.process_groups import run_on_ranks

ENTITY_COUNT = 600
DEGREES = torch.where(torch.arange(ENTITY_COUNT) % 2 == 0, 1000, 3)  # even ids are hubs


def create_batch(triple_count, negative_count):
    """Each triple links a hub to another entity. Its other columns are functions of the ids."""
    hub_ids = 2 * torch.randint(ENTITY_COUNT // 2, (triple_count,))
    other_ids = 2 * torch.randint(ENTITY_COUNT // 2, (triple_count,)) + 1
    is_swapped = torch.rand(triple_count) < 0.5
    anchor_ids = hub_ids.where(is_swapped, other_ids)
    target_ids = other_ids.where(is_swapped, hub_ids)
    negative_ids = torch.randint(ENTITY_COUNT, (negative_count,))
    return TrainingBatch(
        position=0,
        entity_ids=torch.cat([anchor_ids, target_ids, negative_ids]).int(),
        relation_ids=(anchor_ids + target_ids).int(),
        directions=1 - 2 * is_swapped.float(),
        self_loop_weights=anchor_ids.float(),
        weights=target_ids.float(),
    )


def list_triples(batches):
    triples = []
    for batch in batches:
        anchor_ids, target_ids, _ = batch.split_entity_ids()
        columns = [anchor_ids, target_ids, batch.relation_ids, batch.directions, batch.self_loop_weights, batch.weights]
        triples += torch.stack(columns, 1).int().tolist()
    return triples


def route_random_triples(context):
    torch.manual_seed(context.rank)
    batches = [create_batch(3000, 8), create_batch(500 + context.rank, 8)]
    sampled_triples = list_triples(batches)
    shard_offsets = torch.linspace(0, ENTITY_COUNT, context.world_size + 1).int()
    TripleRouter(context, DEGREES, shard_offsets).route_batches(batches)
    return sampled_triples, list_triples(batches)


@pytest.mark.parametrize("world_size", [2, 3])
def test_triples_move_whole_to_the_owner_of_their_lower_degree_entity(world_size):
    sampled_by_rank, routed_by_rank = zip(*run_on_ranks(world_size, route_random_triples), strict=True)
    assert sorted(chain(*routed_by_rank)) == sorted(chain(*sampled_by_rank))
    for rank, triples in enumerate(routed_by_rank):
        assert len(triples) == len(sampled_by_rank[rank])
        owners = [(anchor if anchor % 2 else target) * world_size // ENTITY_COUNT for anchor, target, *_ in triples]
        assert owners.count(rank) > 0.9 * len(triples)


def test_reuse_bounds_the_remote_negatives_and_keeps_their_distribution():
    torch.manual_seed(0)
    local_rows = range(200, 400)
    all_negative_ids = []
    for _ in range(300):
        batches = [create_batch(4, 96), create_batch(4, 32)]
        sampled_ids = torch.cat([batch.split_entity_ids()[2] for batch in batches])
        reuse_remote_negatives(batches, local_rows, pool_size=20)
        ids = torch.cat([batch.split_entity_ids()[2] for batch in batches])
        is_local = sampled_ids // 200 == 1
        assert torch.equal(ids[is_local], sampled_ids[is_local])
        assert set(ids[~is_local].tolist()) == set(sampled_ids[~is_local][:20].tolist())
        all_negative_ids.append(ids)
    frequencies = torch.bincount(torch.cat(all_negative_ids) // 100) / (300 * 128)
    assert frequencies.tolist() == pytest.approx([1 / 6] * 6, rel=0.08)
