"""Cures for matrix products, and for reductions of very many elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mps_ops.special import UNSAFE_LENGTH, is_broadcast, with_short_sums, without_broadcast

# torch reads past the operands only if both other sides of the product are at least this long.
_UNSAFE_SIDE = 16
_MOST_BATCHES = 65_536
MOST_ELEMENTS = 2**32


def is_long(left: Tensor, right: Tensor, **_: object) -> bool:
    shape = left.shape
    return len(shape) > 1 and shape[-1] >= UNSAFE_LENGTH and min(shape[-2], right.shape[-1]) >= _UNSAFE_SIDE


def adds_long(_: Tensor, left: Tensor, right: Tensor, **__: object) -> bool:
    return is_long(left, right)


def has_broadcast(left: Tensor, right: Tensor, *_: object, **__: object) -> bool:
    return is_broadcast(left) or is_broadcast(right)


def has_broadcast_after_first(_: Tensor, left: Tensor, right: Tensor, **__: object) -> bool:
    return is_broadcast(left) or is_broadcast(right)


def has_broadcast_backward(x: Tensor, grad: Tensor, weight: Tensor, *_: object, **__: object) -> bool:
    return is_broadcast(grad) or has_broadcast(x, weight)


def on_copies(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Copy each operand that is broadcast."""
    return op(*(without_broadcast(each) if isinstance(each, Tensor) else each for each in args), **kwargs)


def is_integer(x: Tensor, *_: object, **__: object) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def product(_: OpOverload, left: Tensor, right: Tensor) -> Tensor:
    """Multiply in pieces. They are summed in float32, as the terms of a product in half precision are."""
    if left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied.")
    if left.dtype in (torch.float16, torch.bfloat16):
        return with_short_sums(left.float(), right.float()).to(left.dtype)
    return with_short_sums(left, right)


def add_product(op: OpOverload, x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Compute ``addmm``, ``baddbmm`` or ``addbmm`` from a plain product. With a ``beta`` of 0, ``x`` is not read."""
    out = left @ right
    if op is torch.ops.aten.addbmm.default:
        out = out.sum(0, dtype=out.dtype)
    if alpha != 1:
        out.mul_(alpha)
    return out if beta == 0 else out.add_(x, alpha=beta)


def is_long_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **_: object) -> bool:
    return weight.numel() >= UNSAFE_LENGTH * _UNSAFE_SIDE and weight.shape[-1] >= UNSAFE_LENGTH


def has_many_batches(x: Tensor, weight: Tensor, bias: Tensor | None = None, **_: object) -> bool:
    return x.dim() == 3 and bias is not None and x.shape[0] > _MOST_BATCHES


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(_: OpOverload, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A Mac has a kernel of its own for ``linear``. This uses ``mm``, which has its own cure."""
    out = (_as_matrix(x) @ weight.t()).view(*x.shape[:-1], *weight.shape[:-1])
    return out if bias is None else out + bias


def is_long_linear_backward(x: Tensor, grad: Tensor, weight: Tensor, *_: object, **__: object) -> bool:
    return weight.dim() == 2 and max(math.prod(x.shape[:-1]), weight.shape[0]) >= UNSAFE_LENGTH


def linear_backward(
    _: OpOverload, x: Tensor, grad: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    rows = _as_matrix(grad)
    grad_x = (rows @ weight).view(x.shape) if wanted[0] else None
    return grad_x, rows.T @ _as_matrix(x) if wanted[1] else None, rows.sum(0) if wanted[2] else None


def is_huge(x: Tensor, *_: object, **__: object) -> bool:
    return x.numel() > MOST_ELEMENTS


def bmm_by_halves(op: OpOverload, left: Tensor, right: Tensor) -> Tensor:
    if len(left) > 1:
        return torch.cat([op(*pair) for pair in zip(left.chunk(2), right.chunk(2), strict=True)])
    return torch.cat([op(rows, right) for rows in left.chunk(2, 1)], 1)


def reduced_axes(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    """Return the axes that a reduction's argument ``dim`` means."""
    return [axis % x.dim() for axis in dim] if dim and x.dim() else list(range(x.dim()))


def reduce_by_halves(
    op: OpOverload, x: Tensor, dim: Sequence[int] | None = (), keepdim: bool = False, **options: Any
) -> Tensor:
    """Compute a sum, a mean or an extreme on each half of the longest axis, and combine the two."""
    axes, longest = reduced_axes(x, dim), x.shape.index(max(x.shape))
    parts = x.chunk(2, longest)
    results = [op(part, axes, True, **options) for part in parts]
    if longest not in axes:
        out = torch.cat(results, longest)
    elif op is torch.ops.aten.mean.dim:
        out = torch.lerp(results[0], results[1], parts[1].numel() / x.numel())
    else:
        out = op(torch.cat(results, longest), [longest], True, **options)
    return out if keepdim else out.squeeze(axes)
