"""The fused export against upstream's sampling of the same posterior."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mps_sim
from mps_ops.svi import summaries
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from stock_cell2location import STOCK


@pytest.fixture
def model(build):
    model = build(Cell2locationMPS, n_groups=4)
    model.train(1)
    return model


@pytest.mark.parametrize("cls", STOCK)
def test_summaries_agree_with_stocks(build, adata, tmp_path, monkeypatch, cls):
    monkeypatch.setattr(summaries, "_DRAWS_AT_A_TIME", 20_000 * 7)
    model = build(cls, **({"n_groups": 2} if cls is Cell2locationMPS else {"covariates": ["site"]}))
    model.train(40, lr=0.05, accelerator="cpu")
    model.save(tmp_path / "model")
    ours = model.sample_posterior(num_samples=20_000)
    stock = STOCK[cls].load(tmp_path / "model", adata, accelerator="cpu")
    theirs = stock.sample_posterior(num_samples=200, batch_size=41, accelerator="cpu")
    assert [(summary, *sites) for summary, sites in ours.items()] == [(s, *sites) for s, sites in theirs.items()]
    for summary, sites in theirs.items():
        for name, expected in sites.items():
            assert (ours[summary][name].shape, ours[summary][name].dtype) == (expected.shape, expected.dtype)
            # In units of the posterior's deviation, 200 draws give errors of up to 0.26, for a skewed site's q95.
            errors = (ours[summary][name] - expected) / ours["post_sample_stds"][name].clip(min=1e-6)
            assert np.sqrt(np.mean(errors**2)) < (0.35 if errors.size > 20 else 0.6), (summary, name)


def test_summaries_approach_those_of_the_log_normal(model):
    model.module.guide.scales.w_sf_unconstrained.data.fill_(-0.5)
    location, scale = (value.detach().cpu() for value in model.module.guide._get_loc_and_scale("w_sf"))
    exact = torch.distributions.LogNormal(location, scale)
    quantiles = (exact.icdf(torch.tensor(level)) for level in (0.05, 0.95))
    result = model.sample_posterior(num_samples=20_000, return_sites=["w_sf"])
    for sites, expected in zip(result.values(), (exact.mean, exact.stddev, *quantiles), strict=True):
        assert abs((sites["w_sf"] / expected.numpy()).mean() - 1) < 0.003


@pytest.mark.parametrize("cls", STOCK)
def test_exact_summaries_are_the_limit_of_drawn_ones(build, cls):
    model = build(cls, **({"n_groups": 2} if cls is Cell2locationMPS else {"covariates": ["site"]}))
    model.train(40, lr=0.05, accelerator="cpu")
    before = {name: value.clone() for name, value in model.module.state_dict().items()}
    exact, drawn = model.sample_posterior(exact=True), model.sample_posterior(num_samples=50_000, accelerator="cpu")
    torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)
    assert [(summary, *sites) for summary, sites in exact.items()] == [(s, *sites) for s, sites in drawn.items()]
    for summary, sites in drawn.items():
        for name, expected in sites.items():
            assert (exact[summary][name].shape, exact[summary][name].dtype) == (expected.shape, expected.dtype)
            errors = (exact[summary][name] - expected) / drawn["post_sample_stds"][name].clip(min=1e-3)
            # In units of the deviation, so many draws give errors of up to 0.016.
            assert np.sqrt(np.mean(errors**2)) < 0.04, (summary, name)


def test_exact_summaries_draw_nothing_unless_pyro_is_needed(model):
    state = torch.get_rng_state()
    first, second = (model.sample_posterior(exact=True, accelerator="cpu") for _ in range(2))
    np.testing.assert_equal(first, second)
    assert torch.get_rng_state().equal(state)
    assert "top" in model.sample_posterior(exact=True, num_samples=2, batch_size=41, summary_fun={"top": np.max})
    with pytest.raises(ValueError, match="draws no samples"):
        model.sample_posterior(exact=True, return_samples=True)


@pytest.mark.parametrize("options", [{"num_samples": 20_000}, {"exact": True}])
def test_the_mrna_of_a_cell_type_varies_with_the_genes_sensitivities(model, options):
    guide = model.module.guide
    guide.scales.w_sf_unconstrained.data.fill_(-30)
    result = model.sample_posterior(**options, return_sites=["u_sf_mRNA_factors", "w_sf", "m_g"])
    means, deviations = result["post_sample_means"], result["post_sample_stds"]
    signatures = model.cell_state_df_.to_numpy()
    np.testing.assert_allclose(means["u_sf_mRNA_factors"], means["w_sf"] * (means["m_g"] @ signatures), rtol=1e-5)
    spread = means["w_sf"] * np.sqrt(deviations["m_g"] ** 2 @ signatures**2)
    np.testing.assert_allclose(deviations["u_sf_mRNA_factors"], spread, rtol=0.03)


@given(st.integers(1, 70), st.integers(0, 99))
def test_a_block_is_described_as_numpy_does(mps, draws, seed):
    values = np.random.default_rng(seed).lognormal(3, 1, (3, draws)).astype("float32")
    expected = [values.mean(1), values.std(1), *np.quantile(values, [0.05, 0.95], 1)]
    for device in ("cpu", mps):
        np.testing.assert_allclose(summaries._describe(torch.tensor(values).to(device)).cpu(), expected, 2e-6, 1e-6)


def test_sites_rows_and_seeds_can_be_chosen(model):
    def sample(**options):
        torch.manual_seed(0)
        return model.sample_posterior(num_samples=5, **options)["post_sample_q05"]

    whole = sample()
    assert list(sample(return_sites=["m_g", "w_sf", "unknown"])) == ["w_sf", "m_g"]
    assert sample(exclude_vars=["w_sf"]).keys() == whole.keys() - {"w_sf"}
    some = sample(indices=np.array([7, 2]))
    assert (some["w_sf"] == whole["w_sf"][[7, 2]]).all()
    assert (some["m_g"] == whole["m_g"]).all()
    with pytest.raises(ValueError, match="num_samples must be at least 1"):
        model.sample_posterior(num_samples=0)


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        ({"return_samples": True, "indices": np.arange(41)}, "posterior_samples"),
        ({"summary_fun": {"top": np.max}}, "top"),
    ],
)
def test_other_summaries_go_through_pyro(model, caplog, options, summary):
    assert model.sample_posterior(num_samples=2, batch_size=41, **options)[summary]["w_sf"].shape[-2:] == (41, 3)
    assert f"because it was given {next(iter(options))}" in caplog.text


@pytest.mark.parametrize(("cls", "return_samples"), [(Cell2locationMPS, False), (RegressionModelMPS, True)])
def test_the_launches_do_not_grow_with_the_draws(build, simulate, cls, return_samples):
    simulate("2.7")
    model, totals = build(cls), []
    model.train(1)
    for draws in (10, 1000):
        with mps_sim.count() as counts:
            model.sample_posterior(num_samples=draws, return_samples=return_samples)
        totals.append([counts[kind].total() for kind in ("launch", "sync", "via_cpu")])
    assert totals[0] == totals[1]
    assert totals[1][2] == 0


def test_returned_samples_are_the_summarised_ones_across_blocks(model, monkeypatch):
    monkeypatch.setattr(summaries, "_DRAWS_AT_A_TIME", 5 * 60)
    result = model.sample_posterior(num_samples=5, return_samples=True, accelerator="cpu")
    draws = result["posterior_samples"]
    through_pyro = model.sample_posterior(num_samples=5, return_samples=True, indices=np.arange(41), accelerator="cpu")
    assert [(name, values.shape, values.dtype) for name, values in draws.items()] == [
        (name, values.shape, values.dtype) for name, values in through_pyro["posterior_samples"].items()
    ]
    for name, values in draws.items():
        np.testing.assert_allclose(values.mean(0), result["post_sample_means"][name], rtol=1e-5)
    expression = draws["w_sf"] * (draws["m_g"] @ model.cell_state_df_.to_numpy())
    np.testing.assert_allclose(draws["u_sf_mRNA_factors"], expression, rtol=1e-5)
