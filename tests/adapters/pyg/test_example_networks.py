"""Whole networks give the CPU's gradients on ``mps``: ours, and those in the files of PyG's examples."""

import ast
import copy
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch_geometric import nn, transforms
from torch_geometric.data import Batch, Data
from torch_geometric.utils import normalized_cut

import mps_sim
from helpers import relative_error

pytestmark = [pytest.mark.usefixtures("patched"), pytest.mark.filterwarnings("ignore:We do not recommend")]


class RandomNumbersOfTheCpu(TorchFunctionMode):
    """Draw on the CPU whatever the device, and leave dropout out."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.rand, torch.randperm):
            device = kwargs.pop("device", "cpu")
            return func(*args, **kwargs).to(device)
        return args[0] if func is torch.nn.functional.dropout else func(*args, **kwargs)


@pytest.fixture
def example(pyg_examples):
    """Return a function that runs only the imports and definitions of an example, and so none of its downloads."""

    def load(name):
        tree = ast.parse((pyg_examples / f"{name}.py").read_text())
        kinds = ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef
        tree.body = [
            node for node in tree.body if isinstance(node, kinds) or isinstance(getattr(node, "value", None), ast.Dict)
        ]
        names = {
            "__name__": __name__,
            "d": SimpleNamespace(num_features=1, num_classes=3),
            "transform": transforms.Cartesian(cat=False),
        }
        exec(compile(tree, name, "exec"), names)
        return SimpleNamespace(**names)

    return load


def graphs(dim, points):
    connect = transforms.Compose([transforms.KNNGraph(4, force_undirected=True), transforms.Cartesian(cat=False)])
    scale = 27 if dim == 2 else 1
    return Batch.from_data_list(
        [connect(Data(torch.rand(points, 1), pos=scale * torch.rand(points, dim))) for _ in range(3)]
    )


def assert_same_gradients(network, data, call, simulate, release, tolerance=1e-4):
    simulate(release)
    gradients = []
    for device in ("cpu", "mps"):
        model = copy.deepcopy(network).to(device)
        torch.manual_seed(1)
        with RandomNumbersOfTheCpu(), mps_sim.count() as counts:
            call(model, data.clone().to(device)).flatten()[::2].sum().backward()
            torch.optim.Adam(model.parameters()).step()
        assert not counts["via_cpu"]
        gradients.append(torch.cat([p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None]))
    assert gradients[0].norm() > 0
    assert relative_error(gradients[1], gradients[0]) < tolerance


# For each example: its network, the size of its graphs, and how it is called.
NETWORKS = {
    "dgcnn_classification": (lambda file: file.Net(3, k=4), (3, 20), lambda net, data: net(data)),
    "point_transformer_classification": (
        lambda file: file.Net(1, 3, [8, 8], k=4),
        (3, 20),
        lambda net, data: net(data.x, data.pos, data.batch),
    ),
    "randlanet_classification": (
        lambda file: file.Net(3, 3, decimation=2, num_neighboors=4),
        (3, 40),
        lambda net, data: net(None, data.pos, data.batch, data.ptr),
    ),
    "mnist_graclus": (lambda file: file.Net(), (2, 40), lambda net, data: net(data)),
    "mnist_voxel_grid": (lambda file: file.Net(), (2, 40), lambda net, data: net(data)),
    "gat": (lambda file: file.GAT(3, 4, 3, 2), (3, 40), lambda net, data: net(data.pos, data.edge_index)),
}


@pytest.mark.parametrize("release", ["2.7", "2.11"])
@pytest.mark.parametrize("name", NETWORKS)
def test_an_examples_network(example, simulate, monkeypatch, release, name):
    build, size, call = NETWORKS[name]
    file = example(name)
    # Inside an operator, random numbers are the device's own.
    if "transformer" in name:
        file.Net.forward.__globals__["fps"] = lambda *args, **options: nn.fps(*args, **options, random_start=False)
    if "graclus" in name:
        monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count, device=device))
    assert_same_gradients(build(file), graphs(*size), call, simulate, release)


class Coarsening(torch.nn.Module):
    """A convolution on a graph in the plane, pooling over clusters of its nodes, and attention on what is left."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster = cluster
        self.spline, self.attention = nn.SplineConv(1, 6, dim=2, kernel_size=3), nn.GATConv(6, 3, heads=2)

    def forward(self, data):
        data.x = self.spline(data.x, data.edge_index, data.edge_attr).tanh()
        coarse = nn.max_pool(self.cluster(data), data)
        return nn.global_mean_pool(self.attention(coarse.x, coarse.edge_index), coarse.batch)


CLUSTERS = {
    "graclus": lambda data: nn.graclus(data.edge_index, normalized_cut(data.edge_index, data.edge_attr.sum(1))),
    "voxel_grid": lambda data: nn.voxel_grid(data.pos, 7, data.batch),
}


@pytest.mark.parametrize("release", ["2.7", "2.11"])
@pytest.mark.parametrize("name", CLUSTERS)
def test_a_network_that_coarsens_its_graph(simulate, monkeypatch, release, name):
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count, device=device))
    assert_same_gradients(Coarsening(CLUSTERS[name]), graphs(2, 40), lambda net, data: net(data), simulate, release)


@pytest.mark.parametrize("release", ["2.7", "2.11"])
def test_schnet(simulate, release):
    def call(net, data):
        return net((data.x * 8).long().view(-1) + 1, data.pos, data.batch)

    assert_same_gradients(nn.SchNet(8, 8, 2, 5, cutoff=0.6), graphs(3, 12), call, simulate, release)


@pytest.mark.parametrize("release", ["2.7", "2.11"])
def test_node2vec(simulate, release):
    def call(net, data):
        return net.loss(*(walks.to(data.x.device) for walks in net.sample(list(range(9)))))

    data = graphs(3, 12)
    assert_same_gradients(nn.Node2Vec(data.edge_index, 8, 6, 3), data, call, simulate, release)


def test_a_dynamic_edge_convolution_makes_the_host_wait_once(simulate):
    conv, data = nn.DynamicEdgeConv(nn.MLP([6, 8, 8]), 4).to("mps"), graphs(3, 20).to("mps")
    for _ in range(2):
        with mps_sim.count() as counts:
            conv(data.pos, data.batch).sum().backward()
    assert counts["sync"].total() == 1
