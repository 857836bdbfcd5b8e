"""Selects the storage device and the transport, and rejects tables that do not fit in memory."""

import torch

from bigkge.distributed.context import CPU, DistributedContext
from bigkge.errors import InputError
from bigkge.kernels.config import get_padded_dim
from bigkge.parameter_server.all_to_all import AllToAllTransport
from bigkge.parameter_server.allocation import get_memory_limit
from bigkge.parameter_server.sharded_softmax import ShardedSoftmaxTransport
from bigkge.parameter_server.shared_memory import SharedMemoryTransport
from bigkge.parameter_server.transport import TableConfig, Transport
from bigkge.utils.partitioning import ceil_div, get_shard_range

PROCESS_OVERHEAD_BYTES = 500 << 20  # the libraries and buffers of one rank, with a CUDA build of torch
MAX_GPU_MEMORY_FRACTION = 0.7  # of a device's free memory; the rest is for working sets, triples and evaluation


def select_storage_device(
    context: DistributedContext,
    entity_count: int,
    relation_vector_count: int,
    dim: int,
    has_elementwise_state: bool = False,
) -> torch.device:
    """Return the device that stores this rank's shard: its GPU if every rank's shard fits, and otherwise the CPU."""
    state_size = get_padded_dim(dim) if has_elementwise_state else 1
    vector_bytes = torch.float32.itemsize * (get_padded_dim(dim) + state_size)
    relation_bytes = vector_bytes * relation_vector_count
    if context.device.type == "cuda":
        shard_range = get_shard_range(entity_count, context.rank, context.world_size)
        rank_bytes = vector_bytes * len(shard_range) + relation_bytes
        ranks_per_gpu = ceil_div(context.local_world_size, torch.cuda.device_count())
        free_bytes, _ = torch.cuda.mem_get_info(context.device)
        (exceeds_any_gpu,) = context.all_reduce_any(rank_bytes * ranks_per_gpu > MAX_GPU_MEMORY_FRACTION * free_bytes)
        if not exceeds_any_gpu:
            return context.device

    entity_bytes = vector_bytes * entity_count * context.local_world_size // context.world_size
    required_bytes = entity_bytes + (relation_bytes + PROCESS_OVERHEAD_BYTES) * context.local_world_size
    limit_bytes = get_memory_limit()
    if required_bytes > limit_bytes:
        raise InputError(
            f"{entity_count:,} entities of dimension {dim} and their relations need {required_bytes / 1e9:.1f} GB "
            f"of memory on this host, which has {limit_bytes / 1e9:.1f} GB: use a smaller --dim or more hosts"
        )
    return CPU


def create_transport(
    context: DistributedContext, table_config: TableConfig, name: str = "auto", step_size: int | None = None
) -> Transport:
    """Allocate the tables in the transport `name`. "auto" prefers shared memory. `step_size` applies to "exchange"."""
    relation_vector_count = table_config.relation_row_count * table_config.vectors_per_relation
    storage_device = select_storage_device(
        context, table_config.entity_count, relation_vector_count, table_config.dim, table_config.has_elementwise_state
    )
    is_offloaded = storage_device != context.device
    is_single_cpu_host = context.host_count == 1 and storage_device == CPU
    can_share_memory = not is_offloaded and (context.world_size == 1 or is_single_cpu_host)
    if name == "shared" and not can_share_memory:
        raise InputError("--transport shared needs CPU ranks on one host, or one GPU that holds the whole table")
    if is_offloaded:
        context.log_on_rank_zero(
            "The table is too large for the GPUs, so it stays in host memory and each step copies its rows to them."
        )
    if can_share_memory and name != "exchange":
        return SharedMemoryTransport(context, table_config)
    if table_config.needs_sharded_softmax and context.world_size > 1 and not is_offloaded:
        return ShardedSoftmaxTransport(context, table_config)
    return AllToAllTransport(context, table_config, storage_device, step_size)
