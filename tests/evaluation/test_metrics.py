import io
from contextlib import redirect_stdout

import numpy as np
import pyarrow as pa
import pytest

from bigkge.cli.display.link_prediction import print_link_prediction_report
from bigkge.evaluation.metrics import build_report, compute_metrics
from bigkge.evaluation.ranker import Ranks

RELATION_TABLE = pa.table(
    {"name": ["[bold]a", "unused", "首都", "d\x1b[2J"], "category": ["1-to-n", "n-to-n", "n-to-1", "1-to-n"]}
)
FILTERED_RANKS = np.array([[1, 2], [4, 20], [10, 11], [1.5, 3]])
REPORT = build_report(Ranks(raw=FILTERED_RANKS + 100, filtered=FILTERED_RANKS), np.array([2, 0, 3, 0]), RELATION_TABLE)


def test_metrics_of_known_ranks():
    expected = {
        "mr": 6.0,
        "mrr": (1 + 2 / 3 + 1 / 3 + 1 / 10 + 2 / 29) / 5,
        "hits@1": 0.2,
        "hits@3": 0.6,
        "hits@10": 0.8,
    }
    assert compute_metrics(np.array([1, 1.5, 3, 10, 14.5])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("section", "head_ranks", "tail_ranks"),
    [
        (REPORT, [1, 4, 10, 1.5], [2, 20, 11, 3]),
        (REPORT["categories"]["1-to-n"], [4, 10, 1.5], [20, 11, 3]),
        (REPORT["categories"]["n-to-1"], [1], [2]),
        (REPORT["relations"]["[bold]a"], [4, 1.5], [20, 3]),
        (REPORT["relations"]["首都"], [1], [2]),
    ],
)
def test_each_report_section_covers_its_own_queries(section, head_ranks, tail_ranks):
    cases = [(section, head_ranks + tail_ranks), (section["head"], head_ranks), (section["tail"], tail_ranks)]
    for summary, ranks in cases:
        assert summary["queries"] == len(ranks)
        assert summary["filtered"] == pytest.approx(compute_metrics(np.array(ranks)))
        assert summary["raw"] == pytest.approx(compute_metrics(np.array(ranks) + 100))


def test_sections_without_triples_are_omitted():
    assert list(REPORT["categories"]) == ["1-to-n", "n-to-1"]
    assert list(REPORT["relations"]) == ["[bold]a", "首都", "d\x1b[2J"]


def capture_printed_report(encoding="utf-8", split_triple_count=4):
    sizes = {"split": "test", "triples": 4, "split_triples": split_triple_count, "entities": 200}
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as output:
        print_link_prediction_report(sizes | REPORT, by_relation=True)
    output.seek(0)
    return output.read()


def test_printed_report_shows_the_metrics_and_the_sample_size():
    rows = [line.split() for line in capture_printed_report().splitlines()]
    assert ["filtered", "6.6", "0.3739", "12.5%", "50.0%", "75.0%"] in rows
    assert ["1-to-n", "3", "0.2485", "100.0%", "33.3%"] in rows
    assert "all 4 test triples" in capture_printed_report()
    assert "a sample of 4 of the 9,000 test triples" in capture_printed_report(split_triple_count=9000)


@pytest.mark.parametrize(("encoding", "expected_name"), [("utf-8", "首都"), ("latin-1", r"\u9996\u90fd")])
def test_names_are_printed_as_plain_text_in_any_encoding(encoding, expected_name):
    text = capture_printed_report(encoding)
    assert expected_name in text
    assert "[bold]a" in text
    assert "\x1b[2J" not in text
