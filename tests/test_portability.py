import os
import subprocess
import sys
from pathlib import Path

from tests.support.processes import TIMEOUT_SECONDS

TEST_IDS = [
    "tests/kernels/cpu/test_steps.py::test_margin_kernel_matches_autograd[transh-squared_l2-50-sgd-0.25-False]",
    "tests/kernels/cpu/test_steps.py::test_softmax_kernel_matches_autograd[transh-l2-100-adagrad-32-80-False]",
    "tests/evaluation/test_ranker.py::test_ranks_equal_brute_force[transh-l2-20]",
    "tests/parameter_server/test_row_codec.py::test_cpu_codec_matches_torch_codec[2-20-adagrad]",
]
PYTEST_SCRIPT = """
import sys
import pytest
from bigkge.kernels.cpu.simd import PANEL_WIDTH
assert PANEL_WIDTH == 16
sys.exit(pytest.main())
"""


def test_cpu_kernels_are_correct_on_a_generic_processor():
    result = subprocess.run(
        [sys.executable, "-c", PYTEST_SCRIPT, "-q", "-p", "no:cacheprovider", *TEST_IDS],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert f"{len(TEST_IDS)} passed" in result.stdout, result.stdout + result.stderr
