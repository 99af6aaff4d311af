"""GroupNorm and InstanceNorm for inference, with the activation and the shortcut that follow.

It reads its input twice and writes once. torch gives each group to one threadgroup, which leaves most of a GPU idle on
one large volume, and makes a pass of its own for the activation and for the sum.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._checks import require_shapes
from ..runtime import KernelGate, Library
from .epilogue import Epilogue, lanes_for, output_arguments, plain_epilogue
from .kernels import as_buffer, checked_output, has_kernel, probe_tensors

_LIBRARY = Library.from_files("images/epilogue.metal", "images/group_norm.metal")
# This must match group_norm.metal.
_CHUNK = 1024


class GroupNorm(NamedTuple):
    """A norm over groups of channels, and what follows it.

    Attributes:
        groups: Their number. An InstanceNorm has a group for each channel.
        weight: The scale, of shape ``(channels,)``, or None.
        bias: The shift, likewise.
        epilogue: The activation, and the norm's ``eps``. It has no tensors.
        slopes: A PReLU's weight, with one slope or one for each channel. It replaces the slope of a "leaky_relu".
    """

    groups: int
    weight: Tensor | None
    bias: Tensor | None
    epilogue: Epilogue
    slopes: Tensor | None = None


def _plain(x: Tensor, norm: GroupNorm, residual: Tensor | None) -> Tensor:
    x = torch.group_norm(x.contiguous(), norm.groups, norm.weight, norm.bias, norm.epilogue.eps)
    if norm.slopes is None:
        return plain_epilogue(x, norm.epilogue, residual)
    return plain_epilogue(functional.prelu(x, norm.slopes), norm.epilogue._replace(activation="none"), residual)


def _with_kernels(x: Tensor, norm: GroupNorm, residual: Tensor | None, out: Tensor) -> Tensor:
    (samples, channels), area, batch = x.shape[:2], x.shape[2:].numel(), as_buffer(x)
    length, count = channels // norm.groups * area, samples * norm.groups
    chunks = -(-length // _CHUNK)
    partials, statistics = x.new_empty(count, chunks, 2), x.new_empty(count, 2)
    threads = 32 * norm.groups * chunks, samples
    _LIBRARY.launch("group_norm_chunks", *batch, partials, norm.groups, length, chunks, threads=threads, group=(256, 1))
    sizes = count, length, chunks
    _LIBRARY.launch("group_norm_statistics", partials, statistics, *sizes, norm.epilogue.eps, threads=32 * count)
    optional = [
        argument
        for tensor in (norm.weight, norm.bias, norm.slopes)
        for argument in ((statistics, 0) if tensor is None else (tensor, tensor.numel()))
    ]
    arguments = *batch, statistics, *optional, *norm.epilogue.activation_arguments(), *output_arguments(residual, out)
    lanes = lanes_for(area)
    _LIBRARY.launch(
        "group_norm",
        *(*arguments, samples, channels, channels // norm.groups, area, lanes),
        threads=samples * channels * lanes,
    )
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover a short last chunk, more chunks than lanes, and slices of the channels."""
    draw, results = probe_tensors(torch.float32, device, kernel), []
    for sides, norm in (
        ((7, 19), GroupNorm(4, None, None, Epilogue("leaky_relu", eps=0.1), draw(4))),
        ((130, 131), GroupNorm(2, draw(4), draw(4), Epilogue("silu", eps=0.1, final_relu=True))),
    ):
        x, residual, out = (draw(2, 5, *sides) + 1)[:, 1:], draw(2, 4, *sides), draw(2, 5, *sides)[:, 1:]
        results.append(_with_kernels(x, norm, residual, out) if kernel else _plain(x, norm, residual))
    return results


GATES = {torch.float32: KernelGate("group_norm", _probe, tolerance=2e-5)}


def group_norm(x: Tensor, norm: GroupNorm, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Normalise each group of each sample, apply the activation and add ``residual``. The result has no gradient.

    Args:
        x: The input, of shape ``(batch, channels, *spatial)``.
        norm: The layers.
        residual: A tensor of the same shape, or None.
        out: Where the result goes. It may be ``x`` itself, or a slice of the channels of a contiguous tensor.

    Raises:
        ValueError: If the shapes do not fit together.
    """
    channels, slopes = x.shape[1], norm.slopes
    if norm.groups < 1 or channels % norm.groups or (slopes is not None and slopes.numel() not in (1, channels)):
        raise ValueError(f"group_norm: {channels} channels do not suit {norm.groups} groups, or the PReLU's slopes.")
    require_shapes("group_norm", weight=(norm.weight, (channels,)), bias=(norm.bias, (channels,)))
    out = checked_output("group_norm", x, x.shape, out, residual)
    if has_kernel(GATES, x, residual, out):
        return _with_kernels(x, norm, residual, out)
    with torch.no_grad():
        return out.copy_(_plain(x, norm, residual))
