"""The accuracy report that `classify` prints."""

from typing import Any

from rich.console import Console

from bigkge.cli.display.tables import create_metrics_table, create_name_cell

MAX_LISTED_RELATIONS = 40


def print_classification_report(report: dict[str, Any], by_relation: bool) -> None:
    """Print the overall accuracy and that of the largest relations, or of all if `by_relation` is set."""
    headline = f"Accuracy {report['accuracy']:.2%} on {report['triples']:,} {report['split']} triples"
    if report["made"]:
        headline += f", of which {report['made']:,} are generated negatives"
    print(headline)
    if report["split"] == "valid":
        print("There is no test split. The thresholds were fitted to these triples, so the accuracy is optimistic.")

    reports_by_relation = report["relations"]
    names = sorted(reports_by_relation, key=lambda name: -reports_by_relation[name]["triples"])
    listed_names = names if by_relation else names[:MAX_LISTED_RELATIONS]
    table = create_metrics_table("relation", "triples", "threshold", "accuracy")
    for name in listed_names:
        relation = reports_by_relation[name]
        threshold = f"{relation['threshold']:.4f}" if relation["own_threshold"] else "overall"
        table.add_row(create_name_cell(name), f"{relation['triples']:,}", threshold, f"{relation['accuracy']:.1%}")
    Console(highlight=False).print(table)
    if len(listed_names) < len(names):
        print(f"These are the largest of {len(names):,} relations; --by-relation lists all.")
