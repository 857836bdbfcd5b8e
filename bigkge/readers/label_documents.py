"""Parsing labels from JSON and RDF."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
lazy import pyoxigraph as rdf

from bigkge.errors import InputError
from bigkge.readers.json_lines import VERBATIM_DECODER
from bigkge.readers.label_columns import match_label_columns, select_label_columns
from bigkge.readers.rdf import NQUADS_SUFFIXES
from bigkge.utils.arrays import create_string_array, create_table
from bigkge.utils.formatting import escape_control_characters, format_location
from bigkge.utils.locations import Location

VALUE_START_PATTERN = re.compile(r"\S")
RDF_LABEL_PREDICATES = (
    "http://www.w3.org/2000/01/rdf-schema#label",
    "http://www.w3.org/2004/02/skos/core#prefLabel",
)


def parse_json_labels(path: Location, text: bytes) -> pa.Table:
    """Accept an object that maps names to labels or to records, an array of records, or JSON Lines of records."""
    values = list(_iterate_json_values(path, text.decode()))
    records = values[0] if isinstance(values[0], list) else values
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"--labels {escape_control_characters(path)}: expected JSON objects")
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(values) == 1 and isinstance(values[0], dict) and not (len(keys) == 2 and match_label_columns(keys)):
        pairs = [(name, _get_json_label(value)) for name, value in values[0].items()]
    else:
        name_key, label_key = (keys[index] for index in select_label_columns(path, keys))
        pairs = [(record.get(name_key), record.get(label_key)) for record in records]
    return _create_pair_table([pair for pair in pairs if all(isinstance(value, str) for value in pair)])


def _iterate_json_values(path: Location, text: str) -> Iterator[Any]:
    offset = 0
    while match := VALUE_START_PATTERN.search(text, offset):
        try:
            value, offset = VERBATIM_DECODER.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{format_location(path, error.lineno)}: not JSON: {error.msg}") from None
        yield value


def _get_json_label(value: Any) -> Any:
    """Return `value` itself, the first of a list of aliases, or the label of a record."""
    if isinstance(value, list):
        return next(iter(value), None)
    if isinstance(value, dict):
        indices = match_label_columns(["id", *value])
        return list(value.values())[indices[1] - 1] if indices else None
    return value


def parse_rdf_labels(path: Location, text: bytes, suffix: str) -> pa.Table:
    """Labels in English or without a language come first, so they are used where a name has several."""
    preferred_pairs: list[tuple[str, str]] = []
    other_pairs: list[tuple[str, str]] = []
    rdf_format = rdf.RdfFormat.N_QUADS if suffix in NQUADS_SUFFIXES else rdf.RdfFormat.TRIG
    try:
        for statement in rdf.parse(text, rdf_format, lenient=True):
            subject = statement.subject
            literal = statement.object
            is_label = statement.predicate.value in RDF_LABEL_PREDICATES
            if is_label and isinstance(subject, rdf.NamedNode) and isinstance(literal, rdf.Literal):
                is_preferred = (literal.language or "en").partition("-")[0] == "en"
                (preferred_pairs if is_preferred else other_pairs).append((subject.value, literal.value))
    except SyntaxError as error:
        raise InputError(f"{escape_control_characters(path)} is not RDF: {escape_control_characters(error)}") from None
    return _create_pair_table(preferred_pairs + other_pairs)


def _create_pair_table(pairs: Sequence[tuple[str, str]]) -> pa.Table:
    # A JSON string may contain an unpaired surrogate.
    names = create_string_array([name.encode(errors="replace").decode() for name, _ in pairs])
    labels = create_string_array([label.encode(errors="replace").decode() for _, label in pairs])
    return create_table(name=names, label=labels)
