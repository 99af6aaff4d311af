"""A real op whose kernel is broken must still give right results, after one warning."""

import importlib
import warnings

import pytest
import torch

import mps_ops
import mps_ports
import mps_sim
from helpers import relative_error
from mps_ops.runtime import Library, registry

op = importlib.import_module("mps_ops.special.negative_binomial")

BREAKS = {
    "does not compile": ("fast::log(u)", "undeclared(t)", "failed to compile"),
    "wrong value": ("0.159154943f", "0.1592f", "disagrees"),
    "wrong gradient": ("0.5f * x * inverse_n", "0.501f * x * inverse_n", "disagrees"),
    "writes nothing": ("grad_dispersion[id] = sum", "sum = 0.0f", "disagrees"),
}


@pytest.fixture
def _first_use():
    op.GATE.reset()
    yield
    op.GATE.reset()


@pytest.fixture(params=BREAKS)
def cause(request, monkeypatch, _first_use):
    old, new, cause = BREAKS[request.param]
    assert old in op._LIBRARY.source
    monkeypatch.setattr(op, "_LIBRARY", Library(op._LIBRARY.source.replace(old, new)))
    return cause


def evaluate(device):
    inputs = [torch.tensor(values, device=device, requires_grad=True) for values in ([2.0, 9.0], [0.5, 40.0])]
    value = mps_ops.negative_binomial_log_prob(torch.tensor([0, 7], device=device), *inputs)
    return torch.cat([value, *torch.autograd.grad(value.sum(), inputs)])


def test_a_broken_kernel_warns_once_and_the_plain_version_takes_over(mps, cause, monkeypatch):
    monkeypatch.delenv("MPS_PORTS_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [evaluate(mps), evaluate(mps)]
    assert [warning.category for warning in caught] == [mps_ops.KernelFallbackWarning]
    assert f"negative_binomial_log_prob on {mps} {cause}" in str(caught[0].message)
    for result in results:
        assert result.device == mps
        assert relative_error(result, evaluate("cpu")) < 1e-6


def test_strict_mode_raises_every_time(mps, cause):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{cause}(?s:.*)MPS_PORTS_STRICT"):
            evaluate(mps)


@pytest.mark.usefixtures("_first_use")
def test_the_check_leaves_random_states_alone(mps):
    def states():
        return torch.cat([torch.get_rng_state(), getattr(torch, mps.type).get_rng_state()])

    before = states()
    evaluate(mps)
    assert op.GATE._faults == {mps: None}
    assert torch.equal(states(), before)


@pytest.mark.usefixtures("_first_use")
def test_the_check_ignores_the_callers_modes(mps):
    with torch.inference_mode(), torch.autocast(mps.type, torch.float16), mps:
        assert op.GATE.is_open(mps)


@pytest.mark.usefixtures("_first_use")
@pytest.mark.parametrize(("memory_bytes", "words"), [(1000, "Invalid buffer size"), (2500, "out of memory")])
def test_a_shortage_of_memory_during_the_check_does_not_turn_the_kernel_off(simulate, mps, memory_bytes, words):
    simulate(memory_bytes=memory_bytes)
    with pytest.raises(RuntimeError, match=words):
        op.GATE.is_open(mps)
    simulate()
    assert op.GATE.is_open(mps)


def test_the_user_can_turn_all_kernels_off(simulate, mps, monkeypatch):
    monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    with mps_sim.count() as counts:
        assert not any(gate.is_open(mps) for gate in registry.gates().values())
        assert relative_error(evaluate(mps), evaluate("cpu")) < 1e-6
        assert "MPS_PORTS_KERNELS=0" in mps_ports.status()["kernels"]
    assert not counts["kernel"]
    monkeypatch.setenv("MPS_PORTS_KERNELS", "off")
    with pytest.raises(ValueError, match="MPS_PORTS_KERNELS must be 0 or 1, not 'off'"):
        evaluate(mps)
