"""A depthwise convolution and the pointwise one after it, each with its epilogue, for inference."""

import math

import torch
from torch import Tensor

from ..runtime import Autotuner
from .conv2d import Conv, Plan, conv2d, fastest, plain_conv2d, planned, with_torch
from .epilogue import Epilogue, output_arguments, probe_norm
from .kernels import (
    LIBRARIES,
    MAX_PRODUCTS,
    PRODUCT_THREADS,
    as_buffer,
    checked_output,
    gates,
    has_kernel,
    probe_tensors,
    product_tiles,
)

# This follows separable_conv2d.metal.
_MAX_CHANNELS = 256


def _with_kernel(x: Tensor, depthwise: Conv, pointwise: Conv, residual: Tensor | None, out: Tensor) -> Tensor:
    samples, filters, height, width = out.shape
    rows, threads = product_tiles(samples * height * width, filters)
    arguments = (
        *as_buffer(x),
        depthwise.weight,
        *depthwise.epilogue.kernel_arguments(depthwise.weight),
        pointwise.weight,
        *pointwise.epilogue.kernel_arguments(pointwise.weight),
        *output_arguments(residual, out),
    )
    sizes = *x.shape, filters, depthwise.stride, rows
    LIBRARIES[x.dtype].launch("separable_conv2d", *arguments, *sizes, threads=threads, group=PRODUCT_THREADS)
    return out


def _probe(dtype: torch.dtype, device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover more channels than threads, several tiles, both strides, and slices of the channels."""
    draw, results = probe_tensors(dtype, device, kernel), []
    for stride, channels, filters in ((1, 5, 35), (2, 130, 11)):
        x = draw(2, channels + 1, 9, 10)[:, 1:]
        depthwise = Conv(draw(channels, 1, 3, 3), stride, 1, channels, probe_norm(draw, channels))
        pointwise = Conv(draw(filters, channels, 1, 1), epilogue=probe_norm(draw, filters))
        sides = depthwise.output_shape(x.shape)[2:]
        residual, out = draw(2, filters, *sides), draw(2, filters + 1, *sides)[:, 1:]
        if kernel:
            results.append(_with_kernel(x, depthwise, pointwise, residual, out).float())
        else:
            results.append(plain_conv2d(plain_conv2d(x, depthwise), pointwise, residual))
    return results


GATES = gates("separable_conv2d", _probe)


def _trial_layers(depth_weight: Tensor, weight: Tensor, stride: int) -> tuple[Conv, Conv]:
    epilogue = Epilogue("silu")
    return Conv(depth_weight, stride, 1, len(depth_weight), epilogue), Conv(weight, epilogue=epilogue)


def _trial_of_torch(x: Tensor, depth_weight: Tensor, weight: Tensor, stride: int) -> Tensor:
    depthwise, pointwise = _trial_layers(depth_weight, weight, stride)
    return with_torch(conv2d(x, depthwise), pointwise)


def _trial_of_kernel(x: Tensor, depth_weight: Tensor, weight: Tensor, stride: int) -> Tensor:
    depthwise, pointwise = _trial_layers(depth_weight, weight, stride)
    out = x.new_empty(pointwise.output_shape(depthwise.output_shape(x.shape)))
    return _with_kernel(x, depthwise, pointwise, None, out)


# cuDNN rounds the operands to 10 bits by default.
AUTOTUNER = Autotuner(
    "separable_conv2d",
    {"torch": _trial_of_torch, "kernel": _trial_of_kernel},
    tolerance=1e-4,
    cuda_tolerance=5e-3,
    save_choices=True,
)


def _make_plan(x: Tensor, depthwise: Conv, pointwise: Conv) -> Plan:
    shape, channels = pointwise.output_shape(depthwise.output_shape(x.shape)), x.shape[1]
    fits = (
        (depthwise.weight.shape, depthwise.padding) == ((channels, 1, 3, 3), 1)
        and (pointwise.weight.shape[1:], pointwise.stride, pointwise.padding) == ((channels, 1, 1), 1, 0)
        and not depthwise.epilogue.final_relu
        and channels <= _MAX_CHANNELS
        and 0 < math.prod(shape) * channels <= MAX_PRODUCTS
        and has_kernel(GATES, x)
    )
    weights = depthwise.weight, pointwise.weight
    return Plan(shape, fastest(AUTOTUNER, x, shape, *weights, options=(depthwise.stride,)) if fits else "torch")


def separable_conv2d(
    x: Tensor, depthwise: Conv, pointwise: Conv, residual: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Compute ``conv2d(conv2d(x, depthwise), pointwise, residual, out)``. The result has no gradient.

    One kernel does it all where the autotuner finds that faster. It needs a depthwise 3 × 3 layer with a padding of 1
    and at most 256 channels, and a 1 × 1 layer with no stride, padding or groups. Other layers run one by one.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        depthwise: The first layer.
        pointwise: The second layer.
        residual: A tensor of the result's shape, or None.
        out: Where the result goes. It may be a slice of the channels of a contiguous tensor.

    Returns:
        ``out``, or a new tensor if that is None, of shape ``(batch, out_channels, out_height, out_width)``.

    Raises:
        ValueError: If the shapes do not fit together.
    """
    shape, name = planned(_make_plan, x, depthwise, pointwise)
    if name == "kernel":
        out = checked_output("separable_conv2d", x, shape, out, residual)
        return _with_kernel(x, depthwise, pointwise, residual, out)
    return conv2d(conv2d(x, depthwise), pointwise, residual, out)
