"""The whole workflow on the device."""

import contextlib
import copy
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from anndata import AnnData
from cell2location.models import Cell2location, RegressionModel

import mps_ports
import mps_sim
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from mps_ports.scvi._cell2location.distributions import NegativeBinomial
from mps_ports.scvi._cell2location.pyro_models import StockLocationModel

SUMMARIES = ["means", "stds", "q05", "q95"]


@pytest.fixture(params=["2.7", "2.11", "2.16"])
def only_on_the_gpu(request, mps):
    """Under each table, fail the test on a CPU fallback or if the kernel is unused. A real device runs it once."""
    if not mps_sim._device.installed():
        if request.param != "2.16":
            pytest.skip("needs the simulated device")
        return contextlib.nullcontext()
    request.getfixturevalue("simulate")(request.param)

    @contextlib.contextmanager
    def watch():
        with mps_sim.count() as counts:
            yield
        assert not counts["via_cpu"]
        assert {"svi_adam", "negative_binomial_backward"} & counts["kernel"].keys()
        assert not [op for op in counts["launch"] if op.startswith("aten::softplus")]

    return watch()


def medians(model):
    return model.posterior_quantile(q=0.5, accelerator="cpu")


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("options", "batch_size"),
    [({"batch_key": None}, None), ({"covariates": ["method"]}, 20), ({"amortised": True}, 16)],
    ids=["full batch", "minibatches with a last one of one row", "amortised"],
)
def test_mapping(build, adata, mps, only_on_the_gpu, tmp_path, options, batch_size):
    with only_on_the_gpu:
        model = build(Cell2locationMPS, N_cells_per_location=8, **options)
        model.train(2, batch_size)
        assert model.device == mps
        model.export_posterior(adata, {"batch_size": batch_size}, "quantiles", ["q05", "q50", "q95"], True)
        assert (adata.obsm["q05_cell_abundance_w_sf"].to_numpy() < adata.obsm["q50_cell_abundance_w_sf"]).all(axis=None)
        model.export_posterior(adata, {"num_samples": 3, "batch_size": 20})
        for summary in SUMMARIES:
            abundance = adata.obsm[f"{summary}_cell_abundance_w_sf"].to_numpy()
            assert abundance.shape == (41, 3)
            assert (abundance > 0).all()

        expected = model.module.model.compute_expected_per_cell_type(
            model.samples["post_sample_q05"], model.adata_manager
        )
        assert 0.8 < sum(expected["mu"]).sum() / adata.X.sum() <= 1
        model.plot_QC()
        model.plot_history()
        plt.close("all")

        model.save(tmp_path / "model")
        loaded = Cell2locationMPS.load(tmp_path / "model", adata)
        assert (type(loaded), loaded.device) == (Cell2locationMPS, mps)
        loaded.train(1, batch_size)
        assert np.isfinite(loaded.history["elbo_train"].to_numpy(float)).sum() == 3


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_regression(build, adata, mps, only_on_the_gpu, tmp_path):
    with only_on_the_gpu:
        model = build(RegressionModelMPS, covariates=["method", "site"])
        model.train(2, batch_size=20)
        model.export_posterior(adata, add_to_varm=["q50"], use_quantiles=True)
        model.export_posterior(adata, {"num_samples": 5, "batch_size": 20})
        averages = model._compute_cluster_averages().to_numpy()
        for summary in ("means", "q50"):
            np.testing.assert_allclose(adata.varm[f"{summary}_per_cluster_mu_fg"], averages, rtol=0.25, atol=0.01)
        model.plot_QC()
        plt.close("all")
        model.save(tmp_path / "model", save_anndata=True)
        assert RegressionModelMPS.load(tmp_path / "model").device == mps


def test_spatial_qc_plot(build, adata):
    adata.obsm["spatial"] = np.random.default_rng(0).uniform(0, 9, (41, 2))
    slide = {"images": {"hires": np.ones((9, 9, 3))}, "scalefactors": {"tissue_hires_scalef": 1}}
    slide["scalefactors"]["spot_diameter_fullres"] = 1
    adata.uns["spatial"] = {"batch0": slide, "batch1": slide}
    model = build(Cell2locationMPS)
    model.train(1)
    model.export_posterior(adata, {"num_samples": 2})
    assert "Total cell abundance" in "".join(axis.get_title() for axis in model.plot_spatial_QC_across_batches().axes)
    plt.close("all")


@pytest.mark.parametrize(("stock", "port"), [(Cell2location, Cell2locationMPS), (RegressionModel, RegressionModelMPS)])
def test_exports_have_stocks_keys_and_shapes(build, adata, stock, port):
    layouts = []
    for cls, where in ((stock, {"accelerator": "cpu"}), (port, {})):
        model = build(cls)
        model.train(1, **where)
        exported = model.export_posterior(adata.copy(), {"num_samples": 2, **where})
        arrays = {
            (summary, site): (array.shape, array.dtype)
            for summary in SUMMARIES
            for site, array in exported.uns["mod"][f"post_sample_{summary}"].items()
        }
        columns = [list(frame) for frame in (*exported.obsm.values(), *exported.varm.values())]
        layouts.append((exported.uns["mod"].keys(), exported.uns["mod"]["model_name"], arrays, columns))
    assert layouts[0] == layouts[1]


@pytest.mark.parametrize(
    ("options", "on_gpu"), [({"use_gpu": True}, True), ({"use_gpu": False}, False), ({"accelerator": "cpu"}, False)]
)
def test_choosing_the_device(build, adata, mps, options, on_gpu):
    model, given = build(Cell2locationMPS), {"num_samples": 2, **options}
    model.train(1, **options)
    assert (model.device == mps) == on_gpu
    model.to_device("cpu" if on_gpu else mps)
    model.export_posterior(adata, given)
    assert (model.device == mps) == on_gpu
    assert given == {"num_samples": 2, **options}


def test_models_in_one_process_do_not_collide(build):
    first, second = build(Cell2locationMPS), build(Cell2locationMPS, n_groups=4)
    stock = build(Cell2location, n_groups=7)
    regression = build(RegressionModelMPS)
    first.train(2)
    before = medians(first)
    stock.train(1, accelerator="cpu")
    stock_parameters = dict(pyro.get_param_store().named_parameters())
    second.train(1)
    regression.train(1)
    first.sample_posterior(num_samples=2)
    assert_same(medians(first), before)
    first.train(1)
    assert not np.allclose(medians(first)["w_sf"], before["w_sf"])
    assert medians(second)["z_sr_groups_factors"].shape == (41, 4)
    assert all(p is stock_parameters[name] for name, p in pyro.get_param_store().named_parameters())


def test_a_copy_trains_apart_from_its_original(build):
    model = build(Cell2locationMPS)
    model.train(1)
    before = medians(model)
    twin = build(Cell2locationMPS)
    twin.module, twin._scope = copy.deepcopy((model.module, model._scope))
    twin.train(2)
    assert_same(medians(model), before)
    assert not np.allclose(medians(twin)["w_sf"], before["w_sf"])


@pytest.mark.parametrize(
    ("spots", "genes", "amortised"), [pytest.param(32_768, 16, False, marks=pytest.mark.slow), (16, 32_768, True)]
)
def test_products_stay_clear_of_the_m1_bug(simulate, monkeypatch, spots, genes, amortised):
    simulate("2.7")
    rng = np.random.default_rng(0)
    adata = AnnData(rng.poisson(1, (spots, genes)))
    signatures = pd.DataFrame(rng.gamma(1, 1, (genes, 16)), adata.var_names)
    Cell2locationMPS.setup_anndata(adata)
    encoder = {"amortised": True, "encoder_kwargs": {"n_hidden": 16}} if amortised else {}
    model = Cell2locationMPS(adata, signatures, n_groups=16, **encoder)
    for fused in {False, not amortised}:
        model.train(1, fused=fused)
    if spots > genes:
        # The kernel that summarises the draws has no product, and would take a minute on the simulated device.
        monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    model.sample_posterior(num_samples=16, return_sites=["u_sf_mRNA_factors"], batch_size=spots)
    assert np.isfinite(model.history["elbo_train"].to_numpy(float)).all()


def test_launches_and_host_waits_per_step_through_pyro(build, simulate):
    simulate("2.11")
    totals = []
    for epochs in (1, 2, 6):
        with mps_sim.count() as counts:
            build(Cell2locationMPS).train(epochs, fused=False)
        totals.append(np.array([counts[kind].total() for kind in ("launch", "sync", "kernel")]))
    launches, waits, kernels = (totals[2] - totals[1]) / 4
    assert launches <= 2000
    assert waits <= 55
    assert kernels == 2 + 17


def test_small_scales_survive_the_transform(mps):
    transform = torch.distributions.transform_to(pyro.distributions.constraints.softplus_positive)
    x = torch.linspace(-30, 5, 71)
    exact = torch.nn.functional.softplus(x.double()).float()
    torch.testing.assert_close(transform(x.to(mps)).cpu(), exact, rtol=1e-6, atol=0)
    torch.testing.assert_close(transform.inv(exact.to(mps)).cpu(), x, rtol=1e-6, atol=1e-6)


def test_patch_gives_upstreams_names_the_ports(adata, signatures, tmp_path):
    import cell2location

    stock = Cell2location
    with mps_ports.patch("scvi"):
        assert Cell2location is cell2location.models.Cell2location is Cell2locationMPS
        assert RegressionModel is RegressionModelMPS
        Cell2location.setup_anndata(adata)
        model = Cell2location(adata, signatures)
        model.train(1)
        model.save(tmp_path / "model")
        assert Cell2location.load(tmp_path / "model", adata).is_trained
    assert Cell2location is cell2location.models.Cell2location is stock is not Cell2locationMPS


def test_ctrl_c_inside_the_guide_leaks_no_parameters(build, monkeypatch):
    models = build(Cell2locationMPS), build(Cell2locationMPS)
    for model, lr in zip(models, (0.01, 0.1), strict=True):
        model.train(2, lr=lr)
    before = medians(models[0])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pyro.distributions.Normal, "rsample", interrupt)
        for model in models:
            with pytest.raises(KeyboardInterrupt):
                model.sample_posterior(num_samples=2, return_observed=True)
    assert not pyro.get_param_store().keys()
    models[0].sample_posterior(num_samples=2)
    assert_same(medians(models[0]), before)


class WithOwnParameter(StockLocationModel):
    def forward(self, x_data, idx, batch_index):
        own = pyro.param("own", lambda: x_data.new_ones(2))
        pyro.factor("pull", (own * x_data[0, :2] + own.sqrt()).sum())
        super().forward(x_data, idx, batch_index)


def test_a_users_model_keeps_its_own_parameter(build, adata, mps, tmp_path):
    def own(model):
        return model._scope.state["params"]["own"]

    model = build(Cell2locationMPS, model_class=WithOwnParameter)
    model.train(2, accelerator="cpu")
    model.train(2)
    assert own(model).device == mps
    assert own(model).tolist() == pytest.approx([1.008, 1.008], abs=1e-4)
    assert type(pickle.loads(pickle.dumps(model.module.model))) is type(model.module.model)
    model.save(tmp_path / "model")
    assert own(Cell2locationMPS.load(tmp_path / "model", adata)).tolist() == own(model).tolist()
    own(model).register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(FloatingPointError):
        model.train(3)
    assert own(model).isfinite().all()


def test_posterior_predictive_draws(simulate):
    simulate("2.7")
    mean, dispersion = torch.tensor([[6.0, 2.0]], device="mps").T
    draws = NegativeBinomial(lambda: (mean, dispersion), torch.Size([20_000])).sample()
    assert draws.is_mps
    assert [draws.mean().item(), draws.var().item()] == pytest.approx([6, 24], rel=0.05)


def test_holding_locations_out_is_warned_of(build):
    with pytest.warns(UserWarning, match="cannot be exported"):
        build(Cell2locationMPS).train(1, train_size=0.8, fused=False)
