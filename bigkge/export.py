"""Write a model as a zarr group, or as Parquet or TSV. A run that is still training exports its best checkpoint."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from bigkge.cli.location_arguments import add_labels_flag, parse_existing_location, parse_location
from bigkge.cli.runner import CommandParser, run_main
from bigkge.config.export_formats import is_table_export, validate_export_suffix
lazy from bigkge.distributed.context import init_distributed, shutdown_distributed
lazy from bigkge.inference.labels import load_labels
lazy from bigkge.inference.model_export import export_model, export_shards, validate_export_output
lazy from bigkge.storage.labels import Labels
lazy from bigkge.storage.run_directory import open_snapshot, open_snapshot_on_all_ranks
lazy from bigkge.storage.table_export import list_table_paths
lazy from bigkge.utils.table_writers import require_output_outside_inputs


def build_parser() -> CommandParser:
    parser = CommandParser("export", __doc__)
    parser.add_argument("run", type=parse_existing_location, metavar="RUN", help="run directory, or an export")
    parser.add_argument(
        "--out",
        type=parse_location,
        required=True,
        metavar="FILE",
        help="new path or URL that ends in .zarr, .parquet or .tsv; the relations of NAME.tsv go to NAME.relations.tsv",
    )
    add_labels_flag(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export at --out")
    return parser


def _export_on_all_ranks(args: argparse.Namespace) -> None:
    context = init_distributed("cpu")
    if context is None:  # this rank is idle
        return
    snapshot = open_snapshot_on_all_ranks(context, args.run)
    context.run_on_rank_zero(lambda: validate_export_output(snapshot, args.out, args.overwrite))
    labels = load_labels(snapshot, args.run, args.labels) if context.rank == 0 else Labels()
    export_shards(context, snapshot, args.run, args.out, labels, args.overwrite)
    shutdown_distributed(context)


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    validate_export_suffix(args.out)
    if args.labels and is_table_export(args.out):
        for table_path in list_table_paths(args.out):
            require_output_outside_inputs(table_path, args.labels)

    is_rank_zero = os.environ.get("RANK", "0") == "0"
    if "RANK" in os.environ and isinstance(args.out, Path) and not is_table_export(args.out):
        _export_on_all_ranks(args)
    elif is_rank_zero:
        snapshot = open_snapshot(args.run)
        export_model(snapshot, args.run, args.out, load_labels(snapshot, args.run, args.labels), args.overwrite)
    if is_rank_zero:
        output_paths = list_table_paths(args.out) if is_table_export(args.out) else [args.out]
        print(f"Exported {' and '.join(map(str, output_paths))}", file=sys.stderr)


if __name__ == "__main__":
    run_main(main)
