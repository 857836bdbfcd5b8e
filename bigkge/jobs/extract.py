"""The extraction job: read the text, rank its facts, evaluate them, and write the output directory."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.extraction.fact_evaluation import evaluate_facts, label_facts
from bigkge.extraction.fact_ranking import rank_facts
from bigkge.extraction.graph_scorer import GraphEvidence, GraphScorer
from bigkge.extraction.learned_combination import learn_probabilities
from bigkge.extraction.pair_tables import find_unique_pairs, is_in_pairs
from bigkge.extraction.precision_recall import CurvesByScope, create_curve_table, plot_curves
from bigkge.extraction.text_scores import TextPredictions, predict_from_mentions, predict_from_scores
from bigkge.graph.preparation import reject_prepared_dataset
from bigkge.inference.labels import load_labels
from bigkge.readers.batch import ReadReport
from bigkge.readers.entity_pairs import read_pairs
from bigkge.readers.schema import MENTION_SCHEMA, TEXT_SCORE_SCHEMA
from bigkge.readers.sources import iterate_batches, open_single_split, read_records
from bigkge.storage.run_directory import open_snapshot, open_training_dataset
from bigkge.utils.atomic_write import stage_directory
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location
from bigkge.utils.parallel import use_one_torch_thread
from bigkge.utils.table_writers import write_tables

SUMMARY_FILE = "bigkge-extract.json"


@dataclass(frozen=True, kw_only=True)
class ExtractJobConfig:
    """The flags of `bigkge extract`. Exactly one of `mentions_path` and `text_scores_path` is given."""

    model_path: Location
    output_directory: Location
    mentions_path: Location | None
    text_scores_path: Location | None
    pairs_path: Location | None
    labels_path: Location | None
    valid_labels_path: Location | None
    dataset_path: Path | None
    top_relation_count: int
    no_relation_name: str
    output_format: str
    read_options: ReadOptions


class Extraction(NamedTuple):
    predictions: TextPredictions
    requested_pairs: pa.Table | None
    evidence: GraphEvidence  # of `predictions.facts`
    probabilities: np.ndarray | None  # the learned scores of `predictions.facts`
    summary: dict[str, int]


def run_extraction(job_config: ExtractJobConfig) -> dict[str, Any]:
    """Write the output directory atomically, and return the summary that `--json` prints."""
    _check_output_directory(job_config)
    snapshot = open_snapshot(job_config.model_path)
    graph_scorer = GraphScorer(
        snapshot, lambda: open_training_dataset(snapshot, job_config.model_path, job_config.dataset_path)
    )
    job_config = replace(job_config, read_options=job_config.read_options.for_vocabulary(graph_scorer.has_padded_names))
    requested_pairs = read_pairs(job_config.pairs_path, job_config.read_options) if job_config.pairs_path else None
    labels = _read_labels(job_config.labels_path, job_config.read_options) if job_config.labels_path else None
    with use_one_torch_thread():
        extraction = _extract_facts(job_config, requested_pairs, graph_scorer)
    predictions = extraction.predictions
    requested_pairs = extraction.requested_pairs
    facts = rank_facts(predictions.facts, extraction.evidence, job_config.top_relation_count, extraction.probabilities)
    summary = _summarize_counts(predictions, facts, requested_pairs, graph_scorer) | extraction.summary

    curves = None
    if labels is not None:
        evaluated_pairs = predictions.mentioned_pairs if requested_pairs is None else requested_pairs
        labels = labels.filter(is_in_pairs(labels, evaluated_pairs))
        if not len(labels):
            raise InputError(f"--labels {job_config.labels_path} labels none of the pairs that were read")
        evaluation = evaluate_facts(facts, labels, graph_scorer)
        facts = evaluation.facts
        curves = evaluation.curves
        summary |= evaluation.summary
    _write_outputs(job_config, load_labels(snapshot, job_config.model_path).add_columns(facts), curves, summary)
    return summary


def _extract_facts(
    job_config: ExtractJobConfig, requested_pairs: pa.Table | None, graph_scorer: GraphScorer
) -> Extraction:
    """With `valid_labels_path`, its pairs are extracted too, to learn the combination, and are then left out."""
    if job_config.valid_labels_path is None:
        predictions = _predict_from_text(job_config, requested_pairs, graph_scorer)
        evidence = graph_scorer.score_facts(predictions.facts, predictions.candidate_relations)
        return Extraction(predictions, requested_pairs, evidence, probabilities=None, summary={})

    valid_labels = _read_labels(job_config.valid_labels_path, job_config.read_options)
    valid_pairs = find_unique_pairs(valid_labels).pairs

    def omit_valid_pairs(table: pa.Table) -> pa.Table:
        return table.filter(~is_in_pairs(table, valid_pairs))

    if requested_pairs is not None:
        requested_pairs = omit_valid_pairs(requested_pairs)
    all_pairs = (
        None
        if requested_pairs is None
        else pa.concat_tables([requested_pairs, valid_pairs.cast(requested_pairs.schema)])
    )
    predictions = _predict_from_text(job_config, all_pairs, graph_scorer)
    evidence = graph_scorer.score_facts(predictions.facts, predictions.candidate_relations)
    is_valid = is_in_pairs(predictions.facts, valid_pairs)
    fact_labels = pc.if_else(is_valid, label_facts(predictions.facts, valid_labels, graph_scorer).values, None)
    probabilities = learn_probabilities(predictions.facts, evidence, fact_labels)
    return Extraction(
        predictions=predictions._replace(
            mentioned_pairs=omit_valid_pairs(predictions.mentioned_pairs),
            target_pairs=omit_valid_pairs(predictions.target_pairs),
            facts=predictions.facts.filter(~is_valid),
        ),
        requested_pairs=requested_pairs,
        evidence=GraphEvidence(*(values[~is_valid] for values in evidence)),
        probabilities=probabilities[~is_valid],
        summary={"valid_facts": len(fact_labels) - fact_labels.null_count},
    )


def _check_output_directory(job_config: ExtractJobConfig) -> None:
    """The output of an earlier extraction may be replaced, unless it has other files or an input of this job."""
    directory = job_config.output_directory
    if not directory.exists():
        return
    flag = f"--out {escape_control_characters(directory)}"
    if not directory.is_dir():
        raise InputError(f"{flag} is not a directory; choose another --out")
    other_names = sorted({path.name for path in directory.iterdir()} - _read_output_file_names(directory))
    if other_names:
        raise InputError(
            f"{flag} contains files that `extract` did not write: {format_list(other_names)}; choose another --out"
        )
    text_path = job_config.mentions_path or job_config.text_scores_path
    for path in (text_path, job_config.pairs_path, job_config.labels_path, job_config.valid_labels_path):
        if path and path.resolve().parent == directory.resolve():
            raise InputError(f"{flag} contains the input {escape_control_characters(path)}; choose another --out")


def _read_output_file_names(directory: Location) -> set[str]:
    """Return the files that an earlier extraction listed in its summary, or none if there is no valid summary."""
    try:
        return set(json.loads((directory / SUMMARY_FILE).read_bytes())["files"])
    except OSError, ValueError, KeyError, TypeError:
        return set()


def _read_labels(path: Location, read_options: ReadOptions) -> pa.Table:
    """Return head, relation, tail and label. In a file without labels, every triple is true."""
    reject_prepared_dataset(path)
    tables = []
    for batch in iterate_batches(open_single_split(path), read_options, ReadReport()):
        labels = np.ones(len(batch), bool) if batch.labels is None else batch.labels
        tables.append(pa.table({"head": batch.head, "relation": batch.relation, "tail": batch.tail, "label": labels}))
    return pa.concat_tables(tables)


def _predict_from_text(
    job_config: ExtractJobConfig, requested_pairs: pa.Table | None, graph_scorer: GraphScorer
) -> TextPredictions:
    if job_config.mentions_path:
        mentions = read_records(job_config.mentions_path, MENTION_SCHEMA, job_config.read_options)
        return predict_from_mentions(mentions, requested_pairs, graph_scorer)
    assert job_config.text_scores_path
    scores = read_records(job_config.text_scores_path, TEXT_SCORE_SCHEMA, job_config.read_options)
    return predict_from_scores(scores, requested_pairs, job_config.no_relation_name)


def _summarize_counts(
    predictions: TextPredictions, facts: pa.Table, requested_pairs: pa.Table | None, graph_scorer: GraphScorer
) -> dict[str, Any]:
    unmentioned_count = 0
    if requested_pairs is not None:
        unmentioned_count = int(np.count_nonzero(~is_in_pairs(requested_pairs, predictions.target_pairs)))
    return {
        "pairs": len(predictions.target_pairs),
        "pairs_without_text": unmentioned_count,
        "pairs_not_in_graph": int(np.count_nonzero(~graph_scorer.is_pair_covered(predictions.target_pairs))),
        "facts": len(facts),
        "facts_not_in_graph": facts["graph"].null_count,
    }


def _write_outputs(
    job_config: ExtractJobConfig, facts: pa.Table, curves: CurvesByScope | None, summary: dict[str, Any]
) -> None:
    with stage_directory(job_config.output_directory.resolve()) as directory:
        write_tables([facts], directory / f"facts.{job_config.output_format}")
        if curves:
            curve_table = create_curve_table(curves)
            write_tables([curve_table], directory / f"curves.{job_config.output_format}")
            plot_curves(curves, directory / "curves.png")
        file_names = sorted([SUMMARY_FILE, *(path.name for path in directory.iterdir())])
        (directory / SUMMARY_FILE).write_text(json.dumps(summary | {"files": file_names}, indent=2) + "\n")
