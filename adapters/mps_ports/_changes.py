"""The rows of a patch table."""

import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

_ABSENT = object()


class Change(Protocol):
    def check(self) -> None:
        """Raise if the change cannot be made."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


@dataclass
class Replace:
    """Set an attribute of a module or class. Unless it is ``new``, the owner must already have it."""

    owner: Any
    attribute: str
    replacement: Any
    new: bool = False
    _original: Any = field(default=_ABSENT, init=False)

    def check(self) -> None:
        if not (self.new or hasattr(self.owner, self.attribute)):
            raise AttributeError(
                f"Cannot patch {self.owner.__name__}.{self.attribute}: this release of the framework lacks it."
            )

    def apply(self) -> None:
        # From the owner's own namespace, so that a static or inherited method comes back as it was.
        self._original = vars(self.owner).get(self.attribute, _ABSENT)
        setattr(self.owner, self.attribute, self.replacement)

    def undo(self) -> None:
        if self._original is _ABSENT:
            delattr(self.owner, self.attribute)
        else:
            setattr(self.owner, self.attribute, self._original)


@dataclass
class Rebind:
    """Replace an object under every name that a module has for it, so that import order does not matter."""

    original: Any
    replacement: Any

    def check(self) -> None:
        """The original was found, or this row could not have been made."""

    def apply(self) -> None:
        self._asked_for_port = set(_names_of(self.replacement))
        for module, name in _names_of(self.original):
            setattr(module, name, self.replacement)

    def undo(self) -> None:
        """Modules imported in the meantime took the replacement too."""
        for module, name in set(_names_of(self.replacement)) - self._asked_for_port:
            if name != self.replacement.__name__ or name == self.original.__name__:
                setattr(module, name, self.original)


def _names_of(target: object) -> list[tuple[Any, str]]:
    return [
        (module, name)
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] != __package__ and issubclass(type(module), ModuleType)
        for name, value in list(object.__getattribute__(module, "__dict__").items())  # wakes no lazy module
        if value is target
    ]
