"""Semantic Matching Energy, linear (Bordes et al. 2012): score = (L h + A r + a) . (R t + B r + b)."""

lazy from torch import Tensor

from bigkge.models.base import Model, Query
from bigkge.models.functional import dot, get_sides, matvec, vecmat
from bigkge.models.hadamard import Hadamard


class SmeLinear(Model):
    comparator = "dot"
    relation_parameters = Hadamard.relation_parameters
    shared_parameters = Hadamard.shared_parameters

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        parameters = self.unpack_parameters(relation)
        anchor_side, candidate_side = get_sides(direction)
        anchor_shift, candidate_shift = (
            matvec(parameters[f"{side}_mixing"], parameters["embedding"]) + parameters[f"bias_{side}"]
            for side in (anchor_side, candidate_side)
        )
        features = matvec(parameters[anchor_side], anchor) + anchor_shift
        return Query(vecmat(features, parameters[candidate_side]), offset=dot(features, candidate_shift))
