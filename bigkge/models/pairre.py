"""PairRE (Chao et al. 2021): score = -distance(h * r_head - t * r_tail), with |h| = |t| = 1."""

lazy from torch import Tensor

from bigkge.kernels.config import PAIRED_PRODUCT, SCALING
from bigkge.models.base import Model, Query
from bigkge.models.functional import unstack_vectors


class PairRE(Model):
    comparator = "distance"
    candidate_transform = SCALING
    fused_transform = PAIRED_PRODUCT
    represents_symmetry = True
    relation_parameters = {"head": "dim", "tail": "dim"}
    defaults = {"unit_entities": True, "reciprocal": False, "rate": 0.1, "temperature": 8.0, "initial_norm": 1.0}

    def transform_query(self, anchor: Tensor, relation: Tensor, direction: int) -> Query:
        head_scale, tail_scale = unstack_vectors(relation)
        if direction > 0:
            return Query(anchor * head_scale, candidate_parameter=tail_scale)
        return Query(anchor * tail_scale, candidate_parameter=head_scale)

    def initialize_parameter(self, name: str, noise: Tensor, initial_norm: float) -> Tensor:
        """Return scales whose root mean square is `initial_norm`, so that is the norm of a scaled entity."""
        return noise * initial_norm * self.dim**0.5

    def move_to_identity(self, initial_value: Tensor) -> Tensor:
        return initial_value / 100 + 1
