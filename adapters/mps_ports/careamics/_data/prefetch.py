"""Load the next batch while the GPU works on this one.

On a Mac, CAREamics uses no loader workers, so the GPU would stand idle while each batch is cut. The thread here
lives for one backward pass or one tile, and never touches ``mps``. The batches and their order stay upstream's.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from careamics.dataset.image_region_data import ImageRegionData
from careamics.lightning.data import CareamicsDataModule
from torch.utils.data import DataLoader

from ..._core.fallback import report_fallback
from ..._core.ported import port_in_place
from ..._core.wrapping import Method, wrapped

# The input patches and, in supervised training, their targets.
Batch = Sequence[ImageRegionData]


class _PrefetchingIterator:
    """An iterator whose next batch may already have been requested in another thread."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self.remaining = batches
        self.prefetched: Future[Batch] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        prefetched, self.prefetched = self.prefetched, None
        return prefetched.result() if prefetched else next(self.remaining)


class PrefetchingLoader(DataLoader[Batch]):
    """A ``DataLoader`` that lets ``prefetching`` reach its running iterator."""

    running_iterator: _PrefetchingIterator | None = None

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if self.num_workers:
            return super().__iter__()  # The workers already load ahead.
        self.running_iterator = _PrefetchingIterator(super().__iter__())
        return self.running_iterator

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickle as a plain ``DataLoader``, without the iterator, which torch cannot pickle."""
        state = {name: value for name, value in vars(self).items() if name != "running_iterator"}
        return object.__new__, (DataLoader,), state


@contextlib.contextmanager
def prefetching(loader: object, device: torch.device, prepare: Callable[[Batch], None] | None = None) -> Iterator[None]:
    """Load the next batch in another thread during the block.

    Args:
        loader: The trainer's loader. Nothing happens unless it is a ``PrefetchingLoader`` without workers.
        device: The device that works during the block. On the CPU there is no idle time to use.
        prepare: Further work to do on the batch in that thread.
    """
    if not isinstance(loader, PrefetchingLoader) or device.type == "cpu":
        yield
        return
    iterator = loader.running_iterator
    if iterator is None or iterator.prefetched:
        yield
        return
    if device.type == "mps" and loader.pin_memory:
        report_fallback("careamics", "Loading a batch", "pin_memory would make a second thread use mps")
        yield
        return

    def load() -> Batch:
        batch = next(iterator.remaining)
        if prepare:
            prepare(batch)
        return batch

    with ThreadPoolExecutor(1) as thread:
        iterator.prefetched = thread.submit(load)
        yield


def _train_dataloader(upstream: Method, datamodule: CareamicsDataModule) -> DataLoader[Batch]:
    loader = upstream(datamodule)
    if type(loader) is DataLoader:
        # Lightning keeps a record of plain assignments on the loader, which would put our class into its pickle.
        object.__setattr__(loader, "__class__", PrefetchingLoader)
    else:
        report_fallback("careamics", "Loading a batch", f"the data module has its own {type(loader).__name__}")
    return loader


def _overrides(datamodule_class: type) -> dict[str, Method]:
    return wrapped(datamodule_class, {"train_dataloader": _train_dataloader})


def allow_prefetching(datamodule: CareamicsDataModule) -> None:
    """Make the data module's training loader a ``PrefetchingLoader``."""
    port_in_place(datamodule, _overrides)
