"""Lightning finds no CUDA, so the program's own mentions of it are mapped where they enter Lightning."""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from .._core.changes import Change
from .._core.on_import import on_import, when_imported
from .._core.wrapping import Method
from . import _upstream
from ._devices import check_only_gpu, with_mps_devices


def _cuda(_: Method, module: torch.nn.Module, device: Any = None) -> torch.nn.Module:
    check_only_gpu("cuda()", device)
    return module.to(torch.device("mps", 0))


def _changes_under(trainer: str, fabric: str) -> Iterator[Change]:
    wrappers: dict[_upstream.Private, Method] = {
        _upstream.TRAINER_INIT.under(trainer): with_mps_devices,
        _upstream.FABRIC_INIT.under(fabric): with_mps_devices,
        _upstream.MODULE_CUDA.under(fabric): _cuda,
        _upstream.MODULE_TO.under(fabric): with_mps_devices,
    }
    # Each waits for its own module, since Lightning's packages may be half imported when torch's import patches.
    for name, wrapper in wrappers.items():
        yield on_import([name.module], functools.partial(name.wrap, wrapper))

    def warn_of_missing_modules(_: ModuleType) -> list[Change]:
        for name in wrappers:
            if name.module not in sys.modules:
                name.find()
        return []

    yield when_imported(f"{trainer}.trainer.trainer", warn_of_missing_modules)


def changes() -> Iterator[Change]:
    """Yield the rows for ``accelerator="cuda"`` and ``LightningModule.cuda()``, under both of Lightning's names."""
    yield from _changes_under("lightning.pytorch", "lightning.fabric")
    yield from _changes_under("pytorch_lightning", "lightning_fabric")
