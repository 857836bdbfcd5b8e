"""How often triples repeat a pair of entities, as inverse and duplicate relations do."""

import numpy as np

from bigkge.graph.dataset import Dataset
from bigkge.utils.partitioning import ceil_div

SAMPLE_SIZE = 4096


def estimate_redundancy(dataset: Dataset, use_valid_split: bool = True) -> float:
    """Return the fraction of validation triples whose two entities a training triple links, in either direction.

    Without that split or `use_valid_split`, it is the fraction of training triples whose entities another one links.
    """
    has_valid_split = use_valid_split and dataset.count_triples("valid") > 0
    triples = dataset.read_triples("valid") if has_valid_split else dataset.read_window_triples(0)
    sample = triples[:: ceil_div(len(triples), SAMPLE_SIZE)]
    pair_keys, sample_counts = np.unique(_get_pair_keys(sample[:, 0], sample[:, 2]), return_counts=True)
    is_sampled_entity = np.zeros(dataset.entity_count, bool)
    is_sampled_entity[sample[:, ::2]] = True

    triple_counts = np.zeros(len(pair_keys), np.int64)
    for window_index in range(dataset.window_count):
        heads, _, tails = dataset.read_window(window_index)
        is_candidate = is_sampled_entity[heads] & is_sampled_entity[tails]
        keys = _get_pair_keys(heads[is_candidate], tails[is_candidate])
        indices = pair_keys.searchsorted(keys) % len(pair_keys)
        triple_counts += np.bincount(indices[pair_keys[indices] == keys], minlength=len(pair_keys))
    own_count = 0 if has_valid_split else 1
    return float(sample_counts[triple_counts > own_count].sum() / len(sample))


def _get_pair_keys(heads: np.ndarray, tails: np.ndarray) -> np.ndarray:
    return np.minimum(heads, tails).astype(np.int64) << 32 | np.maximum(heads, tails)
