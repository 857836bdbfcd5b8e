import mmap
import os
import re

import pytest

from bigkge.distributed.context import CPU, DistributedContext
from bigkge.errors import InputError
from bigkge.parameter_server.allocation import allocate_shared, get_memory_limit
from bigkge.parameter_server.planner import select_storage_device
from tests.support.process_groups import run_on_ranks

PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
LARGE_TABLE = {"entity_count": 54_000_000, "relation_vector_count": 2000, "dim": 128}


@pytest.fixture
def memory_limit_of_16_gb(monkeypatch):
    monkeypatch.setattr("bigkge.parameter_server.planner.get_memory_limit", lambda: 16 * 10**9)


def write_line(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("cgroups", "limit_files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": 7000, "job/memory.max": "max"}, 7000),
        ("0::/job/step", {"job/step/memory.max": 7000, "job/memory.max": 5000, "other/memory.max": 10}, 5000),
        ("0::/not/mounted/in/the/container", {"memory.max": 3000}, 3000),
        ("5:cpu,cpuacct:/\n4:memory:/a:b\n0::/", {"memory/a:b/memory.limit_in_bytes": 9000}, 9000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, PHYSICAL_BYTES),
        ("0::/", {"memory.max": "max"}, PHYSICAL_BYTES),
        (None, {}, PHYSICAL_BYTES),
    ],
    ids=["own cgroup", "parent", "container", "version 1", "version 1 unlimited", "unlimited", "no cgroups"],
)
def test_memory_limit_is_minimum_of_physical_memory_and_cgroups(tmp_path, cgroups, limit_files, expected):
    if cgroups is not None:
        write_line(tmp_path / "proc/self/cgroup", cgroups)
    for relative_path, limit in limit_files.items():
        write_line(tmp_path / "sys/fs/cgroup" / relative_path, limit)
    assert get_memory_limit(tmp_path) == expected


def test_oversized_table_error_reports_required_and_available_memory(memory_limit_of_16_gb):
    with pytest.raises(InputError, match=r"54,000,000 entities .* has 16\.0 GB") as error_info:
        select_storage_device(DistributedContext(world_size=8, local_world_size=8), **LARGE_TABLE)
    required_gb = float(re.search(r"need ([\d.]+) GB", str(error_info.value)).group(1))
    table_gb = LARGE_TABLE["entity_count"] * LARGE_TABLE["dim"] * 4 / 1e9
    assert table_gb < required_gb < 1.2 * table_gb


def test_oversized_table_fits_on_more_hosts(memory_limit_of_16_gb):
    context = DistributedContext(world_size=8, host_count=4, local_world_size=2)
    assert select_storage_device(context, **LARGE_TABLE) == CPU


def write_own_row_and_read_all(context):
    table = allocate_shared((context.world_size, 300_000), context)
    table[context.rank] += context.rank + 1
    context.barrier()
    return [row.unique().tolist() for row in table]


def test_writes_to_shared_memory_are_visible_on_every_rank():
    assert run_on_ranks(3, write_own_row_and_read_all) == [[[1], [2], [3]]] * 3
