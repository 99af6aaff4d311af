"""The last layer over padded edges together with the maximum that it feeds, whose backward pass is sparse.

For each target and output channel, only the edge that won the maximum has a gradient. With 32 edges for each target,
31 of 32 products in the layer's usual backward pass are with zero. Here the forward pass stores the winners as bits,
and the backward pass visits only those. The one tensor of the edges' size that it makes is its result.
"""

import math
from typing import Any, NamedTuple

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
    pad_plain,
)
from .rows import as_vectors
from .segment_max import GATE as SEGMENT_MAX_GATE
from .segment_max import extremes_of_keys, plain_maxima_and_gradient, segment_max

_LIBRARY = Library.from_files("bits.metal", "points/edge_norms.metal", "points/edge_max.metal")
# These follow edge_max.metal.
_WORD_BITS, _KEY_ROWS, _SUM_OUTPUTS, _SUM_COLUMNS, _SUM_THREADS = 32, 64, 32, 64, 256
# The rows that a thread takes in the sums, and in the gradient of the input.
_SUM_STRIP_ROWS, _GRADIENT_STRIP_ROWS = 4096, 8
# A product that follows a winner costs several of those in a dense matrix product, so most must be skipped to gain.
_MIN_EDGES_PER_TARGET = 16
# If all edges tie, nothing is skipped. With more products than this, such a launch could meet macOS's watchdog.
_MAX_PRODUCTS = 2**35


class _Winners(NamedTuple):
    """Which edges won each maximum, as the ``wins_by_output`` of edge_max.metal, and how many did."""

    by_output: Tensor
    counts: Tensor


def _maxima_and_winners(messages: Tensor, edges: PaddedEdges, size: int) -> tuple[Tensor, _Winners]:
    rows, outputs = messages.shape
    keys, words = edges.segments.new_zeros(size, outputs), rows // _WORD_BITS
    inputs = messages, edges.segments
    _LIBRARY.launch("edge_max_keys", *inputs, keys, rows, outputs, threads=rows // _KEY_ROWS * outputs // 4)
    out, winners = (
        extremes_of_keys(keys, smallest=False),
        _Winners(keys.new_empty(words, outputs), torch.zeros_like(keys)),
    )
    _LIBRARY.launch("edge_max_winners", *inputs, out, *winners, rows, outputs, threads=words * outputs // 4)
    return out, winners


def _wins_by_row(winners: _Winners) -> Tensor:
    rows, outputs = len(winners.by_output) * _WORD_BITS, winners.by_output.shape[1]
    by_row = winners.by_output.new_empty(rows, 4 * math.ceil(outputs / (4 * _WORD_BITS)))
    _LIBRARY.launch(
        "edge_max_transpose", winners.by_output, by_row, rows, outputs, threads=by_row.numel() // _WORD_BITS
    )
    return by_row


def _sparse_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    coefficients: Tensor,
    winners: _Winners,
    edges: PaddedEdges,
    use_batch_stats: bool,
    relu: bool,
    needs_x: bool = True,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of ``x``, of the norm's bias and weight, and of the linear map's weight and bias."""
    (rows, columns), outputs = x.shape, len(weight)
    strips = math.ceil(rows / _SUM_STRIP_ROWS)
    groups = strips * math.ceil(outputs / _SUM_OUTPUTS) * math.ceil(columns / _SUM_COLUMNS)
    grad_per_winner = grad / winners.counts.clamp(min=1)
    inputs, sizes = (x, edges.segments, coefficients), (int(relu), rows, columns, outputs)

    strip_sums = x.new_empty(strips, 2, outputs, columns)
    arguments = *inputs, winners.by_output, grad_per_winner, strip_sums, *sizes, _SUM_STRIP_ROWS
    _LIBRARY.launch("edge_max_sums", *arguments, threads=groups * _SUM_THREADS, group=_SUM_THREADS)
    totals, (_, scale, shift, inverse_std) = strip_sums.sum(0), coefficients
    # Where the ReLU lets it pass, an activation is scale × (x − mean) + shift.
    grad_weight = torch.addcmul(totals[0] * shift, totals[1], scale)
    norm_grads = (totals * weight).sum(1)
    norm_grads[1] *= inverse_std
    grad_bias = grad.masked_fill(winners.counts == 0, 0).sum(0)

    grad_x = None
    if needs_x:
        grad_x = torch.empty_like(x)
        tensors = (
            *inputs,
            _wins_by_row(winners),
            grad_per_winner,
            as_vectors(weight),
            norm_grads,
            edges.num_replaced,
            grad_x,
        )
        scalars = edges.num_listed, int(use_batch_stats), *sizes, _GRADIENT_STRIP_ROWS
        _LIBRARY.launch("edge_max_backward", *tensors, *scalars, threads=rows // _GRADIENT_STRIP_ROWS * columns // 4)
    return grad_x, norm_grads[0], norm_grads[1], grad_weight, grad_bias


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run the backward pass for messages with many ties, over two strips, with padding and a target without edges."""
    generator, size = torch.Generator().manual_seed(0), 150
    edges = pad_plain(torch.randint(size - 1, (2, 4200), generator=generator), 0, size, size)
    rows = len(edges.segments)
    x, weight, coefficients, grad, messages = (
        torch.randint(-limit, limit + 1, shape, generator=generator).float().to(device) / 4
        for limit, shape in ((4, (rows, 12)), (4, (36, 12)), (4, (4, 12)), (4, (size, 36)), (30, (rows, 36)))
    )
    if kernel:
        edges = edges._replace(segments=edges.segments.to(device), num_replaced=edges.num_replaced.to(device))
        out, winners = _maxima_and_winners(messages, edges, size)
        return [out, *_sparse_backward(grad, x, weight, coefficients, winners, edges, True, True)]  # type: ignore[list-item]
    out, grad_messages = plain_maxima_and_gradient(messages, edges.segments, grad)
    through_norm = norm_relu_backward(x, grad_messages @ weight, coefficients, edges, True, True)
    return [out, *through_norm, grad_messages.T @ norm_relu(x, coefficients, edges, True), grad_messages.sum(0)]


GATE = KernelGate("edge_max", _probe, tolerance=1e-4)


class _EdgeMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_bias: Tensor,  # also in `norm`, but autograd sees only tensors that are arguments
        norm_weight: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        edges: PaddedEdges,
        norm: BatchNormState,
        relu: bool,
        size: int,
    ) -> Tensor:
        coefficients = norm_coefficients(x, norm, edges)
        messages = torch.nn.functional.linear(norm_relu(x, coefficients, edges, relu), weight, bias)
        out, winners = _maxima_and_winners(messages, edges, size)
        save_for_kernels(ctx, x, norm_bias, norm_weight, weight, bias, coefficients, *winners)
        ctx.edges, ctx.norm, ctx.relu = edges, norm, relu
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_bias, norm_weight, weight, bias, coefficients, *winners = saved_for_kernels(ctx)

        def plain(*inputs: Any) -> Tensor:
            messages = differentiable_layer(*inputs, ctx=ctx, coefficients=coefficients)
            return segment_max(messages, ctx.edges.segments, len(grad))

        if needs_plain_backward(grad):
            return *differentiable_gradients(plain, (x, norm_bias, norm_weight, weight, bias), grad), *[None] * 4
        settings = ctx.edges, ctx.norm.use_batch_stats, ctx.relu, ctx.needs_input_grad[0]
        found = _sparse_backward(grad, x, weight, coefficients, _Winners(*winners), *settings)
        needed = ctx.needs_input_grad[: len(found)]
        return *(each if is_needed else None for each, is_needed in zip(found, needed, strict=True)), *[None] * 4


def edge_max(
    x: Tensor,
    edges: PaddedEdges,
    size: int,
    norm: BatchNormState | None = None,
    relu: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute ``segment_max(edge_layer(x, edges, norm, relu, weight, bias), edges.segments, size)``.

    The backward pass is sparse where the kernels serve, the layer has a linear map after a norm or a ReLU, its
    channels on both sides are multiples of 4, and the targets have 16 edges each or more on average.

    Args:
        x: A row for each padded edge, of shape (length, in_channels).
        edges: The edges.
        size: The number of targets.
        norm: The BatchNorm, if there is one.
        relu: Whether there is a ReLU.
        weight: The linear map's weight, of shape (out_channels, in_channels), if there is one.
        bias: Its bias, of shape (out_channels,).

    Returns:
        The maxima, of shape (size, out_channels). A target with no edges gets 0, and ties share the gradient.
    """
    is_sparse = (
        edges.kernel
        and torch.is_grad_enabled()
        and weight is not None
        and (norm is not None or relu)
        and (x.requires_grad or weight.requires_grad)
        and weight.shape[0] % 4 == weight.shape[1] % 4 == 0
        and size == edges.num_targets
        and edges.num_listed >= _MIN_EDGES_PER_TARGET * size
        and 0 < x.numel() * len(weight) <= _MAX_PRODUCTS
        and SEGMENT_MAX_GATE.is_open(x.device)
        and GATE.is_open(x.device)
    )
    if not is_sparse:
        return segment_max(edge_layer(x, edges, norm, relu, weight, bias), edges.segments, size)
    norm = norm or BatchNormState.with_defaults(x)
    return _EdgeMax.apply(as_vectors(x.contiguous()), norm.bias, norm.weight, weight, bias, edges, norm, relu, size)
