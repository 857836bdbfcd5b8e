"""The tables of `score`: a stream of named triples, each with its score."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from bigkge.config.read_options import ReadOptions
from bigkge.graph.preparation import reject_prepared_dataset
from bigkge.inference.name_index import UNKNOWN
from bigkge.inference.statuses import compute_statuses, create_status_column
from bigkge.inference.stored_model import StoredModel
from bigkge.readers.batch import ReadReport, TripleBatch
from bigkge.readers.sources import iterate_batches, open_single_split
from bigkge.utils.arrays import to_arrow
from bigkge.utils.parallel import iterate_on_one_torch_thread, map_in_order


def read_triple_batches(
    model: StoredModel, triples: Any, options: ReadOptions, report: ReadReport
) -> Iterator[TripleBatch]:
    """Open a file, a table or a list whose names will be looked up in `model`. There is at least one batch."""
    reject_prepared_dataset(triples)
    return iterate_batches(open_single_split(triples), model.adapt_read_options(options), report)


def format_read_report(report: ReadReport) -> list[str]:
    """Return a line for each kind of dropped row, and for each of the reader's notes."""
    return [*(f"{count:,} dropped: {reason}" for reason, count in report.dropped.items()), *sorted(report.notes)]


def iterate_score_tables(
    model: StoredModel, triples: Any, options: ReadOptions, report: ReadReport
) -> Iterator[pa.Table]:
    """Return the scores of `triples`, in at least one table. `report` counts the lines that contain no triple."""
    batches = read_triple_batches(model, triples, options, report)
    tables = map_in_order(_BatchScorer(model).score_batch, batches)
    return iterate_on_one_torch_thread(tables) if model.scorer.uses_torch else tables


class _BatchScorer:
    def __init__(self, model: StoredModel) -> None:
        """Load everything that the threads share, before they start."""
        self._model = model
        self._scorer = model.scorer
        self._trained_masks = [vocabulary.trained_mask for vocabulary in model.vocabularies]
        self._calibration = model.calibration
        self._thresholds = model.thresholds
        self._labels = model.labels
        model.entities.build_index()
        model.relations.build_index()

    def score_batch(self, batch: TripleBatch) -> pa.Table:
        id_columns = self._model.lookup_triples(batch)
        is_known = (id_columns != UNKNOWN).all(0)
        is_trained = np.all([mask[ids] for mask, ids in zip(self._trained_masks, id_columns, strict=True)], axis=0)
        head_ids, relation_ids, tail_ids = id_columns.compress(is_known, axis=1)
        scores = self._scorer.score_triples(head_ids, relation_ids, tail_ids)

        columns = {"head": batch.head, "relation": batch.relation, "tail": batch.tail}
        if batch.labels is not None:
            columns["label"] = to_arrow(batch.labels)
        columns["score"] = _create_nullable_column(scores, is_known)
        if self._calibration is not None:
            probabilities = self._calibration.compute_probabilities(head_ids, relation_ids, tail_ids, scores)
            columns["probability"] = _create_nullable_column(probabilities, is_known)
        if self._thresholds is not None:
            columns["verdict"] = _create_nullable_column(scores > self._thresholds[relation_ids], is_known)
        columns["status"] = create_status_column(compute_statuses(is_known, is_trained))
        return self._labels.add_columns(pa.Table.from_arrays(list(columns.values()), list(columns)))


def _create_nullable_column(values: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    """Return `values` in the rows of `is_valid`, and null in the others. Unlike `pa.array`, this imports no pandas."""
    row_values = np.zeros(len(is_valid), values.dtype)
    row_values[is_valid] = values
    column = to_arrow(row_values)
    _, value_buffer = column.buffers()
    _, validity_buffer = to_arrow(is_valid).buffers()
    return pa.Array.from_buffers(column.type, len(column), [validity_buffer, value_buffer])
