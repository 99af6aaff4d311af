"""A Lightning module whose step is the op core's."""

import bisect
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.callbacks import Callback
from scvi.train import PyroTrainingPlan

from mps_ops import _svi

from ._description import NotCovered
from ._guard import DivergenceGuard
from ._guide import GuideParameters
from ._history import LateHistory
from ._optimiser import PyroAdam

logger = logging.getLogger(__name__)

# On the CPU no loss is waited for, so they are also read after this long.
_CPU_SECONDS = 1.0


def log_pyro_path(work: str, reason: NotCovered) -> None:
    logger.warning("%s through Pyro, which is several times slower, because %s.", work, reason)


class _StepCounter(torch.optim.Optimizer):
    """Lightning counts the steps of an optimiser. This one has less to do than upstream's stand-in."""

    def step(self, closure: Any = None) -> Any:
        return closure and closure()


class FusedPlan(PyroTrainingPlan):
    """Takes the place of ``plan``, and is a Pyro plan again if a callback asks for what only Pyro can do.

    If ``watched``, a callback or logger may want each loss, so each is read and logged at once.
    """

    def __init__(
        self,
        plan: PyroTrainingPlan,
        guide: GuideParameters,
        optimiser: PyroAdam,
        start: Callable[[], _svi.Fit],
        guard: DivergenceGuard,
        watched: bool,
    ) -> None:
        super().__init__(plan.module, loss_fn=plan.loss_fn, optim=plan.optim, scale_elbo=plan.scale_elbo)
        self._guide, self._adam, self._start, self._guard, self._watched = guide, optimiser, start, guard, watched
        self._fit: _svi.Fit | None = None
        self._history, self._read_at = LateHistory(), time.monotonic()
        # The number of steps taken and read, and the number taken by the end of each epoch.
        self._taken, self._read, self._epoch_ends = 0, 0, [0]

    @property
    def n_obs_training(self) -> int | None:
        return self._n_obs_training

    @n_obs_training.setter
    def n_obs_training(self, count: int) -> None:
        """Upstream would shrink the model to the training rows, which leaves the others without parameters."""
        self._n_obs_training = count

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _StepCounter([self._dummy_param], {"lr": self._adam.settings.lr})

    def on_train_start(self) -> None:
        self._fit = self._start()
        self._adam.copy_to(self._fit.state)
        self._generator = torch.Generator(self._fit.state.noise.device)
        self._guard.is_active = False
        self._take_parameters(self._fit)

    def _take_parameters(self, fit: _svi.Fit) -> None:
        fit.set_parameters(self._guide.joined())
        self._guide.view(fit.state.parameters)

    def on_train_epoch_start(self) -> None:
        if self._fit:
            self._generator.manual_seed(self.trainer.datamodule.epoch_seed)

    def heed_callbacks(self) -> None:
        """A callback may have moved, frozen or hooked the parameters."""
        if not (self._fit and self._watched):
            return
        if not self._guide.is_view(self._fit.state.parameters):
            self._take_parameters(self._fit)
        try:
            self._guide.check_plain()
        except NotCovered as reason:
            log_pyro_path("Training goes on", reason)
            self.finish()
            self._guard.is_active = True

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor] | None:
        if not (fit := self._fit):
            return super().training_step(batch, batch_idx)
        fit.state.noise.normal_(generator=self._generator)
        fit.step(batch.minibatch)
        self._taken += 1
        self.optimizers().step()
        if self._watched:
            self.training_step_outputs.append({"loss": torch.tensor(self._read_losses(fit))})
            return self.training_step_outputs[-1]
        if fit.is_full or (fit.state.noise.is_cpu and time.monotonic() > self._read_at + _CPU_SECONDS):
            self._read_losses(fit)
        return None

    def _read_losses(self, fit: _svi.Fit) -> list[float]:
        losses, self._read_at = fit.read_losses(), time.monotonic()
        for step, loss in enumerate(losses, self._read):
            if not math.isfinite(loss):
                self._guard.stop(self.trainer, bisect.bisect_right(self._epoch_ends, step) - 1)
                break
        self._read += len(losses)
        if not self._watched:
            self._history.add(losses, self.trainer)
        return losses

    def on_train_epoch_end(self) -> None:
        self._history.end_epoch(self.current_epoch, self._taken - self._epoch_ends[-1])
        self._epoch_ends.append(self._taken)
        if self._watched:
            super().on_train_epoch_end()

    def catch_up(self) -> None:
        """Bring the history and Pyro's optimiser up to date, and see that the parameters are finite."""
        if fit := self._fit:
            self._read_losses(fit)
            if fit.undo_if_not_finite():
                self._guard.stop(self.trainer, self.current_epoch)
            self._adam.copy_from(fit.state)

    def finish(self) -> None:
        """Give the parameters back, and free the counts."""
        self.catch_up()
        if self._fit:
            self._guide.separate()
        self._fit = None


class FinishFirst(Callback):
    """Goes before all other callbacks, so that they find the run complete however it ends."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        pl_module.finish()


class HeedCallbacks(Callback):
    """Goes after the user's callbacks, and before the guard."""

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: object) -> None:
        pl_module.heed_callbacks()
