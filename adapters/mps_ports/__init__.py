"""Ports of scientific PyTorch models to Apple GPUs. Each framework has a subpackage."""

from typing import TYPE_CHECKING

from ._core.patching import patch, unpatch
from ._old_pickles import register_old_names as _register_old_names

if TYPE_CHECKING:
    from ._core.status import status

__all__ = ["patch", "status", "unpatch"]

_register_old_names()


def __getattr__(name: str) -> object:
    """Import ``status`` on first use, because it imports torch and the doctor must start even where torch cannot."""
    if name != "status":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._core.status import status

    return status
