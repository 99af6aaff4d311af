"""A light convolution with its BatchNorm and activation for training, as one node of autograd's graph.

In a network such as YOLOX-Nano, each layer is so small that a step mostly waits for the host. One node for the three
layers takes much less of the host's time than torch's three.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import Autotuner
from . import depthwise_conv2d as depthwise
from . import pointwise_conv2d as pointwise
from .batch_norm_activation import GATE as NORM_GATE
from .batch_norm_activation import (
    Norm,
    batch_norm_activation,
    new_norm,
    norm_backward,
    norm_forward,
    plain_again,
    plain_norm,
    read_norm,
)
from .kernels import MAX_PRODUCTS
from .strips import can_train_with_kernels


def _plain_convolution(x: Tensor, filters: Tensor, stride: int) -> Tensor:
    return torch.conv2d(x, filters, None, stride, filters.shape[2] // 2, 1, x.shape[1] // filters.shape[1])


class _Block(torch.autograd.Function):
    """``filters`` are those of a pointwise or of a depthwise layer, and ``weight`` and ``bias`` are the norm's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, filters: Tensor, weight: Tensor, bias: Tensor, norm: Norm, stride: int, activation: str
    ) -> Tensor:
        sums = pointwise.forward(x, filters) if filters.shape[2] == 1 else depthwise.forward(x, filters, stride)
        out, statistics = norm_forward(sums, weight, bias, norm, activation)
        ctx.save_for_backward(x, filters, weight, bias, sums, statistics)
        ctx.settings = norm, stride, activation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, filters, weight, bias, sums, statistics), (norm, stride, activation) = ctx.saved_tensors, ctx.settings

        def plain(x: Tensor, filters: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return plain_again(_plain_convolution(x, filters, stride), weight, bias, norm, activation)

        if needs_plain_backward(grad):
            return *differentiable_gradients(plain, (x, filters, weight, bias), grad), None, None, None
        grad, *of_norm = norm_backward(sums, weight, bias, statistics, grad, norm.from_batch, activation)
        if filters.shape[2] == 1:
            return *pointwise.backward(x, filters, grad), *of_norm, None, None, None
        return *depthwise.backward(x, filters, grad, stride), *of_norm, None, None, None


def _trial(
    kernel: bool, x: Tensor, filters: Tensor, weight: Tensor, bias: Tensor, stride: int, from_batch: bool
) -> Tensor:
    norm = new_norm(weight, from_batch)
    if kernel:
        return _Block.apply(x, filters, weight, bias, norm, stride, "silu")
    return plain_norm(_plain_convolution(x, filters, stride), weight, bias, norm, "silu")


AUTOTUNER = Autotuner(
    "conv_block",
    {"torch": functools.partial(_trial, False), "kernel": functools.partial(_trial, True)},
    tolerance=1e-4,
    cuda_tolerance=5e-3,  # cuDNN rounds the operands to 10 bits by default.
    save_choices=True,
)


def _is_covered(x: Tensor, conv: nn.Conv2d, filters: Tensor) -> bool:
    """Return whether the kernels can take a convolution, and the norm after it."""
    (samples, channels, height, width), outputs = x.shape, filters.shape[0]
    settings = filters.shape, conv.groups, conv.padding
    if settings == ((outputs, channels, 1, 1), 1, (0, 0)):
        gate, fits = pointwise.GATE, conv.stride == (1, 1) and 0 < x.numel() * outputs <= MAX_PRODUCTS
    else:
        gate = depthwise.GATE
        fits = settings == ((channels, 1, 3, 3), channels, (1, 1)) and conv.stride in ((1, 1), (2, 2))
    return (
        fits
        and (conv.padding_mode, conv.dilation) == ("zeros", (1, 1))
        and conv._parameters["bias"] is None
        # A norm refuses a single value for each channel.
        and (samples > 1 or max(height, width) > conv.stride[0])
        and can_train_with_kernels(x, max(channels, outputs), filters, gate, NORM_GATE)
    )


def conv_block(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, activation: str) -> Tensor:
    """Apply a convolution, a BatchNorm and an activation, with our kernels where they cover them and are faster.

    They cover a 1 × 1 layer, and a depthwise 3 × 3 layer with a padding of 1 and a stride of 1 or 2, without a bias and
    in float32. They do not run the layers' hooks. Any other convolution is followed by ``batch_norm_activation``.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        conv: Any convolution.
        norm: The BatchNorm, in training or in eval mode.
        activation: The name of an activation, as for ``Epilogue``.
    """
    filters, stride = conv._parameters.get("weight"), conv.stride[0]
    if filters is not None and x.dim() == 4 and _is_covered(x, conv, filters):
        (samples, channels, _, _), outputs = x.shape, filters.shape[0]
        if state := read_norm(norm, outputs):
            options, growth = (stride, norm.training), outputs / channels
            name = AUTOTUNER.pick(x, filters, *state[:2], options=options, growth=growth, variant=samples.bit_length())
            if name == "kernel":
                return _Block.apply(x.contiguous(), filters, *state, stride, activation)
    return batch_norm_activation(conv(x), norm, activation)
