"""The training steps that launch the Triton kernels. They limit how many triples are trained concurrently."""

import torch
from torch import Tensor
from triton import next_power_of_2

from bigkge.config.training_config import TrainingConfig
from bigkge.kernels.config import KernelConfig
from bigkge.kernels.gpu.margin_step import MarginHyperparameters, run_margin_step
from bigkge.kernels.gpu.optimizer import TablePointers
from bigkge.kernels.gpu.shared_negative_step import ChunkShape, SharedNegativeHyperparameters, run_shared_negative_step
from bigkge.kernels.gpu.workspace import plan_workspace
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.training.steps.autograd import get_triple_weights
from bigkge.training.steps.concurrency import (
    MARGIN_ENTITIES_PER_TRIPLE,
    TRANSLATION_ENTITIES_PER_TRIPLE,
    count_concurrent_chunks,
)
from bigkge.training.steps.cpu import scale_learning_rate
from bigkge.utils.partitioning import ceil_div


def _get_table_pointers(table: EmbeddingTable) -> TablePointers:
    return TablePointers(embeddings=table.values, optimizer_state=table.optimizer_state)


class GpuMarginStep:
    """The step for the margin loss. Concurrent updates of one row overwrite each other, so they must be rare."""

    VALUES_PER_WARP = 256
    MAX_WARP_COUNT = 16
    PROGRAMS_PER_MULTIPROCESSOR = 16

    def __init__(
        self, kernel_config: KernelConfig, config: TrainingConfig, entity_count: int, multiprocessor_count: int
    ) -> None:
        self._kernel_config = kernel_config
        self._hyperparameters = MarginHyperparameters(
            learning_rate=config.learning_rate, margin=config.margin, penalty=config.penalty, epsilon=config.epsilon
        )
        tile_columns = next_power_of_2(kernel_config.padded_dim)
        max_concurrent_triples = max(1, entity_count // MARGIN_ENTITIES_PER_TRIPLE)
        max_tile_rows = 1 << (max_concurrent_triples.bit_length() - 1)  # rounded down to a power of two
        self._tile_rows = min(max(1, self.VALUES_PER_WARP // tile_columns), max_tile_rows)
        self._program_count = min(
            max_concurrent_triples // self._tile_rows, multiprocessor_count * self.PROGRAMS_PER_MULTIPROCESSOR
        )
        self._warp_count = min(self.MAX_WARP_COUNT, ceil_div(tile_columns, self.VALUES_PER_WARP))

    def __call__(self, entities: EmbeddingTable, relations: EmbeddingTable, batch: TrainingBatch) -> Tensor:
        anchor_ids, target_ids, negative_ids = batch.split_entity_ids()
        program_losses = entities.values.new_empty(self._program_count)
        run_margin_step[(self._program_count,)](
            config=self._kernel_config,
            entities=_get_table_pointers(entities),
            relations=_get_table_pointers(relations),
            anchor_ids=anchor_ids,
            target_ids=target_ids,
            negative_ids=negative_ids,
            relation_ids=batch.relation_ids,
            directions=batch.directions,
            triple_weights=get_triple_weights(batch),
            triple_count=len(anchor_ids),
            hyperparameters=scale_learning_rate(self._hyperparameters, batch),
            program_losses=program_losses,
            TILE_ROWS=self._tile_rows,
            num_warps=self._warp_count,
            enable_fp_fusion=True,
        )
        return program_losses.sum()


class GpuSharedNegativeStep:
    """The step for the softmax and sigmoid losses.

    Concurrent triples add gradients that were computed from the same stale rows. A frequent relation tolerates that
    only as Adagrad's step size decays, so the number of concurrent triples grows as sqrt(triples trained). SGD has no
    such decay, and runs one program.
    """

    VALUES_PER_TILE = 2048
    WARP_COUNT = 8
    PIPELINE_STAGE_COUNT = 2
    PROGRAMS_PER_MULTIPROCESSOR = 2
    MAX_WORKSPACE_BYTES = 1 << 30

    def __init__(
        self, kernel_config: KernelConfig, config: TrainingConfig, entity_count: int, multiprocessor_count: int
    ) -> None:
        self._kernel_config = kernel_config
        self._hyperparameters = SharedNegativeHyperparameters(
            learning_rate=config.learning_rate, temperature=config.temperature, margin=config.margin
        )
        chunk_size, negative_count = config.get_negative_sharing(entity_count)
        self._buffer_offsets, workspace_size = plan_workspace(kernel_config, chunk_size, negative_count)
        self._shape = ChunkShape(
            chunk_size=chunk_size,
            negative_count=negative_count,
            tile_rows=max(1, self.VALUES_PER_TILE // next_power_of_2(kernel_config.padded_dim)),
            weight_tile_rows=max(1, self.VALUES_PER_TILE // next_power_of_2(negative_count)),
            workspace_size=workspace_size,
        )
        program_limit = min(
            entity_count // (TRANSLATION_ENTITIES_PER_TRIPLE * chunk_size),
            self.MAX_WORKSPACE_BYTES // (torch.float32.itemsize * workspace_size),
            multiprocessor_count * self.PROGRAMS_PER_MULTIPROCESSOR,
        )
        self._max_program_count = max(1, program_limit) if kernel_config.use_adagrad else 1

    def __call__(self, entities: EmbeddingTable, relations: EmbeddingTable, batch: TrainingBatch) -> Tensor:
        anchor_ids, target_ids, negative_ids = batch.split_entity_ids()
        triple_weights = get_triple_weights(batch)
        chunk_size = self._shape.chunk_size
        workspaces = entities.values.new_empty(self._max_program_count, self._shape.workspace_size)
        loss_sum = entities.values.new_zeros(())
        start = 0
        while start < len(anchor_ids):
            triples_trained = batch.position + start
            program_count = count_concurrent_chunks(triples_trained, chunk_size, self._max_program_count)
            # A launch roughly doubles the triples trained at most, so that the program count follows the warm-up.
            stop = min(len(anchor_ids), start + (triples_trained // chunk_size + 1) * chunk_size)
            program_losses = workspaces.new_empty(program_count)
            run_shared_negative_step[(program_count,)](
                config=self._kernel_config,
                shape=self._shape,
                entities=_get_table_pointers(entities),
                relations=_get_table_pointers(relations),
                anchor_ids=anchor_ids[start:stop],
                target_ids=target_ids[start:stop],
                negative_ids=negative_ids[start // chunk_size * self._shape.negative_count :],
                relation_ids=batch.relation_ids[start:stop],
                directions=batch.directions[start:stop],
                self_loop_weights=batch.self_loop_weights[start:stop],
                triple_weights=triple_weights[start:stop],
                triple_count=stop - start,
                hyperparameters=scale_learning_rate(self._hyperparameters, batch),
                program_losses=program_losses,
                workspaces=workspaces,
                buffer_offsets=self._buffer_offsets,
                num_warps=self.WARP_COUNT,
                num_stages=self.PIPELINE_STAGE_COUNT,
                enable_fp_fusion=True,
            )
            loss_sum = loss_sum + program_losses.sum()
            start = stop
        return loss_sum
