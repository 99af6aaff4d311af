"""Search and sampling in k-d trees, ours and SciPy's, against brute force. The indices must be equal."""

import importlib
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import clouds
import mps_sim
from mps_ops import fps, knn, nearest, radius, scipy_trees
from mps_ops.points import limits, neighbors, scipy_search, tree, tree_search
from mps_ops.points.clouds import ArgumentNames, Clouds

fps_module = importlib.import_module("mps_ops.points.fps")
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
SIZES = st.lists(st.sampled_from([0, 1, 2, 31, 33, 70, 150]), min_size=1, max_size=3)
SPREADS = st.sampled_from(list(clouds.SPREADS))
RADII = st.sampled_from([None, None, None, 0, 1e-4, 0.1, 0.3, 1e30])


def make(spread, sizes, dim=3, seed=0):
    points, batch = clouds.make(sizes, dim, seed=seed)
    return clouds.SPREADS[spread](points), batch


def search(device, x, y, batch_x, batch_y, k, r):
    x, y, batch_x, batch_y = (None if tensor is None else tensor.to(device) for tensor in (x, y, batch_x, batch_y))
    return (knn(x, y, k, batch_x, batch_y) if r is None else radius(x, y, r, batch_x, batch_y, k)).tolist()


def assert_exact(device, x, y, batch_x, batch_y, k, r):
    """Compare with brute force. With no ``y``, each point searches among the others."""
    queries, batch = (x, batch_x) if y is None else (y, batch_y)
    expected = clouds.neighbors(x, queries, batch_x, batch, k, r, skip_self=y is None)
    assert search(device, x, y, batch_x, batch_y, k, r) == expected


@pytest.fixture
def always_trees(monkeypatch):
    """Treat even the smallest cloud as a large one."""
    for name in ("_SCANNED_POINTS", "_SCANNED_QUERIES", "_SCANNED_PAIRS"):
        monkeypatch.setattr(neighbors, name, 0)
    for name in ("_QUERY_COST", "_POINT_COST", "_CLOUD_COST"):
        monkeypatch.setattr(scipy_search, name, 0)
    for name in ("_MIN_POINTS_FOR_TREE", "_MIN_SAMPLES_FOR_TREE"):
        monkeypatch.setattr(fps_module, name, 0)
    monkeypatch.setattr(tree_search, "_CACHED_POINTS", 100)
    monkeypatch.setattr(scipy_trees.search, "_SCANNED_PART", 30)
    monkeypatch.setattr(scipy_trees.sampling, "_FULL_STEPS", 2)


@pytest.fixture(params=["our tree", "SciPy's tree"])
def device(request, mps, always_trees):
    return mps if request.param == "our tree" else torch.device("cpu")


@pytest.fixture
def simulated(simulate):
    """The simulated device, after the first-use checks, which would disturb a count."""
    device = torch.device("mps", 0)
    assert all(gate.is_open(device) for gate in (neighbors.GATE, neighbors.TREE_GATE, fps_module.GATE))
    return device


@settings(max_examples=100)
@given(SPREADS, SIZES, st.none() | SIZES, st.sampled_from([1, 2, 3, 3, 8]), st.sampled_from([1, 3, 32, 33, 200]), RADII)
def test_equals_brute_force(device, spread, sizes, query_sizes, dim, k, r):
    y, batch_y = (None, None) if query_sizes is None else make(spread, query_sizes, dim, seed=1)
    x, batch_x = make(spread, sizes, dim)
    assert_exact(device, x, y, batch_x, batch_y, k, r)


@pytest.mark.parametrize("spread", ["clustered", "duplicated", "on a grid"])
def test_equals_brute_force_in_a_deep_tree(device, spread):
    x, batch = make(spread, [1500, 3, 33_000])
    for k, r in ((17, None), (32, 0.06), (5, 0.9)):
        assert_exact(device, x, x[::1499], batch, batch[::1499], k, r)


@settings(max_examples=20)
@given(SPREADS, st.sampled_from([1, 16, 90]), RADII, st.sampled_from([torch.float32, torch.float64]))
def test_scipy_serves_a_large_cloud_by_default(spread, k, r, dtype):
    assert_exact("cpu", make(spread, [1400])[0].to(dtype), None, None, None, k, r)


@pytest.mark.parametrize("scale", [1e-18, 1e-21, 1e-30])
def test_squares_that_underflow_on_the_cpu(always_trees, scale):
    for r in (None, 0.3 * scale):
        assert_exact("cpu", torch.rand(300, 3) * scale, None, None, None, 5, r)


def test_distances_that_only_float32_ties_or_swaps(device):
    sphere = torch.nn.functional.normalize(torch.randn(2000, 3))
    for r in (None, 1.0):
        assert_exact(device, sphere, torch.zeros(1, 3), None, None, 40, r)


@pytest.mark.parametrize("r", [None, 0.3])
@pytest.mark.parametrize("sizes", [[400], [40] * 10], ids=["threads share a cloud", "each takes whole clouds"])
def test_scipy_works_in_pieces(always_trees, monkeypatch, sizes, r):
    monkeypatch.setattr(scipy_trees.search, "_CANDIDATES", 500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    x, batch = make("on a grid", sizes)
    assert_exact("cpu", x, None, batch, None, 9, r)


def test_flip_cosine_and_nearest(device):
    x, y = torch.randn(200, 3), torch.randn(50, 3)
    cosines = torch.cosine_similarity(y.double().unsqueeze(1), x.double(), dim=2)
    found = knn(x.to(device), y.to(device), 4, cosine=True, flip=True).cpu()
    assert torch.equal(found[0].view(50, 4), cosines.topk(4).indices)
    assert nearest(y.to(device), x.to(device)).tolist() == clouds.neighbors(x, y, None, None, 1)[1]


@pytest.mark.parametrize("r", [None, 0.5])
def test_bad_input_and_too_many_edges_are_refused(device, monkeypatch, r):
    x, batch = clouds.make([40, 50])
    with pytest.raises(ValueError, match="batch must be sorted"):
        search(device, x, None, batch.flip(0), None, 3, r)
    with pytest.raises(ValueError, match="points in y have NaN"):
        search(device, x, x * torch.nan, None, None, 3, r)
    edges = len(search(device, x, None, batch, None, 10**9, r)[0])
    monkeypatch.setattr(limits, "FEW_EDGES", 0)
    monkeypatch.setattr(limits, "MAX_EDGES", edges)
    assert_exact(device, x, None, batch, None, 10**9, r)
    monkeypatch.setattr(limits, "MAX_EDGES", edges - 1)
    with pytest.raises(ValueError, match=f"{edges:,} edges"):
        search(device, x, None, batch, None, 10**9, r)


def test_a_crowded_radius_is_refused_after_one_attempt(simulated, always_trees, monkeypatch):
    monkeypatch.setattr(tree_search, "_FIRST_VISITS", 8)
    monkeypatch.setattr(limits, "FEW_EDGES", 0)
    monkeypatch.setattr(limits, "MAX_EDGES", 1000)
    x = torch.rand(2000, 3)
    with mps_sim.count() as counts, pytest.raises(ValueError, match="the limit is 1,000"):
        search(simulated, x, x[:20], None, None, 10**9, 9.0)
    assert counts["kernel"]["tree_count"] == 1


def test_a_cosine_graph_with_zero_vectors(device, monkeypatch):
    x = torch.randn(150, 2).round()
    found = knn(x.to(device), None, 5, cosine=True).tolist()
    monkeypatch.setattr(scipy_search, "is_faster", lambda *_: False)
    assert found == knn(x, None, 5, cosine=True).tolist()


def test_scipy_serves_inside_transforms(always_trees):
    def total(x):
        return x[knn(x, None, 3)[1]].sum() + x[fps(x, None, 0.2, False)].sum()

    x = torch.rand(60, 3, requires_grad=True)
    expected = torch.autograd.grad(total(x), x)[0]
    assert torch.equal(torch.func.grad(total)(x), expected)
    with torch.inference_mode(), torch.device("meta"):
        assert total(x) == total(x.clone())


@pytest.mark.parametrize("largest_cloud", [None, 1000])
@pytest.mark.parametrize("spread", clouds.SPREADS)
def test_each_cloud_keeps_its_places_in_the_tree(mps, spread, largest_cloud):
    x, batch = make(spread, [70, 1, 1000, 129])
    checked = Clouds.checked("test", x.to(mps), batch.to(mps), ArgumentNames())
    points, order = (each.cpu() for each in tree.sort_into_cells(checked, 32, largest_cloud))
    assert sorted(order.tolist()) == list(range(len(x)))
    assert torch.equal(batch[order], batch)
    assert torch.equal(points, x[order])
    if spread == "on a line":
        # No two cells of the third cloud overlap.
        cells = points[71 if largest_cloud else 96 :, 2][:960].view(-1, 32)
        assert (cells.amax(1)[:-1] <= cells.amin(1)[1:]).all()


@pytest.mark.parametrize("spread", [name for name in clouds.SPREADS if name != "overflowing"])
def test_a_query_visits_few_of_a_thousand_leaves(simulated, always_trees, monkeypatch, spread):
    monkeypatch.setattr(tree_search, "_FIRST_VISITS", 100)
    x = make(spread, [32_000])[0]
    with mps_sim.count() as counts:
        search(simulated, x, x[1::997], None, None, 16, None)
        search(simulated, x, x[1::997], None, None, 16, 0.05)
    # A query that needs more visits would cause another launch.
    assert (counts["kernel"]["tree_count"], counts["kernel"]["tree_edges"]) == (1, 2)


@pytest.mark.parametrize("r", [None, 0.2])
def test_long_walks_are_tried_again_in_shorter_launches(simulated, always_trees, monkeypatch, r):
    monkeypatch.setattr(tree_search, "_FIRST_VISITS", 3)
    monkeypatch.setattr(tree_search, "_VISITS_PER_LAUNCH", 24)
    x = torch.rand(12_000, 3)
    with mps_sim.command_buffers() as buffers, mps_sim.count() as counts:
        assert_exact(simulated, x, x[:10], None, None, 70, r)
    assert counts["kernel"]["tree_edges"] > 2 + 5
    assert max(buffer.launches["tree_count"] + buffer.launches["tree_edges"] for buffer in buffers) == 1


@pytest.mark.parametrize(
    ("sizes", "r", "waits", "uses_tree"),
    [([90] * 4, None, 1, False), ([90] * 4, 0.1, 1, False), ([360], 2.0, 1, False), ([360], None, 2, True)],
    ids=["small clouds", "a radius in them", "a radius that fills early", "a large cloud"],
)
def test_only_a_search_that_needs_a_tree_pays_for_one(simulated, always_trees, monkeypatch, sizes, r, waits, uses_tree):
    monkeypatch.setattr(neighbors, "_SCANNED_POINTS", 100)
    x, batch = clouds.make(sizes)
    with mps_sim.count() as counts:
        assert_exact(simulated, x, None, batch, None, 8, r)
    assert counts["sync"].total() == waits + 1  # the last reads the result
    assert ("split_keys" in counts["kernel"]) == uses_tree
    assert uses_tree or counts["kernel"].total() == 3


def test_the_scan_serves_if_the_tree_fails_its_check(mps, always_trees, monkeypatch):
    monkeypatch.setattr(neighbors.TREE_GATE, "is_open", lambda _: False)
    monkeypatch.setattr(neighbors, "TreeSearch", None)
    for r in (None, 0.2):
        assert_exact(mps, torch.rand(100, 3), None, None, None, 4, r)


def test_the_cpu_uses_scipy_for_large_clouds_if_it_is_installed(monkeypatch):
    x, trees, build = torch.rand(20_000, 3), [], scipy_trees.distances.KDTree
    monkeypatch.setattr(scipy_trees.distances, "KDTree", lambda *a, **k: trees.append(len(a[0])) or build(*a, **k))

    def work():
        return knn(x[:1000], None, 4).tolist(), fps(x, None, 0.06, False).tolist(), knn(x[:100], None, 4).tolist()

    with_scipy = work()
    monkeypatch.setitem(sys.modules, "scipy", None)
    assert work() == with_scipy
    assert trees == [1000, 20_000, 20_000]


@given(SPREADS, SIZES, st.sampled_from([1, 3, 5]), st.sampled_from([0.3, 1.0]))
def test_fps_equals_brute_force(device, monkeypatch, spread, sizes, dim, ratio):
    monkeypatch.setattr(fps_module, "_REGISTER_CAPACITY", {})
    x, batch = make(spread, sizes, dim)
    chosen = fps(x.to(device), batch.to(device), ratio).tolist()
    assert chosen == clouds.fps(x, batch, ratio, starts_from=chosen)


@pytest.mark.parametrize("spread", ["uniform", "clustered", "duplicated", "on a grid"])
def test_fps_skips_whole_regions(device, monkeypatch, spread):
    monkeypatch.setattr(fps_module, "_WORK_PER_LAUNCH", 10**6)
    x, batch = make(spread, [5, 67_000])
    assert fps(x.to(device), batch.to(device), 0.0015, False).tolist() == clouds.fps(x, batch, 0.0015)


def test_the_launches_of_fps_grow_with_its_samples_alone():
    def launches(size):
        ranges = np.array(list(fps_module._launch_ranges([fps_module._CloudPlan(0, size, 0, size, 0, 0)], 3, True)))
        assert np.array_equal(ranges[1:, 0], ranges[:-1, 1])
        return len(ranges)

    assert launches(10**7) < 11 * launches(10**6) < 3000
