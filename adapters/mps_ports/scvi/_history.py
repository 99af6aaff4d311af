"""Report losses that arrive a block of steps late, without Lightning's and pandas' work for each epoch."""

import collections
import math
import statistics
from typing import Any

import pandas as pd
import torch
from scvi.train._progress import ProgressBar

METRIC = "elbo_train"


class LateHistory:
    """Writes each epoch's mean loss to scvi-tools' default logger and to the progress bar."""

    def __init__(self) -> None:
        self._losses: collections.deque[float] = collections.deque()
        self._unfinished: collections.deque[tuple[int, int]] = collections.deque()
        self._failed = False

    def end_epoch(self, epoch: int, steps: int) -> None:
        if steps:
            self._unfinished.append((epoch, steps))

    def add(self, losses: list[float], trainer: Any) -> None:
        self._losses.extend(losses)
        means = {}
        while self._unfinished and self._unfinished[0][1] <= len(self._losses) and not self._failed:
            epoch, steps = self._unfinished.popleft()
            own = [self._losses.popleft() for _ in range(steps)]
            self._failed = not all(map(math.isfinite, own))
            means[epoch] = math.nan if self._failed else statistics.fmean(own)
        if not means:
            return
        *earlier, (epoch, latest) = means.items()
        trainer.progress_bar_metrics[METRIC] = latest
        trainer.callback_metrics[METRIC] = trainer.logged_metrics[METRIC] = torch.tensor(latest)
        for logger in trainer.loggers:
            # The logger makes the table, so that it has the types that it has upstream.
            logger.log_metrics({METRIC: latest, "epoch": epoch}, trainer.global_step)
            table = logger.history[METRIC]
            if earlier:
                block = pd.Series(dict(earlier)).to_frame(METRIC).astype(table.dtypes).rename_axis(table.index.name)
                logger.history[METRIC] = pd.concat([table, block]).sort_index()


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
        self.main_progress_bar.update()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._show_metrics(trainer, pl_module)
        super().on_train_end(trainer, pl_module)
