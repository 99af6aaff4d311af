"""Sorting, clusters, walks and splines."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline

from helpers import relative_error, with_gradients
from mps_ops import graphs
from mps_ops.graphs import splines

EDGES = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=40)


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3), max_size=30), st.booleans())
def test_sorting_is_stable_over_the_whole_range_of_int64(mps, values, descending):
    values = torch.tensor(values * 12, dtype=torch.int64)
    expected = tuple(values.sort(stable=True, descending=descending))
    torch.testing.assert_close(graphs.stable_sort(values.to(mps), -1, descending), expected, check_device=False)
    torch.testing.assert_close(graphs.unique(values.to(mps)), values.unique(return_inverse=True), check_device=False)


def test_a_grid_counts_its_first_axis_fastest(mps):
    points, size = torch.tensor([[0.0, 0], [11, 9], [2, 8], [2, 2], [8, 3]], device=mps), torch.full((2,), 5.0).to(mps)
    assert graphs.grid_cluster(points, size).tolist() == [0, 5, 3, 0, 1]
    assert graphs.grid_cluster(points, size, -size, 4 * size - 1).tolist() == [6, 13, 11, 6, 7]
    with pytest.raises(ValueError, match="size has 1 entries for 2 axes"):
        graphs.grid_cluster(points, size[:1])


@given(EDGES, st.booleans())
def test_graclus_pairs_neighbours_until_no_edge_joins_two_single_nodes(mps, edges, weighted):
    sources, targets = torch.tensor(edges, dtype=torch.int64).view(-1, 2).T.contiguous().to(mps)
    clusters = graphs.graclus(sources, targets, torch.rand(len(edges)).to(mps) if weighted else None, 12).tolist()
    members = {cluster: [node for node in range(12) if clusters[node] == cluster] for cluster in clusters}
    for cluster, nodes in members.items():
        assert cluster == nodes[0]
        assert len(nodes) == 1 or {tuple(nodes), tuple(nodes[::-1])} & set(edges)
    assert not [(a, b) for a, b in edges if a != b and len(members[clusters[a]]) == len(members[clusters[b]]) == 1]


def test_graclus_prefers_heavy_edges(mps):
    sources, targets = torch.tensor([[0, 1, 1, 2, 2, 3, 3, 0], [1, 0, 2, 1, 3, 2, 0, 3]], device=mps)
    weights = torch.tensor([1.0, 1, 5, 5, 1, 1, 5, 5], device=mps)
    assert {tuple(graphs.graclus(sources, targets, weights, 4).tolist()) for _ in range(5)} == {(0, 1, 1, 0)}


@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (3, 0.5)])
def test_a_second_step_has_the_chances_of_node2vec(mps, p, q):
    """Node 0 leads to 1. From there, 0 is the way back, 2 has an edge to 0, and 3 has none at all."""
    starts, targets = torch.tensor([0, 1, 4, 5, 5], device=mps), torch.tensor([1, 3, 0, 2, 0], device=mps)
    nodes, edges = (r.cpu() for r in graphs.random_walk(starts, targets, starts.new_zeros(20_000), 3, p, q))
    weights = torch.tensor([1 / p, 0, 1, 1 / q])
    # The standard error is at most 0.0035.
    torch.testing.assert_close(nodes[:, 2].bincount() / 20_000, weights / weights.sum(), atol=0.015, rtol=0)
    assert torch.equal(torch.where(edges < 0, nodes[:, :-1], targets.cpu()[edges]), nodes[:, 1:])
    assert torch.equal(edges[:, 2] < 0, nodes[:, 2] == 3)


def by_scipy(pseudo, size, is_open, degree):
    """Return the weight of each control point along one axis, of shape (edges, size)."""
    spans = size - degree * is_open
    weights = BSpline.design_matrix(pseudo * spans, np.arange(-degree, spans + degree + 1.0), degree).toarray()
    return weights @ np.eye(size)[np.arange(spans + degree) % size]


@pytest.mark.parametrize(("degree", "is_open"), list(itertools.product([1, 2, 3], [0, 1])))
def test_the_spline_convolution_is_a_blend_of_matrices(mps, monkeypatch, degree, is_open):
    monkeypatch.setattr(splines, "_PRODUCTS_AT_A_TIME", 300)
    pseudo, x, weight = torch.rand(12, 2), torch.randn(12, 3), torch.randn(20, 3, 2)
    pseudo[0] = torch.tensor([0, 1])
    first, second = (
        by_scipy(pseudo[:, 0].double().numpy(), 5, is_open, degree),
        by_scipy(pseudo[:, 1].double().numpy(), 4, 1, degree),
    )
    blend = torch.from_numpy(second[:, :, None] * first[:, None]).flatten(1)
    sizes, are_open = torch.tensor([5, 4], device=mps), torch.tensor([is_open, 1], dtype=torch.uint8, device=mps)
    basis = graphs.spline_basis(pseudo.to(mps), sizes, are_open, degree)
    actual = with_gradients(lambda *both: graphs.spline_weighting(*both, *basis), x, weight, device=mps)
    expected = with_gradients(lambda *both: torch.einsum("ei,kio,ek->eo", *both, blend), x.double(), weight.double())
    assert max(map(relative_error, actual, expected)) < 2e-6
    inside = pseudo[1:].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda u: graphs.spline_basis(u, sizes.cpu(), are_open.cpu(), degree)[0], inside)


def test_entries_of_a_large_matrix_are_coalesced_exactly(simulate):
    """torch 2.7 divides integers in float32."""
    simulate("2.7")
    rows, columns = torch.tensor([[99_999, 5, 99_999], [99_997, 3, 99_997]], device="mps")
    entries = graphs.coalesce(rows, columns, torch.ones(3, device="mps"), 100_000)
    assert [each.tolist() for each in entries] == [[5, 99_999], [3, 99_997], [1, 2]]
