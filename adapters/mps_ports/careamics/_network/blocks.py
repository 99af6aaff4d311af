"""What the port needs to know about the UNet's blocks of two convolutions, to compute them in its own ways."""

from typing import Any

from torch import nn

from ..._core.guard import CONV_METHODS, common_size, why_not_stock
from ..._core.ported import Ported

_HAS_RELU = "_has_fused_relu"


def is_same_convolution(layer: Any, side: int) -> bool:
    """Return whether a layer is a stock convolution, hooks aside, with filters of this side and "same" padding."""
    if why_not_stock(layer, (nn.Conv2d, nn.Conv3d), CONV_METHODS, hooks=False) or layer.padding_mode != "zeros":
        return False
    settings = layer.weight.shape[2:], layer.padding, layer.stride, layer.dilation
    return list(map(common_size, settings)) == [side, side // 2, 1, 1]


def is_ported_3x3x3(conv: Any) -> bool:
    """Return whether a layer is a ported 3 × 3 × 3 convolution that keeps the size, as CAREamics builds them."""
    return isinstance(conv, nn.Conv3d) and isinstance(conv, Ported) and is_same_convolution(conv, 3)


def is_doubling(layer: Any) -> bool:
    """Return whether an ``Upsample`` interpolates linearly to twice the size, as CAREamics builds it."""
    is_linear = layer.mode in ("bilinear", "trilinear") and not layer.align_corners
    return is_linear and layer.size is None and common_size(layer.scale_factor) == 2


def fuse_relu(block: Any) -> None:
    """Move the ReLU of a block without BatchNorm into its convolutions. The block must be in a private copy."""
    block.activation = nn.Identity().eval()
    for conv in (block.conv1, block.conv2):
        vars(conv)[_HAS_RELU] = True


def has_relu(conv: nn.Module) -> bool:
    """Return whether ``fuse_relu`` has given this convolution a ReLU."""
    return hasattr(conv, _HAS_RELU)
