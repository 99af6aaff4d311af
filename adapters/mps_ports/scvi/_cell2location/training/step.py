"""cell2location's fused step, which the op core computes."""

import bisect
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.dataloaders import DataSplitter
from scvi.model.base import BaseModelClass
from scvi.train import PyroTrainingPlan

from mps_ops import svi
from mps_ops.runtime import empty_cache

from ...._core.fallback import NotCovered, report_fallback, require_covered
from ..._all_models.counts import check_counts
from ..._training.callbacks import CallbackAccess
from ..._training.loop import step_of
from ..._training.rows import Batch
from ..._training.step import Metrics, Mode, Step
from ..description import require_default_model
from ..guide import GuideParameters
from .capacity import check_pyro_step, choose_storage
from .divergence import DivergenceGuard
from .fast import FastRun, fast_refusal
from .optimiser import PyroAdam
from .sampler import SeededSampler

METRIC = "elbo_train"
# Reading a loss costs nothing on the CPU, so there the losses are also read after this many seconds.
_CPU_SECONDS = 1.0
# Losses are read after this many steps, or after fewer if those cover this many counts. That keeps the queued work
# short enough for macOS's watchdog.
_MAX_PENDING_STEPS, _MAX_PENDING_COUNTS = 100, 2**32


def prepare_fit(
    model: BaseModelClass,
    description: svi.CountModel,
    step_rows: int,
    loss_scale: float,
    reads_late: bool,
    own_rows: slice | None = None,
    prior_weight: float = 1,
) -> Callable[[svi.Optimiser], svi.Fit]:
    """Choose how the counts are stored, and return a function that uploads them and starts the op core's run.

    Args:
        model: The model, whose data has the counts.
        description: The op core's version of it, for ``own_rows``.
        step_rows: The most rows in a step.
        loss_scale: A factor on the loss.
        reads_late: Whether the losses may be read a block of steps late.
        own_rows: This process's rows, if it shares the model with others.
        prior_weight: This process's share of the global sites' priors.

    Raises:
        MemoryError: If a step cannot fit on the device.
        NotCovered: If a count is too large for the op core.
    """
    counts = model.adata_manager.get_from_registry(REGISTRY_KEYS.X_KEY)
    counts = counts.to_numpy() if isinstance(counts, pd.DataFrame) else counts
    counts = counts if own_rows is None else counts[own_rows]
    statistics = check_counts(counts, may_be_zero=own_rows is not None)
    require_covered(statistics.largest < 2**31, "a count is 2^31 or more")
    storage = choose_storage(description, statistics, step_rows)
    pending = min(_MAX_PENDING_STEPS, _MAX_PENDING_COUNTS // (step_rows * description.genes))
    pending = max(1, pending) if reads_late else 1

    def start(optimiser: svi.Optimiser) -> svi.Fit:
        # A matrix that is CSR already is not copied.
        by_rows = counts.tocsr() if sparse.issparse(counts) else counts
        on_device = storage.kind(by_rows, statistics, description.keys, description.device)
        return svi.Fit(description, on_device, optimiser, storage.kernel, loss_scale, pending, prior_weight)

    return start


class _StepCounter(torch.optim.Optimizer):
    """An optimiser that does nothing, and does it faster than upstream's. Lightning counts steps by calling it."""

    def step(self, closure: Any = None) -> Any:
        return closure and closure()


class Cell2locationStep(Step):
    """The step of the mapping and regression models. It hands over to Pyro if a callback asks for what only Pyro does.

    Args:
        plan: Upstream's plan.
        splitter: Upstream's splitter.
        rows: What chooses each step's rows.
        guide: The parameters to train.
        optimiser: The plan's optimiser.
        guard: It is told of a loss that is not finite.
        access: What the user's callbacks and loggers may read. If there are any, each loss is read and logged at once.
        fast: The run's schedule, if it is a fast one. Pyro's optimiser then only holds the moments, for checkpoints.

    Attributes:
        start: Uploads the counts and returns the op core's run. It must be set before training starts.
    """

    start: Callable[[svi.Optimiser], svi.Fit]
    progress_bar_metrics = (METRIC,)
    whole_epochs = False

    def __init__(
        self,
        plan: PyroTrainingPlan,
        splitter: DataSplitter,
        rows: SeededSampler,
        guide: GuideParameters,
        optimiser: PyroAdam,
        guard: DivergenceGuard,
        access: CallbackAccess,
        fast: FastRun | None,
    ) -> None:
        super().__init__(plan, splitter)
        self.rows, self._guide, self._adam, self._guard, self.fast = rows, guide, optimiser, guard, fast
        self._access, self.reads_late = access, access is CallbackAccess.NONE
        self._source, self._n_obs = plan.module.model, plan.module.model.n_obs
        self._fit: svi.Fit | None = None
        self._read_at = time.monotonic()
        # Zero, and then the number of steps at the end of each epoch.
        self._epoch_ends = [0]
        self._epoch_losses: list[float] = []

    def sampler(self, mode: Mode, make_loader: object) -> SeededSampler:
        return self.rows

    def setup(self, stage: str) -> None:
        """Undo upstream's shrinking of the model to the training rows, which leaves the others without parameters."""
        self._source.n_obs = self._n_obs

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (
            _StepCounter(list(self.plan.parameters(False)), {})
            if self.reads_late
            else self.upstream.configure_optimizers()
        )

    def _prior_versions(self) -> list[tuple[object, ...]]:
        """Return a value that changes whenever a prior is replaced or written to."""
        return [(id(each), each._version, each.data_ptr(), each.shape) for each in self._source.buffers()]

    def note_priors(self) -> None:
        """Remember the priors that the fused step was built for."""
        self._noted_priors = self._prior_versions()

    def on_train_start(self) -> None:
        self._first_settings = self._adam.settings()
        self._fit = self.start(svi.FastAdam(self.fast.schedule) if self.fast else self._first_settings)
        self._generator = torch.Generator(self._fit.state.noise.device)
        self._guard.is_active = False
        self._load_state(self._fit)
        # The parameters have moved into the run, and no step would reuse the memory that they leave.
        empty_cache(self._fit.state.noise.device)
        if self.fast:
            # Ctrl-C may have come between a step and its loss, and the schedule knows only the steps that have one.
            self._fit.state.steps = self.fast.first_step

    def _load_state(self, fit: svi.Fit) -> None:
        """Start the op core's run from the guide's parameters and the optimiser's moments."""
        self._adam.share(fit.state)
        self._take_parameters(fit)

    def _take_parameters(self, fit: svi.Fit) -> None:
        """Copy the guide's parameters into the run, and from now on view them there."""
        fit.set_parameters(self._guide.copy_into(fit.state.previous))
        self._guide.view(fit.state.parameters)

    def on_train_epoch_start(self) -> None:
        if self._fit:
            # In a fast run, an epoch takes the last one's noise with the other sign. Much of their error then cancels.
            seed, self._is_antithetic = divmod(self.rows.epoch_seed, 2 if self.fast else 1)
            self._seed_noise(seed)

    def _seed_noise(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def _check_callbacks_changes(self, fit: svi.Fit) -> None:
        """Take over the optimiser's settings, and raise ``NotCovered`` after a change that only Pyro would respect."""
        require_default_model(self._source)
        require_covered(self._prior_versions() == self._noted_priors, "a callback has changed a prior")
        self._guide.check_trainable()
        if self.fast:
            require_covered(self._adam.settings() == self._first_settings, "a callback has set the learning rate")
        else:
            fit.optimiser = self._adam.settings()

    def follow_callbacks(self) -> None:
        """Follow a callback that has set parameters or the learning rate. Leave any other change to Pyro."""
        if not self._fit or self.reads_late:
            return
        try:
            self._check_callbacks_changes(self._fit)
        except NotCovered as reason:
            if self.fast:
                raise fast_refusal(reason) from None
            report_fallback("scvi", "Training", reason)
            self.finish()
            self._guard.is_active = True
            check_pyro_step(self.rows.rows, self._source.n_vars, self.plan.device)
            return
        if not self._guide.is_still_viewed():
            self._take_parameters(self._fit)

    def _draw_noise(self, fit: svi.Fit) -> None:
        fit.state.noise.normal_(generator=self._generator)

    def _step(self, fit: svi.Fit, minibatch: svi.Minibatch) -> None:
        fit.step(minibatch)

    def _tell_steps(self, fit: svi.Fit) -> None:
        """Bring the step count of Pyro's optimiser up to date with its moments."""
        self._adam.set_steps(fit.state.steps)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, torch.Tensor] | None:
        if not (fit := self._fit):
            return self.upstream.training_step(batch, batch_idx)
        self._draw_noise(fit)
        if self._is_antithetic:
            fit.state.noise.neg_()
        self._step(fit, batch.minibatch)
        self.plan.optimizers().step()
        if self.reads_late:
            return None
        self._tell_steps(fit)
        self.plan.training_step_outputs.append({"loss": torch.tensor(self._read_losses(fit))})
        return self.plan.training_step_outputs[-1]

    def is_due(self) -> bool:
        if not (fit := self._fit):
            return False
        is_late = fit.state.noise.is_cpu and time.monotonic() > self._read_at + _CPU_SECONDS
        return fit.is_full or is_late or bool(self.fast and self.fast.schedule.needs_losses(fit.state.steps))

    def _read_losses(self, fit: svi.Fit) -> list[float]:
        """Wait for the new losses and return them. Stop the run if one is not finite."""
        new, self._read_at = fit.read_losses(), time.monotonic()
        if fit.losses and not math.isfinite(fit.losses[-1]):
            step = next(step for step, loss in enumerate(fit.losses) if not math.isfinite(loss))
            self._guard.stop(self.trainer, bisect.bisect_right(self._epoch_ends, step) - 1)
        if self.fast:
            self.fast.record(fit.losses)
            self.trainer.fit_loop.max_epochs = self.fast.epochs_in_this_call
        return new

    def end_epoch(self, mode: Mode) -> None:
        if self._fit:
            self._epoch_ends.append(self._fit.steps_taken)

    def read_metrics(self, mode: Mode) -> Metrics:
        """Return each epoch's mean loss, up to the first that is not finite, unless upstream's plan logs them."""
        if not (self.reads_late and (fit := self._fit)):
            return {}
        self._read_losses(fit)
        means = self._epoch_losses
        for start, stop in itertools.pairwise(self._epoch_ends[len(means) :]):
            if means and math.isnan(means[-1]):
                break
            losses = fit.losses[start:stop]
            means.append(statistics.fmean(losses) if losses and all(map(math.isfinite, losses)) else math.nan)
        return {METRIC: means}

    def on_train_epoch_end(self) -> None:
        if not self.reads_late:
            self.upstream.on_train_epoch_end()

    def catch_up(self) -> None:
        """Bring the history and Pyro's optimiser up to date, and see that the parameters are finite."""
        if fit := self._fit:
            self._read_losses(fit)
            self.plan.write_history()
            if self.in_any_process(fit.undo_if_not_finite()):
                fit.state.parameters.copy_(fit.state.previous)
                self._guard.stop(self.trainer, self.trainer.current_epoch)
            self._tell_steps(fit)

    def in_any_process(self, condition: bool) -> bool:
        """Return whether the condition holds in any process that shares the model. All of them must ask at once."""
        return condition

    def collect(self) -> None:
        """Make the module and Pyro's optimiser whole and current. In one process they always are."""

    def before_callbacks_see_an_epoch(self) -> None:
        """Make the module current if a callback may read it. In one process it always is."""

    def finish(self) -> None:
        """Free the counts and the step's buffers, and only then copy the parameters out of the op core's matrix."""
        self.catch_up()
        if self._fit:
            self._fit = None
            self._guide.separate()

    def forget_moments(self) -> None:
        """Free the optimiser's moments, which the model would otherwise keep alive through its trainer."""
        self._adam.forget()


def fused_step(plan: LightningModule) -> Any:
    """Return the ``Cell2locationStep`` that a plan is running, or None if it trains through Pyro."""
    step = step_of(plan)
    return step if isinstance(step, Cell2locationStep) else None


class BeforeCallbacks(Callback):
    """Sees the priors before any other callback does, and makes the module current for them after each epoch."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fused_step(pl_module).note_priors()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fused_step(pl_module).before_callbacks_see_an_epoch()


class AfterCallbacks(Callback):
    """Lets the step see what the user's callbacks have changed. It goes after them, and before the guard."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        fused_step(pl_module).follow_callbacks()
