"""Map cell types onto a slide with cell2location, and write their abundance. The tutorial first fits the signatures."""

import importlib
import operator
from typing import Any

import anndata
import matplotlib.pyplot as plt
import pandas as pd

from . import note, settings


def fitted(model: Any, epochs: int, batch_size: int | None, device: str) -> anndata.AnnData:
    model.train(max_epochs=epochs, batch_size=batch_size, train_size=1, accelerator=device, enable_progress_bar=False)
    model.save(type(model).__name__)
    sampling = {"num_samples": settings().samples, "batch_size": batch_size or model.adata.n_obs, "accelerator": device}
    return model.export_posterior(model.adata, sample_kwargs=sampling)


def let_stock_import() -> None:
    """Give Pyro back a function that cell2location imports, and that Pyro dropped after 1.9.1."""
    for name in ("utils", "guides"):
        module = importlib.import_module(f"pyro.infer.autoguide.{name}")
        vars(module).setdefault("deep_getattr", lambda owner, path: operator.attrgetter(path)(owner))


def main() -> None:
    job = settings()
    if job.way == "stock":
        let_stock_import()
    module, ending = ("mps_ports.scvi", "MPS") if job.way == "port" else ("cell2location.models", "")
    models = importlib.import_module(module)
    regression, mapping = getattr(models, f"RegressionModel{ending}"), getattr(models, f"Cell2location{ending}")
    slide, is_tutorial = anndata.read_h5ad(job.inputs / "slide.h5ad"), bool(job.command)
    if is_tutorial:
        from cell2location.utils.filtering import filter_genes

        cells = anndata.read_h5ad(job.inputs / "cells.h5ad")
        cells = cells[:, filter_genes(cells, 5, 0.03, 1.12)].copy()
        regression.setup_anndata(cells, batch_key="batch", labels_key="label")
        signatures = fitted(regression(cells), job.reference_epochs, 2500, job.device).varm["means_per_cluster_mu_fg"]
        cells.write_h5ad("reference.h5ad")
        slide = slide[:, signatures.index].copy()
    else:
        signatures = pd.read_csv(job.inputs / "signatures.csv", index_col=0)
    mapping.setup_anndata(slide, batch_key="sample")
    model = mapping(slide, signatures, N_cells_per_location=30, detection_alpha=20)
    slide = fitted(model, job.epochs, None, job.device)
    slide.obsm["q05_cell_abundance_w_sf"].to_csv("abundance.csv")
    slide.write_h5ad("spatial.h5ad")
    if is_tutorial:
        model.plot_QC()
        plt.savefig("reconstruction.png")
    note("last loss", model.history["elbo_train"].iloc[-1, 0])


if __name__ == "__main__":
    main()
