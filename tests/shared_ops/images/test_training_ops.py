"""The layers for training, against torch's own in float64."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mps_sim
from helpers import relative_error
from mps_ops.images import batch_norm_activation, conv_block
from mps_ops.runtime import registry

ACTIVATIONS = {
    "none": nn.Identity(),
    "silu": nn.SiLU(),
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(0.1),
    "sigmoid": nn.Sigmoid(),
}
# The largest error that these tests measure is 7e-7.
TOLERANCE = 3e-6


@pytest.fixture(autouse=True)
def _kernels(fix, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fix(batch_norm_activation="kernel", conv_block="kernel")


def norm(channels, training=True, **options):
    layer = nn.BatchNorm2d(channels, **{"eps": 1e-3, "momentum": 0.03} | options).train(training)
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer


def depthwise(channels, stride=1, **options):
    usual = {"out_channels": channels, "kernel_size": 3, "padding": 1, "groups": channels, "bias": False}
    return nn.Conv2d(channels, stride=stride, **usual | options)


def pointwise(channels, filters, **options):
    return nn.Conv2d(channels, filters, 1, **{"bias": False} | options)


def outcome(function, x, layer, *where, second=False):
    """Return the result, each gradient and the layer's buffers. The result's gradient is a slice of the channels."""
    x, layer = x.detach().to(*where).requires_grad_(), copy.deepcopy(layer).to(*where)
    out, leaves = function(x, layer), [x, *layer.parameters()]
    wider = torch.randn(len(out), out.shape[1] + 1, *out.shape[2:], generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(out, leaves, wider.to(*where)[:, 1:], create_graph=second)
    if second:
        gradients = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)
    return [out, *gradients, *layer.buffers()]


def error(ours, theirs, x, layer, device, **options):
    expected = outcome(theirs, x, layer, torch.float64, **options)
    pairs = zip(outcome(ours, x, layer, device, **options), expected, strict=True)
    return max(relative_error(actual, wanted, floor=1) for actual, wanted in pairs)


def norm_error(x, layer, device, activation="silu", **options):
    ours = functools.partial(batch_norm_activation, activation=activation)
    return error(ours, lambda x, layer: ACTIVATIONS[activation](layer(x)), x, layer, device, **options)


def our_block(x, layers):
    return conv_block(x, *layers, "silu")


def torchs_block(x, layers):
    return nn.functional.silu(layers(x))


def block_error(x, conv, device, training=True):
    return error(our_block, torchs_block, x, nn.Sequential(conv, norm(conv.out_channels, training)), device)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_norm_gives_torchs_results_gradients_and_statistics(device, activation, training):
    assert norm_error(3 * torch.randn(3, 4, 7, 9) + 1, norm(4, training), device, activation) < TOLERANCE


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(2, 5), st.integers(1, 50), st.integers(1, 70), st.sampled_from([1, 2]))
def test_any_shape(mps, samples, channels, height, width, stride):
    torch.manual_seed(0)
    x = torch.randn(samples, channels, height, width)
    assert block_error(x, depthwise(channels, stride), mps, training=False) < TOLERANCE
    # The gradient of fewer values than this is mostly cancellation.
    if samples * height * width > 4:
        assert norm_error(x, norm(channels), mps) < TOLERANCE


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(2, 70), st.integers(2, 70), st.integers(2, 20), st.integers(5, 30), st.booleans())
def test_any_pointwise_layer(mps, samples, channels, filters, height, width, training):
    torch.manual_seed(0)
    x = torch.randn(samples, channels, height, width)
    assert block_error(x, pointwise(channels, filters), mps, training) < TOLERANCE


def test_a_large_batch_has_longer_strips(mps):
    x = torch.randn(130, 2, 25, 41) + torch.randn(130, 2, 1, 1)
    assert max(norm_error(x, norm(2), mps), block_error(x, depthwise(2, 2), mps)) < TOLERANCE


def test_a_mean_far_from_zero_costs_the_variance_little(mps):
    """Rounding the strips' means gives an error of 3e-6 here. The mean square less the squared mean would give 0.1."""
    x, layer = 1000 + torch.randn(2, 3, 40, 40), norm(3, momentum=1.0).to(mps)
    batch_norm_activation(x.to(mps), layer, "silu")
    assert relative_error(layer.running_var, x.double().var((0, 2, 3))) < 2e-5


def test_channels_last_input(mps):
    x = torch.randn(2, 6, 7, 3).permute(0, 3, 1, 2)
    assert max(norm_error(x, norm(3), mps), block_error(x, depthwise(3), mps)) < TOLERANCE


@pytest.mark.parametrize("training", [True, False])
def test_a_norms_second_derivatives(mps, training):
    assert norm_error(torch.randn(2, 3, 5, 6), norm(3, training), mps, second=True) < TOLERANCE


def test_a_convolutions_gradients_can_be_differentiated(mps):
    """The derivative itself would be torch's, which is wrong on mps and which the simulator refuses."""
    x = torch.randn(2, 3, 5, 6, device=mps, requires_grad=True)
    layers = nn.Sequential(depthwise(3, 2), norm(3)).to(mps)
    ours, theirs = (
        torch.autograd.grad(block(x, layers).square().sum(), (x, layers[0].weight), create_graph=True)
        for block in (our_block, torchs_block)
    )
    assert all(gradient.requires_grad for gradient in ours)
    assert max(map(relative_error, ours, theirs)) < TOLERANCE


def test_a_batch_of_gradients(mps):
    x, conv, layer = torch.randn(2, 3, 2, 2, device=mps), depthwise(3).to(mps), norm(3).to(mps)
    jacobian = functools.partial(torch.autograd.functional.jacobian, inputs=x, vectorize=True)
    ours = jacobian(lambda x: conv_block(x, conv, layer, "none"))
    theirs = jacobian(lambda x: layer(conv(x)))
    assert relative_error(ours, theirs) < TOLERANCE


def test_nan_spreads_as_in_torch(mps):
    x = torch.randn(2, 3, 6, 6)
    x[1, 1, 0, 0] = torch.nan
    cases = [
        (our_block, torchs_block, nn.Sequential(depthwise(3, 2), norm(3, training=False))),
        (our_block, torchs_block, nn.Sequential(pointwise(3, 5), norm(5, training=False))),
        (functools.partial(batch_norm_activation, activation="relu"), lambda x, layer: layer(x).relu(), norm(3)),
    ]
    for ours, theirs, layer in cases:
        for actual, expected in zip(outcome(ours, x, layer, mps), outcome(theirs, x, layer, "cpu"), strict=True):
            assert torch.equal(actual.isnan().cpu(), expected.isnan())


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str)
def test_any_other_norm_runs_itself(mps, options):
    assert norm_error(torch.randn(2, 3, 5, 6), norm(3, **options), mps) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"bias": True},
        {"kernel_size": 5},
        {"padding": 0},
        {"padding_mode": "circular"},
        {"dilation": 2},
        {"stride": (1, 2)},
        {"stride": 3},
        {"out_channels": 8},
        {"groups": 2},
    ],
    ids=str,
)
def test_any_other_convolution_runs_itself(mps, options):
    """The norm is in eval mode, since in training the true gradient of a bias before it is zero."""
    assert block_error(torch.randn(2, 4, 7, 8), depthwise(4, **options), mps, training=False) < TOLERANCE


@pytest.mark.parametrize("options", [{"bias": True}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str)
def test_any_other_pointwise_layer_runs_itself(mps, options):
    assert block_error(torch.randn(2, 4, 7, 8), pointwise(4, 6, **options), mps, training=False) < TOLERANCE


def test_bad_input_gets_torchs_error(mps):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        batch_norm_activation(torch.ones(1, 3, 1, 1, device=mps), norm(3).to(mps), "silu")
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        conv_block(torch.ones(1, 4, 5, 5, device=mps), depthwise(3).to(mps), norm(3).to(mps), "silu")
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        conv_block(torch.ones(1, 3, 2, 2, device=mps), depthwise(3, 2).to(mps), norm(3).to(mps), "silu")


@pytest.mark.parametrize(("conv", "kernels"), [(depthwise(3), 2), (pointwise(3, 3), 5)])
def test_launches(simulate, mps, conv, kernels):
    x, conv, layer = torch.randn(2, 3, 5, 6, device=mps, requires_grad=True), conv.to(mps), norm(3).to(mps)
    grad, leaves = torch.ones_like(x), [x, *conv.parameters(), *layer.parameters()]
    for _ in range(2):
        with mps_sim.count() as counts:
            torch.autograd.grad(conv_block(x, conv, layer, "silu"), leaves, grad)
    assert (counts["kernel"].total(), counts["launch"].total(), counts["sync"].total()) == (kernels, kernels, 0)


def test_the_autotuner_finds_both_implementations_right_and_leaves_the_layer_alone(mps, fix):
    fix(batch_norm_activation="auto", conv_block="auto")
    x = torch.randn(2, 3, 9, 10)
    assert max(norm_error(x, norm(3), mps), block_error(x, depthwise(3, 2), mps)) < TOLERANCE
    for name in ("batch_norm_activation", "conv_block"):
        description = registry.autotuners()[name].describe()
        assert "ms, kernel" in description, description
