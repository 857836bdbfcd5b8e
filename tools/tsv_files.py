"""Read and write source directories, which contain one `.tsv` or `.tsv.gz` file per split."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bigkge.config.read_options import DEFAULT_READ_OPTIONS
from bigkge.readers.batch import ReadReport
from bigkge.readers.sources import iterate_batches, open_single_split

SPLITS = ("train", "valid", "test")


class NamedTriple(NamedTuple):
    head: str
    relation: str
    tail: str


def find_split_file(source: Path, split: str) -> Path:
    uncompressed_path = source / f"{split}.tsv"
    return uncompressed_path if uncompressed_path.exists() else source / f"{split}.tsv.gz"


def read_split(source: Path, split: str) -> list[NamedTriple]:
    return read_triples(find_split_file(source, split))


def read_triples(path: Path) -> list[NamedTriple]:
    triples: list[NamedTriple] = []
    for batch in iterate_batches(open_single_split(path), DEFAULT_READ_OPTIONS, ReadReport()):
        columns = [column.to_pylist() for column in (batch.head, batch.relation, batch.tail)]
        triples += map(NamedTriple, *columns, strict=True)
    return triples


def write_rows(path: Path, rows: Iterable[Sequence[object]]) -> Path:
    """Write `rows` as tab-separated text and return `path`.

    An unchanged file is not rewritten. It keeps its modification time, so a finished run on it is not repeated.
    """
    text = "".join("\t".join(map(str, row)) + "\n" for row in rows)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def write_source(directory: Path, **splits: Iterable[Sequence[str]]) -> Path:
    """Write one file per split and return `directory`."""
    for split, triples in splits.items():
        write_rows(directory / f"{split}.tsv", triples)
    return directory
