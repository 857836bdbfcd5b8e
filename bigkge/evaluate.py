"""Measure link prediction: rank each held-out triple's head and tail among all entities."""

import json
from collections.abc import Sequence

from bigkge.cli.arguments import (
    add_dataset_flag,
    add_hardware_flags,
    add_model_argument,
    add_read_flags,
    get_read_options,
    parse_positive_int,
)
from bigkge.cli.inference_arguments import add_candidates_flag
from bigkge.cli.location_arguments import add_labels_flag, parse_existing_location
from bigkge.cli.runner import CommandParser, run_main
lazy from bigkge.cli.display.link_prediction import print_link_prediction_report
lazy from bigkge.distributed.context import init_distributed, shutdown_distributed
lazy from bigkge.inference.model_evaluation import EvaluationOptions, evaluate_stored_model
lazy from bigkge.inference.stored_model import StoredModel
lazy from bigkge.storage.run_directory import open_snapshot_on_all_ranks


def build_parser() -> CommandParser:
    parser = CommandParser("evaluate", __doc__)
    add_model_argument(parser)
    add_dataset_flag(parser)
    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument("--split", choices=("test", "valid"), help="split to rank (default: test)")
    source_group.add_argument(
        "--triples", type=parse_existing_location, metavar="FILE", help="file of triples to rank instead of a split"
    )
    parser.add_argument(
        "--skip-unknown", action="store_true", help="skip and count the rows of --triples that have an unknown name"
    )
    parser.add_argument(
        "--relation", action="append", metavar="NAME", help="rank only the triples of this relation; may be repeated"
    )
    add_candidates_flag(parser)
    parser.add_argument("--limit", type=parse_positive_int, metavar="N", help="rank a seeded sample of N triples")
    parser.add_argument("--by-relation", action="store_true", help="add a table with a row for each relation")
    parser.add_argument("--json", action="store_true", help="print all metrics as JSON")
    add_labels_flag(parser)
    add_hardware_flags(parser)
    add_read_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)
    read_options = get_read_options(args)

    context = init_distributed(args.device, args.threads)
    if context is None:  # this rank is idle
        return
    snapshot = open_snapshot_on_all_ranks(context, args.model)
    model = StoredModel(args.model, args.data, labels_path=args.labels, snapshot=snapshot)
    label_by_relation = model.get_relation_labels() if args.by_relation else None
    options = EvaluationOptions(
        split=args.split,
        limit=args.limit,
        relations=args.relation,
        triples=args.triples,
        skip_unknown=args.skip_unknown,
        candidates=args.candidates,
        read_options=read_options,
    )
    report = evaluate_stored_model(context, model, options)
    if context.rank == 0:
        if args.json:
            print(json.dumps(report))
        else:
            print_link_prediction_report(report, args.by_relation, label_by_relation)
    shutdown_distributed(context)


if __name__ == "__main__":
    run_main(main)
