import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bigkge

TIMEOUT_SECONDS = 120

FORK_SCRIPT = """
import os
import numpy as np
from bigkge.kernels.cpu.sampling import sample_negatives
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
sample_negatives(1, 0, 10, np.empty(4, np.int32))
"""

CACHE_HIT_SCRIPT = """
import numpy as np
from bigkge.kernels.cpu.replicas import RelationReplicas, merge_replicas
from bigkge.kernels.cpu.structures import TableArrays
table = TableArrays(np.zeros((2, 1, 16), np.float32), np.zeros((2, 1), np.float32))
merge_replicas(table, RelationReplicas(np.arange(1), 1, np.arange(1), table), 0.5)
print(merge_replicas.stats.cache_hits.total())
"""


def run_script(script, environment, working_directory=None):
    result = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        env=os.environ | environment,
        cwd=working_directory,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "environment", [{}, {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}], ids=["with_cache", "without_cache"]
)
def test_forked_child_can_load_a_kernel(environment):
    run_script(FORK_SCRIPT, environment)


def test_cached_kernel_is_reused_until_the_kernel_config_module_changes(tmp_path):
    package_copy = tmp_path / "bigkge"
    shutil.copytree(Path(bigkge.__file__).parent, package_copy, ignore=shutil.ignore_patterns("__pycache__"))

    def count_cache_hits():
        return int(run_script(CACHE_HIT_SCRIPT, {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}, tmp_path))

    assert count_cache_hits() == 0
    assert count_cache_hits() == 1
    with (package_copy / "kernels" / "config.py").open("a") as config_file:
        config_file.write("# edited\n")
    assert count_cache_hits() == 0
