"""Report losses that arrive a block of steps late, without Lightning's and pandas' work for each epoch."""

import itertools
import math
import statistics
from typing import Any

import numpy as np
import pandas as pd
import torch
from scvi.train._progress import ProgressBar

METRIC = "elbo_train"


class LateHistory:
    """Writes each epoch's mean loss to scvi-tools' default logger and to the progress bar.

    If Ctrl-C cuts an update short, the next one makes up for it.
    """

    def __init__(self) -> None:
        self._means: list[float] = []
        self._written = 0

    def update(self, losses: list[float], epoch_ends: list[int], trainer: Any) -> None:
        """``epoch_ends`` holds the number of steps before each epoch."""
        for start, stop in itertools.pairwise(epoch_ends[len(self._means) :]):
            if stop > len(losses) or (self._means and math.isnan(self._means[-1])):
                break
            own = losses[start:stop]
            self._means.append(statistics.fmean(own) if own and all(map(math.isfinite, own)) else math.nan)
        if self._written == len(self._means):
            return
        trainer.progress_bar_metrics[METRIC] = self._means[-1]
        trainer.callback_metrics[METRIC] = trainer.logged_metrics[METRIC] = torch.tensor(self._means[-1])
        for logger in trainer.loggers:
            if METRIC not in logger.history:
                # The logger starts the table, so that it has the types that it has upstream.
                logger.log_metrics({METRIC: self._means[0], "epoch": 0}, trainer.global_step)
            table = pd.DataFrame({METRIC: self._means}, pd.Index(np.arange(len(self._means)), name="epoch"))
            logger.history[METRIC] = table.astype(logger.history[METRIC].dtypes)
        self._written = len(self._means)


class ThrottledProgressBar(ProgressBar):
    """scvi-tools' bar redraws twice an epoch, which would take longer than the epoch and flood a notebook."""

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.is_enabled:
            self.main_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}", False)

    def _show_metrics(self, trainer: Any, pl_module: Any) -> None:
        if self.is_enabled:
            self.main_progress_bar.set_postfix(self.get_metrics(trainer, pl_module), refresh=False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._show_metrics(trainer, pl_module)
        if self.is_enabled:
            self.main_progress_bar.update()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._show_metrics(trainer, pl_module)
        super().on_train_end(trainer, pl_module)
