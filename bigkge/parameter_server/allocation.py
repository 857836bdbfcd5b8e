"""Memory for tables: the job's limit, private allocations, and mappings that the ranks of one host share."""

import ctypes
import mmap
import os
from contextlib import suppress
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from bigkge.distributed.context import DistributedContext
from bigkge.utils.partitioning import get_partition

HUGE_PAGE_BYTES = 2 << 20
MADV_COLLAPSE = 25  # since Linux 6.1; the mmap module has no constant for it
MFD_CLOEXEC = 1


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the minimum, in bytes, of the physical memory and the limits of this process's cgroups and ancestors."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controller, cgroup_path = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v2 has no controller name
        cgroup = Path(cgroup_path)
        for ancestor in (cgroup, *cgroup.parents):
            limit = _read_optional_file(root / "sys/fs/cgroup" / controller / ancestor.relative_to("/") / file_name)
            if limit.isdigit():
                limits.append(int(limit))
    return min(limits)


def allocate_private(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return float32 zeros. On the CPU they are in huge pages, because random row access misses the TLB otherwise."""
    if device.type != "cpu":
        return torch.zeros(shape, device=device)
    mapping = mmap.mmap(-1, _get_mapping_size(shape), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # huge pages are an optional feature of the kernel
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return _view_as_tensor(mapping, shape)


def allocate_shared(shape: tuple[int, ...], context: DistributedContext) -> Tensor:
    """Return float32 zeros that all ranks share. This is a collective, and the ranks must be on one host.

    The memory is an anonymous file: it does not count against /dev/shm, and is freed when its last process exits.
    """
    if context.world_size == 1:
        return allocate_private(shape, context.device)
    byte_count = _get_mapping_size(shape)
    descriptor = _create_anonymous_file()
    os.ftruncate(descriptor, byte_count)
    shared_path = Path(context.run_on_rank_zero(lambda: f"/proc/{os.getpid()}/fd/{descriptor}"))
    with shared_path.open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), byte_count)

    # Each rank creates one partition of the huge pages, and then maps all of them.
    page_offsets = range(0, byte_count, HUGE_PAGE_BYTES)
    _populate_huge_pages(mapping, get_partition(page_offsets, context.rank, context.world_size))
    context.barrier()
    _populate_huge_pages(mapping, page_offsets)
    context.barrier()
    os.close(descriptor)
    return _view_as_tensor(mapping, shape)


def _populate_huge_pages(mapping: mmap.mmap, page_offsets: range) -> None:
    for offset in page_offsets:
        mapping[offset] = 0
        with suppress(OSError):
            mapping.madvise(MADV_COLLAPSE, offset, HUGE_PAGE_BYTES)


def _create_anonymous_file() -> int:
    """Return a file descriptor. Portable builds of Python, such as uv's, lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"bigkge", MFD_CLOEXEC)
    if descriptor < 0:
        error_code = ctypes.get_errno()
        raise OSError(error_code, f"cannot allocate shared memory: {os.strerror(error_code)}")
    return descriptor


def _read_optional_file(path: Path) -> str:
    """Return "" if `path` is unreadable: a kernel may lack cgroups, and a sandbox may hide them."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _get_mapping_size(shape: tuple[int, ...]) -> int:
    """Return a positive multiple of the huge page size, in bytes, that holds a float32 tensor of `shape`."""
    byte_count = torch.float32.itemsize * prod(shape)
    return (byte_count // HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES


def _view_as_tensor(mapping: mmap.mmap, shape: tuple[int, ...]) -> Tensor:
    elements = torch.frombuffer(mapping, dtype=torch.float32)
    return elements[: prod(shape)].view(shape)
