"""RESCAL (Nickel et al. 2011), also called Bilinear: score = h' W t."""

lazy from torch import Tensor

from bigkge.models.base import Model, Query
from bigkge.models.functional import matvec, vecmat


class Rescal(Model):
    comparator = "dot"
    relation_parameters = {"matrix": "row dim"}  # W
    defaults = {"negatives": 256, "temperature": 2.0, "rate": 0.03}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        # The relation's vectors are the rows of W.
        return Query(vecmat(anchor, relation) if direction > 0 else matvec(relation, anchor))
