"""The fused step against upstream's model, guide, loss and optimiser in float64, for the same noise."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.poutine.messenger import Messenger

from helpers import relative_error
from mps_ops import cell2location, svi
from mps_ops.cell2location import mapping_tiles, regression
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS, check_counts
from mps_ports.scvi._cell2location.description import describe
from mps_ports.scvi._cell2location.guide import GuideParameters
from mps_ports.scvi._cell2location.parity import verified_sites
from stock_cell2location import COMMON_CASES, STOCK, SameNoiseAnywhere

# The largest measured error of any site's gradient is 2e-5, at a site of one element whose terms nearly cancel.
FLOAT32 = 3e-5
CASES = {
    **COMMON_CASES,
    "no default prior": (
        Cell2locationMPS,
        {
            "n_groups": 33,
            "m_g_gene_level_prior": {"mean": 2, "mean_var_ratio": 3.0, "alpha_mean": 5.0},
            "N_cells_per_location": 11,
            "A_factors_per_location": 4.0,
            "B_groups_per_location": 6.0,
            "N_cells_mean_var_ratio": 1.5,
            "alpha_g_phi_hyp_prior": {"alpha": 7.0, "beta": 2.0},
            "gene_add_alpha_hyp_prior": {"alpha": 8.0, "beta": 4.0},
            "gene_add_mean_hyp_prior": {"alpha": 2.0, "beta": 50.0},
            "detection_hyp_prior": {"mean_alpha": 13.0},
            "w_sf_mean_var_ratio": 2.5,
        },
    ),
    "regression with covariates": (
        RegressionModelMPS,
        {"covariates": ["method", "site"], "gene_tech_prior": {"mean": 2, "alpha": 64}},
    ),
}
ROWS = {"full batch": np.arange(41), "minibatch": np.array([30, 2, 17, 5, 8])}


class GivenNoise(Messenger):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def _pyro_sample(self, message):
        if message["name"].endswith("_unconstrained"):
            normal = message["fn"].base_dist if hasattr(message["fn"], "base_dist") else message["fn"]
            noise = self.noise[message["name"].removesuffix("_unconstrained")]
            message["value"] = normal.loc + normal.scale * noise


class Upstream:
    """Stock's module in float64, with Pyro's SVI."""

    def __init__(self, stock, description, parameters, adam, scale=1.0):
        pyro.clear_param_store()
        self.description, module = description, stock.module.double()
        batch = next(iter(stock._make_data_loader(stock.adata, batch_size=stock.adata.n_obs)))
        (counts, *indices), _ = module._get_fn_args_from_batch(batch)
        self.arguments = counts.double(), *indices
        with SameNoiseAnywhere(torch.float64):
            module.guide(*self.arguments)
        self.guide = GuideParameters(stock, description)
        for parameter, value in zip(self.guide.parameters, self.guide.pieces(parameters), strict=True):
            parameter.data.copy_(value)
        self.model, self.sample = pyro.poutine.scale(module.model, scale), pyro.poutine.scale(module.guide, scale)
        self.optimiser = pyro.optim.Adam(adam._asdict())

    def step(self, rows, noise):
        """Update the parameters, and return the loss and its gradient."""
        with SameNoiseAnywhere(torch.float64), GivenNoise(self.description.select(noise, torch.tensor(rows))):
            loss = pyro.infer.Trace_ELBO().loss_and_grads(self.model, self.sample, *(a[rows] for a in self.arguments))
        gradient = self.guide.joined([parameter.grad for parameter in self.guide.parameters])
        self.optimiser(self.guide.parameters)
        pyro.infer.util.zero_grads(self.guide.parameters)
        return loss, gradient


def in_float64(port, stock):
    """Describe the port with stock's own priors, of which the port holds only float32 copies."""
    for name, buffer in stock.module.model.named_buffers():
        setattr(port.module.model, name, buffer.double())
    return describe(port, torch.device("cpu"), torch.float64)


def worst_errors(port, stock, steps, device, dtype=torch.float32, scale=1.0, storage=svi.DenseCounts):
    """Return a run's largest relative errors: in the loss, in a site's gradient, and in a site's movement."""
    description = describe(port, device, dtype)
    start = GuideParameters(port, description).joined().cpu().double()
    start = (start + 0.3 * torch.randn_like(start)).float().double()
    exact, adam = in_float64(port, stock), svi.Adam(lr=0.01)
    description = exact if dtype == torch.float64 else description
    upstream, matrix = Upstream(stock, exact, start, adam, scale), port.adata.X

    kernel = dtype == torch.float32 and description.has_kernels(storage)
    fit = svi.Fit(description, storage(matrix, check_counts(matrix), description.keys, device), adam, kernel, scale)
    fit.set_parameters(start.to(dtype))
    losses, gradients = [], []
    for rows in steps:
        noise, before = torch.randn(exact.size).double(), fit.state.first_moments.cpu().double().clone()
        fit.state.noise.copy_(noise.to(dtype))
        fit.step(*svi.plan_minibatches([rows], port.adata.n_obs, description.keys, description.rows_per_group, device))
        loss, gradient = upstream.step(rows, noise)
        losses.append(abs(fit.read_losses()[0] / loss - 1))
        ours = (fit.state.first_moments.cpu().double() - 0.9 * before) / 0.1
        pairs = zip(*map(upstream.guide.pieces, (ours, gradient)), strict=True)
        gradients += [relative_error(*pair, floor=scale) for pair in pairs]
    ends = fit.state.parameters.cpu().double(), upstream.guide.joined()
    moves = zip(*(upstream.guide.pieces(end - start) for end in ends), strict=True)
    return np.max(losses), np.max(gradients), np.max([relative_error(*pair) for pair in moves])


@pytest.mark.parametrize("storage", [svi.DenseCounts, svi.SparseCounts])
def test_a_prior_for_each_location(build, mps, storage):
    """Stock's Pyro model takes such a prior in a full batch, though its constructor does not."""
    cells = np.linspace(0.5, 40, 41, dtype="float32")[:, None]
    port = build(Cell2locationMPS, N_cells_per_location=cells)
    stock = build(STOCK[Cell2locationMPS], N_cells_per_location=float(cells.mean(dtype=float)))
    stock.module.model.N_cells_per_location = torch.from_numpy(cells)
    assert max(worst_errors(port, stock, [ROWS["full batch"]], mps, storage=storage)[:2]) < FLOAT32
    port.module.model.priors_by_row = {"N_cells_per_location": np.roll(cells, 1)}
    assert worst_errors(port, stock, [ROWS["full batch"]], mps, storage=storage)[1] > 100 * FLOAT32


def both(build, case):
    cls, options = CASES[case]
    return build(cls, **options), build(STOCK[cls], **options)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("case", CASES)
def test_one_step_in_float64(build, case, rows):
    assert np.max(worst_errors(*both(build, case), [ROWS[rows]], torch.device("cpu"), torch.float64)) < 1e-10


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("case", CASES)
def test_one_step_in_float32(build, case, rows, device):
    loss, gradient, _ = worst_errors(*both(build, case), [ROWS[rows]], device)
    assert loss < 2e-6
    assert gradient < FLOAT32


@pytest.mark.parametrize("case", ["priors by batch", "regression with covariates"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "kernels"])
def test_a_run_follows_upstreams(build, case, dtype, mps):
    """Full batches, then minibatches, during which Adam goes on moving the rows that are left out."""
    random = np.random.default_rng(0)
    steps = [np.arange(41)] * 12 + [rows for _ in range(4) for rows in np.array_split(random.permutation(41), 3)]
    device = mps if dtype == torch.float32 else torch.device("cpu")
    loss, _, movement = worst_errors(*both(build, case), steps, device, dtype, scale=0.25)
    assert np.max([loss, movement]) < (1e-10 if dtype == torch.float64 else 1e-4)


@pytest.mark.parametrize("case", ["two batches", "regression with covariates"])
@pytest.mark.parametrize("storage", [svi.DenseCounts, svi.StreamedCounts])
@pytest.mark.parametrize("largest", [40_000, 65_535, 65_536, 3_000_000])
def test_large_counts(build, adata, case, largest, storage, device):
    adata.X = adata.X.toarray()
    adata.X[2, 5], adata.X[17, 6] = largest, largest - 1
    loss, gradient, _ = worst_errors(*both(build, case), [ROWS["minibatch"]], device, storage=storage)
    assert np.max([loss, gradient]) < FLOAT32


@settings(max_examples=8)
@given(
    spots=st.sampled_from([2, 31, 129, 300]),
    genes=st.sampled_from([1, 32, 65, 257]),
    types=st.sampled_from([1, 4, 35]),
    batches=st.integers(1, 3),
    cls=st.sampled_from([Cell2locationMPS, RegressionModelMPS]),
)
def test_any_shape_in_several_launches(mps, monkeypatch, spots, genes, types, batches, cls):
    for module in (mapping_tiles, regression):
        monkeypatch.setattr(module, "COUNTS_PER_LAUNCH", 130 * genes)
    monkeypatch.setattr(mapping_tiles, "_GROUPS_PER_LAUNCH", 3)
    random = np.random.default_rng(spots + genes)
    obs = pd.DataFrame({"batch": random.integers(batches, size=spots), "label": random.integers(types, size=spots)})
    adata = AnnData(1 + random.poisson(2, (spots, genes)), obs.astype(str).rename(index=str))
    signatures = [pd.DataFrame(random.gamma(1, 1, (genes, types)), adata.var_names)] * (cls is Cell2locationMPS)
    cls.setup_anndata(adata, batch_key="batch", labels_key="label")
    steps = [np.arange(spots), random.permutation(spots)[: spots // 2 + 1]][: 1 + (spots > 2)]
    loss, gradient, _ = worst_errors(cls(adata, *signatures), STOCK[cls](adata, *signatures), steps, mps)
    assert np.max([loss, gradient]) < FLOAT32


@pytest.mark.parametrize("wrong", ["dispersion", "background_mean"])
def test_a_prior_that_is_one_percent_off_fails_the_bound(build, mps, monkeypatch, wrong):
    right = cell2location.GenePriors.sites

    def sites(priors, *sizes):
        prior = getattr(priors, wrong)
        return right(priors._replace(**{wrong: prior._replace(rate=prior.rate * 1.01)}), *sizes)

    monkeypatch.setattr(cell2location.GenePriors, "sites", sites)
    assert worst_errors(*both(build, "two batches"), [ROWS["full batch"]], mps)[1] > 10 * FLOAT32


def test_a_nan_in_one_gradient_fails_the_bound(build, mps, monkeypatch):
    right = svi.Fit.compute_gradient

    def compute_gradient(fit, minibatch):
        right(fit, minibatch)
        fit.gradient.of_logs[-1] = torch.nan

    monkeypatch.setattr(svi.Fit, "compute_gradient", compute_gradient)
    assert worst_errors(*both(build, "two batches"), [ROWS["full batch"]], mps)[1] > FLOAT32


@pytest.mark.parametrize("case", CASES)
def test_the_installed_release_has_the_described_model(build, case):
    """This raises, and names the site, if an upstream release changes the model."""
    port, _ = both(build, case)
    assert set(verified_sites(port)) >= describe(port, torch.device("cpu")).sites.keys()
