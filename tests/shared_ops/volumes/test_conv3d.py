"""A 3-D convolution computed as a 2-D one gives torch's results."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import mps_sim
from helpers import relative_error, with_gradients
from mps_ops.images import Epilogue
from mps_ops.volumes import autotuned_conv3d, conv3d, conv3d_with_epilogue


@pytest.fixture(autouse=True)
def _as_conv2d(fix, monkeypatch):
    fix(conv3d="conv2d")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@given(
    shape=st.tuples(*[st.integers(1, 7)] * 3),
    size=st.sampled_from([1, 3]),
    stride=st.integers(1, 2),
    groups=st.integers(1, 2),
)
def test_conv2d_gives_conv3ds_values_and_gradients(device, monkeypatch, shape, size, stride, groups):
    tensors = torch.randn(2, 4, *shape), torch.randn(6, 4 // groups, size, size, size), torch.randn(6)
    options = (stride,) * 3, (size // 2,) * 3
    expected = with_gradients(lambda *t: functional.conv3d(*t, *options, 1, groups), *(t.double() for t in tensors))
    actual = with_gradients(lambda *t: autotuned_conv3d(*t, *options, groups), *tensors, device=device)
    assert max(map(relative_error, actual, expected)) < 2e-6

    monkeypatch.setattr(conv3d, "_MAX_WHOLE_STACK", 0)
    in_pieces = autotuned_conv3d(*(t.to(device) for t in tensors), *options, groups)
    assert in_pieces.is_contiguous()
    assert relative_error(in_pieces, expected[0]) < 2e-6


def error_with_epilogue(device, x, weight, stride, padding):
    """Convolve a slice of the channels into another, with a bias, a ReLU and a shortcut."""
    bias = torch.randn(len(weight))
    expected = functional.conv3d(x.double(), weight.double(), bias.double(), stride, padding).relu()
    residual = torch.randn(expected.shape)
    x, out = (torch.cat([each, each], 1).to(device)[:, each.shape[1] :] for each in (x, residual))
    epilogue = Epilogue("relu", (bias.to(device),))
    assert conv3d_with_epilogue(x, weight.to(device), stride, padding, 1, epilogue, residual.to(device), out) is out
    return relative_error(out, expected + residual)


@pytest.mark.parametrize("implementation", ["torch", "conv2d", "winograd", "direct"])
def test_an_epilogue(device, fix, implementation):
    fix(conv3d=implementation)
    assert (
        error_with_epilogue(device, torch.randn(2, 3, 3, 5, 6), torch.randn(4, 3, 3, 3, 3), (1,) * 3, (0, 1, 1)) < 5e-6
    )


@given(
    axes=st.tuples(*[st.tuples(st.integers(1, 4), st.integers(0, 7), st.integers(1, 3))] * 3),
    filters=st.integers(1, 11),
)
def test_the_direct_sum_takes_any_window_and_stride(mps, fix, axes, filters):
    fix(conv3d="direct")
    windows, extra, stride = zip(*axes, strict=True)
    x = torch.randn(2, 2, *(window + more for window, more in zip(windows, extra, strict=True)))
    padding = tuple((window - 1) // 2 for window in windows)
    assert error_with_epilogue(mps, x, torch.randn(filters, 2, *windows), stride, padding) < 2e-6


def test_it_uses_conv2d_except_for_a_batch_that_mps_gets_wrong(mps, simulate):
    simulate("2.7")
    for depth, stacks in ((4, 1), (32_768, 0)):
        tensors = torch.ones(2, 1, depth, 1, 1), torch.ones(1, 1, 3, 3, 3)
        with_gradients(lambda *t: autotuned_conv3d(*t, None, (1,) * 3, (1,) * 3, 1), *tensors, device=mps)
        with mps_sim.count() as counts:
            autotuned_conv3d(*(t.to(mps) for t in tensors), None, (1,) * 3, (1,) * 3, 1)
        assert counts["kernel"]["conv3d_stack"] == stacks


def test_each_piece_of_a_large_convolution_has_its_own_command_buffer(mps, simulate, monkeypatch):
    monkeypatch.setattr(conv3d, "_MAX_WHOLE_STACK", 0)
    x, weight = torch.ones(1, 1, 12, 4, 4, device=mps), torch.ones(1, 1, 3, 3, 3, device=mps)
    assert conv3d.GATE.is_open(mps)
    with mps_sim.command_buffers() as buffers:
        autotuned_conv3d(x, weight, None, (1, 1, 1), (1, 1, 1), 1)
    assert [buffer.launches["aten::convolution"] for buffer in buffers] == [1] * 6


def test_a_slice_of_the_channels_is_safe_in_half_precision_too(mps):
    x, weight = torch.randn(2, 3, 4, 4, 4).bfloat16(), torch.randn(2, 1, 3, 3, 3).bfloat16()
    actual = autotuned_conv3d(x.to(mps)[:, 1:2], weight.to(mps), None, (1, 1, 1), (1, 1, 1), 1)
    assert relative_error(actual, functional.conv3d(x[:, 1:2].double(), weight.double(), padding=1)) < 1e-2
