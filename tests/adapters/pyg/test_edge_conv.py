"""The patched DynamicEdgeConv against PyG's own messages in float64, which the CPU computes."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.nn import MLP, DynamicEdgeConv

import mps_sim
from helpers import relative_error
from mps_ports.pyg import _edge_conv

pytestmark = pytest.mark.usefixtures("patched")

# The largest error of the cases below is 9e-7.
FLOAT32_TOLERANCE = 5e-6
NETWORKS = {
    "one linear layer": lambda: MLP([8, 12]),
    "no bias": lambda: nn.Linear(8, 3, bias=False),
    "a first layer that narrows": lambda: MLP([8, 6, 5]),
    "a first layer that widens": lambda: MLP([8, 12, 12, 5]),
    "a norm first": lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4), nn.LeakyReLU()),
    "no layer": nn.Identity,
}


def results(conv, device, dtype):
    """Return all outputs, gradients and statistics of a pass in training mode and one in evaluation mode.

    The second cloud has fewer sources than neighbours are wanted, and the third has none.
    """
    conv, generator = copy.deepcopy(conv).to(dtype).to(device), torch.Generator().manual_seed(0)
    batches = torch.tensor([0] * 40 + [1] * 3, device=device), torch.tensor([0] * 20 + [1, 1, 2], device=device)
    points = [torch.randn(len(batch), 4, generator=generator).to(device, dtype) for batch in batches]
    leaves, found = [*(each.requires_grad_() for each in points), *conv.parameters()], []
    for training in (True, False):
        out = conv.train(training)(tuple(points), batches)
        found += [out, *torch.autograd.grad(out.sin().sum(), leaves)]
    return found + list(conv.buffers())


def worst_error(conv, device):
    pairs = zip(results(conv, device, torch.float32), results(conv, "cpu", torch.float64), strict=True)
    # The floor is for biases before a BatchNorm, whose true gradient is zero.
    return max(relative_error(got, want, floor=10) for got, want in pairs)


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_fast_path_equals_stock(mps, monkeypatch, fallbacks, name, kernels):
    monkeypatch.setenv("MPS_PORTS_KERNELS", kernels)
    assert worst_error(DynamicEdgeConv(NETWORKS[name](), 5), mps) < FLOAT32_TOLERANCE
    assert not fallbacks


def test_a_target_without_sources_would_fail_the_comparison_if_it_kept_its_term(mps, monkeypatch):
    max_of_linear = _edge_conv._max_of_linear
    monkeypatch.setattr(_edge_conv, "_max_of_linear", lambda *arguments: max_of_linear(*arguments[:-1], k=0))
    assert worst_error(DynamicEdgeConv(MLP([8, 12]), 5), mps) > 1e-2


def test_what_is_not_covered_runs_pygs_code_and_says_why(mps, fallbacks):
    class Doubled(DynamicEdgeConv):
        def message(self, x_i, x_j):
            return 2 * super().message(x_i, x_j)

    for conv in (DynamicEdgeConv(MLP([8, 4]), 5, aggr="mean"), Doubled(MLP([8, 4]), 5)):
        assert worst_error(conv, mps) < FLOAT32_TOLERANCE
    assert fallbacks == {("pyg", "DynamicEdgeConv"): ["its aggregation is mean", "Doubled.message has been replaced"]}
    with pytest.raises(ValueError, match="nn takes 4 channels, but the two ends of an edge have 8"):
        results(DynamicEdgeConv(MLP([4, 4]), 5), mps, torch.float32)


@pytest.mark.parametrize("widths", [[8, 12], [8, 6, 5]])
def test_a_second_derivative(mps, widths):
    conv, points = DynamicEdgeConv(MLP(widths), 4), torch.randn(20, 4)

    def second_derivative(device, dtype):
        x = points.to(device, dtype).requires_grad_()
        (first,) = torch.autograd.grad(conv.to(dtype).to(device)(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    expected = second_derivative("cpu", torch.float64)
    assert relative_error(second_derivative(mps, torch.float32), expected) < FLOAT32_TOLERANCE


def test_one_linear_layer_does_no_work_for_each_edge_but_the_maximum(simulate, monkeypatch):
    # The counter follows the modules with a global hook, for which PyG's own code would run.
    monkeypatch.setattr("mps_ports._core.guard.has_global_hooks", lambda backward: False)
    conv, x = DynamicEdgeConv(MLP([8, 12]), 5).to("mps"), torch.randn(30, 4, device="mps")
    conv(x)  # the kernels' first-use checks
    with mps_sim.count() as counts, FlopCounterMode(display=False) as flops:
        conv(x)
    assert flops.get_total_flops() == 2 * 30 * 8 * 12
    assert counts["kernel"]["neighbor_max"] == 1
    assert not [launch for launch in counts["launch"] if "index_select" in launch or "segment" in launch]
