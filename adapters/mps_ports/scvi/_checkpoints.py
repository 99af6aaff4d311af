"""Checkpoints, which are saved models that also hold the optimiser's state and the run's progress."""

import hashlib
import logging
import os
import shutil
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch.callbacks import Callback

from ._fused_plan import FusedPlan
from ._guard import DivergenceGuard
from ._optimiser import whole_state

logger = logging.getLogger(__name__)

# scvi-tools saves, and loads again, every attribute whose name ends so.
ATTRIBUTE = "checkpoint_"
_FILE = "model.pt"
_SPLIT = ("train", "val", "test")


def _rows_digest(model: Any) -> str:
    return hashlib.sha256("\n".join(map(str, model.adata.obs_names)).encode()).hexdigest()


def _difference(model: Any, saved: Any) -> str | None:
    if getattr(saved, ATTRIBUTE)["rows"] != _rows_digest(model):
        return "rows"
    if type(saved.module.guide) is not type(model.module.guide):
        return "guide"
    ours, theirs = (dict(each.module.model.named_buffers()) for each in (model, saved))
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs or not torch.equal(ours[name].cpu(), theirs[name]):
            return name
    return None


def _joined_history(earlier: dict[str, pd.DataFrame], trainer: Any) -> dict[str, pd.DataFrame]:
    joined = dict(earlier)
    for name, table in getattr(trainer.logger, "history", {}).items():
        parts = [earlier[name], table] if name in earlier else [table]
        joined[name] = pd.concat(parts, ignore_index=True).rename_axis(table.index.name)
    return joined


class Checkpoints(Callback):
    """If ``folder`` holds a checkpoint, ``model`` takes its parameters and history when this is constructed."""

    def __init__(self, model: Any, folder: str | os.PathLike[str], seconds: float, guard: DivergenceGuard) -> None:
        if not seconds >= 0:
            raise ValueError(f"checkpoint_seconds must be 0 or more, not {seconds}.")
        self._model, self._folder, self._seconds, self._guard = model, Path(folder), seconds, guard
        self._folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self._folder, os.W_OK):
            raise PermissionError(f"No checkpoint can be written to {folder}.")
        self.saved: dict[str, Any] = self._restore() if (self._folder / _FILE).exists() else {}
        self.epochs_done: int = self.saved.get("epochs", 0)
        self.seed: int | None = self.saved.get("seed")
        self._earlier = dict(model.history_) if model.is_trained_ and isinstance(model.history_, dict) else {}
        self._pending, self._is_pending, self._written_at = self._folder / ".pending", False, time.monotonic()

    def _restore(self) -> dict[str, Any]:
        model, remedy = self._model, "Choose another checkpoint_dir, or delete that one to start afresh."
        try:
            saved = type(model).load(self._folder, model.adata, accelerator="cpu")
        except Exception as error:
            raise ValueError(
                f"{self._folder} holds no checkpoint of this model and data ({error}). {remedy}"
            ) from error
        if not hasattr(saved, ATTRIBUTE):
            raise ValueError(f"{self._folder} holds a saved model that is no checkpoint. {remedy}")
        if difference := _difference(model, saved):
            raise ValueError(f"The checkpoint in {self._folder} is of another model: see its {difference}. {remedy}")
        model.module, model._scope, model.history_, model.is_trained_ = saved.module, saved._scope, saved.history_, True
        state = getattr(saved, ATTRIBUTE)
        model.train_indices, model.validation_indices, model.test_indices = state["split"]
        logger.warning("Resuming after epoch %d, from the checkpoint in %s.", state["epochs"], self._folder)
        return state

    def resume(self, plan: Any, splitter: Any) -> None:
        """Restore the split and the optimiser's moments. Its settings are the new call's."""
        if not self.saved:
            return
        if len(self.saved["split"][0]) != splitter.n_train:
            raise ValueError(f"The checkpoint in {self._folder} was trained with another train_size.")
        splitter.external_indexing = list(self.saved["split"])
        optimiser = plan.optim
        if self.saved["optimiser"] == repr(optimiser.pt_optim_constructor):
            settings = optimiser.pt_optim_args if isinstance(optimiser.pt_optim_args, dict) else {}
            for state in self.saved["moments"].values():
                state["param_groups"] = [group | settings for group in state["param_groups"]]
            optimiser.set_state(self.saved["moments"])

    def _is_sound(self, trainer: Any, plan: Any) -> bool:
        if isinstance(plan, FusedPlan):
            plan.catch_up()
        return trainer.is_global_zero and self._guard.failed_epoch is None and self._guard.is_sound(plan)

    def _write_pending(self, trainer: Any, plan: Any) -> None:
        if not self._is_sound(trainer, plan):
            return
        model = self._model
        kept = model.history_, model.is_trained_
        state = {
            "epochs": self.epochs_done + trainer.current_epoch,
            "seed": self.seed,
            "rows": _rows_digest(model),
            "split": [getattr(trainer.datamodule, f"{part}_idx") for part in _SPLIT],
            "optimiser": repr(plan.optim.pt_optim_constructor),
            "moments": whole_state(plan.optim),
        }
        try:
            setattr(model, ATTRIBUTE, state)
            model.history_, model.is_trained_ = _joined_history(self._earlier, trainer), True
            model.save(self._pending, overwrite=True)
        finally:
            delattr(model, ATTRIBUTE)
            model.history_, model.is_trained_ = kept
        self._is_pending, self._written_at = True, time.monotonic()

    def _settle(self, trainer: Any, plan: Any) -> None:
        if self._is_pending:
            if self._is_sound(trainer, plan):
                (self._pending / _FILE).replace(self._folder / _FILE)
            self._discard()

    def _discard(self) -> None:
        shutil.rmtree(self._pending, ignore_errors=True)
        self._is_pending = False

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.current_epoch > 0 and time.monotonic() >= self._written_at + self._seconds:
            self._write_pending(trainer, pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: object) -> None:
        """A checkpoint replaces the last one only once its parameters have given a finite loss."""
        self._settle(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._write_pending(trainer, pl_module)
        self._settle(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._discard()
