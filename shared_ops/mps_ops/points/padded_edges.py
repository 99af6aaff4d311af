"""Layers over an edge list that is padded to one of few lengths.

``mps`` compiles and keeps a graph for each new shape, and the number of edges changes with every batch, so without
padding its memory grows all through training. Padding rows take no part in statistics or maxima, and get no gradient.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch_norm import CUMULATIVE_AVERAGE, BatchNormState
from .._checks import require_shapes, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library
from ..special import matmul, without_broadcast
from .rows import as_vectors, count_strips, launch_strips

_LIBRARY = Library.from_files("points/rows.metal", "points/edge_norms.metal", "points/padded_edges.metal")
# The rows in one piece of a weight gradient, far below the length at which M1 and M2 multiply wrongly.
# Every padded length is a multiple of it.
_PIECE_ROWS = 1024
# The rows that one thread adds up in a sum over a column.
_SUM_STRIP_ROWS = 128


def padded_length(edges: int) -> int:
    """Return the length to which an edge list is padded.

    Args:
        edges: The number of edges.

    Returns:
        A multiple of 1,024. There is one length for each doubling up to 2^15, then two up to 2^17, and then eight.
    """
    power_of_two = max(_PIECE_ROWS, 1 << (edges - 1).bit_length())
    if power_of_two <= 2**15:
        return power_of_two
    step = power_of_two // 4 if power_of_two <= 2**17 else power_of_two // 16
    return math.ceil(edges / step) * step


class PaddedEdges(NamedTuple):
    """An edge list of a padded length: the given edges, then any new self-loops, then padding.

    Attributes:
        source: Each edge's source, int32 of shape (length,). It is a valid index for padding too.
        target: Each edge's target, likewise.
        segments: Each edge's target, or -1 for padding.
        num_listed: The number of given edges and new self-loops.
        num_replaced: How many given self-loops became padding because there are new ones, as a float32 scalar.
        nan_if_out_of_range: A float32 scalar that is NaN if a given index was out of range, and otherwise 0.
        kernel: Whether the layers over these edges use the Metal kernels.
        num_sources: The number of sources.
        num_targets: The number of targets.
    """

    source: Tensor
    target: Tensor
    segments: Tensor
    num_listed: int
    num_replaced: Tensor
    nan_if_out_of_range: Tensor
    kernel: bool
    num_sources: int
    num_targets: int

    def num_real(self, dtype: torch.dtype) -> Tensor:
        """Return the number of edges that are not padding, as a scalar on the device."""
        return self.num_listed - self.num_replaced.to(dtype)

    def has_kernels_for(self, x: Tensor) -> bool:
        """Return whether a norm of ``x`` uses the kernels, which take its columns four at a time."""
        return self.kernel and x.shape[1] % 4 == 0

    def is_padding(self) -> Tensor:
        """Return a mask of the padding rows, of shape (length, 1)."""
        return self.segments.unsqueeze(1) < 0


def _pad_with_kernel(edge_index: Tensor, self_loops: int, num_sources: int, num_targets: int) -> PaddedEdges:
    num_given = edge_index.shape[1]
    length = padded_length(num_given + self_loops)
    source, target, segments = edge_index.new_empty(3, length, dtype=torch.int32).unbind()
    num_replaced, nan_if_out_of_range = edge_index.new_zeros(2, dtype=torch.float32).unbind()
    outputs = source, target, segments, num_replaced, nan_if_out_of_range
    sizes = num_given, self_loops, num_sources, num_targets, length
    _LIBRARY.launch("pad_edges", edge_index, *outputs, *sizes, threads=length)
    counts = num_given + self_loops, num_replaced, nan_if_out_of_range
    return PaddedEdges(source, target, segments, *counts, True, num_sources, num_targets)


def pad_plain(edge_index: Tensor, self_loops: int, num_sources: int, num_targets: int) -> PaddedEdges:
    """Compute ``pad_edges`` in plain torch."""
    num_given = edge_index.shape[1]
    length = padded_length(num_given + self_loops)
    row = torch.arange(length, device=edge_index.device)
    # The rows after the given edges are (0, 0), (1, 1) and so on. The first of them are the new self-loops.
    source, target = torch.cat([edge_index, row[: length - num_given].expand(2, -1)], 1)
    listed = row < num_given + self_loops
    replaced = (row < (num_given if self_loops else 0)) & (source == target)
    in_range = listed & (source >= 0) & (source < num_sources) & (target >= 0) & (target < num_targets)
    spread = row & (2**24 - 1)  # torch 2.7 divides integers in float32 on mps.
    return PaddedEdges(
        source=torch.where(in_range, source, spread % num_sources).int(),
        target=torch.where(in_range, target, spread % num_targets).int(),
        segments=torch.where(in_range & ~replaced, target, -1).int(),
        num_listed=num_given + self_loops,
        num_replaced=replaced.sum().float(),
        nan_if_out_of_range=torch.where((listed & ~in_range).any(), math.nan, 0.0).float(),
        kernel=False,
        num_sources=num_sources,
        num_targets=num_targets,
    )


def _launch_rows(name: str, *arguments: Any, **options: Any) -> None:
    launch_strips(_LIBRARY, name, *arguments, columns_per_thread=4, **options)


def _empty_strip_sums(x: Tensor) -> Tensor:
    """Return room for two sums for each strip and column of ``x``."""
    return x.new_empty(count_strips(x, _SUM_STRIP_ROWS), 2, x.shape[1])


def _coefficients_with_kernels(x: Tensor, norm: BatchNormState, edges: PaddedEdges) -> Tensor:
    moments = x  # a placeholder, which the kernel does not read
    if norm.use_batch_stats:
        strip_sums = _empty_strip_sums(x)
        _launch_rows("column_moments", x, edges.segments, strip_sums, strip_rows=_SUM_STRIP_ROWS)
        moments = strip_sums.sum(0)
    channels = x.shape[1]
    coefficients = x.new_empty(4, channels)
    state = norm.weight, norm.bias, norm.num_batches, norm.running_mean, norm.running_var
    scalars = edges.num_listed, int(norm.use_batch_stats), channels, norm.momentum, norm.eps
    arguments = x, moments, edges.num_replaced, *state, coefficients, *scalars
    _LIBRARY.launch("norm_coefficients", *arguments, threads=channels)
    return coefficients


def norm_coefficients(x: Tensor, norm: BatchNormState, edges: PaddedEdges) -> Tensor:
    """Update the running statistics, and return the rows (mean, scale, shift, inverse_std), of shape (4, channels).

    The normalised value is ``(x - mean) * scale + shift``.
    """
    channels = x.shape[1]
    vectors = {name: (getattr(norm, name), (channels,)) for name in ("weight", "bias", "running_mean", "running_var")}
    require_shapes("A BatchNorm over edges", x=(x, (len(edges.segments), channels)), **vectors)
    if edges.has_kernels_for(x):
        return _coefficients_with_kernels(x, norm, edges)
    mean, variance, rows = norm.running_mean, norm.running_var, edges.num_real(x.dtype)
    if norm.use_batch_stats:
        mean = x.masked_fill(edges.is_padding(), 0).sum(0) / rows
        variance = (x - mean).masked_fill_(edges.is_padding(), 0).square_().sum(0) / rows
    if norm.momentum:
        is_cumulative = norm.momentum == CUMULATIVE_AVERAGE
        share = norm.num_batches.to(x.dtype).reciprocal() if is_cumulative else norm.momentum
        unbiased_variance = variance * (rows / (rows - 1))
        norm.running_mean.add_((mean - norm.running_mean) * share)
        norm.running_var.add_((unbiased_variance - norm.running_var) * share)
    inverse_std = (variance + norm.eps).rsqrt()
    return torch.stack([mean, inverse_std * norm.weight, norm.bias, inverse_std])


def _is_zeroed(normalised: Tensor, edges: PaddedEdges, relu: bool) -> Tensor:
    """Return a mask of the values that do not reach the output: padding, and those that the ReLU stops."""
    if relu:
        return edges.is_padding() | (normalised <= 0)
    return edges.is_padding()


def norm_relu(x: Tensor, coefficients: Tensor, edges: PaddedEdges, relu: bool) -> Tensor:
    """Normalise ``x``, apply the ReLU if there is one, and set the padding rows to 0."""
    if edges.has_kernels_for(x):
        out = x.new_empty(x.shape)
        _launch_rows("norm_relu", x, edges.segments, coefficients, out, int(relu))
        return out
    mean, scale, shift, _ = coefficients
    normalised = torch.addcmul(shift, x - mean, scale)
    return normalised.masked_fill_(_is_zeroed(normalised, edges, relu), 0)


def norm_relu_backward(
    x: Tensor, grad: Tensor, coefficients: Tensor, edges: PaddedEdges, use_batch_stats: bool, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of ``x``, of the norm's bias and of its weight. The first overwrites ``grad``."""
    if edges.has_kernels_for(x):
        inputs = x, grad, edges.segments, coefficients
        strip_sums = _empty_strip_sums(x)
        _launch_rows("norm_relu_sums", *inputs, strip_sums, int(relu), strip_rows=_SUM_STRIP_ROWS)
        sums = strip_sums.sum(0)
        scalars = edges.num_listed, int(use_batch_stats), int(relu)
        _launch_rows("norm_relu_backward", *inputs, sums, edges.num_replaced, grad, *scalars)
        grad_bias, grad_weight = sums.unbind()
        return grad, grad_bias, grad_weight
    mean, scale, shift, inverse_std = coefficients
    grad.masked_fill_(_is_zeroed(torch.addcmul(shift, x - mean, scale), edges, relu), 0)
    standardised = (x - mean).mul_(inverse_std)
    grad_bias, grad_weight = grad.sum(0), (grad * standardised).sum(0)
    if use_batch_stats:
        # Each row also acts on the output through the batch's mean and variance.
        grad.sub_(torch.addcmul(grad_bias, standardised, grad_weight).div_(edges.num_real(x.dtype)))
    return grad.mul_(scale).masked_fill_(edges.is_padding(), 0), grad_bias, grad_weight


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Pad edges with self-loops, and run a training BatchNorm with a ReLU forwards and backwards over them."""
    generator = torch.Generator().manual_seed(0)
    pad = _pad_with_kernel if kernel else pad_plain
    edges = pad(torch.randint(20, (2, 900), generator=generator).to(device), 20, 30, 20)
    shapes = (_PIECE_ROWS, 8), (_PIECE_ROWS, 8), (4, 8)
    x, grad, state = (torch.randn(shape, generator=generator, dtype=torch.float32).to(device) for shape in shapes)
    weight, bias, running_mean, running_var = state
    num_batches = torch.full((), 3, dtype=torch.int64, device=device)
    norm = BatchNormState(weight, bias, running_mean, running_var, num_batches, CUMULATIVE_AVERAGE, 1e-5, True)
    coefficients = norm_coefficients(x, norm, edges)
    out = norm_relu(x, coefficients, edges, relu=True)
    gradients = norm_relu_backward(x, grad, coefficients, edges, use_batch_stats=True, relu=True)
    padded = edges.source, edges.target, edges.segments, edges.num_replaced, edges.nan_if_out_of_range
    return [*padded, state, coefficients, out, *gradients]


GATE = KernelGate("padded edge layers", _probe, tolerance=1e-4)


def pad_edges(
    edge_index: Tensor, self_loops: int, num_sources: int, num_targets: int, dtype: torch.dtype
) -> PaddedEdges:
    """Pad an edge list to ``padded_length``, without making the host wait.

    Args:
        edge_index: The source and the target of each edge, of shape (2, edges).
        self_loops: Give this many of the first nodes a self-loop each. Unless it is 0, given self-loops are dropped.
        num_sources: The number of source nodes.
        num_targets: The number of target nodes.
        dtype: The dtype of the layers that will run over the edges. Only float32 has kernels.

    Returns:
        The padded edges. An edge with an index out of range becomes padding, and sets ``nan_if_out_of_range``.
    """
    require_shapes("pad_edges", edge_index=(edge_index, (2, edge_index.numel() // 2)))
    if min(num_sources, num_targets) < 1:
        raise ValueError(f"pad_edges needs a source and a target, but got {num_sources} and {num_targets}.")
    kernel = dtype == torch.float32 and GATE.is_open(edge_index.device)
    pad = _pad_with_kernel if kernel else pad_plain
    return pad(edge_index.long(), self_loops, num_sources, num_targets)


def _linear_weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return ``grad.T @ x`` as a sum over short pieces, which keeps it clear of the M1 and M2 bug."""
    shape = x.shape[0] // _PIECE_ROWS, _PIECE_ROWS, -1
    return torch.bmm(grad.reshape(shape).transpose(1, 2), x.reshape(shape)).sum(0)


def differentiable_layer(
    x: Tensor,
    norm_bias: Tensor,
    norm_weight: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    ctx: Any,
    coefficients: Tensor | None,
) -> Tensor:
    """Repeat the forward pass of ``_EdgeLayer`` in a way that autograd can differentiate, and update no statistics."""
    if coefficients is not None:
        mean, _, _, inverse_std = coefficients
        if ctx.norm.use_batch_stats:
            padding, rows = ctx.edges.is_padding(), ctx.edges.num_real(x.dtype)
            mean = x.masked_fill(padding, 0).sum(0) / rows
            inverse_std = ((x - mean).masked_fill(padding, 0).square().sum(0) / rows + ctx.norm.eps).rsqrt()
        x = torch.addcmul(norm_bias, x - mean, inverse_std * norm_weight)
        x = x.masked_fill(_is_zeroed(x, ctx.edges, ctx.relu), 0)
    if weight is not None:
        x = matmul(x, weight.T)
    return x if bias is None else x + bias


class _EdgeLayer(torch.autograd.Function):
    """Saves only its input, and computes the activation again in the backward pass, which halves the memory."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_bias: Tensor | None,  # also in `norm`, but autograd sees only tensors that are arguments
        norm_weight: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        edges: PaddedEdges,
        norm: BatchNormState | None,
        relu: bool,
    ) -> Tensor:
        coefficients = None if norm is None else norm_coefficients(x, norm, edges)
        activated = x if coefficients is None else norm_relu(x, coefficients, edges, relu)
        save_for_kernels(ctx, x, norm_bias, norm_weight, weight, bias, coefficients)
        ctx.edges, ctx.norm, ctx.relu = edges, norm, relu
        return activated if weight is None else torch.nn.functional.linear(activated, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_bias, norm_weight, weight, bias, coefficients = saved_for_kernels(ctx)
        if needs_plain_backward(grad):
            plain = functools.partial(differentiable_layer, ctx=ctx, coefficients=coefficients)
            return *differentiable_gradients(plain, (x, norm_bias, norm_weight, weight, bias), grad), None, None, None
        edges, norm, relu = ctx.edges, ctx.norm, ctx.relu
        needs_x, needs_norm_bias, needs_norm_weight, needs_weight, needs_bias = ctx.needs_input_grad[:5]
        grad_x = grad_norm_bias = grad_norm_weight = grad_weight = grad_bias = None
        # Under a caller's autocast, the products would reach the kernels in half precision.
        with torch.autocast(grad.device.type, enabled=False):
            if weight is not None:
                grad = without_broadcast(grad)
            if needs_weight:
                activated = x if norm is None else norm_relu(x, coefficients, edges, relu)
                grad_weight = _linear_weight_gradient(grad, activated)
                del activated  # It must be freed before the next tensor of its size is made.
            if needs_x or needs_norm_bias or needs_norm_weight:
                # Either way this is a fresh tensor, which the norm's backward pass may overwrite.
                grad_x = grad.clone(memory_format=torch.contiguous_format) if weight is None else matmul(grad, weight)
        if needs_bias:
            grad_bias = grad.sum(0)
        if grad_x is not None and norm is not None:
            grad_x, grad_norm_bias, grad_norm_weight = norm_relu_backward(
                x, grad_x, coefficients, edges, norm.use_batch_stats, relu
            )
        return grad_x, grad_norm_bias, grad_norm_weight, grad_weight, grad_bias, None, None, None


def edge_layer(
    x: Tensor,
    edges: PaddedEdges,
    norm: BatchNormState | None = None,
    relu: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Apply a BatchNorm, a ReLU and a linear map to each edge, in that order. Any may be absent, but not all.

    Args:
        x: A row for each padded edge, of shape (length, in_channels).
        edges: The edges, which say what is padding.
        norm: The BatchNorm, whose statistics leave out the padding.
        relu: Whether there is a ReLU.
        weight: The linear map's weight, of shape (out_channels, in_channels).
        bias: Its bias, of shape (out_channels,).

    Returns:
        A tensor of shape (length, out_channels), whose padding rows mean nothing.
    """
    if norm is None and relu:
        norm = BatchNormState.with_defaults(x)
    norm_bias, norm_weight = (None, None) if norm is None else (norm.bias, norm.weight)
    return _EdgeLayer.apply(as_vectors(x.contiguous()), norm_bias, norm_weight, weight, bias, edges, norm, relu)
