"""Port one object in place, by giving it a subclass of its class."""

import copy
import copyreg
import functools
from collections.abc import Callable, Mapping
from typing import Any

from .wrapping import Method, unwrapped


class Ported:
    """The mixin of a ported object. A deep copy stays ported, but a pickle names upstream's class and needs no port."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = memo[id(self)] = object.__new__(type(self))
        # The subclass that a parametrization makes of a ported layer refuses to give its state.
        vars(duplicate).update(copy.deepcopy(super().__getstate__(), memo))  # type: ignore[call-overload]
        return duplicate

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return vars(copyreg)["_reconstructor"], (upstream_class(self), object, None), self.__getstate__()


# Takes upstream's class, and returns the methods that replace its own.
Overrides = Callable[[type], Mapping[str, Any]]


def _following(cls: type, name: str, method: Method) -> Method:
    """Make a wrapped method call whatever ``cls`` has under its name at the time, which a program may replace."""
    if (wrapper := getattr(method, "_wrapper", None)) is None:
        return method

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(unwrapped(getattr(cls, name)), *arguments, **options)

    call.__dict__ = dict(vars(method))
    return call


@functools.cache
def _subclass(cls: type, overrides: Overrides) -> type:
    """Create the ported class once, so that objects of one class still share a class afterwards."""
    methods = {name: _following(cls, name, method) for name, method in overrides(cls).items()}
    return type(cls.__name__, (Ported, cls), methods)


def upstream_class(target: object) -> type:
    """Return the class that an object had before it was ported, or its own class if it is not ported."""
    # Others may subclass a ported class in turn, as torch's parametrizations do. Such a class is their own.
    bases = type(target).__bases__
    return bases[1] if bases[:1] == (Ported,) else type(target)


def port_in_place(target: object, overrides: Overrides) -> None:
    """Change an object's class to a subclass with our methods. Porting twice changes nothing.

    Args:
        target: The object.
        overrides: Takes the object's class, and returns the new methods by name.
    """
    if not isinstance(target, Ported):
        cls: type = type(target)
        target.__class__ = _subclass(cls, overrides)
