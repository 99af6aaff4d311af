"""Cut an image into tiles whose cores, put together, equal one pass of the UNet over all of it."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Box = tuple[slice, ...]


class Tile(NamedTuple):
    """In the image's coordinates. The network reads the ``window``, and is right in the ``core``."""

    window: Box
    core: Box


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def relative(box: Box, to: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, to, strict=True))


def intersection(first: Box, second: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if min(lengths(box)) > 0 else None


@dataclass(frozen=True)
class Geometry:
    dimensions: int
    depth: int
    blurs: bool  # N2V2's pooling reaches further

    @classmethod
    def of(cls, unet: Any) -> "Geometry":
        return cls(unet.final_conv.weight.dim() - 2, len(unet.encoder.encoder_blocks) // 2, unet.decoder.n2v2)

    @property
    def step(self) -> int:
        """Windows start at multiples of this, so that they all pool the same voxels together."""
        return 2**self.depth

    @property
    def halo(self) -> int:
        """How far into a window its edge is felt. Each block has two convolutions, which reach one voxel each."""
        reach = 0
        for _ in range(self.depth):
            reach = (reach + 2 + 1 + self.blurs) // 2
        reach += 2
        for _ in range(self.depth):
            reach = 2 * reach + 1 + 2
        return reach

    @property
    def overlap(self) -> int:
        return self.padded(2 * self.halo)

    def padded(self, length: int) -> int:
        return -(-length // self.step) * self.step

    def voxels(self, shape: Sequence[int]) -> int:
        return math.prod(map(self.padded, shape))

    def overlap_within(self, size: int) -> int:
        """The overlap that is exact or, if a tile is too short for that, half of the tile."""
        return self.overlap if size > self.overlap else size // 2 // self.step * self.step

    def _cut(self, length: int, size: int) -> list[tuple[slice, slice]]:
        last, overlap = self.padded(length) - size, self.overlap_within(size)
        starts = [*range(0, last, size - overlap), max(0, last)]
        seams = [0, *(start + size - overlap // 2 for start in starts[:-1]), length]
        return [
            (slice(start, min(start + size, length)), slice(*core))
            for start, core in zip(starts, itertools.pairwise(seams), strict=True)
        ]

    def tiles(self, shape: Sequence[int], size: Sequence[int]) -> list[Tile]:
        """Tiles of a size whose sides are multiples of ``step``. Their windows end where the image does."""
        cuts = itertools.product(*(self._cut(*pair) for pair in zip(shape, size, strict=True)))
        return [Tile(*zip(*sides, strict=True)) for sides in cuts]

    def _sides(self, length: int) -> list[tuple[int, int]]:
        """Each length that a tile could usefully have along an axis, shortest first, and how many it takes."""
        fresh = self.padded(length) - self.overlap
        counts = range(max(1, fresh // self.step), 1, -1)
        fewest = {self.overlap + self.padded(-(-fresh // count)): count for count in counts}
        return [*fewest.items(), (self.padded(length), 1)]

    def best_size(self, shape: Sequence[int], most_voxels: int) -> tuple[int, ...] | None:
        """The size within the limit with which the least is computed, or None if no exact tile is that small."""
        if self.voxels(shape) <= most_voxels:
            return tuple(map(self.padded, shape))
        *leading, last = map(self._sides, shape)
        plans = []
        for sides in itertools.product(*leading):
            room = most_voxels // math.prod(size for size, _ in sides)
            if fitting := bisect.bisect_right(last, (room, math.inf)):
                sizes, counts = zip(*sides, last[fitting - 1], strict=True)
                plans.append((math.prod(sizes) * math.prod(counts), math.prod(counts), sizes))
        return min(plans)[2] if plans else None
