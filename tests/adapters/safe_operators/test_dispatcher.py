"""How the cures come and go, and what they leave alone."""

import contextlib

import pytest
import torch

import mps_ports
import mps_sim
from helpers import needs, python_with_mps
from mps_ports._core.fallback import CURES_USED
from mps_ports._core.safe_operators import safe_operators
from mps_ports._core.safe_operators.dispatcher import Cure, Registration
from mps_ports._core.safe_operators.table import TORCH_CURES


def sort_many():
    return torch.arange(300, device="mps").flip(0).sort().values.tolist() == list(range(300))


@pytest.mark.parametrize("port", ["cuda", *(pytest.param(port, marks=needs(port)) for port in ("pyg", "scvi"))])
def test_each_patch_brings_the_cures_and_status_names_those_that_served(simulate, port):
    simulate("2.11")
    with mps_ports.patch(port):
        with safe_operators():
            pass
        assert sort_many()
    lines = {key: line for key, line in mps_ports.status().items() if key.startswith("safe operator")}
    assert lines == {"safe operator: sort": "ours served in place of torch's, which is wrong past 256 int64 values"}
    with pytest.raises(mps_sim.SilentBugError):
        sort_many()


def test_run_brings_the_cures_without_cuda(simulate, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch\nprint(torch.nn.MaxPool3d(2)(torch.ones(1, 1, 2, 2, 2, device='mps')).item())"
    )
    done = python_with_mps("--torch", "2.8", "-m", "mps_ports", "run", script)
    assert done.stdout.split() == ["1.0"], done.stderr


@pytest.mark.parametrize("minor", range(7, 17))
def test_a_call_that_needs_no_cure_launches_and_waits_as_in_stock(simulate, minor):
    simulate(f"2.{minor}")
    layers = [torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(12, 4)]
    model, seen = torch.nn.Sequential(*layers).to("mps"), []
    for context in (contextlib.nullcontext(), safe_operators()):
        model.zero_grad()
        with context, mps_sim.count() as counts:
            out = model(torch.ones(2, 2, 3, 3).to("mps"))
            out[out > 0].sort().values.sum().backward()
        seen.append([counts[kind] for kind in ("launch", "sync", "transfer")])
    assert seen[0] == seen[1]
    assert not CURES_USED


def test_a_release_that_has_fixed_a_bug_keeps_its_own_operator(simulate):
    simulate("2.14")
    with safe_operators():
        assert sort_many()
    assert not CURES_USED


def test_each_name_in_the_table_is_an_operator():
    for name in (name for cure in TORCH_CURES for name in cure.operators.split()):
        base, _, variant = name.partition(".")
        assert hasattr(getattr(torch.ops.aten, base), variant or "default")


def test_autocast_does_not_reach_into_a_cure(simulate):
    """Autocast leaves the backward pass of a convolution alone, but would cast the ``conv3d`` in its cure."""
    simulate("2.7")
    x, weight = torch.ones(1, 2, 2, 2, 2, device="mps"), torch.ones(2, 2, 1, 1, 1, device="mps")
    settings = None, [1] * 3, [0] * 3, [1] * 3, True, [0] * 3, 1, [True, False, False]
    with safe_operators(), torch.autocast("mps"):
        assert torch.ops.aten.convolution_backward(x, x, weight, *settings)[0].dtype == torch.float32


@pytest.fixture
def toy(simulate):
    """A namespace of operators: one with a kernel for all devices, as a Mac's copies have, and one with two kernels."""
    library = torch.library.Library("toy", "FRAGMENT")
    for name, keys in {"shared": ["CompositeExplicitAutograd"], "own": ["CPU", "MPS"]}.items():
        library.define(f"{name}(Tensor x, int step=1) -> Tensor")
        for key in keys:
            library.impl(name, lambda x, step=1: x + step, key)
    return library


def test_both_other_ways_to_torchs_own_kernel(toy, monkeypatch):
    """The second is that of torch 2.7 and 2.8, which cannot hand out a kernel."""
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    cure = Cure("shared own", "is wrong", lambda op, x, step: op(x, -step), lambda x, step=1: step > 5)

    def results(device):
        zero = torch.zeros((), device=device)
        return [op(zero, step).item() for op in (torch.ops.toy.shared, torch.ops.toy.own) for step in (1, 7)]

    with Registration("toy", [cure]).hold():
        assert (results("mps"), results("cpu")) == ([1, -7, 1, -7], [1, 7, 1, 7])
    assert results("mps") == [1, 7, 1, 7]
