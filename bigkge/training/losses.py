"""The loss functions in torch, with one result for each triple. Anchors and targets are (..., dim)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from bigkge.config.training_config import TrainingConfig
from bigkge.models.base import Model

# Scores each triple with its target replaced by each candidate: (..., candidates, dim) -> (..., candidates).
type TargetScorer = Callable[[Tensor], Tensor]

MASKED_LOGIT = -1e18  # finite, since all logits of a triple may be masked


def compute_margin_loss(
    model: Model,
    config: TrainingConfig,
    score_targets: TargetScorer,
    anchors: Tensor,
    relations: Tensor,
    targets: Tensor,
    negatives: Tensor,
) -> Tensor:
    """Return max(0, margin - score(target) + score(negative)), with one negative (..., dim) for each triple.

    Where that is positive, `config.penalty` times the soft constraints of the triple's rows is added.
    """
    positive_scores, negative_scores = score_targets(torch.stack([targets, negatives], -2)).unbind(-1)
    hinge = (config.margin - positive_scores + negative_scores).relu()
    if not config.penalty:
        return hinge
    constraint_violation = model.compute_relation_penalty(relations, config.epsilon)
    for entities in (anchors, targets, negatives):
        constraint_violation = constraint_violation + model.compute_entity_penalty(entities)
    return hinge + config.penalty * constraint_violation * (hinge > 0)


def compute_shared_negative_loss(
    config: TrainingConfig,
    score_targets: TargetScorer,
    anchors: Tensor,
    targets: Tensor,
    negatives: Tensor,
    excluded_mask: Tensor,
    self_loop_weights: Tensor,
    negative_log_counts: Tensor | None = None,
) -> Tensor:
    """Return the loss of each target against the shared negatives (negative_count, dim) and the triple's own anchor.

    `excluded_mask` (..., negative_count) marks the negatives that equal the target. `self_loop_weights` (...) is the
    weight of the anchor as a negative. `negative_log_counts` (negative_count,) is subtracted from the logits.
    """
    positive_logits = config.temperature * score_targets(targets[..., None, :])
    negative_logits = (config.temperature * score_targets(negatives)).masked_fill(excluded_mask, MASKED_LOGIT)
    self_loop_logits = config.temperature * score_targets(anchors[..., None, :]) if config.self_loop_weight else None
    return compute_logit_loss(
        config, positive_logits, negative_logits, self_loop_logits, self_loop_weights, negative_log_counts
    )


def compute_logit_loss(
    config: TrainingConfig,
    positive_logits: Tensor,
    negative_logits: Tensor,
    self_loop_logits: Tensor | None,
    self_loop_weights: Tensor,
    negative_log_counts: Tensor | None = None,
) -> Tensor:
    """Return the loss (...) of the logits of a target (..., 1), its negatives (..., count) and its self-loop (..., 1).

    The softmax losses are the cross-entropy of the logits temperature * score. "sigmoid" is the self-adversarial loss
    of Sun et al. (2019): with z = temperature * (score + margin), it is softplus(-z) of the target, plus the mean of
    softplus(z) over the negatives, weighted by their softmax. No gradient flows through those weights.
    """
    weighted_logits = negative_logits if negative_log_counts is None else negative_logits - negative_log_counts
    if self_loop_logits is not None:
        negative_logits = torch.cat([negative_logits, self_loop_logits], -1)
        weighted_logits = torch.cat([weighted_logits, self_loop_logits + self_loop_weights[..., None].log()], -1)

    if config.loss != "sigmoid":
        return -torch.cat([positive_logits, weighted_logits], -1).log_softmax(-1)[..., 0]
    logit_offset = config.temperature * config.margin
    positive_losses = softplus(-positive_logits[..., 0] - logit_offset)
    negative_weights = weighted_logits.detach().softmax(-1)
    negative_losses = (negative_weights * softplus(negative_logits + logit_offset)).sum(-1)
    return positive_losses + negative_losses


def compute_relation_loss(
    config: TrainingConfig, positive_scores: Tensor, candidate_scores: Tensor, excluded_mask: Tensor
) -> Tensor:
    """Return the weighted cross-entropy of each triple's own relation (...) among all relations (..., relation_count).

    `excluded_mask` marks the own relation among the candidates.
    """
    candidate_logits = (config.temperature * candidate_scores).masked_fill(excluded_mask, MASKED_LOGIT)
    logits = torch.cat([config.temperature * positive_scores[..., None], candidate_logits], -1)
    return -config.relation_weight * logits.log_softmax(-1)[..., 0]
