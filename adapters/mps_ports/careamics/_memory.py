"""How much memory the UNet needs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._memory import BUDGET, capacity, free, users_budget
from ._tiles import Geometry

# Values per voxel at the peak of a prediction, in units of the top level's channels, with a convolution's
# workspace and the gaps in torch's cache.
_PEAK_WIDTHS = {2: 7, 3: 6}
# Larger tiles save little, and each of their convolutions would be long enough to tempt macOS's watchdog.
_USUAL_ELEMENTS, _MOST_ELEMENTS = 2**29, 2**31 - 1


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "invalid buffer size", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


def release(device: torch.device) -> None:
    if device.type in ("mps", "cuda"):
        getattr(torch, device.type).empty_cache()


def bytes_per_voxel(unet: Any) -> int:
    return 4 * unet.final_conv.in_channels * _PEAK_WIDTHS[Geometry.of(unet).dimensions]


def most_voxels(unet: Any, device: torch.device) -> int:
    """The largest tile to predict at once: within the user's budget, or else half of the free memory."""
    geometry, width = Geometry.of(unet), unet.final_conv.in_channels
    useful = max(_USUAL_ELEMENTS // width, (2 * geometry.overlap) ** geometry.dimensions)
    cost = bytes_per_voxel(unet)
    if device.type == "cpu" and not torch.backends.mkldnn.is_available():
        cost += 4 * width * 3**geometry.dimensions  # a convolution then copies its input once for each weight
    fitting = int((users_budget() or free(device) / 2) / cost)
    return min(fitting, useful, _MOST_ELEMENTS // width)


def tile_size(unet: Any, shape: Sequence[int], voxels: int) -> tuple[int, ...]:
    geometry = Geometry.of(unet)
    if size := geometry.best_size(shape, voxels):
        return size
    smallest = [min(geometry.padded(length), geometry.overlap + geometry.step) for length in shape]
    needed, room = (count * bytes_per_voxel(unet) / 1e9 for count in (math.prod(smallest), voxels))
    raise MemoryError(
        f"There is too little memory to predict: the smallest tile without seams, {tuple(smallest)}, needs about "
        f"{needed:.2g} GB, but there is room for {room:.2g} GB. Close other programs, raise {BUDGET}, "
        "or accept seams by naming a smaller tile_size."
    )


def _kept_per_voxel(unet: Any) -> float:
    """The values that the backward pass needs. A step takes more than these, never fewer."""
    geometry = Geometry.of(unet)
    blocks = [*unet.encoder.encoder_blocks[::2], unet.decoder.bottleneck, *unet.decoder.decoder_blocks[1::2]]
    total = 0.0
    for position, block in enumerate(blocks):
        level = geometry.depth - abs(geometry.depth - position)
        outputs = (block.conv1.out_channels + block.conv2.out_channels) * (1 + block.use_batch_norm)
        total += (block.conv1.in_channels + outputs) / 2 ** (level * geometry.dimensions)
    return total


def check_batch_fits(unet: Any, batch: int, patch: Sequence[int], device: torch.device, value_bytes: int) -> None:
    each = _kept_per_voxel(unet) * math.prod(patch) * value_bytes
    room = capacity(device)
    if batch * each > room:
        # The backward pass itself needs about half as much again.
        fitting = int(room / (1.5 * each))
        advice = f"a batch_size of {fitting} or less, or " if fitting else ""
        raise MemoryError(
            f"A batch of {batch} patches of {tuple(patch)} cannot fit in memory: it needs over "
            f"{batch * each / 1e9:.3g} GB, and {BUDGET if users_budget() else device.type} allows "
            f"{room / 1e9:.3g} GB. Try {advice}a smaller patch_size."
        )
