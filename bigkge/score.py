"""Score every triple in a file, in the file's order. A higher score is more plausible."""

import sys
from collections.abc import Sequence

from bigkge.cli.arguments import OUTPUT_SUFFIXES_HELP, add_model_argument, add_read_flags, get_read_options
from bigkge.cli.inference_arguments import add_device_flag
from bigkge.cli.location_arguments import add_labels_flag, parse_location
from bigkge.cli.runner import CommandParser, run_main
lazy from bigkge.cli.display.score_status import StatusCounter
lazy from bigkge.inference.score_tables import iterate_score_tables
lazy from bigkge.inference.stored_model import StoredModel
lazy from bigkge.readers.batch import ReadReport
lazy from bigkge.storage.output_paths import require_unreserved_path
lazy from bigkge.utils.table_writers import write_tables


def build_parser() -> CommandParser:
    parser = CommandParser("score", __doc__)
    add_model_argument(parser)
    parser.add_argument(
        "file", type=parse_location, metavar="FILE", help="file of triples, in any format that `prepare` reads"
    )
    parser.add_argument(
        "--out", type=parse_location, required=True, metavar="FILE", help=f"output file: {OUTPUT_SUFFIXES_HELP}"
    )
    add_labels_flag(parser)
    add_device_flag(parser)
    add_read_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    read_options = get_read_options(args)
    require_unreserved_path(args.out)

    model = StoredModel(args.model, device_name=args.device, labels_path=args.labels)
    read_report = ReadReport()
    status_counter = StatusCounter(model)
    tables = iterate_score_tables(model, args.file, read_options, read_report)
    write_tables(status_counter.count_statuses(tables), args.out, args.file, args.labels)
    print(status_counter.format_summary(read_report), file=sys.stderr)


if __name__ == "__main__":
    run_main(main)
