"""cell2location's three model classes."""

import os
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from cell2location.models import Cell2location, Cell2location_WTA, RegressionModel
from scvi import REGISTRY_KEYS

from .._all_models.counts import check_counts, row_totals
from .base import Cell2locationBase, finish_class
from .pyro_models import StockLocationModel, StockReferenceModel, StockWTAModel, class_to_build
from .validation import check_signatures, checked_cells
from .verdict.mapping import Verdict, verdict


class Cell2locationMPS(Cell2locationBase, Cell2location):
    """``cell2location.models.Cell2location`` for Apple GPUs, with the same arguments, results and files.

    Args:
        adata: Raw counts of shape (spots, genes), registered with ``setup_anndata``.
        cell_state_df: Each cell type's mean counts, of shape (genes, cell types), with the genes in ``adata``'s order.
        model_class: A Pyro model to use in place of the default one.
        detection_mean_per_sample: Whether each batch gets its own prior on the detection sensitivity.
        detection_mean_correction: A factor on that prior's mean.
        **model_kwargs: Upstream's priors and options, such as ``N_cells_per_location`` and ``detection_alpha``.
            The former may also have a number for each spot, such as its count of nuclei. A zero then counts as 0.1.

    Raises:
        ValueError: If the counts are not raw, the genes do not line up, or a prior is not positive.
    """

    _upstream = Cell2location

    def __init__(
        self,
        adata: AnnData,
        cell_state_df: pd.DataFrame,
        model_class: type | None = None,
        detection_mean_per_sample: bool = False,
        detection_mean_correction: float = 1.0,
        **model_kwargs: Any,
    ) -> None:
        cells = model_kwargs.get("N_cells_per_location", 1)
        if model_class is None and np.size(cells) > 1:
            # This attribute is saved. Upstream's argument gets the mean, so that stock can load the file.
            self.cells_by_location_ = checked_cells(cells, adata.obs_names, "N_cells_per_location")
            model_kwargs["N_cells_per_location"] = float(self.cells_by_location_.mean(dtype=float))
        averaged_by = REGISTRY_KEYS.BATCH_KEY if detection_mean_per_sample else None
        with self._construction(adata, model_class, model_kwargs, averaged_by):
            check_signatures(cell_state_df, adata.var_names)
            Cell2location.__init__(
                self,
                adata,
                cell_state_df,
                class_to_build(model_class, StockLocationModel),
                detection_mean_per_sample,
                detection_mean_correction,
                **model_kwargs,
            )
        self._use_cells_by_location()

    def train(
        self,
        max_epochs: int | None = 30000,
        batch_size: int | None = None,
        train_size: float = 1,
        lr: float = 0.002,
        num_particles: int = 1,
        scale_elbo: float | None = 1.0,
        *,
        fast: bool = False,
        fused: bool = True,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 300,
        **kwargs: Any,
    ) -> None:
        """Fit the cell abundances, by default on ``mps``, else on ``cuda``, else on the CPU.

        Args:
            max_epochs: The number of passes over the spots.
            batch_size: The number of spots in a step. None takes all of them.
            train_size: The share of the spots to train on. The others keep their starting values.
            lr: Adam's learning rate.
            num_particles: The number of draws in each estimate of the ELBO.
            scale_elbo: A factor on the loss. None means one over the number of counts.
            fast: Whether to fit the same model with a faster optimiser, which stops once the loss has levelled off.
                It has its own learning rate. With ``max_epochs`` at its default, it takes at most 3,000 epochs.
            fused: Whether to take the fused step wherever it covers the run. False always trains through Pyro.
            checkpoint_dir: A folder for a checkpoint, which is an ordinary saved model. If it holds one already,
                training goes on from there, and ``max_epochs`` is the total.
            checkpoint_seconds: The least time between two checkpoints.
            **kwargs: Upstream's other options, such as ``accelerator``, ``device``, ``callbacks`` and ``plan_kwargs``.
                With ``strategy="ddp"`` or under torchrun, several processes train this one model.

        Raises:
            FloatingPointError: If the loss stops being finite. The model keeps its last good parameters.
            MemoryError: If a step cannot fit on the device. The message names a ``batch_size`` that would.
            ValueError: If ``checkpoint_dir`` holds anything but a checkpoint of this model and data, or if the fused
                step does not cover a run that is fast or has several processes.
        """
        kwargs.update(max_epochs=max_epochs, batch_size=batch_size, train_size=train_size, lr=lr)
        kwargs.update(num_particles=num_particles, scale_elbo=scale_elbo)
        self._train(kwargs, fused, fast, checkpoint_dir, checkpoint_seconds)

    def check_fit(self) -> Verdict:
        """Check whether the mapping can be trusted.

        Returns:
            The verdict, which prints as a line for each check. Its ``checks`` are named ``converged``, ``signatures``,
            ``unexplained``, ``depth`` and ``scale``, and each has ``ok`` and a ``text`` that says what to do. If
            ``unexplained`` fails, ``unexplained_genes`` names the genes, and ``excess`` has their counts over the
            fit's at each location.

        Raises:
            RuntimeError: If the model has not been trained.
        """
        return verdict(self)


class RegressionModelMPS(Cell2locationBase, RegressionModel):
    """``cell2location.models.RegressionModel`` for Apple GPUs, with the same arguments, results and files.

    Args:
        adata: Raw counts of shape (cells, genes), registered with ``setup_anndata`` and a ``labels_key``.
        model_class: A Pyro model to use in place of the default one.
        use_average_as_initial: Whether each signature starts from the mean counts of its cells.
        **model_kwargs: Upstream's priors and options.

    Raises:
        ValueError: If the counts are not raw, a gene's name occurs twice, a prior is not positive, or a label has no
            cell.
    """

    _upstream = RegressionModel

    def __init__(
        self,
        adata: AnnData,
        model_class: type | None = None,
        use_average_as_initial: bool = True,
        **model_kwargs: Any,
    ) -> None:
        averaged_by = REGISTRY_KEYS.LABELS_KEY if use_average_as_initial else None
        with self._construction(adata, model_class, model_kwargs, averaged_by):
            model = class_to_build(model_class, StockReferenceModel)
            RegressionModel.__init__(self, adata, model, use_average_as_initial, **model_kwargs)

    def _compute_cluster_averages(self, key: str = REGISTRY_KEYS.LABELS_KEY) -> pd.DataFrame:
        """Return the averages in the order of the categories, which the signatures have. Upstream sorts them."""
        categories = self.adata_manager.get_state_registry(key).categorical_mapping
        return super()._compute_cluster_averages(key).reindex(columns=categories, fill_value=0.0)

    def train(
        self,
        max_epochs: int | None = None,
        batch_size: int | None = 2500,
        train_size: float = 1,
        lr: float = 0.002,
        *,
        fast: bool = False,
        fused: bool = True,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 300,
        **kwargs: Any,
    ) -> None:
        """Fit the signatures, by default on ``mps``, else on ``cuda``, else on the CPU.

        Args:
            max_epochs: The number of passes over the cells. None lets scvi-tools choose by the number of cells.
            batch_size: The number of cells in a step. None takes all of them.
            train_size: The share of the cells to train on.
            lr: Adam's learning rate.
            fast: Whether to fit the same model with a faster optimiser, which stops once the loss has levelled off.
                It has its own learning rate. It goes far nearer the optimum than the default does, and the
                signatures there can be further from the cells' averages.
            fused: Whether to take the fused step wherever it covers the run. False always trains through Pyro.
            checkpoint_dir: A folder for a checkpoint, which is an ordinary saved model. If it holds one already,
                training goes on from there, and ``max_epochs`` is the total.
            checkpoint_seconds: The least time between two checkpoints.
            **kwargs: Upstream's other options, such as ``accelerator``, ``device``, ``callbacks`` and ``plan_kwargs``.
                With ``strategy="ddp"`` or under torchrun, several processes train this one model.

        Raises:
            FloatingPointError: If the loss stops being finite. The model keeps its last good parameters.
            MemoryError: If a step cannot fit on the device. The message names a ``batch_size`` that would.
            ValueError: If ``checkpoint_dir`` holds anything but a checkpoint of this model and data, or if the fused
                step does not cover a run that is fast or has several processes.
        """
        kwargs.update(max_epochs=max_epochs, batch_size=batch_size, train_size=train_size, lr=lr)
        self._train(kwargs, fused, fast, checkpoint_dir, checkpoint_seconds)


class Cell2locationWTAMPS(Cell2locationBase, Cell2location_WTA):
    """``cell2location.models.Cell2location_WTA``, for GeoMx data, with the same arguments, results and files.

    On a GPU, Pyro's step is traced and fused.

    Args:
        adata: Raw counts of shape (regions, genes), registered with ``setup_anndata``, a ``nuclei_key`` and a
            ``neg_probes_key``.
        cell_state_df: Each cell type's mean counts, of shape (genes, cell types), with the genes in ``adata``'s order.
        model_class: A Pyro model to use in place of the default one.
        detection_mean_per_sample: Whether each batch gets its own prior on the detection sensitivity.
        detection_mean_correction: A factor on that prior's mean.
        **model_kwargs: Upstream's priors and options, such as ``detection_alpha``.

    Raises:
        ValueError: If the counts are not raw, the genes do not line up, or a prior or a region's number of nuclei is
            not positive.
    """

    _upstream = Cell2location_WTA
    _has_fused_step = False

    def __init__(
        self,
        adata: AnnData,
        cell_state_df: pd.DataFrame,
        model_class: type | None = None,
        detection_mean_per_sample: bool = False,
        detection_mean_correction: float = 1.0,
        **model_kwargs: Any,
    ) -> None:
        averaged_by = REGISTRY_KEYS.BATCH_KEY if detection_mean_per_sample else None
        with self._construction(adata, model_class, model_kwargs, averaged_by):
            check_signatures(cell_state_df, adata.var_names)
            Cell2location_WTA.__init__(
                self,
                adata,
                cell_state_df,
                class_to_build(model_class, StockWTAModel),
                detection_mean_per_sample,
                detection_mean_correction,
                **model_kwargs,
            )
        if model_class is None:
            read = self.adata_manager.get_from_registry
            advice = "Give the probes' raw counts as neg_probes_key."
            check_counts(np.asarray(read("neg_probes")), "The negative probes", may_be_zero=True, advice=advice)
            if not (read("nuclei") > 0).all() or not row_totals(read(REGISTRY_KEYS.X_KEY)).all():
                raise ValueError("Each region must have nuclei and counts. Drop the regions that lack either.")

    def train(
        self,
        max_epochs: int | None = 30000,
        batch_size: int | None = None,
        train_size: float = 1,
        lr: float = 0.002,
        num_particles: int = 1,
        scale_elbo: float | None = 1.0,
        *,
        fused: bool = True,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 300,
        **kwargs: Any,
    ) -> None:
        """Fit the cell abundances. The arguments and errors are those of ``Cell2locationMPS.train``."""
        if scale_elbo is None:
            # Upstream looks the number of genes up under a name that scvi-tools does not have.
            scale_elbo = 1 / (self.adata.n_obs * self.adata.n_vars)
        kwargs.update(max_epochs=max_epochs, batch_size=batch_size, train_size=train_size, lr=lr)
        kwargs.update(num_particles=num_particles, scale_elbo=scale_elbo)
        self._train(kwargs, fused, False, checkpoint_dir, checkpoint_seconds)


MODEL_CLASSES = (Cell2locationMPS, RegressionModelMPS, Cell2locationWTAMPS)
for _class in MODEL_CLASSES:
    finish_class(_class)
