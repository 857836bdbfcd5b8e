"""Unstructured (Bordes et al. 2012): score = -distance(h - t), independent of the relation."""

lazy from torch import Tensor

from bigkge.kernels.config import TRANSLATION
from bigkge.models.base import Model, Query
from bigkge.models.functional import get_array_module


class Unstructured(Model):
    comparator = "distance"
    fused_transform = TRANSLATION  # by zero
    defaults = {"distance": "squared_l2"}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        return Query(anchor + get_array_module(relation).zeros_like(relation[..., 0, :]))

    def score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        # The relation has no parameters, but its leading dimensions broadcast as in every other model.
        return get_array_module(relation).zeros_like(relation[..., 0, 0]) - self.compute_distance(head - tail)
