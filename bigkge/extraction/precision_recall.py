"""Precision-recall curves of ranked facts."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy from matplotlib.figure import Figure

TITLE_BY_SCOPE = {"all": "All pairs", "covered": "Pairs that the graph covers"}
FIGURE_SIZE_INCHES = (9, 3.6)
FIGURE_DPI = 110


class PrecisionRecallCurve(NamedTuple):
    """One point after each group of facts with the same rank."""

    fact_counts: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def average_precision(self) -> float:
        return float(self.precision @ np.diff(self.recall, prepend=0))


CurvesByScope = dict[str, dict[str, PrecisionRecallCurve]]  # by a key of TITLE_BY_SCOPE, then by ranking method


def compute_curve(ranks: np.ndarray, is_true: np.ndarray, true_count: int) -> PrecisionRecallCurve:
    """`true_count`, the denominator of recall, includes the true facts that were not extracted."""
    _, group_indices = np.unique(ranks, return_inverse=True)
    fact_counts = np.bincount(group_indices).cumsum()
    true_positive_counts = np.bincount(group_indices, is_true).cumsum()
    precision = true_positive_counts / fact_counts
    recall = true_positive_counts / max(1, true_count)
    return PrecisionRecallCurve(fact_counts, precision, recall)


def create_curve_table(curves: CurvesByScope) -> pa.Table:
    tables = []
    for scope, curve_by_method in curves.items():
        for method, curve in curve_by_method.items():
            point_count = len(curve.fact_counts)
            columns = {
                "pairs": pa.repeat(scope, point_count),
                "method": pa.repeat(method, point_count),
                "facts": curve.fact_counts,
                "precision": curve.precision,
                "recall": curve.recall,
            }
            tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def plot_curves(curves: CurvesByScope, path: Path) -> None:
    figure = Figure(FIGURE_SIZE_INCHES, layout="constrained")
    subplots = figure.subplots(1, len(curves), sharey=True)
    for axes, (scope, curve_by_method) in zip(subplots, curves.items(), strict=True):
        for method, curve in curve_by_method.items():
            axes.step(curve.recall, curve.precision, label=f"{method}, AP {curve.average_precision:.3f}")
        axes.set(title=TITLE_BY_SCOPE[scope], xlabel="recall", ylabel="precision", ylim=(0, 1.02))
        axes.legend(loc="lower left")
    figure.savefig(path, dpi=FIGURE_DPI)
