"""The Latent Factor Model (Jenatton et al. 2012): score = (h + p)' W (t + q) - p' W q + x' W y.

W is the sum of `slice_count` shared rank-one factors u v', with |u| = |v| = 1, weighted by the relation's sparse mix.
The shared vectors p and q add bigram terms (relation, tail) and (head, relation); x and y add the relation's prior.
"""

lazy import torch
lazy from torch import Tensor
lazy from torch.nn.functional import normalize

from bigkge.models.base import Model, Query
from bigkge.models.functional import dot, get_sides, matvec, vecmat

# The factors are normalized when used, so their stored norm divides their learning rate. All relations share them, and
# at the relations' rate the first updates would destroy the initial similarity.
INITIAL_FACTOR_NORM = 30


class LatentFactorModel(Model):
    comparator = "dot"
    relation_parameters = {"mix": "slice"}
    shared_parameters = {
        "left": "slice dim",  # u
        "right": "slice dim",  # v
        "bias_head": "dim",  # p
        "bias_tail": "dim",  # q
        "prior_head": "dim",  # x
        "prior_tail": "dim",  # y
    }
    defaults = {"slices": 128, "rate": 0.03}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        parameters = self.unpack_parameters(relation)
        anchor_side, candidate_side = get_sides(direction)
        mix = parameters["mix"]
        factors = {side: normalize(parameters[side], dim=-1) for side in ("left", "right")}
        biases = {"left": parameters["bias_head"], "right": parameters["bias_tail"]}
        weights = matvec(factors[anchor_side], anchor + biases[anchor_side]) * mix
        vector = vecmat(weights, factors[candidate_side])

        prior_terms = (factors["left"] @ parameters["prior_head"]) * (factors["right"] @ parameters["prior_tail"])
        bias_terms = (factors["left"] @ biases["left"]) * (factors["right"] @ biases["right"])
        return Query(vector, offset=dot(vector, biases[candidate_side]) + mix @ (prior_terms - bias_terms))

    def initialize_parameter(self, name: str, noise: Tensor, initial_norm: float) -> Tensor:
        """Start each W near a multiple of the identity, under which linked entities learn to be similar."""
        if name in ("left", "right"):
            return INITIAL_FACTOR_NORM * torch.eye(self.dim)[torch.arange(self.slice_count) % self.dim] + noise
        return torch.full_like(noise, 1 if name == "mix" else 0)

    def constrain_relations(self, relations: Tensor) -> Tensor:
        """Project each mix onto the L1 ball of radius slice_count, which sets its small weights to zero."""
        magnitudes = relations.abs().flatten(-2).sort(descending=True).values
        counts = torch.arange(1, magnitudes.shape[-1] + 1, device=magnitudes.device)
        threshold = ((magnitudes.cumsum(-1) - self.slice_count) / counts).amax(-1).relu()
        return relations.sign() * (relations.abs() - threshold[..., None, None]).relu()
