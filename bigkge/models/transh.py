"""TransH (Wang et al. 2014): score = -distance(x - (w.x) w + d), with x = h - t and |w| = 1."""

lazy import torch
lazy from torch import Tensor
lazy from torch.nn.functional import normalize

from bigkge.kernels.config import EPSILON, PROJECTED_TRANSLATION, PROJECTION
from bigkge.models.base import Model, Query
from bigkge.models.functional import unstack_vectors


class TransH(Model):
    comparator = "distance"
    candidate_transform = PROJECTION
    fused_transform = PROJECTED_TRANSLATION
    relation_parameters = {"translation": "dim", "normal": "dim"}  # d, w
    defaults = {"loop_weight": 0.1}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        translation, normal = unstack_vectors(relation)
        projected = anchor - (normal * anchor).sum(-1)[..., None] * normal
        return Query(projected + direction * translation, candidate_parameter=normal)

    def score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        translation, normal = unstack_vectors(relation)
        difference = head - tail
        projected = difference - (normal * difference).sum(-1)[..., None] * normal
        return -self.compute_distance(projected + translation)

    def constrain_relations(self, relations: Tensor) -> Tensor:
        translation, normal = unstack_vectors(relations)
        return torch.stack([translation, normalize(normal, dim=-1)], -2)

    def compute_relation_penalty(self, relation: Tensor, epsilon: float) -> Tensor:
        """Return max((w.d)^2 / |d|^2 - epsilon^2, 0), which keeps d close to the hyperplane."""
        translation, normal = unstack_vectors(relation)
        squared_cosine = (normal * translation).sum(-1).square() / (translation.square().sum(-1) + EPSILON)
        return (squared_cosine - epsilon**2).relu()
