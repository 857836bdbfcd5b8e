"""The check that `extend` ignores no retraction: a row labelled false that is a training triple of the base run."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.preparation import is_prepared
from bigkge.inference.name_index import UNKNOWN, NameIndex
from bigkge.readers.batch import ReadReport
from bigkge.readers.sources import Source, open_source
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.formatting import format_list
from bigkge.utils.hashing import hash_triples

FALSE_ROWS_REASON = "training rows labelled false"  # a key of `Manifest.dropped`
ADVICE = "to remove triples, run `bigkge train --init RUN` on the complete new graph"


def reject_retractions(
    source: Source,
    read_options: ReadOptions,
    added_dataset: Dataset,
    base: Snapshot,
    base_dataset: Dataset,
    log: Callable[[str], None],
) -> None:
    """Raise InputError if `source` has a retraction. It is read again, since `added_dataset` has no false rows."""
    false_row_count = added_dataset.manifest.dropped.get(FALSE_ROWS_REASON)
    if not false_row_count:
        return
    if is_prepared(source, DEFAULT_READ_OPTIONS) or not all(path.is_file() for path in open_source(source).paths):
        log(f"Note: {false_row_count:,} {FALSE_ROWS_REASON} cannot be read again, and change nothing; {ADVICE}")
        return

    heads, relations, tails = _read_false_rows(source, read_options)
    entity_index = NameIndex(base, "entity")
    relation_ids = NameIndex(base, "relation").lookup_ids(relations)
    triples = np.stack([entity_index.lookup_ids(heads), relation_ids, entity_index.lookup_ids(tails)], axis=1)
    known_indices = np.flatnonzero((triples != UNKNOWN).all(axis=1))
    retracted_indices = known_indices[_find_training_triples(base_dataset, triples[known_indices])]
    if len(retracted_indices):
        example = format_list([names[retracted_indices[0]].as_py() for names in (heads, relations, tails)])
        raise InputError(
            f"{source} has {len(retracted_indices):,} training triples of the run labelled false, such as "
            f"({example}); extend only adds triples: {ADVICE}"
        )


def _read_false_rows(source: Source, read_options: ReadOptions) -> list[pa.Array]:
    """Return the heads, relations and tails of the train split's rows that are labelled false."""
    tasks = open_source(source).iterate_tasks(read_options, ReadReport())
    batches = (task() for split, task in tasks if split == "train")
    false_batches = [batch.filter_rows(~batch.labels) for batch in batches if batch.labels is not None]
    return [
        pa.concat_arrays([getattr(batch, role) for batch in false_batches]) for role in ("head", "relation", "tail")
    ]


def _find_training_triples(dataset: Dataset, triples: np.ndarray) -> np.ndarray:
    """Return a mask of the (n, 3) `triples` that are training triples of `dataset`."""
    if not len(triples):
        return np.zeros(0, bool)
    sorted_hashes = np.sort(hash_triples(triples, seed=0))
    candidates: set[tuple[int, ...]] = set()
    for index in range(dataset.window_count):
        window = dataset.read_window_triples(index)
        hashes = hash_triples(window, seed=0)
        has_equal_hash = sorted_hashes.take(sorted_hashes.searchsorted(hashes), mode="clip") == hashes
        candidates.update(map(tuple, window[has_equal_hash].tolist()))
    return np.array([tuple(triple) in candidates for triple in triples.tolist()])
