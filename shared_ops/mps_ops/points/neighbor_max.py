"""The maximum over each point's neighbours, without a tensor that has a row of features for each edge."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._checks import require_shapes, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library
from .rows import fits_one_launch
from .segment_max import plain_maxima_and_gradient, segment_extreme

_LIBRARY = Library.from_files("bits.metal", "points/neighbor_max.metal")


def _plain(values: Tensor, edges: Tensor, targets: int) -> Tensor:
    return segment_extreme(values.index_select(0, edges[0]), edges[1], targets, smallest=False)


def _forward(values: Tensor, edges: Tensor, targets: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the maxima, and what ``_backward`` needs."""
    starts = torch.searchsorted(edges[1], torch.arange(targets + 1, device=edges.device), out_int32=True)
    out = values.new_empty(targets, values.shape[1])
    buffers = values, edges[0].int(), starts, out, torch.empty_like(out, dtype=torch.int32)
    _LIBRARY.launch("neighbor_max", *buffers, out.numel(), out.shape[1], len(values), threads=out.numel())
    return out, buffers


def _backward(grad: Tensor, values: Tensor, *buffers: Tensor) -> Tensor:
    grad_values = values.new_zeros(values.shape)
    arguments = values, *buffers, grad, grad_values, grad.numel(), grad.shape[1], len(values)
    _LIBRARY.launch("neighbor_max_backward", *arguments, threads=grad.numel())
    return grad_values


class _WithKernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, edges: Tensor, targets: int) -> Tensor:
        out, buffers = _forward(values, edges, targets)
        save_for_kernels(ctx, edges, *buffers)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        edges, values, *buffers = saved_for_kernels(ctx)
        if needs_plain_backward(grad):
            plain = functools.partial(_plain, edges=edges, targets=len(grad))
            return differentiable_gradients(plain, [values], grad)[0], None, None
        return _backward(grad, values, *buffers), None, None


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both passes on values with ties, for targets with several neighbours and with none."""
    values = (torch.arange(350, dtype=torch.float32) * 37 % 11 - 7).view(70, 5).to(device)
    edges, grad = torch.stack([torch.arange(240) * 13 % 70, torch.arange(240) // 8 * 2]).to(device), values[:61]
    if kernel:
        out, buffers = _forward(values, edges, len(grad))
        return [out, _backward(grad, *buffers)]
    out, grad_by_edge = plain_maxima_and_gradient(values[edges[0]], edges[1], grad)
    return [out, torch.zeros_like(values).index_add_(0, edges[0], grad_by_edge)]


GATE = KernelGate("neighbor_max", _probe, tolerance=1e-5)


def neighbor_max(values: Tensor, edges: Tensor, targets: int) -> Tensor:
    """Return ``segment_max(values[edges[0]], edges[1], targets)``, for edges that a search has just returned.

    Args:
        values: A row of floats for each source, of shape (sources, columns).
        edges: The source and the target of each edge, contiguous int64 of shape (2, edges). Unless they are in
            range and sorted by target, the result means nothing.
        targets: The number of targets.

    Returns:
        The differentiable maxima, of shape (targets, columns). A target without a neighbour gets 0.
    """
    require_shapes("neighbor_max", edges=(edges, (2, edges.numel() // 2)))
    fits = fits_one_launch(max(edges.shape[1], len(values), targets), values.shape[1])
    # The kernel adds the gradients up in no fixed order.
    may_serve = fits and values.dtype == torch.float32 and not torch.are_deterministic_algorithms_enabled()
    if may_serve and edges.numel() and values.numel() and GATE.is_open(values.device):
        return _WithKernels.apply(values, edges, targets)
    return _plain(values, edges, targets)
