"""A 3 × 3 convolution with gradients, by torch's own operator or by Winograd's method, whichever is faster."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import Autotuner, is_traced
from . import winograd


def _torch(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    return torch.conv2d(x, weight, bias, 1, padding)


# cuDNN rounds the operands to 10 bits by default.
AUTOTUNER = Autotuner(
    "trained_conv2d",
    {"torch": _torch, "winograd": winograd.winograd_conv},
    tolerance=1e-4,
    cuda_tolerance=5e-3,
    save_choices=True,
)


def prefers_winograd(x: Tensor, layer: torch.nn.Conv2d) -> bool:
    """Return whether ``winograd_conv`` computes a layer with the settings that it has now, and is the faster."""
    if x.is_cpu or is_traced() or layer.kernel_size != (3, 3) or torch.is_autocast_enabled(x.device.type):
        return False
    weight, bias, padding = layer.weight, layer.bias, layer.padding
    is_usual = (layer.stride, layer.dilation, layer.padding_mode) == ((1, 1), (1, 1), "zeros")
    has_bias_shape = bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], x.dtype)
    if not (is_usual and has_bias_shape and x.dim() == 4 and isinstance(padding, tuple) and weight.device == x.device):
        return False
    fixed = AUTOTUNER.fixed()
    is_worth_it = fixed == "winograd" or (fixed is None and min(weight.shape[:2]) >= winograd.MIN_CHANNELS)
    if not (is_worth_it and winograd.covers(x, weight, (1, 1), padding, layer.groups)):
        return False
    growth, variant, gates = len(weight) / x.shape[1], len(x).bit_length(), {"winograd": winograd.GATES[2]}
    name = AUTOTUNER.pick(
        x, weight, bias, options=(padding,), growth=growth, min_length=3, variant=variant, gates=gates
    )
    return name == "winograd"
