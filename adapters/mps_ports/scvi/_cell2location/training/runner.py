"""Choose between the fused step and Pyro's, once upstream's ``train`` has made its plan and split."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from pyro.infer import Trace_ELBO
from scvi import REGISTRY_KEYS
from scvi.dataloaders import DataSplitter
from scvi.model.base import BaseModelClass, PyroJitGuideWarmup
from scvi.train import PyroTrainingPlan, TrainRunner

from mps_ops.runtime import empty_cache

from ...._core.fallback import NotCovered, PortWarning, require_covered
from ..._all_models.counts import row_totals
from ..._traced_step.runner import is_long_enough, traced_step
from ..._training.callbacks import CallbackAccess, callback_access
from ..._training.history import history_so_far, joined_history, with_throttled_bar
from ..._training.rows import rows_per_step
from ..._training.runner import StepRunner
from ..._training.step import Step
from ..._upstream.lightning import start_method
from ..description import describe
from ..guide import GuideParameters, check_guide
from ..parity import verified_sites
from .capacity import check_pyro_step
from .checkpoints import Checkpoints, data_digest
from .distributed import DistributedStep, refusal
from .divergence import DivergenceGuard
from .fast import FastRun, fast_refusal
from .optimiser import PyroAdam
from .sampler import SeededSampler, check_splitter
from .step import AfterCallbacks, BeforeCallbacks, Cell2locationStep, prepare_fit


class RunOptions(NamedTuple):
    """What our ``train`` tells the runner, beside what upstream's does."""

    guard: DivergenceGuard
    checkpoints: Checkpoints | None
    fused: bool
    fast: bool
    # The most epochs of a fast run, or None for its default.
    fast_max_epochs: int | None
    # Whether the user passed a training plan or an optimiser, and so may use it again after the run.
    has_own_plan: bool
    has_own_optimiser: bool


def _check_plan(plan: PyroTrainingPlan) -> None:
    """Raise ``NotCovered`` unless the plan minimises the default loss."""
    require_covered(type(plan) is PyroTrainingPlan, f"its training plan is {type(plan).__name__}")
    require_covered(type(plan.loss_fn) is Trace_ELBO, f"its loss is {type(plan.loss_fn).__name__}, not Trace_ELBO")
    require_covered(plan.loss_fn.num_particles == 1, "its loss has several particles")
    require_covered(getattr(plan, "block_fn", lambda same: same)(plan) is plan, "some sites are blocked")
    require_covered(isinstance(plan.scale_elbo, int | float), "scale_elbo is not one number")


def _digest(arrays: Iterable[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


class Cell2locationRunner(StepRunner):
    """Adds checkpoints, fast runs, several processes and the guard against divergence to the shared runner."""

    training_plan: PyroTrainingPlan
    data_splitter: DataSplitter

    def __init__(self, options: RunOptions, model: BaseModelClass, **upstream_options: Any) -> None:
        super().__init__(model, fused=options.fused, **upstream_options)
        self._options, self._guard, self._checkpoints = options, options.guard, options.checkpoints
        self._cleanup = contextlib.ExitStack()
        self.trainer.callbacks.append(self._guard)
        if self._checkpoints:
            self.trainer.callbacks.append(self._checkpoints)

    def _fall_back(self, reason: NotCovered) -> None:
        if self._options.fast:
            raise fast_refusal(reason) from None
        if self.trainer.world_size > 1:
            raise refusal(reason) from None
        if self.model._has_fused_step or self._may_trace():
            super()._fall_back(reason)

    def _prepare(self) -> None:
        """Resume from a checkpoint, choose the path, and refuse or warn before any long work."""
        model, splitter = self.model, self.data_splitter
        if self._checkpoints:
            self._checkpoints.resume(self.training_plan, splitter)
        super()._prepare()
        if not isinstance(splitter, DataSplitter):
            return
        is_fused = isinstance(self.step, Cell2locationStep)
        if not is_fused:
            check_pyro_step(rows_per_step(splitter), model.adata.n_vars, self.device)
        has_own_parameters = model.module.list_obs_plate_vars["sites"] and not model.module.is_amortised
        if splitter.n_train < model.adata.n_obs and has_own_parameters:
            outcome = (
                "keep their starting values, which the export then reports"
                if is_fused
                else "get no parameters, so this model cannot be exported or trained in minibatches"
            )
            warnings.warn(
                f"With train_size below 1, held-out locations {outcome}. Use train_size=1, or amortised=True.",
                PortWarning,
                stacklevel=7,
            )

    def _seed(self) -> int:
        """Return the first epoch's random seed."""
        seed, checkpoints = int(torch.randint(2**31, ())), self._checkpoints
        if not checkpoints:
            return seed
        checkpoints.seed = seed if checkpoints.seed is None else checkpoints.seed
        return checkpoints.seed + checkpoints.epochs_done

    def _may_trace(self) -> bool:
        is_plain_run = not (self._options.fast or self._options.has_own_plan) and self.trainer.world_size == 1
        return is_plain_run and self.device.type != "cpu" and is_long_enough(self.data_splitter, self.trainer)

    def _make_step(self) -> Step:
        """Return the step that is written for the two default models or, for any other on a GPU, the traced one."""
        try:
            return self._make_fused_step()
        except NotCovered:
            if not self._may_trace():
                raise
        step = traced_step(self.training_plan, self.data_splitter, self.trainer, self.work)
        step.checks_the_loss = False
        return step

    def _make_fused_step(self) -> Cell2locationStep:
        model, plan, splitter, trainer = self.model, self.training_plan, self.data_splitter, self.trainer
        is_distributed = not isinstance(trainer.strategy, SingleDeviceStrategy)
        if is_distributed:
            require_covered(type(trainer.strategy) is DDPStrategy, f"its strategy is {type(trainer.strategy).__name__}")
            has_children = start_method(trainer.strategy) != "popen"
            require_covered(trainer.world_size <= model.adata.n_obs, "there are more processes than rows")
        require_covered(not self._options.has_own_plan, "it was given a training plan")
        _check_plan(plan)
        check_splitter(splitter)
        check_guide(model)
        if is_distributed:
            # The whole model stays on the host. A process that has used a GPU could not be forked, either.
            model.to_device(device := torch.device("cpu"))
        else:
            device = torch.empty(0, device=trainer.strategy.root_device).device
        description = describe(model, device)
        verified_sites(model)

        kept = with_throttled_bar([each for each in trainer.callbacks if type(each) is not PyroJitGuideWarmup])
        access = callback_access(kept, trainer.loggers, (DivergenceGuard, Checkpoints))
        if not is_distributed:
            reads_late = access is CallbackAccess.NONE
            start = prepare_fit(model, description, rows_per_step(splitter), plan.scale_elbo, reads_late)
        guide = GuideParameters(model, description)
        guide.check_trainable()
        optimiser = PyroAdam(plan.optim, guide)

        rows, fast = SeededSampler(splitter, description, self._seed()), None
        if self._options.fast:
            saved = self._checkpoints.saved if self._checkpoints else {}
            depth = float(row_totals(model.adata_manager.get_from_registry(REGISTRY_KEYS.X_KEY)).mean())
            fast = FastRun(description, len(rows), self._options.fast_max_epochs, depth, saved)
            trainer.fit_loop.max_epochs = fast.epochs_in_this_call
        kept.insert(kept.index(self._guard), AfterCallbacks())
        trainer.callbacks = [BeforeCallbacks(), *kept]
        arguments = plan, splitter, rows, guide, optimiser, self._guard, access, fast
        if not is_distributed:
            step = Cell2locationStep(*arguments)
            step.start = start
            return step
        self.device, must_match = device, self._what_processes_must_share(rows, optimiser, access)
        step = DistributedStep(*arguments, model=model, must_match=must_match)
        if has_children:
            self._cleanup.enter_context(step.as_parent(trainer.strategy.launcher.kill))
        return step

    def _what_processes_must_share(
        self, rows: SeededSampler, optimiser: PyroAdam, access: CallbackAccess
    ) -> dict[str, object]:
        """Return the values that define the run, under the words for what is wrong if they differ between processes.

        Under torchrun or "ddp", each process runs the user's script by itself, and may get here with anything.
        """
        model, data, trainer = self.model, self.data_splitter, self.trainer
        priors = (buffer.numpy() for buffer in model.module.model.buffers())
        schedule = trainer.max_epochs, trainer.max_steps, rows.rows, len(rows), self._checkpoints is None, access
        return {
            'their counts or rows differ. For a separate model in each process, pass strategy="auto" and device=1': (
                data_digest(model)
            ),
            "their priors or signatures differ. Let all read the signatures from one file": _digest(priors),
            "they hold out different rows. Set scvi.settings.seed in all": _digest([np.sort(data.train_idx)]),
            "they are at different steps. Use a checkpoint_dir that all of them can read": optimiser.steps,
            "their calls of train differ. Give all the same arguments and callbacks": (
                *schedule,
                self._options.fast,
                optimiser.settings(),
                self.training_plan.scale_elbo,
            ),
        }

    def _update_history(self) -> None:
        if not isinstance(self.step, DistributedStep):
            super()._update_history()
        elif outcome := self.step.take_result():
            self._has_updated_history = True
            self.model.history_ = joined_history(history_so_far(self.model), outcome.history)

    def __call__(self) -> None:
        with self._cleanup:
            self._cleanup.callback(self._free_memory)
            super().__call__()
        if isinstance(self.step, DistributedStep):
            self.step.raise_if_stopped()

    def _free_memory(self) -> None:
        """Give back what a fused run no longer needs, so that the export has room."""
        if not isinstance(self.step, Cell2locationStep):
            return
        if not self._options.has_own_optimiser:
            self.step.forget_moments()
        empty_cache(self.device)


def runner_class(upstream: type) -> type:
    """Return our runner, on top of the one that the model's class names."""
    ours = Cell2locationRunner
    return ours if upstream is TrainRunner else type(upstream.__name__, (ours, upstream), {})
