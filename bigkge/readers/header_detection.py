"""Deciding whether the first row of delimited text is a header, from its words and from the rows below it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto

from bigkge.readers.header_matching import HeaderMatch, match_header
from bigkge.readers.header_words import (
    Specificity,
    are_generated_names,
    is_column_name,
    is_index_name,
    parse_header_word,
)
from bigkge.readers.schema import RecordSchema

# Many rows are read only if none of the first row's names recurs among the first few.
SAMPLE_ROW_COUNTS = (100, 20_000)
MIN_ROWS_FOR_RECURRENCE = 9
MIN_ROWS_FOR_CONTRAST = 2
MAX_ISOLATED_ROW_FRACTION = 0.01
RECBOLE_NAME_PATTERN = re.compile(r"\w+:(?:token|float)(?:_seq)?")
DIGITS_PATTERN = re.compile(r"\d+")

Rows = Sequence[Sequence[str]]  # each row has as many fields as the first, without surrounding white space
RowSampler = Callable[[int], Rows]  # returns at most that many rows from below the first


class RowKind(Enum):
    HEADER = auto()
    DATA = auto()
    AMBIGUOUS = auto()


def classify_first_row(fields: Sequence[str], sample_rows: RowSampler, schema: RecordSchema) -> RowKind:
    names = [field.strip() for field in fields]
    rows = sample_rows(SAMPLE_ROW_COUNTS[0])
    if is_index_name(names[0]) and rows and all(row[0].isdecimal() for row in rows):
        return RowKind.HEADER
    match = match_header(names, schema)
    if match:
        return _classify_known_words(names, match, [row for row in rows if list(row) != names])
    if rows and are_generated_names(names) and not _resembles_outer_columns(names, rows):
        return RowKind.HEADER
    if all(RECBOLE_NAME_PATTERN.fullmatch(name) for name in names):
        return RowKind.HEADER
    if any(not name or "/" in name for name in names):  # an incomplete row, an IRI or a Freebase id
        return RowKind.DATA
    for row_count in SAMPLE_ROW_COUNTS:
        # A concatenation of files repeats its header, so a copy of the first row is no evidence.
        rows = [row for row in sample_rows(row_count) if list(row) != names]
        if has_recurring_name(names, rows):
            return RowKind.DATA
    if rows and all(map(is_column_name, names)):
        return RowKind.AMBIGUOUS
    is_suspect = schema.rejects_atypical_first_row and _is_unlike_other_rows(names, rows)
    return RowKind.AMBIGUOUS if is_suspect else RowKind.DATA


def has_recurring_name(names: list[str], rows: Rows) -> bool:
    """Return whether one of `names` occurs in `rows`, apart from its numbers."""
    templates = set(map(_get_template, {name for row in rows for name in row}))
    return any(_get_template(name) in templates for name in names if name)


def _classify_known_words(names: list[str], match: HeaderMatch, rows: Rows) -> RowKind:
    """Header words are also plausible names, as in `start before end`. Such names recur in the rows below."""
    if not rows:
        return RowKind.DATA if match.deduced_roles or match.has_only_initials else RowKind.HEADER
    index_by_role = {role: indices[0] for role, indices in match.candidates.items()}
    entities = {row[index_by_role[role]] for row in rows for role in ("head", "tail")}
    entity_names = {role: names[index_by_role[role]] for role in ("head", "tail")}
    recurring_roles = {role for role, name in entity_names.items() if name in entities}
    # `node1` resembles `node7`.
    entity_templates = set(map(_get_template, entities))
    resembles_entities = any(_get_template(name) in entity_templates for name in entity_names.values())
    relation_index = index_by_role.get("relation")
    if relation_index is None:
        return RowKind.AMBIGUOUS if resembles_entities else RowKind.HEADER
    if any(row[relation_index] == names[relation_index] for row in rows):
        if match.deduced_roles or resembles_entities:
            return RowKind.DATA
        return RowKind.AMBIGUOUS if match.has_only_initials else RowKind.HEADER
    if match.deduced_roles or match.has_only_initials:
        if not resembles_entities:
            return RowKind.AMBIGUOUS if _is_plausible_triple(names, match) else RowKind.HEADER
        relation_templates = {_get_template(row[relation_index]) for row in rows}
        return RowKind.DATA if _get_template(names[relation_index]) in relation_templates else RowKind.AMBIGUOUS
    return RowKind.AMBIGUOUS if len(recurring_roles) > 1 else RowKind.HEADER


def _is_plausible_triple(names: list[str], match: HeaderMatch) -> bool:
    """Return whether `names` are an unknown word between two undecorated header words, as in `start antonym end`."""
    if match.deduced_roles != ("relation",) or len(names) != 3 or match.candidates["relation"] != [1]:
        return False
    outer_words = [parse_header_word(name) for name in names[::2] if name.isalpha()]
    are_plain = [word is not None and word.specificity == Specificity.PLAIN for word in outer_words]
    return are_plain == [True, True] and not is_column_name(names[1])


def _get_template(name: str) -> str:
    """Return `name` with every number replaced by 0."""
    return DIGITS_PATTERN.sub("0", name)


def _resembles_outer_columns(names: list[str], rows: Rows) -> bool:
    """Return whether both the first and the last of `names` resemble a name in their own column."""
    return all(any(_get_template(row[index]) == _get_template(names[index]) for row in rows) for index in (0, -1))


def _contrasts_with_column(name: str, column: Sequence[str]) -> bool:
    """Return whether only `name` lacks digits, or only `name` is written in another script than Latin."""
    if not DIGITS_PATTERN.search(name) and all(map(DIGITS_PATTERN.search, column)):
        return True
    return not any(map(str.isascii, name)) and all(map(str.isascii, column))


def _is_unlike_other_rows(names: list[str], rows: Rows) -> bool:
    """Return whether it is remarkable that none of `names` recurs. In a sparse graph or a short file, it is not."""
    if len(rows) < MIN_ROWS_FOR_CONTRAST:
        return False
    contrasting_column_count = sum(
        _contrasts_with_column(name, column) for name, column in zip(names, zip(*rows, strict=True), strict=True)
    )
    if contrasting_column_count > 1:
        return True
    template_rows = [set(map(_get_template, row)) for row in rows]
    row_counts = Counter(template for templates in template_rows for template in templates)
    isolated_row_count = sum(all(row_counts[template] == 1 for template in templates) for templates in template_rows)
    return len(rows) >= MIN_ROWS_FOR_RECURRENCE and isolated_row_count <= MAX_ISOLATED_ROW_FRACTION * len(rows)
