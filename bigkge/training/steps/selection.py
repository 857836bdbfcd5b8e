"""Selecting the training step for a model, a config and a device."""

import torch

from bigkge.config.training_config import TrainingConfig
from bigkge.kernels.config import (
    NO_TRANSFORM,
    PROJECTION,
    TRILINEAR_TRANSFORMS,
    KernelConfig,
    get_padded_dim,
)
from bigkge.kernels.gpu.availability import has_bfloat16_tensor_cores, is_triton_usable
from bigkge.models.base import Model
from bigkge.parameter_server.batch import TrainStep
from bigkge.training.steps.autograd import AutogradStep
from bigkge.training.steps.comparator import ComparatorStep, TorchTransformStep
from bigkge.training.steps.concurrency import GENERAL_ENTITIES_PER_TRIPLE, TRANSLATION_ENTITIES_PER_TRIPLE
from bigkge.training.steps.cpu import MarginStep, SharedNegativeStep
from bigkge.training.steps.matmul_logits import has_matmul_comparator
from bigkge.training.steps.torch_gpu import ConcurrentMarginStep, MatmulStep, UngroupedStep
lazy from bigkge.training.steps.gpu import GpuMarginStep, GpuSharedNegativeStep

MANY_NEGATIVES = 1024  # from this count on, a GPU step multiplies in bfloat16
MAX_TRIPLES_PER_UPDATE = 1 << 15  # about as many as the Triton kernel trains concurrently on an H100
GPU_BYTES_PER_UPDATE_VALUE = 256  # an update's logits and rows take about a tenth of the memory


def select_step(
    model: Model, config: TrainingConfig, device: torch.device, entity_count: int, relation_count: int
) -> TrainStep:
    """Return the fastest step that supports `model` and `config` on `device`."""
    if device.type == "cuda":
        return _select_gpu_step(model, config, device, entity_count, relation_count)
    kernel_config = create_kernel_config(model, config)
    if has_translation_kernel(model, config):
        cpu_step_class = MarginStep if config.loss == "margin" else SharedNegativeStep
        return cpu_step_class(kernel_config, config)
    if config.loss == "margin" or model.comparator is None:
        return AutogradStep(model, config)
    if has_fused_transform(model, config):
        return ComparatorStep(kernel_config, config, entity_count, model.count_table_rows(relation_count))
    return TorchTransformStep(model, kernel_config, config, entity_count)


def _select_gpu_step(
    model: Model, config: TrainingConfig, device: torch.device, entity_count: int, relation_count: int
) -> TrainStep:
    properties = torch.cuda.get_device_properties(device)
    _, negative_count = config.get_negative_sharing(entity_count)
    supports_matmul = config.loss != "margin" and has_matmul_comparator(model)
    prefers_matmul = supports_matmul and negative_count >= MANY_NEGATIVES
    has_kernel = has_translation_kernel(model, config)
    if has_kernel and not prefers_matmul and is_triton_usable(device):
        step_class = GpuMarginStep if config.loss == "margin" else GpuSharedNegativeStep
        return step_class(create_kernel_config(model, config), config, entity_count, properties.multi_processor_count)
    if supports_matmul:
        max_chunk_count = _get_max_chunk_count(model, config, entity_count, relation_count, properties.total_memory)
        return MatmulStep(model, config, select_operand_dtype(device, negative_count), max_chunk_count)
    if has_kernel and config.loss == "margin":
        return ConcurrentMarginStep(model, config, entity_count)
    return UngroupedStep(model, config)


def select_operand_dtype(device: torch.device, negative_count: int) -> torch.dtype:
    """Return the type in which a step multiplies its queries by its negatives."""
    uses_bfloat16 = device.type == "cuda" and negative_count >= MANY_NEGATIVES and has_bfloat16_tensor_cores(device)
    return torch.bfloat16 if uses_bfloat16 else torch.float32


def _get_max_chunk_count(
    model: Model, config: TrainingConfig, entity_count: int, relation_count: int, memory_bytes: int
) -> int:
    """Return how many chunks an update of `MatmulStep` may have, on a GPU with `memory_bytes`."""
    if config.optimizer == "sgd":  # its step size never decays
        return 1
    chunk_size, negative_count = config.get_negative_sharing(entity_count)
    values_per_triple = negative_count + 2 * config.dim * (2 + model.vectors_per_relation)
    if config.relation_weight:
        values_per_relation = 1 if model.fused_transform in TRILINEAR_TRANSFORMS else config.dim
        values_per_triple += 2 * values_per_relation * model.count_table_rows(relation_count)
    values_per_chunk = chunk_size * values_per_triple + 2 * config.dim * negative_count
    has_kernel = has_translation_kernel(model, config)
    entities_per_triple = TRANSLATION_ENTITIES_PER_TRIPLE if has_kernel else GENERAL_ENTITIES_PER_TRIPLE
    staleness_limit = min(MAX_TRIPLES_PER_UPDATE, entity_count // entities_per_triple) // chunk_size
    memory_limit = memory_bytes // (GPU_BYTES_PER_UPDATE_VALUE * values_per_chunk)
    return max(1, min(staleness_limit, memory_limit))


def create_kernel_config(model: Model, config: TrainingConfig) -> KernelConfig:
    return KernelConfig(
        dim=config.dim,
        padded_dim=get_padded_dim(config.dim),
        vectors_per_relation=model.vectors_per_relation,
        distance=model.kernel_distance,
        use_adagrad=config.optimizer == "adagrad",
        unit_entities=config.unit_entities,
        use_penalty=config.loss == "margin" and config.penalty > 0,
        has_translation=bool(model.relation_parameters),
        use_sigmoid_loss=config.loss == "sigmoid",
        query_transform=model.fused_transform,
        candidate_transform=model.candidate_transform,
        is_complex=model.is_complex,
        use_elementwise_adagrad=config.has_elementwise_state,
        use_n3=config.n3_weight > 0,
        use_relation_prediction=config.relation_weight > 0,
    )


def has_translation_kernel(model: Model, config: TrainingConfig) -> bool:
    """Return whether the kernels that are specialized for translations apply. They have exact, dense gradients."""
    if not model.is_translational or config.has_elementwise_state or config.n3_weight or config.relation_weight:
        return False
    if config.loss == "margin":
        return config.batch_size == 1
    if config.loss == "full-softmax" or config.corrects_sampling or config.gradient_sample_count:
        return False
    # The shared-negative kernels expand a projected distance into dot products, which L1 does not allow.
    return not (config.distance == "l1" and model.candidate_transform == PROJECTION)


def has_fused_transform(model: Model, config: TrainingConfig) -> bool:
    """Return whether the comparator step applies, given a loss with shared negatives."""
    if config.relation_weight:
        return model.fused_transform in TRILINEAR_TRANSFORMS
    return model.fused_transform != NO_TRANSFORM and bool(model.relation_parameters)
