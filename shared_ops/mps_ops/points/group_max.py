"""The end of a dense PointNet++ level: a BatchNorm, a ReLU, and the maximum over groups of equally many edges.

The kernels never store the activations, nor their mostly zero gradient. Besides the pass for the norm's statistics,
they read the input once forwards and once backwards.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._batch_norm import BatchNormState
from .._checks import save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library
from .padded_edges import (
    PaddedEdges,
    differentiable_layer,
    edge_layer,
    norm_coefficients,
    norm_relu,
    norm_relu_backward,
    pad_edges,
)
from .rows import as_vectors

_LIBRARY = Library.from_files("bits.metal", "points/edge_norms.metal", "points/group_max.metal")
# The layers over padded edges take any multiple of this many rows.
_ROW_MULTIPLE = 1024


def group_edges(index: Tensor, cloud_size: int, dtype: torch.dtype) -> PaddedEdges:
    """Return the edges from each group's points to the group, group by group.

    Args:
        index: Indices within each cloud, of shape (clouds, groups, group size).
        cloud_size: The points of a cloud.
        dtype: As for ``pad_edges``, which also says what becomes of an index beyond the last cloud.
    """
    clouds, groups, size = index.shape
    numbers = torch.arange(clouds * groups, device=index.device).view(clouds, groups, 1)
    ends = torch.stack([index + numbers // groups * cloud_size, numbers.expand(-1, -1, size)])
    edges = pad_edges(ends.view(2, -1), 0, clouds * cloud_size, clouds * groups, dtype)
    # The number of these edges does not change from batch to batch, so the least padding will do.
    rows = slice(math.ceil(index.numel() / _ROW_MULTIPLE) * _ROW_MULTIPLE)
    return edges._replace(source=edges.source[rows], target=edges.target[rows], segments=edges.segments[rows])


def _plain_maxima(activations: Tensor, edges: PaddedEdges) -> Tensor:
    return activations[: edges.num_listed].unflatten(0, (edges.num_targets, -1)).max(1).values


def _sizes(x: Tensor, edges: PaddedEdges) -> tuple[int, int, int]:
    """Return the kernels' ``groups``, ``size`` and ``fours``."""
    return edges.num_targets, edges.num_listed // edges.num_targets, x.shape[1] // 4


def _forward(x: Tensor, coefficients: Tensor, edges: PaddedEdges) -> tuple[Tensor, Tensor, Tensor]:
    """Return the kernels' ``out``, ``winners`` and ``standardised``."""
    out = x.new_empty(edges.num_targets, x.shape[1])
    found = out, torch.empty_like(out, dtype=torch.int32), torch.empty_like(out)
    _LIBRARY.launch("group_max", x, coefficients, *found, *_sizes(x, edges), threads=out.numel() // 4)
    return found


def _backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, found: list[Tensor], edges: PaddedEdges, use_batch_stats: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of ``x``, of the norm's bias and of its weight."""
    out, winners, standardised = found
    grad = grad.masked_fill(out == 0, 0)
    sums, grad_x = torch.stack([grad.sum(0), (grad * standardised).sum(0)]), torch.empty_like(x)
    groups, size, fours = _sizes(x, edges)
    scalars = use_batch_stats / edges.num_listed, len(x), groups, size, fours
    threads = math.ceil(len(x) / size) * fours
    _LIBRARY.launch("group_max_backward", x, coefficients, grad, winners, sums, grad_x, *scalars, threads=threads)
    return grad_x, sums[0], sums[1]


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both passes on groups of an odd size, with ties, negative scales and padding."""
    generator = torch.Generator().manual_seed(0)
    edges = group_edges(torch.zeros(2, 50, 7, dtype=torch.int64), 1, torch.float32)
    x, coefficients, grad = (
        torch.randint(-8, 9, shape, generator=generator).float().to(device) / 4
        for shape in ((_ROW_MULTIPLE, 12), (4, 12), (100, 12))
    )
    if kernel:
        found = _forward(x, coefficients, edges)
        return [found[0], *_backward(grad, x, coefficients, list(found), edges, True)]
    activations = norm_relu(x, coefficients, edges, True)
    out, winners = activations[:700].view(100, 7, 12).max(1)
    spread = torch.zeros_like(x).scatter_(0, winners + 7 * torch.arange(100).unsqueeze(1), grad)
    return [out, *norm_relu_backward(x, spread, coefficients, edges, True, True)]


GATE = KernelGate("group_max", _probe, tolerance=1e-5)


class _GroupMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm_bias: Tensor, norm_weight: Tensor, edges: PaddedEdges, norm: BatchNormState
    ) -> Tensor:
        coefficients = norm_coefficients(x, norm, edges)
        found = _forward(x, coefficients, edges)
        save_for_kernels(ctx, x, norm_bias, norm_weight, coefficients, *found)
        ctx.edges, ctx.norm, ctx.relu = edges, norm, True
        return found[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_bias, norm_weight, coefficients, *found = saved_for_kernels(ctx)

        def plain(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
            activations = differentiable_layer(x, bias, weight, None, None, ctx=ctx, coefficients=coefficients)
            return _plain_maxima(activations, ctx.edges)

        if needs_plain_backward(grad):
            return *differentiable_gradients(plain, (x, norm_bias, norm_weight), grad), None, None
        return *_backward(grad, x, coefficients, found, ctx.edges, ctx.norm.use_batch_stats), None, None


def group_max(x: Tensor, edges: PaddedEdges, norm: BatchNormState | None = None) -> Tensor:
    """Apply a BatchNorm and a ReLU to each edge, and return each group's maximum.

    Args:
        x: A row for each padded edge, of shape (length, channels).
        edges: What ``group_edges`` returned.
        norm: The BatchNorm, if there is one.

    Returns:
        The maxima, of shape (groups, channels). Of edges that tie, only one gets the gradient.
    """
    if not (edges.has_kernels_for(x) and GATE.is_open(x.device)):
        return _plain_maxima(edge_layer(x, edges, norm, relu=True), edges)
    norm = norm or BatchNormState.with_defaults(x)
    return _GroupMax.apply(as_vectors(x.contiguous()), norm.bias, norm.weight, edges, norm)
