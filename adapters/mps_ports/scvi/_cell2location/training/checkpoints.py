"""Checkpoints, which are saved models that also hold the optimiser's state and the run's progress."""

import hashlib
import logging
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback
from scvi import REGISTRY_KEYS
from scvi.dataloaders import DataSplitter
from scvi.model.base import BaseModelClass
from scvi.train import PyroTrainingPlan
from torch.utils._pytree import tree_leaves

from ..._all_models.counts import counts_digest, row_totals
from ..._saved_model import Unread, read_saved_model
from ..._training.history import history_so_far, joined_history, logged_history
from ..._upstream.pyro import waiting_states
from ..guide import create_parameters, rows_to_start_from
from .divergence import DivergenceGuard
from .step import METRIC, fused_step

logger = logging.getLogger(__name__)

# scvi-tools saves, and loads again, every attribute whose name ends so.
ATTRIBUTE = "checkpoint_"
_FILE = "model.pt"
_SPLIT = ("train", "val", "test")


def data_digest(model: BaseModelClass) -> str:
    """Return a hash of each row's name, categories, total count and own priors."""
    manager = model.adata_manager
    digest = hashlib.sha256("\n".join(map(str, model.adata.obs_names)).encode())
    for key in sorted(manager.data_registry):
        values = manager.get_from_registry(key)
        if key == REGISTRY_KEYS.X_KEY:
            values = row_totals(values).astype(np.float32)
        digest.update(np.ascontiguousarray(values, np.float64).tobytes())
    for prior in getattr(model.module.model, "priors_by_row", {}).values():
        digest.update(prior.tobytes())
    return digest.hexdigest()


def _difference(module: torch.nn.Module, saved: dict[str, torch.Tensor]) -> str | None:
    """Return the name of the first tensor that is missing, has another shape, or is a prior with another value."""
    ours, priors = module.state_dict(), {id(buffer) for buffer in module.get_submodule("_model").buffers()}
    fixed = {name for name, buffer in module.named_buffers() if id(buffer) in priors}
    # These averages only start a run, and earlier releases had them in another order.
    fixed.discard("_model.init_val_per_cluster_mu_fg")
    for name in sorted(ours.keys() | saved.keys()):
        if name not in ours or name not in saved or ours[name].shape != saved[name].shape:
            return name
        if name in fixed and not torch.equal(ours[name].cpu(), saved[name]):
            return name
    return None


def _epochs(history: object) -> int:
    return len(history.get(METRIC, ())) if isinstance(history, dict) else 0


class Checkpoints(Callback):
    """Writes checkpoints. If the folder holds one already, the model takes its parameters and history at once.

    A new checkpoint is first *pending* in a subfolder. It replaces the last one only after its parameters have given
    a finite loss.

    Args:
        model: The model that is about to train.
        folder: Where the checkpoint lies.
        seconds: The least time between two checkpoints.
        guard: The run's guard, which knows whether it has diverged.
        fast: Whether the run is a fast one. It cannot resume the other kind, whose moments mean something else.

    Raises:
        ValueError: If the folder holds anything but a checkpoint of this model and data.
        PermissionError: If the folder cannot be written to.
    """

    def __init__(
        self, model: BaseModelClass, folder: str | os.PathLike[str], seconds: float, guard: DivergenceGuard, fast: bool
    ) -> None:
        if not seconds >= 0:
            raise ValueError(f"checkpoint_seconds must be 0 or more, not {seconds}.")
        self._model, self._folder, self._seconds, self._guard = model, Path(folder), seconds, guard
        self._folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self._folder, os.W_OK):
            raise PermissionError(f"No checkpoint can be written to {folder}.")
        self._digest = data_digest(model)
        self._counts_digest = counts_digest(model.adata_manager.get_from_registry(REGISTRY_KEYS.X_KEY))
        self.saved: dict[str, Any] = self._restore(fast) if (self._folder / _FILE).exists() else {}
        self.epochs_done: int = self.saved.get("epochs", 0)
        self.seed: int | None = self.saved.get("seed")
        self._earlier = history_so_far(model)
        # The first checkpoint follows the first epoch, so that a model that cannot be saved fails early.
        self._pending, self._is_pending, self._written_at = self._folder / ".pending", False, -math.inf

    def _restore(self, fast: bool) -> dict[str, Any]:
        """Load the checkpoint into the model, and return the state of the run that wrote it."""
        model = self._model

        def refuse(reason: str) -> ValueError:
            return ValueError(f"{self._folder} {reason}. Choose another checkpoint_dir.")

        try:
            content = read_saved_model(self._folder / _FILE)
            tensors, attributes = content["model_state_dict"], content["attr_dict"]
        except Exception as error:
            raise refuse(f"holds a {_FILE} that cannot be read: it is damaged, or holds more than data") from error
        if not (state := attributes.get(ATTRIBUTE)):
            raise refuse("holds a saved model that is no checkpoint")
        if any(isinstance(leaf, Unread) for leaf in tree_leaves([tensors, state, attributes["history_"]])):
            raise refuse("holds a checkpoint with pickled objects, which could run code")
        # Earlier releases stored only the first digest, which is blind to the order of the genes.
        if state["data"] != self._digest or state.get("counts", self._counts_digest) != self._counts_digest:
            raise refuse("holds a checkpoint of other rows, counts, categories or numbers of cells")
        if ("schedule" in state) != fast:
            raise refuse(f"holds a checkpoint of a run with fast={not fast}")
        if _epochs(model.history_) > _epochs(attributes["history_"]):
            raise refuse("holds a checkpoint that this model has trained beyond, and would set it back")
        store = tensors.pop("pyro_param_store")
        with model._scope:
            if not list(model.module.guide.parameters()):
                create_parameters(model, rows_to_start_from(model))
        if difference := _difference(model.module, tensors):
            raise refuse(f"holds a checkpoint of another model: see its {difference.rpartition('.')[2]}")
        model.module.load_state_dict(tensors)
        model._adopt(store)
        model.history_, model.is_trained_ = attributes["history_"], True
        model.train_indices, model.validation_indices, model.test_indices = state["split"]
        logger.warning("Resuming after epoch %d, from the checkpoint in %s.", state["epochs"], self._folder)
        return state

    def resume(self, plan: PyroTrainingPlan, splitter: DataSplitter) -> None:
        """Restore the split and the optimiser's moments. Its settings are the new call's."""
        if not self.saved:
            return
        if len(self.saved["split"][0]) != splitter.n_train:
            raise ValueError(f"The checkpoint in {self._folder} was trained with another train_size.")
        splitter.external_indexing = list(self.saved["split"])
        optimiser = plan.optim
        # This callback outlives the run, and must not keep the moments alive.
        moments = self.saved.pop("moments")
        if self.saved["optimiser"] == repr(optimiser.pt_optim_constructor):
            settings = optimiser.pt_optim_args if isinstance(optimiser.pt_optim_args, dict) else {}
            for state in moments.values():
                state["param_groups"] = [group | settings for group in state["param_groups"]]
            optimiser.optim_objs.clear()
            optimiser.set_state(moments)

    def _is_worth_saving(self, plan: PyroTrainingPlan) -> bool:
        """Return whether the model as it stands is worth saving."""
        if step := fused_step(plan):
            step.catch_up()
        return self._guard.failed_epoch is None and self._guard.has_finite_parameters(plan)

    def _write_pending(self, trainer: Trainer, plan: PyroTrainingPlan) -> None:
        """Write a pending checkpoint. If several processes share the model, all take part and the first one writes."""
        if not self._is_worth_saving(plan):
            return
        if step := fused_step(plan):
            step.collect()
        self._is_pending = True
        try:
            if trainer.is_global_zero:
                with self._model._scope:
                    self._save(trainer, plan)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
            if self._written_at == -math.inf:
                raise
            logger.warning("A checkpoint could not be written (%s). Training goes on.", error)
        self._written_at = time.monotonic()

    def _save(self, trainer: Trainer, plan: PyroTrainingPlan) -> None:
        """Save the model as if the run had ended here, with the state that resuming needs."""
        model = self._model
        kept = model.history_, model.is_trained_
        state = {
            "epochs": self.epochs_done + trainer.current_epoch,
            "seed": self.seed,
            "data": self._digest,
            "counts": self._counts_digest,
            "split": [getattr(trainer.datamodule, f"{part}_idx") for part in _SPLIT],
            "optimiser": repr(plan.optim.pt_optim_constructor),
            "moments": waiting_states(plan.optim) | plan.optim.get_state(),
        }
        if (step := fused_step(plan)) and step.fast:
            state["schedule"] = step.fast.state()
            if step.fast.is_final(state["epochs"]):
                state["moments"] = {}
        # A killed run may have left one behind.
        shutil.rmtree(self._pending, ignore_errors=True)
        try:
            setattr(model, ATTRIBUTE, state)
            model.history_, model.is_trained_ = joined_history(self._earlier, logged_history(trainer)), True
            model.save(self._pending, overwrite=True)
        finally:
            delattr(model, ATTRIBUTE)
            model.history_, model.is_trained_ = kept

    def _settle(self, trainer: Trainer, plan: PyroTrainingPlan) -> None:
        """Let a pending checkpoint replace the last one if training is still sound, and otherwise drop it."""
        if self._is_pending:
            if self._is_worth_saving(plan) and trainer.is_global_zero and (self._pending / _FILE).exists():
                (self._pending / _FILE).replace(self._folder / _FILE)
            self._discard(trainer)

    def _discard(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            shutil.rmtree(self._pending, ignore_errors=True)
        self._is_pending = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: PyroTrainingPlan) -> None:
        is_due = trainer.current_epoch > 0 and time.monotonic() >= self._written_at + self._seconds
        if step := fused_step(pl_module):
            is_due = step.in_any_process(is_due)
        if is_due:
            self._write_pending(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: PyroTrainingPlan, *_: object) -> None:
        self._settle(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: PyroTrainingPlan) -> None:
        self._write_pending(trainer, pl_module)
        self._settle(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: PyroTrainingPlan, exception: BaseException) -> None:
        self._discard(trainer)
        # Across processes Ctrl-C is an orderly stop, and after any exception the others cannot be asked for their rows.
        if isinstance(exception, KeyboardInterrupt | SystemExit) and trainer.global_step and trainer.world_size == 1:
            self.on_train_end(trainer, pl_module)
