"""Choosing the columns of the names and the labels in a file of labels."""

import re
from collections.abc import Sequence

from bigkge.errors import InputError
from bigkge.readers.header_words import is_index_name
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location

# Patterns for the lower-case name of a column, in order of preference.
NAME_COLUMN_PATTERNS = (
    r"id|qid|mid|identifier|entity|item|uri|iri|curie",
    r".*[ _.:]id|id:.*|(entity|node|item)id",
    r"relation|property|node|key|code|name",
)
LABEL_COLUMN_PATTERNS = (r"label", r"name", r".*label|label[ _].*", r"title|.*[ _.]name|symbol", r"text|description")


def match_label_columns(column_names: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the name and the label, or None unless both have a known column name."""

    def find_columns(patterns: Sequence[str]) -> list[int]:
        names = [name.strip().lstrip("?").lower() for name in column_names]
        return [index for pattern in patterns for index, name in enumerate(names) if re.fullmatch(pattern, name)]

    for label_index in find_columns(LABEL_COLUMN_PATTERNS):
        for name_index in find_columns(NAME_COLUMN_PATTERNS):
            if name_index != label_index:
                return name_index, label_index
    return None


def select_label_columns(path: Location, column_names: Sequence[str]) -> tuple[int, int]:
    """Return the indices of the name and the label: by their column names, or else the first two."""
    indices = [index for index, name in enumerate(column_names) if not is_index_name(name)]
    if len(column_names) < 2:
        found = format_list(column_names)
        raise InputError(f"--labels {escape_control_characters(path)}: expected a name and a label, found {found}")
    return match_label_columns(column_names) or ((indices[0], indices[1]) if len(indices) > 1 else (0, 1))
