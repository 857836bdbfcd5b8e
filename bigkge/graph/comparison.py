"""Deciding whether a stored dataset holds the triples of a source, from a dataset rebuilt from that source.

A stored dataset keeps its split, and the way in which its source was read. One of format 1 ignores a weight column.
If it also lacks a `source_hash`, it may have been prepared under other defaults and another --holdout rule, so its
fingerprint can differ although its source is the same.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bigkge.config.read_options import ReadOptions
from bigkge.graph.dataset import HELD_OUT_SPLITS, Dataset
from bigkge.graph.manifest import FIRST_WEIGHTED_FORMAT_VERSION
from bigkge.graph.preprocessing.holdout import SeenNames, get_split_size
from bigkge.utils.hashing import hash_triples

SPLITS = ("train", *HELD_OUT_SPLITS)
POSITIONAL_COLUMNS = ("head,relation,tail", "head,relation,tail,label")


def list_candidate_options(stored: Dataset, options: ReadOptions) -> list[ReadOptions]:
    """Return the options that `stored` may have been read with. Each agrees with every flag given in `options`."""
    if stored.format_version < FIRST_WEIGHTED_FORMAT_VERSION:
        options = replace(options, weights=False)
    if _has_current_defaults(stored):
        return [options]
    options = options.for_vocabulary(stored.has_padded_names())
    column_lists = POSITIONAL_COLUMNS if options.columns is None else (options.columns,)
    positional_options = [replace(options, columns=columns, header=bool(options.header)) for columns in column_lists]
    return list(dict.fromkeys([options, *positional_options]))


def is_same_dataset(stored: Dataset, rebuilt: Dataset, options: ReadOptions) -> bool:
    """Return whether `stored` has the contents of `rebuilt`, which was prepared with `options`."""
    if stored.fingerprint == rebuilt.fingerprint:
        return True
    if _has_current_defaults(stored) or not options.holdout:
        return False
    return (
        stored.window_size == rebuilt.window_size
        and stored.entity_count == rebuilt.entity_count
        and all(left.equals(right) for left, right in zip(stored.iterate_names(), rebuilt.iterate_names(), strict=True))
        and _sum_triple_hashes(stored) == _sum_triple_hashes(rebuilt)
        and _has_holdout_seed(stored, options.holdout_seed)
        and _has_holdout_fraction(stored, options.holdout)
    )


def describe_difference(stored: Dataset, rebuilt: Dataset) -> str:
    rebuilt_sizes = _get_sizes(rebuilt)
    differences = [
        f"{size:,} {unit}, not {rebuilt_sizes[unit]:,}"
        for unit, size in _get_sizes(stored).items()
        if size != rebuilt_sizes[unit]
    ]
    if stored.has_weights != rebuilt.has_weights:
        differences.append("with weights, not without" if stored.has_weights else "without weights, not with them")
    contents = "names, triples, weights" if stored.has_weights else "names, triples"
    return "; ".join(differences) or f"the same counts, but other {contents} or --holdout-seed"


def _has_current_defaults(stored: Dataset) -> bool:
    return stored.format_version > 1 or stored.manifest.source_hash is not None


def _get_sizes(dataset: Dataset) -> dict[str, int]:
    return {
        "entities": dataset.entity_count,
        "relations": dataset.relation_count,
        **{f"{split} triples": dataset.count_triples(split) for split in SPLITS},
        "triples per window": dataset.window_size,
    }


def _iterate_windows(dataset: Dataset) -> Iterator[np.ndarray]:
    return map(dataset.read_window_triples, range(dataset.window_count))


def _sum_triple_hashes(dataset: Dataset) -> int:
    """Return a 64-bit checksum of all triples, which depends neither on their order nor on their splits."""
    checksum = 0
    for batches in (_iterate_windows(dataset), map(dataset.read_triples, HELD_OUT_SPLITS)):
        checksum += sum(int(hash_triples(triples, seed=0).sum()) for triples in batches)
    return checksum % (1 << 64)


def _has_holdout_seed(dataset: Dataset, seed: int) -> bool:
    """The training triples are stored in order of their seeded hash."""
    hashes = hash_triples(dataset.read_window_triples(0), seed)
    return bool((hashes[:-1] <= hashes[1:]).all())


def _has_holdout_fraction(dataset: Dataset, fraction: float) -> bool:
    """Return whether valid has the requested size, or is smaller because train has no two triples to spare."""
    requested_size = get_split_size(fraction, sum(map(dataset.count_triples, SPLITS)))
    if dataset.count_triples("valid") >= requested_size:
        return dataset.count_triples("valid") == requested_size
    seen_names = SeenNames(dataset.entity_count, dataset.relation_count)
    removable_count = sum(int((~seen_names.add_triples(triples)).sum()) for triples in _iterate_windows(dataset))
    return removable_count < len(HELD_OUT_SPLITS)
