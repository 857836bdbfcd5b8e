"""The argument `candidates`: the word "observed", a file with a name on each line, or a collection of names."""

import codecs
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from bigkge.config.candidates import OBSERVED_CANDIDATES
from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.inference.name_index import UNKNOWN, list_names
from bigkge.inference.stored_model import StoredModel
from bigkge.scoring.candidates import Candidates
from bigkge.scoring.observed_entities import find_observed_entities
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location, RemotePath, validate_location

type CandidateSource = str | os.PathLike[str] | RemotePath | Iterable[Any]


def resolve_candidates(
    model: StoredModel, source: CandidateSource | None, relation_ids: np.ndarray, options: ReadOptions
) -> Candidates | None:
    """Return the candidates of queries that have the `relation_ids`, or None if `source` is None."""
    if source is None:
        return None
    if _is_observed(source):
        return find_observed_entities(model.training_windows, model.snapshot.relation_count, relation_ids)
    if (path := get_candidates_path(source)) is not None:
        names = _read_names(path, model.adapt_read_options(options))
        return _lookup_candidates(model, names, escape_control_characters(path))
    return _lookup_candidates(model, list_names(source, "candidates"), "candidates")


def get_candidates_path(source: CandidateSource | None) -> Location | None:
    """Return the file that `source` names, if it names one."""
    if isinstance(source, str | os.PathLike | RemotePath) and not _is_observed(source):
        return validate_location(source, "candidates")
    return None


def _is_observed(source: CandidateSource) -> bool:
    return isinstance(source, str) and source == OBSERVED_CANDIDATES


def _read_names(path: Location, options: ReadOptions) -> list[str]:
    location = escape_control_characters(path)
    if not path.exists() or path.is_dir():
        raise InputError(f"--candidates is {OBSERVED_CANDIDATES} or a file of names, but {location} is not a file")
    try:
        text = codecs.decode(path.read_bytes(), options.encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError:
        raise InputError(f"{location} is not {options.encoding} text with a name on each line") from None
    # `splitlines` would also split a name at a Unicode line separator.
    lines = text.replace("\r\n", "\n").split("\n")
    names = lines if options.strip is False else map(str.strip, lines)
    return [name for name in names if name]


def _lookup_candidates(model: StoredModel, names: list[Any], origin: str) -> np.ndarray:
    if not names:
        raise InputError(f"{origin} contains no names")
    entity_ids = model.entities.lookup_unchecked_values(names)
    unknown_indices = np.flatnonzero(entity_ids == UNKNOWN)
    if len(unknown_indices):
        try:
            model.entities.lookup_id(names[unknown_indices[0]])
        except InputError as error:
            counts = f"{len(unknown_indices):,} of the {len(names):,} names"
            raise InputError(f"{origin}: the model lacks {counts}. The first: {error}") from None
    return np.unique(entity_ids)
