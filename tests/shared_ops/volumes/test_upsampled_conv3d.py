"""Mixing channels before upsampling gives what upsampling, concatenating and convolving give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import mps_sim
from helpers import relative_error
from mps_ops.images import Epilogue
from mps_ops.volumes import upsample_and_convolve, upsampled_conv3d

# The largest error in these tests is 3e-7.
TOLERANCE = 2e-6


@pytest.fixture(autouse=True)
def _mixed(fix, monkeypatch):
    fix(conv3d="torch", upsampled_conv3d="mixed")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def reference(x, weight, bias, skip=None):
    upsampled = functional.interpolate(x, scale_factor=2.0, mode="trilinear")
    return functional.conv3d(upsampled if skip is None else torch.cat([upsampled, skip], 1), weight, bias, padding=1)


def ours(x, weight, bias, skip=None):
    # Transposing twice gives the same values in another layout.
    x, skip = x.mT.contiguous().mT, None if skip is None else skip.mT.contiguous().mT
    return upsample_and_convolve(x, skip, weight, Epilogue.of_bias(bias))


def example(sides, channels=3, skip_channels=2, filters=2):
    tensors = [torch.randn(2, channels, *sides), torch.randn(filters, channels + skip_channels, 3, 3, 3)]
    skip = torch.randn(2, skip_channels, *(2 * side for side in sides))
    return [*tensors, torch.randn(filters), *([skip] if skip_channels else [])]


@given(sides=st.tuples(*[st.integers(1, 5)] * 3), skip_channels=st.integers(0, 2))
def test_values(mps, sides, skip_channels):
    tensors = example(sides, skip_channels=skip_channels)
    expected = reference(*(tensor.double() for tensor in tensors))
    assert relative_error(ours(*(tensor.to(mps) for tensor in tensors)), expected) < TOLERANCE


@pytest.mark.parametrize("skip_channels", [0, 2])
@pytest.mark.parametrize("implementation", ["mixed", "torch"])
def test_inference_in_pieces_of_the_filters(mps, fix, monkeypatch, implementation, skip_channels):
    fix(upsampled_conv3d=implementation)
    monkeypatch.setattr(upsampled_conv3d, "_MAX_WHOLE_RESULT", 1)
    tensors = example((2, 3, 2), skip_channels=skip_channels, filters=7)
    x, weight, bias, skip, *_ = *(tensor.to(mps) for tensor in tensors), None
    out = upsample_and_convolve(x, skip, weight, Epilogue("relu", (bias,)))
    assert relative_error(out, reference(*(tensor.double() for tensor in tensors)).relu()) < TOLERANCE


def test_the_mixing_takes_an_eighth_of_the_products(mps):
    tensors, flops = example((2, 3, 4), skip_channels=0), []
    for function, device in ((reference, "cpu"), (ours, mps)):
        with FlopCounterMode(display=False) as counter:
            function(*(tensor.to(device) for tensor in tensors))
        flops.append(counter.get_total_flops())
    assert flops[0] == 8 * flops[1] > 0


@pytest.mark.parametrize(("kernels", "dtype", "launches"), [(1, "float32", 1), (0, "float32", 0), (1, "float16", 0)])
def test_the_kernel_serves_only_float32(simulate, mps, monkeypatch, kernels, dtype, launches):
    monkeypatch.setenv("MPS_PORTS_KERNELS", str(kernels))
    tensors = [tensor.to(mps, getattr(torch, dtype)) for tensor in example((2, 2, 2))]
    ours(*tensors)
    with mps_sim.count() as counts:
        assert ours(*tensors).shape == (2, 2, 4, 4, 4)
    assert counts["kernel"]["upsampled_conv3d"] == launches


def test_the_cpu_and_empty_inputs_get_the_usual_order(mps):
    x, weight, *_ = (tensor.to(mps) for tensor in example((2, 2, 2)))
    assert upsampled_conv3d._fastest(x, weight) == "mixed"
    assert {upsampled_conv3d._fastest(other, weight) for other in (x.cpu(), x[:0], x[:, :0])} == {"torch"}
    with pytest.raises(ValueError, match="cannot convolve features"):
        upsample_and_convolve(x[0], None, weight, Epilogue())


@pytest.mark.parametrize("skip_channels", [0, 2])
def test_it_passes_its_trial(mps, monkeypatch, skip_channels):
    monkeypatch.delenv("MPS_PORTS_UPSAMPLED_CONV3D")
    ours(*(tensor.to(mps) for tensor in example((2, 3, 2), 3, skip_channels)))
    [outcome] = upsampled_conv3d.AUTOTUNER._outcomes.values()
    assert (outcome.faults, list(outcome.seconds)) == ([], ["torch", "mixed"])


def test_it_is_timed_again_for_another_convolution(mps, fix, monkeypatch):
    monkeypatch.delenv("MPS_PORTS_UPSAMPLED_CONV3D")
    for name in ("torch", "conv2d"):
        fix(conv3d=name)
        ours(*(tensor.to(mps) for tensor in example((1, 1, 1))))
    assert len(upsampled_conv3d.AUTOTUNER._outcomes) == 2


def test_shapes_that_do_not_fit_are_refused(mps):
    x, weight, bias, skip = (tensor.to(mps) for tensor in example((2, 2, 2)))
    for wrong in (None, skip[..., :3], skip[:, :1]):
        with pytest.raises(ValueError, match=r"cannot convolve features of \(2, 3, 2, 2, 2\)"):
            ours(x, weight, bias, wrong)
