import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bigkge.models.lfm import LatentFactorModel
from bigkge.models.relation_batching import group_by_relation
from bigkge.models.transe import TransE
from bigkge.models.transh import TransH


@given(st.lists(st.integers(0, 6), min_size=1, max_size=300), st.integers(1, 100))
def test_tiles_partition_the_triples_by_relation(relation_ids, max_tile_size):
    relation_ids = torch.tensor(relation_ids)
    tiles = group_by_relation(relation_ids, max_tile_size)
    assert sorted(tiles.indices[tiles.valid_mask].tolist()) == list(range(len(relation_ids)))
    assert (relation_ids[tiles.indices] == relation_ids[tiles.indices[:, :1]]).all()
    assert tiles.indices.shape[1] <= max_tile_size
    assert tiles.indices.numel() <= 2 * len(relation_ids)


def test_lfm_projection_onto_the_l1_ball_is_sparse():
    torch.manual_seed(0)
    model = LatentFactorModel("l2", 16, slice_count=64)
    mixes = 8 * torch.randn(5, 4, 16)
    mixes[0] /= 100  # inside the ball
    projected = model.constrain_relations(mixes)
    assert torch.equal(projected[0], mixes[0])
    torch.testing.assert_close(projected[1:].abs().sum((1, 2)), torch.full((4,), 64.0))
    assert (projected[1:] == 0).float().mean() > 0.5


def compute_min_entity_distance(model_class, pairs):
    """Fit one relation to the (head, tail) `pairs`, and return the minimum distance among entities 0 to 3.

    A weak penalty keeps those entities at distance 1 from each other, unless the relation requires otherwise.
    """
    torch.manual_seed(0)
    head_ids, tail_ids = torch.tensor(pairs).T
    model = model_class("squared_l2", 4)
    entities = torch.randn(5, 4, requires_grad=True)
    relation = torch.randn(model.vectors_per_relation, 4, requires_grad=True)
    optimizer = torch.optim.Adam([entities, relation], lr=0.02)
    for _ in range(600):
        error = -model.score(entities[head_ids], model.constrain_relations(relation), entities[tail_ids]).sum()
        proximity_penalty = (1 - torch.pdist(entities[:4])).relu().sum()
        optimizer.zero_grad()
        (error + 0.03 * proximity_penalty).backward()
        optimizer.step()
    assert error < 0.01
    return torch.pdist(entities[:4]).min()


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(head, tail) for head in range(4) for tail in range(4)], id="reflexive"),
        pytest.param([(4, tail) for tail in range(4)], id="1-to-n"),
        pytest.param([(head, 4) for head in range(4)], id="n-to-1"),
    ],
)
def test_transh_separates_entities_that_transe_collapses(pairs):
    """For zero error, TransE needs entities 0 to 3 to coincide; TransH, only their projections (Wang et al. 2014)."""
    assert compute_min_entity_distance(TransE, pairs) < 0.1
    assert compute_min_entity_distance(TransH, pairs) > 0.7
