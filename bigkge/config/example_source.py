"""The source name that selects the built-in example graph, and telling it from a path."""

from pathlib import Path
from typing import Any

from bigkge.utils.locations import Location, validate_location

EXAMPLE_SOURCE = "example"


def is_example_source(source: str | Location) -> bool:
    """The string always means the built-in graph. A Path of that name means it only if no such file exists."""
    if isinstance(source, str):
        return source == EXAMPLE_SOURCE
    return source == Path(EXAMPLE_SOURCE) and not source.exists()


def normalize_source_location(source: Any, name: str) -> str | Location:
    """Validate a path or a URL. The text of a path is kept, since `./example` is a path and `example` is not."""
    location = validate_location(source, name)
    return source if isinstance(source, str) and location == Path(source) else location
