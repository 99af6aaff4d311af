"""A 3 × 3 × 3 convolution by Winograd's method, with our kernels for the transforms around torch's matrix product.

A tile of 4 × 4 × 4 outputs takes 216 products for each pair of channels, where the direct sum takes 1,728. In return
the transformed tiles, which are 3.4 times the size of the input and of the output, are written and read once each. So
it gains most on wide layers and on GPUs with fast memory, and the autotuner decides.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv3d_input, conv3d_weight

from .._broadcast import slices
from .._checks import require_shapes, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..images import filter_transform
from ..runtime import KernelGate, Library, with_commits
from .voxels import MAX_ELEMENTS, probe_values

_LIBRARY = Library.from_files("volumes/voxels.metal", "images/winograd_lines.metal", "volumes/winograd.metal")
# These must match winograd.metal.
_TILE_SIDE, _POINTS, _TILES_PER_GROUP, _THREADS_PER_TILE = 4, 216, 16, 6
# The transformed tiles of a piece of the work have this many elements, or half as many as the input if that is more.
_MIN_PIECE_ELEMENTS = 2**24
# The weights' gradient sums over a piece's tiles, and M1 and M2 chips get a much longer sum wrong.
_MAX_PIECE_TILES = 16_384
# With more channels, the transformed weights alone would take gigabytes.
_MAX_CHANNELS = 1024


class _Tiles:
    """The tiles that cover the output of a convolution, and the launches of the transforms for a range of them."""

    def __init__(self, x: Tensor, filters: int, padding: Sequence[int]) -> None:
        sides = [side + 2 * pad - 2 for side, pad in zip(x.shape[2:], padding, strict=True)]
        self.out_shape = len(x), filters, *sides
        self._counts = [math.ceil(side / _TILE_SIDE) for side in sides]
        self._device, self._total = x.device, len(x) * math.prod(self._counts)
        fitting = max(_MIN_PIECE_ELEMENTS, x.numel() // 2) // (_POINTS * (x.shape[1] + filters))
        self._piece_tiles = min(fitting // _TILES_PER_GROUP * _TILES_PER_GROUP, _MAX_PIECE_TILES)

    def pieces(self) -> Iterator[range]:
        """Yield ranges of tiles whose transforms need little memory, and commit between them."""
        return with_commits((range(self._total)[part] for part in slices(self._total, self._piece_tiles)), self._device)

    def _launch(self, name: str, tensors: Sequence[Tensor], shape: torch.Size, piece: range, *settings: int) -> None:
        group = _TILES_PER_GROUP * _THREADS_PER_TILE
        threads = math.ceil(len(piece) / _TILES_PER_GROUP) * group, shape[1]
        sizes = *shape[1:], *self._counts, piece.start, len(piece)
        _LIBRARY.launch(name, *tensors, *sizes, *settings, threads=threads, group=(group, 1))

    def to_points(self, volumes: Tensor, piece: range, padding: Sequence[int] | None) -> Tensor:
        """Transform the input's tiles, or with no ``padding`` the output's, to the shape ``(216, channels, tiles)``."""
        points = volumes.new_empty(_POINTS, volumes.shape[1], len(piece))
        settings = (0, 0, 0, 1) if padding is None else (*padding, 0)
        self._launch("winograd_to_points", (volumes, points), volumes.shape, piece, *settings)
        return points

    def to_outputs(self, points: Tensor, piece: range, bias: Tensor | None, relu: bool, out: Tensor) -> None:
        """Transform products back, into their tiles of ``out``."""
        tensors = points, points if bias is None else bias, out
        self._launch("winograd_to_outputs", tensors, out.shape, piece, int(bias is not None), int(relu))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], relu: bool = False) -> Tensor:
    filters, channels = len(weight), x.shape[1]
    require_shapes("conv3d", weight=(weight, (filters, channels, 3, 3, 3)), bias=(bias, (filters,)))
    weight_points = (filter_transform(3, x.device) @ weight.reshape(-1, 27).T).view(_POINTS, filters, channels)
    tiles = _Tiles(x, filters, padding)
    out = x.new_empty(tiles.out_shape)
    for piece in tiles.pieces():
        tiles.to_outputs(torch.bmm(weight_points, tiles.to_points(x, piece, padding)), piece, bias, relu, out)
    return out


def _input_gradient(grad: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
    """Convolve the output's gradient with the mirrored filters."""
    return _convolve(grad, weight.flip(2, 3, 4).transpose(0, 1), None, [2 - pad for pad in padding])


def _weight_gradient(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    """Transform the input again, since keeping its transform would take 3.4 times its memory."""
    filters, channels = grad.shape[1], x.shape[1]
    tiles, sums = _Tiles(x, filters, padding), x.new_zeros(_POINTS, filters, channels)
    for piece in tiles.pieces():
        sums += torch.bmm(tiles.to_points(grad, piece, None), tiles.to_points(x, piece, padding).mT)
    return (sums.view(_POINTS, -1).T @ filter_transform(3, x.device)).view(filters, channels, 3, 3, 3)


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Return results and gradients over several threadgroups and partial tiles, from the kernels or from torch."""
    x, weight, bias, padding = probe_values(2, 2, 7, 9, 10), probe_values(3, 2, 3, 3, 3), probe_values(3), (0, 1, 1)
    grad = probe_values(2, 3, 5, 9, 10) / 8
    if not kernel:
        out = functional.conv3d(x, weight, bias, 1, padding).relu()
        return [out, conv3d_input(x.shape, weight, grad, 1, padding), conv3d_weight(x, weight.shape, grad, 1, padding)]
    x, weight, bias, grad = (tensor.to(device) for tensor in (x, weight, bias, grad))
    out = _convolve(x, weight, bias, padding, relu=True)
    return [out, _input_gradient(grad, weight, padding), _weight_gradient(grad, x, padding)]


GATE = KernelGate("winograd", _probe, tolerance=1e-4, floor=30)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
        save_for_kernels(ctx, x, weight, bias)
        ctx.padding = padding
        return _convolve(x, weight, bias, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = saved_for_kernels(ctx)
        if needs_plain_backward(grad):
            plain = functools.partial(functional.conv3d, padding=ctx.padding)
            return *differentiable_gradients(plain, (x, weight, bias), grad), None
        grad, (needs_x, needs_weight, needs_bias, _) = grad.contiguous(), ctx.needs_input_grad
        # Under a caller's autocast, the products would reach the kernels in half precision.
        with torch.autocast(grad.device.type, enabled=False):
            grad_x = _input_gradient(grad, weight, ctx.padding) if needs_x else None
            grad_weight = _weight_gradient(grad, x, ctx.padding) if needs_weight else None
        return grad_x, grad_weight, grad.flatten(2).sum((0, 2)) if needs_bias else None, None


def covers(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], groups: int) -> bool:
    """Return whether ``winograd_conv3d`` takes this float32 layer. It may run the kernels' first-use check."""
    is_usual = weight.shape[1:] == (x.shape[1], 3, 3, 3) and set(stride) == {1} and groups == 1
    has_output = all(pad in (0, 1) and side + 2 * pad >= 3 for side, pad in zip(x.shape[2:], padding, strict=True))
    widest = max(weight.shape[:2])
    fits = min(x.numel(), weight.numel()) > 0 and widest <= _MAX_CHANNELS and x[:, 0].numel() * widest <= MAX_ELEMENTS
    return is_usual and has_output and fits and GATE.is_open(x.device)


def winograd_conv3d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], relu: bool) -> Tensor:
    """Convolve with a stride of 1, for a layer that ``covers`` accepts. A NaN spreads to each tile that reads it.

    Args:
        x: The input, of shape ``(batch, channels, depth, height, width)``.
        weight: The filters, of shape ``(out_channels, channels, 3, 3, 3)``.
        bias: One number for each output channel, or None.
        padding: The zeros added at both ends of each axis, 0 or 1.
        relu: Whether to apply a ReLU. Without gradients, that costs no pass of its own.
    """
    if not torch.is_grad_enabled():
        return _convolve(x.contiguous(), weight, bias, padding, relu)
    out = _Winograd.apply(x.contiguous(), weight, bias, padding)
    return out.relu_() if relu else out
