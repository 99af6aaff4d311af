"""``check_fit``: a right run passes, and each planted fault fails its check. The benchmark does this on real data."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData

from helpers import python
from mps_ports.scvi import Cell2locationMPS
from mps_ports.scvi._cell2location.verdict import checks
from mps_ports.scvi._cell2location.verdict.measures import Measures

TYPES, GENES, SPOTS = 4, 120, 200
BENCHMARKS = Path(__file__).parents[4] / "benchmarks"


def tissue(seed=0, counts_per_cell=150):
    """Return counts, signatures and the true cells. Gene g marks type g % 8, so types 4 to 7 are absent."""
    random = np.random.default_rng(seed)
    signatures = random.gamma(4, 1, GENES) * np.where(np.arange(GENES) % 8 == np.arange(8)[:, None], 20, 1)
    signatures *= counts_per_cell / signatures.sum(1, keepdims=True)
    cells = 8 * random.dirichlet(np.full(TYPES, 0.3), SPOTS)
    return random.poisson(cells @ signatures[:TYPES]), signatures, cells


def mapped(counts, signatures, epochs=120, **priors):
    adata = AnnData(counts.astype("float32"), pd.DataFrame({"slide": "a"}, [f"spot{i}" for i in range(len(counts))]))
    Cell2locationMPS.setup_anndata(adata, batch_key="slide")
    table = pd.DataFrame(signatures.T, adata.var_names).rename(columns="type {}".format)
    torch.manual_seed(0)
    model = Cell2locationMPS(adata, table, **{"N_cells_per_location": 8} | priors)
    model.train(epochs, fast=True, accelerator="cpu")
    return model


def measures(counts, signatures, rna):
    torch.manual_seed(0)
    return Measures(counts, np.zeros(len(counts), int), signatures, rna + 1e-6)


def failed(verdict):
    return [name for name, check in verdict.checks.items() if not check.ok]


def test_a_right_run_passes_on_any_device_and_after_loading(mps, tmp_path):
    counts, signatures, _ = tissue()
    counts[0] = 0
    model = mapped(counts, signatures[:TYPES], epochs=240)
    state, verdict = torch.get_rng_state(), model.check_fit()
    assert torch.equal(state, torch.get_rng_state())
    assert ({*failed(verdict)} - {"scale"}, verdict.unexplained_genes, verdict.excess) == (set(), [], None)
    assert model.check_fit() == verdict
    assert str(verdict).splitlines()[0] == "ok      converged: The loss has levelled off after 240 epochs."
    model.save(tmp_path / "model")
    loaded = Cell2locationMPS.load(tmp_path / "model", model.adata)
    assert failed(loaded.check_fit()) == failed(verdict)
    assert loaded.device.type == mps.type


def test_a_missing_type_is_named_by_its_markers_and_its_spots():
    counts, signatures, cells = tissue()
    verdict = mapped(counts, signatures[1:TYPES]).check_fit()
    assert "unexplained" in failed(verdict)
    assert [int(gene) % 8 for gene in verdict.unexplained_genes] == [0] * 10
    assert np.corrcoef(verdict.excess, cells[:, 0])[0, 1] > 0.9
    assert f"{verdict.excess.idxmax()}, " in verdict.checks["unexplained"].text


def test_an_export_from_before_more_training_is_not_judged(build):
    model = build(Cell2locationMPS, N_cells_per_location=8)
    with pytest.raises(RuntimeError, match="Call train first"):
        model.check_fit()
    model.train(1, accelerator="cpu")
    model.export_posterior(model.adata, {"num_samples": 10, "accelerator": "cpu"})
    model.samples["post_sample_means"]["w_sf"] *= 100
    assert {"converged", "scale"} <= set(failed(model.check_fit()))
    model.train(1, accelerator="cpu")
    assert model.check_fit().checks["scale"].ok


@pytest.mark.parametrize("shape", [(2, 24, 3), (41, 2, 3), (41, 24, 1)], ids=["two spots", "two genes", "one type"])
def test_the_smallest_slides_get_a_verdict_with_no_nan(shape):
    (spots, genes, types), (counts, signatures, _) = shape, tissue()
    verdict = mapped(counts[:spots, :genes], signatures[:types, :genes], epochs=1).check_fit()
    assert "converged" in failed(verdict)
    assert "nan" not in str(verdict)


@pytest.mark.parametrize("seed", range(3))
def test_each_fault_fails_its_check_and_the_truth_passes(seed):
    (counts, signatures, cells), names = tissue(seed), list("ABCD")
    right = measures(counts, signatures[:TYPES], cells)
    assert checks.signatures(right, names).ok
    assert not len(checks.unexplained_genes(right))
    assert checks.depth(right, 1200).ok

    shuffled = np.random.default_rng(seed + 1).permutation(signatures[:TYPES], axis=1)
    assert "may mean nothing" in checks.signatures(measures(counts, shuffled, cells), names).text
    look_alike = checks.signatures(measures(counts, signatures[[0, 1, 2, 7]], cells), names)
    assert (look_alike.ok, "their maps: D." in look_alike.text) == (False, True)
    assert set(checks.unexplained_genes(measures(counts, signatures[:3], cells[:, :3])) % 8) == {3}

    thin, _, cells = tissue(seed, counts_per_cell=1.5)
    genes, rna = thin.any(0), np.pad(cells, [(0, 0), (0, 4)]) + 0.5
    with_absent = measures(thin[:, genes], signatures[:, genes], rna)
    assert "larger bins" in checks.depth(with_absent, 12).text
    assert not len(checks.unexplained_genes(with_absent))


def without_markers(seed, spread):
    """Return counts, signatures and cells of ten types, whose genes differ by ``spread`` on a log scale."""
    random = np.random.default_rng(seed)
    signatures, cells = random.lognormal(0, spread, (10, 300)), random.dirichlet(np.full(10, 0.5), 1000)
    return random.poisson(10 * cells @ signatures), signatures, cells


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spread", [0.2, 0.3, 0.6])
def test_a_free_type_gains_no_more_than_chance_from_types_that_are_slow_to_fit(seed, spread):
    assert max(each.over_chance for each in measures(*without_markers(seed, spread)).free_types()) < 1.1


@pytest.mark.parametrize("seed", range(3))
def test_a_missing_type_without_strong_markers_stands_out(seed):
    counts, signatures, cells = without_markers(seed, 0.6)
    lacking = measures(counts, signatures[1:], cells[:, 1:])
    assert all(each.share < 0.2 and (each.folds > 4).sum() < 4 for each in lacking.free_types())
    named = checks.unexplained_genes(lacking)
    assert len(named) == 10
    assert (signatures[0, named] > signatures[1:, named].mean(0)).all()


def test_mitochondrial_rna_in_real_wells_is_no_missing_type_from_any_start(real_data):
    wells, cells = (anndata.read_h5ad(real_data / "mixtures" / f"{name}.h5ad") for name in ("wells", "cells"))
    genes = wells.to_df().sum()[wells.var_names.intersection(cells.var_names)].nlargest(1500).index
    signatures = cells.to_df()[genes].groupby(cells.obs["cell_type"], observed=True).mean().loc[wells.obs.columns]
    right = measures(wells.to_df()[genes].to_numpy(), signatures.to_numpy(), wells.obs.to_numpy())
    assert [len(checks.unexplained_genes(right)) for _ in range(6)] == [0] * 6


@pytest.mark.parametrize(
    ("epochs", "last_fall", "ok"), [(99, 0, False), (100, 0, True), (3000, 0.009, True), (3000, 0.012, False)]
)
def test_the_loss_must_have_levelled_off(epochs, last_fall, ok):
    losses = 1 + 3 * last_fall * np.linspace(1, 0, epochs)
    losses[::37] = 1e9
    assert checks.converged(losses).ok is ok


@pytest.mark.parametrize(("fitted", "ok"), [(1.4, False), (1.6, True), (5.9, True), (6.1, False)])
def test_the_total_must_be_near_the_prior_on_every_slide(fitted, ok):
    check = checks.scale(pd.DataFrame({"fitted": [30, fitted], "prior": [30, 3]}, ["spots", "bins"]))
    assert check.ok is ok
    assert f"{fitted} cells at a location of bins, and the prior is 3." in check.text


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    result = python(str(BENCHMARKS / "verdict_cell2location.py"), "--tiny", "--csv", str(tmp_path / "figures.csv"))
    assert "Traceback" not in result.stderr
    assert "Tiny,300 slow epochs,judged rightly,1" in (tmp_path / "figures.csv").read_text()
