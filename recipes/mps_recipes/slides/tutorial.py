"""The steps of cell2location's lymph node tutorial."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scvi

from mps_ports.scvi import Cell2locationMPS, counts_digest, row_totals

# isort: split
from cell2location.utils.filtering import filter_genes

from .._shared.checkpoints import Checkpoints, require_same
from .._shared.digest import CONTENT, digest
from .._shared.old_checkpoints import min_counts_to_resume
from .._shared.run import Run
from . import genes, locations, results, signature_files, spatial_file, tissue, training, web_page
from .data import EXPECTED_CELLS, Inputs, Reference
from .report import SUMMARY_NAMES, Report, shares
from .subsets import subset
from .training import Settings

# The plot of the reconstruction takes about 55 bytes for each count, zeros included.
_COUNTS_TO_PLOT = 2_000_000
_PACE = "pace of the regression"


class Wanted(NamedTuple):
    """What to report, under the command's names. None of it changes the training, so a resumed run may differ in it."""

    summary: str = "q05"
    regions: int | None = None
    colocation: int | None = None
    expression: tuple[str, ...] = ()


def _checked(wanted: Wanted, inputs: Inputs) -> Wanted:
    """Refuse a last step that could not work, and spell out ``--expression all``."""
    cell_types = inputs.cell_types
    if wanted.expression == ("all",) and "all" not in cell_types:
        wanted = wanted._replace(expression=tuple(cell_types))
    if unknown := [name for name in wanted.expression if name not in cell_types]:
        raise ValueError(f"--expression: there is no cell type {unknown[0]!r}. Give all, or: {', '.join(cell_types)}.")
    if (wanted.colocation or 0) > len(cell_types):
        raise ValueError(f"--colocation cannot find more groups than the {len(cell_types)} cell types.")
    if max(wanted.regions or 0, wanted.colocation or 0) > inputs.spatial.n_obs:
        raise ValueError(f"--regions and --colocation cannot be above the {inputs.spatial.n_obs} locations.")
    return wanted._replace(expression=tuple(dict.fromkeys(wanted.expression)))


def _start_or_resume(run: Run, inputs: Inputs, settings: Settings, checkpoints: Checkpoints, mapping: Path) -> Settings:
    """Set an earlier run aside, or check that this one can resume it. ``mapping`` is the checkpoint's folder.

    Returns:
        The settings, with the regression's pace as the run began.
    """
    # Each model's checkpoint also checks its data and priors, but its errors do not name the command's options.
    fixed: dict[str, object] = {"--seed": run.seed, "--quick": run.quick, "list of cell types": inputs.cell_types}
    if isinstance(inputs.reference, Reference):
        cells, columns = inputs.reference
        fixed["choice of the reference's columns"] = tuple(columns)
        fixed["reference (cells, genes, counts)"] = (*cells.shape, float(cells.X.sum()))
        fixed["gene filter"] = (settings.gene_min_cells, settings.gene_min_share, settings.gene_min_mean)
        categories = cells.obs[list(filter(None, (columns.labels, columns.batch, *columns.covariates)))]
        hashes = (pd.util.hash_pandas_object(names, index=False).to_numpy() for names in (cells.var_names, categories))
        fixed[CONTENT] = counts_digest(cells.X), digest(hashes)
    spatial = inputs.spatial
    mapping_settings = {
        "--reference-epochs": settings.reference_epochs,
        "--fast": settings.fast,
        "--detection-alpha": settings.detection_alpha,
        "--min-counts": settings.min_counts,
        "set of slides (slides, locations, genes)": (len(inputs.slides), *spatial.shape),
        "mean of the expected cells": round(float(spatial.obs[EXPECTED_CELLS].mean()), 6),
    }
    if earlier := checkpoints.load():
        require_same(earlier, fixed | mapping_settings if (mapping / "model.pt").exists() else fixed)
        settings = settings._replace(reference_pace=earlier.get(_PACE, 1))
    checkpoints.save(fixed | mapping_settings | {_PACE: settings.reference_pace})
    return settings


def select_genes(run: Run, inputs: Inputs, settings: Settings) -> None:
    """Keep the reference's genes that pass the tutorial's filter, and the locations with counts of those."""
    if isinstance(inputs.reference, Reference):
        cells = inputs.reference.cells
        with run.figures("gene_filter"), np.errstate(divide="ignore", invalid="ignore"):
            selected = filter_genes(cells, settings.gene_min_cells, settings.gene_min_share, settings.gene_min_mean)
        inputs.reference = inputs.reference._replace(cells=subset(cells, genes=cells.var_names.get_indexer(selected)))
        print(f"{len(selected):,} of the reference's {cells.n_vars:,} genes pass the filter.")
    else:
        selected = inputs.reference.index
    shared = genes.shared(inputs.spatial.var_names, selected)
    inputs.spatial = subset(inputs.spatial, genes=inputs.spatial.var_names.get_indexer(shared))
    inputs.spatial = locations.with_enough_counts(inputs.spatial, inputs.sample, settings.min_counts)
    print(f"The mapping uses {inputs.spatial.n_vars:,} genes at {inputs.spatial.n_obs:,} locations.")


def _signatures(
    run: Run, inputs: Inputs, settings: Settings, resumed: results.MappingCheckpoint | None
) -> pd.DataFrame:
    """Return the signatures of the slides' genes. A resumed mapping keeps exactly those of its checkpoint."""
    shared, given = inputs.spatial.var_names, inputs.reference
    if resumed:
        signatures = resumed.signatures
        is_same = set(signatures.index) == set(shared) and signatures.columns.tolist() == inputs.cell_types
        if is_same and isinstance(given, pd.DataFrame):
            # A spreadsheet may have rounded the file since.
            is_same = np.allclose(given.loc[signatures.index], signatures, 1e-3, 1e-6)
        if not is_same:
            raise ValueError("Cannot resume: the mapping's checkpoint has other genes or signatures.")
        print("They are those of the mapping's checkpoint.")
        inputs.spatial = subset(inputs.spatial, genes=shared.get_indexer(signatures.index))
    elif isinstance(given, Reference):
        return training.estimate_signatures(run, given, settings).loc[shared]
    else:
        print("They are those of --signatures.")
        signatures = given.loc[shared]
    if not (run.out / signature_files.NAME).exists():
        signature_files.write(run, given if isinstance(given, pd.DataFrame) else signatures)
    return signatures


def _abundance(model: Cell2locationMPS, summary: str) -> pd.DataFrame:
    """Return one summary of the abundances, such as "means" or "q05", of shape (locations, cell types)."""
    values = model.samples[f"post_sample_{summary}"]["w_sf"]
    return pd.DataFrame(values, model.adata.obs_names, list(model.factor_names_))


def plot_slides(run: Run, report: Report, model: Cell2locationMPS, abundance: pd.DataFrame) -> None:
    """Draw each slide's maps of the abundances and of the quality measures."""
    spatial = model.adata
    quality = {
        "Total RNA counts": row_totals(spatial.X),
        "Total cell abundance": _abundance(model, "means").sum(axis=1),
        "RNA detection sensitivity": model.samples["post_sample_q05"]["detection_y_s"].ravel(),
    }
    units = ["Counts", f"Cells ({SUMMARY_NAMES['means']})", f"Sensitivity ({SUMMARY_NAMES['q05']})"]
    report.cell_panels("abundance", abundance)
    report.dominant_types(abundance)
    report.panels("spatial_qc", pd.DataFrame(quality, spatial.obs_names), units)
    if (truth := _truth(model)) is not None:
        report.panels("true_abundance", truth, ["Cells (true)"] * truth.shape[1])
    with run.figures("mapping_reconstruction"):
        model.plot_QC(use_n_obs=min(1000, _COUNTS_TO_PLOT // spatial.n_vars + 1))


def check_result(
    run: Run, report: Report, model: Cell2locationMPS, abundance: pd.DataFrame, sample: str
) -> dict[str, dict[str, Any]]:
    """Print the verdict, write it with the maps to ``report.html``, and return it for ``metrics.json``."""
    verdict = model.check_fit()
    if verdict.excess is not None:
        report.panels("unexplained", verdict.excess.to_frame("Genes above the fit"), ["Counts over the fit's"])
    by_slide = abundance.groupby(model.adata.obs[sample], observed=True)
    web_page.write(run, verdict.checks, by_slide.mean(), by_slide.size(), report)
    print(verdict)
    print(web_page.headline(verdict.checks))
    if run.quick:
        print("--quick is only a trial. It trains briefly, so its fit may not have converged.")
    return {name: check._asdict() for name, check in verdict.checks.items()}


def _truth(model: Cell2locationMPS) -> pd.DataFrame | None:
    """Return the true abundances, if the slide is a generated one and was mapped with its own cell types."""
    truth, cell_types = model.adata.obsm.get(tissue.TRUTH), list(model.factor_names_)
    return truth[cell_types] if isinstance(truth, pd.DataFrame) and set(cell_types) <= set(truth) else None


def _totals(model: Cell2locationMPS, sample: str) -> pd.DataFrame:
    """Return each slide's average number of cells at a location: the prior, and the sum of each summary."""
    obs = model.adata.obs
    totals = {"prior": obs[EXPECTED_CELLS]} | {name: _abundance(model, name).sum(axis=1) for name in SUMMARY_NAMES}
    return pd.DataFrame(totals, dtype=float).groupby(obs[sample], observed=True).mean()


def _metrics(model: Cell2locationMPS) -> dict[str, Any]:
    spatial, abundance = model.adata, _abundance(model, "means")
    metrics = {
        "locations": spatial.n_obs,
        "genes": spatial.n_vars,
        "epochs_trained": len(model.history["elbo_train"]),
        "final_loss": float(model.history["elbo_train"].iloc[-1, 0]),
        "mean_abundance": abundance.mean().astype(float).round(3).to_dict(),
    }
    if (truth := _truth(model)) is not None:
        metrics["correlation_with_truth"] = abundance.corrwith(truth).round(4).to_dict()
    return metrics


def main(
    run: Run, inputs: Inputs, settings: Settings, wanted: Wanted, checkpoints: Checkpoints, checkpoint: Path | None
) -> None:
    """Run the tutorial's steps, and write their results.

    Args:
        run: The run.
        inputs: The checked data, which the steps use up.
        settings: The settings of both models.
        wanted: What to report.
        checkpoints: What sets an earlier run aside, or resumes it.
        checkpoint: The user's folder for the mapping's checkpoint. None means one among the results.
    """
    checkpoint, wanted = results.mapping_folder(run, checkpoint), _checked(wanted, inputs)
    settings = _start_or_resume(run, inputs, settings, checkpoints, checkpoint)
    if resumed := results.mapping_checkpoint(checkpoint):
        min_counts = min_counts_to_resume(settings.min_counts, resumed.locations, inputs.spatial.n_obs)
        settings = settings._replace(min_counts=min_counts)
    scvi.settings.seed = run.seed
    with run.step("Select genes"):
        select_genes(run, inputs, settings)
    with run.step("Estimate the signatures"):
        inputs.reference = signatures = _signatures(run, inputs, settings, resumed)
        # The regression model and its data form a reference cycle, which only the garbage collector frees.
        gc.collect()
    with run.step("Map the cell types"):
        model = training.map_cell_types(run, inputs.spatial, inputs.sample, signatures, settings, checkpoint)
    with run.step("Summarise the posterior"):
        training.export(run, model)
        abundance, totals = _abundance(model, wanted.summary), _totals(model, inputs.sample)
        for name, total in totals.iterrows():
            print(
                f"{name}: at a location, the prior is {total['prior']:.3g} cells, the fitted means sum to "
                f"{total['means']:.3g}, and the 5% quantiles to {total['q05']:.3g}."
            )
    # Arrow turns numbers into text without the GIL, so the tables are written while the other files are.
    with run.step("Write the tables and maps"), ThreadPoolExecutor(1) as pool:
        report = Report(run, model.adata, inputs.sample, inputs.slides, wanted.summary)
        written = pool.map(report.table, ["abundance", "proportions"], [abundance, shares(abundance)])
        spatial_file.write(run, model.adata, _abundance(model, "q05"), inputs.sources)
        plot_slides(run, report, model, abundance)
        list(written)
    if wanted.regions:
        with run.step("Find regions"):
            report.regions(abundance, wanted.regions)
    if wanted.colocation:
        with run.step("Find cell types that occur together"):
            report.colocation(abundance, wanted.colocation)
    if wanted.expression:
        with run.step("Split the expression among the cell types"):
            columns = [abundance.columns.get_loc(name) for name in wanted.expression]
            samples = model.samples[f"post_sample_{wanted.summary}"]
            matrices = model.module.model.expression_of_cell_types(samples, model.adata_manager, columns)
            report.expression(wanted.expression, matrices)
    with run.step("Check the result"):
        checks = check_result(run, report, model, abundance, inputs.sample)
    cells = round(float(model.adata.obs[EXPECTED_CELLS].mean()), 6)
    used = settings._asdict() | {"cells_per_location": cells, "summary": wanted.summary}
    metrics = _metrics(model) | {"total_abundance": totals.round(4).to_dict("index"), "checks": checks}
    run.finish(["cell2location", "scvi-tools", "pyro-ppl"], settings=used, slides=list(inputs.slides), **metrics)
