"""A feature map that never exists whole. Its planes are computed in order, and dropped once every reader has them."""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

# Takes the first plane and the one after the last, and returns them as (batch, channels, planes, height, width).
Planes = Callable[[int, int], Tensor]


class FeatureMap:
    """Computes planes when a reader first asks for them.

    Args:
        compute: What makes a slab.
        first: The first plane that any reader needs.
        depth: The number of planes in the whole map.
        thickness: The most planes in one slab.
    """

    def __init__(self, compute: Planes, first: int, depth: int, thickness: int) -> None:
        self._compute, self._done, self._depth, self._thickness = compute, first, depth, thickness
        # For each reader, the first plane that it will read, and the slabs that it has yet to read, by their start.
        self._queues: list[tuple[int, collections.deque[tuple[int, Tensor]]]] = []

    def _advance(self, stop: int) -> None:
        while (first := self._done) < stop:
            self._done = min(first + self._thickness, stop)
            slab = self._compute(first, self._done)
            for wanted_from, queue in self._queues:
                if self._done > wanted_from:
                    queue.append((first, slab))

    def reader(self, wanted_from: int, overlap: int = 0) -> Planes:
        """Return a function that reads planes, perhaps as a view, and gives zeros for those outside the map.

        Args:
            wanted_from: No read starts before this plane.
            overlap: Each read starts no more than this many planes before the end of the one before it.
        """
        queue: collections.deque[tuple[int, Tensor]] = collections.deque()
        self._queues.append((wanted_from, queue))

        def read(start: int, stop: int) -> Tensor:
            self._advance(min(stop, self._depth))
            parts = [slab[:, :, max(start - first, 0) : stop - first] for first, slab in queue if first < stop]
            if start < 0 or stop > self._depth:
                zeros = parts[0].new_zeros(*parts[0].shape[:2], 1, *parts[0].shape[3:])
                parts = [*[zeros] * -start, *parts, *[zeros] * (stop - self._depth)]
            planes = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
            while queue and queue[0][0] < stop - overlap:
                first, slab = queue.popleft()
                if stop - overlap < first + slab.shape[2]:
                    # A view would keep the whole slab alive.
                    queue.appendleft((stop - overlap, slab[:, :, stop - overlap - first :].clone()))
            return planes

        return read
