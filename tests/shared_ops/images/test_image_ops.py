"""The fused layers for inference, against torch's own in float64."""

import pytest
import torch
from torch.nn import functional

import mps_sim
from helpers import relative_error
from mps_ops.images import (
    Conv,
    Epilogue,
    GroupNorm,
    apply_epilogue,
    conv2d,
    group_norm,
    max_pool2d,
    pyramid_pool,
    separable_conv2d,
    upsample,
    winograd,
)

ACTIVATIONS = {
    "none": lambda x: x,
    "silu": functional.silu,
    "relu": functional.relu,
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.1),
    "sigmoid": torch.sigmoid,
}
# The largest errors that these tests measure are 3e-7 and 8e-4.
TOLERANCES = {torch.float32: 2e-6, torch.float16: 2e-3}
EACH_DTYPE = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
LAYOUTS = {
    "contiguous": lambda x: x,
    "slice of the channels": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "transposed": lambda x: x.mT.contiguous().mT,
}


@pytest.fixture(params=["kernel", "torch"])
def implementation(request, fix, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fix(conv2d=request.param, separable_conv2d=request.param)
    return request.param


def layer(channels, filters, window, stride=1, groups=1, tensors=4, activation="silu", padding=None):
    weight = torch.randn(filters, channels // groups, window, window) / window / (channels / groups) ** 0.5
    norm = (torch.randn(filters), torch.randn(filters), torch.randn(filters), torch.rand(filters))
    padding = window // 2 if padding is None else padding
    return Conv(weight, stride, padding, groups, Epilogue(activation, norm[:tensors], 1e-3))


def moved(conv, *where):
    epilogue = conv.epilogue._replace(tensors=tuple(tensor.to(*where) for tensor in conv.epilogue.tensors))
    return conv._replace(weight=conv.weight.to(*where), epilogue=epilogue)


def reference(x, *convs):
    """Apply layers in float64, after rounding their tensors to the dtype of ``x``."""
    dtype, x = x.dtype, x.double()
    for conv in convs:
        weight, stride, padding, groups, (activation, tensors, eps, *_), _ = moved(moved(conv, dtype), torch.float64)
        x = functional.conv2d(x, weight, tensors[0] if len(tensors) == 1 else None, stride, padding, 1, groups)
        if len(tensors) == 4:
            scale, shift, mean, variance = (tensor[:, None, None] for tensor in tensors)
            x = (x - mean) / (variance + eps).sqrt() * scale + shift
        x = ACTIVATIONS[activation](x)
    return x


def check(op, x, convs, device, dtype):
    """Run an op on each layout, alone and with a shortcut into the middle of a concatenation."""
    x = x.to(dtype)
    expected = reference(x, *convs)
    residual, convs = torch.randn(expected.shape).to(dtype), [moved(conv, device, dtype) for conv in convs]
    assert relative_error(op(x.to(device), *convs), expected) < TOLERANCES[dtype]
    for arrange in LAYOUTS.values():
        whole = torch.full((len(x), expected.shape[1] + 3, *expected.shape[2:]), 7, dtype=dtype, device=device)
        out = whole[:, 1:-2]
        assert op(arrange(x.to(device)), *convs, arrange(residual.to(device)), out) is out
        assert relative_error(out, expected + residual) < TOLERANCES[dtype]
        assert (whole.cpu()[:, [0, -2, -1]] == 7).all()


@EACH_DTYPE
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 5, 9, 11), {"filters": 13, "window": 1}),
        ((2, 19, 9, 11), {"filters": 125, "window": 1}),
        ((2, 9, 12, 11), {"filters": 29, "window": 3, "padding": 2}),
        ((2, 5, 6, 7), {"filters": 3, "window": 1, "stride": 2}),
        ((1, 133, 3, 2), {"filters": 1, "window": 1, "tensors": 1, "activation": "sigmoid"}),
        ((2, 31, 7, 10), {"filters": 9, "window": 3, "stride": 2, "activation": "leaky_relu"}),
        ((2, 3, 1, 1), {"filters": 8, "window": 3, "tensors": 0, "activation": "relu"}),
        ((2, 2, 12, 13), {"filters": 3, "window": 11, "padding": 0, "activation": "none"}),
        ((1, 2, 5, 4), {"filters": 3, "window": 13}),
        ((2, 6, 5, 4), {"filters": 4, "window": 2, "groups": 2}),
        ((2, 6, 9, 11), {"filters": 6, "window": 5, "stride": 2, "groups": 6}),
        ((1, 3, 2, 1), {"filters": 3, "window": 3, "groups": 3, "padding": 2}),
        ((0, 3, 4, 4), {"filters": 2, "window": 3}),
    ],
)
def test_conv2d(mps, implementation, dtype, shape, options):
    check(conv2d, torch.randn(shape), [layer(shape[1], **options)], mps, dtype)


@EACH_DTYPE
@pytest.mark.parametrize(
    ("shape", "filters", "window", "stride"),
    [
        ((3, 5, 9, 11), 43, 3, 1),
        ((2, 70, 7, 10), 9, 3, 2),
        ((2, 256, 1, 3), 3, 3, 1),
        ((1, 257, 2, 1), 3, 3, 1),
        ((1, 4, 6, 5), 3, 5, 3),
        ((0, 3, 4, 4), 2, 3, 1),
    ],
)
def test_separable_conv2d(mps, implementation, dtype, shape, filters, window, stride):
    channels = shape[1]
    convs = [layer(channels, channels, window, stride, channels), layer(channels, filters, 1, activation="leaky_relu")]
    check(separable_conv2d, torch.randn(shape), convs, mps, dtype)


@pytest.mark.parametrize(
    ("shape", "filters", "stride"),
    [((3, 5, 9, 11), 13, 1), ((1, 40, 8, 4), 3, 1), ((2, 3, 1, 1), 2, 1), ((2, 3, 8, 8), 2, 2)],
)
@EACH_DTYPE
def test_winograd_serves_the_layers_that_suit_it(mps, fix, monkeypatch, dtype, shape, filters, stride):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fix(conv2d="winograd")
    conv = layer(shape[1], filters, 3, stride)._replace(plans={})
    check(conv2d, torch.randn(shape), [conv], mps, dtype)
    [plan] = conv.plans.values()
    assert plan.implementation == ("winograd" if (stride, dtype) == (1, torch.float32) else "torch")


def test_winograd_takes_a_large_batch_in_pieces(mps, fix, monkeypatch):
    fix(conv2d="winograd")
    monkeypatch.setattr(winograd, "_MAX_PIECE_TILES", 128)
    check(conv2d, torch.randn(5, 3, 18, 23), [layer(3, 4, 3)], mps, torch.float32)


def test_each_path_without_the_autotuner_fixed(device, fix, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x = torch.randn(2, 4, 5, 6)
    check(conv2d, x, [layer(4, 3, 3)], device, torch.float32)
    check(separable_conv2d, x, [layer(4, 4, 3, groups=4), layer(4, 3, 1)], device, torch.float32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_values_pass_the_activation_as_in_torch(device, activation):
    x = torch.tensor([-1e30, -200, -81, -20, -0.0, 1e-3, 20, 200, 1e30, torch.inf, torch.nan]).view(1, 1, 1, -1, 1)
    out = apply_epilogue(x.to(device), Epilogue(activation)).cpu()
    torch.testing.assert_close(out, ACTIVATIONS[activation](x), rtol=1e-5, atol=1e-30, equal_nan=True)


def test_a_nan_spreads_as_far_as_the_window_and_no_further(mps, fix):
    fix(conv2d="kernel", separable_conv2d="kernel")
    x = torch.randn(2, 4, 6, 6)
    x[0, 0, 0, 0] = torch.nan
    for op, convs in ((conv2d, [layer(4, 3, 3)]), (separable_conv2d, [layer(4, 4, 3, groups=4), layer(4, 3, 1)])):
        out = op(x.to(mps), *(moved(conv, mps) for conv in convs))
        assert torch.equal(out.cpu().isnan(), reference(x, *convs).isnan())


@EACH_DTYPE
@pytest.mark.parametrize("windows", [(5, 9, 13), (1, 3, 3), (5, 3, 7), (3,)])
@pytest.mark.parametrize("shape", [(2, 3, 15, 7), (1, 1, 1, 1), (0, 2, 3, 3)])
def test_pyramid_pool(device, dtype, shape, windows):
    x = torch.randn(shape).to(dtype)
    x.view(-1)[5::101], x.view(-1)[3::7] = torch.nan, -torch.inf
    expected = torch.cat([functional.max_pool2d(x.double(), side, 1, side // 2) for side in windows], 1)
    for arrange in LAYOUTS.values():
        out = pyramid_pool(arrange(x.to(device)), windows).cpu()
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("implementation", ["kernel", "torch", "winograd"])
def test_a_slope_and_a_relu_after_the_shortcut(mps, fix, implementation):
    fix(conv2d=implementation)
    x, residual, conv = torch.randn(2, 4, 5, 6), torch.randn(2, 3, 5, 6), layer(4, 3, 3, activation="none")
    expected = (functional.leaky_relu(reference(x, conv), 0.3) + residual).relu()
    conv = conv._replace(epilogue=conv.epilogue._replace(activation="leaky_relu", slope=0.3, final_relu=True))
    assert relative_error(conv2d(x.to(mps), moved(conv, mps), residual.to(mps)), expected) < TOLERANCES[x.dtype]


@EACH_DTYPE
@pytest.mark.parametrize("settings", [(2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 1), (1, 1, 0)])
@pytest.mark.parametrize("shape", [(2, 3, 19, 7), (1, 1, 2, 3), (0, 2, 3, 3)])
def test_max_pool2d(device, dtype, shape, settings):
    x = torch.randn(shape).to(dtype)
    x.view(-1)[5::101], x.view(-1)[3::7] = torch.nan, -torch.inf
    for arrange in LAYOUTS.values():
        out = max_pool2d(arrange(x.to(device)), *settings).cpu().double()
        torch.testing.assert_close(out, functional.max_pool2d(x.double(), *settings), rtol=0, atol=0, equal_nan=True)


@EACH_DTYPE
@pytest.mark.parametrize(
    ("shape", "mode"),
    [((2, 3, 19, 7), "bilinear"), ((1, 2, 1, 1), "bilinear"), ((2, 3, 8, 5), "nearest"), ((2, 2, 3, 9, 2), "nearest")],
)
def test_upsample(device, dtype, shape, mode):
    x = torch.randn(shape).to(dtype)
    expected = functional.interpolate(x.double(), scale_factor=2, mode=mode)
    for arrange in LAYOUTS.values():
        out = LAYOUTS["slice of the channels"](expected.to(dtype).to(device) * 0)
        assert relative_error(upsample(arrange(x.to(device)), mode == "bilinear", out), expected) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("shape", "groups", "slopes"), [((2, 6, 5, 7), 3, 1), ((1, 2, 9, 60, 70), 2, 2), ((3, 4, 1, 2), 1, 4)]
)
def test_group_norm(device, shape, groups, slopes):
    x, residual = torch.randn(shape), torch.randn(shape)
    tensors = torch.randn(shape[1]), torch.randn(shape[1]), torch.randn(slopes)
    weight, bias, slope = (tensor.double() for tensor in tensors)
    expected = functional.prelu(functional.group_norm(x.double(), groups, weight, bias, 0.01), slope) + residual
    weight, bias, slope = (tensor.to(device) for tensor in tensors)
    norm = GroupNorm(groups, weight, bias, Epilogue("leaky_relu", eps=0.01), slope)
    for arrange in LAYOUTS.values():
        out = group_norm(arrange(x.to(device)), norm, arrange(residual.to(device)))
        assert relative_error(out, expected) < TOLERANCES[torch.float32]


def test_group_norm_of_values_far_from_zero(mps):
    """A sum of squares about zero would leave no digit of this variance. The mean's own rounding is 3e-5."""
    x = 1000 + torch.randn(1, 2, 50, 60)
    out = group_norm(x.to(mps), GroupNorm(2, None, None, Epilogue(eps=1e-5)))
    assert relative_error(out, functional.instance_norm(x.double())) < 1e-4


def test_a_layers_plans_follow_its_input_and_its_filters(mps, implementation):
    plans = {}
    for side, filters in ((5, 3), (6, 3), (6, 2), (5, 3)):
        x, conv = torch.randn(1, 4, side, side), layer(4, filters, 3)
        out = conv2d(x.to(mps), moved(conv, mps)._replace(plans=plans))
        assert relative_error(out, reference(x, conv)) < TOLERANCES[torch.float32]
    assert [plan.implementation for plan in plans.values()] == [implementation] * 3


def test_launches(simulate, mps, implementation):
    x, whole = torch.randn(2, 8, 5, 5, device=mps), torch.empty(2, 16, 5, 5, device=mps)
    depthwise, pointwise = moved(layer(8, 8, 3, groups=8), mps), moved(layer(8, 4, 1), mps)

    def work():
        conv2d(x, pointwise, out=whole[:, :4])
        pyramid_pool(whole[:, :4], (3, 5, 7), whole[:, 4:])
        separable_conv2d(x, depthwise, pointwise, whole[:, :4])

    work()
    with mps_sim.count() as counts:
        work()
    assert (counts["launch"].total(), counts["sync"].total()) == ({"kernel": 3, "torch": 6}[implementation], 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: conv2d(x, layer(5, 2, 1)), r"\(batch, 5, height, width\)"),
        (lambda x: conv2d(x[0], layer(4, 2, 1)), r"not \(4, 3, 3\)"),
        (lambda x: conv2d(x, layer(4, 2, 5, padding=0)), "at least 5"),
        (lambda x: conv2d(x, Conv(torch.ones(2, 4, 1, 3))), "square window"),
        (lambda x: conv2d(x, layer(4, 2, 1, tensors=2)), "0, 1 or 4 tensors"),
        (lambda x: conv2d(x, layer(4, 2, 1), residual=x), "but residual has"),
        (lambda x: apply_epilogue(x, Epilogue("relu", (torch.ones(3),))), r"of shape \(4,\)"),
        (lambda x: apply_epilogue(x, Epilogue("gelu")), "not 'gelu'"),
        (lambda x: apply_epilogue(x, Epilogue(), out=x.mT), "out must be contiguous"),
        (lambda x: pyramid_pool(x, (3, 4)), "odd windows"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call(torch.ones(2, 4, 3, 3))
