"""Formatting of users' text for messages, with no character that a terminal would interpret."""

import re
from collections.abc import Sequence

MAX_VALUE_LENGTH = 80
MAX_LISTED_VALUES = 8
# `Path` collapses the `//` of a URL, and a secret key may contain a slash.
URL_USER_PATTERN = re.compile(r"(?<=\w:/)(/?)[^/:@\s]*(?::[^@\s]*)?@")
URL_QUERY_PATTERN = re.compile(r"(?<=\w:/)([^?\s]*)\?[^\s'\"]*=[^\s'\"]*")


def quote_value(text: str) -> str:
    """Return `text` quoted, escaped and truncated to MAX_VALUE_LENGTH characters."""
    if len(text) > MAX_VALUE_LENGTH:
        text = text[: MAX_VALUE_LENGTH - 3] + "..."
    return repr(text)


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 epoch" or "1,200 triples", for a `noun` whose plural ends in an added s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(values: Sequence[str]) -> str:
    """Return the first MAX_LISTED_VALUES values, quoted, followed by the count of the others."""
    listing = ", ".join(map(quote_value, values[:MAX_LISTED_VALUES]))
    if len(values) > MAX_LISTED_VALUES:
        listing += f" and {len(values) - MAX_LISTED_VALUES:,} more"
    return listing


def escape_control_characters(value: object) -> str:
    """Return `str(value)`, such as a path or a library's message, with unprintable characters escaped."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))


def redact_credentials(text: str) -> str:
    """Return `text` without the user information and the query of any URL in it. A signed URL's query is a secret."""
    return URL_QUERY_PATTERN.sub(r"\1", URL_USER_PATTERN.sub(r"\1", text))


def format_location(path: object, line_number: int) -> str:
    return f"{escape_control_characters(path)}, line {line_number}"
