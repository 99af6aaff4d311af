"""Max pooling and upsampling for inference. Unlike torch's, they keep no indices, and write into a concatenation."""

import torch
from torch import Tensor
from torch.nn import functional

from .kernels import LIBRARIES, MAX_PRODUCTS, as_buffer, checked_output, gates, has_kernel, probe_tensors

# This must match resample.metal.
_ROWS_PER_THREAD = 8


def _threads(batch: Tensor, columns: int) -> tuple[int, int]:
    return batch.shape[1:-2].numel() * -(-batch.shape[-2] // _ROWS_PER_THREAD) * columns, len(batch)


def _plain_pool(x: Tensor, window: int, stride: int, padding: int) -> Tensor:
    return functional.max_pool2d(x.detach().contiguous(), window, stride, padding)


def _pool_with_kernel(x: Tensor, window: int, stride: int, padding: int, out: Tensor) -> Tensor:
    arguments = *as_buffer(x), *as_buffer(out), *x.shape[1:], *out.shape[2:], window, stride, padding
    LIBRARIES[x.dtype].launch("max_pool2d", *arguments, threads=_threads(out, out.shape[3]), group=(256, 1))
    return out


def _plain_upsample(x: Tensor, is_linear: bool) -> Tensor:
    x = x.detach().contiguous()
    if x.dim() == 4:
        return functional.interpolate(x, scale_factor=2.0, mode="bilinear" if is_linear else "nearest")
    return x.repeat_interleave(2, 2).repeat_interleave(2, 3).repeat_interleave(2, 4)


def _upsample_with_kernel(x: Tensor, is_linear: bool, out: Tensor) -> Tensor:
    sizes, threads = (x.shape[1:-2].numel(), *x.shape[-2:], x.dim() - 3), _threads(x, 2 * x.shape[-1])
    arguments = *as_buffer(x), *as_buffer(out), *sizes, int(is_linear)
    LIBRARIES[x.dtype].launch("upsample", *arguments, threads=threads, group=(256, 1))
    return out


def _probe(dtype: torch.dtype, device: torch.device, kernel: bool) -> list[Tensor]:
    draw = probe_tensors(dtype, device, kernel)
    image, volume = draw(2, 4, 9, 12)[:, 1:], draw(2, 3, 2, 3, 5)[:, 1:]
    pooled, doubled, thicker = (draw(2, *shape)[:, 1:] for shape in ((4, 5, 6), (4, 18, 24), (3, 4, 6, 10)))
    if not kernel:
        return [_plain_pool(image, 3, 2, 1), _plain_upsample(image, True), _plain_upsample(volume, False)]
    results = [_pool_with_kernel(image, 3, 2, 1, pooled), _upsample_with_kernel(image, True, doubled)]
    return [result.float() for result in (*results, _upsample_with_kernel(volume, False, thicker))]


GATES = gates("resample", _probe)


def max_pool2d(x: Tensor, window: int, stride: int, padding: int, out: Tensor | None = None) -> Tensor:
    """Compute torch's ``max_pool2d`` with square settings. The result has no gradient.

    Args:
        x: The input, of shape ``(batch, channels, height, width)``.
        window: The side of a window.
        stride: The distance between windows.
        padding: How far a window may reach beyond the image, which is at most half of its side.
        out: Where the result goes. It may be a slice of the channels of a contiguous tensor.

    Raises:
        ValueError: If the settings or the shapes do not fit together.
    """
    if x.dim() != 4 or stride < 1 or not 0 <= 2 * padding <= window or min(x.shape[2:]) < max(window - 2 * padding, 1):
        raise ValueError(f"max_pool2d cannot pool {tuple(x.shape)} with the settings {window, stride, padding}.")
    sides = [(side + 2 * padding - window) // stride + 1 for side in x.shape[2:]]
    out = checked_output("max_pool2d", x, (*x.shape[:2], *sides), out, None)
    if 0 < out.numel() * window**2 <= MAX_PRODUCTS and has_kernel(GATES, x, out):
        return _pool_with_kernel(x, window, stride, padding, out)
    return out.copy_(_plain_pool(x, window, stride, padding))


def upsample(x: Tensor, is_linear: bool, out: Tensor | None = None) -> Tensor:
    """Double each side, as ``interpolate`` does without ``align_corners``. The result has no gradient.

    Args:
        x: The input, of shape ``(batch, channels, [depth], height, width)``.
        is_linear: Whether to interpolate an image bilinearly. Otherwise each pixel or voxel is repeated.
        out: Where the result goes. It may be a slice of the channels of a contiguous tensor.

    Raises:
        ValueError: If the shapes do not fit together, or a volume is to be interpolated.
    """
    if x.dim() not in ((4,) if is_linear else (4, 5)):
        raise ValueError(f"upsample interpolates images, and repeats those or volumes, but got {tuple(x.shape)}.")
    out = checked_output("upsample", x, (*x.shape[:2], *(2 * side for side in x.shape[2:])), out, None)
    if has_kernel(GATES, x, out):
        return _upsample_with_kernel(x, is_linear, out)
    return out.copy_(_plain_upsample(x, is_linear))
