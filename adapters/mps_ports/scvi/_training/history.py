"""Report metrics that are read late, without Lightning's and pandas' work for each epoch."""

from collections.abc import Collection

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from scvi.model.base import BaseModelClass

from .._upstream.scvi_tools import ProgressBar
from .step import Metrics, Mode

# A table of epochs for each metric.
History = dict[str, pd.DataFrame]


def logged_history(trainer: Trainer) -> History:
    """Return what this run has logged, which only scvi-tools' default logger in the first process knows."""
    return getattr(trainer.logger, "history", {}) if trainer.is_global_zero else {}


def history_so_far(model: BaseModelClass) -> History:
    """Return what the model's earlier runs have logged."""
    return dict(model.history_) if model.is_trained_ and isinstance(model.history_, dict) else {}


def joined_history(earlier: History, later: History) -> History:
    """Return one history in which the epochs of ``later`` follow those of ``earlier``."""
    joined = dict(earlier)
    for name, table in later.items():
        parts = [earlier[name], table] if name in earlier else [table]
        joined[name] = pd.concat(parts, ignore_index=True).rename_axis(table.index.name)
    return joined


class LateHistory:
    """Writes the metrics of epochs that ended a while ago to scvi-tools' default logger and to the progress bar.

    If Ctrl-C cuts a write short, the next one makes up for it.

    Args:
        shown: The names of the metrics that the progress bar shows.
    """

    def __init__(self, shown: Collection[str]) -> None:
        self._shown = shown
        # The numbers of the epochs that have ended. Validation need not follow every epoch.
        self._epochs: dict[Mode, list[int]] = {"train": []}
        self._written: dict[str, int] = {}
        self._sanity_checks = 0

    @property
    def modes(self) -> list[Mode]:
        """Training, and validation once there has been any."""
        return list(self._epochs)

    def end_epoch(self, mode: Mode, trainer: Trainer) -> None:
        """Note that the trainer's current epoch has ended."""
        if trainer.sanity_checking:
            self._sanity_checks += 1
        else:
            self._epochs.setdefault(mode, []).append(trainer.current_epoch)

    def write(self, mode: Mode, metrics: Metrics, trainer: Trainer) -> None:
        """Write each metric that has new values. Those are of the first epochs that have ended."""
        for name, values in metrics.items():
            values = values[self._sanity_checks if mode == "validation" else 0 :][: len(self._epochs[mode])]
            if self._written.get(name, 0) == len(values):
                continue
            if name in self._shown:
                trainer.progress_bar_metrics[name] = values[-1]
            trainer.callback_metrics[name] = trainer.logged_metrics[name] = torch.tensor(values[-1])
            for logger in trainer.loggers if trainer.is_global_zero else ():
                if name not in logger.history:
                    # The logger starts the table, so that it has the types that it has upstream.
                    logger.log_metrics({name: values[0], "epoch": 0}, trainer.global_step)
                epochs = pd.Index(np.array(self._epochs[mode][: len(values)]), name="epoch")
                logger.history[name] = pd.DataFrame({name: values}, epochs).astype(logger.history[name].dtypes)
            self._written[name] = len(values)


class ThrottledProgressBar(ProgressBar):
    """scvi-tools' bar, redrawn only a few times a second.

    The original redraws twice an epoch, which would take longer than the epoch and flood a notebook. Unlike other
    callbacks, this class and its subclasses do not make the fused step wait for each loss.
    """

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled:
            # A fast run learns on the way when it will end.
            self.main_progress_bar.total = trainer.max_epochs
            self.main_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}", False)

    def _show_metrics(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled:
            self.main_progress_bar.set_postfix(self.get_metrics(trainer, pl_module), refresh=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_metrics(trainer, pl_module)
        if self.is_enabled:
            self.main_progress_bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_metrics(trainer, pl_module)
        super().on_train_end(trainer, pl_module)


def with_throttled_bar(callbacks: list[Callback]) -> list[Callback]:
    """Return the callbacks with ours in the place of scvi-tools' progress bar."""
    return [ThrottledProgressBar(each.refresh_rate) if type(each) is ProgressBar else each for each in callbacks]
