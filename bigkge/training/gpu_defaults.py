"""The larger defaults of a run that starts on a GPU. See docs/gpu.md."""

from math import log2
from typing import NamedTuple

import torch

from bigkge.config.training_config import ConfigOverrides, TrainingConfig, create_config
from bigkge.distributed.context import DistributedContext
from bigkge.graph.dataset import Dataset
from bigkge.kernels.config import DOT, NO_TRANSFORM
from bigkge.models.base import Model
from bigkge.models.registry import create_model
from bigkge.training.defaults import SMALL_GRAPH_ENTITY_COUNT, ModelSize, get_graph_defaults
from bigkge.training.steps.matmul_logits import OPERAND_ALIGNMENT, has_matmul_comparator

# In descending order of quality and cost.
TRANSLATION_SIZES = [ModelSize(512, 4096), ModelSize(256, 2048), ModelSize(128, 2048)]
COMPARATOR_SIZES = [
    ModelSize(2000, 16384),
    ModelSize(1024, 8192),
    ModelSize(512, 4096),
    ModelSize(256, 4096),
    ModelSize(128, 2048),
]
FULL_SOFTMAX_FACTOR = 4  # a graph with at most this many entities for each negative scores all of them
COMPARATOR_EPOCHS = 100
MIN_EPOCHS = 20
UPDATES_PER_EPOCH = 256  # a small graph's time is that of launching each update's kernels
MIN_CHUNK_SIZE = 512
MAX_TRANSLATION_CHUNK_SIZE = 1024
MAX_COMPARATOR_CHUNK_SIZE = 4096
MAX_TABLE_MEMORY_FRACTION = 0.35

# The budget is the memory traffic of about 90 s on an H100. A card with less memory is slower about in proportion.
TRAFFIC_BUDGET_BYTES = 2.25e14
REFERENCE_MEMORY_BYTES = 80e9
BYTES_PER_DOT_LOGIT = 42
BYTES_PER_DISTANCE_LOGIT = 110
BYTES_PER_PRODUCT_TERM = 0.03  # the traffic that takes as long as one coordinate of a pair on the tensor cores
BYTES_PER_ROW_VALUE = 100  # to gather, transform and update one float


class GpuResources(NamedTuple):
    memory_bytes: int  # of one GPU
    gpu_count: int


def apply_gpu_defaults(
    context: DistributedContext, config: TrainingConfig, overrides: ConfigOverrides, dataset: Dataset
) -> TrainingConfig:
    """Return the config of a new run on the context's device, and print what differs from `config`, the CPU's.

    `overrides` are the explicit settings, which are kept. Only rank 0 calls this, since the ranks' GPUs may differ.
    """
    if context.device.type != "cuda":
        return config
    memory_bytes = torch.cuda.get_device_properties(context.device).total_memory
    gpu_count = min(context.world_size, context.host_count * torch.cuda.device_count())
    resources = GpuResources(memory_bytes, gpu_count)
    defaults = get_gpu_defaults(config, overrides, dataset.entity_count, dataset.count_triples("train"), resources)
    settings = config.to_dict()
    changes = [f"{name} {value} (CPU: {settings[name]})" for name, value in defaults.items() if value != settings[name]]
    if changes:
        context.log_on_rank_zero(f"Defaults for a GPU with {memory_bytes / 1e9:.0f} GB: {', '.join(changes)}")
    return create_config(settings | defaults)


def get_gpu_defaults(
    config: TrainingConfig, overrides: ConfigOverrides, entity_count: int, triple_count: int, resources: GpuResources
) -> ConfigOverrides:
    """Return the settings that replace the CPU's defaults in `config`: the best size within the memory and the budget.

    If even the smallest size exceeds the budget, there are fewer epochs. If it exceeds the memory, `dim` stays.
    """
    model = create_model(config)
    is_scalable = config.loss != "margin" and model.fused_transform != NO_TRANSFORM and has_matmul_comparator(model)
    if not is_scalable or "negatives" in overrides or entity_count < SMALL_GRAPH_ENTITY_COUNT:
        return {}

    # An explicit epoch count changes the duration of a run, and not its size.
    epochs = get_graph_defaults(entity_count, triple_count)["epochs"] if model.is_translational else COMPARATOR_EPOCHS
    budget_bytes = TRAFFIC_BUDGET_BYTES * min(1, resources.memory_bytes / REFERENCE_MEMORY_BYTES)
    bytes_per_value = torch.float32.itemsize * (2 if config.has_elementwise_state else 1)
    table_limit_bytes = MAX_TABLE_MEMORY_FRACTION * resources.memory_bytes * resources.gpu_count
    max_dim = table_limit_bytes / (bytes_per_value * entity_count)
    for size in TRANSLATION_SIZES if model.is_translational else COMPARATOR_SIZES:
        defaults: ConfigOverrides = {
            "dim": max(config.dim, size.dim) if size.dim <= max_dim else config.dim,
            "chunk": _select_chunk_size(model, triple_count),
        }
        defaults |= _select_negatives(model, overrides, entity_count, size.negative_count)
        candidate = create_config(config.to_dict() | defaults | overrides)
        affordable_epochs = int(budget_bytes / (triple_count * _estimate_triple_bytes(model, candidate, entity_count)))
        if size.dim <= max_dim and affordable_epochs >= epochs:
            break
    defaults["epochs"] = max(MIN_EPOCHS, min(epochs, affordable_epochs))
    return {name: value for name, value in defaults.items() if name not in overrides}


def _select_chunk_size(model: Model, triple_count: int) -> int:
    max_chunk_size = MAX_TRANSLATION_CHUNK_SIZE if model.is_translational else MAX_COMPARATOR_CHUNK_SIZE
    nearest_power = 1 << max(0, round(log2(triple_count / UPDATES_PER_EPOCH)))
    return min(max_chunk_size, max(MIN_CHUNK_SIZE, nearest_power))


def _select_negatives(
    model: Model, overrides: ConfigOverrides, entity_count: int, negative_count: int
) -> ConfigOverrides:
    is_small = entity_count <= FULL_SOFTMAX_FACTOR * negative_count
    if is_small and not model.is_translational and "loss" not in overrides:
        return {"loss": "full-softmax", "loop_weight": 0.0}
    if overrides.get("loss") == "full-softmax":
        return {}
    return {"negatives": min(negative_count, entity_count // OPERAND_ALIGNMENT * OPERAND_ALIGNMENT)}


def _estimate_triple_bytes(model: Model, config: TrainingConfig, entity_count: int) -> float:
    """Return the memory traffic of `MatmulStep` for one triple, from a count of its passes."""
    chunk_size, negative_count = config.get_negative_sharing(entity_count)
    logit_bytes = BYTES_PER_DOT_LOGIT if model.kernel_distance == DOT else BYTES_PER_DISTANCE_LOGIT
    product_bytes = BYTES_PER_PRODUCT_TERM * config.dim * model.vectors_per_relation
    row_count = 2 + model.vectors_per_relation + negative_count / chunk_size
    return negative_count * (logit_bytes + product_bytes) + BYTES_PER_ROW_VALUE * config.dim * row_count
