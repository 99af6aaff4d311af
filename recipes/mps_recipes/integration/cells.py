"""Read or generate the cells, check them, and choose the genes to train on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy import sparse

from .._shared.download import download
from .._shared.limits import MAX_ROWS, require_at_most
from .._shared.text import require_names
from ..slides import formats
from ..slides.locations import check_categories, check_column
from ..slides.subsets import subset

HEART_URL = "https://exampledata.scverse.org/scvi-tools/hca_subsampled_20k.h5ad"
# As in the tutorial, a gene needs this many counts in all.
_LEAST_GENE_COUNT = 3
# A smaller batch says too little about a gene's variance, so it has no say in the choice of genes.
_LEAST_CELLS_TO_RANK = 100
# The choice of genes may leave at most this share of the cells without a count.
_MOST_CELLS_LOST = 0.05
# The graph and the scores look at this many neighbours of a cell.
NEIGHBOURS = 15


class Columns(NamedTuple):
    """The columns of ``obs`` with the batches, further covariates and cell types."""

    batch: str | None
    covariates: tuple[str, ...] = ()
    labels: str | None = None


class Source(NamedTuple):
    """The user's file, its matrix with the counts, and its columns. No ``path`` means the tutorial's data."""

    path: Path | None
    counts: str | None
    columns: Columns


def generate(cells: int = 1200, genes: int = 300) -> AnnData:
    """Return five cell types in three batches, which lie apart until they are integrated."""
    random = np.random.default_rng(0)
    types, batches = random.integers(5, size=cells), random.integers(3, size=cells)
    markers = 1.2 * (random.random((5, genes)) < 0.1)
    rates = np.exp(random.normal(size=genes) + markers[types] + random.normal(0, 0.4, (3, genes))[batches])
    means = rates / rates.sum(1, keepdims=True) * random.lognormal(np.log(4 * genes), 0.3, (cells, 1))
    counts = sparse.csr_matrix(random.negative_binomial(5, 5 / (5 + means)).astype("float32"))
    obs = {"batch": [f"Batch {code + 1}" for code in batches], "cell_type": [f"Type {code + 1}" for code in types]}
    names = pd.DataFrame(index=[f"gene{number}" for number in range(genes)])
    return AnnData(counts, pd.DataFrame(obs, [f"cell{number}" for number in range(cells)]), names)


def _read(source: Source, *, quick: bool) -> tuple[AnnData, Columns]:
    request = formats.Request("--data", source.counts, keeps_all=True)
    batch, covariates, labels = source.columns
    if source.path:
        return formats.read(source.path, request), source.columns
    if quick:
        return generate(), Columns(batch or "batch", covariates, labels or "cell_type")
    adata = formats.read(download(HEART_URL, "--data"), request._replace(prefers_x=True))
    is_cell = ~adata.obs["cell_type"].isin(["doublets", "NotAssigned"])
    columns = Columns(batch or "cell_source", covariates or ("donor",), labels or "cell_type")
    return subset(adata, rows=np.flatnonzero(is_cell)), columns


def load(source: Source, *, quick: bool) -> tuple[AnnData, Columns]:
    """Return the cells and their columns, each of which holds categories with names."""
    adata, columns = _read(source, quick=quick)
    require_at_most("The number of cells in --data", adata.n_obs, MAX_ROWS)
    named = [(columns.batch, "--batch-key"), *((covariate, "--covariate") for covariate in columns.covariates)]
    for column, option in named:
        adata.obs[column] = values = check_categories(adata, column, option)
        require_names(values.cat.categories, f"category in the column {column!r}")
    if columns.labels is not None and columns.labels not in adata.obs:
        check_column(adata, columns.labels, "--labels-key")
    if adata.obs[columns.batch].nunique() == 1:
        print(f"Warning: all cells have the same {columns.batch!r}, so there are no batches to integrate.")
    return adata, columns


def _most_variable(adata: AnnData, batch: str, count: int) -> np.ndarray:
    """Return the positions of the genes that Seurat v3's method ranks highest within the batches."""
    sizes = adata.obs[batch].map(adata.obs[batch].value_counts()).to_numpy(int)
    rows = np.flatnonzero(sizes >= _LEAST_CELLS_TO_RANK)
    ranked = subset(adata, rows=rows if len(rows) else None)
    # Scanpy tells rows and genes apart by name, and a user's names may repeat.
    ranked = AnnData(ranked.X, {"batch": pd.Categorical(ranked.obs[batch].to_numpy())})
    try:
        table = sc.pp.highly_variable_genes(
            ranked, n_top_genes=count, flavor="seurat_v3", batch_key="batch" if len(rows) else None, inplace=False
        )
    except ValueError as error:
        raise ValueError(
            f"The genes' variances are too irregular to rank ({error}). Choose genes yourself, and pass --genes 0."
        ) from error
    return np.sort(table.index[table["highly_variable"]].astype(int))


def _cells_with_counts(adata: AnnData, genes: np.ndarray) -> np.ndarray:
    return np.flatnonzero(adata.X @ np.isin(np.arange(adata.n_vars), genes).astype("float32"))


def choose(adata: AnnData, batch: str, count: int, *, is_resumed: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the cells and of the genes to train on.

    Those are the ``count`` most variable genes, or all that have counts for 0, and the cells with a count of any.

    Raises:
        ValueError: If too few are left, or if a new run would lose many cells that more genes would keep.
    """
    genes = np.flatnonzero(np.ravel(adata.X.sum(0)) >= _LEAST_GENE_COUNT)
    usable = len(_cells_with_counts(adata, genes))
    if 0 < count < len(genes):
        genes = genes[_most_variable(subset(adata, genes=genes), batch, count)]
    rows = _cells_with_counts(adata, genes)
    if min(len(rows) - NEIGHBOURS, len(genes)) < 3:
        raise ValueError(f"Only {len(rows)} cells and {len(genes)} genes are left, which is too few to integrate.")
    if (lost := usable - len(rows)) > _MOST_CELLS_LOST * usable and not is_resumed:
        raise ValueError(
            f"{lost:,} of {adata.n_obs:,} cells have counts, but none of the {len(genes):,} most variable genes, and "
            "would be lost. Raise --genes, or give --genes 0 to use all."
        )
    batches = adata.obs[batch].iloc[rows].nunique()
    print(f"Training on {len(rows):,} cells in {batches} batches, and on {len(genes):,} of {adata.n_vars:,} genes.")
    return rows, genes
