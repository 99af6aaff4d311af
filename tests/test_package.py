import ast
import re
import warnings
from pathlib import Path

import pytest

from helpers import needs, python
from mps_ops import KernelFallbackWarning
from mps_ports._core.fallback import PortWarning


def test_the_packages_import_no_framework():
    frameworks = {"pyro", "scvi", "cell2location", "careamics", "lightning", "torch_geometric", "yolox"}
    frameworks |= {"mps_sim", "matplotlib", "typer"}
    result = python("-c", f"import sys, mps_ports.__main__, mps_ops; print({frameworks} & set(sys.modules))")
    assert result.stdout.strip() == "set()", result.stderr


@pytest.mark.parametrize(
    ("hidden", "code", "extra"),
    [
        ("scvi", "import mps_ports.scvi", "scvi"),
        ("cell2location", "from mps_ports.scvi import Cell2locationMPS", "scvi"),
        ("typer", "from mps_recipes.__main__ import main; main()", "recipes"),
    ],
)
def test_a_missing_extra_names_the_install_command(hidden, code, extra):
    result = python("-c", f"import sys; sys.modules['{hidden}'] = None; {code}")
    assert result.returncode == 1
    assert f'pip install ".[{extra}]"' in result.stderr


@pytest.mark.parametrize("port", [pytest.param(port, marks=needs(port)) for port in ("scvi", "pyg")])
def test_a_torch_without_torchscript_is_named(port):
    result = python("-c", f"import torch; vars(torch.jit).pop('script', None); import mps_ports.{port}")
    assert 'pip install "torch<2.16"' in result.stderr


def test_each_warning_has_one_of_our_categories():
    """That is how pyproject.toml makes our warnings errors in the tests, and no framework's."""
    root, calls = Path(__file__).parents[1], []
    for path in (path for folder in ("shared_ops", "adapters", "recipes") for path in (root / folder).rglob("*.py")):
        nodes = ast.walk(ast.parse(path.read_text())) if "warn(" in path.read_text() else ()
        calls += [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "warnings.warn"]
    assert calls
    assert [text for text in map(ast.unparse, calls) if not re.search(r"\b(Port|KernelFallback)Warning\b", text)] == []


@pytest.mark.parametrize("category", [PortWarning, KernelFallbackWarning])
def test_our_warnings_are_errors_here(category):
    with pytest.raises(category):
        warnings.warn("A warning that no test expects.", category, stacklevel=1)
