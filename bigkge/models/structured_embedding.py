"""Structured Embeddings (Bordes et al. 2011), also called Distant: score = -distance(L h - R t)."""

lazy import torch
lazy from torch import Tensor

from bigkge.models.base import Model
from bigkge.models.functional import matvec


class StructuredEmbeddings(Model):
    relation_parameters = {"left": "row dim", "right": "row dim"}  # L, R
    defaults = {"distance": "l1", "dim": 32, "negatives": 32, "temperature": 1.0, "rate": 0.03}

    def score(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        parameters = self.unpack_parameters(relation)
        return -self.compute_distance(matvec(parameters["left"], head) - matvec(parameters["right"], tail))

    def initialize_parameter(self, name: str, noise: Tensor, initial_norm: float) -> Tensor:
        return torch.eye(self.dim).expand_as(noise)
