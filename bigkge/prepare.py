"""Convert triple files into a dataset: shuffled integer triples, vocabularies and relation statistics."""

from collections.abc import Sequence

lazy from rich.console import Console
lazy from rich.status import Status

from bigkge.cli.arguments import add_read_flags, add_split_flags, get_read_options, parse_path, parse_source
from bigkge.cli.runner import CommandParser, run_main
lazy from bigkge.cli.display.dataset import format_dataset_summary
lazy from bigkge.cli.display.text import escape_unencodable
lazy from bigkge.graph.preparation import prepare
lazy from bigkge.storage.output_paths import require_unreserved_path


def build_parser() -> CommandParser:
    parser = CommandParser("prepare", __doc__)
    parser.add_argument(
        "source",
        type=parse_source,
        metavar="SOURCE",
        help="a triple file, a directory with a train file and optional valid and test files, or `example`",
    )
    parser.add_argument("--out", type=parse_path, required=True, metavar="DATASET", help="dataset directory to create")
    add_read_flags(parser)
    add_split_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    read_options = get_read_options(args)
    require_unreserved_path(args.out, is_dataset_output=True)

    with Status("reading", console=Console(stderr=True)) as status:
        dataset = prepare(args.source, args.out, read_options, progress=status.update)
    print(escape_unencodable(format_dataset_summary(dataset)))


if __name__ == "__main__":
    run_main(main)
