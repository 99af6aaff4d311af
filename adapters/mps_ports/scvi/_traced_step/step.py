"""The step that replays a trace of the plan's own step, and runs that step eagerly wherever no trace serves."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from ..._core.fallback import NotCovered, report_fallback, report_fast_path
from .._training.callbacks import watches_gradients
from .._training.rows import Sampler, StepInput, UpstreamSampler, batches_of, shaped_like
from .._training.step import Metrics, Mode, Step
from .._upstream import lightning as lightning_state
from .adam import TracedAdam, is_plain_adam
from .calls import LOSS, Call, Caller, Numbers, Outcome
from .checked import CheckedProgram, Traces
from .data import Data, Inputs
from .logs import Entries, Totals, write_steps

# Compiling takes about as long as this many eager steps, so a shape of minibatch that has fewer left stays eager.
MIN_STEPS = 150


def not_finite(what: str, epoch: int) -> ValueError:
    """Return the error for a run that has diverged."""
    return ValueError(
        f"{what} in epoch {epoch + 1}. Check the continuous covariates for missing or huge values, or train a new "
        'model with a lower rate, as in plan_kwargs={"lr": 1e-4}.'
    )


def set_gradients(gradients: Mapping[Tensor, Tensor | None]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


class TracedStep(Step):
    """The step of a plan that is no Pyro plan.

    If nothing watches the gradients and the optimisers are Adam, a replay updates the parameters too. Otherwise it
    leaves the gradients in ``grad``, so that callbacks, clipping and other optimisers work as they do upstream.

    Args:
        plan: Upstream's plan.
        splitter: Upstream's splitter.
        work: What warnings and ``status()`` call the run.

    Attributes:
        checks_the_loss: Whether a loss that is not finite raises an error. A runner with its own guard turns that off.
    """

    fast_path = None
    follows_upstreams_loader = True
    checks_the_loss = True
    _compile_arguments: tuple[Any, ...] = ()

    def __init__(self, plan: LightningModule, splitter: LightningDataModule, work: str) -> None:
        super().__init__(plan, splitter)
        self._work, self._caller = work, Caller(plan)
        self._traces: dict[tuple[Mode, tuple[int, ...]], Traces] = defaultdict(Traces)
        self._samplers: dict[Mode, UpstreamSampler] = {}
        self._metrics: dict[Mode, Metrics] = {"train": {}, "validation": {}}
        self._adams: list[TracedAdam] = []
        self._settings: object = None
        # Whether torch's optimisers may have step counts or learning rates that the device does not have yet.
        self._needs_upload = True
        # The replays of which the optimisers and the totals have not heard yet.
        self._replays: Counter[tuple[Mode, CheckedProgram]] = Counter()
        self._logged_steps: list[tuple[int, Entries, Tensor]] = []
        self._outcome: Outcome
        self._kl_weight = self._caller.kl_weight()
        # Another plan may count the batches of an epoch, as a one-cycle schedule does.
        self.whole_epochs = type(plan).__module__.startswith("scvi.")

    # What Lightning and the loop call.

    def on_fit_start(self) -> None:
        self.upstream.on_fit_start()
        trainer = self.trainer
        self._totals = {mode: Totals(self.plan.device) for mode in self._metrics}
        self._has_traced_adam = self._takes_adam() and not watches_gradients(trainer, self.plan)
        if self.plan.automatic_optimization:
            has_step_schedule = any(config.interval == "step" for config in trainer.lr_scheduler_configs)
            self.whole_epochs = self.whole_epochs and self._has_traced_adam and not has_step_schedule

    def sampler(self, mode: Mode, make_loader: Callable[[], DataLoader | None]) -> Sampler | None:
        if (loader := make_loader()) is None:
            return None
        manager, device = self.splitter.adata_manager, self.trainer.strategy.root_device
        rows = self.splitter.train_idx if mode == "train" else self.splitter.val_idx
        sampler = self._samplers[mode] = UpstreamSampler(loader, manager, rows, device)
        if not hasattr(self, "_data"):
            self._data = Data(manager, device)
        return sampler

    def update(self, batch: StepInput, index: int) -> int:
        outcome = self._train(batch, index)
        if outcome.optimiser_steps or not self.plan.automatic_optimization:
            return outcome.optimiser_steps
        set_gradients(outcome.gradients)
        self.trainer.optimizers[0].step()
        return 1

    def training_step(self, batch: StepInput, batch_idx: int) -> Any:
        outcome = self._outcome = self._train(batch, batch_idx)
        if not self.plan.automatic_optimization:
            lightning_state.count_optimiser_steps(self.trainer, outcome.optimiser_steps)
            set_gradients(outcome.gradients)
        self._settle()
        for entry, value in zip(outcome.entries.numbers, outcome.values.clone(), strict=True):
            if entry.on_step:
                self.trainer.callback_metrics.update(dict.fromkeys((entry.name, entry.name_for("step")), value))
        return outcome.returned()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """With automatic optimisation the gradients exist already, and Lightning has just cleared them."""
        if not self.plan.automatic_optimization:
            self.upstream.backward(loss, *args, **kwargs)
        elif not self._outcome.optimiser_steps:
            set_gradients(self._outcome.gradients)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """If a replay has taken the step, the optimiser finds no gradients, but later callbacks do."""
        self.upstream.optimizer_step(*args, **kwargs)
        if self._outcome.optimiser_steps:
            set_gradients(self._outcome.gradients)

    def validation_step(self, batch: StepInput, batch_idx: int) -> Any:
        if batch_idx == 0:
            self._kl_weight = float(getattr(self.plan, "loss_kwargs", {}).get("kl_weight", self._caller.kl_weight()))
        return self._take("validation", batch, batch_idx).returned()

    def end_epoch(self, mode: Mode) -> None:
        self._settle()
        means = self._totals[mode].take_means()
        loss = next(value for entry, value in means.items() if entry.name == LOSS)
        if self.checks_the_loss and not math.isfinite(loss):
            raise not_finite(f"The {mode} loss became {loss}", self.plan.current_epoch)
        if mode == "train":
            write_steps(self.trainer.loggers, self._logged_steps, self.plan.current_epoch)
            self._logged_steps = []
        self.progress_bar_metrics = [entry.name_for("epoch") for entry in means if entry.prog_bar]
        self._metrics[mode] = {
            entry.name_for("epoch"): [means[entry]] for entry in means if entry.on_epoch and entry.logger
        }
        for entry, value in means.items():
            if entry.on_epoch and entry.name != LOSS and (entry.on_step or not entry.logger):
                self.plan.log(entry.name, value, logger=False, on_step=False, on_epoch=True, batch_size=1)

    def read_metrics(self, mode: Mode) -> Metrics:
        return self._metrics[mode]

    def finish(self) -> None:
        self._settle()
        self._traces.clear()
        self._clear_gradients()
        for name in ("_data", "_outcome"):
            vars(self).pop(name, None)

    # One step.

    def _parameters(self) -> list[Tensor]:
        return list(self.plan.parameters())

    def _takes_adam(self) -> bool:
        return all(map(is_plain_adam, self.trainer.optimizers))

    def _make_adams(self) -> list[TracedAdam]:
        return [TracedAdam([optimiser], self.plan.device) for optimiser in self.trainer.optimizers]

    def _clear_gradients(self) -> None:
        set_gradients(dict.fromkeys(self._parameters()))

    def _compute(self, call: Call, batch: Any, index: Any) -> Outcome:
        """Run the plan's step. This is the function that is traced."""
        if call.mode == "train" and (self.plan.automatic_optimization or not call.is_eager):
            self._clear_gradients()
        loss = self._caller.run(call, batch, index)
        if call.mode == "train" and self.plan.automatic_optimization:
            if call.adams:
                call.step(call.adams[0])
            else:
                call.take_gradients(self._parameters())
        return call.outcome(loss, self._totals[call.mode])

    def _train(self, batch: StepInput, index: int) -> Outcome:
        self._kl_weight = self._caller.kl_weight()
        outcome = self._take("train", batch, index)
        if (step := lightning_state.logging_step(self.trainer)) is not None:
            self._logged_steps.append((step, outcome.entries, outcome.values.clone()))
        return outcome

    def _take(self, mode: Mode, batch: StepInput, index: int) -> Outcome:
        """Take a step, as a replay if a trace serves or is worth making, and otherwise eagerly."""
        if index == 0 or not self.whole_epochs:
            self._follow_changes(mode)
        minibatches = [part.minibatch for part in batches_of(batch)]
        sizes = tuple(len(minibatch.slots) for minibatch in minibatches)
        traces = self._traces[mode, sizes]
        numbers = Numbers(self._kl_weight, self.plan.current_epoch, self.plan.global_step, index)

        def eager(**options: Any) -> Outcome:
            tensors = [self._data.load(minibatch.slots) for minibatch in minibatches]
            return self._compute(Call(mode, sizes[0], **options), shaped_like(batch, tensors), index)

        def traced(*numbers: Tensor) -> Outcome:
            call = Call(mode, sizes[0], Numbers(*numbers), self._adams_of(mode))
            outcome = self._compute(call, shaped_like(batch, [each.batch() for each in traces.inputs]), numbers[-1])
            self._clear_gradients()
            return outcome

        for inputs, minibatch in zip(traces.inputs, minibatches, strict=False):
            inputs.fill(minibatch)
        checked = traces.find(numbers)
        if not (checked and checked.is_checked) and self._is_worth_compiling(mode, sizes):
            self._data.upload(max(sizes))
            traces.inputs = traces.inputs or [Inputs(self._data, minibatch) for minibatch in minibatches]
            with self._falling_back(mode, traces):
                with self._tracing():
                    checked = checked or traces.add(traced, self.plan, numbers, *self._compile_arguments)
                checked.check(lambda given: eager(adams=self._adams_of(mode), given=given))
                if checked.is_checked:
                    report_fast_path("scvi", self._work, "its step was traced and fused")
        if checked and checked.is_checked:
            return self._replay(mode, checked)
        self._settle()
        outcome = eager()
        self._totals[mode].count(outcome.entries, 1)
        traces.has_run, self._needs_upload = True, True
        return outcome

    def _adams_of(self, mode: Mode) -> list[TracedAdam]:
        return self._adams if mode == "train" else []

    def _replay(self, mode: Mode, checked: CheckedProgram) -> Outcome:
        if mode == "train" and self._needs_upload:
            self._upload_optimisers()
        if mode == "train" and "kl_weight" in getattr(self.plan, "loss_kwargs", ()):
            self.plan.loss_kwargs["kl_weight"] = self._kl_weight
        self._replays[mode, checked] += 1
        return checked.program.replay()

    # Keeping the traces right.

    def _is_worth_compiling(self, mode: Mode, sizes: tuple[int, ...]) -> bool:
        if (traces := self._traces[mode, sizes]).has_given_up or not traces.has_run:
            return False
        trainer = self.trainer
        epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - trainer.current_epoch
        if mode == "validation":
            epochs /= trainer.check_val_every_n_epoch or 1
        return epochs * self._samplers[mode].steps_by_sizes[sizes] >= MIN_STEPS

    @contextlib.contextmanager
    def _falling_back(self, mode: Mode, traces: Traces) -> Iterator[None]:
        self._settle()
        self._upload_optimisers()
        gradients = {parameter: parameter.grad for parameter in self._parameters()}
        try:
            yield
        except NotCovered as reason:
            traces.give_up()
            work = self._work if mode == "train" else self._work.replace("Training", "Validating")
            report_fallback("scvi", work, reason)
        finally:
            set_gradients(gradients)

    def _tracing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _read_settings(self) -> object:
        """Return what a trace takes as fixed of the optimisers."""
        optimisers = [
            (each, is_plain_adam(each), [(id(group), len(group["params"])) for group in each.param_groups])
            for each in self.trainer.optimizers
        ]
        return optimisers, [adam.settings() for adam in self._adams]

    def _follow_changes(self, mode: Mode) -> None:
        """Drop the traces that a callback has made stale. Only callbacks run between two of Lightning's batches."""
        self._needs_upload = True
        if has_other_optimisers := self._read_settings() != self._settings:
            self._adams = []
        for (own_mode, _), traces in self._traces.items():
            if has_other_optimisers and own_mode == "train":
                traces.keep(lambda _: False)
            elif own_mode == mode:
                traces.keep(CheckedProgram.is_current)

    def _upload_optimisers(self) -> None:
        """Tell the device of the steps that torch's optimisers have taken, and of their learning rates."""
        if not self._adams and self._has_traced_adam and self._takes_adam():
            self._adams = self._make_adams()
        for adam in self._adams:
            adam.upload()
        self._settings, self._needs_upload = self._read_settings(), False

    def _settle(self) -> None:
        """Tell torch's optimisers and the totals of the replays so far."""
        for (mode, checked), steps in self._replays.items():
            outcome = checked.program.results
            self._totals[mode].count(outcome.entries, steps)
            for adam in self._adams:
                adam.count(list(outcome.gradients), steps)
        self._replays.clear()
