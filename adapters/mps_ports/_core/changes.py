"""Reversible changes to upstream. Each is a context manager, which changes nothing until it is entered.

A patch table is an iterable of them. Building a table may import anything. Entering or leaving a change holds ``LOCK``
and must not import a framework: the thread that is importing it may be waiting for ``LOCK``, and both would hang.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Concatenate, ParamSpec

Change = AbstractContextManager[object]
LOCK = threading.RLock()

_ABSENT = object()
_P = ParamSpec("_P")


class _Change(AbstractContextManager[None]):
    """Unlike a generator's context manager, this is not undone by the garbage collector while Python shuts down."""

    def __init__(self, make: Callable[[ExitStack], None]) -> None:
        self._make = make

    def __enter__(self) -> None:
        with LOCK, ExitStack() as undo:
            self._make(undo)
            self._undo = undo.pop_all()

    def __exit__(self, *_: object) -> None:
        with LOCK:
            self._undo.close()


def change(make: Callable[Concatenate[ExitStack, _P], None]) -> Callable[_P, Change]:
    """Decorate a function that changes something, and pushes what undoes each step onto its first argument.

    The steps are undone in reverse when the context manager exits, or at once if the function raises.
    """

    @functools.wraps(make)
    def build(*args: _P.args, **kwargs: _P.kwargs) -> Change:
        return _Change(lambda undo: make(undo, *args, **kwargs))

    return build


def together(table: Iterable[Change]) -> Change:
    """Return one change that makes all of a table's changes or none, and undoes them in reverse."""
    rows: list[Change] = []
    for row in table:
        if isinstance(row, _Rebind) and rows and isinstance(rows[-1], _Rebind) and rows[-1].scope == row.scope:
            # Each rebinding searches thousands of modules, so neighbours share one search.
            rows[-1] = _Rebind(rows[-1].pairs + row.pairs, row.scope)
        else:
            rows.append(row)

    def make(undo: ExitStack) -> None:
        for row in rows:
            undo.enter_context(row)

    return _Change(make)


@dataclass(eq=False)
class _Replacement:
    previous: object


# The replacements in force for each attribute, oldest first, by the owner's id and the attribute's name.
_replacements: dict[tuple[int, str], list[_Replacement]] = {}


@change
def replace(undo: ExitStack, owner: Any, name: str, value: object, *, new: bool = False) -> None:
    """Set an attribute of a module or a class. Several replacements of one attribute can be undone in any order.

    Raises:
        AttributeError: If the owner lacks the attribute, unless ``new`` is set.
    """
    if not (new or hasattr(owner, name)):
        raise AttributeError(f"Cannot patch {owner.__name__}.{name}: this release of the framework lacks it.")
    # Reading the owner's own namespace lets a static or inherited method come back as it was.
    ours = _Replacement(vars(owner).get(name, _ABSENT))
    setattr(owner, name, value)
    in_force = _replacements.setdefault((id(owner), name), [])
    in_force.append(ours)

    @undo.callback
    def restore() -> None:
        position = in_force.index(ours)
        del in_force[position]
        if position < len(in_force):
            in_force[position].previous = ours.previous
        elif ours.previous is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, ours.previous)


def rebind(original: Any, replacement: Any, scope: str = "") -> Change:
    """Replace a function or a class under every name that a module has for it, so that import order does not matter.

    Undoing it also restores the original in modules that were imported in the meantime.

    Args:
        original: Upstream's object.
        replacement: Ours.
        scope: The only top-level package to search, such as "scvi". By default, all but mps_ports are searched.
    """
    return _Rebind([(original, replacement)], scope)


class _Rebind(_Change):
    def __init__(self, pairs: list[tuple[Any, Any]], scope: str) -> None:
        super().__init__(self._rebind)
        self.pairs, self.scope = pairs, scope

    def _rebind(self, undo: ExitStack) -> None:
        replacements = {id(original): replacement for original, replacement in self.pairs}
        found = _names_of([each for pair in self.pairs for each in pair], self.scope)
        undo.callback(self._restore, {(module, name) for module, name, value in found if id(value) not in replacements})
        # Writing to the namespace bypasses a module's own __setattr__, which could refuse halfway through the list.
        for module, name, value in found:
            _namespace(module)[name] = replacements.get(id(value), value)

    def _restore(self, imported_from_port: set[tuple[ModuleType, str]]) -> None:
        originals = {id(replacement): original for original, replacement in self.pairs}
        for module, name, replacement in _names_of([replacement for _, replacement in self.pairs], self.scope):
            original = originals[id(replacement)]
            # A module that uses the port's own name, such as CAREamistMPS, has asked for the port and keeps it.
            has_ports_name = name == replacement.__name__ != original.__name__
            if not has_ports_name and (module, name) not in imported_from_port:
                _namespace(module)[name] = original


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Return ``vars(module)`` without making a lazily loaded module load."""
    return object.__getattribute__(module, "__dict__")


def _names_of(objects: list[Any], scope: str) -> list[tuple[ModuleType, str, Any]]:
    """Return the module, the name and the value wherever one of these objects is held, outside mps_ports itself."""
    # This tells objects apart as `id` does, but runs no audit hook. filelock has one, which would run for each name.
    identity = object.__hash__
    ids = set(map(identity, objects))
    return [
        (module, name, value)
        for module_name, module in sys.modules.copy().items()
        if (package := module_name.partition(".")[0]) != "mps_ports" and scope in ("", package)
        # This passes over most modules without copying their names.
        if issubclass(type(module), ModuleType) and not ids.isdisjoint(map(identity, _namespace(module).values()))
        for name, value in _namespace(module).copy().items()
        if identity(value) in ids
    ]
