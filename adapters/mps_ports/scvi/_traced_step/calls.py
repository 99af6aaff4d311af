"""Call a plan's own ``training_step`` or ``validation_step``, with its logs and its optimisers in our hands."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from ..._core.fallback import NotCovered, require_covered
from .._training.step import Mode
from .adam import TracedAdam
from .classification import with_traceable_metrics
from .logs import Entries, Entry, Totals

# The name under which the loss that a step returns is summed, for the check that it stays finite.
LOSS = "returned loss"
# A traced step may read these of its trainer, which stay the same through a run.
_TRAINER_SETTINGS = ("strategy", "callbacks", "max_epochs", "max_steps", "num_training_batches", "world_size")


class Numbers(NamedTuple):
    """What changes from step to step, outside the tensors. In a trace each is a tensor on the CPU."""

    kl_weight: Any
    current_epoch: Any
    global_step: Any
    batch_idx: Any


class Outcome(NamedTuple):
    """What a step gives.

    Attributes:
        entries: What it logs.
        values: The numbers among that, of which the last is its loss.
        gradients: Those that its optimisers get.
        optimiser_steps: How many of those steps it has taken without Lightning's knowledge.
        output: What it returns, with ``LOSS`` in the place of the loss.
    """

    entries: Entries
    values: Tensor
    gradients: dict[Tensor, Tensor]
    optimiser_steps: int
    output: Any

    def returned(self) -> Any:
        """Return what the plan's step would, in tensors that the next replay does not overwrite."""
        output = tree_map_only(Tensor, Tensor.clone, self.output)
        return tree_map_only(str, lambda text: self.values[-1].clone() if text is LOSS else text, output)


@dataclasses.dataclass
class Call:
    """One call of a step, which is either eager, traced, or the reference of a parity check.

    Attributes:
        mode: Whether it trains or validates.
        rows: The size of its batch.
        numbers: In a trace, what stands for the plan's numbers. Otherwise None.
        adams: What stands for each optimiser, in a trace and in a parity check. It is empty if they are Lightning's.
        given: In a parity check, the gradients that the optimisers get in the place of the step's own.
    """

    mode: Mode
    rows: int
    numbers: Numbers | None = None
    adams: Sequence[TracedAdam] = ()
    given: dict[Tensor, Tensor] | None = None
    logged: dict[Entry, Any] = dataclasses.field(default_factory=dict)
    gradients: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)
    optimiser_steps: int = 0
    cleared: set[TracedAdam] = dataclasses.field(default_factory=set)
    output: Any = LOSS

    @property
    def is_eager(self) -> bool:
        return self.numbers is None and self.given is None

    def take_gradients(self, parameters: Sequence[Tensor]) -> None:
        self.gradients |= {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}

    def step(self, adam: TracedAdam) -> None:
        """Take one optimiser's step, in a trace or a parity check."""
        stepped = [parameter for parameter in adam.parameters if parameter.grad is not None]
        require_covered(self.gradients.keys().isdisjoint(stepped), "it updates a parameter twice in one step")
        self.take_gradients(stepped)
        self.optimiser_steps += 1
        if self.given is None:
            return adam.step()
        for parameter in stepped:
            parameter.grad = self.given[parameter].clone()
        adam.reference_step()

    def outcome(self, loss: Tensor | float, totals: Totals) -> Outcome:
        entries, values = totals.add(self.logged | {Entry(LOSS, self.rows, logger=False): loss})
        return Outcome(entries, values, self.gradients, self.optimiser_steps, self.output)


class _Optimiser:
    """What ``optimizers()`` returns in a trace or a parity check."""

    def __init__(self, adam: TracedAdam, call: Call) -> None:
        self._adam, self._call = adam, call

    def zero_grad(self) -> None:
        self._call.cleared.add(self._adam)
        for parameter in self._adam.parameters:
            parameter.grad = None

    def step(self) -> None:
        require_covered(self._adam in self._call.cleared, "it may accumulate gradients")
        self._call.step(self._adam)


class _Trainer:
    """What ``trainer`` is in a trace, which must not freeze one of the real trainer's counters or skip a call."""

    def __init__(self, trainer: Any, numbers: Numbers) -> None:
        self.current_epoch, self.global_step = numbers.current_epoch, numbers.global_step
        vars(self).update({name: getattr(trainer, name) for name in _TRAINER_SETTINGS})

    def __getattr__(self, name: str) -> Any:
        raise NotCovered(f"its step uses the trainer's {name}")


def _number(name: str) -> property:
    def read(twin: Any) -> Any:
        numbers = type(twin).call.numbers
        return getattr(numbers, name) if numbers else getattr(super(_Twin, twin), name)

    return property(read)


class _Twin:
    """The mixin of a second object that shares a plan's attributes. Its class holds the ``call`` in progress."""

    call: Call
    kl_weight, current_epoch, global_step = _number("kl_weight"), _number("current_epoch"), _number("global_step")

    @property
    def trainer(self) -> Any:
        trainer = super().trainer  # type: ignore[misc]
        return _Trainer(trainer, self.call.numbers) if self.call.numbers else trainer

    @property
    def logger(self) -> Any:
        return self.trainer.logger

    @property
    def loggers(self) -> Any:
        return self.trainer.loggers

    def log(self, name: str, value: Any, prog_bar: bool = False, logger: bool | None = None, **options: Any) -> None:
        call = self.call
        on_step = call.mode == "train" if options.get("on_step") is None else options["on_step"]
        on_epoch = call.mode != "train" if options.get("on_epoch") is None else options["on_epoch"]
        is_mean = options.get("reduce_fx", "mean") in ("mean", torch.mean)
        has_lists = isinstance(value, Metric) and any(isinstance(each, list) for each in value.metric_state.values())
        if is_mean and not has_lists and not (on_step and (call.mode != "train" or isinstance(value, Metric))):
            entry = Entry(
                name, options.get("batch_size") or call.rows, on_step, on_epoch, prog_bar, logger is not False
            )
            require_covered(call.is_eager or entry not in call.logged, f"it logs {name} twice in one step")
            call.logged[entry] = value.detach().clone() if isinstance(value, Tensor) else value
        elif call.is_eager:
            options["batch_size"] = options.get("batch_size") or call.rows
            super().log(name, value, prog_bar, logger, **options)  # type: ignore[misc]
        else:
            raise NotCovered(f"it logs {name} as something other than a mean")

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        if self.call.is_eager:
            return super().optimizers(use_pl_optimizer)  # type: ignore[misc]
        require_covered(self.call.adams, "its optimisers are not plain Adam, or a callback watches them")
        optimisers = [_Optimiser(adam, self.call) for adam in self.call.adams]
        return optimisers if len(optimisers) > 1 else optimisers[0]

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.call.is_eager:
            return super().manual_backward(loss, *args, **kwargs)  # type: ignore[misc]
        loss.backward(*args, **kwargs)

    def lr_schedulers(self) -> Any:
        require_covered(self.call.is_eager, "its step uses a scheduler")
        return super().lr_schedulers()  # type: ignore[misc]

    def compute_and_log_metrics(self, *args: Any, **kwargs: Any) -> None:
        upstream = super().compute_and_log_metrics.__func__  # type: ignore[misc]
        (with_traceable_metrics(upstream) if self.call.numbers else upstream)(self, *args, **kwargs)


def _sharing_attributes(plan: LightningModule, *bases: type, **members: Any) -> Any:
    twin: Any = object.__new__(type(type(plan).__name__, (*bases, type(plan)), members))
    object.__setattr__(twin, "__dict__", vars(plan))
    return twin


class Caller:
    """Runs the steps of a plan. Make it while the plan has its own class.

    Attributes:
        kl_weight: Returns the plan's KL weight. The plan's own property would upload it, and the host would wait.
    """

    def __init__(self, plan: LightningModule) -> None:
        self.plan: Any = plan
        self._twin = _sharing_attributes(plan, _Twin)
        on_cpu = _sharing_attributes(plan, device=torch.device("cpu"))
        self.kl_weight: Callable[[], float] = lambda: float(getattr(on_cpu, "kl_weight", 1))

    def run(self, call: Call, batch: Any, index: Any) -> Tensor | float:
        """Run a step with its backward pass, and return its loss. With automatic optimisation, no optimiser steps."""
        type(self._twin).call = call
        kwargs = getattr(self.plan, "loss_kwargs", {})
        # A training step leaves its KL weight there, and a validation step reads it.
        kl_weight = kwargs.get("kl_weight")
        traced_weight = call.numbers.kl_weight if call.numbers and kl_weight is not None else None
        if traced_weight is not None and call.mode == "validation":
            kwargs["kl_weight"] = traced_weight
        try:
            output = (self._twin.training_step if call.mode == "train" else self._twin.validation_step)(batch, index)
            is_passed_on = traced_weight is None or kwargs["kl_weight"] is traced_weight
            require_covered(is_passed_on, "its loss does not get the plan's kl_weight")
        finally:
            if traced_weight is not None:
                kwargs["kl_weight"] = kl_weight
            del type(self._twin).call
        loss = output.get("loss") if isinstance(output, dict) else output
        loss = loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
        call.output = tree_map_only(Tensor, lambda each: LOSS if each is loss else each.detach(), output)
        if call.mode == "train" and not self.plan.automatic_optimization:
            require_covered(call.is_eager or 0 < call.optimiser_steps == len(call.adams), "it may accumulate gradients")
        elif call.mode == "train" and loss is not None:
            loss.backward()
        return next((v for e, v in call.logged.items() if e.name.endswith("_loss")), 0.0) if loss is None else loss
