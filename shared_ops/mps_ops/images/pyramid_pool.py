"""Spatial pyramid pooling (SPP): the maxima of several windows around each pixel, side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .kernels import LIBRARIES, MAX_PRODUCTS, as_buffer, checked_output, gates, has_kernel, probe_tensors

# This follows pyramid_pool.metal.
_ROWS_PER_THREAD = 8


def _plain(x: Tensor, windows: Sequence[int]) -> Tensor:
    x = x.detach().contiguous()
    return torch.cat([functional.max_pool2d(x, window, 1, window // 2) for window in windows], 1)


def _with_kernel(x: Tensor, windows: Sequence[int], out: Tensor) -> Tensor:
    reaches = [window // 2 for window in windows]
    samples, channels, height, width = x.shape
    threads = samples * channels * -(-height // _ROWS_PER_THREAD) * width
    LIBRARIES[x.dtype].launch("pyramid_pool", *as_buffer(x), *as_buffer(out), *x.shape, *reaches, threads=threads)
    return out


def _probe(dtype: torch.dtype, device: torch.device, kernel: bool) -> list[Tensor]:
    both, windows = probe_tensors(dtype, device, kernel)(2, 8, 9, 11), (3, 5, 13)
    return [_with_kernel(both[:, :2], windows, both[:, 2:]).float() if kernel else _plain(both[:, :2], windows)]


GATES = gates("pyramid_pool", _probe)


def pyramid_pool(x: Tensor, windows: Sequence[int], out: Tensor | None = None) -> Tensor:
    """Concatenate ``max_pool2d(x, window, 1, window // 2)`` for each window. The result has no gradient.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        windows: Odd sides. Three in rising order take one launch.
        out: Where the result goes. It may be a slice of the channels of a contiguous tensor.

    Returns:
        ``out``, or a new tensor if that is None, of shape ``(batch, len(windows) * channels, height, width)``.

    Raises:
        ValueError: If a window is not odd and positive, or the shapes do not fit together.
    """
    if x.dim() != 4 or not windows or any(window < 1 or window % 2 == 0 for window in windows):
        raise ValueError(f"pyramid_pool takes four axes and odd windows, not {tuple(x.shape)} and {tuple(windows)}.")
    out = checked_output("pyramid_pool", x, (len(x), len(windows) * x.shape[1], *x.shape[2:]), out, None)
    fits = len(windows) == 3 and list(windows) == sorted(windows) and x.numel() * windows[2] ** 2 <= MAX_PRODUCTS
    return _with_kernel(x, windows, out) if fits and has_kernel(GATES, x, out) else out.copy_(_plain(x, windows))
