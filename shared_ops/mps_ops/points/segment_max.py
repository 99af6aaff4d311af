"""The maximum, or the minimum, over each segment of a matrix's rows.

A value that equals its segment's maximum is called a winner. The winners of a maximum share its gradient equally.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._checks import require_shapes, same_device, save_for_kernels, saved_for_kernels
from .._registration import is_transformed, registered
from ..runtime import KernelGate, Library
from .rows import fits_one_launch, launch_strips

_LIBRARY = Library.from_files("bits.metal", "points/rows.metal", "points/segment_max.metal")


def _segments(index: Tensor, size: int) -> Tensor:
    """Return each row's segment. Rows whose index is out of range go to a spare segment after the last."""
    return torch.where((index >= 0) & (index < size), index, size).long()


def _extremes_plain(values: Tensor, index: Tensor, size: int, smallest: bool) -> Tensor:
    """Return the maxima or the minima in a way that torch can differentiate by itself."""
    if smallest:
        return -_extremes_plain(-values, index, size, smallest=False)
    segment, zeros = _segments(index, size), values.new_zeros(size + 1, values.shape[1])
    # scatter_reduce can hang on NaN on mps, so NaN is taken out first and put back afterwards.
    is_nan = values.isnan()
    rows, without_nan = segment.unsqueeze(1).expand_as(values), values.masked_fill(is_nan, math.inf)
    # Its gradient counts the initial value as a tie, so that must not be 0.
    out = (zeros - math.inf).scatter_reduce(0, rows, without_nan, "amax", include_self=False)
    is_empty = torch.ones(size + 1, 1, dtype=torch.bool, device=values.device).index_fill(0, segment, False)
    has_nan = zeros.index_add(0, segment, is_nan.to(values.dtype)) > 0
    return out.masked_fill(has_nan, math.nan)[:size].masked_fill(is_empty[:size], 0)


def _empty_winners(values: Tensor, size: int, for_backward: bool) -> tuple[Tensor, Tensor]:
    winners = values.new_empty(values.shape if for_backward else 0, dtype=torch.bool)
    return winners, values.new_empty((size, values.shape[1]) if for_backward else 0, dtype=torch.int32)


def _empty_results(
    values: Tensor, index: Tensor, size: int, smallest: bool, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return values.new_empty(size, values.shape[1]), *_empty_winners(values, size, for_backward)


def segment_keys(values: Tensor, index: Tensor, size: int, smallest: bool) -> Tensor:
    """Return the extremes as the integer keys of segment_max.metal, for an int32 ``index``. It needs the kernels."""
    keys = index.new_zeros(size, values.shape[1])
    launch_strips(_LIBRARY, "segment_max_keys", values, index, keys, size, int(smallest), strip_rows=32)
    return keys


def extremes_of_keys(keys: Tensor, smallest: bool) -> Tensor:
    """Turn such keys into the extremes. An empty segment gets 0."""
    out = torch.empty_like(keys, dtype=torch.float32)
    _LIBRARY.launch("segment_max_values", keys, out, out.numel(), int(smallest), threads=out.numel())
    return out


def _forward(
    values: Tensor, index: Tensor, size: int, smallest: bool, for_backward: bool, kernel: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the maxima and, with ``for_backward``, a mask of the winners and their number for each maximum."""
    winners, winner_counts = _empty_winners(values, size, for_backward)
    if kernel:
        keys = segment_keys(values, index, size, smallest)
        if for_backward:
            outputs = winners, winner_counts.zero_()
            launch_strips(_LIBRARY, "segment_max_winners", values, index, keys, *outputs, size, int(smallest))
        return extremes_of_keys(keys, smallest), winners, winner_counts
    out = _extremes_plain(values, index, size, smallest)
    if for_backward:
        segment, with_spare_segment = _segments(index, size), torch.cat([out, out.new_zeros(1, out.shape[1])])
        winners = ((values == with_spare_segment.index_select(0, segment)) | values.isnan()) & (segment < size)[:, None]
        winner_counts = torch.zeros_like(with_spare_segment).index_add_(0, segment, winners.to(out.dtype))[:size].int()
    return out, winners, winner_counts


def _backward(grad: Tensor, index: Tensor, winners: Tensor, winner_counts: Tensor, kernel: bool) -> Tensor:
    """Return the gradient of the values, given that of the maxima."""
    grad_per_winner = grad / winner_counts.clamp(min=1)
    if not kernel:
        size, columns = grad_per_winner.shape
        with_spare_segment = torch.cat([grad_per_winner, grad_per_winner.new_zeros(1, columns)])
        return with_spare_segment.index_select(0, index.clamp(0, size)).masked_fill_(~winners, 0)
    grad_values = grad.new_empty(winners.shape)
    launch_strips(_LIBRARY, "segment_max_backward", winners, index, grad_per_winner, grad_values, len(grad))
    return grad_values


def plain_maxima_and_gradient(values: Tensor, index: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maxima and the gradient of ``values``, for the first-use checks of kernels that end in a maximum."""
    out, winners, winner_counts = _forward(values, index, len(grad), smallest=False, for_backward=True, kernel=False)
    return out, _backward(grad, index, winners, winner_counts, kernel=False)


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both passes on values with ties, and an unsorted index with left-out rows and empty segments."""
    values = (torch.arange(350, dtype=torch.float32) * 37 % 11 - 7).view(70, 5).to(device)
    index = (torch.arange(70, dtype=torch.int32) // 3 * 5 % 9 - 1).to(device)
    results = []
    for smallest in (False, True):
        out, winners, winner_counts = _forward(values, index, 10, smallest, True, kernel)
        results += [out, _backward(values[:10], index, winners, winner_counts, kernel)]
    return results


GATE = KernelGate("segment_max", _probe, tolerance=1e-6)


def _uses_kernel(by_row: Tensor, size: int, dtype: torch.dtype) -> bool:
    fits = fits_one_launch(max(size, by_row.shape[0]), by_row.shape[1])
    return dtype == torch.float32 and fits and GATE.is_open(by_row.device)


@registered("segment_max", _empty_results)
def _operator(
    values: Tensor, index: Tensor, size: int, smallest: bool, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor]:
    require_shapes("segment_max", index=(index, values.shape[:1]))
    return _forward(values.contiguous(), index, size, smallest, for_backward, _uses_kernel(values, size, values.dtype))


@registered("segment_max_backward", lambda grad, index, winners, _: grad.new_empty(winners.shape))
def _backward_operator(grad: Tensor, index: Tensor, winners: Tensor, winner_counts: Tensor) -> Tensor:
    return _backward(grad, index, winners, winner_counts, _uses_kernel(winners, grad.shape[0], grad.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    """Save a mask of the winners instead of the values, which takes a quarter of the memory."""
    save_for_kernels(ctx, inputs[1], *output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    # With create_graph the plain version serves, because autograd can differentiate it again.
    backward = functools.partial(_backward, kernel=False) if torch.is_grad_enabled() else _backward_operator
    return None if grad is None else backward(grad, *saved_for_kernels(ctx)), None, None, None, None


torch.library.register_autograd("mps_ops::segment_max", _gradients, setup_context=_save)


def segment_extreme(values: Tensor, index: Tensor, size: int, smallest: bool) -> Tensor:
    """Return ``segment_max`` of a floating-point matrix, or with ``smallest`` its minima. Nothing is checked."""
    if values.dtype not in (torch.float32, torch.float64):
        return segment_extreme(values.float(), index, size, smallest).to(values.dtype)
    if is_transformed():
        return _extremes_plain(values, index, size, smallest)
    if index.dtype == torch.int64:
        # Clamping first keeps a huge index from wrapping round into range.
        index = index.clamp(-1, size).int()
    return _operator(values, index, size, smallest, values.requires_grad and torch.is_grad_enabled())[0]


def segment_max(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Return the maximum of each segment of rows.

    NaN counts as the largest value, and ties share the gradient equally. The result is the same on every run, and the
    host never waits.

    Args:
        values: Floating-point values, of shape (rows, ...).
        index: The segment of each row, int32 or int64 of shape (rows,), in any order. A row whose index is outside
            ``range(size)`` is left out.
        size: The number of segments.

    Returns:
        The maxima, of shape (size, ...). A segment with no rows gets 0.

    Raises:
        TypeError: If ``values`` or ``index`` has the wrong dtype.
        ValueError: If there is not one index for each row, ``size`` is negative, or the devices differ.
    """
    same_device("segment_max", values=values, index=index)
    if not values.is_floating_point() or index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"segment_max takes float values and an integer index, not {values.dtype} and {index.dtype}.")
    if values.dim() == 0 or index.shape != values.shape[:1] or size < 0:
        shapes = f"values {tuple(values.shape)}, index {tuple(index.shape)} and size {size}"
        raise ValueError(f"segment_max needs one index per row and a size of 0 or more, but got {shapes}.")
    if values.dim() == 2:
        return segment_extreme(values, index, size, smallest=False)
    matrix = values.reshape(values.shape[0], math.prod(values.shape[1:]))
    return segment_extreme(matrix, index, size, smallest=False).view(size, *values.shape[1:])
