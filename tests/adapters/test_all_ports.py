"""Every installed framework in one process, through ``patch()`` and ``mps-ports run``."""

import importlib
import json
import logging
import os
import pkgutil
import sys
import warnings

import pytest
import torch

import global_state
import mps_ports
from helpers import needs, python
from mps_ports._core.changes import replace
from mps_ports._core.patching import PORTS, applied, is_installed

INSTALLED = list(filter(is_installed, PORTS))
FRAMEWORKS = [port for port in INSTALLED if PORTS[port]]
# For each port, upstream's names that a script would import or reach.
NAMES = {
    "scvi": [
        "cell2location.models:Cell2location",
        "cell2location.models:RegressionModel",
        "scvi.train:TrainRunner.__init__",
    ],
    "careamics": ["careamics:CAREamist", "careamics.models.unet:UNet.forward"],
    "pyg": ["torch_geometric.nn:fps", "torch_geometric.nn:PointNetConv.forward"],
    "yolox": ["yolox.utils:postprocess"],
    "pointnet": [],
}


@pytest.fixture(autouse=True)
def _unpatch():
    yield
    mps_ports.unpatch()


def upstream_state():
    """Return the value of each name in every module of the frameworks, and of every class that these define."""
    packages = {"scvi", "pyro", "multiprocessing", *(package for names in PORTS.values() for package in names)}
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages and module]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    owners = modules + [cls for cls in classes if cls.__module__.partition(".")[0] in packages]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}


def changed(before):
    """Return the owners and names whose values are no longer the identical objects."""
    now, absent = upstream_state(), object()
    return {key for key in before.keys() | now.keys() if before.get(key, absent) is not now.get(key, absent)}


@pytest.fixture(scope="module")
def _everything_imported():
    with mps_ports.patch():
        for name in (name for port in INSTALLED for name in NAMES[port]):
            pkgutil.resolve_name(name)


@pytest.fixture
def before(_everything_imported):
    return upstream_state()


@pytest.mark.parametrize("shift", range(len(FRAMEWORKS)))
def test_patching_twice_and_unpatching_in_any_order(before, shift):
    order = FRAMEWORKS[shift:] + FRAMEWORKS[:shift]
    changes = [set()]
    for port in order:
        mps_ports.patch(port)
        changes.append(changed(before))
        assert changes[-2] < changes[-1]
    once = upstream_state()
    mps_ports.patch(*order)
    assert not changed(once)
    for port, undone in zip(order, changes[1:], strict=True):
        mps_ports.unpatch(port)
        assert changed(before) == changes[-1] - undone


def process_state():
    """Return what a patch could change outside the frameworks' own modules."""
    loggers = [logging.root, *(x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger))]
    torch_owners = [torch, torch.Tensor, torch.nn, torch.nn.functional, torch.nn.Module, torch.cuda, torch.mps]
    return {
        "warnings": (set(warnings.filters), warnings.showwarning),
        "logging": {x.name: (x.level, x.disabled, x.propagate, list(x.handlers), list(x.filters)) for x in loggers},
        "environment": dict(os.environ),
        "imports": (list(sys.path), list(sys.meta_path)),
        "torch's settings": global_state.read(),
        "torch's names": {(owner, name): id(value) for owner in torch_owners for name, value in vars(owner).items()},
        "torch's modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
    }


@pytest.mark.parametrize("port", INSTALLED)
@pytest.mark.usefixtures("_everything_imported")
def test_nothing_outlives_unpatch(mps, port, tmp_path, monkeypatch):
    """The port does the doctor's trial while it is patched. Stock goes first, to leave upstream's own traces."""
    monkeypatch.chdir(tmp_path)
    stock_work, ported_work = importlib.import_module(f"mps_ports._cli.doctor.trials.{port}").prepare(mps)
    stock_work()
    before = process_state()
    with mps_ports.patch(port):
        ported_work()
    after = process_state()
    # A module that is first imported during the work brings its own logger, and a name in its package.
    for kind in ("logging", "torch's names"):
        after[kind] = {key: after[kind].get(key) for key in before[kind]}
    assert after == before
    assert any(name.startswith(f"{port} fast path: ") for name in mps_ports.status())


def test_a_change_that_raises_leaves_every_framework_as_it_was(before, monkeypatch):
    if not INSTALLED:
        pytest.skip("needs a framework")
    last = importlib.import_module(f"mps_ports.{INSTALLED[-1]}._patches")
    table = last.table
    monkeypatch.setattr(last, "table", lambda: [*table(), replace(int, "real", 0)])
    with pytest.raises(TypeError, match=r"immutable(?s:.*)has changed nothing"):
        mps_ports.patch()
    assert not changed(before)
    assert not applied


@pytest.mark.parametrize(
    ("port", "module", "target"),
    [
        pytest.param("pyg", "torch_geometric.nn", "radius_graph", marks=needs("pyg")),
        pytest.param("pyg", "torch_geometric.nn", "SplineConv", marks=needs("pyg")),
        pytest.param("pyg", "torch_geometric.nn.pool.glob", "scatter", marks=needs("pyg")),
        pytest.param("yolox", "yolox.utils", "postprocess", marks=needs("yolox")),
    ],
)
def test_a_missing_target_is_named_and_no_port_is_patched(before, monkeypatch, port, module, target):
    owner = importlib.import_module(module)
    monkeypatch.delattr(owner, target)
    with pytest.raises(AttributeError, match=rf"{module}.*{target}(?s:.*)cannot patch .* \d.*has changed nothing"):
        mps_ports.patch()
    assert changed(before) == {(owner, target)}


# Imports each name before the patch or after it, and says whose code it leads to.
WHOSE = """
import inspect, json, pkgutil, sys

def whose(name):
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found):
        return found.__module__.startswith("mps_ports")
    return "/mps_ports/" in getattr(found, "func", found).__code__.co_filename
"""

SCRIPT = (
    WHOSE
    + """
import multiprocessing, beside
from mps_ports._core.fallback import report_fallback

if "torch_geometric.nn:fps" in sys.argv:
    from torch_geometric.nn import fps

def in_worker(answers):
    answers.put("fps" not in globals() or whose("torch_geometric.nn:fps"))

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    answers = context.Queue()
    context.Process(target=in_worker, args=(answers,)).start()
    ported = [whose(name) for name in sys.argv[3:]]
    for _ in range(2):
        report_fallback("pyg", "This work", "it is a test")
    print(json.dumps([sys.argv[:3], ported, answers.get(timeout=300)]))
    sys.exit(7)
"""
)


def test_run_needs_no_edit(tmp_path):
    """The patch comes first here, and every framework after it."""
    (tmp_path / "beside.py").touch()
    (script := tmp_path / "script.py").write_text(SCRIPT)
    names = [name for port in INSTALLED for name in NAMES[port]]
    result = python("-m", "mps_ports", "run", script, "--help", "--", *names)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [[str(script), "--help", "--"], [True] * len(names), True]
    # No framework's setup of logging hides or repeats the warning of a fallback.
    assert result.stderr.count("This work takes upstream's slower path, because it is a test.") == 1


FRAMEWORKS_FIRST = (
    WHOSE
    + """
import importlib, mps_ports

for name in sys.argv[1:]:
    if name.startswith("cell2location"):
        importlib.import_module("mps_ports.scvi")  # stock cannot be imported beside Pyro 1.9.2
    pkgutil.resolve_name(name)
states = [{whose(name) for name in sys.argv[1:]}]
for change in (mps_ports.patch, mps_ports.unpatch):
    change()
    states.append({whose(name) for name in sys.argv[1:]})
print(states)
"""
)


@pytest.mark.slow
def test_frameworks_that_were_imported_first_in_the_other_order():
    result = python("-c", FRAMEWORKS_FIRST, *(name for port in reversed(INSTALLED) for name in NAMES[port]))
    assert result.stdout.splitlines()[-1:] == ["[{False}, {True}, {False}]"], result.stderr
