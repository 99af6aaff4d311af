"""Layers over an edge list that is padded to one of few lengths.

``mps`` compiles and keeps a graph for each new shape, and the number of edges changes with every batch.
Padding rows take no part in statistics or maxima, and get no gradient.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._rows import launch_strips, strips
from ._runtime.first_use import KernelGate
from ._runtime.launcher import Library
from .matmul import matmul

_LIBRARY = Library.from_files("rows.metal", "padded_edges.metal")
# Rows in one piece of a weight gradient, far below the length at which M1 and M2 go wrong.
_PIECE, _SUM_SPAN = 1024, 128


def capacity(edges: int) -> int:
    """The padded length: one per doubling up to 2^15, then two up to 2^17, then four."""
    whole = max(_PIECE, 1 << (edges - 1).bit_length())
    step = whole if whole <= 2**15 else whole // 4 if whole <= 2**17 else whole // 8
    return -(-edges // step) * step


class PaddedEdges(NamedTuple):
    source: Tensor
    target: Tensor
    segments: Tensor  # the target, or -1 for padding
    real: Tensor  # how many rows are no padding
    fault: Tensor  # 0, or NaN if an index was out of range
    kernel: bool


def _pad(edges: Tensor, loops: int, sources: int, targets: int, kernel: bool) -> PaddedEdges:
    count, length = edges.shape[1], capacity(edges.shape[1] + loops)
    if kernel:
        source, target, segments = edges.new_empty(3, length, dtype=torch.int32)
        fault = edges.new_zeros((), dtype=torch.float32)
        sizes = count, loops, sources, targets, length
        _LIBRARY.launch("pad_edges", edges, source, target, segments, fault, *sizes, threads=length)
    else:
        place = torch.arange(length, device=edges.device)
        start, end = torch.cat([edges, place[: length - count].expand(2, -1)], 1)
        given, in_range = place < count, (start >= 0) & (start < sources) & (end >= 0) & (end < targets)
        real = torch.where(given, in_range & (start != end) if loops else in_range, start < loops)
        fault = torch.where((given & ~in_range).any(), math.nan, 0.0).float()
        choices = ((start, place % sources), (end, place % targets), (end, -1))
        source, target, segments = (torch.where(real, *choice).int() for choice in choices)
    return PaddedEdges(source, target, segments, (segments >= 0).sum(), fault, kernel)


def _column_sums(name: str, x: Tensor, *arguments: object, last: tuple[int, ...] = ()) -> Tensor:
    sums = x.new_empty(strips(x, _SUM_SPAN), 2, x.shape[1])
    launch_strips(_LIBRARY, name, x, *arguments, sums, *last, span=_SUM_SPAN)
    return sums.sum(0)


def statistics(x: Tensor, edges: PaddedEdges) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each column."""
    x = x.detach()
    pivot = x[:_PIECE].mean(0)
    if edges.kernel:
        sums = _column_sums("column_moments", x, edges.segments, pivot)
    else:
        centred = (x - pivot).masked_fill_(edges.segments.unsqueeze(1) < 0, 0)
        sums = torch.stack([centred.sum(0), centred.square_().sum(0)])
    offset, square = sums / edges.real.to(x.dtype)
    return pivot + offset, torch.addcmul(square, offset, offset, value=-1).clamp_(min=0)


def _blocked(y: Tensor, edges: PaddedEdges, relu: bool) -> Tensor:
    padding = edges.segments.unsqueeze(1) < 0
    return padding | (y <= 0) if relu else padding


def _activate(x: Tensor, affine: Tensor, edges: PaddedEdges, relu: bool) -> Tensor:
    if not edges.kernel:
        y = torch.addcmul(affine[2], x - affine[0], affine[1])
        return y.masked_fill_(_blocked(y, edges, relu), 0)
    out = x.new_empty(x.shape)
    launch_strips(_LIBRARY, "norm_relu", x, edges.segments, affine, out, int(relu))
    return out


def _activate_backward(
    x: Tensor, grad: Tensor, affine: Tensor, weights: Tensor, edges: PaddedEdges, relu: bool
) -> tuple[Tensor, Tensor]:
    """Overwrites ``grad``. Also returns the column sums of g and of g (x - mean), which times ``weights``
    are the gradient through the batch's statistics."""
    if edges.kernel:
        sums = _column_sums("norm_relu_sums", x, grad, edges.segments, affine, last=(int(relu),))
        launch_strips(_LIBRARY, "norm_relu_backward", x, grad, edges.segments, affine, sums * weights, grad, int(relu))
        return grad, sums
    centred = x - affine[0]
    grad.masked_fill_(_blocked(torch.addcmul(affine[2], centred, affine[1]), edges, relu), 0)
    sums = torch.stack([grad.sum(0), (grad * centred).sum(0)])
    offset, slope = sums * weights
    grad.sub_(offset).addcmul_(centred, slope, value=-1).mul_(affine[1])
    return grad.masked_fill_(edges.segments.unsqueeze(1) < 0, 0), sums


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    edges = _pad(torch.randint(20, (2, 900), generator=generator).to(device), 20, 30, 20, kernel)
    shapes = (_PIECE, 3), (_PIECE, 3), (3, 3)
    x, grad, affine = (torch.randn(shape, generator=generator, dtype=torch.float32).to(device) for shape in shapes)
    backward = _activate_backward(x, grad, affine, affine[:2] / _PIECE, edges, True)
    return [*edges[:5], *statistics(x, edges), _activate(x, affine, edges, True), *backward]


_GATE = KernelGate("padded edge layers", _probe, tolerance=1e-4)


def pad_edges(edge_index: Tensor, loops: int, sources: int, targets: int, dtype: torch.dtype) -> PaddedEdges:
    """With ``loops``, self-loops of that many nodes replace those in ``edge_index``. The host never waits."""
    return _pad(edge_index.long(), loops, sources, targets, dtype == torch.float32 and _GATE.is_open(edge_index.device))


class Norm(NamedTuple):
    """``(x - mean) * inverse_std * weight + bias``, where the statistics may be those of ``x`` itself."""

    mean: Tensor
    inverse_std: Tensor
    of_batch: bool
    weight: Tensor | None
    bias: Tensor | None


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    pieces = x.shape[0] // _PIECE
    return torch.bmm(grad.reshape(pieces, _PIECE, -1).transpose(1, 2), x.reshape(pieces, _PIECE, -1)).sum(0)


class _Layer(torch.autograd.Function):
    """Saves only its input: the backward pass computes the activation again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        gain, shift, weight, bias, edges, norm, relu = arguments
        affine, activated = None, x
        if norm is not None:
            scale = norm.inverse_std if gain is None else norm.inverse_std * gain
            affine = torch.stack([norm.mean, scale, torch.zeros_like(scale) if shift is None else shift])
            activated = _activate(x, affine, edges, relu)
        ctx.save_for_backward(x, affine, weight)
        ctx.edges, ctx.norm, ctx.relu = edges, norm, relu
        return activated if weight is None else torch.nn.functional.linear(activated, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, weight = ctx.saved_tensors
        edges, norm, relu = ctx.edges, ctx.norm, ctx.relu
        for_x, for_gain, for_shift, for_weight, for_bias = ctx.needs_input_grad[:5]
        results: list[Tensor | None] = [None] * 8
        if for_weight:
            results[3] = _weight_gradient(grad, x if norm is None else _activate(x, affine, edges, relu))
        if for_bias:
            results[4] = grad.sum(0)
        if for_x or for_gain or for_shift:
            grad = grad.clone(memory_format=torch.contiguous_format) if weight is None else matmul(grad, weight)
            if norm is not None:
                share = edges.real.to(x.dtype).reciprocal() * norm.of_batch
                weights = torch.stack([share.expand_as(norm.mean), norm.inverse_std.square() * share])
                grad, sums = _activate_backward(x, grad, affine, weights, edges, relu)
                results[1:3] = sums[1] * norm.inverse_std if for_gain else None, sums[0] if for_shift else None
            results[0] = grad
        return tuple(results)


def layer(
    x: Tensor, edges: PaddedEdges, norm: Norm | None, relu: bool, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """A normalisation, a ReLU and a linear map, in that order. Each may be absent, but not all."""
    if norm is None and relu:
        norm = Norm(x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), False, None, None)
    gain, shift = (None, None) if norm is None else (norm.weight, norm.bias)
    return _Layer.apply(x.contiguous(), gain, shift, weight, bias, edges, norm, relu)
