"""The detection of hosts on which Triton cannot compile."""

import pytest
import triton
from triton.runtime.build import compile_module_from_src

from bigkge.kernels.gpu.availability import is_triton_usable
from tests.support.gpus import GPU, simulate_gpu


class StubDriver:
    """Like Triton's CUDA driver, it builds a C module on first use."""

    source = """
        #include <Python.h>
        static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stub_driver"};
        PyMODINIT_FUNC PyInit_stub_driver(void) { return PyModule_Create(&definition); }
    """

    def get_current_target(self):
        compile_module_from_src(self.source, "stub_driver")


@pytest.fixture(autouse=True)
def use_stub_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton.runtime.driver, "_active", StubDriver())
    clear_cached_results()
    yield
    clear_cached_results()


def clear_cached_results():
    is_triton_usable.cache_clear()
    triton.runtime.build._find_compiler.cache_clear()


def assert_unusable(capsys, expected_reason, capability=(9, 0)):
    with simulate_gpu(capability=capability):
        assert not is_triton_usable(GPU)
        assert not is_triton_usable(GPU)
    [line] = capsys.readouterr().err.splitlines()
    assert expected_reason in line


def test_triton_is_usable_with_a_compiler_and_a_cache(capsys):
    with simulate_gpu():
        assert is_triton_usable(GPU)
    assert capsys.readouterr().err == ""


def test_old_gpu_is_reported(capsys):
    assert_unusable(capsys, "compute capability 7.5", capability=(7, 5))


def test_unwritable_cache_is_reported(capsys, tmp_path):
    (tmp_path / "cache").touch()
    assert_unusable(capsys, "set TRITON_CACHE_DIR")


def test_missing_compiler_is_reported(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_unusable(capsys, "Failed to find C compiler")


def test_failing_compiler_is_reported(capsys, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert_unusable(capsys, "the compiler failed")
