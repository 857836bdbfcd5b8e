"""The summary that `extract` prints."""

from typing import Any

OPTIONAL_COUNT_DESCRIPTIONS = {
    "pairs_without_text": "of --pairs have no text",
    "valid_facts": "facts about the pairs of --valid-labels were used to learn the combination, and are left out",
    "unjudged": "facts have no label, and are excluded from the curves",
    "disputed": "facts are labelled both true and false, which counts as no label",
}


def format_extraction_summary(summary: dict[str, Any]) -> str:
    lines = [
        f"{summary['facts']:,} facts from {summary['pairs']:,} pairs",
        f"{summary['pairs_not_in_graph']:,} pairs have an entity that is not in the graph, "
        f"and {summary['facts_not_in_graph']:,} facts keep their text score",
    ]
    for key, description in OPTIONAL_COUNT_DESCRIPTIONS.items():
        if summary.get(key):
            lines.append(f"{summary[key]:,} {description}")
    if "all" in summary:  # only with --labels
        lines += [_format_average_precision(scope, summary[scope]) for scope in ("all", "covered")]
    return "\n".join(lines)


def _format_average_precision(scope: str, metrics: dict[str, Any]) -> str:
    values = ", ".join(f"{method} {value:.3f}" for method, value in metrics["average_precision"].items())
    return f"Average precision on {scope} pairs, which have {metrics['true']:,} true facts: {values}"
