"""Merging a new dataset into a base dataset. The base keeps its ids, and added names get the following ids."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.config import limits
from bigkge.errors import InputError
from bigkge.graph.dataset import HELD_OUT_SPLITS, Dataset
from bigkge.graph.labelled_triples import LabelledTriples, load_labelled_splits
from bigkge.graph.manifest import write_manifest
from bigkge.graph.preprocessing.dataset_writer import DatasetWriter, Vocabularies
from bigkge.readers.batch import ReadReport
from bigkge.utils.arrays import combine_chunks, to_arrow, to_numpy
from bigkge.utils.hashing import hash_entity_pairs

NAMES_PER_PARTITION = 1 << 20


class IdMapping(NamedTuple):
    """The merged id for each id of the new dataset."""

    entity_ids: np.ndarray
    relation_ids: np.ndarray

    def map_triples(self, triples: np.ndarray) -> np.ndarray:
        heads, relations, tails = triples.T
        return np.stack([self.entity_ids[heads], self.relation_ids[relations], self.entity_ids[tails]], axis=1)


def merge_datasets(
    base: Dataset,
    new: Dataset,
    directory: Path,
    source_signature: str,
    source_hash: str | None = None,
    is_holdout: bool = False,
) -> np.ndarray:
    """Write the merged dataset into the empty `directory`. Return the (n, 3) training triples of `new` in merged ids.

    The names and training triples of `new` are held in memory, and those of `base` are streamed. `is_holdout` means
    that --holdout made the splits of `new`, so its triples go to train if a training triple of `base` links their pair.
    If either dataset has weights, so has the result, and the other's triples have weight 1.
    """
    vocabularies, id_mapping = _merge_vocabularies(base, new)
    added_triples = id_mapping.map_triples(new.read_training_triples())
    added_weights = np.concatenate([new.read_window_weights(index) for index in range(new.window_count)])
    read_report = ReadReport()
    read_report.dropped.update(new.manifest.dropped)

    # If only one dataset has negatives in a split, the other's are generated, so that the labels stay balanced.
    labelled_splits = [split for split in HELD_OUT_SPLITS if base.has_negatives(split) or new.has_negatives(split)]
    base_splits = _load_held_out_splits(base, labelled_splits)
    new_splits = _load_held_out_splits(new, labelled_splits)
    if is_holdout:
        for split in HELD_OUT_SPLITS:
            held_out = new_splits[split]
            triples = id_mapping.map_triples(held_out.triples)
            is_linked = _find_linked_pairs(base, triples)
            is_moved = is_linked[held_out.labels]  # the positives are the stored rows, and precede any negatives
            added_triples = np.concatenate([added_triples, triples[held_out.labels][is_moved]])
            added_weights = np.concatenate([added_weights, new.read_held_out_weights(split)[is_moved]])
            new_splits[split] = LabelledTriples(
                held_out.triples[~is_linked], held_out.labels[~is_linked], generated_negative_count=0
            )

    with ExitStack() as exit_stack:
        writer = DatasetWriter(directory, exit_stack, read_report, has_weights=base.has_weights or new.has_weights)
        for index in range(base.window_count):
            *id_columns, weights = base.read_weighted_window(index)
            writer.add_training_triples(index, np.stack(id_columns, axis=1), weights)
        writer.add_training_triples(base.window_count, added_triples, added_weights)
        for split in HELD_OUT_SPLITS:
            triples, labels = _merge_held_out_split(base_splits[split], new_splits[split], id_mapping)
            if len(triples):
                writer.add_held_out_split(split, triples, None if labels.all() else labels)
        manifest = writer.write_files(vocabularies, base.window_size, source_signature)
    manifest.source_hash = source_hash
    write_manifest(manifest, directory)
    return added_triples


def _find_linked_pairs(base: Dataset, triples: np.ndarray) -> np.ndarray:
    """Return a mask of the (n, 3) `triples` whose head and tail are linked by a training triple of `base`."""
    pair_hashes, pair_indices = np.unique(hash_entity_pairs(triples, seed=0), return_inverse=True)
    is_linked = np.zeros(len(pair_hashes), bool)
    for index in range(base.window_count):
        window_hashes = hash_entity_pairs(base.read_window_triples(index), seed=0)
        candidates = pair_hashes.searchsorted(window_hashes).clip(max=len(pair_hashes) - 1)
        is_linked[candidates[pair_hashes[candidates] == window_hashes]] = True
    return is_linked[pair_indices]


def _merge_vocabularies(base: Dataset, new: Dataset) -> tuple[Vocabularies, IdMapping]:
    base_starts = range(0, base.entity_count, NAMES_PER_PARTITION)

    def read_base_names(start: int) -> pa.Array:
        return combine_chunks(base.entity_table(start, start + NAMES_PER_PARTITION)["name"])

    new_entity_names = combine_chunks(new.entity_table(0, new.entity_count)["name"])
    entity_ids, added_entity_names = _assign_merged_ids(new_entity_names, map(read_base_names, base_starts))
    entity_offsets = [*base_starts, base.entity_count]
    if len(added_entity_names):
        entity_offsets.append(base.entity_count + len(added_entity_names))

    def read_entity_names(partition: int) -> pa.Array:
        return read_base_names(base_starts[partition]) if partition < len(base_starts) else added_entity_names

    base_relation_names = combine_chunks(base.relation_table["name"])
    new_relation_names = combine_chunks(new.relation_table["name"])
    relation_ids, added_relation_names = _assign_merged_ids(new_relation_names, [base_relation_names])
    relation_names = pa.concat_arrays([base_relation_names, added_relation_names])

    vocabularies = Vocabularies(entity_offsets, read_entity_names, relation_names)
    if vocabularies.entity_count > limits.MAX_ENTITY_COUNT or vocabularies.relation_count > limits.MAX_RELATION_COUNT:
        raise InputError(
            f"the merged graph has {vocabularies.entity_count:,} entities and {vocabularies.relation_count:,} "
            f"relations; the limits are {limits.MAX_ENTITY_COUNT:,} and {limits.MAX_RELATION_COUNT:,}"
        )
    return vocabularies, IdMapping(entity_ids, relation_ids)


def _assign_merged_ids(names: pa.Array, base_partitions: Iterable[pa.Array]) -> tuple[np.ndarray, pa.Array]:
    """Return the merged id of each of `names`, and the names that the base lacks, in order of their ids."""
    ids = np.full(len(names), -1, np.int32)
    base_name_count = 0
    for base_names in base_partitions:
        indices = to_numpy(pc.index_in(base_names, names).fill_null(-1))
        is_shared = indices >= 0
        ids[indices[is_shared]] = base_name_count + np.flatnonzero(is_shared)
        base_name_count += len(base_names)
    added_indices = np.flatnonzero(ids < 0)
    ids[added_indices] = base_name_count + np.arange(len(added_indices))
    return ids, names.take(to_arrow(added_indices))


def _load_held_out_splits(dataset: Dataset, labelled_splits: list[str]) -> dict[str, LabelledTriples]:
    """Return valid and test. Those in `labelled_splits` include negatives, and the others only positives."""
    splits = load_labelled_splits(dataset, labelled_splits)
    for split in HELD_OUT_SPLITS:
        if split not in splits:
            positives = dataset.read_triples(split)
            splits[split] = LabelledTriples(positives, np.ones(len(positives), bool), generated_negative_count=0)
    return splits


def _merge_held_out_split(
    base: LabelledTriples, new: LabelledTriples, id_mapping: IdMapping
) -> tuple[np.ndarray, np.ndarray]:
    """Return the triples and labels of `base`, followed by those of `new` that `base` lacks."""
    base_triples = set(map(tuple, base.triples.tolist()))
    new_triples = id_mapping.map_triples(new.triples)
    is_added = np.array([tuple(triple) not in base_triples for triple in new_triples.tolist()], bool)
    triples = np.concatenate([base.triples, new_triples[is_added]])
    labels = np.concatenate([base.labels, new.labels[is_added]])
    return triples, labels
