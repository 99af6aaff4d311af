"""The files that the recipe writes, and how cell types are named in them."""

from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from mps_ports.scvi import read_saved_model, storable_names, unused_name

from .._shared import tables
from .._shared.checkpoints import Checkpoints
from .._shared.old_checkpoints import lacks_slide_settings
from .._shared.run import Run
from .signature_files import NAME as SIGNATURES

# The file that describes a run to ``--resume``, and the folder with each model's checkpoint.
SETTINGS, STATE = "resume_settings.pt", "resume_state"
_MAPS = ("abundance", "true_abundance", "spatial_qc", "dominant_type", "regions", "colocation", "unexplained")
# What is made from each model, by the model's name.
_RESULTS = {
    "reference": (
        *("reference_model", "reference_model_stopped", SIGNATURES, "reference.h5ad"),
        *("reference_loss.png", "reference_reconstruction.png", "reference_signatures.png"),
    ),
    "mapping": (
        *("mapping_model", "mapping_model_stopped", "spatial.h5ad", "report.html"),
        *("mapping_loss.png", "mapping_reconstruction.png", "abundance.csv", "proportions.csv"),
        *("regions.csv", "region_cell_types.*", "colocation.csv", "colocation_cell_types.*", "expression_by_cell_type"),
        *(f"{name}{slide}.png" for name in _MAPS for slide in ("", "_[0-9]*")),
    ),
}
OUTPUTS = (SETTINGS, STATE, "gene_filter.png", *_RESULTS["reference"], *_RESULTS["mapping"])
_DIGITS = 5


def checkpoints_of(run: Run, folder: Path | None, *, resume: bool) -> Checkpoints:
    """Return the run's checkpoints. With a checkpoint in the user's ``folder``, the results so far stay in place."""
    if folder is not None:
        run.lock(folder, "--checkpoint")
    if folder is not None and (folder / "model.pt").exists():
        if lacks_slide_settings(run.out / SIGNATURES, run.out / SETTINGS):
            Checkpoints(run, SETTINGS, resume=False).save({})
        resume = (run.out / SETTINGS).exists()
    # A resumed run may only add a last step, so saving its settings outdates nothing.
    return Checkpoints(run, SETTINGS, OUTPUTS, resume=resume, kept=OUTPUTS)


def set_aside_outdated(run: Run, model_name: str) -> None:
    """Move away what was made from the ``"reference"`` or ``"mapping"`` model, which is about to train further."""
    run.folder.set_aside_outdated(_RESULTS[model_name])


class MappingCheckpoint(NamedTuple):
    """What a checkpoint of the mapping began with. The signatures have shape (genes, cell types)."""

    signatures: pd.DataFrame
    locations: int
    is_fast: bool


def mapping_folder(run: Run, folder: Path | None) -> Path:
    """Return where the mapping's checkpoint lies: in the user's ``folder``, or else among the results."""
    return folder or run.out / STATE / "mapping"


def mapping_checkpoint(folder: Path) -> MappingCheckpoint | None:
    """Describe the checkpoint in this folder, or return None if there is none."""
    if not (path := folder / "model.pt").exists():
        return None
    try:
        saved = read_saved_model(path)["attr_dict"]
        state = saved["checkpoint_"]
        return MappingCheckpoint(saved["cell_state_df_"], len(state["split"][0]), "schedule" in state)
    except Exception as error:  # A damaged file can fail in the zip reader, in pickle or in torch.
        raise ValueError(f"Cannot resume: {path} is damaged, or is not a checkpoint of the mapping.") from error


class EarlierRun(NamedTuple):
    """Whether the run to resume has begun its mapping, and whether it is a fast one. None means that it is new."""

    has_mapping: bool
    is_fast: bool | None


def earlier_run(run: Run, checkpoints: Checkpoints, folder: Path | None) -> EarlierRun:
    """Describe the run that this one resumes. A checkpoint in the user's ``folder`` resumes without ``--resume``."""
    if (folder or checkpoints.resume) and (mapping := mapping_checkpoint(mapping_folder(run, folder))):
        return EarlierRun(True, mapping.is_fast)
    return EarlierRun(False, (checkpoints.load() or {}).get("--fast"))


def write_h5ad(run: Run, name: str, adata: AnnData) -> None:
    """Write ``adata`` among the results. Each cell type is a column in its tables, which are renamed in place."""
    for table in (adata.obs, adata.var, *adata.obsm.values(), *adata.varm.values()):
        if isinstance(table, pd.DataFrame):
            table.columns = storable_names(table.columns)
            if table.index.name in table.columns:
                table.index.name = None
    with run.file(name) as path, anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(path)


def _rounded(values: np.ndarray) -> np.ndarray:
    """Round to a few significant digits, which shortens a file without turning a small value into zero."""
    scale = 10.0 ** (_DIGITS - 1 - np.floor(np.log10(np.maximum(np.abs(values.astype(float)), 1e-30))))
    return (np.rint(values * scale) / scale).astype("float32")


def write_table(run: Run, name: str, labels: pd.DataFrame, values: pd.DataFrame) -> None:
    """Write a CSV file of labels and of values that are rounded to a few digits.

    Args:
        run: The run.
        name: The file's name.
        labels: The first columns, which say what each row is. One that shares a name with a later one is numbered.
        values: The other columns, with numbers.
    """
    columns = {unused_name(title, values.columns): column.array for title, column in labels.items()}
    columns |= {title: _rounded(column.to_numpy()) for title, column in values.items()}
    tables.write_table(run, name, pd.DataFrame(columns, copy=False))
