"""Detection of symmetric relations."""

import numpy as np

from bigkge.graph.dataset import Dataset
from bigkge.utils.hashing import hash_triples

SYMMETRY_THRESHOLD = 0.2


def find_symmetric_relations(dataset: Dataset) -> np.ndarray:
    """Return a (relation_count,) mask of the symmetric relations.

    A relation r is symmetric if, for more than SYMMETRY_THRESHOLD of its training triples (h, r, t), (t, r, h) is a
    training triple too. The fraction is estimated on the first window, which is a uniform sample. A relation that does
    not occur in that window is not symmetric.
    """
    sample = dataset.read_window_triples(0)
    sample_hashes = hash_triples(sample, seed=0)
    order = np.argsort(sample_hashes)
    sample_hashes = sample_hashes[order]
    sample_relations = sample[order, 1]

    is_sample_head = np.zeros(dataset.entity_count, bool)
    is_sample_tail = np.zeros(dataset.entity_count, bool)
    is_sample_head[sample[:, 0]] = True
    is_sample_tail[sample[:, 2]] = True

    has_reverse = np.zeros(len(sample), bool)
    for window_index in range(dataset.window_count):
        heads, relations, tails = dataset.read_window(window_index)
        candidates = np.flatnonzero(is_sample_tail[heads] & is_sample_head[tails])
        reversed_triples = np.stack([tails[candidates], relations[candidates], heads[candidates]], axis=1)
        reversed_hashes = np.sort(hash_triples(reversed_triples, seed=0))
        indices = sample_hashes.searchsorted(reversed_hashes) % len(sample_hashes)
        is_match = sample_hashes[indices] == reversed_hashes
        has_reverse[indices[is_match]] = True

    triple_counts = np.bincount(sample_relations, minlength=dataset.relation_count)
    reverse_counts = np.bincount(sample_relations[has_reverse], minlength=dataset.relation_count)
    return reverse_counts > SYMMETRY_THRESHOLD * triple_counts
