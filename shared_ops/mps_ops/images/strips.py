"""Launch the kernels that build on strips.metal, in which a SIMD group takes a strip of one channel of one sample."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import KernelGate, Library

_LIBRARY = Library.from_files(
    *(f"images/{name}.metal" for name in ("epilogue", "strips", "batch_norm_activation", "depthwise_conv2d"))
)
_LANES = 32
_USUAL_STRIP_PIXELS = 1024
# Each strip reads the partial sums of its whole channel. So in a large batch the strips grow longer instead of more.
_MAX_STRIPS_PER_CHANNEL = 256
# A launch over a larger batch could run for over 0.1 s on an M1.
_MAX_ELEMENTS = 2**28


class Strips(NamedTuple):
    """How a batch is cut into strips. A kernel takes the first four numbers as its last arguments."""

    samples: int
    channels: int
    area: int
    strip_pixels: int
    per_channel: int

    def launch(self, name: str, *arguments: object) -> None:
        """Launch a kernel with a SIMD group for each strip."""
        _LIBRARY.launch(name, *arguments, *self[:4], threads=self.channels * self.per_channel * _LANES, group=128)


@functools.lru_cache(maxsize=1024)
def strips_of(samples: int, channels: int, height: int, width: int) -> Strips:
    """Cut a batch of this shape, which is not empty, into strips of nearly equal length."""
    area = height * width
    in_plane = min(-(-area // _USUAL_STRIP_PIXELS), max(1, _MAX_STRIPS_PER_CHANNEL // samples))
    strip_pixels = -(-area // (in_plane * _LANES)) * _LANES
    return Strips(samples, channels, area, strip_pixels, samples * -(-area // strip_pixels))


def can_train_with_kernels(x: Tensor, channels: int, weight: Tensor, *gates: KernelGate) -> bool:
    """Return whether kernels can take a batch, which has up to ``channels`` on its way. It may run their checks."""
    device, (samples, _, height, width) = x.device, x.shape
    if not (x.dtype is weight.dtype is torch.float32 and weight.device == device):
        return False
    # A plane that is smaller than a SIMD group still takes all its threads.
    is_small_enough = x.numel() > 0 and samples * channels * max(height * width, _LANES) <= _MAX_ELEMENTS
    return (
        is_small_enough and all(gate.is_open(device) for gate in gates) and not torch.is_autocast_enabled(device.type)
    )
