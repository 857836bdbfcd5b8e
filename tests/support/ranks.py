"""Embedding tables for ranking tests, their ranks from `Ranker`, and their ranks by brute force."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from bigkge.evaluation.ranker import Ranker
from bigkge.graph.dataset import Dataset
from bigkge.kernels.config import PROJECTION, ROTATION, get_padded_dim
from bigkge.parameter_server.table import ShardedEmbeddings
from bigkge.utils.partitioning import get_shard_range, to_slice
from tests.support.graphs import compute_brute_force_ranks


class UnshardedTables(NamedTuple):
    """The functions below also accept a plain pair."""

    entities: Tensor  # (entities, dim)
    relations: Tensor  # (relations + shared rows, vectors_per_relation, dim)


def generate_random_tables(dataset, model, dim):
    torch.manual_seed(0)
    relations = torch.randn(model.count_table_rows(dataset.relation_count), model.vectors_per_relation, dim)
    return UnshardedTables(torch.randn(dataset.entity_count, dim), model.constrain_relations(relations))


def generate_adversarial_tables(dataset, model, dim):
    """Return tables, by name, that a float32 comparison or a miscount of ties would rank incorrectly."""
    entities, relations = generate_random_tables(dataset, model, dim)
    duplicates = entities[torch.randint(40, (len(entities),))]
    near_duplicates = duplicates * (1 + 2e-7 * torch.randn_like(duplicates))
    mixed_norms = entities * 10 ** (4 * torch.rand(len(entities), 1) - 2)
    integer_entities = entities.round()
    integer_relations = relations.round()
    if model.fused_transform == ROTATION:  # float64 is exact only for real integers, rotated by zero
        integer_entities[:, dim // 2 :] = 0
        integer_relations.zero_()
    if model.candidate_transform == PROJECTION:
        integer_relations[:, 1] = normalize((torch.arange(dim) < 4).float(), dim=0)

    def scale_tables(factor):
        scaled_relations = relations * factor
        if model.candidate_transform == PROJECTION:
            scaled_relations[:, 1] = relations[:, 1]
        return UnshardedTables(entities * factor, scaled_relations)

    return {
        "random": UnshardedTables(entities, relations),
        "duplicate rows": UnshardedTables(duplicates, relations),
        "near-duplicate rows": UnshardedTables(near_duplicates, relations),
        "ties between different rows": UnshardedTables(integer_entities, integer_relations),
        "far from the origin": UnshardedTables(entities + 1000, relations),
        "mixed norms": UnshardedTables(mixed_norms, relations),
        "one dominant coordinate": UnshardedTables(entities * 30.0 ** (torch.arange(dim) == 0), relations),
        "equal coordinates": UnshardedTables(entities[:, :1] + 1e-5 * entities, relations),
        "huge": scale_tables(1e13),
        "tiny": scale_tables(1e-12),
        "squares that underflow": scale_tables(1e-24),
    }


def shard_tables(context, tables):
    entities, relations = tables
    dim = entities.shape[1]
    padding = (0, get_padded_dim(dim) - dim)
    shard_range = get_shard_range(len(entities), context.rank, context.world_size)
    return ShardedEmbeddings(pad(entities[to_slice(shard_range), None], padding), pad(relations, padding))


def rank_test_split(context, dataset_path, model, tables, block_size=None):
    dataset = Dataset(dataset_path)
    ranker = Ranker(context, dataset, dataset.read_triples("test"), block_size)
    return ranker.compute_ranks(shard_tables(context, tables), model)


def compute_expected_ranks(dataset, model, tables):
    """Return the raw and the filtered ranks of the test split, from `Model.score` in float64."""
    entities, relations = (table.double() for table in tables)
    bound_model = model.bind_shared_parameters(relations)

    def score_triples(head_ids, row_id, tail_ids):
        heads = entities[head_ids]
        tails = entities[tail_ids]
        if not model.groups_by_relation:  # BLAS would give equal rows different scores
            heads, tails = torch.broadcast_tensors(heads, tails)
        return bound_model.score(heads, relations[row_id], tails).numpy()

    def score_direction(head_ids, relation_id, tail_ids, direction):
        if model.reciprocal and direction < 0:
            return score_triples(tail_ids, 2 * relation_id + 1, head_ids)
        return score_triples(head_ids, model.rows_per_relation * relation_id, tail_ids)

    return compute_directed_ranks(score_direction, dataset, dataset.read_triples("test"))


def compute_directed_ranks(score, dataset, triples):
    """Return raw and filtered ranks, from `score(heads, relation, tails, direction)`: -1 ranks heads, and 1 tails."""

    def score_query(head_ids, relation_id, tail_ids):
        return score(head_ids, relation_id, tail_ids, -1 if len(head_ids) > 1 else 1)

    held_out_triples = [dataset.read_triples(split) for split in ("valid", "test")]
    known_triples = np.concatenate([dataset.read_training_triples(), *held_out_triples])
    return compute_brute_force_ranks(score_query, dataset.entity_count, triples, known_triples)
