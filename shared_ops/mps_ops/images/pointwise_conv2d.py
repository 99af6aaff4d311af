"""Launch the kernels of a 1 × 1 convolution for training."""

import functools

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from ..runtime import Library, RepeatedLaunch
from .kernels import PRODUCT_THREADS, probe_tensors, product_tiles

_LIBRARY = Library.from_files(*(f"images/{name}.metal" for name in ("epilogue", "products", "pointwise_conv2d")))
# These follow pointwise_conv2d.metal.
_RUN_PIXELS, _BLOCK = 64, 32
# The weights' gradient is summed in parts, until there are this many threadgroups or each has only this many runs.
_ENOUGH_GROUPS, _MIN_RUNS = 128, 4


@functools.lru_cache(maxsize=4096)
def _launches(samples: int, channels: int, height: int, width: int, filters: int) -> tuple[int, list[RepeatedLaunch]]:
    """Return the number of parts in which the weights' gradient is summed, and the launches of both passes."""
    area = height * width
    runs, blocks = samples * -(-area // _RUN_PIXELS), -(-channels // _BLOCK) * -(-filters // _BLOCK)
    parts, sizes = min(-(-_ENOUGH_GROUPS // blocks), -(-runs // _MIN_RUNS)), (samples, channels, area, filters)
    launch = functools.partial(RepeatedLaunch, _LIBRARY, group=PRODUCT_THREADS)
    rows, threads = product_tiles(samples * area, filters)
    backward_rows, backward_threads = product_tiles(samples * area, channels)
    return parts, [
        launch("pointwise", *sizes, rows, threads=threads),
        launch("pointwise_weight_gradient", *sizes, parts, threads=parts * blocks * PRODUCT_THREADS),
        launch("pointwise_backward", *sizes, parts, backward_rows, threads=backward_threads),
    ]


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """Return the layer's result, for a ``weight`` of shape ``(filters, channels, 1, 1)``. Both must be contiguous."""
    (samples, channels, height, width), filters = x.shape, weight.shape[0]
    out = x.new_empty(samples, filters, height, width)
    _, (multiply, _, _) = _launches(samples, channels, height, width, filters)
    multiply(x, weight, out)
    return out


def backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``weight``, given a contiguous one of the result."""
    parts, (_, sum_in_parts, finish) = _launches(*x.shape, weight.shape[0])
    partials, gradients = x.new_empty(parts * weight.numel()), (torch.empty_like(x), torch.empty_like(weight))
    sum_in_parts(x, grad, partials)
    finish(grad, weight, partials, *gradients)
    return gradients


def probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover each shape of tile, several blocks of weights, and a gradient that is summed in several parts."""
    draw, results = probe_tensors(torch.float32, device, kernel), []
    for channels, filters in ((59, 11), (3, 27)):
        x, weight, grad = draw(2, channels, 14, 15), draw(filters, channels, 1, 1), draw(2, filters, 14, 15) / 8
        if kernel:
            results += [forward(x, weight), *backward(x, weight, grad)]
        else:
            gradients = conv2d_input(x.shape, weight, grad), conv2d_weight(x, weight.shape, grad)
            results += [torch.conv2d(x, weight), *gradients]
    return results
