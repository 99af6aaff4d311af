"""Estimate how much memory the UNet needs, and choose tiles that fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from careamics.models.unet import UNet

from ..._core.guard import has_hooks
from ..._core.memory import BUDGET, free, require_batch_fits, users_budget
from .geometry import Geometry, conv_blocks

_FLOAT32_BYTES = 4
# The peak memory of a prediction, in feature maps of the UNet's top level, for 2-D and 3-D networks. It includes a
# convolution's workspace and the gaps in torch's cache.
_PEAK_FEATURE_MAPS = {2: 7, 3: 6}
# Feature maps with more elements save little work, and one convolution could run long enough for macOS to kill it.
_PREFERRED_MAX_ELEMENTS = 2**29
# Kernels index a tensor with 32-bit integers.
_MAX_ELEMENTS = 2**31 - 1
# While a tile is swept, this many copies of its input and of its result may exist, on the host and the device together.
_INPUT_COPIES, _RESULT_COPIES = 4, 2
# The planes that the layers of a sweep keep between slabs, in planes of a feature map of the top level.
_CARRIED_PLANES = 16
# A sweep moves about twice the bytes for each voxel. At a laptop's bandwidth, the arithmetic that it saves pays for
# that only where plain tiles cover the image more times than this.
_MAX_PLAIN_COVERAGE = 1.5
# A training step needs about this many times the memory of the activations that it saves for the backward pass.
_STEP_OVER_ACTIVATIONS = 1.5


class Tiling(NamedTuple):
    """How to predict an image.

    Attributes:
        tile_size: The sides of a tile's window.
        is_swept: Whether a tile is computed in slabs along Z, without whole feature maps.
        voxels: The memory that a tile needs, as a number of voxels of ``bytes_per_voxel`` each.
    """

    tile_size: tuple[int, ...]
    is_swept: bool
    voxels: int


def bytes_per_voxel(unet: UNet) -> int:
    """Return the peak memory of a prediction, divided by the number of voxels in its input."""
    return _FLOAT32_BYTES * unet.final_conv.in_channels * _PEAK_FEATURE_MAPS[Geometry.of(unet).dimensions]


def max_voxels(unet: UNet, device: torch.device) -> int:
    """Return how many voxels to predict at once: what fits the user's budget, or else half of the free memory."""
    geometry, channels = Geometry.of(unet), unet.final_conv.in_channels
    voxel_bytes = bytes_per_voxel(unet)
    if device.type == "cpu" and not torch.backends.mkldnn.is_available():
        # Without oneDNN, a convolution copies its input once for each position of its filter.
        voxel_bytes += _FLOAT32_BYTES * channels * 3**geometry.dimensions
    fitting = int((users_budget() or free(device) / 2) / voxel_bytes)
    # A deep network may exceed the preferred size, or its tiles would be mostly overlap.
    preferred = max(_PREFERRED_MAX_ELEMENTS // channels, (2 * geometry.overlap) ** geometry.dimensions)
    return min(fitting, preferred, _MAX_ELEMENTS // channels)


def has_forward_hooks(unet: UNet) -> bool:
    """Return whether a hook expects to see any of the network's modules run as upstream runs it."""
    return any(has_hooks(module, backward=False) for module in unet.modules())


def _swept_tiling(unet: UNet, shape: Sequence[int], voxel_limit: int) -> Tiling | None:
    """Return the best tiles to sweep, or None if the network is 2-D, has hooks, or has no tile that is small enough."""
    geometry = Geometry.of(unet)
    if geometry.dimensions != 3 or has_forward_hooks(unet):
        return None
    feature_planes = _PEAK_FEATURE_MAPS[3] * (geometry.slab_planes + 2) + _CARRIED_PLANES
    # The skip connections wait for the deeper levels, which run ahead by the halo. The lower ones together hold half as
    # much as the top one, which N2V2 lacks.
    waiting_planes = geometry.halo + geometry.slab_planes
    feature_planes += waiting_planes // 2 + (0 if geometry.blurs else waiting_planes)
    copies = _INPUT_COPIES * conv_blocks(unet)[0].conv1.in_channels + _RESULT_COPIES * unet.final_conv.out_channels
    # Each voxel of the tile costs only those copies. In that unit, the features cost as much as some more planes.
    extra_planes = math.ceil(feature_planes * unet.final_conv.in_channels / copies)
    share = _FLOAT32_BYTES * copies / bytes_per_voxel(unet)
    if not (size := geometry.best_tile_size(shape, int(voxel_limit / share), extra_planes)):
        return None
    return Tiling(size, True, int((size[0] + extra_planes) * size[1] * size[2] * share))


def choose_tiling(
    unet: UNet, shape: Sequence[int], voxel_limit: int, may_sweep: bool = True, is_tile: bool = False
) -> Tiling:
    """Return the best seamless tiles for an image.

    Args:
        unet: The network.
        shape: The image's spatial shape.
        voxel_limit: The memory that a tile may use, in voxels of ``bytes_per_voxel`` each.
        may_sweep: Whether tiles may be swept.
        is_tile: Whether the image is itself a tile, whose overlap has been paid for once already.

    Raises:
        MemoryError: If no seamless tile is that small.
    """
    geometry = Geometry.of(unet)
    size = geometry.best_tile_size(shape, voxel_limit)
    computed = geometry.computed_voxels(shape, size) if size else math.inf
    is_wasteful = computed > (1 if is_tile else _MAX_PLAIN_COVERAGE) * geometry.padded_voxels(shape)
    swept = _swept_tiling(unet, shape, voxel_limit) if may_sweep and is_wasteful else None
    if swept and geometry.computed_voxels(shape, swept.tile_size) < computed:
        return swept
    if size:
        return Tiling(size, False, math.prod(size))
    smallest = tuple(min(geometry.padded(length), geometry.overlap + geometry.step) for length in shape)
    gb_per_voxel = bytes_per_voxel(unet) / 1e9
    raise MemoryError(
        f"There is too little memory to predict: the smallest tile without seams, {smallest}, needs about "
        f"{math.prod(smallest) * gb_per_voxel:.2g} GB, but there is room for {voxel_limit * gb_per_voxel:.2g} GB. "
        f"Close other programs, raise {BUDGET}, or accept seams by naming a smaller tile_size."
    )


def _activations_per_voxel(unet: UNet) -> float:
    """Return how many values the forward pass saves for the backward pass, for each voxel of the input."""
    geometry = Geometry.of(unet)
    total = 0.0
    for position, block in enumerate(conv_blocks(unet)):
        poolings = geometry.depth - abs(geometry.depth - position)
        outputs = (block.conv1.out_channels + block.conv2.out_channels) * (2 if block.use_batch_norm else 1)
        total += (block.conv1.in_channels + outputs) / 2 ** (poolings * geometry.dimensions)
    return total


def check_batch_fits(
    unet: UNet, batch_size: int, patch_size: Sequence[int], device: torch.device, bytes_per_value: int
) -> None:
    """Refuse a training batch whose activations alone exceed the device's memory or the user's budget.

    Args:
        unet: The network.
        batch_size: The number of patches in a batch.
        patch_size: The spatial shape of a patch.
        device: The device that trains.
        bytes_per_value: 4 for float32, or 2 for mixed precision.

    Raises:
        MemoryError: If the batch cannot fit. The message suggests a batch size.
    """
    patch_bytes = _activations_per_voxel(unet) * math.prod(patch_size) * bytes_per_value
    items, advice = f"patches of {tuple(patch_size)}", "use a smaller patch_size"
    require_batch_fits(batch_size, items, lambda size: size * patch_bytes, device, advice, 1 / _STEP_OVER_ACTIVATIONS)
