"""Collect what a plan's step logs, sum it on the device, and read it once an epoch."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from mps_ops.runtime import hidden_from_the_caller


@dataclasses.dataclass(frozen=True)
class Entry:
    """One call of ``LightningModule.log``, without its value. ``weight`` is the batch size."""

    name: str
    weight: int
    on_step: bool = False
    on_epoch: bool = True
    prog_bar: bool = False
    logger: bool = True

    def name_for(self, interval: str) -> str:
        """Return the name of the value of a "step" or an "epoch". A value that has both gets two names."""
        return f"{self.name}_{interval}" if self.on_step and self.on_epoch else self.name


@dataclasses.dataclass(frozen=True)
class Entries:
    """All that one step logs: numbers, and torchmetrics' objects, which keep their own sums."""

    numbers: tuple[Entry, ...]
    metrics: tuple[tuple[Entry, Any], ...] = dataclasses.field(compare=False)


def write_steps(loggers: Sequence[Any], steps: list[tuple[int, Entries, Tensor]], epoch: int) -> None:
    """Give the loggers the values of some steps of an epoch, each with the number under which Lightning would."""
    for logger in loggers:
        # scvi-tools' own logger keeps one value for each epoch.
        for step, entries, values in steps[-1:] if hasattr(logger, "history") else steps:
            pairs = zip(entries.numbers, values.tolist(), strict=True)
            if logged := {entry.name_for("step"): value for entry, value in pairs if entry.on_step and entry.logger}:
                logger.log_metrics(logged | {"epoch": epoch}, step)


class Totals:
    """The weighted sums of what the steps of an epoch have logged."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._steps: Counter[Entries] = Counter()
        self._metrics: dict[Entry, Metric] = {}

    def add(self, logged: Mapping[Entry, Any]) -> tuple[Entries, Tensor]:
        """Add one step's values to the sums, in a way that can be traced, and return them of shape (numbers,)."""
        metrics = tuple((entry, value) for entry, value in logged.items() if isinstance(value, Metric))
        numbers = {entry: self._on_device(value) for entry, value in logged.items() if not isinstance(value, Metric)}
        if (names := tuple(entry.name for entry in numbers)) not in self._sums:
            with hidden_from_the_caller(), torch.inference_mode(False):
                self._sums[names] = torch.zeros(len(names), device=self._device)
        self._sums[names] += torch.stack([value * entry.weight for entry, value in numbers.items()])
        return Entries(tuple(numbers), metrics), torch.stack(list(numbers.values()))

    def _on_device(self, value: Tensor | float) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), float(value), device=self._device)
        return value.detach().reshape(()).float().to(self._device)

    def count(self, entries: Entries, steps: int) -> None:
        """Note that the sums now hold this many more steps that logged these entries."""
        self._steps[entries] += steps
        self._metrics.update(entries.metrics)

    def take_means(self) -> dict[Entry, float]:
        """Wait for the device, return each entry's mean or each metric's value, and start again from zero."""
        parts = [part for metric in self._metrics.values() for part in metric.modules() if isinstance(part, Metric)]
        for part in parts:
            part.compute_with_cache = False
        computed = [metric.compute().reshape(1).float() for metric in self._metrics.values()]
        values = torch.cat([*self._sums.values(), *computed]).tolist()
        sums, weights, entries = Counter[str](), Counter[str](), {}
        for name in (name for names in self._sums for name in names):
            sums[name] += values.pop(0)
        for logged, steps in self._steps.items():
            for entry in logged.numbers:
                weights[entry.name] += steps * entry.weight
                entries[entry.name] = entry
        means = {entry: sums[name] / weights[name] for name, entry in entries.items()}
        means |= zip(self._metrics, values, strict=True)
        # A metric's own reset would give it new tensors, which a replay would not see.
        with torch.inference_mode():
            torch._foreach_zero_(list(self._sums.values()))
            for part in dict.fromkeys(parts):
                for name, default in part._defaults.items():
                    getattr(part, name).copy_(default)
        self._steps.clear()
        self._metrics.clear()
        return means
