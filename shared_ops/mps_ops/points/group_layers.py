"""The layers of a dense PointNet++ level: a BatchNorm and a ReLU, and then a linear map or each group's maximum.

Before the maximum, the kernels store neither the activations nor their mostly zero gradient. Besides the pass for the
norm's statistics, they read the input once forwards and once backwards.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._batch_norm import BatchNormState
from .._checks import save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library
from ..special import matmul, without_broadcast
from .groups import ROW_MULTIPLE, Groups, add_gradient_of_repeats, group_edges, group_norm_coefficients
from .padded_edges import differentiable_layer, edge_layer, norm_relu, norm_relu_backward
from .rows import as_vectors

_LIBRARY = Library.from_files("bits.metal", "points/edge_norms.metal", "points/group_layers.metal")
# This follows group_layers.metal.
_PADDING_STRIP_ROWS = 32


def _plain_maxima(activations: Tensor, groups: Groups) -> Tensor:
    return activations[: groups.edges.num_listed].unflatten(0, (-1, groups.size)).max(1).values


def _maxima(x: Tensor, coefficients: Tensor, groups: Groups) -> list[Tensor]:
    """Return the kernels' ``out``, ``winners`` and ``standardised``."""
    out = x.new_empty(groups.edges.num_targets, x.shape[1])
    found = [out, torch.empty_like(out, dtype=torch.int32), torch.empty_like(out)]
    sizes = len(out), x.shape[1] // 4
    _LIBRARY.launch("group_max", x, groups.starts, coefficients, *found, *sizes, threads=math.prod(sizes))
    return found


def _maxima_backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, found: list[Tensor], groups: Groups, use_batch_stats: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of ``x``, of the norm's bias and of its weight."""
    out, winners, standardised = found
    grad = grad.masked_fill(out == 0, 0)
    sums, grad_x = torch.stack([grad.sum(0), (grad * standardised).sum(0)]), torch.empty_like(x)
    tensors, fours = (x, groups.starts, coefficients, grad, winners, sums, grad_x), x.shape[1] // 4
    scalars = use_batch_stats / groups.edges.num_listed, len(x), len(out), fours
    threads = (len(out) + len(x) // _PADDING_STRIP_ROWS) * fours
    _LIBRARY.launch("group_max_backward", *tensors, *scalars, threads=threads)
    return grad_x, sums[0], sums[1]


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both passes on groups of an odd size, with ties, negative scales and padding."""
    generator = torch.Generator().manual_seed(0)
    groups = group_edges(torch.zeros(2, 50, 7, dtype=torch.int64), 1, torch.float32)
    x, coefficients, grad = (
        torch.randint(-8, 9, shape, generator=generator).float().to(device) / 4
        for shape in ((ROW_MULTIPLE, 12), (4, 12), (100, 12))
    )
    if kernel:
        groups = groups._replace(starts=groups.starts.to(device))
        found = _maxima(x, coefficients, groups)
        return [found[0], *_maxima_backward(grad, x, coefficients, found, groups, True)]
    out, winners = norm_relu(x, coefficients, groups.edges, True)[:700].view(100, 7, 12).max(1)
    spread = torch.zeros_like(x).scatter_(0, winners + groups.starts[:-1].unsqueeze(1), grad)
    return [out, *norm_relu_backward(x, spread, coefficients, groups.edges, True, True)]


GATE = KernelGate("group_max", _probe, tolerance=1e-5)


def _differentiable(x: Tensor, *parameters: Any, groups: Groups, norm: BatchNormState, coefficients: Tensor) -> Tensor:
    """Repeat the forward pass with a row for every edge, in a way that autograd can differentiate."""
    rows, edges, length = groups.rows, groups.all_edges, len(x)
    if rows is not None:
        x = x.index_select(0, torch.nn.functional.pad(rows, (0, len(edges.source) - len(rows))))
    settings = SimpleNamespace(edges=edges, norm=norm, relu=True)
    out = differentiable_layer(x, *parameters, ctx=settings, coefficients=coefficients)
    if parameters[2] is None:
        return _plain_maxima(out, groups)
    if rows is None:
        return out
    return out.index_select(0, rows.new_zeros(length).scatter_(0, rows, torch.arange(len(rows), device=x.device)))


class _GroupLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: Groups, norm: BatchNormState, *inputs: Any) -> Tensor:
        # The norm's bias and weight are also in `norm`, but autograd sees only tensors that are arguments.
        x, _, _, weight, bias = inputs
        coefficients = group_norm_coefficients(x, norm, groups)
        is_last = weight is None
        found = _maxima(x, coefficients, groups) if is_last else [norm_relu(x, coefficients, groups.edges, True)]
        save_for_kernels(ctx, *inputs, coefficients, *found)
        ctx.groups, ctx.norm = groups, norm
        return found[0] if is_last else torch.nn.functional.linear(found[0], weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_bias, norm_weight, weight, bias, coefficients, *found = saved_for_kernels(ctx)
        groups, use_batch_stats = ctx.groups, ctx.norm.use_batch_stats
        if needs_plain_backward(grad):
            plain = functools.partial(_differentiable, groups=groups, norm=ctx.norm, coefficients=coefficients)
            return None, None, *differentiable_gradients(plain, (x, norm_bias, norm_weight, weight, bias), grad)
        grad_weight, grad_bias = None, grad.sum(0) if ctx.needs_input_grad[-1] else None
        if weight is None:
            through_norm = _maxima_backward(grad, x, coefficients, found, groups, use_batch_stats)
        else:
            grad = without_broadcast(grad)
            # Under a caller's autocast, the products would reach the kernels in half precision.
            with torch.autocast(grad.device.type, enabled=False):
                if ctx.needs_input_grad[-2]:
                    # Short pieces keep the product clear of the M1 and M2 bug.
                    pieces = [each.unflatten(0, (-1, ROW_MULTIPLE)) for each in (grad, found[0])]
                    grad_weight = torch.bmm(pieces[0].mT, pieces[1]).sum(0)
                grad = matmul(grad, weight)
            through_norm = norm_relu_backward(x, grad, coefficients, groups.edges, use_batch_stats, True)
        if use_batch_stats:
            add_gradient_of_repeats(*through_norm, x, coefficients, groups)
        return None, None, *through_norm, grad_weight, grad_bias


def has_group_kernels(groups: Groups, *channels: int) -> bool:
    """Return whether the kernels serve layers whose inputs have these channels. Only they can do without repeats."""
    return groups.edges.kernel and not any(each % 4 for each in channels) and GATE.is_open(groups.starts.device)


def group_layer(
    x: Tensor, groups: Groups, norm: BatchNormState | None, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Apply a BatchNorm and a ReLU to each edge, and then a linear map or, without one, take each group's maximum.

    Args:
        x: A row for each of ``groups.edges``, of shape (length, in_channels).
        groups: The groups.
        norm: The BatchNorm, if there is one.
        weight: The linear map's weight, of shape (out_channels, in_channels).
        bias: Its bias, of shape (out_channels,).

    Returns:
        A tensor of shape (length, out_channels), or the maxima, of shape (groups, in_channels). Of edges that tie for
        a maximum, only one gets its gradient.
    """
    if has_group_kernels(groups, x.shape[1]):
        norm = norm or BatchNormState.with_defaults(x)
        return _GroupLayer.apply(groups, norm, as_vectors(x.contiguous()), norm.bias, norm.weight, weight, bias)
    if groups.repeats is not None:
        raise ValueError("group_layer: only the kernels can do without repeats. Ask has_group_kernels first.")
    out = edge_layer(x, groups.edges, norm, True, weight, bias)
    return _plain_maxima(out, groups) if weight is None else out
