"""The layers of a dense level, with its repeats and without, against torch's own in float64."""

import pytest
import torch

from helpers import relative_error
from mps_ops.points import BatchNormState, group_edges, group_layer, has_group_kernels, without_repeats


def results(function, tensors, create_graph):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    running = torch.ones(2, 2, tensors[0].shape[1], dtype=tensors[0].dtype, device=tensors[0].device)
    out = function(running, *leaves)
    gradients = torch.autograd.grad(out.sin().sum(), leaves, create_graph=create_graph)
    second = torch.autograd.grad(gradients[0].square().sum(), leaves[2]) if create_graph else ()
    return out, running, *gradients, *second


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("count", "size", "channels"), [(64, 32, 8), (85, 27, 12), (9, 1, 4), (3, 5, 7)])
def test_values_gradients_and_statistics(device, count, size, channels, training, create_graph):
    index = torch.randint(50, (count, size))
    index = torch.where(torch.rand(count, size) < torch.rand(count, 1) / 2, index, index[:, :1])
    groups = group_edges(index[None].to(device), 50, torch.float32)
    if has_group_kernels(groups, channels):
        groups = without_repeats(groups, (index == index[:, :1]).to(device))
        assert (groups.repeats is not None) == (size > 5)
        assert len(groups.edges.source) == 1024

    def ours(running, points, shifts, scales, weight):
        x = points.index_select(0, groups.edges.source)
        for (mean, variance), shift, scale, linear in zip(running, shifts, scales, [weight, None], strict=True):
            tensors = {"weight": scale, "bias": shift, "running_mean": mean, "running_var": variance}
            x = group_layer(
                x, groups, BatchNormState.with_defaults(x, training, 0.5 * training, 1e-5, **tensors), linear
            )
        return x

    def reference(running, points, shifts, scales, weight):
        statistics = running.clone()
        x = points[index.flatten()]
        for layer in range(2):
            mean, variance = statistics[layer].clone()
            x = torch.nn.functional.batch_norm(x, mean, variance, scales[layer], shifts[layer], training, 0.5).relu()
            running[layer] = torch.stack([mean, variance])
            x = x if layer else x @ weight.T
        return x.view(count, size, -1).amax(1)

    tensors = torch.randn(50, channels), *torch.randn(2, 2, channels), torch.randn(channels, channels) / 3
    found = results(ours, [tensor.to(device) for tensor in tensors], create_graph)
    expected = results(reference, [tensor.double() for tensor in tensors], create_graph)
    assert max(map(relative_error, found, expected)) < 2e-5


def test_one_of_equal_edges_gets_the_gradient_and_nan_is_kept(device):
    groups = group_edges(torch.zeros(1, 2, 3, dtype=torch.int64, device=device), 1, torch.float32)
    x = torch.ones(len(groups.edges.source), 4)
    x[4] = torch.nan
    x = x.to(device).requires_grad_()
    out = group_layer(x, groups, None)
    out[0].sum().backward()
    assert out.isnan().all(1).tolist() == [False, True]
    assert sorted(x.grad[:3, 0].tolist()) == [0, 0, 1]
