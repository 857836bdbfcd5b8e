"""Fit each relation's true/false threshold on the valid split, store it in the export, and report the accuracy."""

import json
from collections.abc import Sequence

lazy import numpy as np

from bigkge.cli.arguments import add_dataset_flag, parse_existing_path
from bigkge.cli.runner import CommandParser, run_main
lazy from bigkge.cli.display.classification import print_classification_report
lazy from bigkge.discovery.fitting import CalibrationFitter, store_calibration
lazy from bigkge.distributed.context import DistributedContext
lazy from bigkge.evaluation.triple_classification import classify_triples
lazy from bigkge.storage.run_directory import RunDirectory, lock_finished_run, open_training_dataset
lazy from bigkge.storage.snapshot_reader import THRESHOLD_ARRAY, Snapshot
lazy from bigkge.storage.snapshot_writer import write_export
lazy from bigkge.utils.parallel import get_thread_count, use_one_torch_thread


def build_parser() -> CommandParser:
    parser = CommandParser("classify", __doc__)
    parser.add_argument("run", type=parse_existing_path, metavar="RUN", help="directory of a finished run")
    add_dataset_flag(parser)
    parser.add_argument(
        "--shortlist",
        action="store_true",
        help="set the thresholds for scoring all of a relation's pairs, of which few are true "
        "(default: for as many true triples as false)",
    )
    parser.add_argument("--by-relation", action="store_true", help="list every relation, not only the largest")
    parser.add_argument("--json", action="store_true", help="print all metrics as JSON")
    return parser


def main(arguments: Sequence[str]) -> None:
    args = build_parser().parse_args(arguments)

    context = DistributedContext(thread_count=get_thread_count())
    with lock_finished_run(args.run, context.log_on_rank_zero) as export:
        dataset = open_training_dataset(export, args.run, args.data)
        split = "test" if dataset.count_triples("test") else "valid"

        def raise_thresholds(thresholds: np.ndarray) -> np.ndarray:
            with use_one_torch_thread():
                return CalibrationFitter(export, dataset).fit_thresholds(fallbacks=thresholds)

        thresholds, report = classify_triples(export, dataset, split, raise_thresholds if args.shortlist else None)
        export_path = RunDirectory(args.run).export_path
        write_export(context, export, export_path, extra_relation_arrays={THRESHOLD_ARRAY: thresholds})
        store_calibration(context, Snapshot(export_path), dataset)
    context.log_on_rank_zero(f"Stored the thresholds in {export.path}")
    if not args.shortlist:
        context.log_on_rank_zero("They assume that half of the triples are true. To screen all pairs, use --shortlist.")
    if args.json:
        print(json.dumps(report))
    else:
        print_classification_report(report, args.by_relation)


if __name__ == "__main__":
    run_main(main)
