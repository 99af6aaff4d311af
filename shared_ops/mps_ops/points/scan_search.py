"""Neighbour search by a scan of each query's cloud on the GPU, for small clouds and for many coordinates."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import with_commits
from .clouds import Clouds, cloud_libraries
from .plain_neighbors import Search

_ANY_DIM_LIBRARY, _THREE_D_LIBRARY = cloud_libraries("search.metal", "scan_search.metal")
# The lanes that serve one query. It is also the points in a block, and the neighbours that one pass of knn finds.
_SIMD_WIDTH = 32
# From this many points on, each block gets a bounding box by which a search can skip it.
MIN_POINTS_FOR_BOXES = 4096
# The coordinates that one launch may visit if no block is skipped, which keeps it short for macOS's watchdog.
_WORK_PER_LAUNCH = 4 * 10**9
# What a query costs, in those units, even if it visits no point.
_MIN_WORK_PER_QUERY = 256
# One threadgroup's worth.
_MIN_QUERIES_PER_LAUNCH = 8


class Counted(NamedTuple):
    """What the first pass of a scan has found.

    Attributes:
        ends: Where each query's edges end, int64 with at least one entry for each query.
        edges: Their total.
        out_of_reach: Whether a query needs more points than it may scan. For a radius, the counts are then wrong.
    """

    ends: Tensor
    edges: int
    out_of_reach: bool


class ScanSearch:
    """One search: a pass that counts each query's neighbours, and then passes that write the edges.

    A query may scan ``reach`` points.
    """

    def __init__(self, points: Clouds, queries: Clouds, search: Search, reach: int) -> None:
        self._points, self._queries, self._search, self._reach = points, queries, search, reach
        self._library = _THREE_D_LIBRARY if points.dim == 3 else _ANY_DIM_LIBRARY
        self._work_per_query = max(reach * points.dim, _MIN_WORK_PER_QUERY)
        boxes, blocks = self._block_boxes()
        self._batch, has_batch = points.batch_for_kernel()
        # Five flags follow the counts, so one host wait brings them all: the reach's, and two for each side's faults.
        self._counts = self._batch.new_zeros(queries.count + 5, dtype=torch.int32)
        searched = points.points if points.dim == 3 else self._interleaved()
        self._buffers = searched, self._batch, boxes, queries.points, queries.batch_for_kernel()[0], self._counts
        options = int(search.skip_self), search.max_neighbors, int(search.flip)
        self._scalars = points.count, points.dim, has_batch, blocks, *options

    def _interleaved(self) -> Tensor:
        """Return the points axis by axis within each block, of shape (blocks, dim, 32)."""
        points, count, dim = self._points.points, self._points.count, self._points.dim
        out = points.new_empty(math.ceil(count / _SIMD_WIDTH), dim, _SIMD_WIDTH)
        self._library.launch("interleave_blocks", points, out, count, dim, threads=out.numel())
        return out

    def _block_boxes(self) -> tuple[Tensor, int]:
        """Return the blocks' bounding boxes and their number, or a placeholder and 0 if there are few points."""
        points, count, dim = self._points.points, self._points.count, self._points.dim
        if count < MIN_POINTS_FOR_BOXES:
            return points, 0
        blocks = math.ceil(count / _SIMD_WIDTH)
        boxes = points.new_empty(2 * dim, blocks)
        self._library.launch("block_boxes", points, boxes, count, dim, blocks, threads=blocks)
        return boxes, blocks

    def _launch(self, name: str, last_argument: float, ends: Tensor, out: Tensor, edges: int, work: int) -> None:
        """Run a kernel over all queries, in as many launches as ``work`` for each query calls for."""
        queries_per_launch = max(_MIN_QUERIES_PER_LAUNCH, _WORK_PER_LAUNCH // work)
        limits = self._queries.count, self._reach
        for begin in with_commits(range(0, self._queries.count, queries_per_launch), out.device):
            end = min(begin + queries_per_launch, self._queries.count)
            arguments = *self._buffers, ends, out, *self._scalars, edges, *limits, begin, end, last_argument
            self._library.launch(name, *arguments, threads=_SIMD_WIDTH * (end - begin))

    def count(self) -> Counted:
        """Check the values, and count the edges. The host waits here."""
        points, queries, squared_radius = self._points, self._queries, self._search.squared_radius
        points.launch_inspection(self._library, self._counts, queries.count + 1)
        if queries is not points:
            queries.launch_inspection(self._library, self._counts, queries.count + 3)
        unused = self._batch  # with no edges to write, a kernel touches neither `ends` nor `out`
        if squared_radius is None:
            self._launch("knn_search", 0, unused, unused, 0, _MIN_WORK_PER_QUERY)
        else:
            self._launch("radius_search", squared_radius, unused, unused, 0, self._work_per_query)
        ends = self._counts.cumsum(0)
        # The sum runs on through the five flags, so they are the differences of its last six entries.
        tail = ends[-6:].tolist()
        out_of_reach, *faults = (after - before for before, after in itertools.pairwise(tail))
        points.raise_if_faulty(*faults[:2])
        queries.raise_if_faulty(*faults[2:])
        return Counted(ends, tail[0], bool(out_of_reach))

    def write(self, ends: Tensor, out: Tensor) -> None:
        """Fill ``out``, of shape (2, edges), given where each query's edges end."""
        if self._search.squared_radius is None:
            for known in with_commits(range(0, min(self._search.max_neighbors, self._reach), _SIMD_WIDTH), out.device):
                self._launch("knn_search", known, ends, out, out.shape[1], self._work_per_query)
        else:
            self._launch("radius_search", self._search.squared_radius, ends, out, out.shape[1], self._work_per_query)
