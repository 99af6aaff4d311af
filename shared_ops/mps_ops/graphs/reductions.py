"""Reduce the rows of a matrix that share an index. The rows with one index are called a segment."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._checks import require_shapes, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, is_traced, needs_plain_backward
from ..points import segment_extreme
from . import reduction_kernels as kernels
from .sorting import from_halves, halves, stable_sort

REDUCTIONS = ("sum", "mean", "max", "min", "mul", "any")


def scatter_integer_extremes(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Compute ``scatter_reduce`` for maxima or minima, which ``mps`` refuses for int64, and on macOS 14 for int32.

    The high halves go first, and then the winners' low halves. Half of an int32 is exact in float32.
    """
    if not (x.is_mps and x.dtype in (torch.int32, torch.int64)):
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)
    if not index.numel():
        return x.clone()
    is_wide, worst = x.dtype == torch.int64, -(2**31) if reduce.endswith("max") else 2**31 - 1
    (own_high, own_low), (high, low) = (
        halves(each) if is_wide else ((each >> 16).float(), (each & 0xFFFF).float())
        for each in (x, source[tuple(map(slice, index.shape))] if source.dim() else source)
    )
    best = scatter_integer_extremes(own_high, dim, index, high, reduce, include_self=include_self)
    own_low, low = own_low.masked_fill(own_high != best, worst), low.masked_fill(high != best.gather(dim, index), worst)
    low = scatter_integer_extremes(own_low, dim, index, low, reduce, include_self=include_self)
    return from_halves(best, low) if is_wide else best.int() * 2**16 + low.int()


def _extremes_of_int32(values: Tensor, index: Tensor, size: int, smallest: bool) -> Tensor:
    if kernels.can_serve(values, size, torch.int32):
        return kernels.integer_extremes(values, index, size, smallest)
    rows, reduce = index.unsqueeze(1).expand_as(values), "amin" if smallest else "amax"
    if values.is_mps or values.shape[1] == 1:
        zeros = values.new_zeros(size, values.shape[1])
        return scatter_integer_extremes(zeros, 0, rows, values, reduce, include_self=False)
    # Starting from one of each segment's own rows spares torch a pass over all values, which would reset the result.
    return _last_rows(values, index, size).scatter_reduce_(0, rows, values, reduce)


def _extremes_of_integers(values: Tensor, index: Tensor, size: int, smallest: bool) -> Tensor:
    """``mps`` cannot scatter the extremes of int64, so their high halves go first, and then the winners' low halves."""
    if not (values.is_mps and values.dtype == torch.int64):
        return _extremes_of_int32(values.int() if values.is_mps else values, index, size, smallest).to(values.dtype)
    high, low = halves(values)
    best_high = _extremes_of_int32(high, index, size, smallest)
    low = low.masked_fill(high != best_high.index_select(0, index), 2**31 - 1 if smallest else -(2**31))
    best = from_halves(best_high, _extremes_of_int32(low, index, size, smallest))
    return best.masked_fill(_counts(index, size) == 0, 0)


def _counts(index: Tensor, size: int) -> Tensor:
    """Return the number of rows in each segment, as int32 of shape (size, 1)."""
    ones = torch.ones_like(index, dtype=torch.int32)
    return ones.new_zeros(size).scatter_add_(0, index, ones).unsqueeze(1)


def _in_a_fixed_order(values: Tensor, index: Tensor, size: int, multiply: bool) -> Tensor:
    """Return sums or products without atomics: sort the rows, and combine those 1, 2, 4 and so on apart."""
    combine, neutral = (torch.mul, 1) if multiply else (torch.add, 0)
    in_order, order = stable_sort(index.int())
    values, distance = values.index_select(0, order), 1
    while distance < len(values):
        is_other_segment = (in_order[distance:] != in_order[:-distance]).unsqueeze(1)
        combined = combine(values[distance:], values[:-distance].masked_fill(is_other_segment, neutral))
        values, distance = torch.cat([values[:distance], combined]), 2 * distance
    # Each segment's last row now holds its result. Row 0 of the padded values serves the empty segments.
    counts = _counts(index, size).view(-1)
    ends = counts.cumsum(0, dtype=torch.int32).masked_fill(counts == 0, 0)
    return torch.cat([values.new_full((1, values.shape[1]), neutral), values]).index_select(0, ends)


def _products_of_the_others(values: Tensor, index: Tensor, pointers: Tensor, order: Tensor) -> Tensor:
    """Return for each value the product of the other values of its segment, which is the product's derivative."""
    is_zero = values == 0
    factors = values.masked_fill(is_zero, 1)
    zeros = kernels.reduce_runs(is_zero.float(), pointers, "sum", order).index_select(0, index)
    products = kernels.reduce_runs(factors, pointers, "mul", order).index_select(0, index)
    return products.div_(factors).masked_fill_(zeros > is_zero, 0)


class _InAFixedOrder(torch.autograd.Function):
    """What ``_in_a_fixed_order`` computes, with kernels that read each row once."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, size: int, multiply: bool) -> Tensor:
        in_order, order = stable_sort(index.int())
        pointers = torch.searchsorted(in_order, torch.arange(size + 1, dtype=torch.int32, device=index.device))
        save_for_kernels(ctx, index, *((values, pointers, order) if multiply else ()))
        return kernels.reduce_runs(values, pointers, "mul" if multiply else "sum", order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        index, *for_products = saved_for_kernels(ctx)
        if not for_products:
            return grad.index_select(0, index), None, None, None
        values, pointers, order = for_products
        if needs_plain_backward(grad):
            plain = functools.partial(_in_a_fixed_order, index=index, size=len(grad), multiply=True)
            return differentiable_gradients(plain, [values], grad)[0], None, None, None
        others = _products_of_the_others(values, index, pointers, order)
        return others.mul_(grad.index_select(0, index)), None, None, None


def _last_rows(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Return each segment's last row. An empty segment gets zeros."""
    if kernels.can_serve(values, size, torch.int32):
        return kernels.last_rows(values, index, size)
    if values.dtype in (torch.int64, torch.float32) and not (values.requires_grad or is_traced()):
        words = values.contiguous().flatten().view(torch.int32).view(len(values), -1)
        if kernels.can_serve(words, size, torch.int32):
            return kernels.last_rows(words, index, size).view(values.dtype)
    numbers = torch.arange(len(index), dtype=torch.int32, device=index.device)
    last = scatter_integer_extremes(numbers.new_full((size,), -1), 0, index, numbers, "amax")
    return values.index_select(0, last.clamp(min=0)).masked_fill_((last < 0).unsqueeze(1), 0)


def reduce_rows(values: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """Reduce each segment of rows to one, with no host wait. The result is differentiable.

    It is the same on every run, except for sums and means of floats on a GPU. Those use torch's atomic additions,
    unless ``torch.use_deterministic_algorithms(True)`` is set.

    Args:
        values: Of shape (rows, columns), and of any real dtype.
        index: Each row's segment, of shape (rows,), from 0 to ``size - 1`` and in any order.
        size: The number of segments.
        reduce: One of ``REDUCTIONS``. "any" takes a segment's last row.

    Returns:
        A matrix of shape (size, columns). An empty segment has ones for "mul", and otherwise zeros.
    """
    require_shapes("A reduction", index=(index, values.shape[:1]))
    index = index.long()
    if 0 in (size, *values.shape):
        # This keeps the result in the graph of ``values``.
        return values.new_full((size, values.shape[1]), int(reduce == "mul")) + (values.sum() * 0).to(values.dtype)
    if reduce in ("max", "min"):
        extremes = segment_extreme if values.is_floating_point() else _extremes_of_integers
        return extremes(values, index, size, reduce == "min")
    if reduce == "any":
        return _last_rows(values, index, size)
    if reduce == "mul" or (values.is_floating_point() and torch.are_deterministic_algorithms_enabled()):
        in_order = _InAFixedOrder.apply if kernels.can_serve(values, size) else _in_a_fixed_order
        total = in_order(values, index, size, reduce == "mul")
    else:
        total = values.new_zeros(size, values.shape[1]).scatter_add_(0, index.unsqueeze(1).expand_as(values), values)
    return total / _counts(index, size).clamp(min=1) if reduce == "mean" else total


def pointers_of_index(index: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """Return each segment's first row and then the end of the last, given each row's segment in rising order."""
    segments = torch.arange(size + 1, dtype=index.dtype, device=index.device)
    return torch.searchsorted(index.contiguous(), segments, out_int32=out_int32)


def index_of_pointers(pointers: Tensor, count: int) -> Tensor:
    """Return the segment of each of ``count`` rows, given each segment's first row and then the end of the last.

    Rows outside all segments get a spare segment after the last. Leading axes of ``pointers`` are kept.
    """
    rows = torch.arange(count, dtype=pointers.dtype, device=pointers.device).expand(*pointers.shape[:-1], count)
    index = torch.searchsorted(pointers.contiguous(), rows.contiguous(), right=True) - 1
    return index.masked_fill(index < 0, pointers.shape[-1] - 1)


class _SumsOfRuns(torch.autograd.Function):
    """The sum or the mean of the rows between each two pointers, by the kernels."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pointers: Tensor, reduce: str) -> Tensor:
        save_for_kernels(ctx, pointers)
        ctx.reduce, ctx.rows = reduce, len(values)
        return kernels.reduce_runs(values, pointers, reduce)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (pointers,) = saved_for_kernels(ctx)
        if not needs_plain_backward(grad):
            return kernels.spread_runs(grad, pointers, ctx.reduce, ctx.rows), None, None
        shares = grad / pointers.diff().clamp(min=1).unsqueeze(1) if ctx.reduce == "mean" else grad
        with_spare_segment = torch.cat([shares, shares.new_zeros(1, shares.shape[1])])
        return with_spare_segment.index_select(0, index_of_pointers(pointers, ctx.rows)), None, None


def reduce_segments(values: Tensor, pointers: Tensor, reduce: str) -> Tensor:
    """Compute ``reduce_rows`` for segments that are runs of rows. With the kernels, sums have a fixed order too.

    Args:
        values: Of shape (rows, columns).
        pointers: Each segment's first row and then the end of the last, rising, of shape (size + 1,).
        reduce: One of ``REDUCTIONS``.
    """
    require_shapes("A reduction", pointers=(pointers, (pointers.numel(),)))
    if reduce in kernels.KERNEL_REDUCTIONS and kernels.can_serve(values, len(pointers) - 1):
        if not (values.requires_grad and torch.is_grad_enabled()):
            return kernels.reduce_runs(values, pointers.long(), reduce)
        if reduce in ("sum", "mean"):
            return _SumsOfRuns.apply(values, pointers.long(), reduce)
    return reduce_rows(values, index_of_pointers(pointers, len(values)), len(pointers), reduce)[:-1]


def winning_rows(values: Tensor, index: Tensor, size: int, *, smallest: bool, last: bool = False) -> Tensor:
    """Return the row of each segment's maximum or minimum, as int64 of shape (size, columns). NaN wins.

    Args:
        values: Of shape (rows, columns).
        index: Each row's segment, of shape (rows,).
        size: The number of segments. An empty one gets the number of rows, or with ``last`` -1.
        smallest: Whether to look for minima.
        last: Whether the last of equal values wins, and not the first.
    """
    require_shapes("A reduction", index=(index, values.shape[:1]))
    values, count = values.detach(), len(values)
    if kernels.can_serve(values, size):
        return kernels.rows_of_extremes(values, index, size, smallest, last).long()
    best = reduce_rows(values, index, size, "min" if smallest else "max")
    wins = (values == best.index_select(0, index)) | values.isnan()
    # A winner's rank is from 1 to the number of rows, and the highest rank is the wanted one.
    numbers = torch.arange(count, dtype=torch.int32, device=values.device).unsqueeze(1)
    rank = reduce_rows((numbers + 1 if last else count - numbers) * wins, index, size, "max")
    return (rank - 1 if last else count - rank).long()
