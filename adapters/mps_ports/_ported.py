"""Port one object in place, by giving it a subclass of its class."""

import copy
import copyreg
import functools
from collections.abc import Callable, Mapping
from typing import Any


class Ported:
    """A copy stays ported. A pickle is upstream's, so it loads without mps-ports."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[call-overload]
        return twin

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return vars(copyreg)["_reconstructor"], (upstream_class(self), object, None), self.__getstate__()


Overrides = Callable[[type], Mapping[str, Any]]


@functools.cache
def _subclass(kind: type, overrides: Overrides) -> type:
    return type(kind.__name__, (Ported, kind), dict(overrides(kind)))


def upstream_class(target: object) -> type:
    return type(target).__bases__[1] if isinstance(target, Ported) else type(target)


def port_in_place(target: object, overrides: Overrides) -> None:
    """``overrides`` gives the new methods for a class. Porting twice changes nothing."""
    if not isinstance(target, Ported):
        kind: type = type(target)
        target.__class__ = _subclass(kind, overrides)
