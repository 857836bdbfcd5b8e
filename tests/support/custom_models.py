"""Models as a user would define them: a query transform and the distance comparator, without a fused kernel."""

from typing import ClassVar

from bigkge.kernels.config import NO_TRANSFORM, SCALING
from bigkge.models.base import Model, Query
from bigkge.models.transh import TransH


class AffineModel(Model):
    """score = shift[0] - distance(h * signs + shift - t). The first term is the query's offset."""

    comparator = "distance"
    relation_parameters: ClassVar = {"scale": "dim", "shift": "dim"}

    def transform_query(self, anchor, relation, direction):
        scale, shift = relation.unbind(-2)
        signs = 1 - 2 * (scale < 0)
        vector = anchor * signs + shift if direction > 0 else (anchor - shift) * signs
        return Query(vector, offset=shift[..., 0])


class GatedModel(Model):
    """score = -distance(shift * (h + t) - h * t). Its candidate parameter depends on the anchor."""

    comparator = "distance"
    candidate_transform = SCALING
    relation_parameters: ClassVar = {"shift": "dim"}

    def transform_query(self, anchor, relation, direction):
        shift = relation[..., 0, :]
        return Query(anchor * shift, candidate_parameter=anchor - shift)


class HyperplaneModel(TransH):
    fused_transform = NO_TRANSFORM


CUSTOM_MODELS = {"affine": AffineModel, "gated": GatedModel, "hyperplane": HyperplaneModel}
