"""Launch the kernels of a depthwise 3 × 3 convolution for training, with a padding of 1 and a stride of 1 or 2."""

import torch
from torch import Tensor

from ..runtime import KernelGate
from .kernels import plain_results_of_training, probe_tensors
from .strips import strips_of


def forward(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Return the layer's result, for a ``weight`` of shape ``(channels, 1, 3, 3)``."""
    samples, channels, height, width = x.shape
    shape = samples, channels, -(-height // stride), -(-width // stride)
    out = x.new_empty(shape)
    strips_of(*shape).launch("depthwise_forward", x, weight, out, stride - 1, height, width, shape[3])
    return out


def backward(x: Tensor, weight: Tensor, grad: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``weight``, from one pass over the batch."""
    strips, grad_x = strips_of(*x.shape), torch.empty_like(x)
    partials = x.new_empty(strips.channels, strips.per_channel, 3, 3)
    strips.launch("depthwise_backward", x, weight, grad, grad_x, partials, stride - 1, x.shape[3], *grad.shape[2:])
    return grad_x, partials.sum(1, keepdim=True)


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover both strides, planes of several strips, and rows that are shorter and longer than a SIMD group."""
    draw, results = probe_tensors(torch.float32, device, kernel), []
    for stride, height, width in ((1, 81, 13), (2, 15, 70)):
        x, weight, grad = draw(2, 3, height, width), draw(3, 1, 3, 3), draw(2, 3, -(-height // stride), width // stride)
        if kernel:
            results += [forward(x, weight, stride), *backward(x, weight, grad / 8, stride)]
        else:
            results += plain_results_of_training(x, weight, grad / 8, stride, 1, 1, 3)
    return results


GATE = KernelGate("depthwise_conv2d", _probe, tolerance=2e-5)
