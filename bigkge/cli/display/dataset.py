"""The summary of a dataset that `prepare` prints."""

from collections import Counter

from bigkge.graph.dataset import CATEGORIES, Dataset
from bigkge.utils.formatting import quote_value

LABEL_WIDTH = 15


def format_dataset_summary(dataset: Dataset) -> str:
    """Return the counts, the dropped rows with their reasons, the relation categories and the largest hubs."""
    manifest = dataset.manifest
    category_counts = _count_trained_relations_by_category(dataset)
    untrained_relation_count = dataset.relation_count - category_counts.total()

    lines_by_label = {
        "entities": [_format_count(dataset.entity_count, {"of them not in train": manifest.untrained_entity_count})],
        "relations": [_format_count(dataset.relation_count, {"of them not in train": untrained_relation_count})],
    }
    for name, split in manifest.splits.items():
        details = {
            "of them with a name that is not in train": split.untrained_count,
            "more are also in train, so not ranked": split.in_train_count,
            "more are labelled false, for classification": split.negative_count,
        }
        lines_by_label[f"{name} triples"] = [_format_count(split.triple_count, details)]
    lines_by_label |= {
        "weights": [manifest.weights.format_range()] if manifest.weights else [],
        "dropped": [f"{count:,} {reason}" for reason, count in manifest.dropped.items()] or ["nothing"],
        "categories": [", ".join(f"{category_counts[category]:,} {category}" for category in CATEGORIES)],
        "largest hubs": [f"{quote_value(name)}: degree {degree:,}" for name, degree in manifest.hubs],
        "note": manifest.notes,
        "fingerprint": [dataset.fingerprint],
    }

    summary_lines = []
    for label, lines in lines_by_label.items():
        for index, line in enumerate(lines):
            prefix = label if index == 0 else ""
            summary_lines.append(prefix.ljust(LABEL_WIDTH) + line)
    return "\n".join(summary_lines)


def _count_trained_relations_by_category(dataset: Dataset) -> Counter[str]:
    categories = dataset.relation_table["category"].to_pylist()
    triple_counts = dataset.relation_table["count"].to_pylist()
    return Counter(category for category, count in zip(categories, triple_counts, strict=True) if count)


def _format_count(total: int, counts_by_description: dict[str, int]) -> str:
    """Return `total`, followed by each of the other counts that is not zero."""
    details = [f"{count:,} {description}" for description, count in counts_by_description.items() if count]
    return "; ".join([f"{total:,}", *details])
