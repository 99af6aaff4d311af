"""Slides whose composition is known, as counts, signatures and the truth. Public data comes from the user's folders."""

from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd


class KnownSlide(NamedTuple):
    """Counts of shape (spots, genes), signatures of shape (types, genes) and the cells, of shape (spots, types).

    ``cells`` is the prior on a spot's number of cells, and ``batches`` numbers each spot's batch.
    """

    counts: np.ndarray
    signatures: np.ndarray
    truth: np.ndarray
    cells: float
    batches: np.ndarray


def related_signatures(random: np.random.Generator, types: int, genes: int, family: int = 4) -> np.ndarray:
    """Return signatures in families of this size, within which they correlate at about 0.95."""
    families = random.lognormal(0, 0.8, (-(-types // family), genes)) * random.lognormal(0, 1.5, genes)
    signatures = families[np.arange(types) // family] * random.lognormal(0, 0.3, (types, genes))
    return signatures * (2500 / signatures.sum(1, keepdims=True))


def draw_counts(random: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    """Return negative binomial counts, with a dispersion for each gene."""
    dispersion = random.lognormal(2.5, 0.7, mean.shape[1])
    return random.negative_binomial(dispersion, dispersion / (dispersion + mean)).astype(np.int32)


def generated(
    spots: int, genes: int, types: int, cells: float, counts_per_spot: float, batches: int, family: int = 4
) -> KnownSlide:
    """Return a slide of whole cells, whose spots mix ten zones, and whose batches differ up to threefold in depth."""
    random = np.random.default_rng(0)
    signatures = related_signatures(random, types, genes, family)
    zones = random.dirichlet(np.full(types, 0.3), 10)
    expected = random.dirichlet(np.full(10, 0.2), spots) @ zones * random.gamma(10, cells / 10, (spots, 1))
    truth, batch = random.poisson(expected), np.arange(spots) * batches // spots
    detection = random.gamma(20, 1 / 20, (spots, 1)) * np.geomspace(1, 3, batches)[batch, None]
    background = random.gamma(2, 0.01 * cells, (batches, genes)) * signatures.mean(0)
    mean = (truth @ signatures * random.gamma(4, 1 / 4, genes) + background[batch]) * detection
    counts = draw_counts(random, mean * (counts_per_spot / mean.sum(1).mean()))
    return KnownSlide(counts, signatures, truth, cells, batch)


def _from_tables(
    counts: pd.DataFrame, reference: pd.DataFrame, labels: pd.Series, truth: pd.DataFrame, cells: float
) -> KnownSlide:
    """Return one slide, with each type's mean cell as its signature. All tables have a row for each spot or cell."""
    genes = counts.columns.intersection(reference.columns[reference.sum() > 0])
    signatures = reference[genes].groupby(labels, observed=True).mean().loc[truth.columns].to_numpy()
    batches = np.zeros(len(counts), np.int64)
    return KnownSlide(counts[genes].to_numpy(np.int32), signatures, truth.loc[counts.index].to_numpy(), cells, batches)


def starmap(folder: Path) -> KnownSlide:
    """Return STARmap's cells of the mouse visual cortex (Wang et al. 2018), pooled on a grid into 581 spots.

    The folder has five files from github.com/az7jh2/SDePER_Analysis (MIT licence, commit c96136c):
    ``Simulation/Generate_simulation_data/sim_spatial_spot_{nUMI,ncell,true_prop}.csv`` and
    ``Simulation/Run_SDePER_on_simulation_data/Scenario_1/ref_spatial/STARmap_cell_{nUMI,celltype}.csv``.
    """

    def read(name: str) -> pd.DataFrame:
        return pd.read_csv(folder / f"{name}.csv", index_col=0)

    truth = read("sim_spatial_spot_true_prop").mul(read("sim_spatial_spot_ncell")["nCell"], axis=0)
    labels = read("STARmap_cell_celltype")["celltype"]
    return _from_tables(read("sim_spatial_spot_nUMI"), read("STARmap_cell_nUMI"), labels, truth, 3)


def cell_mixtures(folder: Path) -> KnownSlide:
    """Return wells of nine sorted cells from three cell lines (Tian et al. 2019), from the tests' ``mixtures``."""
    wells, cells = (anndata.read_h5ad(folder / f"{name}.h5ad") for name in ("wells", "cells"))
    return _from_tables(wells.to_df(), cells.to_df(), cells.obs["cell_type"], wells.obs, 9)


def _mixology(folder: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read an experiment from ``data/csv`` of github.com/LuyiTian/sc_mixology (MIT licence, commit 7d00ffb)."""
    counts, notes = (pd.read_csv(folder / f"{name}.{part}.csv.gz", index_col=0) for part in ("count", "metadata"))
    return counts[counts.mean(axis=1) > 1].T, notes


def rna_mixtures(folder: Path) -> KnownSlide:
    """Return three cell lines' RNA, mixed in known shares and read by SORT-seq. The reference is from Drop-seq."""
    (counts, wells), (reference, cells) = (_mixology(folder, name) for name in ("RNAmix_sortseq", "sc_dropseq"))
    shares = wells.filter(like="_prop").rename(columns=lambda name: name.removesuffix("_prop"))
    # The wells have 3.75 to 30 pg of RNA, of which a cell has about 10.
    truth = shares.mul(wells["mRNA_amount"] / 10, axis=0)
    return _from_tables(counts, reference, cells["cell_line"], truth, truth.sum(axis=1).mean())


def pooled_cell_lines(folder: Path) -> KnownSlide:
    """Return 300 spots that each pool three cells of five cell lines. The reference is another plate of them."""
    (counts, cells), (reference, others) = (_mixology(folder, f"sc_celseq2_5cl_p{plate}") for plate in (2, 1))
    members = np.random.default_rng(0).multinomial(3, np.full(len(cells), 1 / len(cells)), 300)
    pools = pd.DataFrame(members, columns=cells.index)
    truth = pools @ pd.get_dummies(cells["cell_line_demuxlet"], dtype=int)
    return _from_tables(pools @ counts, reference, others["cell_line_demuxlet"], truth, 3)
