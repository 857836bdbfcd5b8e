"""The models by name. To add a built-in one, write its module and list it here and in `BUILTIN_MODEL_NAMES`."""

import re

from bigkge.config.model_names import AUTO_MODEL, ENTRY_POINT_GROUP, find_model_entry_points, registered_model_names
from bigkge.config.training_config import TrainingConfig
from bigkge.errors import InputError
from bigkge.models.base import Model
from bigkge.models.complex import ComplEx
from bigkge.models.custom import remove_stale_fast_paths, validate_declarations, validate_scores
from bigkge.models.distmult import DistMult
from bigkge.models.hadamard import Hadamard
from bigkge.models.lfm import LatentFactorModel
from bigkge.models.ntn import NeuralTensorNetwork
from bigkge.models.pairre import PairRE
from bigkge.models.rescal import Rescal
from bigkge.models.rotate import RotatE
from bigkge.models.single_layer import SingleLayer
from bigkge.models.sme_bilinear import SmeBilinear
from bigkge.models.sme_linear import SmeLinear
from bigkge.models.structured_embedding import StructuredEmbeddings
from bigkge.models.transe import TransE
from bigkge.models.transh import TransH
from bigkge.models.unstructured import Unstructured

MODEL_NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9_.-]*"

BUILTIN_MODELS: dict[str, type[Model]] = {
    "transh": TransH,
    "transe": TransE,
    "complex": ComplEx,
    "distmult": DistMult,
    "rotate": RotatE,
    "pairre": PairRE,
    "unstructured": Unstructured,
    "se": StructuredEmbeddings,
    "rescal": Rescal,
    "single-layer": SingleLayer,
    "ntn": NeuralTensorNetwork,
    "hadamard": Hadamard,
    "sme-linear": SmeLinear,
    "sme-bilinear": SmeBilinear,
    "lfm": LatentFactorModel,
}


class ModelRegistry(dict[str, type[Model]]):
    """The first lookup of an installed model loads its entry point."""

    def __missing__(self, name: str) -> type[Model]:
        # `name` may come from an export, so it only selects among installed entry points, and is never imported.
        entry_points = find_model_entry_points().select(name=name)
        targets = sorted({entry_point.value for entry_point in entry_points})
        if not targets:
            raise InputError(
                f"the model {name!r} is not available: install the package that has it in the entry-point group "
                f"{ENTRY_POINT_GROUP}, or call bigkge.register_model first"
            )
        if len(targets) > 1:
            raise InputError(f"the model {name!r} has several entry points ({', '.join(targets)}): keep only one")
        try:
            model_class = entry_points[name].load()
        except (ImportError, AttributeError) as error:
            raise InputError(f"the model {name!r} cannot be loaded from {targets[0]}: {error}") from error
        register_model(name, model_class)
        return self[name]


MODELS = ModelRegistry(BUILTIN_MODELS)


def register_model(name: str, model_class: type[Model]) -> None:
    """Make a subclass of `Model` available as `name` in this process, replacing any user's model of that name."""
    if not isinstance(name, str) or not re.fullmatch(MODEL_NAME_PATTERN, name):
        raise InputError(f"name is {name!r}, but a model's name must match {MODEL_NAME_PATTERN}")
    if name in BUILTIN_MODELS or name == AUTO_MODEL:
        raise InputError(f"the model name {name!r} is built in and cannot be replaced: choose another name")
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise InputError(f"the class of the model {name!r} must be a subclass of bigkge.Model, not {model_class!r}")
    validate_declarations(model_class)
    builtin_class = next(base for base in model_class.__mro__ if base is Model or base in BUILTIN_MODELS.values())
    adapted_class = remove_stale_fast_paths(model_class, builtin_class)
    validate_scores(adapted_class)
    MODELS[name] = adapted_class
    registered_model_names.add(name)


def create_model(config: TrainingConfig) -> Model:
    model_class = MODELS[config.model]
    return model_class(
        distance=config.distance,
        dim=config.dim,
        unit_entities=config.unit_entities,
        slice_count=config.slice_count,
        reciprocal=config.reciprocal,
    )
