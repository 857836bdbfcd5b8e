"""Command-line arguments that the tools share."""

import argparse
from pathlib import Path


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_work_directory_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-directory",
        type=Path,
        required=True,
        metavar="DIRECTORY",
        help="stores intermediate files and results between runs",
    )
