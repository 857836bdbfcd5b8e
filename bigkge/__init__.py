"""Knowledge-graph embeddings, trained over sharded tables. docs/using.md describes `load` and `fit`."""

from bigkge.errors import InputError
lazy from bigkge.inference.trained_model import TrainedModel, load
lazy from bigkge.jobs.fit import fit
lazy from bigkge.models.base import Model, Query
lazy from bigkge.models.registry import register_model

__all__ = ["InputError", "Model", "Query", "TrainedModel", "fit", "load", "register_model"]
