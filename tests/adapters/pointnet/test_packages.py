"""The stand-ins give their packages' results. Those need CUDA, so the expected values come from loops and by hand."""

import copy
import importlib
import math
import pickle
import sys

import pytest
import torch

import mps_ports
from helpers import python_with_mps, relative_error, with_gradients
from mps_ports._core.extras import exists

pytestmark = [
    pytest.mark.usefixtures("patched"),
    pytest.mark.skipif(any(map(exists, ("pointnet2_ops", "knn_cuda", "pytorch3d"))), reason="a real one is installed"),
]


def on_a_line(*places, device):
    return torch.tensor([[[place, 0.0, 0.0] for place in places]], device=device)


def test_sampling_starts_at_point_0_and_skips_the_origin(device):
    from pointnet2_ops.pointnet2_utils import furthest_point_sample

    index = furthest_point_sample(on_a_line(5, 0, 4, 0.03, 2, 0.04, device=device), 6)
    assert (index.tolist(), index.dtype) == ([[0, 5, 4, 2, 0, 0]], torch.int32)
    assert furthest_point_sample(on_a_line(0, 1, 3, device=device), 4).tolist() == [[0, 2, 1, 2]]
    assert furthest_point_sample(on_a_line(0, 0, device=device), 2).tolist() == [[0, 0]]


@pytest.mark.parametrize("size", [7, 64, 700])
def test_ties_go_as_in_a_reduction_over_the_extensions_threads(device, size):
    from pointnet2_ops._ext import furthest_point_sampling

    cloud, threads = torch.randint(-2, 3, (size, 3)).float(), min(512, 2 ** int(math.log2(size)))
    expected, distances = [0], torch.where(cloud.any(1), torch.inf, -1)
    for _ in range(11):
        distances = distances.minimum((cloud - cloud[expected[-1]]).square().sum(1))
        key = distances.tolist().__getitem__
        best = [max(range(thread, size, threads), key=key) for thread in range(threads)]
        while half := len(best) // 2:
            best = [max(pair, key=key) for pair in zip(best[:half], best[half:], strict=True)]
        expected += best
    assert furthest_point_sampling(cloud[None].to(device), 12).tolist() == [expected]


def test_a_ball_is_open_and_padded_with_its_first_point(device):
    from pointnet2_ops.pointnet2_utils import ball_query

    index = ball_query(1, 3, on_a_line(9, 1, 0, 0.5, 0.25, device=device), on_a_line(0.5, 1.25, 20, device=device))
    assert (index.tolist(), index.dtype) == ([[[1, 2, 3], [1, 3, 1], [0, 0, 0]]], torch.int32)


def test_three_nn_of_two_points(device):
    from pointnet2_ops.pointnet2_utils import three_nn

    distances, index = three_nn(on_a_line(1, device=device).requires_grad_(), on_a_line(4, -1, device=device))
    assert (distances.tolist(), index.tolist()) == ([[[2, 3, math.inf]]], [[[1, 0, 0]]])
    assert (distances.requires_grad, index.dtype) == (False, torch.int32)


def test_gathering_and_its_gradients(device):
    from pointnet2_ops import pointnet2_utils as utils

    features, weight = torch.randint(9, (2, 4, 6)).float(), torch.randint(9, (2, 5, 3)).float()
    index = torch.randint(6, (2, 5, 3), dtype=torch.int32)
    moved = index.to(device)

    def picked(x):
        return torch.stack([cloud[:, own] for cloud, own in zip(x, index, strict=True)])

    for ours, reference in (
        (lambda x, w: utils.grouping_operation(x, moved).sub_(w[:, None]), lambda x, w: picked(x) - w[:, None]),
        (lambda x, w: utils.gather_operation(x, moved[..., 0]) + w.sum(), lambda x, w: picked(x)[..., 0] + w.sum()),
        (
            lambda x, w: utils.three_interpolate(x, moved, w),
            lambda x, w: (picked(x) * w.detach()[:, None]).sum(3) + 0 * w.sum(),
        ),
    ):
        found = with_gradients(ours, features, weight, device=device)
        assert all(map(torch.equal, found, with_gradients(reference, features, weight)))


@pytest.mark.parametrize(("bn", "use_xyz"), [(True, True), (False, True), (True, False)])
def test_the_fused_levels_equal_torchs_layers_in_float64(device, bn, use_xyz):
    from pointnet2_ops import pointnet2_modules as modules

    fine = modules.PointnetSAModuleMSG(20, [0.3, 0.6], [4, 9], [[2, 8, 8], [2, 6]], bn, use_xyz)
    levels = [fine, modules.PointnetSAModule([14, 8], bn=bn, use_xyz=use_xyz)]
    levels = torch.nn.ModuleList([*levels, modules.PointnetFPModule([22, 4], bn), modules.PointnetFPModule([6, 4], bn)])

    def step(levels, xyz, features):
        centres, local = levels[0](xyz, features.requires_grad_())
        nothing, overall = levels[1](centres, local)
        out = levels[3](xyz, centres, features, levels[2](centres, nothing, local, overall))
        gradients = torch.autograd.grad(out.sin().sum(), [features, *levels.parameters()])
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    xyz, features = torch.randint(256, (3, 50, 3)) / 256, torch.randn(3, 2, 50)
    expected = step(copy.deepcopy(levels).double(), xyz.double(), features.double())
    assert max(map(relative_error, step(levels.to(device), xyz.to(device), features.to(device)), expected)) < 2e-5
    assert not any("fallback" in name for name in mps_ports.status())


def test_a_function_that_the_program_replaces_serves_the_modules(monkeypatch):
    from pointnet2_ops import pointnet2_modules, pointnet2_utils

    monkeypatch.setattr(pointnet2_utils, "furthest_point_sample", lambda *_: torch.tensor([[4, 2]]))
    xyz = torch.rand(1, 9, 3)
    assert torch.equal(pointnet2_modules.PointnetSAModule([0, 4], 2, 0.5, 3)(xyz, None)[0], xyz[:, [4, 2]])


def test_a_stand_in_may_be_the_first_import_under_run(tmp_path):
    (tmp_path / "main.py").write_text(
        "from pointnet2_ops.pointnet2_utils import furthest_point_sample\nimport torch\n"
        "print(furthest_point_sample(torch.eye(3, device='cuda')[None], 2).tolist())"
    )
    result = python_with_mps("-m", "mps_ports", "run", "--cuda", tmp_path / "main.py")
    assert (result.stdout, result.stderr) == ("[[0, 2]]\n", "")


def test_saved_modules_name_the_real_package():
    from knn_cuda import KNN
    from pointnet2_ops.pointnet2_modules import PointnetSAModule

    level = PointnetSAModule([1, 4, 8], 5, 0.1, 2)
    shapes = {name: tuple(tensor.shape) for name, tensor in level.state_dict().items() if tensor.dim() == 4}
    assert shapes == {"mlps.0.0.weight": (4, 4, 1, 1), "mlps.0.3.weight": (8, 4, 1, 1)}
    assert b"mps_ports" not in (saved := pickle.dumps([level, KNN(2)]))
    assert list(map(type, pickle.loads(saved))) == [PointnetSAModule, KNN]


def test_knn_cuda_in_both_layouts(device):
    from knn_cuda import KNN

    ref, query = torch.rand(2, 30, 5), torch.rand(2, 7, 5)
    distances, index = torch.cdist(query.double(), ref.double()).topk(4, largest=False)
    found = KNN(4, transpose_mode=True)(ref.to(device), query.to(device))
    flipped = KNN(4)(ref.mT.to(device), query.mT.to(device))
    assert found[1].tolist() == flipped[1].mT.tolist() == index.tolist()
    assert max(relative_error(found[0], distances), relative_error(flipped[0].mT, distances)) < 3e-7
    with pytest.raises(ValueError, match="k is 31, but ref has only 30"):
        KNN(31, True)(ref, query)


def test_both_chamfer_modules(device):
    import chamfer
    import chamfer_3D

    a, b = torch.rand(2, 9, 3, requires_grad=True), torch.rand(2, 6, 3, requires_grad=True)
    (dist1, index1), (dist2, index2) = map((a[:, :, None] - b[:, None]).square().sum(3).min, (2, 1))
    weights = torch.rand(2, 9), torch.rand(2, 6)
    expected = dist1, dist2, index1, index2, *torch.autograd.grad([dist1, dist2], [a, b], weights)
    a, b, *weights = (tensor.to(device) for tensor in (a, b, *weights))
    found = chamfer.forward(a, b)
    found += chamfer.backward(a, b, *found[2:], *weights)
    assert max(map(relative_error, found, expected)) < 3e-7
    filled = list(map(torch.zeros_like, found))
    chamfer_3D.forward(a, b, *filled[:4])
    chamfer_3D.backward(a, b, *filled[4:], *weights, *filled[2:4])
    assert max(map(relative_error, filled, expected)) < 3e-7
    assert found[2].dtype == torch.int32
    assert chamfer.forward(a * math.nan, b)[0].isnan().all()


@pytest.mark.parametrize(("norm", "distances"), [(2, [1, 4, 0]), (1, [1, 2, 0])])
def test_pytorch3d_pads_nearest_points_with_zeros(device, norm, distances):
    from pytorch3d.ops import knn_points

    p1, p2 = on_a_line(1, 7, device=device).requires_grad_(), on_a_line(3, 2, 1, device=device)
    lengths = torch.tensor([[1], [2]], device=device)
    found = knn_points(p1, p2, *lengths, norm, K=3, return_nn=True)
    assert (found.dists.tolist(), found.idx.tolist()) == ([[distances, [0] * 3]], [[[1, 0, 0], [0] * 3]])
    assert found.knn[..., 0].tolist() == [[[2, 3, 0], [3, 3, 0]]]
    gradient = torch.autograd.grad(found.dists.sum(), p1)[0]
    assert gradient.tolist() == [[[-6, 0, 0] if norm == 2 else [-2, -2, -2], [0] * 3]]


def test_pytorch3d_pads_balls_and_samples_with_minus_one(device):
    from pytorch3d.ops import ball_query, sample_farthest_points

    points = on_a_line(3, 0, 2, 9, device=device)
    found = ball_query(on_a_line(2, device=device), points, K=3, radius=2)
    assert (found.idx.tolist(), found.dists.tolist()) == ([[[0, 2, -1]]], [[[1, 0, 0]]])
    assert found.knn[..., 0].tolist() == [[[3, 2, 0]]]
    samples, index = sample_farthest_points(points.repeat(2, 1, 1), torch.tensor([3, 4], device=device), [4, 2])
    assert index.tolist() == [[0, 1, 2, -1], [0, 3, -1, -1]]
    assert samples[..., 0].tolist() == [[3, 0, 2, 0], [3, 9, 0, 0]]


def test_chamfers_gradients_reach_views_with_no_safe_operators(mps):
    from mps_ports.pointnet._packages import chamfer

    mps_ports.unpatch("pointnet")
    clouds, weights, memory = (
        torch.rand(2, 1, 5, 3, device=mps),
        torch.rand(2, 1, 5, device=mps),
        torch.zeros(2, 1, 5, 3),
    )
    indices, memory = chamfer.forward(*clouds)[2:], memory.to(mps)
    chamfer.backward(*clouds, *memory, *weights, *indices)
    assert torch.equal(memory, torch.stack(chamfer.backward(*clouds, *indices, *weights)))


def test_pytorch3d_chamfer_distance(device):
    from pytorch3d.loss import chamfer_distance

    x, y = on_a_line(1, 4, device=device), on_a_line(2, 50, device=device)
    options = {"y_lengths": torch.tensor([1], device=device)}
    assert [each.item() for each in chamfer_distance(x, y, x_normals=x, y_normals=y.roll(1, 2), **options)] == [3.5, 2]
    assert chamfer_distance(x, y, point_reduction="max", **options)[0].item() == 4
    assert chamfer_distance(x, y, point_reduction="sum", single_directional=True, **options)[0].item() == 5


def test_submodules_import_and_hide_no_function():
    from pytorch3d import ops
    from pytorch3d.ops.ball_query import ball_query

    assert ops.ball_query is ball_query
    with pytest.raises(ModuleNotFoundError, match=r"pytorch3d\.renderer"):
        importlib.import_module("pytorch3d.renderer")
    mps_ports.unpatch("pointnet")
    assert not any(name.startswith("pytorch3d") for name in sys.modules)
    assert not exists("pytorch3d")


def test_a_real_package_wins_and_gets_only_its_missing_compiled_module(tmp_path, monkeypatch):
    (tmp_path / "pointnet2_ops").mkdir()
    (tmp_path / "pointnet2_ops" / "__init__.py").write_text("import pointnet2_ops._ext as compiled")
    (tmp_path / "knn_cuda").mkdir()  # A plain folder is no package.
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert callable(importlib.import_module("pointnet2_ops").compiled.three_nn)
        assert callable(importlib.import_module("knn_cuda").knn)
    finally:
        sys.modules.pop("pointnet2_ops")


def test_a_library_that_tests_for_pytorch3d_does_not_find_it():
    source = "import importlib.util\nfound = importlib.util.find_spec('pytorch3d')"
    exec(compile(source, "/site-packages/library.py", "exec"), names := {})
    assert names["found"] is None
