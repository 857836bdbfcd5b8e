"""RotatE (Sun et al. 2019): score = -distance(h * exp(i phase) - t). Under `l1` that sums the complex moduli."""

from math import pi

lazy from torch import Tensor

from bigkge.kernels.config import ROTATION
from bigkge.models.base import Model, Query
from bigkge.models.functional import get_array_module, multiply_complex


class RotatE(Model):
    comparator = "distance"
    fused_transform = ROTATION
    is_complex = True
    represents_symmetry = True
    relation_parameters = {"phase": "complex_dim"}
    defaults = {"temperature": 4.0, "rate": 0.4}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        phase = self.unpack_parameters(relation)["phase"]
        module = get_array_module(phase)
        rotation = module.concatenate([module.cos(phase), module.sin(phase)], -1)
        return Query(multiply_complex(anchor, rotation, direction))

    def initialize_parameter(self, name: str, noise: Tensor, initial_norm: float) -> Tensor:
        """Return phases that are about uniform from -pi to pi."""
        return noise * pi * (3 * self.dim) ** 0.5

    def move_to_identity(self, initial_value: Tensor) -> Tensor:
        return initial_value / 100

    def compute_relation_n3(self, relation: Tensor) -> Tensor:
        """A rotation has modulus 1, so there is nothing to regularize."""
        return relation.new_zeros(relation.shape[:-2])
