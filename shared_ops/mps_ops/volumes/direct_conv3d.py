"""A 3-D convolution as a direct sum with its epilogue, for inference.

It suits thin layers, such as a network's first and last, for which torch's tiles of filters are mostly empty.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..images import MAX_PRODUCTS, Epilogue, as_buffer, output_arguments, plain_epilogue
from ..runtime import KernelGate, Library
from .voxels import MAX_ELEMENTS, probe_values

_SOURCE = Library.from_files("images/epilogue.metal", "volumes/direct_conv3d.metal").source
# A library for each number of filters that a thread takes.
_LIBRARIES = {count: Library(f"#define FILTERS {count}\n{_SOURCE}") for count in (2, 8)}
# A layer with more filters fills torch's tiles.
_MAX_FILTERS = 32


def output_shape(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a convolution's result."""
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True)
    return len(x), len(weight), *((side + 2 * pad - window) // step + 1 for side, window, step, pad in axes)


@functools.lru_cache(maxsize=256)
def _on_device(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """A kernel takes at most 31 arguments, so these numbers come in a tensor."""
    with torch.inference_mode(False):
        return torch.tensor(sizes, dtype=torch.int32, device="cpu").to(device)


def convolve(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    epilogue: Epilogue,
    residual: Tensor | None,
    out: Tensor,
) -> Tensor:
    """Convolve a layer that ``covers`` accepts into ``out``. The last three arguments are as for ``conv2d``."""
    epilogue.check("conv3d", filters := len(weight))
    count = min(_LIBRARIES) if filters <= 2 * min(_LIBRARIES) else max(_LIBRARIES)
    rows = weight.detach().flatten(1)
    blocks = (functional.pad(rows, (0, 0, 0, -filters % count)) if filters % count else rows).unflatten(0, (-1, count))
    axes = zip(x.shape[2:], out.shape[2:], weight.shape[2:], stride, padding, strict=True)
    sizes = _on_device(tuple(size for axis in axes for size in axis), x.device)
    tensors = *as_buffer(x), blocks.mT, sizes, *epilogue.kernel_arguments(x.new_empty(1))
    threads = out.shape[2] * out.shape[3] * -(-out.shape[4] // 4), len(blocks), len(x)
    arguments = *tensors, *output_arguments(residual, out), x.shape[1], filters
    _LIBRARIES[count].launch("direct_conv3d", *arguments, threads=threads, group=(128, 1, 1))
    return out


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Cover both libraries, partial blocks of filters, and other settings along each axis."""
    results, stride, padding = [], (2, 1, 3), (1, 0, 2)
    for filters in (3, 11):
        x, weight, bias = probe_values(2, 3, 5, 4, 14), probe_values(filters, 3, 3, 2, 4), probe_values(filters)
        residual = probe_values(*output_shape(x, weight, stride, padding))
        if kernel:
            x, weight, bias, residual = (tensor.to(device) for tensor in (x, weight, bias, residual))
            out = torch.empty_like(residual)
            results.append(convolve(x, weight, stride, padding, Epilogue("relu", (bias,)), residual, out))
        else:
            sums = functional.conv3d(x, weight, None, stride, padding)
            results.append(plain_epilogue(sums, Epilogue("relu", (bias,)), residual))
    return results


GATE = KernelGate("direct_conv3d", _probe)


def covers(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], groups: int) -> bool:
    """Return whether the kernel takes this float32 layer, provided that ``GATE`` is open."""
    if not (groups == 1 and 0 < len(weight) <= _MAX_FILTERS and min(stride) > 0 and min(padding) >= 0):
        return False
    shape = output_shape(x, weight, stride, padding)
    is_short = min(shape) > 0 and 0 < math.prod(shape) * weight[0].numel() <= MAX_PRODUCTS
    return is_short and max(math.prod(shape), len(x) * x.stride(0)) <= MAX_ELEMENTS // 2
