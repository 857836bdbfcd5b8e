"""Which of the launched ranks are active, and on which kind of device."""

import os
import socket
import warnings
from collections import Counter
from typing import NamedTuple

import torch

from bigkge.errors import InputError
from bigkge.utils.formatting import format_count


class ProcessInfo(NamedTuple):
    """What each launched process reports at the rendezvous."""

    host_index: int
    local_rank: int
    gpu_count: int  # on its host; 0 if torch cannot use them
    host_name: str = ""
    gpu_error: str = ""  # why torch cannot use the GPUs that it counts


class DevicePlacement(NamedTuple):
    active_ranks: list[int]  # ascending, as torchrun numbers them
    use_cuda: bool
    shares_gpus: bool
    description: str
    fallback_notice: str = ""  # why the job is on the CPU although a host has GPUs


def inspect_local_process(device: str) -> ProcessInfo:
    """Return this process's position under torchrun and, unless `device` is "cpu", its host's usable GPUs."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    gpu_count = 0 if device == "cpu" else torch.cuda.device_count()
    # An extra rank creates no CUDA context: it would take memory, and fail on a GPU that allows only one process.
    gpu_error = _find_gpu_error(local_rank) if local_rank < gpu_count else ""
    return ProcessInfo(
        host_index=int(os.environ.get("GROUP_RANK", 0)),
        local_rank=local_rank,
        gpu_count=0 if gpu_error else gpu_count,
        host_name=socket.gethostname(),
        gpu_error=gpu_error,
    )


def _find_gpu_error(device_index: int) -> str:
    """Run one kernel, since `device_count` also counts a GPU whose driver or architecture torch does not support."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.is_available()  # warns of an old driver only at its first call, which autograd would otherwise make
        try:
            torch.ones(1, device=torch.device("cuda", device_index)).item()
        except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            first_line, _, _ = str(error).strip().partition("\n")
            first_sentence, _, _ = first_line.partition(". ")
            return first_sentence.rstrip(".") or type(error).__name__
    return ""


def assign_devices(processes: list[ProcessInfo], device: str, keep_every_rank: bool) -> DevicePlacement:
    """Assign one rank to each GPU and leave the rest idle, since ranks that share a GPU only slow each other.

    With `keep_every_rank`, the ranks share the GPUs instead. On the CPU, every rank is active.
    """
    all_ranks = list(range(len(processes)))
    every_host_has_gpu = all(process.gpu_count for process in processes)
    gpu_errors = (
        f"torch cannot use GPU {process.local_rank} of {process.host_name} ({process.gpu_error})"
        for process in processes
        if process.gpu_error
    )
    gpu_error = next(gpu_errors, "")
    if device == "cuda" and gpu_error:
        raise InputError(f"--device cuda was given, but {gpu_error}")
    if device == "cuda" and not every_host_has_gpu:
        host_name = next(process.host_name for process in processes if not process.gpu_count)
        raise InputError(f"--device cuda was given, but torch finds no GPU on {host_name}: give --device cpu")
    if device == "cpu" or not every_host_has_gpu:
        description = f"{format_count(len(all_ranks), 'rank')} on the CPU"
        notice = f"Using the CPU, since {gpu_error}." if gpu_error else ""
        return DevicePlacement(
            all_ranks, use_cuda=False, shares_gpus=False, description=description, fallback_notice=notice
        )

    gpu_ranks = [rank for rank, process in enumerate(processes) if process.local_rank < process.gpu_count]
    gpu_description = format_count(len(gpu_ranks), "GPU")
    idle_count = len(all_ranks) - len(gpu_ranks)
    if idle_count and keep_every_rank:
        description = f"{len(all_ranks)} ranks sharing {gpu_description}"
        return DevicePlacement(all_ranks, use_cuda=True, shares_gpus=True, description=description)

    description = f"{format_count(len(gpu_ranks), 'rank')} on {gpu_description}"
    if idle_count:
        description += f" ({format_count(idle_count, 'rank')} left idle)"
    return DevicePlacement(gpu_ranks, use_cuda=True, shares_gpus=False, description=description)


def count_ranks_by_host(processes: list[ProcessInfo], active_ranks: list[int]) -> Counter[int]:
    """Return the number of active ranks for each host index."""
    return Counter(processes[rank].host_index for rank in active_ranks)
