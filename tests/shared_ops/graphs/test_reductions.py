"""The reductions that have kernels, against torch's own on one segment at a time in float64."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import relative_error, with_gradients
from mps_ops import graphs

BY_TORCH = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin, "mul": torch.prod}
# Products of 300 factors are off by up to 5e-7 in float32, and the other results by less.
TOLERANCE = 2e-6


def by_loop(values, groups, reduce):
    empty = 0 * values[0] + (reduce == "mul")
    return torch.stack([BY_TORCH[reduce](values[rows], 0) if len(rows) else empty for rows in groups])


@given(st.lists(st.integers(0, 300) | st.sampled_from([64, 128]), min_size=2, max_size=7), st.sampled_from([*BY_TORCH]))
def test_runs_that_are_empty_short_or_longer_than_a_strip(device, bounds, reduce):
    bounds, values = sorted(bounds), (1 + torch.randn(3, 300) / 8).T
    groups, pointers = [torch.arange(*ends) for ends in itertools.pairwise(bounds)], torch.tensor(bounds, device=device)
    expected = with_gradients(lambda x: by_loop(x, groups, reduce), values.double())
    actual = with_gradients(lambda x: graphs.reduce_segments(x, pointers, reduce), values, device=device)
    without_gradient = graphs.reduce_segments(values.to(device), pointers.int(), reduce)
    assert max(map(relative_error, [without_gradient, *actual], [expected[0], *expected])) < TOLERANCE


def test_the_gradient_of_products_with_no_zero_one_and_two(device):
    values, index = torch.tensor([[2.0, 0, 0, 3, 5, 0, 7]]).T, torch.tensor([0, 1, 3, 0, 1, 3, 3], device=device)
    out = graphs.reduce_rows(values := values.to(device).requires_grad_(), index, 4, "mul")
    assert out.view(-1).tolist() == [6, 0, 1, 0]
    assert torch.autograd.grad(out.sum(), values)[0].view(-1).tolist() == [3, 5, 0, 2, 0, 0, 0]


@pytest.mark.parametrize("reduce", ["sum", "mean", "mul"])
def test_second_derivatives(mps, reduce):
    values, bounds = torch.rand(9, 2) + 0.5, [1, 4, 4, 8]

    def second_derivative(function, x):
        (first,) = torch.autograd.grad(function(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    groups, pointers = [torch.arange(*ends) for ends in itertools.pairwise(bounds)], torch.tensor(bounds, device=mps)
    actual = second_derivative(lambda x: graphs.reduce_segments(x, pointers, reduce), values.to(mps))
    assert relative_error(actual, second_derivative(lambda x: by_loop(x, groups, reduce), values.double())) < TOLERANCE


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.booleans(), st.booleans())
def test_the_winning_row_is_the_first_or_the_last_of_equals_and_nan_wins(device, index, smallest, last):
    values = torch.tensor([-1, -0.0, 0, 1, torch.nan])[torch.randint(5, (len(index), 2))]
    scores = (-values if smallest else values).nan_to_num(2).tolist()

    def winner(segment, column):
        rows = [row for row, own in enumerate(index) if own == segment][:: -1 if last else 1]
        return max(rows, key=lambda row: scores[row][column], default=-1 if last else len(index))

    actual = graphs.winning_rows(values.to(device), torch.tensor(index, device=device), 5, smallest=smallest, last=last)
    assert actual.tolist() == [[winner(segment, column) for column in range(2)] for segment in range(5)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_no_rows_give_zeros_of_the_same_dtype(mps, dtype):
    values, index = torch.ones(0, 3, dtype=dtype, device=mps), torch.zeros(0, dtype=torch.int64, device=mps)
    torch.testing.assert_close(graphs.reduce_rows(values, index, 2, "max").cpu(), torch.zeros(2, 3, dtype=dtype))
