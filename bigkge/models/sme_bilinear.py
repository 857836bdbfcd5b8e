"""Semantic Matching Energy, bilinear (Bordes et al. 2012): score = ((r L) h + a) . ((r R) t + b).

L and R are three-way tensors. Contracting their first axis with the relation's embedding r gives matrices.
"""

lazy import torch
lazy from torch import Tensor

from bigkge.models.base import Model, Query
from bigkge.models.functional import dot, get_sides, matvec, vecmat


class SmeBilinear(Model):
    comparator = "dot"
    relation_parameters = {"embedding": "dim"}  # r
    shared_parameters = {
        "left": "layer row dim",  # L
        "bias_left": "dim",  # a
        "right": "layer row dim",  # R
        "bias_right": "dim",  # b
    }
    defaults = {"dim": 32, "rate": 0.03}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        parameters = self.unpack_parameters(relation)
        anchor_side, candidate_side = get_sides(direction)
        anchor_matrix = torch.tensordot(parameters["embedding"], parameters[anchor_side], dims=1)
        candidate_matrix = torch.tensordot(parameters["embedding"], parameters[candidate_side], dims=1)
        features = matvec(anchor_matrix, anchor) + parameters[f"bias_{anchor_side}"]
        return Query(vecmat(features, candidate_matrix), offset=dot(features, parameters[f"bias_{candidate_side}"]))
