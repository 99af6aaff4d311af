"""YOLOX on ``mps``. ``port`` and ``postprocess`` need torch alone, so they also serve a vendored copy."""

from typing import TYPE_CHECKING, Any

from .._releases import warn_if_untested
from ._head import port
from ._postprocess import postprocess

if TYPE_CHECKING:
    from ._detector import Detector

__all__ = ["Detector", "port", "postprocess"]

warn_if_untested("yolox")


def __getattr__(name: str) -> Any:
    if name != "Detector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _compat  # noqa: F401  (names the extra if it is missing)
    from ._detector import Detector

    return Detector
