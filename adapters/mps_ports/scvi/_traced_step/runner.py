"""Decide whether a run of any model takes the traced step."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from scvi import REGISTRY_KEYS
from scvi.dataloaders import DataSplitter, SemiSupervisedDataSplitter
from scvi.train import LowLevelPyroTrainingPlan, PyroTrainingPlan, TrainRunner

from mps_ops.runtime import kernels_enabled

from ..._core.fallback import report_fallback, require_covered
from ..._core.guard import require_stock
from .._training.callbacks import overrides
from .._training.rows import check_loader_options
from .._training.runner import StepRunner
from . import step
from .checked import require_no_hooks
from .data import misfits
from .pyro_step import TracedPyroStep

# The traced step does the work of these methods of Lightning's.
_OPTIMISER_METHODS = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
_TRANSFER_METHODS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def traced_step(plan: Any, splitter: Any, trainer: Any, work: str) -> step.TracedStep:
    """Return the traced step for a run, or raise ``NotCovered`` if its settings rule that out."""
    require_covered(kernels_enabled(), "MPS_PORTS_KERNELS=0 has turned the kernels off")
    require_covered(trainer.world_size == 1, "it runs in several processes")
    require_covered(trainer.accumulate_grad_batches == 1, "it accumulates gradients")
    for callback in trainer.callbacks:
        # These begin to accumulate gradients during the run.
        accumulates = isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging)
        require_covered(not accumulates, f"it has the callback {type(callback).__name__}")

    splitters = DataSplitter, SemiSupervisedDataSplitter
    is_usual = isinstance(splitter, splitters) and type(splitter).__module__.startswith("scvi.")
    require_covered(is_usual and splitter.adata_manager is not None, "it has a data module of its own")
    check_loader_options(splitter)

    require_no_hooks(plan)
    require_covered(not hasattr(plan.module, "_orig_mod"), "it was given compile=True")
    require_covered(not getattr(plan, "on_step", False) and getattr(plan, "on_epoch", True), "it logs each step")
    is_pyros = isinstance(plan, LowLevelPyroTrainingPlan)
    own = overrides(plan, LightningModule, (*_TRANSFER_METHODS, *(() if is_pyros else _OPTIMISER_METHODS)))
    require_covered(not own, f"its training plan has its own {', '.join(own)}")
    if is_pyros:
        require_stock(plan, [PyroTrainingPlan], ["training_step", "on_train_epoch_end"])
        return TracedPyroStep(plan, splitter, work)
    require_covered(not {"training_step", "validation_step"} & vars(plan).keys(), "its plan's step has been replaced")
    return step.TracedStep(plan, splitter, work)


def is_long_enough(splitter: Any, trainer: Any) -> bool:
    """Return whether a run may have so many steps that compiling one pays."""
    if not (manager := getattr(splitter, "adata_manager", None)):
        return True
    rows = manager.adata.n_obs
    batch_size = getattr(splitter, "batch_size", None) or getattr(splitter, "data_loader_kwargs", {}).get("batch_size")
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    return epochs * math.ceil(rows / (batch_size or rows)) >= step.MIN_STEPS


class TracedRunner(StepRunner):
    """Takes the traced step on a GPU. On the CPU it only makes some errors clearer."""

    def __call__(self) -> None:
        self.work = f"Training {type(self.model).__name__}"
        manager = getattr(self.data_splitter, "adata_manager", None)
        self._misfits = misfits(manager) if manager else {}
        # Many models never use their labels.
        if keys := self._misfits.keys() - {REGISTRY_KEYS.LABELS_KEY}:
            raise ValueError(self._misfits[min(keys)])
        with self._with_clear_errors():
            (StepRunner if self.device.type in ("mps", "cuda") else TrainRunner).__call__(self)

    def _prepare(self) -> None:
        if is_long_enough(self.data_splitter, self.trainer):
            super()._prepare()
        else:
            report_fallback("scvi", self.work, "it has too few steps for compiling to pay", warn=False)

    def _make_step(self) -> step.TracedStep:
        require_covered(not self._misfits, "its labels are no longer those that it was made for")
        return traced_step(self.training_plan, self.data_splitter, self.trainer, self.work)

    @contextlib.contextmanager
    def _with_clear_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError, IndexError) as error:
            if "Expected more than 1 value per channel" in str(error):
                raise ValueError(
                    "A minibatch has only one cell, which is too few for batch norm. Choose another batch_size, or "
                    'pass datasplitter_kwargs={"drop_last": True}.'
                ) from error
            if "but found invalid values" in str(error) and "nan" in str(error):
                raise step.not_finite("A distribution's parameters became nan", self.trainer.current_epoch) from error
            if self._misfits:
                raise ValueError(*self._misfits.values()) from error
            raise
