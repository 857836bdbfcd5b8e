"""The Neural Tensor Network (Socher et al. 2013): score = u . tanh(h' W[1:slice_count] t + L h + R t + b)."""

lazy from torch import Tensor

from bigkge.models.functional import bilinear
from bigkge.models.single_layer import SingleLayer


class NeuralTensorNetwork(SingleLayer):
    relation_parameters = SingleLayer.relation_parameters | {"tensor": "slice row dim"}  # W
    defaults = {"dim": 32, "slices": 3, "negatives": 64}

    def compute_preactivation(self, head: Tensor, parameters: dict[str, Tensor], tail: Tensor) -> Tensor:
        return super().compute_preactivation(head, parameters, tail) + bilinear(head, parameters["tensor"], tail)
