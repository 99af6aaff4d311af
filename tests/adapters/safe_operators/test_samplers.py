"""The samplers and gradients that the safe operators give to ``mps``, against SciPy's exact distributions."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.distributions import Beta, Dirichlet, Gamma, kl_divergence

import mps_sim
from helpers import relative_error, with_gradients

DRAWS = 40_000
# The tests here compute 20 p-values, so right samplers pass them all for all but one seed in 5,000.
LEAST_P = 1e-5

pytestmark = pytest.mark.usefixtures("oldest_torch_with_cures")


def fit(draws, law):
    """Return the p-value of a test that counts follow a law. Spreading each over its step makes them uniform."""
    draws = draws.cpu().double().numpy()
    spread = law.cdf(draws - 1) + np.random.default_rng(0).random(len(draws)) * law.pmf(draws)
    return stats.chisquare(np.histogram(spread, 40, (0, 1))[0]).pvalue


@pytest.mark.parametrize("rate", [0.01, 1.0, 9.99, 10.0, 31.5, 2e3, 4e6])
def test_poisson_draws(mps, rate):
    draws = torch.poisson(torch.full((DRAWS,), rate, device=mps))
    assert fit(draws, stats.poisson(rate)) > LEAST_P
    assert fit(draws, stats.poisson(rate + 0.1 * rate**0.5)) < 1e-9


@pytest.mark.parametrize(
    ("count", "chance"), [(1, 0.3), (19, 0.5), (20, 0.5), (60, 0.9), (700, 0.75), (1e6, 2e-6), (1e6, 0.4)]
)
def test_binomial_draws(mps, count, chance):
    draws = torch.binomial(*(torch.full((DRAWS,), float(value), device=mps) for value in (count, chance)))
    assert fit(draws, stats.binom(int(count), chance)) > LEAST_P
    assert fit(draws, stats.binom(int(count), chance + 0.1 * (chance * (1 - chance) / count) ** 0.5)) < 1e-9


def test_certain_and_impossible_counts(mps):
    assert torch.poisson(torch.tensor([0.0, -1.0], device=mps)).nan_to_num(-1).tolist() == [0, -1]
    counts, chances = torch.tensor([[0, 50, 50, 5], [0.4, 0, 1, 2]], device=mps)
    assert torch.binomial(counts, chances).nan_to_num(-1).tolist() == [0, 0, 50, -1]
    assert torch.poisson(torch.ones(0, 3, device=mps)).shape == (0, 3)


@pytest.mark.parametrize("concentration", [(0.3, 0.5, 2.0), (40.0, 3.0, 900.0)])
def test_dirichlet_draws(mps, concentration):
    draws = Dirichlet(torch.tensor(concentration, device=mps)).sample((DRAWS,)).cpu()
    for shares, own in zip(draws.T, concentration, strict=True):
        marginal = stats.beta(own, sum(concentration) - own)
        assert stats.kstest(shares, marginal.cdf).pvalue > LEAST_P
        assert stats.kstest(shares + 0.1 * marginal.std(), marginal.cdf).pvalue < 1e-9


def test_tiny_concentrations_give_all_to_one_component(mps):
    draws = Dirichlet(torch.tensor([1e-4, 3e-4], device=mps)).sample((DRAWS,)).cpu()
    assert float((draws[:, 0] > 0.9).float().mean()) == pytest.approx(0.25, abs=0.01)


QUANTILES = np.array([1e-4, 0.02, 0.3, 0.5, 0.7, 0.98, 1 - 1e-4])


def exact_gradient(cdf, pdf, concentration):
    step = 1e-5 * min(concentration, concentration**0.5)
    return (cdf(concentration - step) - cdf(concentration + step)) / (2 * step * pdf)


def worst(actual, expected):
    return np.abs(actual.cpu().numpy() / expected - 1).max()


@pytest.mark.parametrize("a", [0.02, 0.2, 1.0, 7.0, 300.0, 1e5])
def test_the_gradient_of_gamma_draws(mps, a):
    draws = torch.tensor(stats.gamma.ppf(QUANTILES, a).clip(1e-30), dtype=torch.float32)
    x = draws.double().numpy()
    expected = exact_gradient(lambda a: special.gammainc(a, x), stats.gamma.pdf(x, a), a)
    actual = torch._standard_gamma_grad(torch.full(x.shape, a, device=mps), draws.to(mps))
    assert worst(actual, expected) < (3e-6 if a < 1e3 else 1e-4)


@pytest.mark.parametrize("b", [0.25, 1.0, 30.0, 4e3])
@pytest.mark.parametrize("a", [0.0625, 1.0, 12.0, 2e3])
def test_the_gradient_of_dirichlet_draws(mps, a, b):
    draws = torch.tensor(stats.beta.ppf(QUANTILES, a, b).clip(1e-30, 1 - 1e-6), dtype=torch.float32)
    x = draws.double().numpy()
    expected = exact_gradient(lambda a: special.betainc(a, b, x), stats.beta.pdf(x, a, b), a) / (1 - x)
    operands = draws, torch.full(x.shape, a), torch.full(x.shape, a + b)
    actual = torch._dirichlet_grad(*(operand.to(mps) for operand in operands))
    # A large concentration puts draws so near 1 that float32 holds few digits of their distance from it.
    assert worst(actual, expected) < (2e-5 if a < 1e3 else 2e-3)


def test_rsample_has_the_means_gradient_and_never_waits(mps):
    a = torch.tensor([0.4, 5.0], device=mps, requires_grad=True)
    with mps_sim.count() as counts:
        gamma = Gamma(a, 2.0, validate_args=False).rsample((DRAWS // 4,)).mean(0).sum()
        beta = Beta(a[0], a[1], validate_args=False).rsample((DRAWS // 4,)).mean()
        grads = [torch.autograd.grad(mean, a)[0] for mean in (gamma, beta)]
    assert not counts["sync"] + counts["via_cpu"]
    assert grads[0].tolist() == pytest.approx([0.5, 0.5], rel=0.05)
    assert grads[1].tolist() == pytest.approx([5 / 5.4**2, -0.4 / 5.4**2], rel=0.05)


def test_gamma_functions_and_their_gradients_respect_strides(mps):
    def divergence(a, b):
        return kl_divergence(Gamma(a.T, 1.0), Gamma(b.expand(4, 3), 2.0))

    inputs = torch.rand(3, 4) + 0.5, torch.rand(3) + 1
    for actual, expected in zip(
        with_gradients(divergence, *inputs, device=mps), with_gradients(divergence, *inputs), strict=True
    ):
        assert relative_error(actual, expected) < 1e-6
