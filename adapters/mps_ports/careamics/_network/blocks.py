"""Recognise the UNet's convolutions and upsamplings, on whose settings the geometry of its tiles depends."""

from typing import Any

from torch import nn

from mps_ops.layer_settings import common_size, is_doubling

from ..._core.guard import CONV_METHODS, why_not_stock


def is_same_convolution(layer: Any, side: int) -> bool:
    """Return whether a layer is a stock convolution, hooks aside, with filters of this side and "same" padding."""
    if why_not_stock(layer, (nn.Conv2d, nn.Conv3d), CONV_METHODS, hooks=False) or layer.padding_mode != "zeros":
        return False
    settings = layer.weight.shape[2:], layer.padding, layer.stride, layer.dilation
    return list(map(common_size, settings)) == [side, side // 2, 1, 1]


def is_linear_doubling(upsample: Any) -> bool:
    """Return whether an ``Upsample`` interpolates linearly to twice the size."""
    is_linear = upsample.mode in ("bilinear", "trilinear")
    return is_linear and is_doubling(upsample.size, upsample.scale_factor, upsample.align_corners)
