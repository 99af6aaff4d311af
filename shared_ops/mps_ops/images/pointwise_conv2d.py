"""Launch the kernels of a 1 × 1 convolution for training."""

import functools

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from ..runtime import KernelGate, Library
from .kernels import PRODUCT_THREADS, probe_tensors, product_tiles

_LIBRARY = Library.from_files(*(f"images/{name}.metal" for name in ("epilogue", "products", "pointwise_conv2d")))
# These follow pointwise_conv2d.metal.
_RUN_PIXELS, _BLOCK = 64, 32
# The weights' gradient is summed in parts, until there are this many threadgroups or each has only this many runs.
_ENOUGH_GROUPS, _MIN_RUNS = 128, 4


@functools.lru_cache(maxsize=1024)
def _parts_and_threads(samples: int, channels: int, area: int, filters: int) -> tuple[int, int]:
    runs, blocks = samples * -(-area // _RUN_PIXELS), -(-channels // _BLOCK) * -(-filters // _BLOCK)
    parts = min(-(-_ENOUGH_GROUPS // blocks), -(-runs // _MIN_RUNS))
    return parts, parts * blocks * PRODUCT_THREADS


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """Return the layer's result, for a ``weight`` of shape ``(filters, channels, 1, 1)``."""
    (samples, channels, height, width), filters = x.shape, weight.shape[0]
    out, area = x.new_empty(samples, filters, height, width), height * width
    rows, threads = product_tiles(samples * area, filters)
    arguments = x, weight, out, samples, channels, area, filters, rows
    _LIBRARY.launch("pointwise", *arguments, threads=threads, group=PRODUCT_THREADS)
    return out


def backward(x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``weight``."""
    samples, channels, height, width = x.shape
    sizes = samples, channels, height * width, grad.shape[1]
    parts, threads = _parts_and_threads(*sizes)
    partials, gradients = x.new_empty(parts * weight.numel()), (torch.empty_like(x), x.new_empty(weight.shape))
    arguments = x, grad, partials, *sizes, parts
    _LIBRARY.launch("pointwise_weight_gradient", *arguments, threads=threads, group=PRODUCT_THREADS)
    rows, threads = product_tiles(samples * height * width, channels)
    tensors = grad, weight, partials, *gradients
    _LIBRARY.launch("pointwise_backward", *tensors, *sizes, parts, rows, threads=threads, group=PRODUCT_THREADS)
    return gradients


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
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


GATE = KernelGate("pointwise_conv2d", _probe, tolerance=2e-5)
