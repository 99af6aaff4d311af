"""Sparse counts against dense ones in float64: the estimate has no bias, and its error keeps to the stated bound."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mps_sim
from count_models import CPU, reference, slide, worst_error
from mps_ops import svi
from mps_ops.cell2location import mapping_tiles, sparse_plain, sparse_series
from mps_ops.svi import sparse_counts

# The largest measured error of any site is 1.3e-5.
FLOAT32 = 3e-5
HARD_SLIDES = {
    "heavy-tailed genes": {"gene_spread": 3.0},
    "small dispersions": {"dispersion": 0.05},
    "both": {"gene_spread": 3.0, "dispersion": 0.05},
}


@pytest.mark.parametrize("rows", [None, np.arange(0, 150, 3)], ids=["full batch", "minibatch"])
def test_with_every_gene_exact_it_is_the_dense_likelihood(mps, monkeypatch, rows):
    problem = slide()
    assert problem.build(mps, torch.float32).has_kernels(svi.SparseCounts)
    monkeypatch.setattr(sparse_series, "ERROR_PER_ROOT_SPOT", 1e-20)
    expected = problem.gradient(svi.DenseCounts, rows=rows)
    assert worst_error(problem.gradient(svi.SparseCounts, rows=rows), expected) < 1e-10
    for device in (mps, CPU):
        assert worst_error(problem.gradient(svi.SparseCounts, device, torch.float32, rows), expected) < FLOAT32


def worst_gene(actual, expected):
    """Return the largest absolute error in any gradient of any gene."""
    sites = "m_g", "s_g_gene_add", "alpha_g_inverse"
    return torch.cat([actual[site] - expected[site] for site in sites]).abs().max()


def mean_over_seeds(problem, monkeypatch, seeds):
    """Every gene's number is uniform when the seed is, so evenly spaced seeds stand for the expectation."""
    fit, minibatch = problem.start(svi.SparseCounts)
    monkeypatch.setattr(sparse_series.Chunk, "seed", lambda _, step: step * 2**32 // seeds)
    total = 0
    for fit.state.steps in range(seeds):
        fit.compute_gradient(minibatch)
        total += torch.cat([fit.gradient.of_logs, fit.gradient.elbo])
    mean = total / seeds
    return problem.build(CPU, torch.float64).split(mean[:-1]) | {"elbo": mean[-1:]}


@pytest.mark.parametrize("options", HARD_SLIDES.values(), ids=HARD_SLIDES)
def test_the_mean_over_seeds_is_the_exact_gradient(options, monkeypatch):
    problem = slide(batches=1, **options)
    expected = problem.gradient(svi.DenseCounts)
    # Of this many seeds, the number for which a gene is exact is off by less than one.
    seeds, (chunk,) = 128, sparse_series.chunks(np.zeros(150), 128)
    mean = mean_over_seeds(problem, monkeypatch, seeds)
    assert worst_gene(mean, expected) < chunk.largest_error / seeds
    assert worst_error(mean, {name: expected[name] for name in ("w_sf", "detection_y_s", "elbo")}) < 1e-4

    # Without the weights of 1 over the probability, the estimate is biased.
    weights = sparse_plain.exact_weights
    monkeypatch.setattr(sparse_plain, "exact_weights", lambda *arguments: weights(*arguments).clamp(max=1))
    assert worst_gene(mean_over_seeds(problem, monkeypatch, seeds), expected) > 5 * chunk.largest_error / seeds


def test_the_seeds_give_uniform_numbers():
    chunks = list(sparse_series.chunks(np.array([0, 1]), 128))
    uniforms = np.array([[sparse_series.uniforms(chunk.seed(step), 3) for chunk in chunks] for step in range(2000)])
    assert np.abs(np.sort(uniforms, 0) - np.linspace(0, 1, 2000)[:, None, None]).max() < 0.04
    assert abs(np.corrcoef(uniforms[:, 0, 0], uniforms[:, 1, 0])[0, 1]) < 0.1


@given(
    dispersion=st.sampled_from([0.01, 0.3, 10.0]),
    gene_spread=st.sampled_from([0.5, 2.0, 4.0]),
    mean_count=st.sampled_from([0.003, 0.05, 1.0]),
    types=st.sampled_from([1, 12]),
    step=st.integers(0, 10**6),
)
def test_no_gene_is_off_by_more_than_the_largest_error(dispersion, gene_spread, mean_count, types, step):
    problem = slide(200, 90, types, 1, dispersion, gene_spread, mean_count)
    fit, minibatch = problem.start(svi.SparseCounts)
    fit.state.steps = step
    fit.compute_gradient(minibatch)
    actual, expected = problem.by_site(fit), problem.gradient(svi.DenseCounts)
    (chunk,) = sparse_series.chunks(np.zeros(200), 128)
    assert worst_gene(actual, expected) <= chunk.largest_error


@settings(max_examples=10)
@given(
    spots=st.sampled_from([2, 129, 400]),
    genes=st.sampled_from([1, 33, 300]),
    batches=st.integers(1, 3),
    options=st.sampled_from(list(HARD_SLIDES.values())),
    every=st.sampled_from([1, 2, 11]),
)
def test_the_kernels_choose_the_plain_versions_exact_genes(mps, monkeypatch, spots, genes, batches, options, every):
    """Small limits cut these slides into several chunks, launches and blocks."""
    monkeypatch.setattr(sparse_series, "CHUNK_SPOTS", 256)
    monkeypatch.setattr(sparse_counts, "BLOCK_ROWS", 100)
    monkeypatch.setattr(sparse_counts, "_ROWS_PER_UPLOAD", 50)
    monkeypatch.setattr(mapping_tiles, "COUNTS_PER_LAUNCH", 1)
    problem, rows = slide(spots, genes, 5, batches, **options), np.arange(0, spots, every)
    expected = problem.gradient(svi.SparseCounts, rows=rows)
    assert worst_error(problem.gradient(svi.SparseCounts, mps, torch.float32, rows), expected) < FLOAT32


@pytest.mark.parametrize("types", [34, *(pytest.param(types, marks=pytest.mark.slow) for types in (60, 200))])
def test_more_cell_types_and_a_count_of_four_bytes(mps, types):
    problem = slide(spots=40, genes=50, types=types)
    problem.matrix.data[7] = 100_000
    expected = problem.gradient(svi.SparseCounts)
    assert worst_error(problem.gradient(svi.SparseCounts, mps, torch.float32), expected) < FLOAT32


@pytest.mark.parametrize("rows", [None, np.arange(0, 120, 7)], ids=["full batch", "minibatch"])
def test_the_regression_is_exact(mps, rows):
    problem = reference()
    expected = problem.gradient(svi.DenseCounts, rows=rows)
    assert worst_error(problem.gradient(svi.SparseCounts, rows=rows), expected) < 1e-10
    for device in (mps, CPU):
        assert worst_error(problem.gradient(svi.SparseCounts, device, torch.float32, rows), expected) < FLOAT32


@pytest.mark.parametrize("release", ["2.7", "2.16"])
def test_a_step_has_few_launches_and_no_host_wait(mps, simulate, release):
    simulate(release)
    fit, minibatch = slide(batches=1).start(svi.SparseCounts, mps, torch.float32)
    with mps_sim.count() as counts:
        fit.step(minibatch)
    assert (counts["sync"].total(), counts["transfer"].total()) == (0, 0)
    assert counts["launch"].total() <= 30


def test_most_genes_of_a_faint_slide_take_only_the_series(monkeypatch):
    real, shares = sparse_plain.exact_weights, []

    def exact_weights(*arguments):
        weights = real(*arguments)
        shares.append(float((weights > 0).double().mean()))
        return weights

    monkeypatch.setattr(sparse_plain, "exact_weights", exact_weights)
    slide(1000, 2000, batches=1, dispersion=8.0, gene_spread=1.5, mean_count=0.017).gradient(svi.SparseCounts)
    assert 0 < shares[0] < 0.1
