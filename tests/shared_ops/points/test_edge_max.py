"""The last layer and its maximum, with the sparse backward pass, against torch's own layers in float64."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import mps_sim
from helpers import relative_error, with_gradients
from mps_ops.points import BatchNormState, edge_layer, edge_max, pad_edges, padded_length, segment_max

# The largest error in these tests is 6e-7.
TOLERANCE = 3e-6


def example(edges, size, columns, outputs):
    """Return each edge's target, and x with the norm's and the linear map's tensors.

    The last target has no edge. Many rows of a target are equal, and so tie.
    """
    targets = torch.randint(size - 1, (edges,))
    x = torch.randn(size * 20, columns)[20 * targets + torch.randint(20, (edges,))]
    parameters = torch.randn(columns), torch.randn(columns), torch.randn(outputs, columns), torch.randn(outputs)
    return targets, (x, *parameters)


def ported(targets, size, norm_kind, relu):
    def function(x, norm_weight, norm_bias, weight, bias):
        edges = pad_edges(targets.to(x.device).expand(2, -1), 0, size, size, x.dtype)
        padding = x.new_full((padded_length(len(x)) - len(x), x.shape[1]), 1e3)
        norm = BatchNormState.with_defaults(x, norm_kind == "batch", eps=1e-5, weight=norm_weight, bias=norm_bias)
        # Transposing twice gives the same values in another layout.
        x, weight = (tensor.T.contiguous().T for tensor in (torch.cat([x, padding]), weight))
        out = edge_max(x, edges, size, norm if norm_kind else None, relu, weight, bias)
        return out + 0 * (norm_weight + norm_bias).sum()

    return function


def reference(targets, size, norm_kind, relu):
    def function(x, norm_weight, norm_bias, weight, bias):
        if norm_kind:
            mean, variance = torch.zeros_like(norm_bias), torch.ones_like(norm_bias)
            x = functional.batch_norm(x, mean, variance, norm_weight, norm_bias, norm_kind == "batch")
        # Unlike a matrix product, this surely gives equal rows equal results.
        messages = ((x.relu() if relu else x)[:, None] * weight).sum(2) + bias
        maxima = [messages[targets == target].amax(0) for target in range(size - 1)]
        return torch.stack([*maxima, torch.zeros_like(bias)]) + 0 * (norm_weight + norm_bias).sum()

    return function


@pytest.mark.parametrize(("norm_kind", "relu"), [("batch", True), ("running", True), ("batch", False), (None, True)])
@pytest.mark.parametrize(
    ("edges", "size", "columns", "outputs"), [(701, 9, 12, 36), (4500, 40, 4, 4), (40, 2, 16, 132), (701, 9, 7, 33)]
)
def test_values_and_gradients(device, edges, size, columns, outputs, norm_kind, relu):
    targets, tensors = example(edges, size, columns, outputs)
    expected = with_gradients(reference(targets, size, norm_kind, relu), *(tensor.double() for tensor in tensors))
    actual = with_gradients(ported(targets, size, norm_kind, relu), *tensors, device=device)
    assert max(map(relative_error, actual, expected)) < TOLERANCE


def test_no_edges(device):
    targets, tensors = example(0, 3, 4, 5)
    assert not any(result.any() for result in with_gradients(ported(targets, 3, None, True), *tensors, device=device))


def test_a_nan_reaches_its_own_target_and_the_weights(mps):
    targets, (x, *parameters) = example(300, 4, 4, 8)
    x[7, 1] = torch.nan
    out, _, _, _, grad_weight, _ = with_gradients(ported(targets, 4, "running", True), x, *parameters, device=mps)
    assert out.isnan().all(1).tolist() == [target == targets[7] for target in range(4)]
    assert grad_weight[:, 1].isnan().all()


def test_a_second_derivative(mps):
    targets, tensors = example(300, 4, 4, 8)

    def penalty(function):
        return lambda *inputs: torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)[0]

    expected = with_gradients(penalty(reference(targets, 4, "batch", True)), *(tensor.double() for tensor in tensors))
    actual = with_gradients(penalty(ported(targets, 4, "batch", True)), *tensors, device=mps)
    assert max(map(relative_error, actual, expected)) < TOLERANCE


@pytest.mark.parametrize(("size", "is_sparse"), [(64, True), (200, False)])
def test_the_backward_pass_has_no_dense_product_and_one_tensor_of_the_edges_size(simulate, mps, size, is_sparse):
    targets, tensors = example(2048, size, 32, 64)
    x, _, _, weight, bias = (tensor.to(mps).requires_grad_() for tensor in tensors)
    edges = pad_edges(targets.to(mps).expand(2, -1), 0, size, size, x.dtype)

    def backward_pass(out):
        """Return its products, and its peak of memory in tensors of the size of x."""
        grad = torch.ones_like(out)
        torch.mps.empty_cache()
        before = torch.mps.driver_allocated_memory()
        with FlopCounterMode(display=False) as counter, mps_sim.count() as counts:
            torch.autograd.grad(out, (x, weight, bias), grad)
        assert not counts["sync"]
        return counter.get_total_flops(), (torch.mps.driver_allocated_memory() - before) / x.nbytes

    dense = backward_pass(segment_max(edge_layer(x, edges, None, True, weight, bias), edges.segments, size))
    flops, memory = backward_pass(edge_max(x, edges, size, None, True, weight, bias))
    assert dense[0] == 4 * x.numel() * len(weight)
    assert dense[1] > 2
    assert (flops == 0 and memory < 1.5) if is_sparse else flops == dense[0]
