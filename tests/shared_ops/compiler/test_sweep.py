"""Any box of a network that is swept in slabs equals that box of one pass."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from helpers import relative_error
from mps_ops.compiler import NotTraceable, SweptNetwork

# The largest error in these tests is 2e-7.
TOLERANCE = 1e-5


class Joined(nn.Module):
    """Joins its input with what some layers make of it."""

    def __init__(self, join, *layers):
        super().__init__()
        self.join, self.layers = join, nn.Sequential(*layers)

    def forward(self, x):
        return self.join(x, self.layers(x))


def norm():
    layer = nn.BatchNorm3d(2)
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        values.data.uniform_(0.5, 1.5)
    return layer


def convolution(window, **options):
    return nn.Conv3d(2, 2, window, padding=[side // 2 for side in window], **options)


WINDOWS = st.tuples(*[st.sampled_from([1, 3, 5])] * 3)
SINGLE = st.one_of(
    WINDOWS.map(convolution),
    st.builds(norm),
    st.sampled_from([nn.ReLU, nn.ELU, nn.Tanh, nn.PReLU, lambda: nn.Softmax(1)]).map(lambda make: make()),
)
DOWN = st.builds(nn.MaxPool3d, st.just(2)) | st.builds(
    convolution, WINDOWS.filter(lambda w: w[0] > 1), stride=st.just(2)
)
UP = st.builds(nn.Upsample, scale_factor=st.just(2), mode=st.sampled_from(["nearest", "trilinear"]))
JOINS = st.sampled_from([torch.add, torch.mul, lambda a, b: torch.cat([b[:, 1:], a[:, :1]], 1)])


def nested(inner):
    chains = st.lists(inner, min_size=1, max_size=3).map(lambda layers: nn.Sequential(*layers))
    return chains | st.builds(Joined, JOINS, chains) | st.builds(Joined, JOINS, DOWN, chains, UP)


def levels(module):
    halves = isinstance(module, Joined) and len(module.layers) == 3
    return halves + max(map(levels, module.children()), default=0)


@settings(max_examples=200)
@given(st.recursive(SINGLE, nested, max_leaves=7), st.lists(DOWN | UP, max_size=2), st.integers(1, 9), st.data())
def test_any_box_equals_one_pass(body, end, thickness, data):
    network, step = nn.Sequential(body, *end).eval(), 2 ** levels(body)
    x = torch.randn(2, 2, data.draw(st.integers(4, 9)) * step, 4 * step, 7 * step)
    expected = network(x).detach()
    ends = [st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True) for length in expected.shape[2:]]
    box = tuple(slice(*sorted(data.draw(each))) for each in ends)
    slabs = list(SweptNetwork(network, x)(x, box, thickness))
    assert max(slab.shape[2] for slab in slabs) <= thickness
    assert relative_error(torch.cat(slabs, 2), expected[..., *box]) < TOLERANCE


@pytest.mark.parametrize(
    "layer",
    [
        nn.GroupNorm(1, 2),
        nn.Softmax(2),
        nn.Dropout().train(),
        nn.BatchNorm3d(2).train(),
        nn.Conv3d(2, 2, 3, dilation=2),
        nn.Conv3d(2, 2, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose3d(2, 2, 2, 2),
        nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True),
        lambda x: x - x.mean((2, 3, 4), keepdim=True),
        lambda x: x + torch.arange(6.0),
        lambda x: x[:, :, 1:],
        lambda x: torch.cat([x, x], 2),
        lambda x: x.flip(2),
    ],
)
def test_a_layer_that_needs_whole_maps_is_refused(layer):
    with pytest.raises(NotTraceable):
        SweptNetwork(layer, torch.randn(1, 2, 6, 6, 6))
