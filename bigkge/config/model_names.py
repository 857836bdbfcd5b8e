"""The values of the `model` setting. They are listed without importing a model, so `--help` does not import torch."""

from importlib.metadata import EntryPoints, entry_points

AUTO_MODEL = "auto"  # the training job replaces it with a model's name, so no stored config contains it
ENTRY_POINT_GROUP = "bigkge.models"
BUILTIN_MODEL_NAMES = (
    "transh",
    "transe",
    "complex",
    "distmult",
    "rotate",
    "pairre",
    "unstructured",
    "se",
    "rescal",
    "single-layer",
    "ntn",
    "hadamard",
    "sme-linear",
    "sme-bilinear",
    "lfm",
)

registered_model_names: set[str] = set()  # `register_model` adds to it


def find_model_entry_points() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


def list_model_choices() -> list[str]:
    """Return the built-in models, then the registered and installed ones, then AUTO_MODEL."""
    custom_names = sorted(registered_model_names | find_model_entry_points().names)
    return list(dict.fromkeys([*BUILTIN_MODEL_NAMES, *custom_names, AUTO_MODEL]))
