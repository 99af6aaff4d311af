"""Take what the checks need from a trained mapping model."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scvi import REGISTRY_KEYS

from mps_ops.runtime import slices

from ..._all_models.counts import row_totals
from ..after_training import epochs_trained, on_own_device
from ..data_record import require_same_data
from . import checks
from .checks import Check
from .measures import Measures

# The refits take this many random locations, and their genes with the most counts.
_LOCATIONS, _GENES = 2000, 1500
_SITES = ["w_sf", "m_g", "s_g_gene_add", "detection_y_s"]
# Only a guide that needs Pyro is drawn from.
_DRAWS, _ROWS_AT_A_TIME = 200, 2**14


class Verdict(NamedTuple):
    """Whether a mapping can be trusted. Printing it gives a line for each check.

    Attributes:
        checks: By name: ``converged``, ``signatures``, ``unexplained``, ``depth`` and ``scale``. Each has ``ok``, and a
            ``text`` that says what to do if it failed.
        unexplained_genes: The genes that are furthest above the fit, if ``unexplained`` has failed.
        excess: Their counts over the fit's, for each location. It is None if there are no such genes.
    """

    checks: dict[str, Check]
    unexplained_genes: list[str]
    excess: pd.Series | None

    def __str__(self) -> str:
        return "\n".join(f"{'ok' if ok else 'FAILED':6}  {name}: {text}" for name, (ok, text) in self.checks.items())


def _posterior_means(model: Any) -> dict[str, np.ndarray]:
    """Return the export's means if they are current and whole, and otherwise compute them."""
    means = getattr(model, "samples", {}).get("post_sample_means", {})
    is_whole = set(_SITES) <= set(means) and len(means["w_sf"]) == model.adata.n_obs
    if not (is_whole and getattr(model, "_exported_at_epoch", None) == epochs_trained(model)):
        options = {"exact": True, "num_samples": _DRAWS, "return_sites": _SITES, "show_progress": False}
        means = model.sample_posterior(**options, **on_own_device(model))["post_sample_means"]
    if missing := [name for name in _SITES if name not in means]:
        raise ValueError(f"The checks are for the default mapping model, but this one has no variable {missing[0]}.")
    return means


def _rows(counts: Any, rows: np.ndarray | slice) -> sparse.csr_array:
    return sparse.csr_array(counts.iloc[rows].to_numpy() if isinstance(counts, pd.DataFrame) else counts[rows])


def _totals(model: Any, abundance: np.ndarray, batches: np.ndarray, trained: np.ndarray) -> pd.DataFrame:
    """Return the "fitted" and the "prior" number of cells at a location, for each batch."""
    source = model.module.model
    prior = np.ravel(
        getattr(source, "priors_by_row", {}).get("N_cells_per_location", source.N_cells_per_location.cpu().numpy())
    )
    names = model.adata_manager.get_state_registry(REGISTRY_KEYS.BATCH_KEY).categorical_mapping
    cells = pd.DataFrame({"fitted": abundance.sum(1), "prior": np.broadcast_to(prior, len(abundance))})
    return cells.iloc[trained].groupby(np.asarray(names)[batches[trained]]).mean()


def _verdict(model: Any) -> Verdict:
    read, means = model.adata_manager.get_from_registry, _posterior_means(model)
    counts, batches = read(REGISTRY_KEYS.X_KEY), np.ravel(read(REGISTRY_KEYS.BATCH_KEY)).astype(int)
    abundance, signatures = means["w_sf"], model.cell_state_df_.to_numpy("float32").T
    expression = signatures * means["m_g"]
    # Held-out locations have no fit.
    trained = np.arange(model.adata.n_obs) if model.train_indices is None else np.sort(model.train_indices)
    depths = row_totals(counts)
    with_counts = trained[depths[trained] > 0]

    rows = np.sort(np.random.default_rng(0).permutation(with_counts)[:_LOCATIONS])
    sample = _rows(counts, rows)
    gene_totals = sample.sum(0)
    genes = np.argsort(-gene_totals, kind="stable")[: min(_GENES, np.count_nonzero(gene_totals))]
    panel = sample[:, genes].toarray()
    rows, panel = rows[panel.any(1)], panel[panel.any(1)]
    measures = Measures(panel, batches[rows], signatures[:, genes], abundance[rows] * expression.sum(1))

    above, excess = genes[checks.unexplained_genes(measures)], None
    if len(above):
        found = [_rows(counts, piece)[:, above].sum(1) for piece in slices(len(abundance), _ROWS_AT_A_TIME)]
        expected = abundance @ expression[:, above].sum(1) + means["s_g_gene_add"][:, above].sum(1)[batches]
        ratios = (np.concatenate(found) + 1) / (expected * means["detection_y_s"].ravel() + 1)
        excess = pd.Series(ratios, model.adata.obs_names, name="excess")
    names = model.adata.var_names[above].astype(str).tolist()
    results = {
        "converged": checks.converged(model.history_["elbo_train"].to_numpy(float).ravel()),
        "signatures": checks.signatures(measures, [str(name) for name in model.factor_names_]),
        "unexplained": checks.unexplained(names, excess),
        "depth": checks.depth(measures, float(np.median(depths[trained]))),
        "scale": checks.scale(_totals(model, abundance, batches, trained)),
    }
    return Verdict(results, names, excess)


def verdict(model: Any) -> Verdict:
    """Run the checks. They repeat their result, and leave the user's random state alone."""
    if not epochs_trained(model):
        raise RuntimeError("The model has no fit to check. Call train first.")
    require_same_data(model)
    device = model.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device.index or 0], device_type=device.type):
        torch.default_generator.manual_seed(0)
        if device.type != "cpu":
            getattr(torch, device.type).manual_seed(0)
        return _verdict(model)
