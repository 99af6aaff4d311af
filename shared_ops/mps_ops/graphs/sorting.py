"""Sorting that is right on ``mps``, where torch's own ignores strides and gets more than 256 int64 values wrong."""

import torch
from torch import Tensor


def halves(values: Tensor) -> tuple[Tensor, Tensor]:
    """Split int64 values into two int32 tensors. Comparing the first and then the second gives the values' order."""
    return (values >> 32).int(), ((values & 0xFFFFFFFF) - 2**31).int()


def from_halves(high: Tensor, low: Tensor) -> Tensor:
    """Undo ``halves``."""
    return high.long() * 2**32 + (low.long() + 2**31)


def stable_sort(values: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Return the sorted values and their positions, as ``torch.sort(..., stable=True)`` does."""
    if not (values.is_mps and values.dtype == torch.int64):
        return values.contiguous().sort(dim=dim, descending=descending, stable=True)
    high, low = halves(values)
    order = stable_sort(low, dim, descending)[1]
    order = order.gather(dim, stable_sort(high.gather(dim, order), dim, descending)[1])
    return values.gather(dim, order), order


def unique(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct values, and each value's place among them, in the shape of ``values``."""
    in_order, order = stable_sort(values.flatten())
    is_first = torch.ones_like(in_order, dtype=torch.bool)
    is_first[1:] = in_order[1:] != in_order[:-1]
    places = is_first.int().cumsum(0, dtype=torch.int32) - 1
    inverse = torch.empty_like(places).scatter_(0, order, places)
    return in_order.index_select(0, is_first.nonzero().view(-1)), inverse.long().view(values.shape)
