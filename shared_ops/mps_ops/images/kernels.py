"""What the ops on images share: their kernels in two precisions, and tensors that are a slice of the channels.

A layer can write its result straight into its place in a concatenation, and the next layer can read it there. Such a
slice is not contiguous, but each of its samples is. So a kernel gets the distance between samples with each tensor.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..runtime import KernelGate, Library

_FILES = [f"images/{name}.metal" for name in ("epilogue", "products", "conv2d", "separable_conv2d", "depthwise")]
_FILES += ["images/pyramid_pool.metal", "images/resample.metal"]
_FLOAT_LIBRARY = Library.from_files("bits.metal", *_FILES)
# Only tensors are pointers to device memory, so this changes what is stored and leaves all arithmetic in float32.
_HALF_LIBRARY = Library(re.sub(r"(device (?:const )?|typedef )float\b", r"\1half", _FLOAT_LIBRARY.source))
LIBRARIES = {torch.float32: _FLOAT_LIBRARY, torch.float16: _HALF_LIBRARY}

# The kernels index with 32-bit integers. A tensor's span, from its first element to its last, must not exceed this.
MAX_SPAN = 2**31 - 1
# Some kernels count the samples along the second axis of their grid, which has no more threadgroups than this.
_MAX_SAMPLES = 65_535
# A launch with more multiplications could run for over 0.1 s on an M1.
MAX_PRODUCTS = 2**32
# These follow products.metal.
PRODUCT_THREADS, _PIXELS_PER_THREAD, _FILTERS_PER_THREAD = 128, 4, 8
# With fewer rows, a threadgroup makes as many products, but loads more values for them.
_COST_OF_A_GROUP = {8: 1.0, 4: 1.15, 2: 1.5}

Probe = Callable[[torch.dtype, torch.device, bool], Sequence[Tensor]]


def gates(name: str, probe: Probe) -> dict[torch.dtype, KernelGate]:
    """Return an op's gate for each precision. ``probe`` takes the dtype before the usual arguments."""
    return {
        torch.float32: KernelGate(name, functools.partial(probe, torch.float32), tolerance=2e-5),
        torch.float16: KernelGate(f"{name} in float16", functools.partial(probe, torch.float16), tolerance=1e-2),
    }


def has_kernel(by_dtype: Mapping[torch.dtype, KernelGate], x: Tensor, *others: Tensor | None) -> bool:
    """Return whether an op's kernel can run on ``x`` and on the other batches that it reads or writes."""
    for batch in (x, *others):
        if batch is not None and not (batch.numel() and batch.stride(0) * batch.shape[0] <= MAX_SPAN):
            return False
    return x.shape[0] <= _MAX_SAMPLES and x.dtype in by_dtype and by_dtype[x.dtype].is_open(x.device)


def as_buffer(batch: Tensor) -> tuple[Tensor, int]:
    """Return a contiguous tensor for a kernel, and the number of elements from one sample's start to the next's.

    The tensor shares the batch's memory if each sample is contiguous, and is otherwise a copy.
    """
    if batch.is_contiguous():
        return batch, batch.stride(0)
    first, step = batch[0], batch.stride(0)
    if first.is_contiguous():
        return batch.as_strided(((batch.shape[0] - 1) * step + first.numel(),), (1,)), step
    return batch.contiguous(), first.numel()


@functools.lru_cache(maxsize=1024)
def product_tiles(pixels: int, filters: int) -> tuple[int, int]:
    """Return the ``rows`` of products.metal that waste the least work, and the threads of the launch."""

    def groups(rows: int) -> int:
        tile_pixels, tile_filters = PRODUCT_THREADS // rows * _PIXELS_PER_THREAD, rows * _FILTERS_PER_THREAD
        return -(-pixels // tile_pixels) * -(-filters // tile_filters)

    rows = min(_COST_OF_A_GROUP, key=lambda rows: groups(rows) * _COST_OF_A_GROUP[rows])
    return rows, groups(rows) * PRODUCT_THREADS


def checked_output(op: str, x: Tensor, shape: tuple[int, ...], out: Tensor | None, residual: Tensor | None) -> Tensor:
    """Return ``out``, or a new tensor like ``x`` if it is None, after checking it and ``residual`` against ``shape``.

    Raises:
        ValueError: If either has another shape, or a sample of ``out`` is not contiguous.
    """
    if out is None and residual is None:
        return x.new_empty(shape)
    for name, tensor in (("out", out), ("residual", residual)):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{op}: the result has the shape {tuple(shape)}, but {name} has {tuple(tensor.shape)}.")
    if out is None:
        return x.new_empty(shape)
    if not (out.is_contiguous() or (out[0].is_contiguous() and out.stride(0) >= math.prod(shape[1:]))):
        raise ValueError(f"{op}: out must be contiguous, or a slice of the channels of a contiguous tensor.")
    return out


def probe_tensors(dtype: torch.dtype, device: torch.device, kernel: bool) -> Callable[..., Tensor]:
    """Return a function of a shape that draws inputs for a first-use check, the same ones for each side of it.

    For the plain version they are rounded to ``dtype`` and stored in float32, as the kernels hold them.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = (torch.rand(shape, generator=generator, dtype=torch.float32) - 0.5).to(dtype)
        return values.to(device) if kernel else values.float()

    return draw
