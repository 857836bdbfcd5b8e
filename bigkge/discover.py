"""Write the most probable facts that the graph lacks, each with a probability."""

from collections.abc import Iterator, Sequence

lazy import pyarrow as pa

from bigkge.cli.arguments import (
    OUTPUT_SUFFIXES_HELP,
    add_dataset_flag,
    add_hardware_flags,
    add_model_argument,
    parse_positive_int,
)
from bigkge.cli.location_arguments import add_labels_flag, parse_location
from bigkge.cli.runner import CommandParser, run_main
from bigkge.config.discovery import DEFAULT_TOP
lazy from bigkge.discovery.facts import discover_facts
lazy from bigkge.distributed.context import init_distributed, shutdown_distributed
lazy from bigkge.inference.labels import load_labels
lazy from bigkge.storage.output_paths import require_unreserved_path
lazy from bigkge.storage.run_directory import open_snapshot_on_all_ranks, open_training_dataset
lazy from bigkge.utils.arrays import to_numpy
lazy from bigkge.utils.table_writers import write_tables


def build_parser() -> CommandParser:
    parser = CommandParser("discover", __doc__)
    add_model_argument(parser)
    add_dataset_flag(parser)
    parser.add_argument(
        "--out", type=parse_location, required=True, metavar="FILE", help=f"output file: {OUTPUT_SUFFIXES_HELP}"
    )
    parser.add_argument(
        "--top",
        type=parse_positive_int,
        default=DEFAULT_TOP,
        metavar="N",
        help="number of facts (default: %(default)s)",
    )
    parser.add_argument(
        "--relation", action="append", metavar="NAME", help="search only this relation; may be repeated (default: all)"
    )
    add_labels_flag(parser)
    add_hardware_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)

    context = init_distributed(args.device, args.threads)
    if context is None:  # this rank is idle
        return
    snapshot = open_snapshot_on_all_ranks(context, args.model)
    dataset = open_training_dataset(snapshot, args.model, args.data)

    def iterate_tables() -> Iterator[pa.Table]:
        """Run the search only when `write_tables` has checked the output path and opened its file."""
        labels = load_labels(snapshot, args.model, args.labels)
        facts = discover_facts(context, snapshot, dataset, args.relation, args.top)
        yield labels.add_columns(facts)
        expected_count = to_numpy(facts["probability"]).sum()
        context.log_on_rank_zero(f"Found {len(facts):,} facts, whose probabilities sum to {expected_count:,.1f}")

    if context.rank == 0:
        require_unreserved_path(args.out)
        write_tables(iterate_tables(), args.out, args.labels)
    else:
        discover_facts(context, snapshot, dataset, args.relation, args.top)
    shutdown_distributed(context)


if __name__ == "__main__":
    run_main(main)
