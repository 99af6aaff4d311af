"""Look up upstream's private names, so that one which a release drops costs a fast path and not the import.

Each port gathers its calls of ``find_private`` in its ``_upstream.py``. A fast path calls ``require_private`` before it
changes anything, and reports the ``NotCovered`` like any other reason to take upstream's path.
"""

import operator
import pkgutil
from typing import Any, NoReturn

from .fallback import NotCovered


class _Missing:
    """The base of the placeholders. Each is a class, so that ``isinstance`` and a subclass's definition still work."""

    reason: str

    def __new__(cls, *_: object, **__: object) -> NoReturn:
        raise NotCovered(cls.reason)


def find_private(path: str) -> Any:
    """Return the object at a path such as ``"scvi.train._progress:ProgressBar"``, or a placeholder if there is none.

    Calling the placeholder raises ``NotCovered``.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return type("Missing", (_Missing,), {"reason": f"this release lacks {path.replace(':', '.')}"})


def is_missing(found: object) -> bool:
    """Return whether a result of ``find_private`` is a placeholder, or a subclass of one."""
    return isinstance(found, type) and issubclass(found, _Missing)


def require_private(*found: Any) -> None:
    """Raise ``NotCovered`` if any of these results of ``find_private`` is a placeholder."""
    for each in found:
        if is_missing(each):
            raise NotCovered(each.reason)


def require_attributes(target: object, *paths: str) -> None:
    """Raise ``NotCovered`` unless an object has each of these private attributes, such as ``"fit_loop._results"``."""
    for path in paths:
        try:
            operator.attrgetter(path)(target)
        except AttributeError:
            raise NotCovered(f"this release's {type(target).__name__} lacks {path}") from None
