"""The interface of the two scans from which a shortlist is taken."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from bigkge.inference.candidate_table import CandidateBlock

INITIAL_VALUE = float(np.finfo(np.float32).max) / 2  # stays finite when a margin is added


class SelectedPairs(NamedTuple):
    """Three arrays with an element for each pair of a query and a candidate."""

    slots: np.ndarray
    entity_ids: np.ndarray
    values: np.ndarray  # the scan values of `PackedQueries`


class PairSelector(Protocol):
    """Tracks each slot's k smallest scan values over the blocks of one thread. A cutoff is the k-th plus a margin."""

    def select_pairs(self, block: CandidateBlock) -> Iterator[SelectedPairs]:
        """Update the cutoffs, and yield pairs that include all those below them, but for the excluded ones."""

    def get_cutoffs(self) -> np.ndarray:
        """Return the (slots,) current cutoffs."""
