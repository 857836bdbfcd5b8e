"""TransE (Bordes et al. 2013): score = -distance(h + d - t)."""

lazy from torch import Tensor

from bigkge.kernels.config import TRANSLATION
from bigkge.models.base import Model, Query


class TransE(Model):
    comparator = "distance"
    fused_transform = TRANSLATION
    relation_parameters = {"translation": "dim"}  # d
    defaults = {"loop_weight": 0.1}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        return Query(anchor + direction * relation[..., 0, :])

    def score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        translation = relation[..., 0, :]
        return -self.compute_distance(head - tail + translation)
