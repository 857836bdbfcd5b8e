"""The arguments that may be a local path or a URL."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bigkge.errors import InputError
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location, validate_location


@contextmanager
def convert_input_errors() -> Iterator[None]:
    """Raise an InputError as the type whose message argparse prints with the argument's name."""
    try:
        yield
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_location(text: str) -> Location:
    with convert_input_errors():
        return validate_location(text, "the path")


def parse_existing_location(text: str) -> Location:
    """Reject a missing local path before torch is imported. A missing object is reported when it is opened.

    A rank of a distributed job skips the check: if it exited before the rendezvous, the other ranks would wait for it.
    """
    location = parse_location(text)
    if isinstance(location, Path) and "RANK" not in os.environ and not location.exists():
        raise argparse.ArgumentTypeError(f"{escape_control_characters(text)} does not exist")
    return location


def add_labels_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--labels",
        type=parse_location,
        metavar="FILE",
        help="file of names and readable labels, such as Q42 and Douglas Adams (default: the labels stored earlier)",
    )
