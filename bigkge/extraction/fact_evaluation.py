"""Evaluation of ranked facts against labelled triples."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.errors import InputError
from bigkge.extraction.fact_ranking import METHODS
from bigkge.extraction.graph_scorer import GraphScorer
from bigkge.extraction.pair_tables import find_unique_pairs, lookup_rows
from bigkge.extraction.precision_recall import CurvesByScope, PrecisionRecallCurve, compute_curve
from bigkge.readers.batch import TRIPLE_ROLES
from bigkge.utils.formatting import quote_value


class FactEvaluation(NamedTuple):
    facts: pa.Table  # with a `label` column, which is null for an unlabelled fact
    curves: CurvesByScope
    summary: dict[str, Any]  # the keys are those of `extract --json`


class FactLabels(NamedTuple):
    values: pa.Array  # a boolean for each fact, or null
    true_triples: pa.Table
    disputed_count: int


def label_facts(facts: pa.Table, labels: pa.Table, graph_scorer: GraphScorer) -> FactLabels:
    """Look up `facts` in `labels` (head, relation, tail, label).

    A triple with conflicting labels counts as unlabelled. If every label is true, an unlabelled fact counts as false,
    unless a training triple links its pair.
    """
    _reject_leaked_pairs(labels, graph_scorer)
    grouped_labels = labels.group_by(list(TRIPLE_ROLES), use_threads=False).aggregate(
        [("label", "any"), ("label", "all")]
    )
    consistent_labels = grouped_labels.filter(pc.field("label_any") == pc.field("label_all"))
    true_triples = consistent_labels.filter(consistent_labels["label_all"])
    label_indices = lookup_rows(facts, consistent_labels, TRIPLE_ROLES)
    values = consistent_labels["label_all"].take(label_indices).combine_chunks()
    if len(true_triples) == len(grouped_labels):
        values = values.fill_null(pa.array(np.zeros(len(facts), bool), mask=graph_scorer.is_pair_linked(facts)))
    return FactLabels(values, true_triples, disputed_count=len(grouped_labels) - len(consistent_labels))


def evaluate_facts(facts: pa.Table, labels: pa.Table, graph_scorer: GraphScorer) -> FactEvaluation:
    """Compare the output of `rank_facts` with `labels`, as `label_facts` reads them."""
    fact_labels, true_triples, disputed_count = label_facts(facts, labels, graph_scorer)
    if not len(true_triples):
        raise InputError("--labels has no true fact about the pairs that were read")
    facts = facts.append_column("label", fact_labels)
    labelled_facts = facts.filter(fact_labels.is_valid())

    facts_by_scope = {
        "all": labelled_facts,
        "covered": labelled_facts.filter(graph_scorer.is_pair_covered(labelled_facts)),
    }
    true_count_by_scope = {
        "all": len(true_triples),
        "covered": int(graph_scorer.is_pair_covered(true_triples).sum()),
    }
    curves: CurvesByScope = {}
    summary: dict[str, Any] = {
        "unjudged": fact_labels.null_count,
        "disputed": disputed_count,
    }
    for scope, scope_facts in facts_by_scope.items():
        curves[scope] = _compute_method_curves(scope_facts, true_count_by_scope[scope])
        summary[scope] = {
            "judged": len(scope_facts),
            "true": true_count_by_scope[scope],
            "average_precision": {method: curve.average_precision for method, curve in curves[scope].items()},
        }
    return FactEvaluation(facts, curves, summary)


def _reject_leaked_pairs(labels: pa.Table, graph_scorer: GraphScorer) -> None:
    """A training triple in either direction leaks a fact, since the model can learn inverse relations."""
    pairs = find_unique_pairs(labels).pairs
    leaked_pairs = pairs.filter(graph_scorer.is_pair_linked(pairs))
    if len(leaked_pairs):
        head = quote_value(leaked_pairs["head"][0].as_py())
        tail = quote_value(leaked_pairs["tail"][0].as_py())
        raise InputError(
            f"the model was trained on triples that link {len(leaked_pairs):,} of the labelled pairs, such as {head} "
            f"and {tail}, so its precision would be invalid: train it again with --exclude-pairs"
        )


def _compute_method_curves(labelled_facts: pa.Table, true_count: int) -> dict[str, PrecisionRecallCurve]:
    is_true = labelled_facts["label"].to_numpy().astype(bool)
    methods = [method for method in METHODS if method in labelled_facts.column_names]
    return {
        method: compute_curve(labelled_facts[f"{method}_rank"].to_numpy(), is_true, true_count) for method in methods
    }
