"""CAREamics on ``mps``."""

from typing import TYPE_CHECKING

# This comes first, because it names the extra to install if CAREamics is missing.
from ._compat import IS_CURRENT
from ._in_place import port

if TYPE_CHECKING:
    from ._careamist import CAREamistMPS

__all__ = ["CAREamistMPS", "port"]


def __getattr__(name: str) -> "type[CAREamistMPS]":
    """Import ``CAREamistMPS`` on first use, so that the rest of the port also works with releases before 0.2."""
    if name != "CAREamistMPS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not IS_CURRENT:
        raise ImportError(
            'CAREamistMPS needs careamics 0.2 or later. With this release, call mps_ports.patch("careamics") '
            "and use upstream's CAREamist."
        )
    from ._careamist import CAREamistMPS

    return CAREamistMPS
