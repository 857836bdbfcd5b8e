"""Search a grid of hyperparameters on the valid split, and keep the best model as the run DIRECTORY/best.

The same command resumes a search.
"""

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
    parse_source,
)
from bigkge.cli.runner import CommandParser, run_main
from bigkge.config.overrides import merge_overrides
from bigkge.config.search_space import METRICS, read_grid
lazy from bigkge.distributed.context import init_single_process
lazy from bigkge.jobs.tune import TuneJobConfig, run_tuning
lazy from bigkge.storage.output_paths import require_unreserved_job_path


def build_parser() -> CommandParser:
    parser = CommandParser("tune", __doc__)
    parser.add_argument(
        "--data",
        type=parse_source,
        required=True,
        metavar="SOURCE|DATASET",
        help="triple files or a prepared dataset, with a valid split",
    )
    parser.add_argument(
        "--out",
        type=parse_path,
        required=True,
        metavar="DIRECTORY",
        help="output directory for the trials, best and best.toml",
    )
    parser.add_argument(
        "--grid",
        default="default",
        metavar="NAME|FILE.toml",
        help="grid to search: default, paper-transh, paper-transe, or a file",
    )
    parser.add_argument(
        "--trials", type=parse_positive_int, metavar="N", help="number of grid points to sample (default: all)"
    )
    parser.add_argument(
        "--metric",
        choices=METRICS,
        default="mrr",
        help="metric to optimize: a filtered ranking metric, or classification accuracy (default: %(default)s)",
    )
    add_config_source_flags(parser)
    add_config_flags(parser)
    add_hardware_flags(parser)
    add_read_flags(parser)
    add_split_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    base_overrides = merge_overrides(args.preset, args.config, {})
    grid = read_grid(args.grid, base_overrides, get_config_flags(args))
    read_options = get_read_options(args)
    require_unreserved_job_path(args.out)

    job_config = TuneJobConfig(
        source=args.data,
        output_directory=args.out,
        grid=grid,
        trial_count=args.trials,
        metric=args.metric,
        read_options=read_options,
    )
    context = init_single_process("tune", args.device, args.threads)
    best_config_toml = run_tuning(context, job_config)
    print(best_config_toml, end="")


if __name__ == "__main__":
    run_main(main)
