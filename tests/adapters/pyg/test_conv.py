"""PointNetConvMPS against PyG's PointNetConv in float64."""

import copy
import math

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import MLP, PointNetConv

import mps_ports
import mps_sim
from helpers import relative_error
from mps_ops.points import padded_length
from mps_ports.pyg import PointNetConvMPS, _conv

FLOAT32_TOLERANCE = 2e-5

# Each case gives a convolution's options for messages of n channels.
COVERED = {
    "the example's": lambda n: {"local_nn": MLP([n, 8, 8, 12]), "add_self_loops": False},
    "self-loops and a global_nn": lambda n: {"local_nn": MLP([n, 8, 12]), "global_nn": nn.Linear(12, 5)},
    "activation first": lambda n: {"local_nn": MLP([n, 8, 6], act="tanh", act_first=True, plain_last=False)},
    "no norm or bias": lambda n: {"local_nn": MLP([n, 8, 6], norm=None, bias=False)},
    "sequential": lambda n: {
        "local_nn": nn.Sequential(
            nn.BatchNorm1d(n, momentum=None, affine=False),
            nn.Sequential(nn.Linear(n, 8), nn.ReLU(), nn.BatchNorm1d(8, track_running_stats=False)),
            nn.LayerNorm(8),
            nn.Linear(8, 4),
        )
    },
    "no local_nn": lambda n: {"add_self_loops": False},
}
# The name of each of these is the reason that the user is given.
NOT_COVERED = {
    "its aggregation is mean": lambda n: {"local_nn": MLP([n, 8, 6]), "aggr": "mean"},
    "its network holds a LayerNorm": lambda n: {"local_nn": MLP([n, 8, 6], norm="layer_norm")},
    "its network holds a function": lambda n: {"local_nn": lambda message: message - message.mean(0)},
}


def graph(edges=700, features=4, sources=60, targets=25):
    """Return x, the sources' and the targets' positions, and edge_index.

    The edges are in no order and include duplicates and self-loops. The last target has none.
    """
    edge_index = torch.stack([torch.randint(sources, (edges,)), torch.randint(targets - 1, (edges,))])
    x = torch.randn(sources, features) if features else None
    return x, torch.randn(sources, 3), torch.randn(targets, 3), edge_index


def graph_on(device):
    """Return x, pos and edge_index for a graph of 60 nodes, which are both its sources and its targets."""
    x, pos, _, edge_index = graph()
    return x.to(device), pos.to(device), edge_index.to(device)


def results(conv, inputs, device, dtype):
    """Return all outputs, gradients and statistics of two passes in training mode and one in evaluation mode."""
    conv.to(dtype).to(device)
    *floats, edge_index = inputs
    x, source_pos, target_pos = (
        None if tensor is None else tensor.to(device, dtype, copy=True).requires_grad_() for tensor in floats
    )
    leaves = [tensor for tensor in (x, source_pos, target_pos, *conv.parameters()) if tensor is not None]
    found = []
    for training in (True, True, False):
        out = conv.train(training)((x, None), (source_pos, target_pos), edge_index.to(device))
        weights = torch.linspace(-1, 2, out.numel()).view(out.shape).to(device, dtype)
        found += [out, *torch.autograd.grad((out * weights).sum(), leaves)]
    return found + list(conv.buffers())


def worst_error(options, inputs, device, dtype=torch.float32):
    """Return the largest relative error of any of the port's results, against stock's in float64 on the CPU."""
    stock, port = PointNetConv(**options), PointNetConvMPS(**copy.deepcopy(options))
    port.load_state_dict(stock.state_dict())
    expected, actual = results(stock, inputs, "cpu", torch.float64), results(port, inputs, device, dtype)
    # The floor is for biases before a BatchNorm, whose true gradient is zero.
    return max(relative_error(got, want, floor=10) for got, want in zip(actual, expected, strict=True))


@pytest.mark.parametrize("features", [0, 4])
@pytest.mark.parametrize("case", COVERED)
def test_the_fast_path_equals_stock(device, case, features, fallbacks):
    inputs = graph(features=features)
    assert worst_error(COVERED[case](features + 3), inputs, device) < FLOAT32_TOLERANCE
    if device.type == "cpu":
        assert worst_error(COVERED[case](features + 3), inputs, device, torch.float64) < 1e-12
    assert not fallbacks


def test_counting_one_padding_row_would_fail_the_comparison(mps, monkeypatch):
    pad_edges = _conv.pad_edges

    def miscounted(*arguments):
        edges = pad_edges(*arguments)
        return edges._replace(num_listed=edges.num_listed + 1)

    monkeypatch.setattr(_conv, "pad_edges", miscounted)
    monkeypatch.setattr(_conv, "check_parity", lambda *_: None)
    assert 1e-3 < worst_error(COVERED["the example's"](7), graph(), mps) < math.inf


def test_one_nan_in_one_gradient_would_fail_the_comparison(mps, monkeypatch):
    linear_of_edges = _conv._linear_of_edges

    def with_nan_gradient(linear, x, *arguments):
        x = x.clone()
        x.register_hook(lambda grad: grad.index_fill(0, grad.new_zeros(1, dtype=torch.int64), math.nan))
        return linear_of_edges(linear, x, *arguments)

    monkeypatch.setattr(_conv, "_linear_of_edges", with_nan_gradient)
    monkeypatch.setattr(_conv, "check_parity", lambda *_: None)
    assert worst_error(COVERED["the example's"](7), graph(), mps) == math.inf


def test_clouds_far_from_the_origin(mps):
    x, source_pos, target_pos, edge_index = graph()
    far_away = x, source_pos + 1e5, target_pos + 1e5, edge_index
    assert worst_error(COVERED["the example's"](7), far_away, mps) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("reason", NOT_COVERED)
def test_what_is_not_covered_is_still_right_and_warns_once(mps, reason, caplog):
    assert worst_error(NOT_COVERED[reason](7), graph(), mps) < FLOAT32_TOLERANCE
    assert [record.levelname for record in caplog.records if reason in record.getMessage()] == ["WARNING"]
    assert reason in mps_ports.status()["pyg fallback: PointNetConv"]


def test_each_other_fallback_gives_its_own_reason(mps, fallbacks):
    class OtherMessages(PointNetConvMPS):
        def message(self, pos_j):
            return pos_j

    x, pos, edge_index = graph_on(mps)
    hooked = PointNetConvMPS()
    hooked.register_message_forward_hook(lambda *_: None)
    for conv in (OtherMessages(), PointNetConvMPS(flow="target_to_source"), hooked):
        conv(x, pos, edge_index)
    PointNetConvMPS()(None, pos.unsqueeze(0).expand(60, -1, -1), edge_index)
    with torch.autocast(mps.type, torch.float16):
        PointNetConvMPS()(x, pos, edge_index)
    assert fallbacks["pyg", "PointNetConv"] == [
        "OtherMessages.message has been replaced",
        "its messages flow from target to source",
        "it has message-passing hooks",
        "its positions or features are not matrices",
        "it runs in half or mixed precision",
    ]


def test_a_lazy_layer_falls_back_in_its_first_call_only(mps, fallbacks):
    conv, inputs = PointNetConvMPS(MLP([-1, 8, 6])).to(mps), graph_on(mps)
    first = conv(*inputs)
    assert fallbacks.pop(("pyg", "PointNetConv")) == ["its Linear is lazy, which matters in the first call only"]
    assert relative_error(conv(*inputs), first) < FLOAT32_TOLERANCE
    assert not fallbacks


def test_dropout_acts_in_training_only(mps):
    conv, inputs = PointNetConvMPS(MLP([7, 8, 6], dropout=0.5)).to(mps), graph_on(mps)
    assert 0.1 < relative_error(conv(*inputs), conv(*inputs)) < math.inf
    conv.eval()
    assert torch.equal(conv(*inputs), conv(*inputs))


def test_a_layers_hook_sees_the_real_edges_and_no_padding(mps, fallbacks):
    x, pos, edge_index = graph_on(mps)
    conv = PointNetConvMPS(MLP([7, 8, 6])).to(mps).eval()
    expected = conv(x, pos, EdgeIndex(edge_index))
    assert not fallbacks
    rows_seen = []
    conv.local_nn.lins[1].register_forward_hook(lambda module, inputs, out: rows_seen.append(len(out)))
    torch.testing.assert_close(conv(x, pos, edge_index), expected)
    assert rows_seen == [60 + int((edge_index[0] != edge_index[1]).sum())]
    assert fallbacks["pyg", "PointNetConv"] == ["its Linear has hooks"]


def test_no_edges_and_half_precision(mps, fallbacks):
    x, pos, edge_index = graph_on(mps)
    conv = PointNetConvMPS(MLP([7, 8, 6], norm=None), add_self_loops=False).to(mps)
    expected = conv(x, pos, edge_index)
    assert conv(x, pos, edge_index[:, :0]).tolist() == [[0] * 6] * 60
    assert relative_error(conv.half()(x.half(), pos.half(), edge_index), expected) < 2e-3
    assert fallbacks["pyg", "PointNetConv"] == ["it has fewer than two edges", "it runs in half or mixed precision"]


def test_an_index_out_of_range_is_never_silent(mps):
    x, pos, edge_index = graph_on("cpu")
    edge_index[0, 5] = 60
    conv = PointNetConvMPS(MLP([7, 8, 6]))
    with pytest.raises(IndexError, match="outside the 60 sources"):
        conv(x, pos, edge_index)
    assert conv.to(mps)(x.to(mps), pos.to(mps), edge_index.to(mps)).isnan().all()


@pytest.mark.parametrize("case", ["the example's", "self-loops and a global_nn"])
def test_many_edge_counts_bring_few_shapes_and_no_host_wait(simulate, case):
    conv = PointNetConvMPS(**COVERED[case](7)).to("mps")

    def count_step(edges):
        x, source_pos, target_pos, edge_index = (tensor.to("mps") for tensor in graph(edges))
        with mps_sim.count() as counts:
            conv.zero_grad()
            conv((x, None), (source_pos, target_pos), edge_index).sum().backward()
        return counts

    count_step(100)  # the kernels' first-use checks make the host wait
    steps = [count_step(edges) for edges in range(500, 9000, 431)]
    assert not any(counts["sync"] for counts in steps)
    assert len({frozenset(counts["shape"]) for counts in steps}) <= 5


def test_the_tutorials_edge_counts_need_few_lengths():
    for fewest, most in ((400_000, 800_000), (150_000, 300_000)):
        lengths = {edges: padded_length(edges) for edges in range(fewest, most, 997)}
        assert len(set(lengths.values())) <= 10
        assert all(edges <= length <= 1.125 * edges for edges, length in lengths.items())


@pytest.mark.parametrize("aggr", ["max", "mean"])
def test_no_product_meets_the_m1_bug(simulate, aggr):
    simulate("2.7")
    x, source_pos, target_pos, edge_index = (tensor.to("mps") for tensor in graph(33_000, 16, 33_000, 33_000))

    def weight_gradient(cls):
        conv = cls(MLP([19, 16, 16]), nn.Linear(16, 16), add_self_loops=False, aggr=aggr).to("mps")
        conv((x, None), (source_pos, target_pos), edge_index).sum().backward()
        return conv.local_nn.lins[1].weight.grad

    assert weight_gradient(PointNetConvMPS).isfinite().all()
    simulate("2.7", macos="14")
    with pytest.raises(mps_sim.SilentBugError, match="M1 and M2"):
        weight_gradient(PointNetConv)


def test_layers_of_the_wrong_width_are_refused(mps):
    inputs = graph_on(mps)
    for width in (8, 32):
        with pytest.raises(ValueError, match=f"{width} features, but gets 16"):
            PointNetConvMPS(nn.Sequential(nn.Linear(7, 16), nn.BatchNorm1d(width))).to(mps)(*inputs)
    with pytest.raises(ValueError, match="takes 6 channels, but features and positions have 7"):
        PointNetConvMPS(nn.Linear(6, 4)).to(mps)(*inputs)
