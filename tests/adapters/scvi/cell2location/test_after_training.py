"""The calls that upstream's users make around training: what they give, or what they say."""

import tracemalloc
from types import SimpleNamespace

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy import sparse

from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS
from mps_ports.scvi._cell2location.expression import counts_by_cell_type
from mps_ports.scvi._cell2location.pyro_models import StockLocationModel
from stock_cell2location import losses


@pytest.mark.parametrize("rows", [None, np.array([30, 2, 17])])
def test_quantiles_and_the_expression_of_each_cell_type(build, adata, rows):
    model = build(Cell2locationMPS)
    model.train(3, lr=0.2)
    model.export_posterior(adata, {"num_samples": 1000, "batch_size": 41}, use_quantiles=True)
    arguments = model.module.model, model.samples["post_sample_q05"], model.adata_manager, rows
    actual = type(model.module.model).compute_expected_per_cell_type(*arguments)
    expected = StockLocationModel.compute_expected_per_cell_type(*arguments)
    np.testing.assert_array_equal(actual["ind_x"], expected["ind_x"])
    for ours, theirs in zip(actual["mu"], expected["mu"], strict=True):
        assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype)
        np.testing.assert_allclose(ours.toarray(), theirs.toarray(), rtol=2e-6)


def test_that_expression_takes_memory_by_the_counts_above_zero():
    """A dense matrix of this shape takes 360 MB."""
    counts = sparse.random(30_000, 3000, 0.002, "csr", "float32", np.random.default_rng(0))
    manager = SimpleNamespace(get_from_registry={"X": counts, "batch": np.zeros(30_000, int)}.get)
    shapes = {"w_sf": (30_000, 10), "m_g": (1, 3000), "s_g_gene_add": (1, 3000), "signatures": (3000, 10)}
    samples = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    tracemalloc.start()
    totals = [matrix.sum() for matrix in counts_by_cell_type(samples, samples["signatures"], manager, range(10), None)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert totals == pytest.approx([counts.sum() / 11] * 10, rel=1e-4)
    assert peak < 20e6


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
@pytest.mark.parametrize("port", [Cell2locationMPS, RegressionModelMPS])
def test_counts_on_disk_train_as_those_in_memory(adata, signatures, port, layout, tmp_path):
    adata.X = layout(adata.X)
    adata.write_h5ad(tmp_path / "counts.h5ad")
    results = []
    for data in (adata, anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")):
        torch.manual_seed(0)
        port.setup_anndata(data, batch_key="batch", labels_key="label")
        model = port(data, signatures, detection_mean_per_sample=True) if port is Cell2locationMPS else port(data)
        model.train(2)
        model.export_posterior(data, {"num_samples": 2})
        results.append(losses(model))
    np.testing.assert_allclose(*results, rtol=1e-6)


def test_what_cannot_work_says_what_to_do(build):
    model = build(Cell2locationMPS)
    with pytest.raises(NotImplementedError, match="Call train, with fast=True"):
        model.train_aggressive()
    with pytest.raises(ValueError, match='early_stopping_monitor="elbo_train"'):
        model.train(early_stopping=True)
    model.train(50, early_stopping=True, early_stopping_monitor="elbo_train", early_stopping_patience=1)
    assert len(losses(model)) < 50


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
@pytest.mark.parametrize("port", [Cell2locationMPS, RegressionModelMPS])
def test_any_names_are_exported_and_written(build, adata, signatures, tmp_path, port):
    adata.obs_names = rows = [f"spot{number % 30}" for number in range(41)]
    signatures.columns = names = ["NK/T", "NK_T", "B"]
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(names)
    model = build(port)
    with pytest.raises(ValueError, match="that the model lacks, such as '0'"):
        model.export_posterior(anndata.AnnData(adata.X))
    with pytest.warns(UserWarning, match=r"'NK/T' is 'NK_T \(2\)'"):
        model.export_posterior(adata, {"num_samples": 2, "accelerator": "cpu"})
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "result.h5ad")
    result = anndata.read_h5ad(tmp_path / "result.h5ad")
    stored, means = result.uns["mod"], model.samples["post_sample_means"]
    assert (list(model.factor_names_), list(stored["factor_names"])) == (names, ["NK_T (2)", "NK_T", "B"])
    assert list(result.obs_names) == list(stored["obs_names"]) == rows
    if port is Cell2locationMPS:
        np.testing.assert_array_equal(result.obsm["means_cell_abundance_w_sf"], means["w_sf"])
    else:
        found = result.varm["means_per_cluster_mu_fg"]["means_per_cluster_mu_fg_NK_T (2)"]
        np.testing.assert_array_equal(found, means["per_cluster_mu_fg"][0])


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
@pytest.mark.parametrize("port", [Cell2locationMPS, RegressionModelMPS])
def test_the_medians_are_plotted_after_an_export_of_quantiles(build, adata, port):
    """One batch has no rows, and the plot's one cell leaves categories of the covariates out."""
    adata.obs["batch"] = adata.obs["batch"].cat.set_categories(["empty", "batch0", "batch1"])
    model = build(port, covariates=["method", "site"])
    with pytest.raises(RuntimeError, match="Call train first"):
        model.plot_history()
    model.train(2, lr=0.3, accelerator="cpu")
    model.export_posterior(adata, {"accelerator": "cpu"}, use_quantiles=True)
    np.random.seed(0)
    model.plot_QC(use_n_obs=1)
    plt.close("all")
    row = np.random.RandomState(0).choice(41, 1, replace=False)[0]
    batch, label, method, site = (adata.obs[name].cat.codes.iloc[row] for name in ("batch", "label", "method", "site"))
    median = SimpleNamespace(**model.posterior_quantile(q=0.5, accelerator="cpu"))
    if port is Cell2locationMPS:
        from_cells = model.cell_state_df_.to_numpy() @ median.w_sf[row] * median.m_g[0]
        factor = median.detection_y_s[row]
    else:
        from_cells = median.per_cluster_mu_fg[label]
        factor = median.detection_mean_y_e[batch] * median.detection_tech_gene_tg[[method, 2 + site]].sum(0)
    np.testing.assert_allclose(
        model.expected_nb_param["mu"][0], (from_cells + median.s_g_gene_add[batch]) * factor, 1e-5
    )
    assert list(model.samples) == ["post_sample_q05", "post_sample_q95"]
    with pytest.raises(ValueError, match="no summary 'stds', only: q05, q95"):
        model.plot_QC("stds")


@pytest.mark.filterwarnings("ignore:.*squidpy")
def test_slides_that_are_named_by_numbers_are_plotted(build, adata):
    adata.obs["batch"], adata.obsm["spatial"] = 7, np.random.default_rng(0).random((41, 2))
    scales = {"tissue_hires_scalef": 1, "spot_diameter_fullres": 0.1}
    adata.uns["spatial"] = {"7": {"images": {"hires": np.ones((2, 2, 3))}, "scalefactors": scales}}
    model = build(Cell2locationMPS)
    with pytest.raises(RuntimeError, match="export_posterior"):
        model.plot_spatial_QC_across_batches()
    with pytest.raises(RuntimeError, match="Call train first"):
        model.posterior_quantile(q=0.5)
    model.train(1, accelerator="cpu")
    model.export_posterior(adata, {"accelerator": "cpu"}, use_quantiles=True)
    figure = model.plot_spatial_QC_across_batches()
    plt.close(figure)
    assert (figure.axes[0].get_title(), adata.obs["batch"].iloc[0]) == ("total RNA counts\n7", 7)


def test_each_signature_starts_from_its_own_cells_whatever_the_order_of_the_labels(build, adata, tmp_path):
    adata.obs["label"] = adata.obs["label"].cat.reorder_categories(["label2", "label0", "label1"])
    model = build(RegressionModelMPS)
    model.train(1, lr=1e-9, accelerator="cpu")
    start = model.posterior_quantile(q=0.5, accelerator="cpu")["per_cluster_mu_fg"]
    np.testing.assert_allclose(start, adata.to_df().groupby(adata.obs["label"], observed=True).mean(), atol=2e-4)

    # A run that began from upstream's sorted averages still resumes.
    earlier = build(RegressionModelMPS, use_average_as_initial=False, init_vals={"per_cluster_mu_fg": start[[1, 2, 0]]})
    earlier.train(1, accelerator="cpu", checkpoint_dir=tmp_path)
    model.train(2, accelerator="cpu", checkpoint_dir=tmp_path)
    assert losses(model)[0] == losses(earlier)[0]


def test_a_category_without_rows_is_named_but_a_part_of_the_cells_loads(build, adata, tmp_path):
    build(RegressionModelMPS).save(tmp_path / "model")
    part = adata[adata.obs["label"] != "label1"].copy()
    assert RegressionModelMPS.load(tmp_path / "model", part, accelerator="cpu").n_factors_ == 3
    for column in ("label", "batch"):
        adata.obs[column] = adata.obs[column].cat.add_categories("none")
    with pytest.raises(ValueError, match=r"obs\['label'\] has the category 'none'"):
        build(RegressionModelMPS)
    with pytest.raises(ValueError, match=r"obs\['batch'\] has the category 'none'"):
        build(Cell2locationMPS, detection_mean_per_sample=True)
