"""Cut an image into tiles whose cores, put together, equal one pass of the UNet over the whole image."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from careamics.models.unet import UNet
from torch import Tensor, nn

from mps_ops.layer_settings import common_size

from ..._core.guard import why_not_stock
from .._compat import CONV_BLOCK, MAX_BLUR_POOL, UNET_DECODERS, UNET_ENCODERS
from .blocks import is_linear_doubling, is_same_convolution

if TYPE_CHECKING:
    from careamics.models.unet.layers import Conv_Block

# A rectangular part of an image: one slice for each spatial axis.
Box = tuple[slice, ...]

# A thinner slab would need less memory, but each convolution reads two planes more than it computes.
_MIN_SLAB_PLANES = 8
_NORMS = nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_DROPOUTS = nn.Dropout, nn.Dropout2d, nn.Dropout3d


class Tile(NamedTuple):
    """The network reads the ``window``, and its result is kept in the ``core``. Both are in the image's coordinates."""

    window: Box
    core: Box


def box_shape(box: Box) -> tuple[int, ...]:
    """Return the box's length along each axis."""
    return tuple(side.stop - side.start for side in box)


def relative_to(box: Box, outer: Box) -> Box:
    """Return ``box`` in coordinates that start at the corner of ``outer``."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def intersection(first: Box, second: Box) -> Box | None:
    """Return the part that two boxes share, or None if it is empty."""
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if min(box_shape(box)) > 0 else None


def crop(x: Tensor, box: Box) -> Tensor:
    """Return a view of a box of ``x``, whose shape is ``(batch, channels, *spatial)``."""
    return x[slice(None), slice(None), *box]


def _is_stock(layer: object, *kinds: type) -> bool:
    return bool(kinds) and not why_not_stock(layer, kinds, hooks=False)


def _is_known_block(block: Any) -> bool:
    return (
        _is_stock(block, CONV_BLOCK)
        and all(is_same_convolution(conv, 3) for conv in (block.conv1, block.conv2))
        and all(_is_stock(norm, *_NORMS) for norm in (block.batch_norm1, block.batch_norm2))
        and (block.dropout is None or _is_stock(block.dropout, *_DROPOUTS))
    )


def _is_known_pooling(pool: Any, blurs: bool) -> bool:
    """Return whether a layer halves each side, with N2V2's blur or without it."""
    if blurs:
        is_blur = _is_stock(pool, MAX_BLUR_POOL)
        return is_blur and (pool.max_pool_size, pool.stride, common_size(pool.kernel.shape[-2:])) == (2, 2, 3)
    settings = ("kernel_size", "stride", "padding", "dilation")
    is_max = _is_stock(pool, nn.MaxPool2d, nn.MaxPool3d)
    return is_max and [common_size(getattr(pool, name)) for name in settings] == [2, 2, 0, 1]


def has_known_geometry(network: Any) -> bool:
    """Return whether the network is upstream's UNet with stock parts, but for its activations and its hooks.

    We know the receptive field of no other network.
    """
    if not (
        _is_stock(network, UNet)
        and _is_stock(network.encoder, *UNET_ENCODERS)
        and _is_stock(network.decoder, *UNET_DECODERS)
    ):
        return False
    down, up = network.encoder.encoder_blocks, network.decoder.decoder_blocks
    return (
        len(down) == len(up)
        and all(map(_is_known_block, conv_blocks(network)))
        and all(_is_known_pooling(pool, network.decoder.n2v2) for pool in down[1::2])
        and all(_is_stock(upsample, nn.Upsample) and is_linear_doubling(upsample) for upsample in up[::2])
        and is_same_convolution(network.final_conv, 1)
    )


def conv_blocks(unet: UNet) -> list["Conv_Block"]:
    """Return the UNet's blocks of two convolutions, in the order in which they run."""
    # The encoder's list alternates blocks with pooling, and the decoder's alternates upsampling with blocks.
    return [*unet.encoder.encoder_blocks[::2], unet.decoder.bottleneck, *unet.decoder.decoder_blocks[1::2]]


@dataclass(frozen=True)
class Geometry:
    """What decides how a UNet's input can be tiled. All lengths are in voxels of the input.

    Attributes:
        dimensions: The number of spatial axes, 2 or 3.
        depth: The number of poolings.
        blurs: Whether the pooling is N2V2's, whose blur reaches one voxel further.
    """

    dimensions: int
    depth: int
    blurs: bool

    @classmethod
    def of(cls, unet: UNet) -> Self:
        """Read the geometry off a network."""
        return cls(unet.final_conv.weight.dim() - 2, len(unet.encoder.encoder_blocks) // 2, unet.decoder.n2v2)

    @property
    def step(self) -> int:
        """The total pooling factor. Windows start at multiples of it, so that they all pool the same voxels."""
        return 2**self.depth

    @property
    def halo(self) -> int:
        """How far from a window's edge the result differs from that of the whole image."""
        block_reach = 2  # Each of a block's two convolutions reaches one voxel.
        reach = 0
        for _ in range(self.depth):
            reach = math.ceil((reach + block_reach + self.blurs) / 2)
        reach += block_reach
        for _ in range(self.depth):
            # Upsampling doubles the reach, and interpolates from one voxel further.
            reach = 2 * reach + 1 + block_reach
        return reach

    @property
    def overlap(self) -> int:
        """The overlap of neighbouring windows that leaves no seam."""
        return self.padded(2 * self.halo)

    @property
    def slab_planes(self) -> int:
        """The thickness of the slabs in which a tile is swept along Z."""
        return self.padded(_MIN_SLAB_PLANES)

    def padded(self, length: int) -> int:
        """Round a length up to one that the network takes."""
        return math.ceil(length / self.step) * self.step

    def padded_voxels(self, shape: Sequence[int]) -> int:
        """Return the number of voxels that the network computes for an input of this spatial shape."""
        return math.prod(map(self.padded, shape))

    def _cut_axis(self, length: int, tile_side: int) -> list[tuple[slice, slice]]:
        """Return the window and the core of each tile along one axis."""
        # A tile that is too short for the seamless overlap overlaps by half.
        overlap = self.overlap if tile_side > self.overlap else tile_side // 2 // self.step * self.step
        last_start = max(0, self.padded(length) - tile_side)
        starts = [*range(0, last_start, tile_side - overlap), last_start]
        core_edges = [0, *(start + tile_side - overlap // 2 for start in starts[:-1]), length]
        return [
            (slice(start, min(start + tile_side, length)), slice(*core))
            for start, core in zip(starts, itertools.pairwise(core_edges), strict=True)
        ]

    def tiles(self, shape: Sequence[int], tile_size: Sequence[int]) -> list[Tile]:
        """Cut an image into tiles. No window reaches beyond the image.

        Args:
            shape: The image's spatial shape.
            tile_size: The sides of a window, which are multiples of ``step``.
        """
        cuts_by_axis = [self._cut_axis(length, side) for length, side in zip(shape, tile_size, strict=True)]
        return [
            Tile(window=tuple(window for window, _ in cuts), core=tuple(core for _, core in cuts))
            for cuts in itertools.product(*cuts_by_axis)
        ]

    def computed_voxels(self, shape: Sequence[int], tile_size: Sequence[int]) -> int:
        """Return the number of voxels in all the windows of an image's tiles."""
        return math.prod(
            sum(self.padded(window.stop - window.start) for window, _ in self._cut_axis(length, side))
            for length, side in zip(shape, tile_size, strict=True)
        )

    def _candidate_sides(self, length: int) -> list[tuple[int, int]]:
        """Return each side that a tile could usefully have along an axis, shortest first, with the count of tiles."""
        # With n tiles of some side, the axis is covered up to overlap + n × (side − overlap).
        beyond_overlap = self.padded(length) - self.overlap
        count_by_side = {}
        # Counting down leaves the lowest count where several give the same side.
        for count in range(beyond_overlap // self.step, 1, -1):
            count_by_side[self.overlap + self.padded(math.ceil(beyond_overlap / count))] = count
        return [*count_by_side.items(), (self.padded(length), 1)]

    def best_tile_size(self, shape: Sequence[int], max_voxels: int, extra_planes: int = 0) -> tuple[int, ...] | None:
        """Return the tile size that computes the fewest voxels in all, or None if no seamless tile is small enough.

        Args:
            shape: The image's spatial shape.
            max_voxels: The most voxels that one tile may have.
            extra_planes: For that limit, a tile counts as this much longer along its first axis.
        """
        whole = tuple(map(self.padded, shape))
        if (whole[0] + extra_planes) * math.prod(whole[1:]) <= max_voxels:
            return whole
        *leading_axes, last_axis = map(self._candidate_sides, shape)
        plans = []
        # Try every combination for the leading axes, with the longest side that then fits along the last.
        for leading in itertools.product(*leading_axes):
            first, *others = (side for side, _ in leading)
            longest_side = max_voxels // ((first + extra_planes) * math.prod(others))
            if fitting := bisect.bisect_right(last_axis, (longest_side, math.inf)):
                tile_size, counts = zip(*leading, last_axis[fitting - 1], strict=True)
                tile_count = math.prod(counts)
                plans.append((math.prod(tile_size) * tile_count, tile_count, tile_size))
        if not plans:
            return None
        _, _, tile_size = min(plans)
        return tile_size
