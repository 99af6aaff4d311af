"""Train the two models, with the tutorial's settings."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyro
from anndata import AnnData
from lightning.pytorch import Trainer
from tqdm import tqdm

from mps_ops.runtime import empty_cache
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS, ThrottledProgressBar

from .._shared.run import Run
from . import results, signature_files
from .data import EXPECTED_CELLS, Reference

Model = Cell2locationMPS | RegressionModelMPS


class Settings(NamedTuple):
    """The settings of the gene filter and of both models. The defaults are the tutorial's."""

    reference_epochs: int = 250
    epochs: int = 30_000
    learning_rate: float = 0.002
    detection_alpha: float = 20
    batch_size: int | None = None
    # The fast optimiser serves only the mapping. The tutorial's signatures are those of a regression that stops early.
    fast: bool = False
    # One epoch of a large reference stands for up to this many, at a learning rate that is as many times higher.
    reference_pace: int = 1
    gene_min_cells: int = 5
    gene_min_share: float = 0.03
    gene_min_mean: float = 1.12
    min_counts: int = 1


QUICK = Settings(reference_epochs=60, epochs=300, learning_rate=0.04)
# At this pace, the signatures differ from the tutorial's about twice as much as those of two seeds do.
FAST_REFERENCE_PACE = 5
_CELLS_PER_STEP = 2500
# The pace leaves at least this many steps for each of the epochs that it stands for.
_FEWEST_STEPS = 6


class _EpochBar(ThrottledProgressBar):
    """Shows the epochs and the latest loss in the run's own progress bar, once the outdated results are set aside."""

    def __init__(self, run: Run, name: str) -> None:
        super().__init__()
        self._run, self._name = run, name

    def on_train_start(self, trainer: Trainer, pl_module: object) -> None:
        # Lightning does not get here if a resumed model has no epoch left.
        results.set_aside_outdated(self._run, self._name)
        super().on_train_start(trainer, pl_module)

    def init_train_tqdm(self, trainer: Trainer) -> tqdm:
        return self._run.progress(description="Training", total=trainer.max_epochs, unit="epoch")

    def get_metrics(self, trainer: Trainer, pl_module: object) -> dict[str, float]:
        loss = trainer.progress_bar_metrics.get("elbo_train")
        return {} if loss is None else {"loss": loss}


def _where(run: Run) -> dict[str, Any]:
    return {"accelerator": run.device.type, "device": [run.device.index] if run.device.index else "auto"}


def fit(run: Run, model: Model, name: str, epochs: int, **options: Any) -> None:
    """Train and save a model, and plot its loss."""
    options |= _where(run) | {"callbacks": [_EpochBar(run, name)], "simple_progress_bar": False}
    for folder in (f"{name}_model", f"{name}_model_stopped"):
        run.refuse_to_replace_input(f"{folder}/model.pt")
    try:
        model.train(max_epochs=epochs, **options)
    except (FloatingPointError, KeyboardInterrupt, SystemExit):
        model.save(run.out / f"{name}_model_stopped", overwrite=True)
        print(f"The model as far as it got is in {run.out / f'{name}_model_stopped'}")
        raise
    model.save(run.out / f"{name}_model", overwrite=True)
    with run.figures(f"{name}_loss"):
        model.plot_history(len(model.history["elbo_train"]) // 30)


def export(run: Run, model: Model) -> AnnData:
    """Return the model's data with the posterior's exact summaries added."""
    with warnings.catch_warnings():
        # The tables keep the cell types' own names.
        warnings.filterwarnings("ignore", "In the export, ")
        adata = model.export_posterior(model.adata, {"exact": True, **_where(run)})
    # anndata would inspect each name of a list, which takes seconds on a large slide.
    adata.uns["mod"]["obs_names"] = adata.obs_names.to_numpy(object)
    # The posterior is on the host now. On a Mac, the device's copy would take the same memory again.
    empty_cache(run.device)
    return adata


def estimate_signatures(run: Run, reference: Reference, settings: Settings) -> pd.DataFrame:
    """Fit the regression model, and return the signatures, of shape (genes, cell types)."""
    cells, columns = reference
    RegressionModelMPS.setup_anndata(
        cells,
        batch_key=columns.batch,
        labels_key=columns.labels,
        categorical_covariate_keys=list(columns.covariates) or None,
    )
    model = RegressionModelMPS(cells)
    pace = min(settings.reference_pace, max(1, math.ceil(cells.n_obs / _CELLS_PER_STEP) // _FEWEST_STEPS))
    # Adam follows the same path in fewer steps if the memory of its second moment shrinks as its rate grows.
    adam = pyro.optim.Adam({"lr": pace * settings.learning_rate, "betas": (0.9, 0.999**pace)})
    options = {"batch_size": _CELLS_PER_STEP, "checkpoint_dir": run.out / results.STATE / "reference"}
    fit(run, model, "reference", math.ceil(settings.reference_epochs / pace), plan_kwargs={"optim": adam}, **options)
    if cells.n_obs <= _CELLS_PER_STEP * _FEWEST_STEPS:
        print(
            "With so few cells the loss may still be falling. That is fine: signatures should stay near the averages."
        )
    signatures = export(run, model).varm["means_per_cluster_mu_fg"].set_axis(model.factor_names_, axis=1)
    signature_files.write(run, signatures)
    results.write_h5ad(run, "reference.h5ad", cells)
    with run.figures("reference_reconstruction", "reference_signatures"):
        model.plot_QC()
    # These two registries of scvi-tools would keep the reference in memory until the process ends.
    RegressionModelMPS._setup_adata_manager_store.pop(cells.uns["_scvi_uuid"])
    RegressionModelMPS._per_instance_manager_store.pop(model.id)
    return signatures


def map_cell_types(
    run: Run, spatial: AnnData, sample: str, signatures: pd.DataFrame, settings: Settings, checkpoint: Path
) -> Cell2locationMPS:
    """Fit the mapping model to the slides that the column ``sample`` names. The signatures have ``spatial``'s genes."""
    Cell2locationMPS.setup_anndata(spatial, batch_key=sample)
    cells = spatial.obs[EXPECTED_CELLS].to_numpy()
    model = Cell2locationMPS(
        spatial,
        signatures,
        N_cells_per_location=float(cells[0]) if (cells == cells[0]).all() else cells,
        detection_alpha=settings.detection_alpha,
    )
    options: dict[str, Any] = {"fast": True} if settings.fast else {"lr": settings.learning_rate}
    fit(run, model, "mapping", settings.epochs, batch_size=settings.batch_size, checkpoint_dir=checkpoint, **options)
    return model
