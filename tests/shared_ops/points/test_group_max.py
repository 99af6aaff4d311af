"""The last BatchNorm, ReLU and maximum of a dense level, against torch's own in float64."""

import pytest
import torch

from helpers import relative_error
from mps_ops.points import BatchNormState, group_edges, group_max


def results(function, tensors, create_graph):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    gradients = torch.autograd.grad(out.sin().sum(), leaves, create_graph=create_graph)
    second = torch.autograd.grad(gradients[0].square().sum(), leaves[2]) if create_graph else ()
    return out, *gradients, *second


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("groups", "size", "channels"), [(32, 32, 8), (45, 27, 12), (9, 1, 4), (3, 5, 7)])
def test_values_and_gradients(device, groups, size, channels, training, create_graph):
    edges = group_edges(torch.zeros(1, groups, size, dtype=torch.int64, device=device), 1, torch.float32)
    tensors = torch.randn(len(edges.segments), channels), *torch.randn(2, channels)
    mean, variance = torch.rand(2, channels) + 0.5

    def ours(x, bias, weight):
        running = {"running_mean": mean.to(device), "running_var": variance.to(device)}
        return group_max(
            x, edges, BatchNormState.with_defaults(x, training, 0, 1e-5, weight=weight, bias=bias, **running)
        )

    def reference(x, bias, weight):
        normalised = torch.nn.functional.batch_norm(
            x[: groups * size], mean.double(), variance.double(), weight, bias, training
        )
        return normalised.relu().view(groups, size, -1).amax(1)

    found = results(ours, [tensor.to(device) for tensor in tensors], create_graph)
    expected = results(reference, [tensor.double() for tensor in tensors], create_graph)
    assert max(map(relative_error, found, expected)) < 1e-5


def test_one_of_equal_edges_gets_the_gradient_and_nan_is_kept(device):
    edges = group_edges(torch.zeros(1, 2, 3, dtype=torch.int64, device=device), 1, torch.float32)
    x = torch.ones(len(edges.segments), 4)
    x[4] = torch.nan
    x = x.to(device).requires_grad_()
    out = group_max(x, edges)
    out[0].sum().backward()
    assert out.isnan().all(1).tolist() == [False, True]
    assert sorted(x.grad[:3, 0].tolist()) == [0, 0, 1]
