"""A 2-D convolution with its epilogue, for inference.

Our kernel does both in one launch, which suits the many small layers of a light network. torch's convolution makes
better use of the GPU in a wide layer, and needs a second launch for the epilogue. Winograd's method needs a quarter of
the products in a 3 × 3 layer, but moves more bytes. The autotuner chooses.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime import Autotuner
from . import winograd
from .epilogue import Epilogue, finish_sums, output_arguments, plain_epilogue, probe_norm
from .kernels import (
    LIBRARIES,
    MAX_PRODUCTS,
    MAX_SPAN,
    PRODUCT_THREADS,
    as_buffer,
    checked_output,
    gates,
    has_kernel,
    probe_tensors,
    product_tiles,
)

# A layer's cache of plans is cleared when it has this many.
_MAX_PLANS = 64
# The kernel's narrowest tile has this many filters.
_MAX_THIN_FILTERS = 16


class Plan(NamedTuple):
    """The shape of a layer's result for some input, and the name of the implementation that computes it."""

    shape: tuple[int, int, int, int]
    implementation: str


class Conv(NamedTuple):
    """A convolution with a square window, and what follows it.

    Attributes:
        weight: The filters, of shape ``(out_channels, channels / groups, window, window)``.
        stride: The step along both axes.
        padding: The zeros added at both ends of both axes.
        groups: The number of groups of channels that are convolved separately.
        epilogue: The norm or bias, and the activation.
        plans: A dictionary that the caller keeps for this layer, or None. The ops cache their plan for each shape of
            input in it, since working that out takes longer than a small layer's launch.
    """

    weight: Tensor
    stride: int = 1
    padding: int = 0
    groups: int = 1
    epilogue: Epilogue = Epilogue()
    plans: dict[Hashable, Plan] | None = None

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """Return the shape of the result for an input of this shape.

        Raises:
            ValueError: If the input and the filters do not fit together.
        """
        filters, channels_per_group, window, window_width = self.weight.shape
        channels, margin = channels_per_group * self.groups, 2 * self.padding - window
        if self.stride < 1 or self.padding < 0:
            raise ValueError(f"conv2d: a stride of {self.stride} with a padding of {self.padding} is not possible.")
        if window != window_width:
            raise ValueError(f"conv2d takes a square window, not {window} × {window_width}.")
        if len(shape) != 4 or shape[1] != channels or min(shape[2:]) < max(1, -margin):
            raise ValueError(
                f"conv2d: these filters take a shape (batch, {channels}, height, width) whose last two are at least "
                f"{max(1, -margin)}, not {tuple(shape)}."
            )
        return shape[0], filters, (shape[2] + margin) // self.stride + 1, (shape[3] + margin) // self.stride + 1


def _convolve(x: Tensor, conv: Conv) -> Tensor:
    # mps is wrong on a slice of the channels and with strided filters: pytorch's issues 169342 and 192212.
    return functional.conv2d(x.contiguous(), conv.weight.contiguous(), None, conv.stride, conv.padding, 1, conv.groups)


def plain_conv2d(x: Tensor, conv: Conv, residual: Tensor | None = None) -> Tensor:
    """Compute the convolution and its epilogue with torch's own operators."""
    return plain_epilogue(_convolve(x, conv), conv.epilogue, residual)


def with_torch(x: Tensor, conv: Conv, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Run torch's convolution, and then the epilogue, which works in place unless there is an ``out``."""
    with torch.no_grad():
        return finish_sums(_convolve(x, conv), conv.epilogue, residual, out)


def _with_kernel(x: Tensor, conv: Conv, residual: Tensor | None, out: Tensor) -> Tensor:
    samples, filters, height, width = out.shape
    rows, threads = product_tiles(samples * height * width, filters)
    tensors = *as_buffer(x), conv.weight, *conv.epilogue.kernel_arguments(conv.weight), *output_arguments(residual, out)
    sizes = *x.shape, filters, height, width, conv.weight.shape[2], conv.stride, conv.padding, rows
    LIBRARIES[x.dtype].launch("conv2d", *tensors, *sizes, threads=threads, group=PRODUCT_THREADS)
    return out


def _depthwise(x: Tensor, conv: Conv, residual: Tensor | None, out: Tensor) -> Tensor:
    tensors = *as_buffer(x), conv.weight, *conv.epilogue.kernel_arguments(conv.weight), *output_arguments(residual, out)
    sizes = *x.shape[1:], *out.shape[2:], conv.weight.shape[2], conv.stride, conv.padding
    threads = out.shape[1] * out.shape[2] * -(-out.shape[3] // 4), len(x)
    LIBRARIES[x.dtype].launch("depthwise_conv2d", *tensors, *sizes, threads=threads, group=(128, 1))
    return out


def _probe(dtype: torch.dtype, device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover each shape of tile, several tiles and rounds of terms, and slices of the channels."""
    draw, results = probe_tensors(dtype, device, kernel), []
    for window, stride, channels, filters, groups in (
        (1, 1, 5, 11, 1),
        (1, 1, 9, 27, 1),
        (3, 2, 3, 123, 1),
        (5, 2, 3, 3, 3),
    ):
        x, weight = draw(2, channels + 1, 14, 15)[:, 1:], draw(filters, channels // groups, window, window)
        conv = Conv(weight, stride, window // 2, groups, probe_norm(draw, filters)._replace(final_relu=filters == 27))
        sides = conv.output_shape(x.shape)[2:]
        residual, out = draw(2, filters, *sides), draw(2, filters + 1, *sides)[:, 1:]
        ours = _with_kernel if groups == 1 else _depthwise
        results.append(ours(x, conv, residual, out) if kernel else plain_conv2d(x, conv, residual))
    return [result.float() for result in results]


GATES = gates("conv2d", _probe)


def _with_winograd(x: Tensor, conv: Conv, residual: Tensor | None, out: Tensor) -> Tensor:
    return winograd.convolve(x, conv.weight, (conv.padding,) * 2, conv.epilogue, residual, out)


_IMPLEMENTATIONS = {"kernel": _with_kernel, "winograd": _with_winograd, "depthwise": _depthwise}


def _trial(name: str, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    conv = Conv(weight, stride, padding, 1, Epilogue("silu"))
    if name == "torch":
        return with_torch(x, conv)
    return _IMPLEMENTATIONS[name](x, conv, None, x.new_empty(conv.output_shape(x.shape)))


# cuDNN rounds the operands to 10 bits by default.
AUTOTUNER = Autotuner(
    "conv2d",
    {name: functools.partial(_trial, name) for name in ("torch", "kernel", "winograd")},
    tolerance=1e-4,
    cuda_tolerance=5e-3,
    save_choices=True,
)
_GATES = {"winograd": winograd.GATES[2]}


def fastest(autotuner: Autotuner, x: Tensor, shape: tuple[int, ...], *weights: Tensor, **settings: Any) -> str:
    """Ask an autotuner about a layer. Each size of batch is timed apart, since launches dominate small ones."""
    growth, window, variant = math.prod(shape) / x.numel(), weights[0].shape[2], len(x).bit_length()
    with torch.no_grad():
        return autotuner.pick(x, *weights, growth=growth, min_length=window, variant=variant, **settings)


def planned(make_plan: Callable[..., Plan], x: Tensor, *convs: Conv) -> Plan:
    """Check the epilogues, and return ``make_plan(x, *convs)``, from the first layer's ``plans`` if it is there."""
    key: tuple[Hashable, ...] = (x.shape, x.dtype, x.device)
    for conv in convs:
        key += (filters := conv.weight.shape, conv.stride, conv.padding, conv.groups)
        conv.epilogue.check("conv2d", filters[0])
    if (plans := convs[0].plans) is None:
        return make_plan(x, *convs)
    if (plan := plans.get(key)) is None:
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plan = plans[key] = make_plan(x, *convs)
    return plan


def _make_plan(x: Tensor, conv: Conv) -> Plan:
    shape, (_, channels, window, _) = conv.output_shape(x.shape), conv.weight.shape
    options = conv.stride, conv.padding
    if not (0 < math.prod(shape) <= MAX_SPAN and has_kernel(GATES, x)):
        return Plan(shape, "torch")
    is_short = math.prod(shape) * channels * window**2 <= MAX_PRODUCTS
    if conv.groups > 1:
        # A depthwise layer only moves bytes, and with torch's operator its epilogue would move them again.
        return Plan(shape, "depthwise" if is_short and conv.groups == x.shape[1] == shape[1] else "torch")
    suits = {
        "kernel": is_short and (window == 3 or (window, *options) == (1, 1, 0)),
        "winograd": winograd.covers(x, conv.weight, (conv.stride,), (conv.padding,) * 2, 1),
    }
    if not any(suits.values()):
        return Plan(shape, "torch")
    if suits["kernel"] and window == 1 and shape[1] <= _MAX_THIN_FILTERS and not AUTOTUNER.fixed():
        # A 1 × 1 layer with few filters, such as a detector's last, also does little but move bytes.
        return Plan(shape, "kernel")
    without = tuple(name for name, is_suitable in suits.items() if not is_suitable)
    return Plan(shape, fastest(AUTOTUNER, x, shape, conv.weight, options=options, without=without, gates=_GATES))


def conv2d(x: Tensor, conv: Conv, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Convolve ``x``, apply the epilogue and add ``residual``. The result has no gradient.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        conv: The layer.
        residual: A tensor of the result's shape, or None.
        out: Where the result goes. It may be a slice of the channels of a contiguous tensor.

    Returns:
        ``out``, or a new tensor if that is None, of shape ``(batch, out_channels, out_height, out_width)``.

    Raises:
        ValueError: If the shapes do not fit together.
    """
    shape, name = planned(_make_plan, x, conv)
    if name == "torch":
        return with_torch(x, conv, residual, out)
    return _IMPLEMENTATIONS[name](x, conv, residual, checked_output("conv2d", x, shape, out, residual))
