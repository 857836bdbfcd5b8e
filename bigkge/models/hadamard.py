"""The Hadamard model (Socher et al. 2013): score = (L h * A r + a) . (R t * B r + b)."""

lazy from torch import Tensor

from bigkge.models.base import Model, Query
from bigkge.models.functional import dot, get_sides, matvec, vecmat


class Hadamard(Model):
    comparator = "dot"
    relation_parameters = {"embedding": "dim"}  # r
    shared_parameters = {
        "left": "row dim",  # L
        "left_mixing": "row dim",  # A
        "bias_left": "dim",  # a
        "right": "row dim",  # R
        "right_mixing": "row dim",  # B
        "bias_right": "dim",  # b
    }
    defaults = {"temperature": 8.0, "rate": 0.03}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        parameters = self.unpack_parameters(relation)
        anchor_side, candidate_side = get_sides(direction)
        anchor_gate = matvec(parameters[f"{anchor_side}_mixing"], parameters["embedding"])
        candidate_gate = matvec(parameters[f"{candidate_side}_mixing"], parameters["embedding"])
        features = matvec(parameters[anchor_side], anchor) * anchor_gate + parameters[f"bias_{anchor_side}"]
        vector = vecmat(features * candidate_gate, parameters[candidate_side])
        return Query(vector, offset=dot(features, parameters[f"bias_{candidate_side}"]))
