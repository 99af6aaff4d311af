"""Farthest point sampling of one cloud, in which a step visits only the points that it can change."""

import math

import numpy as np

from .distances import Rounding, build_tree, squared_distances

# The first samples reach so many points that measuring them all is faster than listing them.
_FULL_STEPS = 512


def farthest_points(points: np.ndarray, start: int, samples: int) -> np.ndarray:
    """Sample points, each the first of those that are farthest from all before it.

    Args:
        points: Finite coordinates, of shape (n, dim), whose squared distances do not overflow.
        start: The index of the first sample.
        samples: Their number, from 1 to n.

    Returns:
        The indices, of shape (samples,).
    """
    rounding, width = Rounding(points), math.isqrt(len(points)) + 1
    # The tree gets the points in the order of a first tree, so that a step reads neighbouring memory.
    order = build_tree(points, 256).indices
    in_order = points[order]
    tree = build_tree(in_order, 64)
    # Each point's squared distance to its nearest sample, in the rows of a square. Padding and samples have -1.
    distances = np.full(width * width, -1, points.dtype)
    distances[: len(points)] = np.inf
    rows, row_bounds = distances.reshape(width, width), np.full(width, np.inf, points.dtype)
    axis_by_axis, everywhere = np.asfortranarray(points), distances[: len(points)]
    chosen, latest, largest = np.empty(samples, np.int64), start, math.inf
    for step in range(samples):
        if largest == 0:
            # Only copies of samples are left, and they all tie.
            chosen[step:] = np.flatnonzero(distances == 0)[: samples - step]
            break
        chosen[step] = latest
        if step < _FULL_STEPS:
            np.minimum(everywhere, squared_distances(axis_by_axis, points[latest]), out=everywhere)
        else:
            # No distance exceeds the latest sample's own, so only points within that distance of it can change.
            listed = tree.query_ball_point(points[latest], rounding.above(math.sqrt(largest)))
            places = np.fromiter(listed, np.int64, len(listed))
            near, squares = order[places], squared_distances(in_order.take(places, 0), points[latest])
            distances[near] = np.minimum(distances[near], squares)
        distances[latest] = -1
        # Distances only fall, so a row's old maximum is an upper bound, which is renewed when it is the largest.
        while True:
            row = int(row_bounds.argmax())
            latest = row * width + int(rows[row].argmax())
            largest = float(distances[latest])
            if largest == row_bounds[row]:
                break
            row_bounds[row] = largest
    return chosen
