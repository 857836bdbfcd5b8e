"""Rank the facts that a text states about pairs of entities: by the text, by the model, and by both."""

import json
from collections.abc import Sequence

from bigkge.cli.arguments import (
    add_dataset_flag,
    add_model_argument,
    add_read_flags,
    get_read_options,
    parse_positive_int,
)
from bigkge.cli.location_arguments import parse_location
from bigkge.cli.runner import CommandParser, run_main
lazy from bigkge.cli.display.extraction import format_extraction_summary
lazy from bigkge.jobs.extract import ExtractJobConfig, run_extraction
lazy from bigkge.storage.output_paths import require_unreserved_path


def build_parser() -> CommandParser:
    parser = CommandParser("extract", __doc__)
    add_model_argument(parser)
    add_dataset_flag(parser)
    text_group = parser.add_mutually_exclusive_group(required=True)
    text_group.add_argument(
        "--mentions",
        type=parse_location,
        metavar="FILE",
        help="file of head, tail, text, on which a text model is trained",
    )
    text_group.add_argument(
        "--text-scores",
        type=parse_location,
        metavar="FILE",
        help="file of head, relation, tail, score, from your own text model",
    )
    parser.add_argument(
        "--out",
        type=parse_location,
        required=True,
        metavar="DIRECTORY",
        help="output directory for the ranked facts and the precision-recall curves",
    )
    parser.add_argument(
        "--pairs", type=parse_location, metavar="FILE", help="file of head, tail pairs to extract facts for"
    )
    parser.add_argument(
        "--labels", type=parse_location, metavar="FILE", help="file of true or labelled triples to evaluate against"
    )
    parser.add_argument(
        "--valid-labels",
        type=parse_location,
        metavar="FILE",
        help="file of true or labelled triples about other pairs, on which to learn how to combine text and graph",
    )
    parser.add_argument(
        "--top-relations",
        type=parse_positive_int,
        default=10,
        metavar="N",
        help="add 1 to a fact's text score if its relation is in the model's top N (default: %(default)s)",
    )
    parser.add_argument(
        "--no-relation",
        default="NA",
        metavar="NAME",
        help="the name in --text-scores that means no relation (default: %(default)s)",
    )
    parser.add_argument(
        "--format",
        choices=("tsv", "csv", "parquet", "json", "jsonl"),
        default="tsv",
        help="file format of the output tables (default: %(default)s)",
    )
    add_read_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    read_options = get_read_options(args)
    require_unreserved_path(args.out)

    job_config = ExtractJobConfig(
        model_path=args.model,
        output_directory=args.out,
        mentions_path=args.mentions,
        text_scores_path=args.text_scores,
        pairs_path=args.pairs,
        labels_path=args.labels,
        valid_labels_path=args.valid_labels,
        dataset_path=args.data,
        top_relation_count=args.top_relations,
        no_relation_name=args.no_relation,
        output_format=args.format,
        read_options=read_options,
    )
    summary = run_extraction(job_config)
    print(json.dumps(summary) if args.json else format_extraction_summary(summary))


if __name__ == "__main__":
    run_main(main)
