"""The distribution of negatives that are drawn partly by degree."""

import numpy as np
import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig
from bigkge.graph.dataset import Dataset
from bigkge.utils.arrays import to_numpy
from bigkge.utils.partitioning import split_range

ENTITIES_PER_READ = 1 << 20  # bounds the memory of the names, which are read with the degrees


def read_degrees(dataset: Dataset) -> np.ndarray:
    row_ranges = split_range(range(dataset.entity_count), ENTITIES_PER_READ)
    return np.concatenate([to_numpy(dataset.entity_table(rows.start, rows.stop)["degree"]) for rows in row_ranges])


class NegativeDistribution:
    """p(e) = degree_fraction * degree(e) / sum of degrees + (1 - degree_fraction) / entity_count"""

    sample_bound = (1 << 31) - 1

    def __init__(self, dataset: Dataset, config: TrainingConfig, device: torch.device) -> None:
        degrees = read_degrees(dataset)
        probabilities = config.degree_fraction * degrees / degrees.sum() + (1 - config.degree_fraction) / len(degrees)
        cumulative = probabilities.cumsum()
        # Entity e takes the samples from thresholds[e] up to thresholds[e + 1].
        thresholds = np.append(0, cumulative / cumulative[-1] * self.sample_bound).astype(np.int32)
        self._thresholds = torch.from_numpy(thresholds).to(device)
        self._draws_per_sample_value = config.negative_count / self.sample_bound

    def find_entities(self, samples: Tensor) -> Tensor:
        """Return the entity for each of the uniform int32 `samples` below `sample_bound`."""
        return torch.searchsorted(self._thresholds[1:], samples, right=True, out_int32=True)

    def get_log_counts(self, entity_ids: Tensor) -> Tensor:
        """Return the log of each entity's expected number of occurrences among the negatives of one chunk."""
        sample_counts = self._thresholds[1:][entity_ids] - self._thresholds[entity_ids]
        return (sample_counts * self._draws_per_sample_value).log()
