"""Whatever the settings call covered, our ops compute as torch does."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import mps_ops
from mps_ops.layer_settings import is_doubling, per_axis, square_pooling


def spellings(*values):
    one = st.sampled_from(values)
    return one | st.tuples(one) | one.map(lambda value: [value] * 3) | st.tuples(one, one, one)


@given(spellings(2, 3), st.none() | spellings(1, 2), spellings(0, 0, 0, 1), spellings(1, 1, 1, 2), st.booleans())
def test_a_covered_pooling_is_torchs(size, stride, padding, dilation, ceil_mode):
    settings, x = (size, stride, padding, dilation, ceil_mode), torch.randn(1, 2, 7, 8, 9)
    is_cubic = all(len(set(per_axis(each))) == 1 for each in (size, stride))
    is_dense = (per_axis(padding), per_axis(dilation), ceil_mode) == ((0, 0, 0), (1, 1, 1), False)
    pooling = square_pooling(3, *settings)
    assert bool(pooling) == (is_cubic and is_dense)
    if pooling:
        assert torch.equal(mps_ops.max_pool3d(x, *pooling[:2]), functional.max_pool3d(x, *settings))


def test_only_2d_poolings_pad_and_a_wrong_length_is_left_to_torch():
    assert square_pooling(2, [3], (), (1, 1)) == (3, 3, 1)
    assert square_pooling(3, [3], (), 1) is None
    assert square_pooling(3, (2, 2)) is None
    assert square_pooling(3, 2, 0) is None


@pytest.mark.parametrize(
    ("size", "scale", "align_corners", "is_covered"),
    [
        (None, 2, None, True),
        (None, (2.0, 2.0, 2.0), False, True),
        ((4, 6, 8), None, False, True),
        (None, 2, True, False),
        (None, 2.1, False, False),
        (None, (2, 2, 1), False, False),
        (4, None, False, False),
    ],
)
def test_a_doubling_is_what_our_upsampling_computes(size, scale, align_corners, is_covered):
    x = torch.randn(1, 1, 2, 3, 4)
    ours, theirs = mps_ops.upsample_trilinear3d(x), functional.interpolate(x, size, scale, "trilinear", align_corners)
    assert is_doubling(size, scale, align_corners, x.shape[2:]) == is_covered
    assert (ours.shape == theirs.shape and torch.allclose(ours, theirs)) == is_covered
    assert is_doubling(size, scale, align_corners) == (is_covered and size is None)
