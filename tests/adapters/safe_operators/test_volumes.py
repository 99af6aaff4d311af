"""3-D pooling and upsampling on the release that has the fewest of them, against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mps_sim
from helpers import with_gradients

pytestmark = pytest.mark.usefixtures("oldest_torch_with_cures")


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def check(function, shape):
    """Rounding gives ties. A call that the CPU refuses must be refused too."""
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 2).round()
    try:
        expected = with_gradients(function, x)
    except RuntimeError:
        with pytest.raises((RuntimeError, ValueError)):
            function(x.to("mps"))
        return
    with mps_sim.count() as counts:
        actual = with_gradients(function, x, device="mps")
    torch.testing.assert_close(actual, expected)
    assert not counts["via_cpu"]


LEADING = st.sampled_from([(2,), (2, 2)])


@given(LEADING, triples(3, 7), triples(1, 3), st.none() | triples(1, 3), triples(0, 1), triples(1, 2), st.booleans())
def test_max_pooling(leading, sides, size, stride, padding, dilation, ceil_mode):
    padding = [min(pad, taps // 2) for pad, taps in zip(padding, size, strict=True)]
    check(lambda x: F.max_pool3d(x, size, stride, padding, dilation, ceil_mode), leading + sides)


@given(LEADING, triples(3, 7), triples(2, 3), st.none() | triples(1, 3), triples(0, 1), st.data())
def test_average_pooling(leading, sides, size, stride, padding, data):
    options = data.draw(st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, None, 1, 5])))
    check(lambda x: F.avg_pool3d(x, size, stride, padding, *options), leading + sides)


@given(LEADING, triples(1, 7), triples(1, 8), st.sampled_from([F.adaptive_avg_pool3d, F.adaptive_max_pool3d]))
def test_adaptive_pooling(leading, sides, out_sides, pool):
    check(lambda x: pool(x, out_sides), leading + sides)


@given(
    triples(2, 5),
    st.sampled_from([("nearest", None), ("nearest-exact", None), ("trilinear", False), ("trilinear", True)]),
    st.tuples(triples(1, 9), st.none()) | st.tuples(st.none(), st.sampled_from([2, 3, 1.5, (1, 2, 2), 0.7])),
)
def test_upsampling(sides, mode, size):
    check(lambda x: F.interpolate(x, *size, *mode), (1, 2, *sides))


def test_unpooling_uses_the_positions_of_the_maxima():
    check(lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2), (2, 2, 4, 6, 4))


def test_an_infinite_voxel_stays_in_its_own_windows():
    x = torch.zeros(1, 1, 5, 5, 5)
    x[0, 0, 0, 0, 0] = torch.inf
    torch.testing.assert_close(F.avg_pool3d(x.to("mps"), 3, 2, 1).cpu(), F.avg_pool3d(x, 3, 2, 1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_u_nets_layers_get_our_kernels(mode):
    x = torch.randn(1, 2, 4, 4, 4)

    def down_and_up(x):
        return torch.nn.Upsample(scale_factor=2, mode="trilinear")(torch.nn.MaxPool3d(2)(x))

    down_and_up(x.to("mps"))
    with mode(), mps_sim.count() as counts:
        out = down_and_up(x.to("mps"))
    torch.testing.assert_close(out.cpu(), down_and_up(x))
    assert counts["launch"].total() == counts["kernel"].total() == 2
