"""Train embeddings, export them to RUN/embeddings.zarr, and rank the test split. The same command resumes a run."""

from collections.abc import Sequence

from bigkge.cli.arguments import (
    add_config_flags,
    add_config_source_flags,
    add_hardware_flags,
    add_read_flags,
    add_split_flags,
    get_config_flags,
    get_read_options,
    parse_path,
    parse_positive_int,
    parse_seconds,
    parse_source,
)
from bigkge.cli.location_arguments import add_labels_flag, parse_location
from bigkge.cli.runner import CommandParser, run_main
from bigkge.config.example_source import EXAMPLE_SOURCE
from bigkge.config.overrides import merge_overrides
from bigkge.errors import JobInterrupted
lazy from bigkge.cli.display.link_prediction import print_link_prediction_report
lazy from bigkge.distributed.context import init_distributed, shutdown_distributed
lazy from bigkge.jobs.train import TrainJobConfig, run_training
lazy from bigkge.storage.output_paths import require_unreserved_job_path


def build_parser() -> CommandParser:
    parser = CommandParser("train", __doc__)
    parser.add_argument(
        "--data",
        type=parse_source,
        metavar="SOURCE|DATASET",
        help="triple files or a prepared dataset (default: the built-in example graph)",
    )
    parser.add_argument("--out", type=parse_path, required=True, metavar="RUN", help="run directory, for all output")
    parser.add_argument(
        "--init",
        type=parse_location,
        metavar="MODEL",
        help="start from a run, an export or a Parquet file of names and vectors, matched by name",
    )
    add_labels_flag(parser)
    add_config_source_flags(parser)
    parser.add_argument(
        "--no-evaluate",
        action="store_true",
        help="skip validation, early stopping, calibration and the final evaluation",
    )
    parser.add_argument(
        "--checkpoint-seconds",
        type=parse_seconds,
        default=300,
        metavar="S",
        help="interval between checkpoints (default: %(default)s)",
    )
    add_config_flags(parser)
    hardware_group = add_hardware_flags(parser)
    hardware_group.add_argument(
        "--transport",
        choices=("auto", "shared", "exchange"),
        default="auto",
        help="how ranks access each other's rows: shared memory, or all-to-all exchange (default: auto)",
    )
    hardware_group.add_argument(
        "--step", type=parse_positive_int, metavar="N", help="number of triples that a rank trains between exchanges"
    )
    add_read_flags(parser)
    add_split_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    overrides = merge_overrides(args.preset, args.config, get_config_flags(args))
    read_options = get_read_options(args)
    require_unreserved_job_path(args.out)

    context = init_distributed(args.device, args.threads, keep_every_rank=args.transport == "exchange")
    if context is None:  # this rank is idle
        return
    if args.data is None:
        context.log_on_rank_zero("No --data was given, so this trains on the built-in example graph.")
    job_config = TrainJobConfig(
        source=EXAMPLE_SOURCE if args.data is None else args.data,
        output_directory=args.out,
        overrides=overrides,
        init_path=args.init,
        labels_path=args.labels,
        read_options=read_options,
        transport_name=args.transport,
        step_size=args.step,
        evaluate=not args.no_evaluate,
        checkpoint_seconds=args.checkpoint_seconds,
    )
    try:
        report = run_training(context, job_config)
    except JobInterrupted:  # every rank raises it, so the collective shutdown is safe
        shutdown_distributed(context)
        raise
    if report and context.rank == 0:
        print_link_prediction_report(report)
    shutdown_distributed(context)


if __name__ == "__main__":
    run_main(main)
