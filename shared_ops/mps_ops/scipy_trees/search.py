"""The nearest points, and the first points within a radius, of many queries in one cloud."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ..runtime import MAX_THREADS, map_ahead
from .distances import Rounding, build_tree, squared_distances

# The most candidates that a thread holds at once.
_CANDIDATES = 2**16
# The queries that are tried first, to see whether an attempt is worth making for all.
_SAMPLE = 16
# The most candidates in a radius that one query takes from a tree at once.
_RADIUS_WIDTH = 80
# The parts into which the points are cut if a radius holds more than that.
_PARTS = 4
# Measuring every point of a part up to this size is faster than a tree.
_SCANNED_PART = 512


class Found(NamedTuple):
    """The indices of some consecutive queries, each one's number of neighbours, and those one query after another."""

    queries: np.ndarray
    counts: np.ndarray
    neighbors: np.ndarray


def _duplicates(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each point the index of its first copy, and how many copies come before it.

    Points are grouped by a hash. A collision may split a group, which costs only speed.
    """
    hashes, places = np.zeros(len(points), np.uint64), np.arange(len(points))
    for bits in points.view(f"u{points.itemsize}").T:
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
    index_mask = np.uint64(2 ** len(points).bit_length() - 1)
    keys = np.sort(hashes & ~index_mask | places.astype(np.uint64))
    order = (keys & index_mask).astype(np.int64)
    suspects = np.flatnonzero(keys[1:] ^ keys[:-1] <= index_mask) + 1
    repeats = suspects[(points[order[suspects]] == points[order[suspects - 1]]).all(1)]
    starts = places.copy()
    starts[repeats] = 0
    starts = np.maximum.accumulate(starts)[repeats]
    first, earlier = places, np.zeros_like(places)
    first[order[repeats]], earlier[order[repeats]] = order[starts], repeats - starts
    return first, earlier


def _pieces(count: int, width: int) -> Iterator[slice]:
    """Cut ``count`` queries with ``width`` candidates each into even pieces of bounded memory."""
    pieces = math.ceil(count / max(1, _CANDIDATES // width))
    if pieces > 1:
        pieces += -pieces % MAX_THREADS  # No thread is then left with a last piece while the others wait.
    step = math.ceil(count / pieces)
    return (slice(start, start + step) for start in range(0, count, step))


def _sample(queries: np.ndarray) -> np.ndarray:
    return queries[:: len(queries) // _SAMPLE]


def _runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return ``arange(start, start + length)`` for each pair, one after another."""
    indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


class _Nearest:
    """Finds the ``k`` nearest points, in the order of distance and then index."""

    def __init__(self, points: np.ndarray, k: int) -> None:
        self._points, self._k, self._rounding = points, min(k, len(points)), Rounding(points)
        self.tree, self.width = build_tree(points), self._k + 1

    def _attempt(self, queries: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the best of ``width`` candidates, and for each query whether a point beyond them could be better."""
        distances, found = (each.reshape(len(queries), -1) for each in self.tree.query(queries, width))
        close = np.flatnonzero((distances[:, 1:] <= self._rounding.above(distances[:, :-1])).any(1))
        candidates = np.sort(found[close])
        squares = squared_distances(self._points[candidates], queries[close, None])
        found[close] = np.take_along_axis(candidates, squares.argsort(kind="stable"), 1)
        is_open = distances[:, -1] <= self._rounding.above(distances[:, self._k - 1])
        return found[:, : self._k], is_open & (width < len(self._points))

    def _table(self, queries: np.ndarray, width: int) -> np.ndarray:
        """Return the neighbours, of shape (queries, k). A tie for the last place doubles the candidates."""
        width = min(width, len(self._points))
        table = np.empty((len(queries), self._k), np.int64)
        for piece in _pieces(len(queries), width):
            some = queries[piece]
            # On a grid most queries have such a tie.
            if len(some) > 16 * _SAMPLE and self._attempt(_sample(some), width)[1].mean() > 0.5:
                table[piece] = self._table(some, 2 * width)
                continue
            table[piece], is_open = self._attempt(some, width)
            if is_open.any():
                table[piece][is_open] = self._table(some[is_open], 2 * width)
        return table

    def find(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's number of neighbours, and the neighbours one query after another."""
        return np.full(len(queries), self._k), self._table(queries, self.width).ravel()


class _WithinRadius:
    """Finds the ``cap`` points with the lowest indices that are strictly inside a radius.

    A tree cannot search by index. So where a radius is crowded, the points are cut into parts by index, each with a
    tree of its own, and those are searched in order until the cap is filled.
    """

    def __init__(self, points: np.ndarray, cap: int, squared_radius: float) -> None:
        self._points, self._cap, self._squared_radius = points, cap, points.dtype.type(squared_radius)
        radius, rounding = float(self._squared_radius) ** 0.5, Rounding(points)
        self._surely_inside, self._surely_outside = rounding.below(radius), rounding.above(radius)
        self.tree, self.width = build_tree(points), _RADIUS_WIDTH
        self._trees = {range(len(points)): self.tree}

    def _tree_of(self, part: range) -> KDTree:
        if part not in self._trees:
            self._trees[part] = build_tree(self.tree.data[part.start : part.stop])
        return self._trees[part]

    def _candidates(self, part: range, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and the indices in ``part`` of near points. ``len(part)`` fills up each row."""
        return self._tree_of(part).query(queries, self.width, distance_upper_bound=self._surely_outside)

    def _scan(self, part: range, queries: np.ndarray, places_left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many points of ``part`` each query takes, and those one query after another."""
        points = np.asfortranarray(self._points[part.start : part.stop])
        inside = squared_distances(points, queries[:, None]) < self._squared_radius
        totals = inside.sum(1)
        lengths = np.minimum(totals, places_left)
        return lengths, np.flatnonzero(inside)[_runs(totals.cumsum() - totals, lengths)] % len(part) + part.start

    def _collect(
        self, part: range, queries: np.ndarray, rows: np.ndarray, counts: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield rows of ``queries``, their numbers of further neighbours in ``part``, and those. Add to ``counts``."""
        some = queries[rows]
        if len(part) <= _SCANNED_PART:
            lengths, found = self._scan(part, some, self._cap - counts[rows])
            counts[rows] += lengths
            yield rows, lengths, found
            return
        if len(rows) <= 16 * _SAMPLE or (self._candidates(part, _sample(some))[1][:, -1] < len(part)).mean() <= 0.75:
            distances, found = self._candidates(part, some)
            is_crowded = found[:, -1] < len(part)
            row, column = np.divmod(
                np.flatnonzero((distances >= self._surely_inside) & (found < len(part))), self.width
            )
            outside = (
                squared_distances(self._points[part.start + found[row, column]], some[row]) >= self._squared_radius
            )
            found[row[outside], column[outside]] = found[is_crowded] = len(part)
            found = np.sort(found)[:, : self._cap]
            lengths = np.minimum((found < len(part)).sum(1), self._cap - counts[rows])
            counts[rows] += lengths
            yield rows, lengths, found[np.arange(found.shape[1]) < lengths[:, None]] + part.start
            rows = rows[is_crowded]
        for start, stop in itertools.pairwise(len(part) * cut // _PARTS for cut in range(_PARTS + 1)):
            rows = rows[counts[rows] < self._cap]
            if len(rows):
                yield from self._collect(part[start:stop], queries, rows, counts)

    def find(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's number of neighbours, and the neighbours one query after another."""
        counts = np.zeros(len(queries), np.int64)
        pieces = list(self._collect(range(len(self._points)), queries, np.arange(len(queries)), counts))
        neighbors, next_places = np.empty(counts.sum(), np.int64), counts.cumsum() - counts
        for rows, lengths, found in pieces:
            neighbors[_runs(next_places[rows], lengths)] = found
            next_places[rows] += lengths
        return counts, neighbors


def find_neighbors(
    points: np.ndarray,
    queries: np.ndarray,
    max_neighbors: int,
    squared_radius: float | None,
    skip_self: bool,
    in_threads: bool,
) -> list[Found]:
    """Search one cloud.

    Args:
        points: Contiguous finite coordinates, of shape (n, dim), whose squared distances do not overflow.
        queries: The same for the queries, of shape (m, dim). Neither side is empty.
        max_neighbors: The most neighbours of one query, at least 1.
        squared_radius: Find the first points by index within this radius or, if it is None, the nearest ones.
        skip_self: Whether the queries are the points, and none may find itself.
        in_threads: Whether to use the threads of ``map_ahead``.

    Returns:
        The neighbours of all queries in order, in pieces.
    """
    # A query first finds itself like any other point, so that all copies of it can share one search.
    wanted = max_neighbors + skip_self
    first_copy, earlier_copies = _duplicates(points)
    # Of many copies of a point, only the first few can be anyone's neighbours.
    kept = np.flatnonzero(earlier_copies < wanted).astype(np.min_scalar_type(len(points)))
    finder = (
        _Nearest(points[kept], wanted)
        if squared_radius is None
        else _WithinRadius(points[kept], wanted, squared_radius)
    )
    # Queries that lie together read the same parts of the tree, so they run together.
    if skip_self:
        order = kept[finder.tree.indices]
        order = order[earlier_copies[order] == 0]
    else:
        first_copy, earlier_copies = _duplicates(queries)
        order = np.flatnonzero(earlier_copies == 0)
        order = order[build_tree(queries[order], 256).indices]

    def search(piece: slice) -> tuple[np.ndarray, np.ndarray]:
        lengths, found = finder.find(queries[order[piece]])
        return lengths, kept[found]

    run = map_ahead if in_threads else map
    lengths, found = map(np.concatenate, zip(*run(search, _pieces(len(order), finder.width)), strict=True))
    places = np.empty_like(first_copy)
    places[order] = np.arange(len(order))
    places = places[first_copy]
    starts, counts = (lengths.cumsum() - lengths)[places], lengths[places]

    def in_query_order(piece: slice) -> Found:
        rows, sizes = np.arange(*piece.indices(len(queries))), counts[piece]
        neighbors = found[_runs(starts[piece], sizes)]
        if not skip_self:
            return Found(rows, sizes, neighbors)
        ends, is_kept = sizes.cumsum(), neighbors != rows.astype(found.dtype).repeat(sizes)
        has_self = np.zeros(len(sizes), bool)
        has_self[neighbors[~is_kept] - piece.start] = True
        has_spare = ~has_self & (sizes == wanted)
        is_kept[ends[has_spare] - 1] = False
        return Found(rows, sizes - (has_self | has_spare), neighbors[is_kept])

    return list(run(in_query_order, _pieces(len(queries), int(counts.mean()) + 1)))


def count_within_radius(points: np.ndarray, queries: np.ndarray, squared_radius: float) -> Iterator[np.ndarray]:
    """Yield how many points are surely within the radius, for a few queries at a time, without listing them."""
    tree, radius = build_tree(points), Rounding(points).below(squared_radius**0.5)
    if radius > 0:
        yield from map_ahead(
            lambda piece: tree.query_ball_point(queries[piece], radius, return_length=True), _pieces(len(queries), 256)
        )
