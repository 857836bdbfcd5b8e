"""The labels that a command shows beside a model's names."""

from bigkge.errors import InputError
from bigkge.storage.labels import Labels, open_labels
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location
lazy from bigkge.readers.labels import read_labels

EXAMPLE_COUNT = 3


def load_labels(snapshot: Snapshot, model_path: Location, labels_path: Location | None = None) -> Labels:
    """Return the labels in the file `labels_path`, or else those stored with the model, which may be empty."""
    if labels_path is None:
        return open_labels(snapshot, model_path)
    labels = Labels(read_labels(labels_path))
    if not labels.matches_any_name(snapshot):
        file_names = format_list(labels.table["name"][:EXAMPLE_COUNT].to_pylist())
        model_names = format_list(snapshot.arrays["entity"].read_string_chunk(0)[:EXAMPLE_COUNT])
        raise InputError(
            f"--labels {escape_control_characters(labels_path)} labels none of the model's names: "
            f"it has names such as {file_names}, and the model has {model_names}"
        )
    return labels
