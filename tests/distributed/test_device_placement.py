import pytest
import torch

from bigkge.distributed.device_placement import (
    DevicePlacement,
    ProcessInfo,
    assign_devices,
    count_ranks_by_host,
    inspect_local_process,
)
from bigkge.errors import InputError


def create_processes(ranks_per_host, gpu_counts):
    """`gpu_counts` has the number of GPUs of each host."""
    return [
        ProcessInfo(host_index, local_rank, gpu_count)
        for host_index, gpu_count in enumerate(gpu_counts)
        for local_rank in range(ranks_per_host)
    ]


@pytest.mark.parametrize(
    ("ranks_per_host", "gpu_counts", "device", "active_ranks", "description"),
    [
        (1, [0], "auto", [0], "1 rank on the CPU"),
        (3, [8], "cpu", [0, 1, 2], "3 ranks on the CPU"),
        (2, [2, 0], "auto", [0, 1, 2, 3], "4 ranks on the CPU"),
    ],
)
def test_every_rank_is_active_on_cpu(ranks_per_host, gpu_counts, device, active_ranks, description):
    placement = assign_devices(create_processes(ranks_per_host, gpu_counts), device, keep_every_rank=False)
    assert placement == DevicePlacement(active_ranks, use_cuda=False, shares_gpus=False, description=description)


@pytest.mark.parametrize(
    ("ranks_per_host", "gpu_counts", "device", "keep_every_rank", "active_ranks", "description"),
    [
        (2, [8], "auto", False, [0, 1], "2 ranks on 2 GPUs"),
        (2, [2], "cuda", True, [0, 1], "2 ranks on 2 GPUs"),
        (8, [1], "auto", False, [0], "1 rank on 1 GPU (7 ranks left idle)"),
        (3, [1, 2], "cuda", False, [0, 3, 4], "3 ranks on 3 GPUs (3 ranks left idle)"),
    ],
)
def test_each_gpu_gets_one_rank(ranks_per_host, gpu_counts, device, keep_every_rank, active_ranks, description):
    placement = assign_devices(create_processes(ranks_per_host, gpu_counts), device, keep_every_rank)
    assert placement == DevicePlacement(active_ranks, use_cuda=True, shares_gpus=False, description=description)


def test_keep_every_rank_shares_gpus():
    placement = assign_devices(create_processes(3, [2]), "auto", keep_every_rank=True)
    assert placement == DevicePlacement(
        [0, 1, 2], use_cuda=True, shares_gpus=True, description="3 ranks sharing 2 GPUs"
    )


@pytest.mark.parametrize(("ranks_per_host", "gpu_counts"), [(1, [0]), (2, [2, 0])])
def test_cuda_is_rejected_if_any_host_has_no_gpu(ranks_per_host, gpu_counts):
    with pytest.raises(InputError, match="--device cuda"):
        assign_devices(create_processes(ranks_per_host, gpu_counts), "cuda", keep_every_rank=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host on which CUDA fails to initialize")
def test_gpu_that_torch_counts_but_cannot_use_is_explained_in_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    process = inspect_local_process("auto")
    placement = assign_devices([process], "auto", keep_every_rank=False)
    assert not placement.use_cuda
    assert placement.fallback_notice.splitlines() == [
        f"Using the CPU, since torch cannot use GPU 0 of {process.host_name} ({process.gpu_error})."
    ]
    with pytest.raises(InputError, match="--device cuda was given, but torch cannot use GPU 0"):
        assign_devices([process], "cuda", keep_every_rank=False)
    assert inspect_local_process("cpu").gpu_error == ""


def test_one_unusable_gpu_moves_every_rank_to_the_cpu():
    processes = [ProcessInfo(0, 0, 2, "node"), ProcessInfo(0, 1, 0, "node", "no kernel image")]
    placement = assign_devices(processes, "auto", keep_every_rank=False)
    assert (placement.active_ranks, placement.use_cuda) == ([0, 1], False)
    assert "GPU 1 of node (no kernel image)" in placement.fallback_notice


def test_host_rank_counts_exclude_idle_ranks():
    assert count_ranks_by_host(create_processes(3, [1, 2]), active_ranks=[0, 3, 4]) == {0: 1, 1: 2}
