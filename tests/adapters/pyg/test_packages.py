"""``torch_scatter`` and ``torch_cluster`` under the patch, against loops that follow their documentation."""

import importlib
import itertools
import math
import sys

import pytest
import torch
import torch_geometric.typing as pyg_flags
from hypothesis import given
from hypothesis import strategies as st

import mps_ports
import mps_sim
from helpers import python_with_mps
from mps_ports._core.extras import exists
from mps_ports.pyg._packages import _changes

IS_INSTALLED = exists("torch_scatter")
BY_LOOP = {"sum": sum, "mul": math.prod, "mean": lambda v: sum(v) / len(v), "min": min, "max": max}


@pytest.fixture
def scatter(patched):
    return importlib.import_module("torch_scatter")


@pytest.fixture
def cluster(patched):
    return importlib.import_module("torch_cluster")


def by_loop(src, index, dim, size, reduce):
    """Return the result, and the first position of each extreme. ``index`` has the shape of ``src``."""
    src, index = src.movedim(dim, -1), index.movedim(dim, -1)
    out = torch.full((*src.shape[:-1], size), float(reduce == "mul"))
    positions = torch.full(out.shape, src.shape[-1])
    for *line, segment in itertools.product(*map(range, out.shape)):
        members = {i: value for i, value in enumerate(src[*line].tolist()) if index[*line, i] == segment}
        if members:
            out[*line, segment] = best = BY_LOOP[reduce](list(members.values()))
            positions[*line, segment] = next((i for i, value in members.items() if value == best), 0)
    return out.movedim(-1, dim), positions.movedim(-1, dim)


@given(st.sampled_from(list(BY_LOOP)), st.sampled_from([0, 1, -1]), st.sampled_from(["vector", "full", "leading"]))
def test_scatter_with_every_shape_of_index(scatter, mps, reduce, dim, kind):
    src = torch.randint(-2, 3, (3, 5, 4)).float()
    shapes = {"vector": [src.shape[dim]], "full": src.shape, "leading": src.shape[: max(2, dim % 3 + 1)]}
    index = torch.randint(3, shapes[kind])
    spread = index.view([-1 if axis == dim % 3 else 1 for axis in range(3)]) if kind == "vector" else index
    expected = by_loop(src, spread.view(*spread.shape, *[1] * (3 - spread.dim())).expand_as(src), dim, 4, reduce)
    actual = getattr(scatter, f"scatter_{reduce}")(src.to(mps), index.to(mps), dim, dim_size=4)
    torch.testing.assert_close(actual, expected if reduce in ("min", "max") else expected[0], check_device=False)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("ptr", [[0, 2, 2, 5], [[0, 2, 2, 5]], [[0, 2, 2, 5], [0, 0, 1, 5]]])
def test_segments_and_their_gathers(scatter, mps, reduce, ptr):
    ptr = torch.tensor(ptr)
    src, dim = torch.randn(5, 2) if ptr.dim() == 1 else torch.randn(2, 5, 3), ptr.dim() - 1
    index = (torch.arange(5).unsqueeze(-1) >= ptr[..., None, 1:]).sum(-1)
    full = index.unsqueeze(-1).expand_as(src)
    expected = by_loop(src, full, dim, 3, reduce)
    for layout, where in (("csr", ptr), ("coo", index)):
        actual = getattr(scatter, f"segment_{reduce}_{layout}")(src.to(mps), where.to(mps))
        torch.testing.assert_close(actual, expected if reduce in ("min", "max") else expected[0], check_device=False)
        gathered = getattr(scatter, f"gather_{layout}")(expected[0].to(mps), where.to(mps))
        torch.testing.assert_close(gathered.cpu(), expected[0].gather(dim, full))


def test_out_integers_and_the_gradient_of_a_tie(scatter, mps):
    src, index = torch.tensor([1.0, 4, 4, 2], device=mps, requires_grad=True), torch.tensor([0, 1, 1, 3], device=mps)
    scatter.scatter_max(src, index)[0].sum().backward()
    assert src.grad.tolist() == [1, 1, 0, 1]
    results = {"sum": [4, 11, 3, 5], "mul": [3, 48, 3, 6], "mean": [4, 5.5, 3, 5], "max": [3, 4, 3, 3]}
    for reduce, expected in results.items():
        out = torch.full((4,), 3.0, device=mps)
        assert scatter.scatter(src.detach(), index, out=out, reduce=reduce).tolist() == out.tolist() == expected
    assert scatter.scatter_mean(torch.tensor([1, -4, 1, 2], device=mps), index).tolist() == [1, -2, 0, 2]
    assert scatter.segment_mean_coo(torch.tensor([1, -4, 1, 2], device=mps), index).tolist() == [1, -1, 0, 2]
    totals = scatter.scatter_logsumexp(src.detach(), index, out=torch.ones(4, device=mps))
    assert totals[[0, 2]].tolist() == pytest.approx([1 + math.log(2), 0])
    assert scatter.scatter_max(src[:0], index[:0], dim_size=2)[1].tolist() == [0, 0]
    with pytest.raises(IndexError, match="index 3, but its size is 2"):
        scatter.scatter_sum(src, index, dim_size=2)


def test_the_composite_functions(scatter, mps):
    src, index = torch.randn(2, 7), torch.tensor([2, 0, 0, 2, 2, 0, 2])
    groups = [src[:, index == segment] for segment in (0, 2)]
    for name in ("softmax", "log_softmax"):
        actual = getattr(scatter.composite, f"scatter_{name}")(src.to(mps), index.to(mps)).cpu()
        torch.testing.assert_close(
            [actual[:, index == i] for i in (0, 2)], [getattr(torch, name)(g, 1) for g in groups]
        )
    for name in ("logsumexp", "std"):
        first, last = (getattr(torch, name)(group, 1) for group in groups)
        actual = getattr(scatter, f"scatter_{name}")(src.to(mps), index.to(mps))
        torch.testing.assert_close(actual.cpu(), torch.stack([first, torch.zeros(2), last], 1))


def test_the_arguments_of_torch_cluster(cluster, mps):
    src, ratios = torch.rand(30, 3, device=mps), torch.tensor([0.5, 0.1], device=mps)
    chosen = cluster.fps(src=src, ptr=[0, 10, 30], ratio=ratios, random_start=False)
    assert (chosen < 10).tolist() == [True] * 5 + [False] * 2
    row, col = torch.tensor([[1, 0, 2, 3], [0, 1, 3, 2]], device=mps)
    assert cluster.graclus_cluster(row, col, num_nodes=5).tolist() == [0, 0, 2, 2, 4]
    nodes, edges = cluster.random_walk(row, col, torch.tensor([1, 4], device=mps), 2, return_edge_indices=True)
    assert (nodes.tolist(), edges.tolist()) == ([[1, 0, 1], [4, 4, 4]], [[1, 0], [-1, -1]])
    assert cluster.grid_cluster(pos=src, size=src.new_ones(3)).tolist() == [0] * 30
    assert importlib.import_module("torch_cluster.knn").knn_graph(src, 2).shape == (2, 60)
    assert cluster.knn(src, src, 2).shape == (2, 60)


@pytest.mark.parametrize("name", ["scatter_softmax", "scatter_log_softmax", "scatter_logsumexp", "scatter_std"])
def test_a_function_of_several_reductions_waits_for_the_host_once(scatter, simulate, name):
    src, index = torch.rand(6, device="mps"), torch.tensor([0, 0, 1, 1, 2, 2], device="mps")
    getattr(scatter, name)(src, index)  # the kernels' first-use checks make the host wait
    with mps_sim.count() as counts:
        getattr(scatter, name)(src, index)
    assert counts["sync"].total() == 1


@pytest.mark.skipif(IS_INSTALLED, reason="needs torch-scatter to be missing")
def test_pyg_is_not_misled_and_unpatch_takes_the_names_away(scatter, request):
    assert not pyg_flags.WITH_TORCH_SCATTER
    request.addfinalizer(lambda: mps_ports.patch("pyg"))
    mps_ports.unpatch("pyg")
    assert not [name for name in sys.modules if name.startswith("torch_scatter")]


@pytest.mark.skipif(IS_INSTALLED, reason="needs torch-scatter to be missing")
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch_scatter.scatter", "scatter"),
        ("torch_scatter.segment_csr", "segment_csr"),
        ("torch_scatter.composite.softmax", "scatter_softmax"),
        ("torch_scatter.composite.std", "scatter_std"),
        ("torch_scatter.composite.logsumexp", "scatter_logsumexp"),
        ("torch_cluster.fps", "fps"),
    ],
)
def test_submodules_import_and_hide_no_function(scatter, module, name):
    function = getattr(importlib.import_module(module), name)
    assert function is getattr(sys.modules[module.partition(".")[0]], name)


@pytest.mark.slow
def test_a_script_may_import_them_before_pyg(tmp_path):
    (tmp_path / "old.py").write_text(
        "import torch\nfrom torch_scatter.composite import scatter_softmax\nfrom torch_cluster import fps\n"
        "print(fps(torch.eye(4, device='mps'), random_start=False).tolist())"
    )
    result = python_with_mps("-m", "mps_ports", "run", tmp_path / "old.py")
    assert result.stdout == "[0, 1]\n", result.stderr


def test_a_function_that_is_compiled_with_torchscript_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "partly_compiled.py").write_text(
        "import torch\ndef plain(x):\n    return x\n@torch.jit.script\ndef compiled(x):\n    return x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    changes = _changes("partly_compiled", {"plain": torch.neg, "compiled": torch.neg}, {})
    assert [original.__name__ for change in changes for original, _ in change.pairs] == ["plain"]
