"""The first layer over padded edges, whose products with the points' features were taken once for each point.

The kernels write the edges' rows in one pass, and read their gradient in one.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._checks import require_shapes, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library
from ..special import matmul
from .padded_edges import PaddedEdges, edge_layer, pad_plain
from .rows import as_vectors, count_strips, launch_strips

_LIBRARY = Library.from_files("points/rows.metal", "points/edge_terms.metal")
# This follows edge_terms.metal.
_MAX_DIMS = 3
# The rows that one thread takes in each pass.
_FORWARD_STRIP_ROWS, _BACKWARD_STRIP_ROWS = 16, 128


def _plain(
    source_terms: Any,
    target_terms: Any,
    offsets: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    edges: PaddedEdges,
) -> Tensor:
    terms = [] if weight is None else [edge_layer(offsets, edges, weight=weight.contiguous())]
    ends = (source_terms, edges.source), (target_terms, edges.target)
    terms += [point_terms.index_select(0, index) for point_terms, index in ends if point_terms is not None]
    total = functools.reduce(torch.add, terms)
    return total if bias is None else total + bias


def _forward(inputs: tuple[Tensor | None, ...], edges: PaddedEdges, columns: int) -> Tensor:
    source_terms, target_terms, _, weight, bias = inputs
    rows, dims = len(edges.source), 0 if weight is None else weight.shape[1]
    out = edges.source.new_empty(rows, columns, dtype=torch.float32)
    tensors = [out if tensor is None else as_vectors(tensor) for tensor in inputs]
    flags = int(source_terms is not None), int(target_terms is not None), dims, int(bias is not None)
    arguments = edges.source, edges.target, *tensors, out, *flags, rows, columns, _FORWARD_STRIP_ROWS
    _LIBRARY.launch("edge_terms", *arguments, threads=rows // _FORWARD_STRIP_ROWS * columns // 4)
    return out


def _backward(grad: Tensor, offsets: Tensor | None, edges: PaddedEdges, sources: int, targets: int) -> list[Tensor]:
    """Return the gradients of that many sources' and targets' terms, of the weight and of the bias."""
    columns, dims = grad.shape[1], 0 if offsets is None else offsets.shape[1]
    ends = grad.new_zeros(sources + targets, columns).split([sources, targets])
    strip_sums = grad.new_empty(count_strips(grad, _BACKWARD_STRIP_ROWS), dims + 1, columns)
    tensors = edges.source, edges.segments, grad if offsets is None else offsets, *ends, strip_sums
    flags = int(sources > 0), int(targets > 0), dims
    arguments = *tensors, *flags
    launch_strips(
        _LIBRARY, "edge_terms_backward", grad, *arguments, strip_rows=_BACKWARD_STRIP_ROWS, columns_per_thread=4
    )
    sums = strip_sums.sum(0)
    return [*ends, sums[:dims].T, sums[dims]]


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both passes with every term, on edges of which some are padding."""
    generator = torch.Generator().manual_seed(0)
    edges = pad_plain(torch.randint(5, (2, 900), generator=generator), 5, 7, 5)
    shapes = (7, 8), (5, 8), (len(edges.source), 3), (8, 3), (8,), (len(edges.source), 8)
    *inputs, grad = (torch.randint(-4, 5, shape, generator=generator).float().to(device) / 4 for shape in shapes)
    if kernel:
        edges = edges._replace(**{name: getattr(edges, name).to(device) for name in ("source", "target", "segments")})
        return [_forward(tuple(inputs), edges, 8), *_backward(grad, inputs[2], edges, 7, 5)]
    grad = grad.masked_fill(edges.is_padding(), 0)
    ends = [grad.new_zeros(size, 8).index_add_(0, end, grad) for size, end in ((7, edges.source), (5, edges.target))]
    return [_plain(*inputs, edges=edges), *ends, grad.T @ inputs[2], grad.sum(0)]


GATE = KernelGate("edge_terms", _probe, tolerance=1e-5)


class _EdgeTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: PaddedEdges, columns: int, *inputs: Tensor | None) -> Tensor:
        save_for_kernels(ctx, *inputs)
        ctx.edges = edges
        return _forward(inputs, edges, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source_terms, target_terms, offsets, weight, _ = inputs = saved_for_kernels(ctx)
        # The kernel's atomic additions have no fixed order.
        if needs_plain_backward(grad) or torch.are_deterministic_algorithms_enabled():
            return None, None, *differentiable_gradients(functools.partial(_plain, edges=ctx.edges), inputs, grad)
        needed = ctx.needs_input_grad[2:]
        sources, targets = len(source_terms) if needed[0] else 0, len(target_terms) if needed[1] else 0
        found: list[Tensor | None] = [*_backward(grad, offsets, ctx.edges, sources, targets)]
        with torch.autocast(grad.device.type, enabled=False):
            found.insert(2, matmul(grad, weight) if needed[2] else None)
        return None, None, *(each if is_needed else None for each, is_needed in zip(found, needed, strict=True))


def edge_terms(
    edges: PaddedEdges,
    source_terms: Tensor | None = None,
    target_terms: Tensor | None = None,
    offsets: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return ``source_terms[edges.source] + target_terms[edges.target] + offsets @ weight.T + bias``, of what is given.

    Args:
        edges: The edges.
        source_terms: A term for each source, of shape (sources, channels). It or ``weight`` must be given.
        target_terms: A term for each target, of shape (targets, channels).
        offsets: A row for each padded edge, of shape (length, dims), which comes with ``weight``.
        weight: Of shape (channels, dims).
        bias: Of shape (channels,).

    Returns:
        A tensor of shape (length, channels), whose padding rows mean nothing and must get no gradient.
    """
    inputs = source_terms, target_terms, offsets, weight, bias
    columns, dims = (source_terms.shape[1], 0) if weight is None else weight.shape  # type: ignore[union-attr]
    require_shapes(
        "The first layer over edges",
        source_terms=(source_terms, (edges.num_sources, columns)),
        target_terms=(target_terms, (edges.num_targets, columns)),
        offsets=(offsets, (len(edges.source), dims)),
    )
    # torch broadcasts a bias of one element, and refuses any other that does not fit.
    fits = (bias is None or bias.shape == (columns,)) and (offsets is None) == (weight is None)
    if (
        fits
        and edges.kernel
        and columns
        and columns % 4 == 0
        and dims <= _MAX_DIMS
        and GATE.is_open(edges.source.device)
    ):
        return _EdgeTerms.apply(edges, columns, *inputs)
    return _plain(*inputs, edges=edges)
