"""A 3 × 3 convolution for inference by Winograd's method, with our transforms around torch's matrix product.

A tile of 4 × 4 outputs takes 36 products for each pair of channels, where the direct sum takes 144. In return the
transformed tiles, which are 2.25 times the size of the input and of the output, are written and read once each.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from .._broadcast import slices
from ..runtime import KernelGate, Library
from .epilogue import Epilogue, output_arguments, plain_epilogue, probe_norm
from .kernels import as_buffer, probe_tensors

_LIBRARY = Library.from_files(*(f"images/{name}.metal" for name in ("epilogue", "winograd_lines", "winograd_conv2d")))
# These must match winograd_lines.metal. Points this close to 1 keep the transforms' rounding errors small.
_FINITE_POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)
_TILE_SIDE, _POINTS = 4, 36
# The transformed tiles of one launch have at most this many elements. A larger batch is taken in pieces.
_MAX_PIECE_ELEMENTS = 2**26
# With more channels, transforming the weights at each call would cost more than the method saves.
_MAX_CHANNELS = 1024


@functools.cache
def filter_transform(axes: int, device: torch.device) -> Tensor:
    """Return the matrix of shape ``(6 ** axes, 3 ** axes)`` that takes a filter to the points."""
    rows = [
        [point**power / math.prod(point - other for other in _FINITE_POINTS if other != point) for power in range(3)]
        for point in _FINITE_POINTS
    ]
    with torch.inference_mode(False):
        line = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
        return functools.reduce(torch.kron, [line] * axes).float().to(device)


def _tiles_per_sample(x: Tensor) -> int:
    return math.ceil(x.shape[2] / _TILE_SIDE) * math.ceil(x.shape[3] / _TILE_SIDE)


def _samples_per_piece(x: Tensor, weight: Tensor) -> int:
    return _MAX_PIECE_ELEMENTS // (_POINTS * max(weight.shape[:2]) * _tiles_per_sample(x))


def convolve(x: Tensor, weight: Tensor, epilogue: Epilogue, residual: Tensor | None, out: Tensor) -> Tensor:
    """Compute ``conv2d`` into ``out``, with a stride and a padding of 1. A NaN spreads to each tile that reads it."""
    (filters, channels), sides = weight.shape[:2], x.shape[2:]
    weight_points = filter_transform(2, x.device) @ weight.detach().reshape(-1, 9).T
    for piece in slices(len(x), _samples_per_piece(x, weight)):
        tiles = len(x[piece]) * _tiles_per_sample(x)
        points = x.new_empty(_POINTS, channels, tiles)
        arguments = *as_buffer(x[piece]), points, channels, *sides, tiles
        _LIBRARY.launch("winograd2d_to_points", *arguments, threads=channels * tiles)
        points = torch.bmm(weight_points.view(_POINTS, filters, channels), points)
        outputs = output_arguments(None if residual is None else residual[piece], out[piece])
        arguments = points, *epilogue.kernel_arguments(points), *outputs, filters, *sides, tiles
        _LIBRARY.launch("winograd2d_to_outputs", *arguments, threads=filters * tiles)
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover partial tiles, several threadgroups, and slices of the channels."""
    draw = probe_tensors(torch.float32, device, kernel)
    x, weight, epilogue = draw(2, 6, 18, 23)[:, 1:], draw(7, 5, 3, 3), probe_norm(draw, 7)
    residual, out = draw(2, 7, 18, 23), draw(2, 8, 18, 23)[:, 1:]
    if kernel:
        return [convolve(x, weight, epilogue, residual, out)]
    return [plain_epilogue(functional.conv2d(x, weight, padding=1), epilogue, residual)]


GATE = KernelGate("winograd_conv2d", _probe, tolerance=2e-5)


def covers(x: Tensor, weight: Tensor) -> bool:
    """Return whether ``convolve`` takes this 3 × 3 layer. It may run the kernels' first-use check."""
    fits = max(weight.shape[:2]) <= _MAX_CHANNELS and _samples_per_piece(x, weight) > 0
    return fits and x.dtype == weight.dtype == torch.float32 and GATE.is_open(x.device)
