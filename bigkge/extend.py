"""Add entities, relations and triples to a trained model, as a new run. Existing rows keep their ids and values."""

from collections.abc import Sequence

from bigkge.cli.arguments import (
    add_hardware_flags,
    add_read_flags,
    add_split_flags,
    get_config_flags,
    get_read_options,
    parse_existing_path,
    parse_path,
    parse_positive_int,
    parse_source,
)
from bigkge.cli.location_arguments import add_labels_flag
from bigkge.cli.runner import CommandParser, run_main
from bigkge.config.overrides import validate_overrides
lazy from bigkge.distributed.context import init_single_process
lazy from bigkge.jobs.extend import ExtendJobConfig, run_extension
lazy from bigkge.storage.output_paths import require_unreserved_job_path


def build_parser() -> CommandParser:
    parser = CommandParser("extend", __doc__)
    parser.add_argument("run", type=parse_existing_path, metavar="RUN", help="run to extend, which is not modified")
    parser.add_argument("--data", type=parse_source, required=True, metavar="SOURCE", help="triples to add")
    parser.add_argument("--out", type=parse_path, required=True, metavar="RUN2", help="directory of the extended run")
    parser.add_argument(
        "--base-data", type=parse_path, metavar="DATASET", help="prepared dataset of RUN, if it has moved"
    )
    parser.add_argument(
        "--epochs", type=int, metavar="N", help="number of passes over the new triples (default: 8 to 200)"
    )
    parser.add_argument("--rate", type=float, metavar="X", help="Adagrad learning rate for the new embeddings")
    parser.add_argument(
        "--further-epochs",
        type=parse_positive_int,
        default=0,
        metavar="N",
        help="afterwards, train all embeddings on all triples for N epochs",
    )
    add_labels_flag(parser)
    add_hardware_flags(parser)
    add_read_flags(parser)
    add_split_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    overrides = validate_overrides(get_config_flags(args, names=("epochs", "rate")), "extend")
    read_options = get_read_options(args)
    require_unreserved_job_path(args.out)

    job_config = ExtendJobConfig(
        base_path=args.run,
        source=args.data,
        output_directory=args.out,
        read_options=read_options,
        base_dataset_path=args.base_data,
        labels_path=args.labels,
        epochs=overrides.get("epochs"),
        learning_rate=overrides.get("rate"),
        further_epochs=args.further_epochs,
    )
    context = init_single_process("extend", args.device, args.threads)
    run_extension(context, job_config)


if __name__ == "__main__":
    run_main(main)
