"""Pooling and upsampling, one axis at a time. Along an axis, each output is made of a window of a few inputs.

The windows are worked out on the CPU. All the work on the device is gathers and arithmetic, which every release has.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

import mps_ops
from mps_ops.layer_settings import is_doubling, per_axis, square_pooling

from .dispatcher import Kernel

aten = torch.ops.aten


class Windows(NamedTuple):
    """The windows along one axis.

    Attributes:
        inputs: The inputs that each output reads, of shape (outputs, taps). A short window repeats one of its inputs.
        weight: Their shares of the output, of the same shape. The share of a repeat is zero.
    """

    inputs: Tensor
    weight: Tensor


def _range(length: int) -> Tensor:
    return torch.arange(length, device="cpu")


def _clipped(index: Tensor, is_inside: Tensor, divisor: Tensor | int) -> Windows:
    first_inside = index.gather(1, is_inside.int().argmax(1, keepdim=True))
    return Windows(index.where(is_inside, first_inside), is_inside / divisor)


def _sliding(length: int, count: int, size: int, stride: int, padding: int, dilation: int = 1) -> tuple[Tensor, Tensor]:
    index = _range(count)[:, None] * stride - padding + _range(size) * dilation
    return index, (index >= 0) & (index < length)


def _checked_shape(op: OpOverload, x: Tensor, *args: Any) -> torch.Size:
    """Let torch check a call's arguments, and return the shape of its result."""
    result = op(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args)
    return (result if isinstance(result, Tensor) else result[0]).shape


def _adaptive(sides: Sequence[int], out_sides: Sequence[int]) -> list[Windows]:
    windows = []
    for length, count in zip(sides, out_sides, strict=True):
        outputs = _range(count)[:, None]
        start, end = outputs * length // count, ((outputs + 1) * length + count - 1) // count
        index = start + _range(math.ceil(length / max(count, 1)) + 1)
        windows.append(_clipped(index, index < end, end - start))
    return windows


def _averaging(
    sides: Sequence[int],
    out_sides: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> list[Windows]:
    windows: list[Windows] = []
    for length, count, taps, step, pad in zip(
        sides, out_sides, per_axis(size), per_axis(stride or size), per_axis(padding), strict=True
    ):
        index, is_inside = _sliding(length, count, taps, step, pad)
        counted = (index < length + pad if count_include_pad else is_inside).sum(1, keepdim=True)
        # A divisor of the caller's own is for the whole window, so only the first axis gets it.
        windows.append(_clipped(index, is_inside, counted if divisor is None else 1 if windows else divisor))
    return windows


def _interpolating(along_one_axis: OpOverload, is_linear: bool) -> Callable[..., list[Windows]]:
    """Learn where each output lies by letting torch's 1-D operator upsample the inputs' positions."""

    def windows(sides: Sequence[int], out_sides: Sequence[int], *settings: Any) -> list[Windows]:
        align_corners, scales = settings[:is_linear], [*settings[is_linear:], None, None, None]
        result = []
        for length, count, scale in zip(sides, out_sides, scales, strict=False):
            positions = _range(length).to(torch.float64 if is_linear else torch.float32).view(1, 1, -1)
            position = along_one_axis(positions, [count], *align_corners, scale).view(-1, 1)
            index = position.long() + _range(1 + is_linear)
            weight = (1 - (position - index).abs()) * (index < length)
            result.append(Windows(index.clamp(max=length - 1), weight))
        return result

    return windows


def _on_device(windows: Windows, like: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the flat index, and the weights in a shape that suits a negative axis which is split into two."""
    weight = windows.weight.to(torch.promote_types(like.dtype, torch.float32))
    return windows.inputs.flatten().to(like.device), weight.to(like.device).view(*weight.shape, *[1] * (-1 - axis))


def _mix(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    out = x
    for axis, each in enumerate(windows, -len(windows)):
        index, weight = _on_device(each, x, axis)
        out = out.index_select(axis, index)
        if each.inputs.shape[1] > 1 or not each.weight.eq(1).all():
            # The mask keeps an infinite input from giving NaN where it is repeated.
            out = (out.unflatten(axis, each.inputs.shape) * weight).masked_fill_(weight == 0, 0).sum(axis)
    return out.to(x.dtype)


def _spread(grad: Tensor, windows: Sequence[Windows], shape: Sequence[int]) -> Tensor:
    """Return the gradient of ``_mix`` for an input of this shape."""
    out = grad
    for axis, each in enumerate(windows, -len(windows)):
        index, weight = _on_device(each, grad, axis)
        shares = (out.unsqueeze(axis) * weight).masked_fill_(weight == 0, 0).flatten(axis - 1, axis)
        sides = list(shares.shape)
        sides[axis] = shape[axis]
        out = shares.new_zeros(sides).index_add_(axis, index, shares)
    return out.to(grad.dtype)


def _maxima(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """Return the maxima and their flat positions. With the last axis first, ties are broken as torch breaks them."""
    out, positions, stride = x, None, 1
    for axis in (-1, -2, -3):
        index = windows[axis].inputs.to(x.device)
        out, tap = out.index_select(axis, index.flatten()).unflatten(axis, index.shape).max(axis)
        first_taps = torch.arange(0, index.numel(), index.shape[1], device=x.device).view(-1, *[1] * (-1 - axis))
        chosen = index.flatten()[first_taps + tap]
        positions = chosen if positions is None else positions.gather(axis, chosen) + chosen * stride
        stride *= x.shape[axis]
    assert positions is not None
    return out, positions


def max_pool3d_with_indices(
    op: OpOverload,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    sides = x.shape[-3:], _checked_shape(op, x, size, stride, padding, dilation, ceil_mode)[-3:]
    axes = zip(*sides, per_axis(size), per_axis(stride or size), per_axis(padding), per_axis(dilation), strict=True)
    return _maxima(x, [_clipped(*_sliding(*axis), 1) for axis in axes])


def adaptive_max_pool3d(op: OpOverload, x: Tensor, out_sides: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _maxima(x, _adaptive(x.shape[-3:], _checked_shape(op, x, out_sides)[-3:]))


def max_pool3d_backward(_: OpOverload, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    """The last argument holds the positions of the maxima."""
    flat = grad.new_zeros(x.shape, dtype=torch.float32).flatten(-3)
    return flat.scatter_add_(-1, args[-1].flatten(-3), grad.flatten(-3).float()).view(x.shape).to(grad.dtype)


def max_unpool(_: OpOverload, x: Tensor, positions: Tensor, out_sides: Sequence[int], *__: object) -> Tensor:
    first = -len(out_sides)
    out = x.new_zeros(*x.shape[:first], math.prod(out_sides))
    return out.scatter_(-1, positions.flatten(first), x.flatten(first)).unflatten(-1, out_sides)


def avg_pool3d(op: OpOverload, x: Tensor, *settings: Any) -> Tensor:
    return _mix(x, _averaging(x.shape[-3:], _checked_shape(op, x, *settings)[-3:], *settings))


def avg_pool3d_backward(_: OpOverload, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return _spread(grad, _averaging(x.shape[-3:], grad.shape[-3:], *settings), x.shape)


def is_uneven(x: Tensor, out_sides: Sequence[int]) -> bool:
    return any(min(pair) > 0 and max(pair) % min(pair) for pair in zip(x.shape[-2:], out_sides, strict=False))


def is_uneven_backward(grad: Tensor, x: Tensor) -> bool:
    return is_uneven(x, grad.shape[-2:])


def adaptive_avg_pool(op: OpOverload, x: Tensor, out_sides: Sequence[int]) -> Tensor:
    first = -len(out_sides)
    return _mix(x, _adaptive(x.shape[first:], _checked_shape(op, x, out_sides)[first:]))


def adaptive_avg_pool_backward(op: OpOverload, grad: Tensor, x: Tensor) -> Tensor:
    first = -3 if "3d" in op.name() else -2
    return _spread(grad, _adaptive(x.shape[first:], grad.shape[first:]), x.shape)


_UPSAMPLING = {
    "upsample_trilinear3d": _interpolating(aten.upsample_linear1d.default, is_linear=True),
    "upsample_nearest3d": _interpolating(aten.upsample_nearest1d.default, is_linear=False),
    "_upsample_nearest_exact3d": _interpolating(aten._upsample_nearest_exact1d.default, is_linear=False),
}


def upsample(op: OpOverload, x: Tensor, out_sides: Sequence[int], *settings: Any) -> Tensor:
    _checked_shape(op, x, out_sides, *settings)
    return _mix(x, _UPSAMPLING[op.overloadpacket.__name__](x.shape[2:], out_sides, *settings))


def upsample_backward(
    op: OpOverload, grad: Tensor, out_sides: Sequence[int], shape: Sequence[int], *settings: Any
) -> Tensor:
    windows: Kernel = _UPSAMPLING[op.overloadpacket.__name__.removesuffix("_backward")]
    return _spread(grad, windows(shape[2:], out_sides, *settings), shape)


def decomposed(op: OpOverload, *args: Any) -> Tensor:
    return op.decompose(*args)


def max_pool3d(op: OpOverload, x: Tensor, size: Sequence[int], stride: Sequence[int] = (), *settings: Any) -> Tensor:
    """Use our kernel for cubes without padding, which is what U-Nets have."""
    pooling = square_pooling(3, size, stride, *settings)
    if pooling and x.is_floating_point() and x.dim() == 5 and 0 < pooling[0] <= min(x.shape[2:]):
        return mps_ops.max_pool3d(x, *pooling[:2])
    return op.decompose(x, size, stride, *settings)


def upsample_trilinear3d(
    op: OpOverload, x: Tensor, out_sides: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
) -> Tensor:
    """Use our kernel for a factor of two."""
    is_doubled = is_doubling(out_sides, scales, align_corners, x.shape[2:])
    if is_doubled and x.dim() == 5 and x.is_floating_point() and x.numel():
        return mps_ops.upsample_trilinear3d(x)
    return op.decompose(x, out_sides, align_corners, scales)
