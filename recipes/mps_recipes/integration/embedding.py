"""The neighbour graph and UMAP of an embedding, and its plots and scores."""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
import torch
from anndata import AnnData
from matplotlib.patches import Patch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.preprocessing import normalize

from mps_ops import knn

from .._shared.text import plot_text
from .cells import NEIGHBOURS

_COMPONENTS = 50
_UMAP_EPOCHS = 200
# An exact search compares all pairs of cells. Past this many, a CPU is faster with scanpy's approximate one.
_MOST_CELLS_FOR_EXACT_CPU_SEARCH = 50_000
_COLOURS = np.array([plt.get_cmap("tab20")(index) for index in (*range(0, 20, 2), *range(1, 20, 2))])


class Scores(NamedTuple):
    """What the nearest neighbours of the cells say.

    Attributes:
        batch_mixing: The share of neighbours from another batch, over that share among all pairs of cells. It is 0 if
            the batches lie apart and 1 if they are fully mixed, and None for one batch.
        label_agreement: The share of neighbours with the cell's own label, or None without labels.
    """

    batch_mixing: float | None
    label_agreement: float | None


def principal_components(counts: sparse.csr_matrix, seed: int) -> np.ndarray:
    """Return the usual embedding without integration, of shape (cells, at most 50): a PCA of log-normalised counts."""
    logs = (1e4 * normalize(counts.astype("float32"), "l1")).log1p()
    return sc.pp.pca(logs, min(_COMPONENTS, min(logs.shape) - 1), random_state=seed)


def _nearest_others(points: np.ndarray, count: int, device: torch.device) -> np.ndarray:
    """Return the positions of each point's nearest other points, of shape (points, count), the nearest first."""
    edges = knn(torch.from_numpy(np.array(points, "float32", order="C")).to(device), None, count)
    return edges[1].cpu().numpy().reshape(len(points), count)


class _ExactSearch(BaseEstimator):
    """The neighbour search for ``scanpy.pp.neighbors``, whose ``n_neighbors`` counts the cell itself."""

    def __init__(self, n_neighbors: int, device: torch.device) -> None:
        self.n_neighbors, self.device = n_neighbors, device

    def fit_transform(self, points: np.ndarray) -> sparse.csr_matrix:
        """Return the distances from each point to its neighbours, of shape (points, points)."""
        others = _nearest_others(points, self.n_neighbors - 1, self.device)
        distances = np.stack([np.linalg.norm(points[column] - points, axis=1) for column in others.T], 1)
        starts = np.arange(0, others.size + 1, others.shape[1])
        return sparse.csr_matrix((distances.ravel(), others.ravel(), starts), shape=(len(points), len(points)))


def add_graph_and_umap(adata: AnnData, key: str, device: torch.device, seed: int) -> None:
    """Add the neighbour graph and the UMAP of ``adata.obsm[key]``, in scanpy's usual slots."""
    is_exact = device.type != "cpu" or adata.n_obs <= _MOST_CELLS_FOR_EXACT_CPU_SEARCH
    search = _ExactSearch(NEIGHBOURS, device) if is_exact else None
    sc.pp.neighbors(adata, NEIGHBOURS, use_rep=key, transformer=search, random_state=seed)
    sc.tl.umap(adata, min_dist=0.3, maxiter=_UMAP_EPOCHS, random_state=seed)


def score(points: np.ndarray, batches: pd.Series, labels: pd.Series | None, device: torch.device) -> Scores:
    """Score an embedding of shape (cells, dimensions). Cells without a label count for the mixing only."""
    neighbours = _nearest_others(points, NEIGHBOURS, device)
    codes, shares = pd.factorize(batches)[0], batches.value_counts(normalize=True).to_numpy()
    by_chance = 1 - shares @ shares
    mixing = float((codes[neighbours] != codes[:, None]).mean() / by_chance) if by_chance > 0 else None
    if labels is None:
        return Scores(mixing, None)
    codes = pd.factorize(labels)[0]
    agrees = (codes[neighbours] == codes[:, None])[(codes[neighbours] >= 0) & (codes[:, None] >= 0)]
    return Scores(mixing, float(agrees.mean()) if agrees.size else None)


def plot_umap(points: np.ndarray, columns: pd.DataFrame, title: str) -> None:
    """Draw a UMAP of shape (cells, 2) once for each column, coloured by that column's categories."""
    figure, axes = plt.subplots(
        1, columns.shape[1], figsize=(8 * columns.shape[1], 6), squeeze=False, layout="constrained"
    )
    figure.suptitle(title)
    for axis, (name, column) in zip(axes.flat, columns.items(), strict=True):
        names = column.astype(object).fillna("(none)").astype(str)
        by_size = names.value_counts().index
        colours = _COLOURS[by_size.get_indexer(names) % len(_COLOURS)]
        axis.scatter(*points.T, s=min(20, 50_000 / len(points)), c=colours, linewidths=0)
        entries = [Patch(color=colour, label=plot_text(text)) for colour, text in zip(_COLOURS, by_size, strict=False)]
        others = len(by_size) - len(entries)
        heading = f"{others} smaller ones reuse these colours" if others else None
        axis.legend(handles=entries, title=heading, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        axis.set_title(plot_text(name))
        axis.set_axis_off()
