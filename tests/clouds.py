"""Brute-force oracles for the point-cloud ops, in NumPy, and clouds to try them on."""

import numpy as np
import torch
from hypothesis import strategies as st


def distances(points, centre):
    total = np.zeros(len(points), points.dtype)
    for column in (points - centre).T:
        total = total + column * column
    return total


def _clouds_of(points, batch):
    return np.zeros(len(points), int) if batch is None else batch.numpy()


def fps(x, batch, ratio, firsts=None):
    x, batch, chosen = x.numpy(), _clouds_of(x, batch), []
    for cloud in np.unique(batch):
        members = np.flatnonzero(batch == cloud)
        nearest, latest = np.full(len(members), np.inf), firsts[len(chosen)] - members[0] if firsts else 0
        for _ in range(int(np.ceil(np.float32(len(members)) * np.float32(ratio)))):
            chosen.append(int(members[latest]))
            nearest = np.minimum(nearest, distances(x[members], x[members[latest]]))
            nearest[latest] = -1
            latest = nearest.argmax()
    return chosen


def neighbors(x, y, batch_x, batch_y, most, r=None, skip_self=False):
    x, y, batch_x, batch_y, pairs = x.numpy(), y.numpy(), _clouds_of(x, batch_x), _clouds_of(y, batch_y), [[], []]
    for query, centre in enumerate(y):
        members = np.flatnonzero((batch_x == batch_y[query]) & (np.arange(len(x)) != (query if skip_self else -1)))
        squared = distances(x[members], centre)
        found = members[squared.argsort(kind="stable") if r is None else squared < x.dtype.type(r * r)][:most]
        pairs[0] += [query] * len(found)
        pairs[1] += found.tolist()
    return pairs


def make(sizes, dim=3, grid=None, seed=0):
    """Random clouds. On a grid they are full of ties and duplicates."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.rand(sum(sizes), dim, generator=generator)
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return (points if grid is None else (points * grid).floor() / grid), batch


def batches(dim):
    sizes = st.lists(st.sampled_from([0, 1, 2, 5, 31, 32, 33, 70]), min_size=1, max_size=4)
    return st.builds(make, sizes, st.just(dim), st.sampled_from([None, 1, 4]), st.integers(0, 9))
