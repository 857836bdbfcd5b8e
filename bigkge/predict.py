"""List the best candidates for a triple's missing head, relation or tail.

Give the other two, a file of queries, or only a relation to list the best tails for each of its heads.
"""

import json
import sys
import warnings
from collections.abc import Sequence

lazy import pyarrow as pa

from bigkge.cli.arguments import (
    OUTPUT_SUFFIXES_HELP,
    add_dataset_flag,
    add_model_argument,
    add_read_flags,
    get_read_options,
    parse_positive_int,
)
from bigkge.cli.inference_arguments import add_candidates_flag, add_device_flag
from bigkge.cli.location_arguments import add_labels_flag, parse_location
from bigkge.cli.runner import CommandParser, run_main
lazy from bigkge.cli.display.predictions import print_predictions
lazy from bigkge.inference.candidate_names import get_candidates_path
lazy from bigkge.inference.predictor import Predictor, SearchOptions
lazy from bigkge.inference.query_file import predict_query_file
lazy from bigkge.inference.stored_model import StoredModel
lazy from bigkge.storage.output_paths import require_unreserved_path
lazy from bigkge.utils.table_writers import write_tables


def build_parser() -> CommandParser:
    parser = CommandParser("predict", __doc__)
    add_model_argument(parser)
    add_dataset_flag(parser)
    for role in ("head", "relation", "tail"):
        parser.add_argument(
            f"--{role}", metavar="NAME", help=f"the query's {role}; write --{role}=NAME if the name starts with -"
        )
    parser.add_argument(
        "--queries", type=parse_location, metavar="FILE", help="file of triples, each with ? in the position to predict"
    )
    parser.add_argument(
        "--top",
        type=parse_positive_int,
        default=10,
        metavar="K",
        help="number of predictions for each query (default: %(default)s)",
    )
    parser.add_argument(
        "--keep-known", action="store_true", help="list training triples and the query's own entity too"
    )
    add_candidates_flag(parser)
    parser.add_argument(
        "--mark-unknown",
        action="store_true",
        help="with --queries, mark each query that has an unknown name in a column `status`, and answer the others",
    )
    add_labels_flag(parser)
    add_device_flag(parser)
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument("--json", action="store_true", help="print the predictions as JSON")
    output_group.add_argument("--out", type=parse_location, metavar="FILE", help=f"output file: {OUTPUT_SUFFIXES_HELP}")
    add_read_flags(parser)
    return parser


def _print_warning(message: Warning | str, *_arguments: object, **_keywords: object) -> None:
    print(f"bigkge: {message}", file=sys.stderr)


def main(arguments: Sequence[str]) -> None:
    parser = build_parser()
    args = parser.parse_args(arguments)
    query = (args.head, args.relation, args.tail)
    given_name_count = sum(name is not None for name in query)
    is_for_every_head = given_name_count == 1 and args.relation is not None and not args.queries
    if given_name_count != (0 if args.queries else 2) and not is_for_every_head:
        parser.error("give exactly two of --head, --relation and --tail, or only --relation, or else --queries")
    if args.mark_unknown and not args.queries:
        parser.error("--mark-unknown needs --queries")
    if args.out:
        require_unreserved_path(args.out)

    options = SearchOptions(args.top, args.keep_known, args.candidates, get_read_options(args))
    predictor = Predictor(StoredModel(args.model, args.data, args.device, args.labels))
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        if args.queries:
            tables = predict_query_file(predictor, args.queries, options, args.mark_unknown)
        elif is_for_every_head:
            tables = predictor.answer_every_head(args.relation, options)
        else:
            tables = iter([predictor.answer_query(query, options)])
        if args.out:
            write_tables(tables, args.out, args.queries, args.labels, get_candidates_path(args.candidates))
        elif args.json:
            print(json.dumps(pa.concat_tables(tables).to_pylist()))
        else:
            print_predictions(pa.concat_tables(tables))


if __name__ == "__main__":
    run_main(main)
