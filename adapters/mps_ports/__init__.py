"""Ports of scientific PyTorch models to Apple GPUs. Each framework has a subpackage."""

import importlib
from typing import TYPE_CHECKING

from ._core.patching import patch, unpatch
from ._old_pickles import register_old_names as _register_old_names

if TYPE_CHECKING:
    from ._core.status import status
    from ._port import port

__all__ = ["patch", "port", "status", "unpatch"]

_LAZY_NAMES = {"status": "._core.status", "port": "._port"}

_register_old_names()


def __getattr__(name: str) -> object:
    """Import these on first use, because they import torch and the doctor must start even where torch cannot."""
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)
