"""CAREamics on ``mps``."""

from typing import TYPE_CHECKING, Any

from ._compat import IS_CURRENT
from ._port import port

if TYPE_CHECKING:
    from ._careamist import CAREamistMPS

__all__ = ["CAREamistMPS", "port"]


def __getattr__(name: str) -> Any:
    if name != "CAREamistMPS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not IS_CURRENT:
        raise ImportError(
            'CAREamistMPS needs careamics 0.2 or later. With this release, call mps_ports.patch("careamics") '
            "and use upstream's CAREamist."
        )
    from ._careamist import CAREamistMPS

    return CAREamistMPS
