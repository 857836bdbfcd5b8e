"""The interface of an opened source of triples."""

from collections.abc import Iterator
from typing import Protocol

from bigkge.config.read_options import ReadOptions
from bigkge.readers.batch import ParseTask, ReadReport
from bigkge.utils.locations import Location


class TripleSource(Protocol):
    splits: list[str]  # train is first
    paths: list[Location]  # the files that are read

    def describe_split(self, split: str) -> str:
        """Return the origin of `split`, for messages."""

    def compute_signature(self) -> object:
        """Return a value that is cheap to compute, and whose `repr` changes when the triples change."""

    def iterate_tasks(self, options: ReadOptions, report: ReadReport) -> Iterator[tuple[str, ParseTask]]:
        """Yield (split, task) for each batch, in the order of the rows."""

    def validate_counts(self) -> None:
        """Check the row counts that the files declare. Call it after every task has run."""
