"""Neighbour search on the CPU for large clouds, each in a k-d tree of SciPy's."""

import torch
from torch import Tensor

from . import limits
from .clouds import Clouds, fits_scipy
from .plain_neighbors import Search, matching_clouds, most_edges

# What a tree costs for each query, point and cloud, in pairs that plain torch compares in the same time.
_QUERY_COST, _POINT_COST, _CLOUD_COST = 256, 32, 2**16


def is_faster(points: Clouds, queries: Clouds) -> bool:
    """Return whether SciPy is installed, can serve, and is faster than plain torch."""
    cost = _QUERY_COST * queries.count + _POINT_COST * points.count
    if points.count * queries.count <= cost + _CLOUD_COST or not (fits_scipy(points) and fits_scipy(queries)):
        return False
    clouds = matching_clouds(points, queries)
    return sum(len(rows) * len(columns) for rows, columns in clouds) > cost + _CLOUD_COST * len(clouds)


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

    found = [
        scipy_trees.find_neighbors(cloud, its_queries, search.max_neighbors, search.squared_radius, search.skip_self)
        for cloud, its_queries in arrays
    ]
    out = torch.empty(2, sum(len(neighbors) for _, neighbors in found), dtype=torch.int64, device=device)
    query_row, point_row = out.numpy()[:: -1 if search.flip else 1]
    start = 0
    for (rows, columns), (counts, neighbors) in zip(clouds, found, strict=True):
        place = slice(start, start := start + len(neighbors))
        query_row[place] = torch.arange(rows.start, rows.stop, device=device).numpy().repeat(counts)
        point_row[place] = neighbors
        point_row[place] += columns.start
    return out
