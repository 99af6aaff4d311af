"""Sparse adjacency matrices on ``mps``, against torch's own on the CPU."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex, nn, transforms, utils
from torch_geometric.data import Batch, Data

import mps_ports
import mps_sim
from helpers import relative_error

pytestmark = [pytest.mark.usefixtures("patched"), pytest.mark.filterwarnings("ignore:.*([sS]parse|CSR)")]

LAYOUTS = [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc]
LAYERS = {
    "GCNConv": lambda: nn.GCNConv(4, 3),
    "GCNConv, cached": lambda: nn.GCNConv(4, 3, cached=True),
    "SAGEConv": lambda: nn.SAGEConv(4, 3),
    "GraphConv, max": lambda: nn.GraphConv(4, 3, aggr="max"),
    "GINConv": lambda: nn.GINConv(torch.nn.Linear(4, 3)),
    "GATConv": lambda: nn.GATConv(4, 3, heads=2),
    "TransformerConv": lambda: nn.TransformerConv(4, 3),
    "APPNP": lambda: nn.APPNP(2, 0.1),
    "SGConv": lambda: nn.SGConv(4, 3, K=2),
    "TAGConv": lambda: nn.TAGConv(4, 3),
    "ClusterGCNConv": lambda: nn.ClusterGCNConv(4, 3),
}


def graph(nodes=60, edges=400):
    """It has more edges than ``mps`` sorts correctly, and its last nodes have none."""
    edge_index = utils.coalesce(torch.randint(nodes - 3, (2, edges)))
    return Data(torch.randn(nodes, 4), edge_index, edge_weight=torch.rand(edge_index.shape[1]))


def assert_trains_as_on_the_cpu(mps, module, data, call):
    results = []
    for device in ("cpu", mps):
        on_device, moved = copy.deepcopy(module).to(device), data.clone().to(device)
        out = call(on_device, moved.requires_grad_("x"))
        out.square().sum().backward()
        grads = [moved.x.grad, *(parameter.grad for parameter in on_device.parameters())]
        results.append([out, torch.cat([grad.flatten() for grad in grads if grad is not None])])
    # The largest error that was measured is 8e-8.
    assert max(map(relative_error, *results[::-1])) < 1e-6


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_after_to_sparse_tensor(mps, fallbacks, name, layout):
    data = transforms.ToSparseTensor(layout=layout)(graph())
    assert_trains_as_on_the_cpu(mps, LAYERS[name](), data, lambda layer, data: layer(data.x, data.adj_t))
    assert not fallbacks


@pytest.mark.parametrize("release", ["2.7", "2.11", "2.16"])
def test_graph_u_net(simulate, mps, fallbacks, release):
    simulate(release)
    assert_trains_as_on_the_cpu(mps, nn.GraphUNet(4, 8, 3, 2), graph(), lambda net, data: net(data.x, data.edge_index))
    assert not fallbacks


def test_the_transform_and_batching_work_on_the_device(mps):
    def call(layer, data):
        other = Data(data.x * 2, data.edge_index.flip(0), edge_weight=data.edge_weight)
        batch = Batch.from_data_list(
            [transforms.ToSparseTensor(layout=torch.sparse_csr)(each) for each in (data, other)]
        )
        return layer(batch.x, batch.adj_t)

    assert_trains_as_on_the_cpu(mps, nn.GCNConv(4, 3), graph(), call)


def test_an_edge_index_multiplies(mps):
    def call(layer, data):
        return layer(data.x, EdgeIndex(data.edge_index, sparse_size=(60, 60)).sort_by("col")[0])

    assert_trains_as_on_the_cpu(mps, nn.SAGEConv(4, 3), graph(), call)


def test_point_net_takes_a_sparse_matrix_too(mps):
    data = transforms.ToSparseTensor(layout=torch.sparse_csr)(graph())
    layer = nn.PointNetConv(torch.nn.Linear(8, 3), add_self_loops=False)
    assert_trains_as_on_the_cpu(mps, layer, data, lambda layer, data: layer(data.x, data.x, data.adj_t))


def test_a_cached_convolution_never_waits_and_keeps_no_messages(simulate, mps):
    data = transforms.ToSparseTensor(layout=torch.sparse_csr)(graph()).to(mps)
    layer, saved = nn.GCNConv(4, 16, cached=True).to(mps), []
    layer(data.x, data.adj_t)
    with (
        mps_sim.count() as counts,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        layer(data.x, data.adj_t).sum().backward()
    assert not counts["sync"]
    assert max(tensor.numel() for tensor in saved) == 60 * 16


@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(0, 20), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_conversions_and_products_equal_those_of_dense_matrices(mps, sides, count, layout, other_layout):
    def matrix(height, width, layout):
        indices = torch.stack([torch.randint(height, (count,)), torch.randint(width, (count,))])
        values = torch.randint(1, 5, (count,)).float()
        on_device = torch.sparse_coo_tensor(indices.to(mps), values.to(mps), (height, width))
        return torch.sparse_coo_tensor(indices, values, (height, width)).to_dense(), on_device.to_sparse(layout=layout)

    (left, sparse_left), (right, sparse_right) = matrix(*sides[:2], layout), matrix(*sides[1:], other_layout)
    assert (sparse_left.layout, sparse_left.shape, sparse_left.device) == (layout, left.shape, mps)
    for same in (
        sparse_left.to_sparse(layout=other_layout),
        sparse_left.t().transpose(0, 1),
        sparse_left.cpu().to(mps),
    ):
        assert torch.equal(same.to_dense().cpu(), left)
        assert torch.equal(same.cpu().to_dense(), left)
    assert torch.equal(left.to(mps).to_sparse(layout=layout).cpu().to_dense(), left)
    assert torch.equal((sparse_left @ sparse_right).to_dense().cpu(), left @ right)
    assert torch.equal(torch.spmm(sparse_left, right.to(mps)).cpu(), left @ right)
    assert torch.equal(torch.matmul(sparse_left, right[:, 0].to(mps)).cpu(), left @ right[:, 0])


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_the_values_get_their_gradient_block_by_block(mps, monkeypatch, reduce):
    monkeypatch.setattr("mps_ops.graphs.sparse._BLOCK", 500)
    data, results = graph(), []
    for device in ("cpu", mps):
        weights, x = (tensor.to(device, copy=True).requires_grad_() for tensor in (data.edge_weight, data.x))
        out = torch.sparse.mm(utils.to_torch_csr_tensor(data.edge_index.to(device), weights, 60), x, reduce)
        results.append([out, *torch.autograd.grad(out.square().sum(), [weights, x])])
    assert max(map(relative_error, *results[::-1])) < 1e-6


def test_any_other_function_runs_on_the_cpu_and_says_so(mps, fallbacks):
    dense = torch.eye(3)
    matrix = dense.to_sparse().to(mps)
    assert torch.equal((matrix + matrix).to_dense().cpu(), 2 * dense)
    assert fallbacks == {("pyg", "A sparse matrix"): ["add has no version for mps, and so runs on the CPU"]}
    with pytest.raises(NotImplementedError, match="mul_ would change a tensor in place"):
        matrix.mul_(2)
    with pytest.raises(RuntimeError, match=r"sparse \(3, 3\) by a tensor of \(2, 2\)"):
        matrix @ torch.ones(2, 2, device=mps)


def test_a_saved_matrix_is_torchs_own(mps):
    module, file = torch.nn.Module(), io.BytesIO()
    module.register_buffer("adjacency", torch.eye(3).to_sparse_csr())
    torch.save(copy.deepcopy(module.to(mps)).state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))["adjacency"]
    assert type(loaded) is torch.Tensor
    assert torch.equal(loaded.to_dense(), torch.eye(3))


def test_cuda_means_mps_for_a_sparse_matrix_too(mps):
    if mps.type != "mps":
        pytest.skip("needs mps and no CUDA")
    matrix = torch.eye(3).to_sparse_csr()
    with mps_ports.patch("cuda"):
        built = torch.sparse_coo_tensor([[0], [1]], [2.0], (3, 3), device="cuda")
        assert all(each.is_mps for each in (matrix.cuda(), matrix.to("cuda").cuda(), built))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_buffer_is_loaded_from_a_state_dict(mps, layout):
    model, dense = torch.nn.Module(), torch.rand(3, 3).triu()
    model.register_buffer("adjacency", torch.eye(3).to_sparse(layout=layout))
    model.to(mps).load_state_dict({"adjacency": dense.to_sparse(layout=layout)})
    model.load_state_dict(model.state_dict())
    assert torch.equal(torch.mm(model.adjacency, mat2=torch.eye(3, device=mps)).cpu(), dense)


def test_writing_to_the_indices_changes_only_that_matrix(mps):
    matrix = torch.eye(2).to_sparse().to(mps)
    twin = matrix.clone()
    matrix._indices()[1].zero_()
    assert (matrix.to_dense().tolist(), twin.to_dense().tolist()) == ([[1, 0], [1, 0]], [[1, 0], [0, 1]])
