"""Convert a source directory to the input formats of the baseline trainers, and cache the result."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from bigkge.utils.atomic_write import atomic_path
from tools.tsv_files import SPLITS, find_split_file


class EncodedGraph(NamedTuple):
    """The names in id order, and each split as a table of ids with the columns head, relation and tail."""

    entity_names: pa.Array
    relation_names: pa.Array
    splits: dict[str, pa.Table]


@contextmanager
def create_temporary_directory(work_directory: Path) -> Iterator[Path]:
    """Yield the absolute path of an empty directory in `work_directory`, and delete it on exit."""
    work_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_directory.resolve()) as directory:
        yield Path(directory)


@contextmanager
def decompress_splits(source: Path, work_directory: Path) -> Iterator[list[Path]]:
    """Yield an uncompressed temporary file for each split, so that decompression is excluded from import times."""
    with create_temporary_directory(work_directory) as directory:
        for split in SPLITS:
            with pa.input_stream(find_split_file(source, split)) as stream, (directory / split).open("wb") as file:
                shutil.copyfileobj(stream, file)
        yield [directory / split for split in SPLITS]


def get_cached_inputs(source: Path, work_directory: Path, format_name: str, convert: Callable[[Path], object]) -> Path:
    """Return the directory with `source` in the given format. On a cache miss, `convert(directory)` writes it."""
    # The key includes sizes and modification times, so that a source rewritten at the same path is converted again.
    paths = [find_split_file(source.resolve(), split) for split in SPLITS]
    signature = repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    digest = hashlib.sha256(signature.encode()).hexdigest()[:8]
    input_directory = work_directory.resolve() / f"{source.name}-{digest}-{format_name}"
    if not input_directory.exists():
        with atomic_path(input_directory) as staging_directory:
            staging_directory.mkdir()
            convert(staging_directory)
    return input_directory


def encode_graph(source: Path) -> EncodedGraph:
    """Read the splits with pyarrow and replace each name by an integer id."""
    tables = {split: _read_name_table(find_split_file(source, split)) for split in SPLITS}
    heads, relations, tails = pa.concat_tables(tables.values()).columns
    encoded_entities = pa.concat_arrays(heads.chunks + tails.chunks).dictionary_encode()
    encoded_relations = relations.combine_chunks().dictionary_encode()
    id_table = pa.table(
        {
            "head": encoded_entities.indices[: len(heads)],
            "relation": encoded_relations.indices,
            "tail": encoded_entities.indices[len(heads) :],
        }
    )
    splits = {}
    offset = 0
    for split, table in tables.items():
        splits[split] = id_table.slice(offset, len(table))
        offset += len(table)
    return EncodedGraph(encoded_entities.dictionary, encoded_relations.dictionary, splits)


def write_id_table(path: Path, table: pa.Table, first_line: str = "") -> None:
    """Write `first_line`, then `table` as tab-separated text without a header."""
    with path.open("wb") as file:
        file.write(first_line.encode())
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, delimiter="\t"))


def _read_name_table(path: Path) -> pa.Table:
    column_names = ["f0", "f1", "f2"]
    column_types = dict.fromkeys(column_names, pa.large_string())
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(include_columns=column_names, column_types=column_types),
    )
