"""A 3-D convolution by torch's own operator, by Winograd's method, by a direct sum or as a 2-D one: the fastest.

``mps`` is reported to run a 2-D convolution far faster than a 3-D one.
Each output plane depends on a few neighbouring slices of the input, one for each "tap" of the weight along the
depth. Those slices are stacked as the channels of one image, and the images of all planes form one batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._registration import registered
from ..images import Epilogue, checked_output, finish_sums, winograd
from ..runtime import Autotuner, KernelGate, Library, commit
from . import direct_conv3d
from .voxels import MAX_ELEMENTS, probe_values

# One number each for the depth, the height and the width.
Triple = tuple[int, ...]

_LIBRARY = Library.from_files("volumes/voxels.metal", "volumes/conv3d.metal")
# From this batch size on, mps gets a weight's gradient wrong: https://github.com/pytorch/pytorch/issues/96225
# Some releases also refuse images with a side this long.
UNSAFE_CONV2D_SIZE = 65_536
# Without gradients, a stack with more elements than this is built and convolved in pieces.
_MAX_WHOLE_STACK = 2**22


class StackLayout(NamedTuple):
    """Which slices to stack: tap ``t`` of plane ``p`` is the volume's slice ``p * stride + t + offset``."""

    planes: int
    taps: int
    stride: int
    offset: int


def _plain_stack(x: Tensor, layout: StackLayout) -> Tensor:
    """Turn ``(batch, channels, depth, height, width)`` into ``(batch * planes, channels * taps, height, width)``."""
    span = (layout.planes - 1) * layout.stride + 1
    overhang = layout.offset + span + layout.taps - 1 - x.shape[2]
    margin = max(0, -layout.offset, overhang)
    zeros = x.new_zeros(*x.shape[:2], margin, *x.shape[3:])
    padded = torch.cat([zeros, x, zeros], 2)
    slices = padded.transpose(1, 2)[:, margin + layout.offset :]
    taps = [slices[:, tap : tap + span : layout.stride] for tap in range(layout.taps)]
    return torch.stack(taps, 3).flatten(2, 3).flatten(0, 1).contiguous()


def _kernel_sizes(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the channels, the depth and the area of a slice, as the kernels take them."""
    _, channels, depth, height, width = shape
    return channels, depth, height * width


def _empty_stack(x: Tensor, layout: Sequence[int]) -> Tensor:
    planes, taps, *_ = layout
    return x.new_empty(x.shape[0] * planes, x.shape[1] * taps, *x.shape[3:])


@registered("conv3d_stack", _empty_stack)
def _forward(x: Tensor, layout: Sequence[int]) -> Tensor:
    stack = _empty_stack(x, layout)
    count = stack.numel() // StackLayout(*layout).taps
    _LIBRARY.launch("conv3d_stack", x, stack, count, *_kernel_sizes(x.shape), *layout, threads=count)
    return stack


@registered("conv3d_stack_backward", lambda grad_stack, shape, _: grad_stack.new_empty(shape))
def _backward(grad_stack: Tensor, shape: Sequence[int], layout: Sequence[int]) -> Tensor:
    grad_x, count = grad_stack.new_empty(shape), math.prod(shape)
    _LIBRARY.launch("conv3d_stack_backward", grad_stack, grad_x, count, *_kernel_sizes(shape), *layout, threads=count)
    return grad_x


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Return stacks and their gradients for the first-use check, from the kernels or from the plain version."""
    x, results = probe_values(2, 3, 5, 2, 3), []
    for layout in (StackLayout(5, 3, 1, -1), StackLayout(3, 3, 2, -1)):
        grad_stack = probe_values(2 * layout.planes, 9, 2, 3)
        if kernel:
            results += [_forward(x.to(device), layout), _backward(grad_stack.to(device), x.shape, layout)]
        else:
            # Stacking the voxels' numbers, counted from 1, shows where each entry came from. Padding gives 0.
            sources = _plain_stack(torch.arange(1, x.numel() + 1).view_as(x), layout).flatten()
            grad_x = x.new_zeros(x.numel() + 1).index_add_(0, sources, grad_stack.flatten())
            results += [_plain_stack(x, layout), grad_x[1:].view_as(x)]
    return results


GATE = KernelGate("conv3d", _probe)


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.layout = inputs[0].shape, inputs[-1]


# Stacking is linear, so each pass is the other's derivative.
torch.library.register_autograd(
    "mps_ops::conv3d_stack", lambda ctx, grad: (_backward(grad, ctx.shape, ctx.layout), None), setup_context=_save_sizes
)
torch.library.register_autograd(
    "mps_ops::conv3d_stack_backward",
    lambda ctx, grad: (_forward(grad, ctx.layout), None, None),
    setup_context=_save_sizes,
)


def stack_slices(x: Tensor, layout: StackLayout) -> Tensor:
    """Lay volumes out as the images of a 2-D convolution.

    Args:
        x: A contiguous tensor of shape ``(batch, channels, depth, height, width)``.
        layout: The slices to stack. Those outside the volume are zero.

    Returns:
        A contiguous tensor of shape ``(batch * planes, channels * taps, height, width)``.
    """
    stack_elements = x.numel() // x.shape[2] * layout.planes * layout.taps
    kernel_fits = x.dtype == torch.float32 and 0 < max(x.numel(), stack_elements) <= MAX_ELEMENTS
    return _forward(x, list(layout)) if kernel_fits and GATE.is_open(x.device) else _plain_stack(x, layout)


def _torch(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int) -> Tensor:
    return functional.conv3d(x, weight, bias, stride, padding, 1, groups)


def _as_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int) -> Tensor:
    batch, _, depth, height, _ = x.shape
    taps, weight_2d = weight.shape[2], weight.flatten(1, 2).contiguous()
    is_pointwise = weight.shape[2:] == stride == (1, 1, 1) and not any(padding)
    if is_pointwise and depth * height < UNSAFE_CONV2D_SIZE:
        # No voxel needs its neighbours, so each volume can be treated as one tall image.
        return functional.conv2d(x.flatten(2, 3), weight_2d, bias, groups=groups).unflatten(2, (depth, height))
    planes = (depth + 2 * padding[0] - taps) // stride[0] + 1

    def convolve(first_plane: int, count: int) -> Tensor:
        images = stack_slices(x, StackLayout(count, taps, stride[0], first_plane * stride[0] - padding[0]))
        out = functional.conv2d(images, weight_2d, bias, stride[1:], padding[1:], 1, groups)
        return out.unflatten(0, (batch, count)).transpose(1, 2)

    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if needs_grad or x.numel() * taps <= _MAX_WHOLE_STACK:
        return convolve(0, planes).contiguous()
    # Each piece's stack is half the size of x, so this needs no more memory than torch's own convolution.
    planes_per_piece = math.ceil(planes / (2 * taps))
    first_piece = convolve(0, planes_per_piece)
    out = first_piece.new_empty(*first_piece.shape[:2], planes, *first_piece.shape[3:])
    out[:, :, :planes_per_piece] = first_piece
    del first_piece
    for start in range(planes_per_piece, planes, planes_per_piece):
        commit(x.device)
        stop = min(start + planes_per_piece, planes)
        out[:, :, start:stop] = convolve(start, stop - start)
    return out


def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int) -> Tensor:
    return winograd.winograd_conv(x, weight, bias, padding)


def _direct(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int) -> Tensor:
    out = x.new_empty(direct_conv3d.output_shape(x, weight, stride, padding))
    return direct_conv3d.convolve(x, weight, stride, padding, Epilogue.of_bias(bias), None, out)


# cuDNN rounds the operands to 10 bits by default.
AUTOTUNER = Autotuner(
    "conv3d",
    {"torch": _torch, "conv2d": _as_conv2d, "winograd": _winograd, "direct": _direct},
    tolerance=1e-4,
    cuda_tolerance=5e-3,
    save_choices=True,
)
_GATES = {"winograd": winograd.GATES[3], "direct": direct_conv3d.GATE}


def _fastest(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int) -> str:
    """Return the name of the implementation for a call on a GPU."""
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
    if not (is_float32 and x.dim() == weight.dim() == 5) or (bias is not None and bias.shape != weight.shape[:1]):
        return "torch"
    batch, channels, depth, _, _ = x.shape
    out_channels, channels_per_group, taps, *window = weight.shape
    # Shapes that do not match go to torch, whose errors describe them.
    shapes_match = channels == channels_per_group * groups and depth + 2 * padding[0] >= taps > 2 * padding[0] >= 0
    stack_is_safe = batch * depth < UNSAFE_CONV2D_SIZE and 0 < x.numel() * taps <= MAX_ELEMENTS
    if not (shapes_match and stack_is_safe):
        return "torch"
    options = stride, padding, groups
    is_wide = AUTOTUNER.fixed() or min(channels, out_channels) >= winograd.MIN_CHANNELS
    suits = {
        "winograd": is_wide and winograd.covers(x, weight, *options),
        "direct": not torch.is_grad_enabled() and direct_conv3d.covers(x, weight, *options),
    }
    without = tuple(name for name, is_suitable in suits.items() if not is_suitable)
    growth, min_length = out_channels / channels, max(taps, *window)
    return AUTOTUNER.pick(
        x, weight, bias, options=options, growth=growth, min_length=min_length, without=without, gates=_GATES
    )


def conv3d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int) -> Tensor:
    """Compute torch's ``conv3d`` with whichever implementation is fastest on this GPU.

    Args:
        x: The input, of shape ``(batch, channels, depth, height, width)``.
        weight: The filters, of shape ``(out_channels, channels / groups, taps, filter_height, filter_width)``.
        bias: One number for each output channel, or None.
        stride: The step along the depth, the height and the width.
        padding: The zeros added at both ends of each of those axes.
        groups: The number of groups of channels that are convolved separately.

    Returns:
        A tensor of shape ``(batch, out_channels, out_depth, out_height, out_width)``.
    """
    options, name = (stride, padding, groups), "torch"
    if not x.is_cpu:
        x = x.contiguous()  # mps gets a slice of the channels wrong: https://github.com/pytorch/pytorch/issues/169342
        name = _fastest(x, weight, bias, *options)
    return AUTOTUNER.implementations[name](x, weight, bias, *options)


@torch.no_grad()
def conv3d_with_epilogue(
    x: Tensor,
    weight: Tensor,
    stride: Triple,
    padding: Triple,
    groups: int,
    epilogue: Epilogue,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute ``conv3d`` for inference. The last three arguments are as for ``conv2d``, and the rest as above."""
    name = "torch" if x.is_cpu else _fastest(x, weight, None, stride, padding, groups)
    if name not in ("winograd", "direct"):
        sums = AUTOTUNER.implementations[name](x.contiguous(), weight.contiguous(), None, stride, padding, groups)
        return finish_sums(sums, epilogue, residual, out)
    out = checked_output("conv3d", x, direct_conv3d.output_shape(x, weight, stride, padding), out, residual)
    if name == "direct":
        return direct_conv3d.convolve(x, weight, stride, padding, epilogue, residual, out)
    return winograd.convolve(x, weight, padding, epilogue, residual, out)
