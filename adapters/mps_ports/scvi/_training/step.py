"""What a model brings to the training loop."""

import abc
import contextlib
from collections.abc import Callable, Collection
from typing import Any, Literal

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from .rows import Sampler, StepInput

Mode = Literal["train", "validation"]
# Each metric's mean in each epoch so far, by its name in the model's history.
Metrics = dict[str, list[float]]


class Step(abc.ABC):
    """A model's fused step, for one run.

    For the length of the run, a subclass's public method takes the place of the plan's method of the same name. So it
    takes a minibatch in ``training_step`` and ``validation_step``, as a ``LightningModule`` does, and may define any
    other hook. Its batch is a ``StepInput``. What it does not define stays the plan's.

    Args:
        plan: Upstream's training plan, of any class.
        splitter: Upstream's data splitter, of any class.

    Attributes:
        upstream: During the run, this has the plan's own methods, as in ``self.upstream.training_step(batch, 0)``.
        fast_path: What ``status()`` says of the run, or None if the step reports that itself.
        follows_upstreams_loader: Whether its sampler needs that loader, which the splitter must then prepare.
        reads_late: Whether nothing needs an epoch's metrics when it ends. They are then read only when ``is_due``
            and at the end of the run, and go straight to the history. Otherwise Lightning logs them each epoch.
        whole_epochs: Whether an epoch runs as one Lightning batch, with ``update`` for all but its last minibatch. No
            callback then runs between two steps. The loop turns this off if anything acts on each step.
        progress_bar_metrics: The names of the metrics that the progress bar shows.
    """

    upstream: Any
    fast_path: str | None = "a fused step"
    follows_upstreams_loader = False
    reads_late = False
    whole_epochs = True
    progress_bar_metrics: Collection[str] = ()

    def __init__(self, plan: LightningModule, splitter: LightningDataModule) -> None:
        self.plan: Any = plan
        self.splitter: Any = splitter

    @property
    def trainer(self) -> Trainer:
        """The run's trainer, once the run has begun."""
        return self.plan.trainer

    @abc.abstractmethod
    def read_metrics(self, mode: Mode) -> Metrics:
        """Wait for the device, and return the metrics of all epochs for which ``end_epoch`` has been called."""

    @abc.abstractmethod
    def end_epoch(self, mode: Mode) -> None:
        """Note that an epoch has ended, after at least one minibatch. This must not wait if the step reads late."""

    def is_due(self) -> bool:
        """Return whether a step that reads late needs ``read_metrics`` before its next minibatch."""
        return False

    def update(self, batch: StepInput, index: int) -> int:
        """Train on a minibatch that Lightning does not see, so that nothing else runs the backward pass or optimiser.

        This default suits manual optimisation, where ``training_step`` does all of that.

        Returns:
            The number of optimiser steps that did not go through Lightning's wrappers, which the loop then counts.
        """
        self.training_step(batch, index)  # type: ignore[attr-defined]
        return 0

    @abc.abstractmethod
    def sampler(self, mode: Mode, make_loader: Callable[[], DataLoader | None]) -> Sampler | None:
        """Return what chooses each step's rows, or None if there are none. ``make_loader`` gives upstream's loader."""

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Return a context for the whole run, in the process that called ``train``."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """End the run, before any callback hears of its end."""
        if self.reads_late:
            self.plan.write_history()

    def abandon(self) -> None:
        """End a run that an exception has cut short."""
        self.finish()
