"""Link prediction with a stored model, on triples, relations and candidates that are given by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError
from bigkge.evaluation.link_prediction import evaluate_triples, read_split
from bigkge.evaluation.metrics import Report
from bigkge.inference.candidate_names import CandidateSource, resolve_candidates
from bigkge.inference.name_index import UNKNOWN
from bigkge.inference.score_tables import format_read_report, read_triple_batches
from bigkge.inference.stored_model import StoredModel
from bigkge.readers.batch import ReadReport
from bigkge.scoring.filter_index import RELATION_COLUMN
from bigkge.storage.table_io import create_model_from_snapshot, load_embeddings
from bigkge.utils.formatting import format_list

DEFAULT_SPLIT = "test"


@dataclass(frozen=True)
class EvaluationOptions:
    """The flags of `bigkge evaluate`. `triples` is a path, a table or a list, and replaces `split`."""

    split: str | None = None
    limit: int | None = None
    relations: Sequence[Any] | None = None
    triples: Any = None
    skip_unknown: bool = False
    candidates: CandidateSource | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS


def evaluate_stored_model(context: DistributedContext, model: StoredModel, options: EvaluationOptions) -> Report:
    """Return what `evaluate --json` prints. Every rank must call this."""
    dataset = model.dataset
    report: Report = {}
    if options.triples is None:
        report["split"] = options.split or DEFAULT_SPLIT
        triples = read_split(dataset, report["split"])
    elif options.split is None:
        report["split"] = None
        triples, report["skipped_triples"] = _read_given_triples(context, model, options)
    else:
        raise InputError("give either --split or --triples")

    if options.relations is not None:
        relation_ids = np.array([model.relations.lookup_id(name) for name in options.relations], np.int64)
        triples = triples[np.isin(triples[:, RELATION_COLUMN], relation_ids)]
        relation_names = model.relations.get_names(np.unique(relation_ids)).to_pylist()
        if not len(triples):
            raise InputError(f"no {report['split'] or 'given'} triple has a relation of {format_list(relation_names)}")
        report["selected_relations"] = relation_names

    candidates = resolve_candidates(model, options.candidates, triples[:, RELATION_COLUMN], options.read_options)
    score_function = create_model_from_snapshot(model.snapshot)
    embeddings = load_embeddings(context, model.snapshot)
    return report | evaluate_triples(context, embeddings, score_function, dataset, triples, options.limit, candidates)


def _read_given_triples(
    context: DistributedContext, model: StoredModel, options: EvaluationOptions
) -> tuple[np.ndarray, int]:
    """Return the distinct true triples (n, 3) of `options.triples`, and the number of rows with an unknown name."""
    read_report = ReadReport()
    id_batches = []
    skipped_count = 0
    for batch in read_triple_batches(model, options.triples, options.read_options, read_report):
        triples = model.lookup_triples(batch).T
        is_true = np.ones(len(triples), bool) if batch.labels is None else batch.labels
        is_known = (triples != UNKNOWN).all(1)
        unknown_rows = np.flatnonzero(is_true & ~is_known)
        if len(unknown_rows) and not options.skip_unknown:
            names = [column[unknown_rows[0]].as_py() for column in (batch.head, batch.relation, batch.tail)]
            raise InputError(
                f"--triples has the {model.describe_unknown(names)}. With --skip-unknown, the other triples are ranked"
            )
        skipped_count += len(unknown_rows)
        id_batches.append(triples[is_true & is_known])
    for line in format_read_report(read_report):
        context.log_on_rank_zero(line)
    triples = np.unique(np.concatenate(id_batches), axis=0).astype(np.int32)
    if not len(triples):
        raise InputError("--triples has no true triple whose names the model knows")
    return triples, skipped_count
