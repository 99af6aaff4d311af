"""The layer that CAREamics adds to torch's: N2V2's pooling."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mps_ops.runtime import is_traced
from mps_ops.volumes import autotuned_conv3d, max_pool3d

from ..._core.networks.layers import Layers
from ..._core.parity import check_once, require_parity
from ..._core.wrapping import Method
from .._compat import MAX_BLUR_POOL

if TYPE_CHECKING:
    from careamics.models.unet.layers import MaxBlurPool


def _pool_and_blur(upstream: Method, layer: "MaxBlurPool", x: Tensor) -> Tensor:
    """Run N2V2's pooling: a maximum at every position, and then a strided blur of each channel."""
    blur, channels = layer.kernel.to(x), x.shape[1]
    padding = tuple((side - 1) // 2 for side in blur.shape)
    pooled = max_pool3d(x, layer.max_pool_size, stride=1)
    return autotuned_conv3d(pooled, blur.repeat(channels, 1, 1, 1, 1), None, (layer.stride,) * 3, padding, channels)


def _check_blur_parity(upstream: Method, cls: Any) -> None:
    def run(forward: Method) -> Tensor:
        return forward(cls(dim=3, kernel_size=3), torch.randn(1, 2, 4, 5, 6))

    ours = functools.partial(_pool_and_blur, upstream)
    require_parity(lambda: run(ours), lambda: run(upstream), 1e-5, torch.device("cpu"))


def _checked_pool_and_blur(upstream: Method, layer: "MaxBlurPool", x: Tensor) -> Tensor:
    if not is_traced():
        check_once(upstream, None, lambda: _check_blur_parity(upstream, MAX_BLUR_POOL))
    return _pool_and_blur(upstream, layer, x)


LAYERS = Layers("careamics", True, {MAX_BLUR_POOL: _checked_pool_and_blur})
