"""Train scVI on an h5ad file and write its latent space. The tutorial also chooses genes, and plots and clusters."""

import importlib
from typing import Any

import anndata
import scvi

from . import note, settings


def plot_umap(adata: Any, key: str) -> None:
    import matplotlib.pyplot as plt
    import scanpy as sc

    sc.pp.neighbors(adata, use_rep=key)
    sc.tl.umap(adata, min_dist=0.3, maxiter=200)
    sc.pl.umap(adata, color=["batch", "label"], show=False)
    plt.savefig(f"{key}.png")


def main() -> None:
    job = settings()
    model_class = importlib.import_module("mps_ports.scvi").SCVIMPS if job.way == "port" else scvi.model.SCVI
    adata = used = anndata.read_h5ad(job.inputs / "cells.h5ad")
    is_tutorial = bool(job.command)
    if is_tutorial:
        import scanpy as sc

        sc.pp.highly_variable_genes(adata, n_top_genes=1200, flavor="seurat_v3", batch_key="batch")
        used = adata[:, adata.var["highly_variable"]].copy()
    scvi.settings.seed = 0
    model_class.setup_anndata(used, batch_key="batch")
    model = model_class(used)
    validation = {"check_val_every_n_epoch": 1} if is_tutorial else {}
    model.train(max_epochs=job.epochs, accelerator=job.device, enable_progress_bar=False, **validation)
    model.save("model")
    adata.obsm["X_scVI"] = model.get_latent_representation()
    if is_tutorial:
        sc.pp.normalize_total(used, target_sum=1e4)
        sc.pp.log1p(used)
        sc.pp.pca(used)
        plot_umap(used, "X_pca")
        plot_umap(adata, "X_scVI")
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    adata.write_h5ad("integrated.h5ad")
    note("last loss", model.history["elbo_train"].iloc[-1, 0])


if __name__ == "__main__":
    main()
