"""A convolution with its BatchNorm and activation for training, as one node of autograd's graph.

In a network such as YOLOX-Nano, each layer is so small that a step mostly waits for the host. One node with few
launches takes much less of the host's time than torch's three.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .._batch_norm import BatchNormState
from .._checks import save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import Autotuner, KernelGate
from . import channel_layers
from . import pointwise_conv2d as pointwise
from .channel_layers import MAX_ELEMENTS, read_norm, suits_kernels, untrained_norm
from .epilogue import ACTIVATIONS
from .kernels import MAX_PRODUCTS
from .trained_conv2d import prefers_winograd
from .winograd import winograd_conv

# A plane takes at least a threadgroup's work, however few its pixels.
_MIN_AREA = 256

# Whether to use the kernels, for each kind of layer and shape of input.
Choices = dict[Hashable, bool]


def _plain(
    x: Tensor, filters: Tensor | None, weight: Tensor, bias: Tensor, norm: BatchNormState, activation: str, stride: int
) -> Tensor:
    if filters is not None and not stride:
        x, filters = torch.conv2d(x, filters), None
    return channel_layers.plain(x, filters, norm._replace(weight=weight, bias=bias), activation, stride)


class _Block(torch.autograd.Function):
    """``filters`` are a depthwise layer's if there is a ``stride``, and otherwise a pointwise layer's, or None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        filters: Tensor | None,
        weight: Tensor,  # also in `norm`, but autograd sees only tensors that are arguments
        bias: Tensor,
        norm: BatchNormState,
        activation: str,
        stride: int,
    ) -> Tensor:
        if filters is None or stride:
            out, *saved = channel_layers.forward(x, filters, norm, activation, stride)
        else:
            out, *saved = channel_layers.forward(pointwise.forward(x, filters), None, norm, activation, 0)
        save_for_kernels(ctx, x, filters, weight, bias, *saved)
        ctx.norm, ctx.settings = norm, {"activation": activation, "stride": stride}
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, filters, weight, bias, sums, saved_stats), settings = saved_for_kernels(ctx), ctx.settings
        if needs_plain_backward(grad):
            # With buffers of its own, the repeated batch is not counted twice.
            norm = BatchNormState._make((weight, bias, *map(Tensor.clone, ctx.norm.buffers()), *ctx.norm[5:]))
            plain = functools.partial(_plain, norm=norm, **settings)
            return *differentiable_gradients(plain, (x, filters, weight, bias), grad), None, None, None
        # The launches below check nothing themselves.
        device = grad.device
        for each in (x, weight, bias) if filters is None else (x, filters, weight, bias):
            if each.dtype is not torch.float32 or each.device != device or not each.is_contiguous():
                raise RuntimeError("A tensor has changed its dtype, device or layout since the forward pass.")
        rest = weight, bias, sums, saved_stats, ctx.norm.use_batch_stats
        if filters is None or settings["stride"]:
            return *channel_layers.backward(grad, x, filters, *rest, **settings), None, None, None
        grad, _, *norm_grads = channel_layers.backward(grad, sums, None, *rest, **settings)
        return *pointwise.backward(x, filters, grad), *norm_grads, None, None, None


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    return channel_layers.probe(device, kernel) + pointwise.probe(device, kernel)


GATE = KernelGate("conv_block", _probe, tolerance=2e-5)


def _trial(
    function: Any, x: Tensor, filters: Any, weight: Tensor, bias: Tensor, use_batch_stats: bool, stride: int
) -> Any:
    return function(x, filters, weight, bias, untrained_norm(weight, bias, use_batch_stats), "silu", stride)


_TRIALS = {"torch": functools.partial(_trial, _plain), "kernel": functools.partial(_trial, _Block.apply)}
NORM_AUTOTUNER = Autotuner("batch_norm_activation", _TRIALS, tolerance=1e-4, save_choices=True)
# cuDNN rounds a convolution's operands to 10 bits by default.
BLOCK_AUTOTUNER = Autotuner("conv_block", _TRIALS, tolerance=1e-4, cuda_tolerance=5e-3, save_choices=True)


def _prefers_kernels(x: Tensor, filters: Tensor | None, norm: BatchNormState, stride: int) -> bool:
    """Return whether the kernels cover a batch of this shape, and are the faster for it."""
    (samples, channels, height, width), outputs = x.shape, len(norm.weight)
    is_covered = (
        min(*x.shape, outputs) > 0
        # A norm refuses a single value for each channel.
        and (samples > 1 or max(height, width) > (stride or 1))
        and samples * max(channels, outputs) * max(height * width, _MIN_AREA) <= MAX_ELEMENTS
        and GATE.is_open(x.device)
    )
    if not is_covered:
        return False
    autotuner = NORM_AUTOTUNER if filters is None else BLOCK_AUTOTUNER
    options, growth, variant = (norm.use_batch_stats, stride), outputs / channels, samples.bit_length()
    return autotuner.pick(x, filters, *norm[:2], options=options, growth=growth, variant=variant) == "kernel"


def _with_kernels(
    x: Tensor, filters: Tensor | None, stride: int, layer: nn.BatchNorm2d, activation: str, choices: Choices
) -> Tensor | None:
    """Return the result of ``_Block``, or None if the kernels do not cover the batch and the norm, or are slower."""
    shape, device = x.shape, x.device
    outputs = shape[1] if filters is None else filters.shape[0]
    norm = read_norm(layer, outputs, device)
    if norm is None or x.dtype is not torch.float32 or torch.is_autocast_enabled(device.type):
        return None
    if (key := (shape, device, filters is None, outputs, stride)) not in choices:
        choices[key] = _prefers_kernels(x, filters, norm, stride)
    return _Block.apply(x.contiguous(), filters, *norm[:2], norm, activation, stride) if choices[key] else None


def batch_norm_activation(x: Tensor, layer: nn.BatchNorm2d, activation: str) -> Tensor:
    """Apply a BatchNorm and an activation, with our kernels where they cover the layer and are faster.

    They cover a layer in float32 that has weights, running statistics and a momentum. They update the layer's buffers
    as it would itself, but do not run its hooks.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        layer: The BatchNorm, in training or in eval mode.
        activation: The name of an activation, as for ``Epilogue``.
    """
    out = _with_kernels(x, None, 0, layer, activation, {}) if x.dim() == 4 else None
    return ACTIVATIONS[activation](layer(x)) if out is None else out


def _stride_for_kernels(x: Tensor, conv: nn.Conv2d, filters: Tensor | None) -> int | None:
    """Return a depthwise layer's stride, 0 for a pointwise layer, or None if the kernels do not cover the layer."""
    is_usual = conv.padding_mode == "zeros" and conv.dilation == (1, 1) and conv._parameters.get("bias", x) is None
    if not (is_usual and filters is not None and x.dim() == 4):
        return None
    channels, outputs, settings = x.shape[1], filters.shape[0], (conv.groups, conv.padding, conv.stride)
    if settings == (1, (0, 0), (1, 1)):
        is_short = x.numel() * outputs <= MAX_PRODUCTS
        return 0 if is_short and suits_kernels(filters, (outputs, channels, 1, 1), x.device) else None
    is_depthwise = settings in ((channels, (1, 1), (1, 1)), (channels, (1, 1), (2, 2)))
    return conv.stride[0] if is_depthwise and suits_kernels(filters, (channels, 1, 3, 3), x.device) else None


def conv_block(
    x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, activation: str, choices: Choices | None = None
) -> Tensor:
    """Apply a convolution, a BatchNorm and an activation, with our kernels where they cover them and are faster.

    They cover a 1 × 1 layer, and a depthwise 3 × 3 layer with a padding of 1 and a stride of 1 or 2, without a bias and
    in float32. They do not run the layers' hooks. Any other convolution is followed by ``batch_norm_activation``.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        conv: Any convolution.
        norm: The BatchNorm, in training or in eval mode.
        activation: The name of an activation, as for ``Epilogue``.
        choices: A dictionary that the blocks of one forward pass share, so that alike ones are checked only once.
    """
    choices = {} if choices is None else choices
    stride = _stride_for_kernels(x, conv, filters := conv._parameters.get("weight"))
    out = None if stride is None else _with_kernels(x, filters, stride, norm, activation, choices)
    if out is not None:
        return out
    is_winograd = type(conv) is nn.Conv2d and prefers_winograd(x, conv)
    sums = winograd_conv(x, conv.weight, conv.bias, conv.padding) if is_winograd else conv(x)  # type: ignore[arg-type]
    return batch_norm_activation(sums, norm, activation)
