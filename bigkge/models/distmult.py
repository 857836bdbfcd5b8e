"""DistMult (Yang et al. 2015): score = sum(h * r * t)."""

lazy from torch import Tensor

from bigkge.kernels.config import ELEMENTWISE_PRODUCT
from bigkge.models.base import Model, Query
from bigkge.models.functional import dot


class DistMult(Model):
    comparator = "dot"
    fused_transform = ELEMENTWISE_PRODUCT
    represents_symmetry = True
    relation_parameters = {"embedding": "dim"}  # r

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        return Query(anchor * relation[..., 0, :])

    def score_relations(self, head: Tensor, relations: Tensor, tail: Tensor) -> Tensor:
        return dot(head * tail, relations[..., 0, :])

    def move_to_identity(self, initial_value: Tensor) -> Tensor:
        return initial_value + 1
