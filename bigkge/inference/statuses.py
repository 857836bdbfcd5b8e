"""The `status` column, which tells whether a row's names are known and trained."""

import numpy as np
import pyarrow as pa

from bigkge.utils.arrays import create_string_array, to_arrow

STATUSES = ("ok", "untrained", "unknown")
OK_STATUS, UNTRAINED_STATUS, UNKNOWN_STATUS = range(3)


def compute_statuses(is_known: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
    return np.where(is_known, np.where(is_trained, OK_STATUS, UNTRAINED_STATUS), UNKNOWN_STATUS)


def create_status_column(statuses: np.ndarray) -> pa.Array:
    return create_string_array(STATUSES).take(to_arrow(statuses))
