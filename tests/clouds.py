"""Brute-force references for the point-cloud ops, in NumPy, and clouds to try them on."""

import numpy as np
import torch
from hypothesis import strategies as st


def squared_distances(points, centre):
    """Sum axis by axis in the points' own dtype, so that the rounding is the same as in the ops."""
    total = np.zeros(len(points), points.dtype)
    for differences in (points - centre).T:
        total = total + differences * differences
    return total


def _cloud_numbers(points, batch):
    return np.zeros(len(points), int) if batch is None else batch.numpy()


def fps(x, batch, ratio, starts_from=None):
    """Return the samples as a list. Each cloud starts at its first point, or as in the result ``starts_from``."""
    x, batch = x.numpy(), _cloud_numbers(x, batch)
    chosen = []
    for cloud in np.unique(batch):
        members = np.flatnonzero(batch == cloud)
        to_nearest_sample = np.full(len(members), np.inf)
        latest = starts_from[len(chosen)] - members[0] if starts_from else 0
        for _ in range(int(np.ceil(np.float32(len(members)) * np.float32(ratio)))):
            chosen.append(int(members[latest]))
            to_nearest_sample = np.minimum(to_nearest_sample, squared_distances(x[members], x[members[latest]]))
            to_nearest_sample[latest] = -1
            latest = to_nearest_sample.argmax()
    return chosen


def neighbors(x, y, batch_x, batch_y, max_neighbors, r=None, skip_self=False):
    """Return a list of indices into ``y`` and one into ``x``: of the nearest points, or of the first within ``r``."""
    batch_x, batch_y = _cloud_numbers(x, batch_x), _cloud_numbers(y, batch_y)
    x, y = x.numpy(), y.numpy()
    queries, points = [], []
    for query, centre in enumerate(y):
        candidates = np.flatnonzero(batch_x == batch_y[query])
        if skip_self:
            candidates = candidates[candidates != query]
        squared = squared_distances(x[candidates], centre)
        selection = squared.argsort(kind="stable") if r is None else squared < x.dtype.type(r * r)
        found = candidates[selection][:max_neighbors]
        queries += [query] * len(found)
        points += found.tolist()
    return [queries, points]


def make(sizes, dim=3, grid=None, seed=0):
    """Return the points and the batch of random clouds. On a grid of ``grid`` steps they have ties and duplicates."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.rand(sum(sizes), dim, generator=generator)
    if grid is not None:
        points = (points * grid).floor() / grid
    return points, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


def _clustered(points):
    """Return a few tight clusters, and one point that is very far away."""
    points = points[torch.arange(len(points)) % 5] + 1e-4 * points
    points[:1] = 1e9
    return points


# Ways to spread uniform points that are hard for a grid or a tree.
SPREADS = {
    "uniform": lambda points: points,
    "clustered": _clustered,
    "duplicated": lambda points: points[torch.arange(len(points)) % 7],
    "identical": torch.ones_like,
    "on a grid": lambda points: (points * 10).floor() / 10,
    "on a line": lambda points: points[:, :1] * torch.linspace(1, -2, points.shape[1]),
    "in order": lambda points: points[points[:, 0].argsort()],
    "far from the origin": lambda points: points + 1e5,
    "of every size": lambda points: (points - 0.5) * 10 ** (20 * points[:, :1] - 10),
    "overflowing": lambda points: (points - 0.5) * 3e38 * 2,
}


def batches(dim):
    """Return a Hypothesis strategy for ``make``, with empty clouds and sizes around that of a SIMD group."""
    sizes = st.lists(st.sampled_from([0, 1, 2, 5, 31, 32, 33, 70]), min_size=1, max_size=4)
    return st.builds(make, sizes, st.just(dim), st.sampled_from([None, 1, 4]), st.integers(0, 9))
