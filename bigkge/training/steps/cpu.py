"""Training steps that run the fused CPU kernels."""

import threading
from typing import Any

import numpy as np

from bigkge.config.training_config import TrainingConfig
from bigkge.kernels.config import KernelConfig
from bigkge.kernels.cpu.margin_step import MarginHyperparameters, create_margin_kernel
from bigkge.kernels.cpu.shared_negative_step import (
    SharedNegativeHyperparameters,
    allocate_step_workspace,
    create_shared_negative_kernel,
)
from bigkge.kernels.cpu.structures import BatchArrays
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.table import EmbeddingTable


def convert_batch(batch: TrainingBatch) -> BatchArrays:
    # This slices with numpy, since `batch.split_entity_ids` would release and reacquire the GIL for each torch slice.
    entity_ids = batch.entity_ids.numpy()
    directions = batch.directions.numpy()
    triple_count = len(directions)
    return BatchArrays(
        anchor_ids=entity_ids[:triple_count],
        target_ids=entity_ids[triple_count : 2 * triple_count],
        negative_ids=entity_ids[2 * triple_count :],
        relation_ids=batch.relation_ids.numpy(),
        directions=directions,
        self_loop_weights=batch.self_loop_weights.numpy(),
    )


def get_weight_array(batch: TrainingBatch) -> np.ndarray:
    """Return each triple's weight. An unweighted batch gets ones, so that one compiled kernel serves both."""
    return np.ones(len(batch.directions), np.float32) if batch.weights is None else batch.weights.numpy()


def scale_learning_rate(hyperparameters: Any, batch: TrainingBatch) -> Any:
    """Return a kernel's named tuple of hyperparameters, with the learning rate that applies to `batch`."""
    return hyperparameters._replace(learning_rate=hyperparameters.learning_rate * batch.rate_factor)


class MarginStep:
    """The step for the margin loss, with an update after every triple."""

    def __init__(self, kernel_config: KernelConfig, config: TrainingConfig) -> None:
        self._kernel = create_margin_kernel(kernel_config)
        self._hyperparameters = MarginHyperparameters(
            learning_rate=np.float32(config.learning_rate),
            margin=np.float32(config.margin),
            penalty=np.float32(config.penalty),
            epsilon=np.float32(config.epsilon),
        )

    def __call__(self, entities: EmbeddingTable, relations: EmbeddingTable, batch: TrainingBatch) -> float:
        hyperparameters = scale_learning_rate(self._hyperparameters, batch)
        return self._kernel(
            entities.to_numpy(), relations.to_numpy(), convert_batch(batch), get_weight_array(batch), hyperparameters
        )


class SharedNegativeStep(threading.local):
    """The step for the softmax and sigmoid losses. `threading.local` gives each calling thread its own workspace."""

    def __init__(self, kernel_config: KernelConfig, config: TrainingConfig) -> None:
        self._kernel = create_shared_negative_kernel(kernel_config, config.chunk_size, config.negative_count)
        self._workspace = allocate_step_workspace(kernel_config, config.chunk_size, config.negative_count)
        self._hyperparameters = SharedNegativeHyperparameters(
            learning_rate=np.float32(config.learning_rate),
            temperature=np.float32(config.temperature),
            margin=np.float32(config.margin),
        )

    def __call__(self, entities: EmbeddingTable, relations: EmbeddingTable, batch: TrainingBatch) -> float:
        hyperparameters = scale_learning_rate(self._hyperparameters, batch)
        return self._kernel(
            entities.to_numpy(),
            relations.to_numpy(),
            convert_batch(batch),
            get_weight_array(batch),
            hyperparameters,
            self._workspace,
        )
