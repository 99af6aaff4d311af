"""Take rows and genes of an AnnData with one copy of the counts at most."""

import warnings

import numpy as np
from anndata import AnnData


def subset(adata: AnnData, *, rows: np.ndarray | None = None, genes: np.ndarray | None = None) -> AnnData:
    """Return the rows and genes at these positions. AnnData's own indexing would copy the result a second time.

    The result shares the counts if they are unchanged, and always shares ``uns``.
    """
    counts, obs, var, obsm = adata.X, adata.obs, adata.var, dict(adata.obsm)
    if rows is not None and not np.array_equal(rows, np.arange(adata.n_obs)):
        counts, obs = counts[rows], obs.iloc[rows]
        obsm = {key: getattr(table, "iloc", table)[rows] for key, table in obsm.items()}
    if genes is not None and not np.array_equal(genes, np.arange(adata.n_vars)):
        counts, var = counts[:, genes], var.iloc[genes]
        counts.sort_indices()
    with warnings.catch_warnings():
        # The recipes allow repeated names, and AnnData would warn of them again for each subset.
        warnings.filterwarnings("ignore", ".* names are not unique")
        return AnnData(counts, obs.copy(), var.copy(), adata.uns, obsm=obsm)
