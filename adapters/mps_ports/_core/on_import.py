"""Act when the program first imports a module, so that a module which it never imports costs nothing."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .changes import LOCK, Change, change, together


@dataclass(eq=False)
class _Hook:
    """A patch table that waits for an import. See ``on_import``."""

    names: Sequence[str]
    supplied: Sequence[str]
    table: Callable[[], Iterable[Change]]
    undo: ExitStack
    # The threads that are building the table. Their own imports must not start it again.
    builders: set[int] = field(default_factory=set)


_hooks: list[_Hook] = []


def _hooks_for(is_wanted: Callable[[str], object]) -> list[_Hook]:
    """Return the hooks that wait for a wanted module. This takes no lock, since a finder holds Python's import lock."""
    hooks = [hook for hook in _hooks.copy() if threading.get_ident() not in hook.builders]
    return [hook for hook in hooks if any(map(is_wanted, hook.names))]


def _run(hooks: list[_Hook]) -> None:
    """Build each table and apply it. Two threads may build one at once, and the first to finish applies it."""
    with ExitStack() as cleanup:
        for hook in hooks:
            hook.builders.add(threading.get_ident())
            cleanup.callback(hook.builders.discard, threading.get_ident())
        for hook in hooks:
            cleanup.callback(_remove, hook)
            changes = together(hook.table() if hook in _hooks else ())
            with LOCK:
                if hook in _hooks:
                    hook.undo.enter_context(changes)
                    _remove(hook)


class _Loader:
    """Run a module's hooks, and then hand over the module that an ordinary import gives.

    Python asks for ``create_module`` before it lists a module in ``sys.modules``. A hook can therefore prepare
    the import, do the import itself, and change the finished module, all before the program sees it.
    """

    def __init__(self, stock: object) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        _run(_hooks_for(spec.name.__eq__))
        module = importlib.import_module(spec.name)
        self._own_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        """The module has run already. Give it back its own spec, which Python has just overwritten with ours."""
        module.__spec__ = self._own_spec


class _Finder:
    """Find an awaited module as Python would, but give it our loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (hooks := _hooks_for(name.__eq__)):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None and any(name in hook.supplied for hook in hooks):
            spec = ModuleSpec(name, None, origin="mps-ports")
        # A plain folder of that name, such as one of data, has no origin.
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


def _update_finder() -> None:
    # This makes a new list, because another thread's import may be looping over the old one.
    others = [finder for finder in sys.meta_path if finder is not _FINDER]
    sys.meta_path = [_FINDER, *others] if _hooks else others


@change
def add_finder(undo: ExitStack, finder: Any) -> None:
    """Put a finder just before the one that searches ``sys.path``, and so after any that wraps the others."""
    finders: list[Any] = sys.meta_path
    place = finders.index(PathFinder) if PathFinder in finders else len(finders)
    sys.meta_path = [*finders[:place], finder, *finders[place:]]
    undo.callback(lambda: setattr(sys, "meta_path", [each for each in sys.meta_path if each is not finder]))


def find_after(finder: object, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    """Return what the finders that come after ``finder`` find."""
    finders: list[Any] = sys.meta_path
    for later in finders[finders.index(finder) + 1 :] if finder in finders else ():
        if hasattr(later, "find_spec") and (spec := later.find_spec(name, path, target)):
            return spec
    return None


def _remove(hook: _Hook) -> None:
    with LOCK:
        if hook in _hooks:
            _hooks.remove(hook)
            _update_finder()


@change
def on_import(
    undo: ExitStack, names: Sequence[str], table: Callable[[], Iterable[Change]], supplied: Sequence[str] = ()
) -> None:
    """Build and apply a table just before the first import of any of these modules.

    If one of them is imported already, the next call of ``catch_up`` does so. ``patch()`` makes that call.

    Args:
        undo: See ``change``.
        names: The modules' full names. They need not be installed.
        table: Returns the changes. It may import those modules itself.
        supplied: More such modules, which ``table`` makes importable if they are not installed.
    """
    hook = _Hook([*names, *supplied], supplied, table, undo.enter_context(ExitStack()))
    _hooks.append(hook)
    undo.callback(_remove, hook)
    _update_finder()


def when_imported(name: str, table: Callable[[ModuleType], Iterable[Change]], importers: Sequence[str] = ()) -> Change:
    """Change a module only once the program imports it.

    Args:
        name: The module's full name. It need not be installed.
        table: Takes the module, and returns the changes.
        importers: Modules that import it, and that ``table`` needs whole. Importing one makes the changes first.
    """
    return on_import([name, *importers], lambda: table(importlib.import_module(name)))


def catch_up() -> None:
    """Apply the tables that wait for a module which is imported already. The caller must not hold ``LOCK``."""
    _run(_hooks_for(sys.modules.get))
