"""Compare the abundances of a finished ``mps-recipes lymph-node`` run with two runs of stock cell2location.

Usage: python benchmarks/agreement_cell2location.py RESULTS_DIR

Stock gets the run's counts, signatures and settings. Its two runs share an NVIDIA GPU or the CPU.
"""

import functools
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import anndata
import pandas as pd
import scvi
import torch

import mps_ports.scvi  # noqa: F401  (mends the import below)
from _run import Run, argument_parser, use_laptop_slice
from _timing import verdict

# isort: split
from cell2location.models import Cell2location

ABUNDANCE = "means_cell_abundance_w_sf"


def stock_abundance(
    spatial: Any, signatures: pd.DataFrame, settings: dict[str, Any], laptop: bool, seed: int
) -> pd.DataFrame:
    if laptop:
        use_laptop_slice()
    scvi.settings.seed = seed
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    adata = anndata.AnnData(spatial.X, spatial.obs[["_scvi_batch"]].rename(columns=lambda _: "slide"), spatial.var)
    Cell2location.setup_anndata(adata, batch_key="slide")
    model = Cell2location(
        adata,
        signatures,
        N_cells_per_location=settings["cells_per_location"],
        detection_alpha=settings["detection_alpha"],
    )
    start = time.perf_counter()
    model.train(settings["epochs"], lr=settings["learning_rate"], accelerator=accelerator, enable_progress_bar=False)
    print(f"Stock, seed {seed}: trained in {time.perf_counter() - start:.0f} s on {accelerator}")
    sampling = {"batch_size": adata.n_obs, "accelerator": accelerator}
    return model.export_posterior(adata, sampling).obsm[ABUNDANCE]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("results", type=Path)
    options = parser.parse_args()
    run, results = Run(options), options.results
    spatial = anndata.read_h5ad(results / "spatial.h5ad")
    signatures = pd.read_csv(results / "signatures.csv", index_col=0).loc[spatial.var_names]
    metrics = json.loads((results / "metrics.json").read_text())

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        train = functools.partial(stock_abundance, spatial, signatures, metrics["settings"], run.laptop)
        first, second = pool.map(train, [metrics["seed"] + 1, metrics["seed"] + 2])
    port = spatial.obsm[ABUNDANCE]
    pairs = {
        "port, stock 1": (port, first),
        "port, stock 2": (port, second),
        "stock 1, stock 2": (first, second),
    }
    table = pd.DataFrame({name: a.corrwith(b) for name, (a, b) in pairs.items()}).set_axis(signatures.columns)
    print(f"Pearson r over locations, after {metrics['settings']['epochs']} epochs, port on {metrics['device']}:")
    print(table.round(4))
    run.note = f"The slide has {spatial.n_obs:,} spots and {spatial.n_vars:,} genes."
    for case, names in {
        "The port and each of two stock seeds": [*pairs][:2],
        "The two stock seeds": [*pairs][2:],
    }.items():
        record = functools.partial(run.record, "cell2location-agreement", case, "both")
        record("lowest r", table[names].min(axis=None))
        record("mean r", table[names].mean(axis=None))
        differences = [((a - b).abs().sum() / b.sum()).mean() for a, b in (pairs[name] for name in names)]
        record("absolute difference", 100 * sum(differences) / len(differences), "%")
    gaps = 1 - table.mean()
    met = [
        verdict("Lowest r between the port and stock", table.iloc[:, :2].min(axis=None), 0.995),
        verdict("Stock's own gap to r = 1 over the port's", gaps.iloc[2] / gaps.iloc[:2].mean(), 0.9),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
