"""ComplEx (Trouillon et al. 2016): score = Re(sum(h * r * conj(t)))."""

lazy import torch
lazy from torch import Tensor

from bigkge.kernels.config import COMPLEX_PRODUCT
from bigkge.models.base import Model, Query
from bigkge.models.functional import dot, multiply_complex


class ComplEx(Model):
    comparator = "dot"
    fused_transform = COMPLEX_PRODUCT
    is_complex = True
    represents_symmetry = True
    relation_parameters = {"embedding": "dim"}  # r

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        return Query(multiply_complex(anchor, relation[..., 0, :], direction))

    def score_relations(self, head: Tensor, relations: Tensor, tail: Tensor) -> Tensor:
        return dot(multiply_complex(tail, head, -1), relations[..., 0, :])

    def move_to_identity(self, initial_value: Tensor) -> Tensor:
        real, imag = initial_value.chunk(2, -1)
        return torch.cat([real + 1, imag], -1)
