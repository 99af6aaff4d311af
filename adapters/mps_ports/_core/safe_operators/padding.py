"""Pad volumes with their batch and their channels in one axis, since torch corrupts large tensors of five axes."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch._ops import OpOverload

_UNSAFE_PLANE = 2**16


def has_large_planes(x: Tensor, pad: Sequence[int], *_: object, **__: object) -> bool:
    """torch pads more than three axes by another route, which is right."""
    if x.dim() < 5 or len(pad) > 6 or not x.numel():
        return False
    return math.prod(x.shape[-1 - axis] + max(0, sum(pad[2 * axis : 2 * axis + 2])) for axis in (0, 1)) >= _UNSAFE_PLANE


def has_large_planes_backward(grad: Tensor, x: Tensor, pad: Sequence[int], **_: object) -> bool:
    return has_large_planes(x, pad)


def with_four_axes(op: OpOverload, x: Tensor, *args: object) -> Tensor:
    out = op(*(each.flatten(0, -4) if isinstance(each, Tensor) else each for each in (x, *args)))
    return out.unflatten(0, x.shape[:-3])
