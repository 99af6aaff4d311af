"""A 3 × 3 or 3 × 3 × 3 convolution by Winograd's method, with our transforms around torch's matrix product.

For each pair of channels, a tile of 4 × 4 outputs takes 36 products where the direct sum takes 144, and one of
4 × 4 × 4 takes 216 for 1,728. In return the transformed tiles, which are 2.25 or 3.4 times the size of the input and of
the output, are written and read once each. So it gains most on wide layers and on GPUs with fast memory, and the
autotuner decides. A NaN spreads to each tile that reads it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._broadcast import slices
from .._checks import require_shapes, save_for_kernels, saved_for_kernels
from .._registration import differentiable_gradients, needs_plain_backward
from ..runtime import KernelGate, Library, with_commits
from .epilogue import Epilogue, output_arguments, plain_epilogue, probe_norm
from .kernels import MAX_SPAN, as_buffer, probe_tensors

_SHARED_FILES = "images/epilogue.metal", "images/winograd_lines.metal"
# Each table is by the number of spatial axes.
_LIBRARIES = {
    2: Library.from_files(*_SHARED_FILES, "images/winograd.metal"),
    3: Library.from_files(*_SHARED_FILES, "volumes/voxels.metal", "volumes/winograd.metal"),
}
# These must match volumes/winograd.metal. In 2-D, a thread takes a whole tile.
_TILES_PER_GROUP, _THREADS_PER_TILE = 16, 6
# The transformed tiles of a piece of the work have this many elements, or a quarter of the input's if that is more.
_MIN_PIECE_ELEMENTS = {2: 2**25, 3: 2**24}
# These must match winograd_lines.metal. Points this close to 1 keep the transforms' rounding errors small.
_FINITE_POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)
_TILE_SIDE, _POINTS_PER_AXIS = 4, 6
# The weights' gradient sums over a piece's tiles, and M1 and M2 chips get a much longer sum wrong.
_MAX_PIECE_TILES = 16_384
# With more channels, transforming the weights at each call would cost more than the method saves.
_MAX_CHANNELS = 1024
# With fewer, the transforms cost more arithmetic than it saves, so it is not worth timing.
MIN_CHANNELS = 8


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


class _Tiles:
    """The tiles that cover the output of a convolution, and the launches of the transforms for a range of them."""

    def __init__(self, x: Tensor, filters: int, padding: Sequence[int]) -> None:
        sides = [side + 2 * pad - 2 for side, pad in zip(x.shape[2:], padding, strict=True)]
        self.axes, self.points, self.out_shape = len(sides), _POINTS_PER_AXIS ** len(sides), (len(x), filters, *sides)
        self._counts = [math.ceil(side / _TILE_SIDE) for side in sides]
        self._device, self._total = x.device, len(x) * math.prod(self._counts)
        fitting = max(_MIN_PIECE_ELEMENTS[self.axes], x.numel() // 4) // (self.points * (x.shape[1] + filters))
        self._piece_tiles = min(fitting // _TILES_PER_GROUP * _TILES_PER_GROUP, _MAX_PIECE_TILES)

    def pieces(self) -> Iterator[range]:
        """Yield ranges of tiles whose transforms need little memory, and commit between them."""
        return with_commits((range(self._total)[part] for part in slices(self._total, self._piece_tiles)), self._device)

    def _launch(self, name: str, first: Sequence[object], shape: torch.Size, piece: range, *last: int) -> None:
        arguments = *first, *shape[1:], *self._counts, piece.start, len(piece), *last
        if self.axes == 2:
            _LIBRARIES[2].launch(name, *arguments, threads=len(piece) * shape[1])
        else:
            group = _TILES_PER_GROUP * _THREADS_PER_TILE
            threads = math.ceil(len(piece) / _TILES_PER_GROUP) * group, shape[1]
            _LIBRARIES[3].launch(name, *arguments, threads=threads, group=(group, 1))

    def to_points(self, batch: Tensor, piece: range, padding: Sequence[int] | None) -> Tensor:
        """Transform the input's tiles, or with no ``padding`` the output's, to the shape (points, channels, tiles)."""
        points = batch.new_empty(self.points, batch.shape[1], len(piece))
        settings = (*[0] * self.axes, 1) if padding is None else (*padding, 0)
        self._launch("winograd_to_points", (*as_buffer(batch), points), batch.shape, piece, *settings)
        return points

    def to_outputs(
        self, points: Tensor, piece: range, epilogue: Epilogue, residual: Tensor | None, out: Tensor
    ) -> None:
        """Transform products back, into their tiles of ``out``."""
        arguments = points, *epilogue.kernel_arguments(points), *output_arguments(residual, out)
        self._launch("winograd_to_outputs", arguments, out.shape, piece)


def _by_sample(batch: Tensor) -> Tensor:
    """Return a batch whose samples are contiguous, so that no piece copies it again."""
    return batch if batch.is_contiguous() or batch[0].is_contiguous() else batch.contiguous()


def convolve(
    x: Tensor,
    weight: Tensor,
    padding: Sequence[int],
    epilogue: Epilogue,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolve a layer that ``covers`` accepts, without gradients. The last three arguments are as for ``conv2d``."""
    (filters, channels), tiles = (len(weight), x.shape[1]), _Tiles(x, len(weight), padding)
    require_shapes("convolution", weight=(weight, (filters, channels, *[3] * tiles.axes)))
    epilogue.check("convolution", filters)
    weight_points = filter_transform(tiles.axes, x.device) @ weight.detach().reshape(filters * channels, -1).T
    x, residual = _by_sample(x), None if residual is None else _by_sample(residual)
    out = x.new_empty(tiles.out_shape) if out is None else out
    for piece in tiles.pieces():
        points = torch.bmm(weight_points.view(-1, filters, channels), tiles.to_points(x, piece, padding))
        tiles.to_outputs(points, piece, epilogue, residual, out)
        del points  # Otherwise the next piece would need memory of its own.
    return out


def _input_gradient(grad: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
    """Convolve the output's gradient with the mirrored filters."""
    mirrored = weight.flip(tuple(range(2, weight.dim()))).transpose(0, 1)
    return convolve(grad, mirrored, [2 - pad for pad in padding], Epilogue())


def _weight_gradient(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    """Transform the input again, since keeping its transform would take several times its memory."""
    tiles = _Tiles(x, grad.shape[1], padding)
    products = (
        torch.bmm(tiles.to_points(grad, piece, None), tiles.to_points(x, piece, padding).mT) for piece in tiles.pieces()
    )
    sums = functools.reduce(Tensor.add_, products).view(tiles.points, -1)
    return (sums.T @ filter_transform(tiles.axes, x.device)).view(grad.shape[1], x.shape[1], *[3] * tiles.axes)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    return (torch.conv2d if x.dim() == 4 else torch.conv3d)(x, weight, bias, 1, padding)


def _probe(sides: tuple[int, ...], padding: tuple[int, ...], device: torch.device, kernel: bool) -> list[Tensor]:
    """Return results and gradients over several threadgroups, partial tiles and slices of the channels."""
    draw, out_sides = probe_tensors(torch.float32, device, kernel), [*sides]
    out_sides[0] += 2 * padding[0] - 2
    x, weight, epilogue = draw(2, 3, *sides)[:, 1:], draw(3, 2, *[3] * len(sides)), probe_norm(draw, 3)
    grad, out = draw(2, 3, *out_sides), draw(2, 4, *out_sides)[:, 1:]
    if kernel:
        convolve(x, weight, padding, epilogue, grad, out)
        return [out, _input_gradient(grad, weight, padding), _weight_gradient(grad, x, padding) / 8]
    ones, zeros = [1] * len(sides), [0] * len(sides)
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, ones, padding, ones, False, zeros, 1, [True, True, False]
    )
    return [plain_epilogue(_plain(x, weight, None, padding), epilogue, grad), grad_x, grad_weight / 8]


GATES = {
    2: KernelGate("winograd_conv2d", functools.partial(_probe, (39, 30), (0, 1)), tolerance=2e-5),
    3: KernelGate("winograd", functools.partial(_probe, (7, 9, 10), (0, 1, 1)), tolerance=1e-4),
}


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
        save_for_kernels(ctx, x, weight, bias)
        ctx.padding = padding
        return convolve(x, weight, padding, Epilogue.of_bias(bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = saved_for_kernels(ctx)
        if needs_plain_backward(grad):
            plain = functools.partial(_plain, padding=ctx.padding)
            return *differentiable_gradients(plain, (x, weight, bias), grad), None
        grad, (needs_x, needs_weight, needs_bias, _) = grad.contiguous(), ctx.needs_input_grad
        # Under a caller's autocast, the products would reach the kernels in half precision.
        with torch.autocast(grad.device.type, enabled=False):
            grad_x = _input_gradient(grad, weight, ctx.padding) if needs_x else None
            grad_weight = _weight_gradient(grad, x, ctx.padding) if needs_weight else None
        return grad_x, grad_weight, grad.flatten(2).sum((0, 2)) if needs_bias else None, None


def covers(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], groups: int) -> bool:
    """Return whether this method takes a layer, provided that its gate in ``GATES`` is open."""
    is_usual = weight.shape[1:] == (x.shape[1], *[3] * len(padding)) and set(stride) == {1} and groups == 1
    has_output = all(pad in (0, 1) and side + 2 * pad >= 3 for side, pad in zip(x.shape[2:], padding, strict=True))
    widest, is_float32 = max(weight.shape[:2]), x.dtype == weight.dtype == torch.float32
    fits = min(x.numel(), weight.numel()) > 0 and widest <= _MAX_CHANNELS
    fits = fits and max(x.numel() // x.shape[1] * widest, len(x) * x.stride(0)) <= MAX_SPAN
    return is_usual and has_output and is_float32 and fits


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    """Convolve with a stride of 1 and with gradients, for a layer that ``covers`` accepts.

    Args:
        x: The input, of shape ``(batch, channels, [depth], height, width)``.
        weight: The filters, of shape ``(out_channels, channels, [3], 3, 3)``.
        bias: One number for each output channel, or None.
        padding: The zeros added at both ends of each axis, 0 or 1.
    """
    return _Winograd.apply(x.contiguous(), weight, bias, padding)
