"""Sampling and search on clouds in one tensor, against loops over the points."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mps_ops.points import dense_fps, dense_neighbors


def coarse_clouds(seed, *shape):
    """Return points that are full of ties and duplicates."""
    return torch.randint(-2, 2, shape, generator=torch.Generator().manual_seed(seed)).float() / 2


def sample_by_loop(cloud, count, start, eligible):
    chosen, distances = [start], torch.where(eligible, torch.inf, -1)
    while len(chosen) < count:
        distances = distances.minimum((cloud - cloud[chosen[-1]]).square().sum(1))
        chosen.append(int(distances.argmax()))
    return chosen


@settings(max_examples=20)
@given(seed=st.integers(0, 99), size=st.integers(1, 50), count=st.integers(1, 55), dim=st.integers(1, 4))
def test_sampling_equals_the_loop(device, seed, size, count, dim):
    points = coarse_clouds(seed, 3, size, dim)
    start, eligible = torch.randint(size, (3,)), torch.rand(3, size) < torch.tensor([[1], [0.5], [0]])
    expected = [
        sample_by_loop(*each[:1], count, int(each[1]), each[2]) for each in zip(points, start, eligible, strict=True)
    ]
    assert dense_fps(points.to(device), count, start.to(device), eligible.to(device)).tolist() == expected


@settings(max_examples=20)
@given(seed=st.integers(0, 99), size=st.integers(0, 50), k=st.integers(0, 40), r=st.sampled_from([None, 0, 0.5, 1.2]))
def test_search_equals_the_loop(device, seed, size, k, r):
    points, queries = coarse_clouds(seed, 3, size, 3), coarse_clouds(seed + 1, 3, 4, 3)
    lengths, query_lengths = torch.tensor([size, 0, size // 2]), torch.tensor([3, 4, 4])
    points[2, size // 2 :] = torch.nan
    expected = torch.full((3, 4, k), -1)
    for cloud in range(3):
        for query in range(query_lengths[cloud]):
            distances = (points[cloud, : lengths[cloud]] - queries[cloud, query]).square().sum(1)
            found = (distances.argsort(stable=True) if r is None else (distances < r * r).nonzero().flatten())[:k]
            expected[cloud, query, : len(found)] = found
    found = dense_neighbors(points.to(device), queries.to(device), k, r, lengths.to(device), query_lengths.to(device))
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize(("size", "count"), [(0, 1), (4, -1)])
def test_impossible_samples_are_refused(size, count):
    with pytest.raises(ValueError, match=f"Cannot sample {count} points from clouds of {size}"):
        dense_fps(torch.zeros(1, size, 3), count)
