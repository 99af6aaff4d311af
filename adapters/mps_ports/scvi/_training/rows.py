"""Upstream's minibatches, as row numbers on the device instead of copies of the data."""

import abc
import copy
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from scvi.data import AnnDataManager
from scvi.dataloaders import ConcatDataLoader, DataSplitter
from torch.utils.data import DataLoader

from mps_ops import svi

from ..._core.fallback import require_covered
from ..._core.views import package_of
from .._upstream.lightning import only_checks_iterability

# These change how rows are loaded, not which.
_HARMLESS_OPTIONS = {"batch_size", "num_workers", "persistent_workers", "prefetch_factor"}


def rows_per_step(splitter: DataSplitter) -> int:
    """Return the number of rows in a minibatch that is not cut short."""
    return min(splitter.n_train, splitter.data_loader_kwargs.get("batch_size") or splitter.n_train)


def check_loader_options(splitter: DataSplitter) -> None:
    """Raise ``NotCovered`` if the splitter passes its loaders an option that could change the minibatches."""
    others = {name for name, value in splitter.data_loader_kwargs.items() if value} - _HARMLESS_OPTIONS
    require_covered(not others, f"its data loader has {', '.join(sorted(others))}")


class LazyTensors(Mapping[str, torch.Tensor]):
    """The tensors that upstream's loader would give for some rows. They are loaded when they are first read."""

    def __new__(cls, *arguments: Any) -> Any:
        """scvi-tools moves a batch by calling its class with a dictionary of the moved tensors, which will do."""
        return arguments[0] if len(arguments) == 1 else super().__new__(cls)

    def __init__(self, manager: AnnDataManager, rows: np.ndarray, device: torch.device) -> None:
        self._manager, self._rows, self._device = manager, rows, device

    def _arrays(self) -> dict[str, np.ndarray]:
        return self._manager.create_torch_dataset()[self._rows]

    @functools.cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return {key: torch.as_tensor(array).to(self._device) for key, array in self._arrays().items()}

    def __getitem__(self, key: str) -> torch.Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._manager.data_registry)

    def __len__(self) -> int:
        return len(self._manager.data_registry)


class Batch(LazyTensors):
    """A step's row numbers, in ``minibatch``. To callbacks and to upstream's step it looks like upstream's batch."""

    def __init__(self, manager: AnnDataManager, minibatch: svi.Minibatch) -> None:
        super().__init__(manager, minibatch.rows, minibatch.device_slots.device)
        self.minibatch = minibatch


# A semi-supervised loader gives a pair: some of all rows, and some of the labelled ones. Others give a dictionary.
StepInput = Batch | tuple[Batch, ...] | dict[str, Batch]


def batches_of(step: StepInput) -> list[Batch]:
    """Return the minibatches of a step, in order."""
    return [step] if isinstance(step, Batch) else list(step.values() if isinstance(step, dict) else step)


def shaped_like(step: StepInput, parts: list[Any]) -> Any:
    """Return something for each of ``batches_of(step)``, in the arrangement of ``step``."""
    if isinstance(step, Batch):
        return parts[0]
    return dict(zip(step, parts, strict=True)) if isinstance(step, dict) else tuple(parts)


class Sampler(abc.ABC):
    """Says which rows each step of an epoch takes.

    Attributes:
        loader: Upstream's loader, if the order of the rows is that loader's.
    """

    loader: DataLoader | None = None

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of steps in an epoch."""

    @abc.abstractmethod
    def epoch(self) -> Iterator[StepInput]:
        """Yield the input of each step of the next epoch."""


class _Batches:
    """Stands for one of the loaders that a ``ConcatDataLoader`` joins."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)


class UpstreamSampler(Sampler):
    """Follows upstream's loader, so that one seed gives upstream's minibatches.

    Args:
        loader: An ``AnnDataLoader``, a ``ConcatDataLoader`` of several, or the loader of a splitter on the device.
        manager: What holds the data.
        rows: The rows that the last kind of loader runs over. The others know their own.
        device: Where the row numbers go, in one upload for each epoch and ``AnnDataLoader``.

    Attributes:
        steps_by_sizes: How many steps of the latest epoch have each tuple of minibatch sizes.
    """

    loader: Any

    def __init__(self, loader: DataLoader, manager: AnnDataManager, rows: np.ndarray, device: torch.device) -> None:
        self.loader, self._manager, self._rows, self._device = loader, manager, rows, device
        self.steps_by_sizes: Counter[tuple[int, ...]] = Counter()

    def __len__(self) -> int:
        return len(self.loader)

    def _batches(self, loader: Any) -> list[Batch]:
        rows = getattr(loader, "indices", self._rows)
        steps = [rows[positions] for positions in loader.sampler]
        keys = np.zeros(self._manager.adata.n_obs, np.int8)
        minibatches = svi.plan_minibatches(steps, len(rows), keys, 1, self._device)
        return [Batch(self._manager, minibatch) for minibatch in minibatches]

    def _inputs(self, loaders: list[DataLoader]) -> Iterator[StepInput]:
        parts = {loader: self._batches(loader) for loader in loaders}
        inputs: list[Any] = parts[loaders[0]]
        if isinstance(self.loader, ConcatDataLoader):
            joined, stand_ins = copy.copy(self.loader), {loader: _Batches(part) for loader, part in parts.items()}
            joined.dataloaders, joined.largest_dl = list(stand_ins.values()), stand_ins.get(self.loader.largest_dl)
            inputs = list(itertools.islice(joined, len(self)))
        self.steps_by_sizes = Counter(tuple(len(each.minibatch.slots) for each in batches_of(step)) for step in inputs)
        yield from inputs

    def epoch(self) -> Iterator[StepInput]:
        # As upstream, an epoch keeps the loaders that it began with, even if a callback then resamples the labels.
        loaders = list(getattr(self.loader, "dataloaders", [self.loader]))
        for _ in loaders:
            # A data loader draws this seed for its workers at once, and shuffles only when it is first read.
            torch.empty((), dtype=torch.int64, device="cpu").random_()
        return self._inputs(loaders)


class WholeEpoch:
    """The inputs of all steps of an epoch, which run as one Lightning batch."""

    def __init__(self, inputs: list[StepInput]) -> None:
        self.inputs = inputs


def is_lightning(caller: FrameType) -> bool:
    """Return whether Lightning's loop is asking for data. A callback that asks gets upstream's own loader."""
    return package_of(caller) == "lightning"


class RowLoader:
    """Stands in for a data loader.

    Args:
        sampler: What chooses the rows.
        whole_epochs: Whether a pass yields one ``WholeEpoch``, rather than the input of each step.
    """

    def __init__(self, sampler: Sampler, whole_epochs: bool) -> None:
        self._sampler, self._whole_epochs = sampler, whole_epochs

    def __len__(self) -> int:
        return min(1, len(self._sampler)) if self._whole_epochs else len(self._sampler)

    def __iter__(self) -> Iterator[StepInput | WholeEpoch]:
        if self._sampler.loader is not None and not is_lightning(sys._getframe(1)):
            return iter(self._sampler.loader)
        if only_checks_iterability(sys._getframe(1)):
            return iter(())
        inputs = self._sampler.epoch()
        return (WholeEpoch(list(each)) for each in [inputs]) if self._whole_epochs else inputs

    def __getattr__(self, name: str) -> Any:
        """Let a callback reach upstream's loader, as the one that resamples the labelled rows does."""
        if name.startswith("_") or self._sampler.loader is None:
            raise AttributeError(name)
        return getattr(self._sampler.loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty list. A trainer keeps its loaders after the run, and makes new ones for the next."""
        return list, ()
