"""The steps of the recipe, from the counts to the latent space, its clusters and its plots."""

from typing import Any

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData

from mps_ports.scvi import unused_name
from mps_ports.support import staged

from .._shared.checkpoints import Checkpoints
from .._shared.run import Run
from ..slides.results import write_h5ad, write_table
from ..slides.subsets import subset
from . import cells, embedding, training

_CHECKPOINT, _LEFT_OUT = "latest.pt", "left_out.csv"
_PLOTS = ("loss.png", "umap_before.png", "umap_after.png")
OUTPUTS = (_CHECKPOINT, "model", "integrated.h5ad", "latent.csv", _LEFT_OUT, *_PLOTS)
# The plots and scores take a random sample of this many cells, which shows as much as more would.
_CELLS_SHOWN = 30_000


def _set_aside(table: Any, key: str) -> None:
    """Rename what the user's file has under a name that a result is about to take."""
    if key in table:
        name = unused_name(f"{key}_input", table.keys())
        table[name] = table[key]
        print(f"The file's own {key} is kept as {name}.")


def _add_results(run: Run, adata: AnnData, latent: np.ndarray, genes: np.ndarray, columns: cells.Columns) -> str:
    """Fill scanpy's usual slots, and return the column of ``obs`` with the clusters."""
    # The model could not be loaded if the clusters replaced a column that it was trained with.
    clusters = unused_name("leiden", [str(columns.batch), *columns.covariates])
    slots = (adata.var, "highly_variable"), (adata.obsm, "X_scVI"), (adata.obsm, "X_umap"), (adata.obs, clusters)
    for table, key in slots:
        _set_aside(table, key)
    adata.uns.pop(f"{clusters}_colors", None)
    adata.var["highly_variable"] = np.isin(np.arange(adata.n_vars), genes)
    adata.obsm["X_scVI"] = latent
    embedding.add_graph_and_umap(adata, "X_scVI", run.device, run.seed)
    sc.tl.leiden(adata, key_added=clusters, flavor="igraph", n_iterations=2, random_state=run.seed)
    return clusters


def _compare(
    run: Run, used: AnnData, result: AnnData, columns: cells.Columns, clusters: str
) -> dict[str, embedding.Scores]:
    """Plot and score the cells before and after integration. ``used`` holds what the model was trained on."""
    rows = np.random.default_rng(run.seed).permutation(used.n_obs)[:_CELLS_SHOWN]
    obs = used.obs.iloc[rows][list(dict.fromkeys(filter(None, (columns.batch, columns.labels))))]
    plain = AnnData(obsm={"X_pca": embedding.principal_components(used.X[rows], run.seed)})
    embedding.add_graph_and_umap(plain, "X_pca", run.device, run.seed)
    with_clusters = obs.assign(**{unused_name("Leiden clusters", obs.columns): result.obs[clusters].array[rows]})
    embeddings = {
        "before": (plain.obsm["X_pca"], plain.obsm["X_umap"], obs),
        "after": (result.obsm["X_scVI"][rows], result.obsm["X_umap"][rows], with_clusters),
    }
    scores = {}
    for when, (points, umap, colours) in embeddings.items():
        scores[when] = embedding.score(points, obs[columns.batch], obs.get(columns.labels), run.device)
        with run.figures(f"umap_{when}"):
            embedding.plot_umap(umap, colours, f"{when.capitalize()} integration")
    for name, before, after in zip(embedding.Scores._fields, *scores.values(), strict=True):
        if before is not None:
            print(f"The {name.replace('_', ' ')} was {before:.2f} before integration, and is {after:.2f} after it.")
    return scores


def main(run: Run, source: cells.Source, settings: training.Settings, *, resume: bool) -> None:
    """Run the recipe."""
    checkpoints = Checkpoints(run, _CHECKPOINT, OUTPUTS, resume=resume)
    with run.step("Read the data"):
        adata, columns = cells.load(source, quick=run.quick)
        rows, genes = cells.choose(adata, str(columns.batch), settings.genes, is_resumed=resume)
        used = subset(adata, rows=rows, genes=genes)
        # scvi-tools writes its identifiers into uns, and they describe only this subset.
        used.uns = {}

    with run.step("Train scVI"):
        model, losses, held_out_losses = training.fit(run, used, columns, settings, checkpoints)
        run.refuse_to_replace_input("model/model.pt")
        with staged(run.out / "model") as scratch:
            model.save(scratch, overwrite=True)
        with run.figures("loss"):
            plt.figure()
            plt.plot(range(1, len(losses) + 1), losses, label="Training cells")
            plt.plot(range(1, len(losses) + 1), held_out_losses, label="Held-out cells")
            plt.gca().set(xlabel="Epoch", ylabel="Negative ELBO of a cell")
            plt.legend()

    with run.step("Write the latent space"):
        latent = model.get_latent_representation(batch_size=2048)
        labels = pd.DataFrame({"cell": used.obs_names.to_numpy(), "batch": used.obs[columns.batch].to_numpy()})
        write_table(run, "latent.csv", labels, pd.DataFrame(latent).rename(columns=lambda k: f"scVI_{k + 1}"))

    with run.step("Find the neighbours, the UMAP and the clusters"):
        if len(rows) < adata.n_obs:
            left_out = adata.obs[columns.batch].iloc[np.setdiff1d(np.arange(adata.n_obs), rows)]
            write_table(run, _LEFT_OUT, left_out.rename_axis("cell").reset_index(name="batch"), pd.DataFrame())
            print(f"Left out: {len(left_out):,} cells with no count of the chosen genes, which {_LEFT_OUT} lists.")
            with anndata.settings.override(remove_unused_categories=False):
                adata = adata[rows].copy()
        clusters = _add_results(run, adata, latent, genes, columns)
        write_h5ad(run, "integrated.h5ad", adata)

    with run.step("Compare before and after"):
        scores = _compare(run, used, adata, columns, clusters)
    run.finish(
        ["scvi-tools", "scanpy"],
        cells=used.n_obs,
        genes=used.n_vars,
        epochs=len(losses),
        loss=losses[-1],
        held_out_loss=None if np.isnan(held_out_losses[-1]) else held_out_losses[-1],
        clusters=adata.obs[clusters].nunique(),
        **{when: found._asdict() for when, found in scores.items()},
    )
