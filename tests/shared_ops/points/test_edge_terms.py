"""The first layer over padded edges, against torch's own operators in float64."""

import pytest
import torch

import mps_sim
from helpers import relative_error, with_gradients
from mps_ops.points import edge_terms, pad_edges, padded_length

# The largest error in these tests is 3e-7.
TOLERANCE = 2e-6
SOURCES, TARGETS, EDGES = 11, 7, 1500
NAMES = ("source_terms", "target_terms", "offsets", "weight", "bias")
TERMS = [NAMES, NAMES[:2], NAMES[2:], ("source_terms", "offsets", "weight")]


def example(names, columns, dims, is_sorted=False):
    """Return the op and its reference as functions of the named tensors, and those tensors."""
    edge_index = torch.stack([torch.randint(SOURCES, (EDGES,)), torch.randint(TARGETS - 1, (EDGES,))])
    if is_sorted:
        edge_index = edge_index[:, edge_index[1].argsort()]
    shapes = (SOURCES, columns), (TARGETS, columns), (padded_length(EDGES), dims), (columns, dims), (columns,)

    def ours(*tensors):
        edges = pad_edges(edge_index.to(tensors[0].device), 0, SOURCES, TARGETS, tensors[0].dtype)
        # Each tensor starts one element into its memory, as in a flat buffer of parameters.
        shifted = [torch.cat([each.new_zeros(1), each.flatten()])[1:].view_as(each) for each in tensors]
        return edge_terms(edges, **dict(zip(names, shifted, strict=True)))[:EDGES]

    def reference(*tensors):
        given = dict(zip(names, tensors, strict=True))
        ends = [given[name][index] for name, index in zip(NAMES, edge_index, strict=False) if name in given]
        return (
            sum(ends)
            + given.get("bias", 0)
            + (given["offsets"][:EDGES] @ given["weight"].T if "weight" in given else 0)
        )

    return ours, reference, [torch.randn(shape) for name, shape in zip(NAMES, shapes, strict=True) if name in names]


def error(ours, reference, tensors, device):
    expected = with_gradients(reference, *(tensor.double() for tensor in tensors))
    return max(map(relative_error, with_gradients(ours, *tensors, device=device), expected))


@pytest.mark.parametrize("names", TERMS, ids="-".join)
@pytest.mark.parametrize(("columns", "dims", "is_sorted"), [(12, 3, True), (4, 2, False), (5, 3, False), (8, 6, True)])
def test_values_and_gradients(device, names, columns, dims, is_sorted):
    assert error(*example(names, columns, dims, is_sorted), device) < TOLERANCE


def test_a_second_derivative(mps):
    def penalty(function):
        return lambda *inputs: torch.autograd.grad(function(*inputs).pow(3).sum(), inputs[0], create_graph=True)[0]

    ours, reference, tensors = example(NAMES, 4, 3)
    assert error(penalty(ours), penalty(reference), tensors, mps) < TOLERANCE


def test_each_pass_is_one_kernel(simulate, mps):
    ours, _, tensors = example(NAMES, 4, 3)
    for _ in range(2):
        with mps_sim.count() as counts:
            with_gradients(ours, *tensors, device=mps)
    assert counts["kernel"] == {"pad_edges": 1, "edge_terms": 1, "edge_terms_backward": 1}
