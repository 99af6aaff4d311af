"""Winograd's convolution gives torch's values and gradients, with an eighth of the products."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import mps_sim
from helpers import relative_error, with_gradients
from mps_ops.images import Epilogue, prefers_winograd, winograd
from mps_ops.volumes import autotuned_conv3d, conv3d

# The largest error in these tests is 3e-6, about ten times that of a direct sum in float32.
TOLERANCE = 1e-5
ONES = (1, 1, 1)


@pytest.fixture(autouse=True)
def _winograd(fix, monkeypatch):
    fix(conv3d="winograd")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def worst_error(tensors, device, stride=ONES, padding=ONES, groups=1):
    def ours(x, weight, bias=None):
        # Transposing twice gives the same values in another layout.
        x = x.mT.contiguous().mT
        return autotuned_conv3d(x, weight, bias, stride, padding, groups)

    def theirs(x, weight, bias=None):
        return functional.conv3d(x, weight, bias, stride, padding, 1, groups)

    expected = with_gradients(theirs, *(tensor.double() for tensor in tensors))
    return max(map(relative_error, with_gradients(ours, *tensors, device=device), expected))


@given(
    out_sides=st.tuples(*[st.integers(1, 9)] * 3),
    padding=st.tuples(*[st.integers(0, 1)] * 3),
    channels=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    has_bias=st.booleans(),
)
def test_values_and_gradients(mps, out_sides, padding, channels, has_bias):
    sides = [side + 2 - 2 * pad for side, pad in zip(out_sides, padding, strict=True)]
    tensors = torch.randn(2, channels[1], *sides), torch.randn(*channels, 3, 3, 3), torch.randn(channels[0])
    assert worst_error(tensors[: 2 + has_bias], mps, padding=padding) < TOLERANCE


@given(
    out_sides=st.tuples(*[st.integers(1, 40)] * 2),
    padding=st.tuples(*[st.integers(0, 1)] * 2),
    channels=st.tuples(st.integers(1, 4), st.integers(1, 4)),
)
def test_values_and_gradients_in_2d(mps, out_sides, padding, channels):
    sides = [side + 2 - 2 * pad for side, pad in zip(out_sides, padding, strict=True)]
    tensors = torch.randn(2, channels[1], *sides), torch.randn(*channels, 3, 3), torch.randn(channels[0])
    expected = with_gradients(lambda *t: functional.conv2d(*t, 1, padding), *(tensor.double() for tensor in tensors))
    actual = with_gradients(lambda *t: winograd.winograd_conv(*t, padding), *tensors, device=mps)
    assert max(map(relative_error, actual, expected)) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 2}, {"padding_mode": "reflect"}, {"kernel_size": 1}],
    ids=str,
)
def test_only_the_usual_2d_layers_take_it(mps, fix, options):
    fix(trained_conv2d="winograd")
    x, usual = torch.randn(1, 2, 6, 6, device=mps), {"kernel_size": 3, "padding": 1, "device": mps}
    assert prefers_winograd(x, torch.nn.Conv2d(2, 2, **usual))
    assert not prefers_winograd(x, torch.nn.Conv2d(2, 2, **usual | options))


def test_large_work_is_done_in_pieces(mps, simulate, monkeypatch):
    monkeypatch.setattr(winograd, "_MAX_PIECE_TILES", 16)
    tensors = torch.randn(2, 2, 7, 12, 10), torch.randn(3, 2, 3, 3, 3)
    assert worst_error(tensors, mps) < TOLERANCE
    with mps_sim.command_buffers() as buffers:
        autotuned_conv3d(*(tensor.to(mps) for tensor in tensors), None, ONES, ONES, 1)
    assert [buffer.launches["winograd_to_outputs"] for buffer in buffers] == [1, 1, 1]


def test_a_slightly_wrong_point_would_fail(mps, monkeypatch):
    assert winograd.GATES[3].is_open(mps)
    monkeypatch.setattr(winograd, "_FINITE_POINTS", (0.0, 0.7501, -0.75, 1.5, -1.5))
    monkeypatch.setattr(winograd, "filter_transform", winograd.filter_transform.__wrapped__)
    assert worst_error((torch.randn(1, 2, 4, 4, 4), torch.randn(2, 2, 3, 3, 3)), mps) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((0, 2, 4, 4, 4), (2, 2, 3, 3, 3), {}),
        ((1, 2, 5, 5, 5), (2, 2, 3, 3, 3), {"stride": (1, 2, 1)}),
        ((1, 2, 5, 5, 5), (2, 2, 3, 3, 3), {"padding": (1, 1, 2)}),
        ((1, 2, 5, 5, 5), (2, 1, 3, 3, 3), {"groups": 2}),
        ((1, 2, 5, 5, 5), (2, 2, 3, 1, 3), {}),
    ],
)
def test_other_layers_run_without_it(device, shape, weight_shape, options):
    assert worst_error((torch.randn(shape), torch.randn(weight_shape)), device, **options) < 2e-6


def test_a_second_derivative(mps):
    def penalty(convolve):
        return lambda x, weight: torch.autograd.grad(convolve(x, weight).square().sum(), x, create_graph=True)[0]

    tensors = torch.randn(1, 2, 3, 4, 5), torch.randn(2, 2, 3, 3, 3)
    expected = with_gradients(penalty(lambda *t: functional.conv3d(*t, padding=1)), *(t.double() for t in tensors))
    actual = with_gradients(penalty(lambda *t: autotuned_conv3d(*t, None, ONES, ONES, 1)), *tensors, device=mps)
    assert max(map(relative_error, actual, expected)) < TOLERANCE


def test_it_needs_about_an_eighth_of_the_products(mps, fix):
    tensors, flops = (torch.randn(2, 4, 16, 32, 32), torch.randn(4, 4, 3, 3, 3)), {}
    assert winograd.GATES[3].is_open(mps)
    for name in ("torch", "winograd"):
        fix(conv3d=name)
        with FlopCounterMode(display=False) as counter:
            with_gradients(lambda *t: autotuned_conv3d(*t, None, ONES, ONES, 1), *tensors, device=mps)
        flops[name] = counter.get_total_flops()
    assert 7.5 < flops["torch"] / flops["winograd"] < 8


@pytest.mark.parametrize(("channels", "is_timed"), [(8, True), (1, False)])
def test_the_autotuner_times_it_on_wide_layers(mps, monkeypatch, channels, is_timed):
    monkeypatch.delenv("MPS_PORTS_CONV3D")
    x, weight = torch.randn(1, channels, 4, 4, 4, device=mps), torch.randn(8, channels, 3, 3, 3, device=mps)
    autotuned_conv3d(x.requires_grad_(), weight.requires_grad_(), None, ONES, ONES, 1)
    [outcome] = conv3d.AUTOTUNER._outcomes.values()
    assert not outcome.faults
    assert ("winograd" in outcome.seconds) == is_timed


def test_the_scratch_of_a_large_layer_is_a_quarter_of_its_input(simulate, mps, monkeypatch):
    monkeypatch.setitem(winograd._MIN_PIECE_ELEMENTS, 3, 1)
    x, weight = torch.zeros(1, 2, 32, 64, 64).to(mps), torch.zeros(2, 2, 3, 3, 3).to(mps)
    out = torch.empty_like(x)
    torch.mps.empty_cache()
    before = torch.mps.driver_allocated_memory()
    winograd.convolve(x, weight, ONES, Epilogue(), out=out)
    assert 0.2 * x.nbytes < torch.mps.driver_allocated_memory() - before < 0.26 * x.nbytes
