"""Neighbour search in plain torch, on tiles of the distance matrix.

A tile has a row for each query and a column for each candidate. NaN marks a pair that must not become an edge. The host
waits for each tile, so no long command buffer can build up.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import limits
from .clouds import Clouds, squared_distances

# The most distances in a tile. Older releases of torch get masks of a million elements wrong on mps.
_TILE_SIZE = 2**18
# The most distances in a tile that several small clouds share, where those between two clouds are wasted.
_SHARED_TILE_SIZE = 2**14


class Search(NamedTuple):
    """What to look for.

    Attributes:
        max_neighbors: The most neighbours of one query.
        squared_radius: Find the first points by index within this radius or, if it is None, the nearest ones.
        skip_self: Whether the queries are the points themselves, and none may find itself.
        flip: Whether the first row of the edges holds the points, instead of the queries.
    """

    max_neighbors: int
    squared_radius: float | None = None
    skip_self: bool = False
    flip: bool = False


class _Tile(NamedTuple):
    rows: range  # indices of queries
    columns: range  # indices of points
    several_clouds: bool = False


def matching_clouds(points: Clouds, queries: Clouds) -> list[tuple[range, range]]:
    """Check the values, and return the indices of the queries and of the points in each cloud that has both."""
    columns = points.index_ranges()
    rows = columns if queries is points else queries.index_ranges()
    return [(rows[cloud], columns[cloud]) for cloud in rows if cloud in columns]


def most_edges(clouds: list[tuple[range, range]], search: Search) -> int:
    """Return the edges of a search for the nearest points in ``matching_clouds``. A radius has at most that many."""
    return sum(len(rows) * min(search.max_neighbors, len(columns) - search.skip_self) for rows, columns in clouds)


def _tiles(points: Clouds, queries: Clouds) -> Iterator[_Tile]:
    """Yield tiles that pair each query with its whole cloud. A large cloud has many, and small clouds share one."""
    pending = None  # the latest tile, held back in case the next cloud fits into it too
    for rows, columns in matching_clouds(points, queries):
        if pending is not None:
            grown = _Tile(range(pending.rows.start, rows.stop), range(pending.columns.start, columns.stop), True)
            if len(grown.rows) * len(grown.columns) <= _SHARED_TILE_SIZE:
                pending = grown
                continue
        rows_per_tile = max(1, _TILE_SIZE // len(columns))
        for start in range(0, len(rows), rows_per_tile):
            if pending is not None:
                yield pending
            pending = _Tile(rows[start : start + rows_per_tile], columns)
    if pending is not None:
        yield pending


def _within_radius(distances: Tensor, squared_radius: float, max_neighbors: int) -> Tensor:
    """Return the (row, column) pairs of each row's first distances below the radius, of shape (pairs, 2)."""
    inside = distances < squared_radius
    return (inside & (inside.cumsum(1, dtype=torch.int32) <= max_neighbors)).nonzero()


def _k_nearest(distances: Tensor, k: int) -> Tensor:
    """Return the (row, column) pairs of each row's ``k`` smallest distances in order, of shape (pairs, 2).

    Neither ``topk`` nor ``sort`` breaks ties the same way on every device, so here the lowest column wins each tie.
    """
    k = min(k, distances.shape[1])
    # A distance that overflowed is still a neighbour, so only excluded pairs may be infinite.
    excluded = distances.isnan()
    distances = distances.clamp(max=torch.finfo(distances.dtype).max).masked_fill_(excluded, math.inf)

    # Keep all columns below the k-th distance, and then the first of those that equal it.
    kth_distance = distances.topk(k, largest=False).values[:, -1:]
    nearer, tied = distances < kth_distance, distances == kth_distance
    places_left = k - nearer.sum(1, keepdim=True)
    kept = nearer | (tied & (tied.cumsum(1, dtype=torch.int32) <= places_left))
    columns = kept.nonzero()[:, 1].reshape(-1, k)

    # Sort those by distance, and again by a key without ties: the rank of the distance, then the column's place.
    values, order = distances.gather(1, columns).sort()
    ranks = (values != values.roll(1, 1)).cumsum(1)
    # Older releases of torch sort int64 wrongly on mps.
    keys = (ranks * k + order).to(torch.int32 if k < 2**15 else torch.int64)
    columns = columns.gather(1, order.gather(1, keys.argsort()))

    rows, places = values.isfinite().nonzero().T
    return torch.stack([rows, columns[rows, places]], 1)


def _distances(points: Clouds, queries: Clouds, search: Search) -> Iterator[tuple[_Tile, Tensor]]:
    """Check the values, and yield each tile with its squared distances."""
    point_axes, query_axes = points.points.T.contiguous(), queries.points.T.contiguous()
    for tile in _tiles(points, queries):
        if search.max_neighbors == 0:
            break  # asking for the first tile has checked the values
        rows, columns = slice(tile.rows.start, tile.rows.stop), slice(tile.columns.start, tile.columns.stop)
        distances = squared_distances(point_axes[:, None, columns], query_axes[:, rows, None])
        if tile.several_clouds and points.batch is not None and queries.batch is not None:
            distances.masked_fill_(points.batch[columns] != queries.batch[rows, None], math.nan)
        if search.skip_self:
            distances.diagonal(rows.start - columns.start).fill_(math.nan)
        yield tile, distances


def _require_room(points: Clouds, queries: Clouds, search: Search) -> None:
    """Refuse a search with too many edges, without keeping any. The clouds' sizes tell for all but a radius."""
    device, at_most = points.points.device, most_edges(matching_clouds(points, queries), search)
    if search.squared_radius is None:
        limits.require_room_for_edges(points.op, at_most, device)
    elif at_most > limits.max_edges(device):
        edges = 0
        for _, distances in _distances(points, queries, search):
            edges += int((distances < search.squared_radius).sum(1).clamp(max=search.max_neighbors).sum())
            limits.require_room_for_edges(points.op, edges, device)


def find_edges(points: Clouds, queries: Clouds, search: Search) -> Tensor:
    """Check the values, and return indices into ``queries`` and into ``points``, of shape (2, edges)."""
    # A radius usually holds few points, whatever its cap, so its edges are counted only once they prove to be many.
    is_checked = search.squared_radius is None
    if is_checked and queries.count * search.max_neighbors > limits.FEW_EDGES:
        _require_room(points, queries, search)
    found, count = [points.points.new_empty(0, 2, dtype=torch.int64)], 0
    for tile, distances in _distances(points, queries, search):
        if search.squared_radius is None:
            pairs = _k_nearest(distances, search.max_neighbors)
        else:
            pairs = _within_radius(distances, search.squared_radius, search.max_neighbors)
        found.append(pairs + pairs.new_tensor([tile.rows.start, tile.columns.start]))
        count += len(pairs)
        if count > limits.FEW_EDGES and not is_checked:
            _require_room(points, queries, search)
            is_checked = True
    edges = torch.cat(found).T
    return (edges.flip(0) if search.flip else edges).contiguous()
