"""The autograd step, for any model, loss and device. It is the reference that the fused kernels are tested against."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig
from bigkge.models.base import Model
from bigkge.models.relation_batching import group_by_relation
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.training.losses import compute_margin_loss, compute_relation_loss, compute_shared_negative_loss
from bigkge.training.steps.gathered_rows import GatheredRows
from bigkge.utils.partitioning import ceil_div


class MiniBatch(NamedTuple):
    """The triples of one update, in tiles of one relation each."""

    indices: Tensor  # (tile_count, tile_size): indices into the batch
    valid_mask: Tensor  # (tile_count, tile_size): false for the padding
    directions: Tensor | int  # (tile_count, 1, 1), or one direction for all
    weights: Tensor  # (tile_count, tile_size): the triples' weights, and zero for the padding

    def sum_losses(self, losses: Tensor) -> Tensor:
        """Return the weighted sum of the triples' `losses` (tile_count, tile_size)."""
        return (losses * self.weights).sum()


class NegativeSet(NamedTuple):
    ids: Tensor  # (tile_count, tile_size) for the margin loss, and otherwise (negative_count,)
    log_counts: Tensor | None = None


class TripleRows(NamedTuple):
    """The embeddings of a mini-batch, which require gradients, and their ids."""

    model: Model  # bound to its shared parameters
    anchors: Tensor  # (tile_count, tile_size, dim)
    relations: Tensor  # (tile_count, 1, vectors_per_relation, dim)
    targets: Tensor  # (tile_count, tile_size, dim)
    anchor_ids: Tensor  # (tile_count, tile_size)
    relation_ids: Tensor  # (tile_count,)
    target_ids: Tensor  # (tile_count, tile_size)


class AutogradStep:
    rows_class = GatheredRows

    def __init__(self, model: Model, config: TrainingConfig) -> None:
        self._model = model
        self._config = config
        self._mini_batch_size = config.batch_size if config.loss == "margin" else config.chunk_size
        self._has_relation_constraint = type(model).constrain_relations is not Model.constrain_relations

    def __call__(self, entity_table: EmbeddingTable, relation_table: EmbeddingTable, batch: TrainingBatch) -> Tensor:
        """Update the tables in place, once for each mini-batch, and return the summed loss."""
        mini_batches = self._split_batch(batch)
        negative_sets = self._assign_negatives(batch, mini_batches)

        loss = entity_table.values.new_zeros(())
        for mini_batch, negatives in zip(mini_batches, negative_sets, strict=True):
            loss += self._train_mini_batch(entity_table, relation_table, batch, mini_batch, negatives)
        return loss

    def _split_batch(self, batch: TrainingBatch) -> list[MiniBatch]:
        if self._model.groups_by_relation:
            return self._split_by_relation(batch)
        return self._split_in_order(batch, self._mini_batch_size)

    def _split_in_order(self, batch: TrainingBatch, sizes: int | list[int]) -> list[MiniBatch]:
        """Return mini-batches of consecutive triples, as the fused kernels form them, with one triple in each tile."""
        indices = torch.arange(len(batch.directions), device=batch.directions.device)[:, None]
        valid_mask = torch.ones_like(indices, dtype=torch.bool)
        fields = (indices, valid_mask, batch.directions[:, None, None], get_triple_weights(batch)[:, None])
        return list(map(MiniBatch, *(field.split(sizes) for field in fields), strict=True))

    def _split_by_relation(self, batch: TrainingBatch) -> list[MiniBatch]:
        """Return mini-batches of one direction each, with the two directions evenly interleaved."""
        triple_weights = get_triple_weights(batch)
        schedule: list[tuple[float, MiniBatch]] = []
        for direction in (1, -1):
            triple_indices = (batch.directions == direction).nonzero()[:, 0]
            if not len(triple_indices):
                continue
            tiles = group_by_relation(batch.relation_ids[triple_indices], self._mini_batch_size)
            _, tile_size = tiles.indices.shape
            tile_groups = tiles.split_tiles(self._mini_batch_size // tile_size)
            for index, tile_group in enumerate(tile_groups):
                relative_position = (index + 0.5) / len(tile_groups)
                indices = triple_indices[tile_group.indices]
                weights = triple_weights[indices] * tile_group.valid_mask
                mini_batch = MiniBatch(indices, tile_group.valid_mask, direction, weights)
                schedule.append((relative_position, mini_batch))
        schedule.sort(key=lambda entry: entry[0])
        return [mini_batch for _, mini_batch in schedule]

    def _assign_negatives(self, batch: TrainingBatch, mini_batches: list[MiniBatch]) -> list[NegativeSet]:
        _, _, negative_ids = batch.split_entity_ids()
        if self._config.loss == "margin":
            return [NegativeSet(negative_ids[mini_batch.indices]) for mini_batch in mini_batches]
        chunk_count = ceil_div(len(batch.directions), self._config.chunk_size)
        id_sets = negative_ids.view(chunk_count, -1)
        log_counts = batch.negative_log_counts
        negative_sets = [
            NegativeSet(ids, None if log_counts is None else log_counts.view_as(id_sets)[index])
            for index, ids in enumerate(id_sets)
        ]
        # Partial tiles can result in more mini-batches than chunks, so the sets are reused cyclically.
        return [negative_sets[index % chunk_count] for index in range(len(mini_batches))]

    def _train_mini_batch(
        self,
        entity_table: EmbeddingTable,
        relation_table: EmbeddingTable,
        batch: TrainingBatch,
        mini_batch: MiniBatch,
        negatives: NegativeSet,
    ) -> Tensor:
        model = self._model
        entity_rows = self.rows_class(entity_table, self._config.dim)
        relation_rows = self.rows_class(relation_table, self._config.dim)
        triples = self._gather_triples(entity_rows, relation_rows, batch, mini_batch)

        loss = self._compute_entity_loss(entity_rows, batch, mini_batch, triples, negatives)
        if self._config.n3_weight:
            n3 = model.compute_n3(triples.anchors) + model.compute_n3(triples.targets)
            n3 = n3 + model.compute_relation_n3(triples.relations)
            loss = loss + self._config.n3_weight * mini_batch.sum_losses(n3)
        if self._config.relation_weight:
            loss = loss + self._compute_relation_loss(relation_rows, batch, mini_batch, triples)
        loss.backward()

        for rows in (entity_rows, relation_rows):
            rows.apply_gradients(self._config.optimizer, self._config.learning_rate * batch.rate_factor)
        if model.unit_entities:
            for ids in entity_rows.id_sets:
                entity_table.values[ids] = model.constrain_entities(entity_table.values[ids])
        if self._has_relation_constraint:
            ids = _get_relation_candidates(model, batch) if self._config.relation_weight else triples.relation_ids
            relation_table.values[ids] = model.constrain_relations(relation_table.values[ids])
        return loss.detach()

    def _gather_triples(
        self, entity_rows: GatheredRows, relation_rows: GatheredRows, batch: TrainingBatch, mini_batch: MiniBatch
    ) -> TripleRows:
        model = self._model
        all_anchor_ids, all_target_ids, _ = batch.split_entity_ids()
        anchor_ids = all_anchor_ids[mini_batch.indices]
        target_ids = all_target_ids[mini_batch.indices]
        relation_ids = batch.relation_ids[mini_batch.indices[:, 0]]
        anchors = entity_rows.gather_rows(anchor_ids).squeeze(-2)
        targets = entity_rows.gather_rows(target_ids).squeeze(-2)
        relations = relation_rows.gather_rows(relation_ids[:, None])
        if model.shared_parameters:
            shared_ids = batch.relation_ids[len(batch.directions) :][: model.shared_row_count]
            model = model.bind_shared_parameters(relation_rows.gather_rows(shared_ids))
        return TripleRows(model, anchors, relations, targets, anchor_ids, relation_ids, target_ids)

    def _compute_entity_loss(
        self,
        entity_rows: GatheredRows,
        batch: TrainingBatch,
        mini_batch: MiniBatch,
        triples: TripleRows,
        negatives: NegativeSet,
    ) -> Tensor:
        """Return the summed loss of the targets against the negatives."""
        model = triples.model
        negative_rows = entity_rows.gather_rows(negatives.ids).squeeze(-2)
        score_targets = partial(
            model.score_target, triples.anchors[:, :, None], triples.relations[:, :, None], mini_batch.directions
        )
        if self._config.loss == "margin":
            losses = compute_margin_loss(
                model, self._config, score_targets, triples.anchors, triples.relations, triples.targets, negative_rows
            )
        else:
            excluded_mask = negatives.ids == triples.target_ids[..., None]
            self_loop_weights = get_self_loop_weights(batch, mini_batch, triples)
            losses = compute_shared_negative_loss(
                self._config,
                score_targets,
                triples.anchors,
                triples.targets,
                negative_rows,
                excluded_mask,
                self_loop_weights,
                negatives.log_counts,
            )
        return mini_batch.sum_losses(losses)

    def _compute_relation_loss(
        self, relation_rows: GatheredRows, batch: TrainingBatch, mini_batch: MiniBatch, triples: TripleRows
    ) -> Tensor:
        candidate_ids = _get_relation_candidates(self._model, batch)
        predicts_tail = batch.directions[mini_batch.indices, None] > 0
        heads = torch.where(predicts_tail, triples.anchors, triples.targets)
        tails = torch.where(predicts_tail, triples.targets, triples.anchors)
        positive_scores = triples.model.score(heads, triples.relations, tails)
        candidates = relation_rows.gather_rows(candidate_ids)
        candidate_scores = triples.model.score_relations(heads[:, :, None], candidates, tails[:, :, None])
        excluded_mask = candidate_ids == triples.relation_ids[:, None, None]
        losses = compute_relation_loss(self._config, positive_scores, candidate_scores, excluded_mask)
        return mini_batch.sum_losses(losses)


def get_triple_weights(batch: TrainingBatch) -> Tensor:
    return torch.ones_like(batch.directions) if batch.weights is None else batch.weights


def get_self_loop_weights(batch: TrainingBatch, mini_batch: MiniBatch, triples: TripleRows) -> Tensor:
    """Return the weight (tile_count, tile_size) of each anchor as a negative, which is zero if it is the target."""
    return batch.self_loop_weights[mini_batch.indices] * (triples.anchor_ids != triples.target_ids)


def _get_relation_candidates(model: Model, batch: TrainingBatch) -> Tensor:
    return batch.relation_ids[len(batch.directions) + model.shared_row_count :]
