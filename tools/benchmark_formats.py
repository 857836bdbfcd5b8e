"""Write one synthetic graph in each input format, and print the rate of `bigkge prepare` for each.

    python -m tools.benchmark_formats --work-directory DIRECTORY [--scale 0.1] [--formats TSV Turtle]

The graph is the training split of `tools.synth_graph`, with IRIs as names, so every format must give one fingerprint.
"""

import argparse
import lzma
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bigkge.graph.dataset import Dataset
from bigkge.utils.arrays import TEXT, get_string_buffers
from tools import synth_graph
from tools.arguments import add_work_directory_flag, create_parser
from tools.commands import run_bigkge
from tools.markdown_tables import print_table

ROLES = ("head", "relation", "tail")
NAMESPACE = "http://example.org/"
BATCH_ROWS = 1 << 18
TSV_TEMPLATE = "{}\t{}\t{}\n"


def format_lines(table: pa.Table, template: str) -> Iterator[memoryview]:
    """Yield the text of the rows, with one column in each `{}` of `template`."""
    literals = [pa.scalar(literal, TEXT) for literal in template.split("{}")]
    for batch in table.to_batches(BATCH_ROWS):
        pieces = [literals[0]]
        for column, literal in zip(batch.columns, literals[1:], strict=True):
            pieces += [column.cast(TEXT), literal]
        _, text = get_string_buffers(pc.binary_join_element_wise(*pieces, pa.scalar("", TEXT)))
        yield text.data


def write_text(table: pa.Table, path: Path, template: str = TSV_TEMPLATE, preamble: str = "") -> None:
    """The suffix of `path` selects the compression."""
    with lzma.open(path, "wb", preset=1) if path.suffix == ".xz" else pa.output_stream(path) as file:
        file.write(preamble.encode())
        for text in format_lines(table, template):
            file.write(text)


def write_zip(table: pa.Table, path: Path) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("graph/train.tsv", "w", force_zip64=True) as file,
    ):
        file.writelines(format_lines(table, TSV_TEMPLATE))


def write_turtle(table: pa.Table, path: Path) -> None:
    local_names = pa.table({role: pc.utf8_slice_codeunits(table[role], len(NAMESPACE)) for role in ROLES})
    write_text(local_names, path, ":{} :{} :{} .\n", f"@prefix : <{NAMESPACE}> .\n")


def write_libkge(table: pa.Table, directory: Path) -> None:
    directory.mkdir()
    entities = pc.unique(pa.chunked_array(table["head"].chunks + table["tail"].chunks))
    relations = pc.unique(table["relation"])
    for file_name, names in (("entity_ids.del", entities), ("relation_ids.del", relations)):
        write_text(pa.table({"id": pa.arange(0, len(names)), "name": names}), directory / file_name, "{}\t{}\n")
    ids = {role: pc.index_in(table[role], relations if role == "relation" else entities) for role in ROLES}
    write_text(pa.table(ids), directory / "train.del")


# format -> (the name of the source, its writer)
WRITERS: dict[str, tuple[str, Callable[[pa.Table, Path], None]]] = {
    "TSV": ("graph.tsv", write_text),
    "gzip": ("graph.tsv.gz", write_text),
    "xz": ("graph.tsv.xz", write_text),
    "zip": ("graph.zip", write_zip),
    "Parquet": ("graph.parquet", pq.write_table),
    "JSONL": ("graph.jsonl", partial(write_text, template='{"head": "{}", "relation": "{}", "tail": "{}"}\n')),
    "N-Triples": ("graph.nt", partial(write_text, template="<{}> <{}> <{}> .\n")),
    "N-Quads": ("graph.nq", partial(write_text, template=f"<{{}}> <{{}}> <{{}}> <{NAMESPACE}graph> .\n")),
    "Turtle": ("graph.ttl", write_turtle),
    "LibKGE": ("libkge", write_libkge),
}


def generate_graph(directory: Path, scale: float) -> pa.Table:
    synth_graph.main([str(directory), f"--scale={scale}"])
    table = pyarrow.csv.read_csv(
        directory / "train.tsv", pyarrow.csv.ReadOptions(column_names=ROLES), pyarrow.csv.ParseOptions(delimiter="\t")
    )
    # A prefixed name in Turtle cannot contain a slash.
    local_names = {role: pc.replace_substring(table[role], "/", "_") for role in ROLES}
    return pa.table({role: pc.utf8_replace_slice(names, 0, 1, NAMESPACE) for role, names in local_names.items()})


def measure_formats(table: pa.Table, format_names: list[str], work_directory: Path) -> Iterator[list[str]]:
    """Yield a row of results for each format. The time includes the start of the process."""
    fingerprints = set()
    for format_name in format_names:
        source_name, write_source = WRITERS[format_name]
        directory = work_directory / format_name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        write_source(table, directory / source_name)
        start_time = time.perf_counter()
        run_bigkge("prepare", directory / source_name, "--out", directory / "dataset")
        seconds = time.perf_counter() - start_time
        fingerprints.add(Dataset(directory / "dataset").fingerprint)
        if len(fingerprints) > 1:
            raise SystemExit(f"{format_name} gives a different fingerprint than {format_names[0]}")
        shutil.rmtree(directory)
        yield [format_name, f"{seconds:.1f}", f"{len(table) / seconds:,.0f}"]


def build_parser() -> argparse.ArgumentParser:
    parser = create_parser(__doc__)
    add_work_directory_flag(parser)
    parser.add_argument("--scale", type=float, default=0.1, help="the graph's size as a fraction of FB5M's")
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    return parser


def main(arguments: list[str] | None = None) -> None:
    args = build_parser().parse_args(arguments)
    table = generate_graph(args.work_directory / "graph", args.scale)
    print_table(["format", "seconds", "triples/s"], measure_formats(table, args.formats, args.work_directory))


if __name__ == "__main__":
    main()
