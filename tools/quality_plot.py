"""Plot filtered MRR against training time, with the same test sample for every trainer."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from tools.tsv_files import read_split, write_source

TEST_SAMPLE_SIZE = 2000
BIGKGE = "bigkge"
MARKERS = "os^vD"


class QualityPoint(NamedTuple):
    training_seconds: float
    mrr: float


type Curves = dict[str, list[QualityPoint]]  # by trainer


def write_sampled_source(source: Path, output_directory: Path) -> Path:
    """Copy `source` with TEST_SAMPLE_SIZE test triples. The others move to valid, so they still filter the ranks."""
    test_triples = read_split(source, "test")
    random.Random(0).shuffle(test_triples)
    return write_source(
        output_directory,
        train=read_split(source, "train"),
        valid=read_split(source, "valid") + test_triples[TEST_SAMPLE_SIZE:],
        test=test_triples[:TEST_SAMPLE_SIZE],
    )


def plot_panels(panels: Mapping[str, Curves], title: str, output_path: Path) -> None:
    """Plot one panel for each title in `panels`. The first must have a curve for every trainer."""
    figure = Figure((9, 3.4), dpi=110, layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    trainer_names = list(next(iter(panels.values())))
    for axes, (panel_title, curves) in zip(all_axes, panels.items(), strict=True):
        for name, points in curves.items():
            index = trainer_names.index(name)
            seconds, mrrs = zip(*points, strict=True)
            line_width = 3 if name == BIGKGE else 1.3
            axes.plot(seconds, mrrs, color=f"C{index}", marker=MARKERS[index], label=name, linewidth=line_width)
        axes.set(xscale="log", xlabel="wall-clock training time (s)", title=panel_title)
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    all_axes[0].set_ylabel("filtered MRR")
    figure.legend(handles=all_axes[0].lines, title=title, loc="outside right center", frameon=False)
    figure.savefig(output_path)
