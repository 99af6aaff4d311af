"""Radius and nearest-neighbour search against a brute-force reference. The indices must be equal."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clouds
import mps_ops.points.neighbors
import mps_sim
from mps_ops import knn, nearest, radius
from mps_ops.points import limits

# Two batches of clouds with the same number of coordinates.
PAIRS = st.sampled_from([1, 3, 6]).flatmap(lambda dim: st.tuples(clouds.batches(dim), clouds.batches(dim)))


def search(device, x, y, batch_x, batch_y, max_neighbors, r=None):
    """Return the edges of ``radius``, or of ``knn`` if ``r`` is None, as two lists."""
    x, y, batch_x, batch_y = (None if tensor is None else tensor.to(device) for tensor in (x, y, batch_x, batch_y))
    found = (
        knn(x, y, max_neighbors, batch_x, batch_y) if r is None else radius(x, y, r, batch_x, batch_y, max_neighbors)
    )
    assert (found.dtype, found.device) == (torch.int64, device)
    return found.tolist()


@given(PAIRS, st.sampled_from([0, 1, 3, 32, 33, 200]), st.sampled_from([None, None, 0, 0.25, 0.5, 1e30]))
def test_equals_the_reference_with_ties_and_empty_clouds(device, pair, max_neighbors, r):
    (x, batch_x), (y, batch_y) = pair
    with np.errstate(over="ignore"):
        expected = clouds.neighbors(x, y, batch_x, batch_y, max_neighbors, r)
    assert search(device, x, y, batch_x, batch_y, max_neighbors, r) == expected


@given(clouds.batches(3), st.sampled_from([1, 4, 40]), st.sampled_from([None, 0.5]))
def test_a_point_never_finds_itself_and_keeps_to_the_limit(device, data, max_neighbors, r):
    x, batch = data
    expected = clouds.neighbors(x, x, batch, batch, max_neighbors, r, skip_self=True)
    assert search(device, x, None, batch, None, max_neighbors, r) == expected


@pytest.mark.parametrize("r", [None, 0.11])
@pytest.mark.parametrize("dim", [3, 4])
def test_skipping_blocks_changes_nothing(device, dim, r):
    x, batch_x = clouds.make([3000, 50, 2000], dim, grid=20)
    x[:, 0] = x[:, 0].sort().values  # each block is now a thin slice, so most can be skipped
    y, batch_y = x[::97] + 0.05, batch_x[::97]
    assert search(device, x, y, batch_x, batch_y, 40, r) == clouds.neighbors(x, y, batch_x, batch_y, 40, r)


def test_k_above_a_hundred_and_distances_above_1e10(device):
    x = torch.rand(150, 3) * 1e6
    assert search(device, x, x[:5], None, None, 130) == clouds.neighbors(x, x[:5], None, None, 130)


@pytest.mark.parametrize(
    "change",
    [lambda x: x.T.contiguous().T, lambda x: (x * 3000).half(), lambda x: x + 1e5],
    ids=["strided", "half", "far from the origin"],
)
def test_awkward_input_under_autocast(device, change):
    x = change(torch.rand(60, 3))
    for r in (None, float(x.float().std(0)[0])):
        with torch.autocast(device.type, torch.float16):
            found = search(device, x, x[::2], None, None, 5, r)
        assert found == clouds.neighbors(x.float(), x[::2].float(), None, None, 5, r)


def test_cosine_with_huge_tiny_zero_and_parallel_vectors(device):
    x, y = torch.randn(50, 7) * torch.logspace(-25, 25, 50).unsqueeze(1), torch.randn(9, 7)
    x[3], x[10], y[0] = 0, 4 * x[20], 0
    cosines = torch.cosine_similarity(y.double().unsqueeze(1), x.double(), dim=2, eps=1e-300)
    found = knn(x.to(device), y.to(device), 50, cosine=True)[1].view(9, 50).cpu()
    assert torch.equal(found[1:], cosines[1:].argsort(descending=True, stable=True))
    assert sorted(found[0].tolist()) == list(range(50))


def test_nearest(device):
    (x, batch_x), (y, batch_y) = clouds.make([20, 0, 30], grid=3), clouds.make([9, 4, 40], grid=3, seed=1)
    found = nearest(*(tensor.to(device) for tensor in (x, y, batch_x, batch_y)))
    assert found.tolist() == clouds.neighbors(y, x, batch_y, batch_x, 1)[1]
    with pytest.raises(ValueError, match="4 points of x are in clouds for which y has no point"):
        nearest(*(tensor.to(device) for tensor in (y, x, batch_y, batch_x)))


@pytest.mark.parametrize(
    ("r", "kernel", "passes"),
    [(0.4, "radius_search", 2), (None, "knn_search", 3)],  # one pass counts, and knn then needs two for 40 neighbours
)
def test_long_work_has_a_commit_between_launches_and_one_host_wait(simulate, monkeypatch, r, kernel, passes):
    device = torch.device("mps", 0)
    x, batch = clouds.make([45, 5])
    expected = search(device, x, x, batch, batch, 40, r)
    monkeypatch.setattr(mps_ops.points.scan_search, "_WORK_PER_LAUNCH", 1)
    with mps_sim.command_buffers() as buffers, mps_sim.count() as counts:
        assert search(device, x, x, batch, batch, 40, r) == expected
    assert counts["kernel"][kernel] == 7 * passes  # 50 queries, 8 at a time
    assert max(buffer.launches[kernel] for buffer in buffers) == 1
    assert counts["sync"].total() == 2  # the second reads the result


def test_the_plain_version_holds_no_whole_distance_matrix(simulate, monkeypatch):
    monkeypatch.setattr(mps_ops.points.neighbors.GATE, "is_open", lambda _: False)
    x = torch.rand(3000, 3, device="mps")
    torch.mps.empty_cache()
    before = torch.mps.driver_allocated_memory()
    assert knn(x, x, 2).shape == (2, 6000)
    assert radius(x, x, 0.01, max_num_neighbors=3000).shape[1] >= 3000
    assert torch.mps.driver_allocated_memory() - before < 3000 * 3000


@pytest.mark.parametrize("r", [None, 0.5])
@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda x, batch: (x, x, batch.flip(0), batch, 3), "batch_x must be sorted"),
        (lambda x, batch: (x, x, batch, batch.flip(0), 3), "batch_y must be sorted"),
        (lambda x, batch: (x, None, batch.roll(1), None, 3), "batch must be sorted"),
        (lambda x, batch: (x, x, batch.flip(0), batch, 0), "batch_x must be sorted"),
        (lambda x, batch: (x / 0, x, batch, batch, 3), "points in x have NaN"),
        (lambda x, batch: (x, x * torch.nan, None, None, 3), "points in y have NaN"),
        (lambda x, batch: (x, x[1:], batch, batch, 3), "y has 8 points"),
        (lambda x, batch: (x, x[:, :2], batch, batch, 3), "3 coordinates, but those of y have 2"),
        (lambda x, batch: (x, x, batch, batch, -1), "must be a whole number"),
        (lambda x, batch: (x, x, batch, batch, 2.5), "must be a whole number"),
    ],
)
def test_bad_input(device, change, text, r):
    with pytest.raises(ValueError, match=text):
        search(device, *change(*clouds.make([4, 5])), r)


def test_bad_radius_and_mixed_devices(mps):
    x = torch.rand(4, 3)
    for r in (-1, torch.nan):
        with pytest.raises(ValueError, match="r must be 0 or more"):
            radius(x, x, r)
    with pytest.raises(ValueError, match="y is on cpu"):
        knn(x.to(mps), x, 1)


@pytest.mark.slow
@pytest.mark.parametrize("r", [None, 0.05])
@pytest.mark.parametrize("name", ["room", "stereo_scene"])
def test_real_scans(real_data, mps, name, r):
    x = torch.tensor(np.load(real_data / f"scans/{name}.npz")["pos"])
    x = x[x.isfinite().all(1)]
    assert search(mps, x, x[::3001], None, None, 16, r) == clouds.neighbors(x, x[::3001], None, None, 16, r)


def test_the_side_without_a_batch_is_cloud_zero(device):
    x, batch = clouds.make([6, 5])
    for batches in ((batch, None), (None, batch)):
        assert search(device, x, x, *batches, 3) == clouds.neighbors(x, x, *batches, 3)


def test_flip_swaps_the_rows(device):
    x = torch.rand(50, 3, device=device)
    assert torch.equal(knn(x, None, 40, flip=True), knn(x, None, 40).flip(0))
    assert torch.equal(radius(x, x, 0.4, flip=True), radius(x, x, 0.4).flip(0))


def test_a_billion_neighbours_in_a_scan_are_refused_at_once(device):
    with pytest.raises(ValueError, match=r"knn: .* 2,499,950,000 edges .* the limit is"):
        knn(torch.rand(50_000, 3).to(device), None, 10**9)


@pytest.mark.parametrize("r", [None, 9.0])
def test_the_limit_counts_the_edges_that_there_are(device, monkeypatch, r):
    x, batch = torch.rand(40, 3), torch.arange(40) // 10
    expected = search(device, x, None, batch, None, 10**9, r)
    monkeypatch.setattr(limits, "FEW_EDGES", 0)
    monkeypatch.setattr(limits, "MAX_EDGES", 360)
    assert search(device, x, None, batch, None, 10**9, r) == expected
    assert search(device, x, None, None, None, 10**9, 0.0) == [[], []]
    monkeypatch.setattr(limits, "_memory_bytes", lambda device: 359 * 16)
    with pytest.raises(ValueError, match=r"360 edges .* the limit is 359, which fill the memory"):
        search(device, x, None, batch, None, 10**9, r)
