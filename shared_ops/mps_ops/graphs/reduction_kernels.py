"""Launch the kernels behind ``reductions.py``. Nothing here is differentiable."""

import itertools
import math

import torch
from torch import Tensor

from ..points import count_strips, fits_one_launch, launch_strips, segment_keys
from ..runtime import KernelGate, Library

_LIBRARY = Library.from_files("bits.metal", "points/rows.metal", "graphs/reduction_kernels.metal")
KERNEL_REDUCTIONS = ("sum", "mean", "max", "min", "mul")
_MIN_STRIP_ROWS = 32


def reduce_runs(values: Tensor, pointers: Tensor, reduce: str, order: Tensor | None = None) -> Tensor:
    """Reduce the rows between each two int64 ``pointers``, of ``values`` or else of ``values[order]``."""
    (rows, columns), size = values.shape, len(pointers) - 1
    # This bounds the loops of both kernels by a few times the square root of the rows.
    strip_rows, lanes = max(_MIN_STRIP_ROWS, math.isqrt(rows) // 4), math.ceil(columns / 4)
    values, out = values.contiguous(), values.new_empty(size, columns)
    totals = values.new_empty(count_strips(values, strip_rows), columns)
    buffers = values, pointers if order is None else order, pointers, totals
    options = int(order is not None), KERNEL_REDUCTIONS.index(reduce), size, rows, columns, strip_rows
    _LIBRARY.launch("reduce_strips", *buffers, *options, threads=totals.shape[0] * lanes)
    _LIBRARY.launch("reduce_segments", *buffers, out, *options, threads=size * lanes)
    return out


def spread_runs(grad: Tensor, pointers: Tensor, reduce: str, rows: int) -> Tensor:
    """Return the gradient of the values of a "sum" or a "mean", of shape (rows, columns), given that of its result."""
    grad_values = grad.new_empty(rows, grad.shape[1])
    options = KERNEL_REDUCTIONS.index(reduce), len(grad)
    launch_strips(_LIBRARY, "spread_segments", grad_values, grad, pointers, *options, strip_rows=32)
    return grad_values


def rows_of_extremes(values: Tensor, index: Tensor, size: int, smallest: bool, last: bool) -> Tensor:
    """Return as int32 the first row that holds each extreme, or the number of rows. With ``last``, the last, or -1."""
    index = index.int()
    keys = segment_keys(values, index, size, smallest)
    winners = torch.full_like(keys, -1 if last else len(values))
    launch_strips(_LIBRARY, "winning_rows", values, index, keys, winners, int(smallest), int(last), size, strip_rows=4)
    return winners


def last_rows(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Return each segment's last row of int32 ``values``, or zeros."""
    (rows, columns), stops, out = values.shape, values.new_zeros(size), values.new_empty(size, values.shape[1])
    _LIBRARY.launch("find_last_rows", index, stops, size, rows, threads=rows)
    _LIBRARY.launch("take_last_rows", values, stops, out, size, columns, threads=size * columns)
    return out


def integer_extremes(values: Tensor, index: Tensor, size: int, smallest: bool) -> Tensor:
    """Return each segment's maximum or minimum of int32 ``values``, or zeros."""
    out = last_rows(values, index, size)
    launch_strips(_LIBRARY, "integer_extremes", values, index, out, int(smallest), size, strip_rows=8)
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Reduce segments that are empty, short and longer than two strips, with rows left over at both ends."""
    bounds, order = [2, 2, 9, 64, 70, 260, 295], torch.arange(300) * 7 % 300
    values = 1 + (torch.arange(900, dtype=torch.float32) * 37 % 11 - 5).view(300, 3) / 64
    index, grad = torch.arange(300) % 5, values[:6]
    integers = (64 * values).int() - 64 + torch.arange(300, dtype=torch.int32).unsqueeze(1) % 7
    if kernel:
        values, order, index, grad, integers = (each.to(device) for each in (values, order, index, grad, integers))
        pointers = torch.tensor(bounds, device=device)
        results = [reduce_runs(values, pointers, reduce, order)[1:] for reduce in KERNEL_REDUCTIONS]
        results += [reduce_runs(values, pointers, "sum"), spread_runs(grad, pointers, "mean", 300)]
        results += [
            last_rows(integers, index, 5),
            *(integer_extremes(integers, index, 5, low) for low in (False, True)),
        ]
        return results + [rows_of_extremes(values, index, 5, False, last) for last in (False, True)]
    runs, spread = list(itertools.starmap(slice, itertools.pairwise(bounds))), torch.zeros_like(values)
    for run, share in zip(runs, grad, strict=True):
        spread[run] = share / (run.stop - run.start)
    functions = torch.sum, torch.mean, torch.amax, torch.amin, torch.prod
    results = [torch.stack([function(values[order[run]], 0) for run in runs[1:]]) for function in functions]
    results += [torch.stack([values[run].sum(0) for run in runs]), spread]
    results += [integers[-5:], integers.view(60, 5, 3).amax(0), integers.view(60, 5, 3).amin(0)]
    wins = values.view(60, 5, 3) == values.view(60, 5, 3).amax(0)
    numbers = torch.arange(300, dtype=torch.int32).view(60, 5, 1)
    return [*results, numbers.where(wins, 300).amin(0), numbers.where(wins, -1).amax(0)]


GATE = KernelGate("segment reductions", _probe, tolerance=1e-5)


def can_serve(values: Tensor, size: int, dtype: torch.dtype = torch.float32) -> bool:
    """Return whether the kernels for ``dtype`` can reduce this matrix to ``size`` rows."""
    fits = size > 0 and values.numel() > 0 and fits_one_launch(max(size, len(values)), values.shape[1])
    return fits and values.dtype == dtype and GATE.is_open(values.device)
