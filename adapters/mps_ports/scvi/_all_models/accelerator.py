"""Choose scvi-tools' ``accelerator``, whose "auto" means the CPU on a Mac, and the processes under torchrun."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy

from ..._core.device import default_device


def _from_use_gpu(use_gpu: bool | int | str | None) -> dict[str, Any]:
    """Translate ``use_gpu`` of older tutorials, which is a flag, a GPU's index or a device's name."""
    if use_gpu is None or isinstance(use_gpu, bool):
        return {"accelerator": "cpu"} if use_gpu is False else {}
    if isinstance(use_gpu, int):
        return {"accelerator": "gpu", "device": [use_gpu]}
    device = torch.device(use_gpu)
    return {"accelerator": device.type, **({"device": [device.index]} if device.index else {})}


def with_accelerator(options: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of ``options`` with an explicit accelerator, and without ``use_gpu``."""
    options = dict(options)
    legacy = _from_use_gpu(options.pop("use_gpu", None))
    if options.get("accelerator") in (None, "auto"):
        options |= {"accelerator": default_device().type, **legacy}
    return options


def with_torchruns_processes(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of ``train`` with all of torchrun's processes in one run, if torchrun has started several.

    A call that names a ``device``, or a ``strategy`` that is no kind of "ddp", has said what it wants and is left so.
    """
    processes = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    strategy = options.get("strategy", "ddp")
    is_ddp = "ddp" in strategy if isinstance(strategy, str) else isinstance(strategy, DDPStrategy)
    if processes == 1 or options.get("device", "auto") != "auto" or not is_ddp:
        return options
    per_machine = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"num_nodes": processes // per_machine, **options, "strategy": strategy, "device": per_machine}


@contextlib.contextmanager
def without_mps_warning() -> Iterator[None]:
    """Hide scvi-tools' warning that operators may be missing on ``mps``, since these models use none of those."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`accelerator` has been set to `mps`")
        yield
