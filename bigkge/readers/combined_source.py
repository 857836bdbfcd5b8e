"""A source whose splits are given separately, as in `fit({"train": frame, "test": "test.tsv"})`."""

from collections.abc import Iterator

from bigkge.config.read_options import ReadOptions
from bigkge.readers.batch import ParseTask, ReadReport
from bigkge.readers.triple_source import TripleSource


class CombinedSource:
    """Implements `TripleSource`. Each of its sources has a single split, and train is first."""

    def __init__(self, source_by_split: dict[str, TripleSource]) -> None:
        self._source_by_split = source_by_split
        self.splits = list(source_by_split)
        self.paths = [path for source in source_by_split.values() for path in source.paths]

    def describe_split(self, split: str) -> str:
        return self._source_by_split[split].describe_split("train")

    def compute_signature(self) -> object:
        return [(split, source.compute_signature()) for split, source in self._source_by_split.items()]

    def iterate_tasks(self, options: ReadOptions, report: ReadReport) -> Iterator[tuple[str, ParseTask]]:
        for split, source in self._source_by_split.items():
            for _, task in source.iterate_tasks(options, report):
                yield split, task

    def validate_counts(self) -> None:
        for source in self._source_by_split.values():
            source.validate_counts()
