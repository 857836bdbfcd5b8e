"""The single-layer network (Socher et al. 2013): score = u . tanh(L h + R t + b), with `slice_count` hidden units."""

lazy from torch import Tensor

from bigkge.models.base import Model
from bigkge.models.functional import dot, matvec


class SingleLayer(Model):
    relation_parameters = {
        "left": "slice dim",  # L
        "right": "slice dim",  # R
        "bias": "slice",  # b
        "output": "slice",  # u
    }
    defaults = {"dim": 32, "slices": 8, "negatives": 32, "rate": 0.1}

    def score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        parameters = self.unpack_parameters(relation)
        hidden = self.compute_preactivation(head, parameters, tail).tanh()
        return dot(parameters["output"], hidden)

    def compute_preactivation(self, head: Tensor, parameters: dict[str, Tensor], tail: Tensor) -> Tensor:
        """Return the input of the hidden units, of shape (..., slice_count)."""
        return matvec(parameters["left"], head) + parameters["bias"] + matvec(parameters["right"], tail)

    @property
    def values_per_pair(self) -> int:
        return self.slice_count
