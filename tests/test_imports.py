import ast
import os
from pathlib import Path

import pytest

import bigkge
from bigkge.__main__ import COMMANDS
from tests.support.processes import run_command

PACKAGE_ROOT = Path(bigkge.__file__).parent
ALWAYS_ALLOWED = {"errors", "utils", "config"}
STORAGE_LAYERS = {"kernels", "graph", "models", "distributed", "parameter_server", "storage"}
ALLOWED_IMPORTS = {
    "utils": set(),
    "config": set(),
    "kernels": set(),
    "distributed": set(),
    "readers": set(),
    "graph": {"readers"},
    "models": {"kernels"},
    "parameter_server": {"kernels", "distributed"},
    "storage": STORAGE_LAYERS,
    "scoring": STORAGE_LAYERS,
    "evaluation": STORAGE_LAYERS | {"scoring"},
    "discovery": STORAGE_LAYERS | {"scoring"},
    "inference": STORAGE_LAYERS | {"readers", "scoring", "evaluation", "discovery"},
    "training": STORAGE_LAYERS | {"evaluation"},
    "extraction": {"readers", "graph", "storage", "scoring", "discovery", "inference"},
    "jobs": STORAGE_LAYERS | {"readers", "scoring", "evaluation", "discovery", "inference", "training", "extraction"},
    "cli": {"readers", "graph", "evaluation", "inference"},
}
HEAVY_LIBRARIES = {"torch", "numba", "zarr", "numpy", "pyarrow"}


def find_imported_modules(path, include_lazy=True):
    """Return the top-level modules of bigkge that a file imports, including imports inside functions."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if not isinstance(node, ast.Import | ast.ImportFrom) or (node.is_lazy and not include_lazy):
            continue
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        else:
            assert not node.level, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("bigkge.")}


def profile_imports(*arguments, expected_status=0):
    """Run a command, and return its standard output and the modules that it imported."""
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_command("__main__", *arguments, expected_status=expected_status, env=environment)
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in modules  # otherwise profiling printed nothing, and no absence could be shown
    return result.stdout, modules


@pytest.mark.parametrize("package", sorted(path.parent.name for path in PACKAGE_ROOT.glob("*/__init__.py")))
def test_packages_import_only_lower_layers(package):
    allowed = ALLOWED_IMPORTS[package] | {package} | (ALWAYS_ALLOWED if package != "utils" else {"errors"})
    for path in (PACKAGE_ROOT / package).rglob("*.py"):
        assert find_imported_modules(path) <= allowed, path


@pytest.mark.parametrize("path", sorted(PACKAGE_ROOT.glob("*.py")), ids=lambda path: path.name)
def test_root_modules_import_heavy_packages_lazily_and_no_other_command(path):
    assert find_imported_modules(path, include_lazy=False) <= ALWAYS_ALLOWED | {"cli"}
    assert not find_imported_modules(path) & COMMANDS.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_skips_heavy_imports(command):
    output, modules = profile_imports(command, "--help")
    assert output.startswith(f"usage: bigkge {command}")
    assert not modules & HEAVY_LIBRARIES


@pytest.mark.parametrize(
    "command_line",
    ["train --out run --dim 0", "train --out run --data absent", "evaluate absent", "predict . --head a"],
)
def test_usage_error_skips_heavy_imports(command_line):
    _, modules = profile_imports(*command_line.split(), expected_status=2)
    assert not modules & HEAVY_LIBRARIES
