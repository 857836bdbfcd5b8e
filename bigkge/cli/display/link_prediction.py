"""The link-prediction tables that `train` and `evaluate` print."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from bigkge.cli.display.tables import create_metrics_table, create_name_cell
from bigkge.cli.display.text import escape_unencodable
from bigkge.config.candidates import OBSERVED_CANDIDATES
from bigkge.evaluation.metrics import Report
from bigkge.utils.formatting import format_list


def print_link_prediction_report(
    report: Report, by_relation: bool = False, label_by_relation: Mapping[str, str | None] | None = None
) -> None:
    print(_describe_ranking(report))
    console = Console(highlight=False)
    console.print(_create_overall_table(report))
    console.print(_create_group_table("category", report["categories"], {}))
    if by_relation:
        console.print(_create_group_table("relation", report["relations"], label_by_relation or {}))


def _describe_ranking(report: Report) -> str:
    if report["triples"] == report["split_triples"]:
        scope = f"all {report['split_triples']:,}"
    else:
        scope = f"a sample of {report['triples']:,} of the {report['split_triples']:,}"
    scope += f" {report['split'] or 'given'} triples"
    if "selected_relations" in report:
        scope += f" of {format_list(report['selected_relations'])}"
    candidates = report.get("candidates", report["entities"])
    entities = "each relation's observed" if candidates == OBSERVED_CANDIDATES else f"{candidates:,}"
    lines = [f"Link prediction on {scope}, among {entities} entities"]
    if report.get("targets_outside_candidates"):
        counts = f"{report['targets_outside_candidates']:,} of the {report['queries']:,}"
        lines.append(f"{counts} true answers are not candidates; each is ranked as if it were one")
    if report.get("skipped_triples"):
        lines.append(f"{report['skipped_triples']:,} skipped: the triple has an unknown name")
    return escape_unencodable("\n".join(lines))


def _create_overall_table(report: Report) -> Table:
    table = create_metrics_table("", "mean rank", "MRR", "Hits@1", "Hits@3", "Hits@10")
    metrics_by_label = {
        "raw": report["raw"],
        "filtered": report["filtered"],
        "  heads": report["head"]["filtered"],
        "  tails": report["tail"]["filtered"],
    }
    for label, metrics in metrics_by_label.items():
        hits = [f"{metrics[name]:.1%}" for name in ("hits@1", "hits@3", "hits@10")]
        table.add_row(label, f"{metrics['mr']:,.1f}", f"{metrics['mrr']:.4f}", *hits)
    return table


def _create_group_table(
    group_kind: str, reports_by_group: dict[str, Any], label_by_name: Mapping[str, str | None]
) -> Table:
    table = create_metrics_table(f"filtered, by {group_kind}", "triples", "MRR", "Hits@10 head", "Hits@10 tail")
    for name, group_report in reports_by_group.items():
        triple_count = group_report["queries"] // 2  # one query for the head and one for the tail
        hits = [f"{group_report[side]['filtered']['hits@10']:.1%}" for side in ("head", "tail")]
        title = f"{name} ({label_by_name[name]})" if label_by_name.get(name) else name
        table.add_row(create_name_cell(title), f"{triple_count:,}", f"{group_report['filtered']['mrr']:.4f}", *hits)
    return table
