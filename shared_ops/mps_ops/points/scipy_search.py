"""Neighbour search on the CPU for large clouds, each in a k-d tree of SciPy's."""

import itertools

import torch
from torch import Tensor

from ..runtime import map_ahead
from . import limits
from .clouds import Clouds, fits_scipy
from .plain_neighbors import Search, matching_clouds, most_edges

# What a tree costs for each query, point and cloud, in pairs that plain torch compares in the same time.
_QUERY_COST, _POINT_COST, _CLOUD_COST = 256, 40, 2**16
# Plain torch compares this many times as many pairs for a radius.
_RADIUS_FACTOR = 4
# If the queries are spread over at least this many clouds, each thread takes whole clouds. Otherwise they share each.
_MANY_CLOUDS = 8


def is_faster(points: Clouds, queries: Clouds, search: Search) -> bool:
    """Return whether SciPy is installed, can serve, and is faster than plain torch."""
    factor = 1 if search.squared_radius is None else _RADIUS_FACTOR

    def cost(clouds: int) -> int:
        return factor * (_QUERY_COST * queries.count + _POINT_COST * points.count + _CLOUD_COST * clouds)

    if points.count * queries.count <= cost(1) or not (fits_scipy(points) and fits_scipy(queries)):
        return False
    clouds = matching_clouds(points, queries)
    return sum(len(rows) * len(columns) for rows, columns in clouds) > cost(len(clouds))


def find_edges(points: Clouds, queries: Clouds, search: Search) -> Tensor:
    """Check the values, and return indices into ``queries`` and into ``points``, of shape (2, edges)."""
    from .. import scipy_trees  # The base install has no SciPy.

    device, clouds = points.points.device, matching_clouds(points, queries)
    x, y = points.points.numpy(), queries.points.numpy()
    arrays = [(x[columns.start : columns.stop], y[rows.start : rows.stop]) for rows, columns in clouds]
    if search.squared_radius is None:
        limits.require_room_for_edges(points.op, most_edges(clouds, search), device)
    elif most_edges(clouds, search) > limits.max_edges(device):
        edges = 0
        for pair in arrays:
            for counts in scipy_trees.count_within_radius(*pair, search.squared_radius):
                edges += int((counts - search.skip_self).clip(0, search.max_neighbors).sum())
                limits.require_room_for_edges(points.op, edges, device)

    options = search.max_neighbors, search.squared_radius, search.skip_self
    is_shared = _MANY_CLOUDS * max(len(rows) for rows, _ in clouds) > queries.count + _MANY_CLOUDS
    run = map if is_shared else map_ahead
    found = run(lambda pair: scipy_trees.find_neighbors(pair[0], pair[1], *options, in_threads=is_shared), arrays)
    pieces = [(cloud, piece) for cloud, its_pieces in zip(clouds, found, strict=True) for piece in its_pieces]
    ends = list(itertools.accumulate(len(piece.neighbors) for _, piece in pieces))
    out = torch.empty(2, ends[-1], dtype=torch.int64, device=device)
    query_row, point_row = out.numpy()[:: -1 if search.flip else 1]

    def write(number: int) -> None:
        (rows, columns), piece = pieces[number]
        place = slice(ends[number] - len(piece.neighbors), ends[number])
        query_row[place] = (piece.queries + rows.start).repeat(piece.counts)
        point_row[place] = piece.neighbors
        point_row[place] += columns.start

    list(map_ahead(write, range(len(pieces))))
    return out
