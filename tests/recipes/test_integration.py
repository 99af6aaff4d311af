"""The scvi-integration recipe, from a user's file to its results."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

pytest.importorskip("scvi")


import anndata
import matplotlib.pyplot as plt
import scanpy as sc
from scvi.model import SCVI

from helpers import python
from mps_recipes.integration import cells, embedding, training, tutorial

OUT = Path("results/scvi-integration")
OWN = ("scvi-integration", "--data", "cells.h5ad", "--batch-key", "batch", "--epochs", 1)


@pytest.fixture(autouse=True)
def _short_umap(monkeypatch):
    """The tests run without numba's compiler, and UMAP's layout is then slow."""
    monkeypatch.setattr(embedding, "_UMAP_EPOCHS", 2)


@pytest.fixture
def adata(recipe):
    """Write cells.h5ad. The counts are in a layer, as they are after scanpy's usual steps."""
    adata = cells.generate(60, 40)
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    adata.write_h5ad("cells.h5ad")
    return adata


def metrics(out=OUT):
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.slow
def test_batches_mix_and_cell_types_stay_apart_as_with_stock(recipe, mps, monkeypatch):
    # The simulated kernels would take minutes. They match the plain version of the fused step, which runs here.
    monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    monkeypatch.setattr(embedding, "plot_umap", lambda *_: None)
    assert recipe("scvi-integration", "--quick", "--out", OUT) is None
    ours = metrics()

    adata, settings = cells.generate(), training.QUICK
    SCVI.setup_anndata(adata, batch_key="batch")
    model, plan = SCVI(adata), {"lr": settings.learning_rate, "n_epochs_kl_warmup": settings.warm_up_epochs}
    model.train(settings.epochs, accelerator="cpu", plan_kwargs=plan, enable_progress_bar=False)
    stock = embedding.score(model.get_latent_representation(), adata.obs["batch"], adata.obs["cell_type"], mps)
    assert ours["device"] == mps.type
    # Over five seeds, the mixing was 0.91 to 0.95 for the port and 0.87 to 0.96 for stock.
    assert ours["before"]["batch_mixing"] < 0.1
    assert ours["after"]["batch_mixing"] > max(0.8, stock.batch_mixing - 0.1)
    assert ours["after"]["label_agreement"] > max(0.97, stock.label_agreement - 0.02)


@pytest.mark.slow
def test_the_command_with_compiled_umap(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_DISABLE_JIT", raising=False)
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::SyntaxWarning")  # scvi-tools 1.3 warns of its own docstrings.
    done = python("-m", "mps_recipes", "scvi-integration", "--quick", "--epochs", 1, "--out", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert {path.name for path in tmp_path.glob("[!.]*")} == {*tutorial.OUTPUTS, "metrics.json"} - {"left_out.csv"}


def test_a_users_file_gives_a_table_and_a_model_that_stock_loads(recipe, adata, capsys):
    adata.obs_names = ["=1+1", *["twice"] * 2, *adata.obs_names[3:]]
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories(["$\\bad$", "_ü", "NA"])
    adata.obs["cell_type"] = adata.obs["cell_type"].where(np.arange(60) > 4)
    adata.obs["lane"] = np.arange(60) % 2
    adata.layers["counts"] = adata.layers["counts"].multiply(np.arange(60)[:, None] < 59).tocsr()
    adata.write_h5ad("cells.h5ad")
    assert recipe(*OWN, "--labels-key", "cell_type", "--covariate", "lane", "--genes", 25) is None
    assert "1 cells with no count" in capsys.readouterr().out
    assert {path.name for path in OUT.glob("[!.]*")} == {*tutorial.OUTPUTS, "metrics.json"}
    table, result = pd.read_csv(OUT / "latent.csv", keep_default_na=False), anndata.read_h5ad(OUT / "integrated.h5ad")
    assert table["cell"].tolist() == ["'=1+1", *adata.obs_names[1:59]]
    assert pd.read_csv(OUT / "left_out.csv")["cell"].tolist() == [adata.obs_names[59]]
    assert table["batch"].tolist() == adata.obs["batch"].tolist()[:59]
    assert (adata.layers["counts"][:59] != result.X).nnz == 0
    used = result[:, result.var["highly_variable"]].copy()
    assert used.n_vars == 25
    latent = SCVI.load(OUT / "model", used, accelerator="cpu").get_latent_representation()
    np.testing.assert_allclose(result.obsm["X_scVI"], latent, atol=1e-5)
    np.testing.assert_allclose(table.iloc[:, 2:], latent, rtol=1e-4, atol=1e-5)


def test_the_analysis_goes_on_from_the_result(recipe, adata):
    adata.obs["leiden"], adata.var["highly_variable"], adata.var["symbol"] = adata.obs["cell_type"], True, "s"
    adata.obsm["X_umap"], adata.varm["loadings"], adata.obsp["contacts"] = np.ones((60, 2)), np.eye(40), np.eye(60)
    adata.raw = adata
    adata.write_h5ad("cells.h5ad")
    assert recipe(*OWN, "--genes", 25) is None
    result = anndata.read_h5ad(OUT / "integrated.h5ad")
    for kept, original in [
        (result.layers["counts"].toarray(), adata.layers["counts"].toarray()),
        (result.layers["X_input"].toarray(), adata.X.toarray()),
        (result.raw.X.toarray(), adata.X.toarray()),
        (result.obs["leiden_input"], adata.obs["leiden"]),
        (result.var[["highly_variable_input", "symbol"]], adata.var),
        (result.obsm["X_umap_input"], adata.obsm["X_umap"]),
        (result.varm["loadings"], adata.varm["loadings"]),
        (result.obsp["contacts"], adata.obsp["contacts"]),
    ]:
        np.testing.assert_array_equal(kept, original)

    # For so few cells, scanpy's own search is exact too.
    stock = sc.pp.neighbors(result, use_rep="X_scVI", copy=True)
    np.testing.assert_allclose(*(each.obsp["connectivities"].toarray() for each in (result, stock)), atol=1e-4)
    assert result.obs["leiden"].nunique() == metrics()["clusters"] > 1
    unused_gene = result.var_names[~result.var["highly_variable"]][0]
    panels = sc.pl.umap(result, color=[unused_gene, "leiden"], show=False)
    assert [panel.get_title() for panel in panels] == [unused_gene, "leiden"]
    plt.close("all")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        sc.tl.leiden(result, resolution=5, key_added="fine")
    assert result.obs["fine"].nunique() > metrics()["clusters"]

    # The score draws noise. Over 20 draws it was within 3%, and that of the training cells is 14% away.
    model = SCVI.load(OUT / "model", result[:, result.var["highly_variable"]].copy(), accelerator="cpu")
    held_out = np.random.default_rng(0).permutation(60)[54:]
    assert metrics()["held_out_loss"] == pytest.approx(-float(model.get_elbo(indices=held_out)), rel=0.05)


@pytest.mark.parametrize("genes", [40, 30])
def test_counts_in_raw_bring_all_of_its_genes(recipe, adata, genes):
    adata.raw = anndata.AnnData(adata.layers.pop("counts"), var=adata.var)
    adata.var["mine"] = 1
    adata[:, :genes].write_h5ad("cells.h5ad")
    found, _ = cells.load(cells.Source(Path("cells.h5ad"), None, cells.Columns("batch")), quick=False)
    assert (found.X != adata.raw.X).nnz == 0
    assert ("X_input" in found.layers) == ("mine" in found.var) == (genes == 40)
    kept = found.layers if genes == 40 else found.obsm
    assert (kept["X_input"] != adata.X[:, :genes]).nnz == 0
    assert genes == 40 or found.uns["var_input"]["mine"].tolist() == [1] * 30


def test_too_few_genes_for_many_cells_are_refused():
    adata = cells.generate(400, 200)
    counts = adata.X.toarray()
    counts[:, :10] = 40 * (np.random.default_rng(0).random((400, 10)) < 0.1)
    adata.X = type(adata.X)(counts)
    with pytest.raises(ValueError, match=r"would be lost\. Raise --genes"):
        cells.choose(adata, "batch", 10)
    assert len(cells.choose(adata, "batch", 10, is_resumed=True)[0]) == counts[:, :10].any(1).sum()


@pytest.mark.parametrize("where", ["mps", "cpu"])
def test_a_resumed_run_gives_what_an_unbroken_one_does(recipe, adata, mps, where, monkeypatch):
    monkeypatch.setattr(embedding, "plot_umap", lambda *_: None)
    command = (*OWN, "--warm-up-epochs", 2, "--batch-size", 30, "--device", mps.type if where == "mps" else "cpu")
    assert recipe(*command, "--epochs", 3, "--out", "unbroken") is None
    assert recipe(*command) is None
    assert "another --batch-size" in recipe(*command, "--resume", "--batch-size", 20)
    for _ in range(2):
        assert recipe(*command, "--epochs", 3, "--resume") is None
        assert (OUT / "latent.csv").read_text() == Path("unbroken/latent.csv").read_text()
        assert metrics()["held_out_loss"] == metrics(Path("unbroken"))["held_out_loss"]
    assert recipe(*command) is None
    assert len(torch.load(OUT / "earlier-runs/1/latest.pt", map_location="cpu")["losses"]) == 3


def test_genes_are_ranked_within_batches_whatever_their_names():
    adata = cells.generate(400, 200)
    counts = adata.X.toarray()
    # These vary much among the cells of each batch, and the next ten only between batches.
    counts[:, :10] = 40 * (np.random.default_rng(0).random((400, 10)) < 0.1)
    counts[:, 10:20] = 1 + 40 * (adata.obs[["batch"]].to_numpy() == "Batch 1")
    adata.X, adata.var_names = type(adata.X)(counts), ["same"] * 200
    adata.obs["batch"] = pd.Categorical(["tiny", *adata.obs["batch"][1:]])
    assert cells.choose(adata, "batch", 10, is_resumed=True)[1].tolist() == list(range(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--batch-key", "donor"), "there is no column 'donor'. The columns are: batch, cell_type"),
        (("--labels-key", "kind"), "--labels-key: there is no column 'kind'"),
        (("--covariate", "depth"), "holds fractions"),
        (("--batch-key", "barcode"), "a value of their own"),
        (("--data-counts", "X"), "look normalised"),
        (("--genes", 2), "too few to integrate"),
        (("--resume",), "nothing to resume"),
    ],
)
def test_bad_input_is_refused_before_training(recipe, adata, options, message):
    adata.obs["depth"], adata.obs["barcode"] = np.linspace(0, 1, 60), adata.obs_names
    adata.write_h5ad("cells.h5ad")
    assert message in recipe(*OWN, *options)
    assert not list(OUT.glob("[!.]*"))


def test_a_result_never_replaces_the_input(recipe, adata):
    Path("cells.h5ad").rename("integrated.h5ad")
    assert "would replace its input" in recipe("scvi-integration", "--data", "integrated.h5ad", "--out", ".")
