"""From scores to probabilities, and the file that stores the mapping. This module needs only numpy.

The event is defined in docs/discovery.md. "Log odds" are those of a triple being in the valid split, given that it is
not in train. For a triple in neither split, the probability of being in a further sample of N facts is then

    odds * N / (the number of valid triples)
"""

import io
import json
import tokenize
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bigkge.errors import CorruptDataError
from bigkge.scoring.filter_index import pack_ids
from bigkge.storage.chunk_reader import CHECKSUM_BYTES
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.utils.atomic_write import stage_file
from bigkge.utils.hashing import hash_triples

# In an array's directory, because zarr warns about an unknown file in a group's.
CALIBRATION_FILE = "relation/calibration.npz"
CALIBRATION_FORMAT_VERSION = 1
MAX_PROBABILITY = 0.99
HEAD_SIDE, TAIL_SIDE = range(2)


class RelationSide(NamedTuple):
    """The observed heads or tails of one relation."""

    entity_ids: np.ndarray  # (n,) ascending
    biases: np.ndarray  # (n,)

    def select_entities(self, rows: slice) -> RelationSide:
        return RelationSide(self.entity_ids[rows], self.biases[rows])


class SideLookup(NamedTuple):
    list_ids: np.ndarray  # (n,): 2 * relation + side
    rows: np.ndarray  # (n,): indices into the observed keys, where `is_found`
    is_found: np.ndarray  # (n,)


@dataclass(frozen=True)
class LinearPredictor:
    """value = slope[r] * score + bias[r, head] + bias[r, tail], plus self_loop_biases[r] if the head is the tail.

    No term depends on both entities but the score, so a search adds two vectors to a block of scores.
    """

    slopes: np.ndarray  # (relations,)
    self_loop_biases: np.ndarray  # (relations,): at most 0, and -inf if the relation has no self-loop
    observed_keys: np.ndarray  # (pairs,) ascending: (2 * relation + side) << 32 | entity
    observed_biases: np.ndarray  # (pairs,)
    unobserved_biases: np.ndarray  # (2 * relations,): of any other entity

    def get_side(self, relation_id: int, side: int) -> RelationSide:
        list_id = 2 * int(relation_id) + side
        rows = slice(*self.observed_keys.searchsorted([list_id << 32, (list_id + 1) << 32]))
        return RelationSide(self.observed_keys[rows].astype(np.int32), self.observed_biases[rows])

    def compute_values(
        self, head_ids: np.ndarray, relation_ids: np.ndarray, tail_ids: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n,) values, and whether each triple is in its relation's observed domain and range."""
        values = self.slopes[relation_ids] * scores
        values += np.where(head_ids == tail_ids, self.self_loop_biases[relation_ids], 0)
        is_observed = np.ones(len(values), bool)
        for list_ids, rows, is_found in find_sides(self.observed_keys, head_ids, relation_ids, tail_ids):
            values += np.where(is_found, self.observed_biases[rows], self.unobserved_biases[list_ids])
            is_observed &= is_found
        return values, is_observed


@dataclass(frozen=True)
class LogOddsCurve:
    """A non-decreasing, piecewise linear function. Its slope is 1 below the first knot, and 0 above the last."""

    knot_values: np.ndarray  # (knots,) ascending
    knot_log_odds: np.ndarray  # (knots,)

    def compute_log_odds(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.knot_values, self.knot_log_odds) + np.minimum(values - self.knot_values[0], 0)


@dataclass(frozen=True)
class Shortlist:
    """The triples with the highest values, and their log odds given the paths of the training graph as well."""

    triples: np.ndarray  # (n, 3) int32, in ascending order of their `hash_triples`
    log_odds: np.ndarray  # (n,)
    max_other_log_odds: np.ndarray  # (): a bound for any other observed triple that is not in train

    @classmethod
    def from_triples(cls, triples: np.ndarray, log_odds: np.ndarray, max_other_log_odds: float) -> Shortlist:
        order = np.argsort(hash_triples(triples, seed=0))
        return cls(triples[order], log_odds[order].astype(np.float32), np.array(max_other_log_odds))

    def find_triples(self, triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of those of `triples` (n, 3) that are listed, and their rows in this list."""
        rows, is_found = find_keys(self._hashes, hash_triples(triples, seed=0))
        indices = np.flatnonzero(is_found)
        indices = indices[(self.triples[rows[indices]] == triples[indices]).all(axis=1)]
        return indices, rows[indices]

    @cached_property
    def _hashes(self) -> np.ndarray:
        return hash_triples(self.triples, seed=0)


@dataclass(frozen=True)
class Calibration:
    predictor: LinearPredictor
    observed_curve: LogOddsCurve
    unobserved_curve: LogOddsCurve
    shortlist: Shortlist
    sample_ratio: float  # N / (the number of valid triples)

    def compute_probabilities(
        self, head_ids: np.ndarray, relation_ids: np.ndarray, tail_ids: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """Return (n,) float64 probabilities. With reciprocal relations, `scores` are the means of both directions."""
        return self.convert_log_odds(self.compute_log_odds(head_ids, relation_ids, tail_ids, scores))

    def convert_log_odds(self, log_odds: np.ndarray) -> np.ndarray:
        return np.minimum(self.sample_ratio * np.exp(log_odds), MAX_PROBABILITY)

    def compute_log_odds(
        self, head_ids: np.ndarray, relation_ids: np.ndarray, tail_ids: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        values, is_observed = self.predictor.compute_values(head_ids, relation_ids, tail_ids, scores)
        log_odds = np.empty(len(values))
        log_odds[is_observed] = self.observed_curve.compute_log_odds(values[is_observed])
        log_odds[~is_observed] = self.unobserved_curve.compute_log_odds(values[~is_observed])
        if len(self.shortlist.triples):
            indices, rows = self.shortlist.find_triples(np.stack([head_ids, relation_ids, tail_ids], axis=1))
            log_odds[indices] = self.shortlist.log_odds[rows]
        return log_odds


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each of `keys` in `sorted_keys`, arbitrary for an absent one, and a mask of those found."""
    if not len(sorted_keys):
        return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
    rows = np.minimum(sorted_keys.searchsorted(keys), len(sorted_keys) - 1)
    return rows, sorted_keys[rows] == keys


def find_sides(
    observed_keys: np.ndarray, head_ids: np.ndarray, relation_ids: np.ndarray, tail_ids: np.ndarray
) -> Iterator[SideLookup]:
    """Look up the heads, then the tails, in the keys that `LinearPredictor.observed_keys` describes."""
    for side, entity_ids in ((HEAD_SIDE, head_ids), (TAIL_SIDE, tail_ids)):
        list_ids = 2 * relation_ids.astype(np.int64) + side
        yield SideLookup(list_ids, *find_keys(observed_keys, pack_ids(list_ids, entity_ids)))


PARTS = {
    "predictor": LinearPredictor,
    "observed_curve": LogOddsCurve,
    "unobserved_curve": LogOddsCurve,
    "shortlist": Shortlist,
}


def load_calibration(snapshot: Snapshot) -> Calibration | None:
    """Return None unless the snapshot has a calibration of its own model, in this version's format."""
    path = snapshot.path / CALIBRATION_FILE
    if not path.exists():
        return None
    file = io.BytesIO(path.read_bytes())
    try:
        with np.lib.npyio.NpzFile(file) as arrays:
            if arrays["model_id"].item() != _get_model_id(snapshot):
                return None
            parts = {
                name: part_type(*(arrays[f"{name}.{field.name}"] for field in fields(part_type)))
                for name, part_type in PARTS.items()
            }
            return Calibration(**parts, sample_ratio=arrays["sample_ratio"].item())
    except zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError:
        raise CorruptDataError(f"{path} is corrupt: delete it, or replace it with `bigkge classify RUN`") from None


def save_calibration(snapshot: Snapshot, calibration: Calibration) -> None:
    arrays = {
        f"{name}.{field.name}": getattr(getattr(calibration, name), field.name)
        for name, part_type in PARTS.items()
        for field in fields(part_type)
    }
    with stage_file(snapshot.path / CALIBRATION_FILE) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, model_id=_get_model_id(snapshot), sample_ratio=calibration.sample_ratio, **arrays)


def _get_model_id(snapshot: Snapshot) -> str:
    """Identify the trained values, since a rewrite of an export keeps this file, even after further training."""
    chunk_checksum = snapshot.arrays["entity_embedding"].read_chunk_bytes(0)[-CHECKSUM_BYTES:].tobytes().hex()
    identity = [CALIBRATION_FORMAT_VERSION, snapshot.fingerprint, snapshot.attributes["progress"], chunk_checksum]
    return json.dumps(identity, sort_keys=True)
