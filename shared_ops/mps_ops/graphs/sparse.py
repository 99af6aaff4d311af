"""Sparse matrices as three dense tensors: each entry's row, its column and its value."""

from typing import Any

import torch
from torch import Tensor

from .._broadcast import slices
from ..runtime import with_commits
from .reductions import index_of_pointers, pointers_of_index, reduce_rows
from .sorting import unique

Entries = tuple[Tensor, Tensor, Tensor]

# The elements of the dense matrix that are gathered at a time, so that a temporary takes 64 MB.
_BLOCK = 2**24


def coalesce(rows: Tensor, columns: Tensor, values: Tensor, width: int) -> Entries:
    """Sort the entries by row and then by column, and add up those in one place. The host waits once."""
    if not len(rows):
        return rows, columns, values
    places, inverse = unique(rows.long() * width + columns)
    sums = values.new_zeros(len(places), *values.shape[1:]).index_add(0, inverse, values)
    # torch 2.7 divides integers in float32 on mps, so the places cannot be taken apart again.
    rows, columns = (rows.new_empty(len(places)).scatter_(0, inverse, each.to(rows.dtype)) for each in (rows, columns))
    return rows, columns, sums


def _blocks(rows: Tensor, dense: Tensor) -> Any:
    return with_commits(slices(len(rows), max(1, _BLOCK // max(1, dense.shape[1]))), dense.device)


class _SumOfProducts(torch.autograd.Function):
    """The ordinary product. Autograd would keep a row of the dense matrix for every entry, and this keeps none."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, columns: Tensor, values: Tensor, dense: Tensor, height: int) -> Tensor:
        ctx.save_for_backward(rows, columns, values, dense)
        out = dense.new_zeros(height, dense.shape[1])
        for block in _blocks(rows, dense):
            terms = dense.index_select(0, columns[block]).mul_(values[block, None])
            if torch.are_deterministic_algorithms_enabled():
                out += reduce_rows(terms, rows[block], height, "sum")
            else:
                out.scatter_add_(0, rows[block, None].expand_as(terms), terms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, values, dense = ctx.saved_tensors
        grad_values = grad_dense = None
        if ctx.needs_input_grad[2]:
            pairs = ((grad[rows[block]], dense[columns[block]]) for block in _blocks(rows, dense))
            grad_values = torch.cat([values[:0], *((left * right).sum(1).to(values.dtype) for left, right in pairs)])
        if ctx.needs_input_grad[3]:
            grad_dense = _SumOfProducts.apply(columns, rows, values, grad, len(dense))
        return None, None, grad_values, grad_dense, None


def sparse_dense_product(entries: Entries, dense: Tensor, height: int, reduce: str = "sum") -> Tensor:
    """Multiply a sparse matrix by a dense one, with no host wait. The result is differentiable.

    Args:
        entries: The sparse matrix: rows, columns and values, each of shape (entries,), in any order.
        dense: Of shape (width, features).
        height: The sparse matrix's number of rows.
        reduce: How a row's terms are combined: "sum", "mean", "max" or "min".

    Returns:
        A matrix of shape (height, features). A row without entries gives zeros.
    """
    rows, columns, values = entries[0].long(), entries[1].long(), entries[2]
    if reduce in ("max", "min"):
        return reduce_rows(dense.index_select(0, columns) * values[:, None], rows, height, reduce)
    total = _SumOfProducts.apply(rows, columns, values, dense, height)
    if reduce == "sum":
        return total
    counts = reduce_rows(torch.ones_like(rows, dtype=torch.int32)[:, None], rows, height, "sum")
    return total / counts.clamp(min=1)


def sparse_sparse_product(left: Entries, right: Entries, right_shape: tuple[int, int]) -> Entries:
    """Multiply two sparse matrices, of which ``right`` is sorted by row. The host waits twice.

    Each entry of ``left`` meets one whole row of ``right``, and all those terms are in memory at once.
    """
    starts = pointers_of_index(right[0].long(), right_shape[0])
    lengths = starts.diff()[left[1]]
    ends = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    of_left = index_of_pointers(ends, int(ends[-1]))
    of_right = (starts[left[1]] - ends[:-1])[of_left] + torch.arange(len(of_left), device=of_left.device)
    return coalesce(left[0][of_left], right[1][of_right], left[2][of_left] * right[2][of_right], right_shape[1])
