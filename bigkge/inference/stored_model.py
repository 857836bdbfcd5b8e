"""A run or an export, and the data that queries need from it. Each part is read on first use."""

import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
lazy import torch

from bigkge.config.read_options import ReadOptions
from bigkge.discovery.calibration import Calibration, load_calibration
from bigkge.graph.dataset import Dataset
from bigkge.inference.labels import load_labels
from bigkge.inference.name_index import UNKNOWN
from bigkge.inference.vocabulary import SnapshotVocabulary
from bigkge.readers.batch import TripleBatch
from bigkge.scoring.filter_index import TripleColumns, read_training_windows
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.storage.labels import Labels
from bigkge.storage.run_directory import open_snapshot, open_training_dataset
from bigkge.storage.snapshot_reader import THRESHOLD_ARRAY, Snapshot
from bigkge.utils.locations import Location
lazy from bigkge.distributed.device_placement import assign_devices, inspect_local_process


class StoredModel:
    def __init__(
        self,
        path: Location,
        dataset_path: Path | None = None,
        device_name: str = "cpu",
        labels_path: Location | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        """`device_name` is a value of `--device`. `snapshot` is the model at `path`, if the caller has opened it."""
        self.path = path
        self.snapshot = snapshot or open_snapshot(path)
        self.embeddings = self.snapshot.arrays["entity_embedding"]
        self.entities = SnapshotVocabulary(self.snapshot, "entity")
        self.relations = SnapshotVocabulary(self.snapshot, "relation")
        self.vocabularies = (self.entities, self.relations, self.entities)  # of the columns of a triple
        self._dataset_path = dataset_path
        self._device_name = device_name
        self._labels_path = labels_path

    @cached_property
    def device(self) -> torch.device | None:
        """None stands for the CPU, where torch may not be needed."""
        if self._device_name == "cpu":
            return None
        placement = assign_devices([inspect_local_process(self._device_name)], self._device_name, keep_every_rank=False)
        if placement.fallback_notice:
            print(placement.fallback_notice, file=sys.stderr)
        return torch.device("cuda") if placement.use_cuda else None

    @cached_property
    def labels(self) -> Labels:
        return load_labels(self.snapshot, self.path, self._labels_path)

    @cached_property
    def scorer(self) -> TripleScorer:
        return TripleScorer.from_snapshot(self.snapshot, self.device)

    @cached_property
    def dataset(self) -> Dataset:
        return open_training_dataset(self.snapshot, self.path, self._dataset_path)

    @cached_property
    def training_windows(self) -> list[TripleColumns]:
        """The training triples stay in memory, at 12 bytes each, since every batch of queries passes over them."""
        return list(read_training_windows(self.dataset))

    @cached_property
    def calibration(self) -> Calibration | None:
        return load_calibration(self.snapshot)

    @cached_property
    def thresholds(self) -> np.ndarray | None:
        return self.snapshot.read_array(THRESHOLD_ARRAY) if THRESHOLD_ARRAY in self.snapshot.arrays else None

    def adapt_read_options(self, options: ReadOptions) -> ReadOptions:
        """Return `options`, without stripping by default if the model's own names were not stripped."""
        return options.for_vocabulary(self.entities.has_padded_names or self.relations.has_padded_names)

    def get_relation_labels(self) -> dict[str, str | None]:
        """Return the label of each relation by its name, or nothing if the model has no labels."""
        if not self.labels:
            return {}
        names = self.relations.all_names
        return dict(zip(names.to_pylist(), self.labels.lookup_labels(names, "relation").to_pylist(), strict=True))

    def lookup_triples(self, batch: TripleBatch) -> np.ndarray:
        """Return the (3, n) ids of the heads, relations and tails of `batch`, with UNKNOWN for an unknown name."""
        columns = zip(self.vocabularies, (batch.head, batch.relation, batch.tail), strict=True)
        return np.stack([vocabulary.lookup_ids(names) for vocabulary, names in columns])

    def describe_unknown(self, triple: Sequence[str]) -> str:
        """Describe the first unknown name of `triple`, which must have one, with the most similar known names."""
        return next(
            vocabulary.describe_unknown(name)
            for vocabulary, name in zip(self.vocabularies, triple, strict=True)
            if vocabulary.lookup_unchecked_values([name])[0] == UNKNOWN
        )
