"""Cures for masks, sorting, and reductions by index."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mps_ops import graphs
from mps_ops.graphs import from_halves, halves

from .products import reduced_axes

HUGE_MASK = 10**6
# torch sorts this many int64 values correctly.
_SAFE_SORT_LENGTH = 256

Indices = Sequence[Tensor | None]


def _is_huge_mask(index: Tensor | None) -> bool:
    return index is not None and index.numel() >= HUGE_MASK and index.dtype in (torch.bool, torch.uint8)


def has_huge_mask(_: Tensor, indices: Indices, *__: object, **___: object) -> bool:
    return any(map(_is_huge_mask, indices))


def _positions(mask: Tensor) -> Tensor:
    """Return the flat positions of a mask's true elements. torch sees the mask only in pieces that are safe."""
    flat, length = mask.flatten(), HUGE_MASK - 1
    return torch.cat([flat[start : start + length].nonzero()[:, 0] + start for start in range(0, len(flat), length)])


def _without_masks(x: Tensor, indices: Indices) -> list[Tensor | None]:
    """Replace each huge mask by one vector of indices for each of its axes."""
    result: list[Tensor | None] = []
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is None or not _is_huge_mask(index):
            result.append(index)
        elif index.shape != x.shape[axis : axis + index.dim()]:
            raise IndexError(f"The mask's shape {list(index.shape)} does not match {list(x.shape)} at axis {axis}.")
        else:
            flat = _positions(index)
            result += [flat // math.prod(index.shape[i + 1 :]) % length for i, length in enumerate(index.shape)]
        axis += index.dim() if index is not None and is_mask else 1
    return result


def index(op: OpOverload, x: Tensor, indices: Indices) -> Tensor:
    return op(x, _without_masks(x, indices))


def index_put(op: OpOverload, x: Tensor, indices: Indices, values: Any, accumulate: bool = False, *_: bool) -> Tensor:
    """One value under one mask needs no indices, and so no wait for the host."""
    values, mask = torch.as_tensor(values, dtype=x.dtype, device=getattr(values, "device", "cpu")), indices[0]
    is_one_mask = len(indices) == 1 and mask is not None and mask.dtype == torch.bool
    if (
        mask is not None
        and is_one_mask
        and mask.shape == x.shape[: mask.dim()]
        and values.numel() == 1
        and not accumulate
    ):
        mask = mask.to(x.device).view(*mask.shape, *[1] * (x.dim() - mask.dim()))
        # A value on the device would be read by the host in masked_fill_.
        return x.masked_fill_(mask, values.item()) if values.is_cpu else x.copy_(values.reshape(()).where(mask, x))
    return op(x, _without_masks(x, indices), values, accumulate)


def selects_by_huge_mask(x: Tensor, mask: Tensor, **_: object) -> bool:
    """The mask is broadcast to the values, so their number counts too."""
    return max(x.numel(), mask.numel()) >= HUGE_MASK and mask.dtype == torch.bool


def masked_select(_: OpOverload, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[_positions(mask)] if x.numel() else x.new_empty(0)


def is_long_int64_sort(x: Tensor, *, dim: int = -1, **_: object) -> bool:
    return x.dtype == torch.int64 and x.numel() > _SAFE_SORT_LENGTH and x.shape[dim] > _SAFE_SORT_LENGTH


def sort(_: OpOverload, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return graphs.stable_sort(x, dim, descending)


def wants_int64_inverse(x: Tensor, is_sorted: bool = True, return_inverse: bool = False, *_: bool) -> bool:
    """Only values above 2^24 go wrong, but looking for one would cost a wait for the host."""
    return return_inverse and x.dtype == torch.int64


def unique(
    op: OpOverload, x: Tensor, is_sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    values, inverse = graphs.unique(x)
    counts = inverse.new_zeros(len(values) if return_counts else 0, dtype=torch.int32)
    if return_counts:
        counts.scatter_add_(0, inverse.flatten(), counts.new_ones(inverse.numel()))
    return (values, inverse if return_inverse else inverse.new_empty(0), counts.long())[: len(op._schema.returns)]


def is_int64(x: Tensor, *_: object, **__: object) -> bool:
    return x.dtype == torch.int64


def _worst_int32(is_maximum: bool) -> int:
    return -(2**31) if is_maximum else 2**31 - 1


def int64_extreme(op: OpOverload, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """Compare the high halves first, and then the winners' low halves."""
    high, low = halves(x)
    best = op(high, dim, True)
    low = low.masked_fill(high != best, _worst_int32(op is torch.ops.aten.amax.default))
    out = from_halves(best, op(low, dim, True))
    return out if keepdim else out.squeeze(reduced_axes(x, dim))


def scatters_integer_extremes(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: object) -> bool:
    return x.dtype in (torch.int32, torch.int64) and reduce in ("amax", "amin", "max", "min")


def may_scatter_nan(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: object) -> bool:
    """Looking for NaN would cost a wait for the host. The cure marks its own call by the tensor that it passes."""
    return reduce not in ("sum", "mean") and x.is_floating_point() and not hasattr(x, "has_no_nan")


def scatter_without_nan(
    op: OpOverload, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Reduce with 1 in place of NaN, and then put NaN wherever one took part."""
    own_nan, nan = x.isnan(), source.isnan()
    clean = x.masked_fill(own_nan, 1)
    vars(clean)["has_no_nan"] = True
    out = op(clean, dim, index, source.masked_fill(nan, 1), reduce, include_self=include_self)
    return out.masked_fill_(
        op(own_nan.float(), dim, index, nan.float(), "sum", include_self=include_self) > 0, math.nan
    )


def index_reduce(
    _: OpOverload, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return x.scatter_reduce(dim, index.long().reshape(shape).expand_as(source), source, reduce, **options)
