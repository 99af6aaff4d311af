import copy
import dataclasses
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

import mps_sim
from helpers import python, relative_error
from mps_ops import cell2location, svi
from mps_ops.runtime import Library
from mps_ops.svi import Gamma, fast_adam

CPU, SPOTS = torch.device("cpu"), 24
BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def vectors(size, local_size=0, device=CPU, dtype=torch.float64):
    """A state and a gradient for a test that supplies the gradient itself."""
    model = SimpleNamespace(size=size, local_size=local_size, device=device, dtype=dtype)
    return model, svi.State(model, loss_scale=1), svi.Gradient(model)


def small_fit(device, schedule=None):
    """A fast fit of a mapping, and the two minibatches of its epochs."""
    random = np.random.default_rng(0)
    genes = cell2location.GenePriors(Gamma(9.0, 3.0), Gamma(1.0, 100.0), Gamma(9.0, 3.0))
    priors = cell2location.MappingPriors(
        Gamma(1.0, 1.0), 3.0, Gamma(8.0, 1.0), 7.0, 5, 1.0, 5.0, Gamma(10.0, 10.0), 20.0, genes
    )
    model = cell2location.MappingModel(random.gamma(1, 1, (3, 20)), np.zeros(SPOTS, int), 1, priors, device)
    matrix = random.poisson(3, (SPOTS, 20))
    statistics = svi.CountStatistics(SPOTS, 20, np.count_nonzero(matrix), matrix.max())
    counts = svi.DenseCounts(matrix, statistics, model.keys, device)
    optimiser = svi.FastAdam(schedule or svi.Schedule.for_model(model, 2, max_epochs=4))
    fit = svi.Fit(model, counts, optimiser, model.has_kernels(svi.DenseCounts), max_pending_losses=8)
    fit.set_parameters(model.tensor(random.normal([[0], [-2]], 0.3, (2, model.size))))
    halves = np.split(np.arange(SPOTS), [16])
    return model, fit, svi.plan_minibatches(halves, SPOTS, model.keys, model.rows_per_group, device)


def take_steps(fit, minibatches, steps):
    for step in steps:
        fit.state.noise.copy_(torch.randn(len(fit.state.noise), generator=torch.Generator().manual_seed(step)))
        fit.step(minibatches[step % 2])


def test_the_gradient_is_the_elbos_on_average():
    """With Gauss-Hermite nodes as the noise, a weighted sum is an expectation. The target is no gamma distribution."""
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(80))
    weights /= weights.sum()

    def log_density(logs):
        return 0.7 * logs - 3 * softplus(logs) - logs.square() / 9

    for unconstrained in (-4.0, 0.0, 2.0):
        # The logarithm of the guide's mean, and the unconstrained scale.
        free = torch.tensor([0.4, unconstrained], dtype=torch.float64, requires_grad=True)
        scale = softplus(free[1])
        logs = free[0] - scale.square() / 2 + scale * nodes
        (expected,) = torch.autograd.grad(-log_density(logs).dot(weights) - scale.log(), free, retain_graph=True)

        model, state, gradient = vectors(len(nodes))
        state.parameters[0], state.parameters[1] = (free[0] - scale.square() / 2).detach(), unconstrained
        state.noise, state.steps = nodes, 1
        gradient.of_logs.copy_(torch.autograd.grad(log_density(logs).sum(), logs)[0])
        svi.FastAdam(svi.Schedule.for_model(model)).update(state, gradient, kernel=False)
        assert (
            relative_error(
                state.first_moments @ weights / torch.tensor(fast_adam._FIRST_RATES, dtype=torch.float64), expected
            )
            < 1e-6
        )


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_best_guide_of_gamma_distributions_however_sparse(seed):
    """For Gamma(a, b), that guide has the mean a / b and the scale a ** -0.5. Adam at this rate ends far from it."""
    concentration, rate = torch.logspace(-1, 4, 60, dtype=torch.float64), 5.0

    def largest_errors(make_optimiser):
        model, state, gradient = vectors(len(concentration))
        schedule, generator = svi.Schedule.for_model(model, max_epochs=880), torch.Generator().manual_seed(seed)
        state.parameters[1] = math.log(math.expm1(0.1))
        for state.steps in range(1, 881):
            state.noise.normal_(generator=generator)
            logs = state.parameters[0] + softplus(state.parameters[1]) * state.noise
            gradient.of_logs.copy_(concentration - rate * logs.exp())
            make_optimiser(schedule, state.steps).update(state, gradient, kernel=False)
        scale = softplus(state.parameters[1])
        mean_error = state.parameters[0] + scale.square() / 2 - (concentration / rate).log()
        return mean_error.abs().max(), (scale * concentration.sqrt()).log().abs().max()

    fast = largest_errors(lambda schedule, step: svi.FastAdam(schedule))
    adam = largest_errors(lambda schedule, step: svi.Adam(0.05 * schedule.rate(step), (0.96, 0.99)))
    assert fast[0] < 0.1 < 0.5 < adam[0]
    assert fast[1] < 0.1


def test_every_path_takes_the_same_steps(device):
    (_, fit, minibatches), (_, expected, cpu_minibatches) = small_fit(device), small_fit(CPU)
    start = expected.state.parameters.clone()
    take_steps(fit, minibatches, range(6))
    take_steps(expected, cpu_minibatches, range(6))
    assert relative_error(fit.state.parameters.cpu() - start, expected.state.parameters - start) < 2e-5
    assert relative_error(fit.state.first_moments, expected.state.first_moments) < 2e-5
    assert relative_error(fit.state.second_moments, expected.state.second_moments) < 2e-5


def test_rows_outside_the_minibatch_stay_as_they_are(device):
    model, fit, minibatches = small_fit(device)
    take_steps(fit, minibatches, range(2))
    names = ("parameters", "first_moments", "second_moments")
    before = [getattr(fit.state, name).cpu().clone() for name in names]
    take_steps(fit, minibatches, [2])
    for name, old in zip(names, before, strict=True):
        for row in getattr(fit.state, name).cpu() - old:
            change = model.split(row)["w_sf"]
            assert (change[:16].abs() > 0).all()
            assert (change[16:] == 0).all()


def test_a_resumed_run_equals_an_unbroken_one(device):
    (_, unbroken, minibatches), (_, first_part, _) = small_fit(device), small_fit(device)
    take_steps(unbroken, minibatches, range(6))
    take_steps(first_part, minibatches, range(3))
    fields = copy.deepcopy(dataclasses.asdict(first_part.optimiser.schedule))
    _, resumed, _ = small_fit(device, svi.Schedule(**fields))
    resumed.set_parameters(first_part.state.parameters)
    resumed.state.first_moments.copy_(first_part.state.first_moments)
    resumed.state.second_moments.copy_(first_part.state.second_moments)
    resumed.state.steps = first_part.state.steps
    take_steps(resumed, minibatches, range(3, 6))
    assert torch.equal(resumed.state.parameters.cpu(), unbroken.state.parameters.cpu())


def test_a_nan_gradient_shows_in_the_next_loss_and_is_undone(device):
    model, fit, minibatches = small_fit(device)
    start = fit.state.parameters.cpu().clone()
    take_steps(fit, minibatches, range(2))
    good = fit.state.parameters.cpu().clone()
    fit.compute_gradient(minibatches[0])
    # No finite loss will see the second minibatch's rows again, so nothing vouches for their one update.
    good = torch.where(fit.gradient.weights.cpu() != 0, good, start)
    model.split(fit.gradient.of_logs)["m_g"].fill_(math.nan)
    fit.update()
    assert fit.state.parameters.isnan().any()
    # A loss that is not finite restores the parameters of the last finite one, which are those before the NaN.
    take_steps(fit, minibatches, range(3, 5))
    assert [math.isfinite(loss) for loss in fit.read_losses()] == [True, True, True, False, False]
    assert torch.equal(fit.state.parameters.cpu(), good)


def test_one_wild_gradient_does_not_freeze_a_parameter(device):
    model, state, gradient = vectors(1, device=device, dtype=torch.float32)
    optimiser = svi.FastAdam(svi.Schedule.for_model(model))
    state.second_moments.fill_(1)
    state.steps = 220
    gradient.of_logs.fill_(1e30)
    optimiser.update(state, gradient, kernel=True)
    assert state.second_moments.sqrt().cpu().flatten().tolist() == pytest.approx([14.26, 14.26], abs=0.01)


def test_a_step_costs_what_adams_does_and_never_waits(mps, simulate):
    _, fit, minibatches = small_fit(mps)
    take_steps(fit, minibatches, range(2))
    with mps_sim.count() as fast:
        fit.step(minibatches[0])
    fit.optimiser = svi.Adam()
    with mps_sim.count() as adam:
        fit.step(minibatches[0])
    assert fast["kernel"]["svi_fast_adam"] == 1
    assert fast["launch"].total() == adam["launch"].total()
    assert not fast["sync"]
    assert not fast["transfer"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("grad_location * (normal - scale)", "grad_location * normal"),
        ("nesterov, precise", "first, precise"),
        ("halving_scale + scale", "halving_scale + before.y"),
        ("k == 0 ? location_first_rate : scale_first_rate", "location_first_rate"),
        ("limit > 0.0f &&", "limit < 0.0f &&"),
        ("id < uint(local_count)", "id <= uint(local_count)"),
        ("parameters[scale_id] = previous[scale_id];", ""),
    ],
)
def test_the_first_use_check_finds_a_wrong_kernel(mps, monkeypatch, request, right, wrong):
    assert fast_adam.GATE.fault(mps) is None
    request.addfinalizer(fast_adam.GATE.reset)
    fast_adam.GATE.reset()
    assert right in fast_adam._LIBRARY.source
    monkeypatch.setattr(fast_adam, "_LIBRARY", Library(fast_adam._LIBRARY.source.replace(right, wrong)))
    assert "disagrees" in fast_adam.GATE.fault(mps)


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    pytest.importorskip("anndata")
    result = python(str(BENCHMARKS / "convergence_cell2location.py"), "--tiny", "--csv", str(tmp_path / "figures.csv"))
    assert "Traceback" not in result.stderr
    assert "tiny-reference,fast,r with the truth" in (tmp_path / "figures.csv").read_text()
