"""Put a step into upstream's own plan and splitter, by giving each a subclass of its class for the length of a run."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from scvi.dataloaders import DeviceBackedDataSplitter

from .._upstream import lightning as lightning_state
from .callbacks import acts_on_each_step, monitor_rates
from .history import LateHistory
from .rows import LazyTensors, RowLoader, StepInput, WholeEpoch, batches_of, is_lightning
from .step import Mode, Step


class _Run:
    """What the loop knows of a run. The plan and the splitter share it."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.history = LateHistory(step.progress_bar_metrics)
        # The modes whose epoch has taken a minibatch and has not ended.
        self.open_epochs: set[Mode] = set()
        self.batch: StepInput | None = None


class _Mixin:
    """The first base of a class that ``_mixed_class`` makes."""

    _run: _Run
    _recipe: tuple[type, type, type]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """Let a spawned process make the class anew, since pickle cannot find it by name."""
        return _blank, self._recipe, self.__getstate__()


class _Upstream:
    """Gives the methods that a plan has from its own class."""

    def __init__(self, plan: LightningModule) -> None:
        self._plan = plan

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(super(type(self._plan).__bases__[1], self._plan), name)


class _PlanMixin(_Mixin):
    """Runs several minibatches as one Lightning batch, and asks the step for its metrics."""

    trainer: Trainer
    current_epoch: int

    def log(self, *arguments: Any, batch_size: int | None = None, **options: Any) -> None:
        """Log with the batch's size given, since Lightning would load the batch to find it."""
        if batch_size is None and (batch := self._run.batch) is not None:
            batch_size = len(batches_of(batch)[0].minibatch.rows)
        super().log(*arguments, batch_size=batch_size, **options)  # type: ignore[misc]

    def _each(self, mode: Mode, batch: StepInput | WholeEpoch, index: int) -> Iterator[tuple[StepInput, int, bool]]:
        """Yield each minibatch of a Lightning batch, with its index in the epoch and whether it is the batch's last."""
        inputs = batch.inputs if isinstance(batch, WholeEpoch) else [batch]
        for offset, self._run.batch in enumerate(inputs):
            self._run.open_epochs.add(mode)
            yield inputs[offset], index + offset, offset + 1 == len(inputs)

    def training_step(self, batch: StepInput | WholeEpoch, batch_idx: int) -> Any:
        step = self._run.step
        for each, index, is_last in self._each("train", batch, batch_idx):
            if index > batch_idx:
                monitor_rates(self.trainer)
            if is_last:
                output = super().training_step(each, index)  # type: ignore[misc]
            else:
                lightning_state.count_minibatch(self.trainer, step.update(each, index))
            if step.reads_late and step.is_due():
                self.write_history()
        if not step.reads_late and batch_idx + 1 == self.trainer.num_training_batches:
            # Validation and the callbacks' own ends of the epoch come before on_train_epoch_end.
            self._end_epoch("train")
        return output

    def validation_step(self, batch: StepInput | WholeEpoch, batch_idx: int) -> Any:
        for each, index, _ in self._each("validation", batch, batch_idx):
            output = super().validation_step(each, index)  # type: ignore[misc]
        if lightning_state.is_last_validation_batch(self.trainer):
            self._end_epoch("validation")
        return output

    def on_train_epoch_end(self) -> None:
        self._end_epoch("train")
        super().on_train_epoch_end()  # type: ignore[misc]

    def on_validation_epoch_end(self) -> None:
        self._end_epoch("validation")
        super().on_validation_epoch_end()  # type: ignore[misc]

    def _end_epoch(self, mode: Mode) -> None:
        run, step = self._run, self._run.step
        if mode not in run.open_epochs:
            return
        run.open_epochs.remove(mode)
        step.end_epoch(mode)
        if step.reads_late:
            run.history.end_epoch(mode, self.trainer)
            return
        for name, values in step.read_metrics(mode).items():
            is_shown = name in step.progress_bar_metrics
            self.log(name, values[-1], prog_bar=is_shown, on_step=False, on_epoch=True, batch_size=1)

    def write_history(self) -> None:
        """Wait for the metrics of a step that reads late, and write them to the history and the progress bar."""
        for mode in self._run.history.modes:
            self._run.history.write(mode, self._run.step.read_metrics(mode), self.trainer)


class _SplitterMixin(_Mixin):
    """Gives Lightning row numbers in place of the data."""

    def _loader(self, mode: Mode, make_loader: Callable[[], Any]) -> Any:
        if not is_lightning(sys._getframe(2)):
            return make_loader()
        sampler = self._run.step.sampler(mode, make_loader)
        return None if sampler is None else RowLoader(sampler, self._run.step.whole_epochs)

    def train_dataloader(self) -> Any:
        return self._loader("train", super().train_dataloader)  # type: ignore[misc]

    def val_dataloader(self) -> Any:
        """If the plan has no validation step, only callbacks ask for this, and they get upstream's loader."""
        make_loader = super().val_dataloader  # type: ignore[misc]
        return self._loader("validation", make_loader) if _validates(type(self._run.step.plan)) else make_loader()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        self._run.batch = batch.inputs[-1] if isinstance(batch, WholeEpoch) else batch
        return batch

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch


class _DeviceBackedMixin(_SplitterMixin):
    """Also keeps a splitter from making a dense copy of all counts on the device, unless a callback reads that."""

    adata_manager: Any

    def _get_tensor_dict(self, indices: np.ndarray, device: torch.device) -> LazyTensors | None:
        return LazyTensors(self.adata_manager, indices, device) if len(indices) else None


def _validates(plan_class: Any) -> bool:
    return plan_class.validation_step is not LightningModule.validation_step


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda plan, /, *arguments, **options: getattr(plan._run.step, name)(*arguments, **options)


@functools.cache
def _mixed_class(mixin: type, upstream: type, step_class: type) -> type:
    """Return a class that looks a method up in the mixin, then among the step's hooks, and then in upstream's class."""
    methods = (name for name, _ in inspect.getmembers(step_class, inspect.isfunction) if name not in vars(Step))
    hooks = {name: _forwarded(name) for name in methods if not name.startswith("_") and hasattr(upstream, name)}
    with_hooks = type(upstream.__name__, (upstream,), hooks)
    namespace: dict[str, Any] = {"_recipe": (mixin, upstream, step_class)}
    if mixin is _PlanMixin and not _validates(with_hooks):
        # Lightning validates whenever a class has this method of its own.
        namespace["validation_step"] = LightningModule.validation_step
    return type(upstream.__name__, (mixin, with_hooks), namespace)


def _blank(*recipe: type) -> object:
    """Return an empty instance of a mixed class, for pickle to fill."""
    return object.__new__(_mixed_class(*recipe))


@contextlib.contextmanager
def _mixed_into(target: Any, mixin: type, step_class: type, run: _Run) -> Iterator[None]:
    upstream: type = type(target)
    target.__class__, target._run = _mixed_class(mixin, upstream, step_class), run
    try:
        yield
    finally:
        target.__class__ = upstream
        del target._run


class _EndOfRun(Callback):
    """Lets the other callbacks find the run complete, however it ends. It goes first."""

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._run.step.finish()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        pl_module._run.step.abandon()


def step_of(plan: LightningModule) -> Step | None:
    """Return the step that a plan is running, or None if it runs upstream's."""
    return plan._run.step if isinstance(plan, _PlanMixin) else None


@contextlib.contextmanager
def installed(step: Step, trainer: Any) -> Iterator[None]:
    """Make the step's plan and splitter run it. Afterwards, the model's ``trainer`` holds upstream's own again."""
    run = _Run(step)
    step.whole_epochs = step.whole_epochs and not acts_on_each_step(trainer, step.plan)
    spares_the_copy = isinstance(step.splitter, DeviceBackedDataSplitter) and not step.follows_upstreams_loader
    splitter_mixin = _DeviceBackedMixin if spares_the_copy else _SplitterMixin
    step.upstream = _Upstream(step.plan)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_mixed_into(step.plan, _PlanMixin, type(step), run))
        stack.enter_context(_mixed_into(step.splitter, splitter_mixin, Step, run))
        trainer.callbacks.insert(0, end := _EndOfRun())
        # Lightning replaces the list when the run begins.
        stack.callback(lambda: trainer.callbacks.remove(end))
        if step.whole_epochs:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"The number of training batches \(1\) is smaller")
        stack.enter_context(step.running())
        yield
