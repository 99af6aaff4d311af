"""Load the next batch during the backward pass.

On a Mac, CAREamics uses no loader workers, so the GPU would stand idle while each batch is cut. The thread here
lives only as long as one backward pass and never touches ``mps``. The patches and their order stay upstream's.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.utils.data import DataLoader

from .._ported import port_in_place
from ._wrapping import Method, wrapped


class _Batches:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._next: Future[Any] | None = None

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        ready, self._next = self._next, None
        return ready.result() if ready else next(self._batches)

    @contextlib.contextmanager
    def loading_one(self) -> Iterator[None]:
        with ThreadPoolExecutor(1) as thread:
            self._next = self._next or thread.submit(next, self._batches)
            yield


class _Loader(DataLoader[Any]):
    batches: _Batches | None = None

    def __iter__(self) -> Any:
        self.batches = _Batches(super().__iter__())
        return self.batches


def _train_dataloader(upstream: Method, datamodule: Any) -> Any:
    loader = upstream(datamodule)
    if type(loader) is DataLoader and loader.num_workers == 0:
        loader.__class__ = _Loader
    return loader


def _overrides(kind: type) -> dict[str, Method]:
    return wrapped(kind, {"train_dataloader": _train_dataloader})


def allow_loading_ahead(datamodule: Any) -> None:
    port_in_place(datamodule, _overrides)


def loading_ahead(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Not beyond the epoch's last batch, which would use up random numbers that upstream does not."""
    loader = getattr(trainer, "train_dataloader", None)
    if not (isinstance(loader, _Loader) and loader.batches):
        return contextlib.nullcontext()
    device = trainer.strategy.root_device.type
    is_last = trainer.fit_loop.epoch_loop.batch_idx + 1 >= trainer.num_training_batches
    if is_last or device == "cpu" or (device == "mps" and loader.pin_memory):
        return contextlib.nullcontext()
    return loader.batches.loading_one()
