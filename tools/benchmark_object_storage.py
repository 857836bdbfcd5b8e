"""Time `bigkge prepare` and `bigkge export` with local paths and with a bucket, and print the ratios.

    python -m tools.benchmark_object_storage --endpoint http://127.0.0.1:8333 --bucket NAME \\
        --work-directory DIRECTORY [--source SOURCE] [--model MODEL] [--formats zarr parquet tsv]

The bucket must exist, and the environment gives the credentials and the region. The source is uploaded before the
timing starts. Everything is written below a new prefix, which is deleted afterwards.
"""

import argparse
import os
import secrets
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from bigkge.graph.dataset import Dataset
from bigkge.utils.locations import Location, RemotePath, validate_location
from tools.arguments import add_work_directory_flag, create_parser
from tools.commands import run_bigkge
from tools.markdown_tables import print_table
from tools.timing import measure_seconds

type Timings = list[tuple[float, float]]  # the local and the remote seconds of each repetition


def delete_directory(directory: Location) -> None:
    if isinstance(directory, RemotePath):
        directory.file_system.delete_dir_contents(directory.object_path, missing_dir_ok=True)
    elif directory.exists():
        shutil.rmtree(directory)


def time_prepare(source: Path, local_directory: Path, remote_directory: RemotePath, repeat_count: int) -> Timings:
    remote_source = remote_directory / source.name
    for path in (source, *source.rglob("*")):
        if path.is_file():
            (remote_directory / str(path.relative_to(source.parent))).upload_file(path)
    fingerprints = set()

    def time_source(location: Location) -> float:
        seconds = measure_seconds(run_bigkge, "prepare", location, "--out", local_directory / "dataset")
        fingerprints.add(Dataset(local_directory / "dataset").fingerprint)
        delete_directory(local_directory)
        return seconds

    timings = [(time_source(source), time_source(remote_source)) for _ in range(repeat_count)]
    if len(fingerprints) > 1:
        raise RuntimeError(f"{source} and {remote_source} gave different datasets")
    return timings


def time_export(model: Path, directory: Location, format_name: str) -> float:
    seconds = measure_seconds(run_bigkge, "export", model, "--out", directory / f"model.{format_name}")
    delete_directory(directory)
    return seconds


def iterate_timings(args: argparse.Namespace, local: Path, remote: RemotePath) -> Iterator[tuple[str, Timings]]:
    """Local and remote runs alternate, so that a change in the machine's load affects both."""
    if args.source:
        yield "prepare", time_prepare(args.source.resolve(), local, remote, args.repeats)
    for format_name in args.formats if args.model else []:
        timings = [
            (time_export(args.model, local, format_name), time_export(args.model, remote, format_name))
            for _ in range(args.repeats)
        ]
        yield f"export to {format_name}", timings


def format_row(command: str, timings: Timings) -> list[str]:
    local_seconds, remote_seconds = map(statistics.median, zip(*timings, strict=True))
    return [command, f"{local_seconds:.1f}", f"{remote_seconds:.1f}", f"{remote_seconds / local_seconds:.2f}"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--endpoint", required=True, metavar="URL", help="address of the S3 server")
    parser.add_argument("--bucket", required=True, metavar="NAME")
    add_work_directory_flag(parser)
    parser.add_argument("--source", type=Path, help="file or directory of triples, for `prepare`")
    parser.add_argument("--model", type=Path, help="run or export, for `export`")
    parser.add_argument("--formats", nargs="+", choices=("zarr", "parquet", "tsv"), default=["zarr", "parquet"])
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is printed")
    args = parser.parse_args()

    os.environ["AWS_ENDPOINT_URL_S3"] = args.endpoint
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    prefix = f"bigkge-benchmark-{secrets.token_hex(4)}"
    remote = validate_location(f"s3://{args.bucket}/{prefix}", "--bucket")
    try:
        rows = [format_row(*result) for result in iterate_timings(args, args.work_directory / prefix, remote)]
    finally:
        delete_directory(remote)
    print_table(["command", "local, s", "bucket, s", "ratio"], rows)


if __name__ == "__main__":
    main()
