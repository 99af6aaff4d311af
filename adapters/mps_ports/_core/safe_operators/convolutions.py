"""Cures for convolutions, and for ``grid_sample``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch.nn import functional

from mps_ops.layer_settings import per_axis
from mps_ops.volumes import conv_transpose3d

_UNSAFE_BATCH = 65_536
_BORDER, _BICUBIC = 1, 2

Gradients = tuple[Tensor | None, ...]


def is_strided(x: Tensor, weight: Tensor, *_: object, **__: object) -> bool:
    """Return whether the input is a slice of the channels, or the weight has its channels neither first nor last."""
    if not x.is_contiguous() and x[:1].is_contiguous():
        return True
    return not (weight.is_contiguous() or weight.movedim(1, -1).is_contiguous())


def is_strided_backward(_: Tensor, x: Tensor, weight: Tensor, *__: object) -> bool:
    return is_strided(x, weight)


def is_huge_batch(_: Tensor, x: Tensor, *args: Any) -> bool:
    return args[-1][1] and x.shape[0] >= _UNSAFE_BATCH


def backward_by_halves(op: OpOverload, grad: Tensor, x: Tensor, *args: Any) -> Gradients:
    first, second = (op(*pair, *args) for pair in zip(grad.chunk(2), x.chunk(2), strict=True))
    wanted = args[-1]
    grad_x = torch.cat([first[0], second[0]]) if wanted[0] else None
    return grad_x, *(first[place] + second[place] if wanted[place] else None for place in (1, 2))


def is_transposed_3d(x: Tensor, *args: Any) -> bool:
    return args[5] and x.dim() == 5


def is_transposed_3d_backward(_: Tensor, x: Tensor, *args: Any) -> bool:
    return is_transposed_3d(x, *args)


def is_half_transposed_3d(x: Tensor, *args: Any) -> bool:
    """The first argument is the input, or in the backward pass a gradient. The flag is the first bool in both."""
    return x.dim() == 5 and x.element_size() == 2 and next(value for value in args if isinstance(value, bool))


def _dilated(weight: Tensor, dilation: Sequence[int], extra: Sequence[int]) -> Tensor:
    """Put zeros between the taps, and ``extra`` zeros after the last."""
    sides = [(side - 1) * step + 1 for side, step in zip(weight.shape[2:], dilation, strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *(side + more for side, more in zip(sides, extra, strict=True)))
    spread[..., : sides[0] : dilation[0], : sides[1] : dilation[1], : sides[2] : dilation[2]] = weight
    return spread


def transposed_3d(_: OpOverload, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, output_padding = (per_axis(settings[place]) for place in (0, 1, 2, 4))
    if dilation != (1, 1, 1):
        # Without the dilation, torch would refuse an output padding as large as the stride.
        weight, output_padding = _dilated(weight, dilation, output_padding), (0, 0, 0)
    return conv_transpose3d(x, weight, bias, stride, padding, output_padding, settings[5])


def transposed_3d_backward(op: OpOverload, grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Gradients:
    """These are an ordinary convolution, and its weight's gradient with the input and the output swapped."""
    _bias_shape, stride, padding, dilation, _transposed, _output_padding, groups, wanted = settings
    grad, grad_x, grad_weight = grad.contiguous(), None, None
    sides = zip(grad.shape[2:], weight.shape[2:], per_axis(stride), per_axis(padding), per_axis(dilation), strict=True)
    # With an output padding of a whole stride or more, the ordinary convolution gives more voxels than x has.
    full = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in sides]
    if wanted[0]:
        depth, height, width = x.shape[2:]
        grad_x = functional.conv3d(grad, weight, None, stride, padding, dilation, groups)
        grad_x = grad_x[..., :depth, :height, :width].contiguous()
    if wanted[1]:
        padded = functional.pad(x, [n for axis in (2, 1, 0) for n in (0, full[axis] - x.shape[2 + axis])]).contiguous()
        ordinary = stride, padding, dilation, False, [0, 0, 0], groups
        grad_weight = op(padded, grad, weight, None, *ordinary, [False, True, False])[1]
    return grad_x, grad_weight, grad.sum((0, 2, 3, 4)) if wanted[2] else None


def is_unsupported_sampling(x: Tensor, grid: Tensor, interpolation: int, padding: int, *_: object) -> bool:
    return padding == _BORDER or interpolation == _BICUBIC


def by_decomposition(op: OpOverload, *args: Any) -> Tensor:
    """Use the version in plain torch that torch keeps for its compiler."""
    return get_decompositions([op])[op](*args)
