"""What the port needs to know about the UNet's blocks of two convolutions, to compute them in its own ways."""

from typing import Any

from torch import nn

from ..._core.guard import CONV_METHODS, common_size, why_not_stock
from ..._core.ported import Ported


def is_same_convolution(layer: Any, side: int) -> bool:
    """Return whether a layer is a stock convolution, hooks aside, with filters of this side and "same" padding."""
    if why_not_stock(layer, (nn.Conv2d, nn.Conv3d), CONV_METHODS, hooks=False) or layer.padding_mode != "zeros":
        return False
    settings = layer.weight.shape[2:], layer.padding, layer.stride, layer.dilation
    return list(map(common_size, settings)) == [side, side // 2, 1, 1]


def is_ported_3x3x3(conv: Any) -> bool:
    """Return whether a layer is a ported 3 × 3 × 3 convolution that keeps the size, as CAREamics builds them."""
    return isinstance(conv, nn.Conv3d) and isinstance(conv, Ported) and is_same_convolution(conv, 3)
