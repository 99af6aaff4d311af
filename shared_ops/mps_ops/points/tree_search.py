"""Neighbour search in a k-d tree on the GPU, for large clouds."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime import with_commits
from .clouds import Clouds, cloud_libraries
from .limits import require_room_for_edges
from .plain_neighbors import Search
from .tree import CHILDREN, build_tree, sort_into_cells

_ANY_DIM_LIBRARY, _THREE_D_LIBRARY = cloud_libraries("search.metal", "tree_search.metal")
# The nodes that all queries of one launch may visit together, which keeps it short for macOS's watchdog.
_VISITS_PER_LAUNCH = 2**24
# The nodes that a query may visit at first. Among evenly spread points in 3-D, it needs about 25.
_FIRST_VISITS = 256
# A threadgroup holds its place until its slowest query ends, so it is small.
_GROUP_SIZE = 128
# A tree of up to this many points stays in a laptop's cache, in whatever order the queries come.
_CACHED_POINTS = 2**17


class TreeSearch:
    """One search among checked float32 clouds. Making it builds the tree."""

    def __init__(self, points: Clouds, queries: Clouds, search: Search) -> None:
        self._points, self._search = points, search
        tree = build_tree(points)
        self._nodes = len(tree.lowest)
        # Queries that lie together read the same nodes, so they run together.
        if queries is points:
            self._query_order = tree.order
        elif points.count > _CACHED_POINTS:
            self._query_order = sort_into_cells(queries, CHILDREN**2)[1]
        else:
            self._query_order = torch.arange(queries.count, dtype=torch.int32, device=tree.order.device)
        batch, has_batch = points.batch_for_kernel()
        squared_radius = -1.0 if search.squared_radius is None else search.squared_radius
        buffers = *tree, batch, queries.points, queries.batch_for_kernel()[0]
        scalars = points.count, self._nodes, points.dim, has_batch, int(search.skip_self), squared_radius
        self._arguments = *buffers, *scalars

    def _attempts(self, name: str, *own_arguments: object) -> Iterator[None]:
        """Run a kernel until it has finished every query. After each attempt, the host waits and this yields.

        A query may have to visit the whole tree, as the centre of a sphere of points does. So its visits are limited,
        and the queries that need more try again, with a higher limit and fewer of them in each launch.
        """
        library = _THREE_D_LIBRARY if self._points.dim == 3 else _ANY_DIM_LIBRARY
        todo, left, visits = self._query_order, len(self._query_order), _FIRST_VISITS
        while left:
            unfinished = todo.new_zeros(1 + len(self._query_order))
            per_launch = max(1, _VISITS_PER_LAUNCH // visits)
            for begin in with_commits(range(0, left, per_launch), todo.device):
                end = min(begin + per_launch, left)
                arguments = *self._arguments, todo, unfinished, begin, end, visits, *own_arguments
                library.launch(name, *arguments, threads=CHILDREN * (end - begin), group=_GROUP_SIZE)
            left, todo = int(unfinished[0]), unfinished[1:]
            # No walk visits a node twice, so with that many visits each attempt gets further.
            visits = max(visits, min(4 * visits, self._nodes))
            yield

    def count(self) -> tuple[Tensor, int]:
        """Return where each query's edges within the radius end, and their total."""
        counts = torch.empty_like(self._query_order)
        for _ in self._attempts("tree_count", counts, self._search.max_neighbors):
            ends = counts.cumsum(0)
            edges = int(ends[-1])
            # A radius that holds far too many points is refused before all are counted.
            require_room_for_edges(self._points.op, edges, ends.device)
        return ends, edges

    def write(self, ends: Tensor, out: Tensor) -> None:
        """Fill ``out``, of shape (2, edges), given where each query's edges end."""
        written = torch.zeros_like(self._query_order)
        arguments = self._points.points, ends, written, out, int(self._search.flip), out.shape[1]
        for _ in self._attempts("tree_edges", *arguments):
            pass
