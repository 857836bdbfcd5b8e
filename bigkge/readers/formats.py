"""Dispatch from a file's format to its reader. To add a format, add an entry to FILE_FORMATS."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from bigkge.errors import InputError
from bigkge.readers.arrow import is_parquet, iterate_parquet_tasks
from bigkge.readers.batch import RecordTask
from bigkge.readers.delimited import iterate_delimited_tasks
from bigkge.readers.input_file import InputFile
from bigkge.readers.json_lines import is_json_lines, iterate_json_lines_tasks
from bigkge.readers.rdf import is_line_based_rdf, is_turtle, iterate_line_based_tasks, iterate_turtle_tasks
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location


class FileFormat(NamedTuple):
    matches_file: Callable[[InputFile], bool]
    iterate_tasks: Callable[[InputFile], Iterator[RecordTask]]


# The first match is used. Binary formats come first, because reading `InputFile.first_block` rejects a binary file.
FILE_FORMATS = (
    FileFormat(lambda file: is_parquet(file.path), iterate_parquet_tasks),
    FileFormat(is_json_lines, iterate_json_lines_tasks),
    FileFormat(is_turtle, iterate_turtle_tasks),
    FileFormat(is_line_based_rdf, iterate_line_based_tasks),
)


def iterate_file_tasks(file: InputFile) -> Iterator[RecordTask]:
    """Return the tasks that parse `file`, in order. A file that matches no format is delimited text."""
    for file_format in FILE_FORMATS:
        if file_format.matches_file(file):
            return file_format.iterate_tasks(file)
    return iterate_delimited_tasks(file)


def require_existing_path(path: Location) -> None:
    if not path.exists():
        raise InputError(f"{escape_control_characters(path)} does not exist")
