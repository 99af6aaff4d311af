"""Notice a copy of yanx27's PointNet++ code, which can be in any module of a program.

It looks at the modules that are imported already, at each of the program's own files as it is imported, and at the
module of each network that is built. The last finds a copy in the main script, in a notebook or in a library.
"""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from .._core.changes import LOCK, Change, change, together
from .._core.on_import import add_finder, find_after, on_import

Namespace = dict[str, Any]

# A namespace is worth a closer look only if it has one of these.
_NAMES = ("farthest_point_sample", "query_ball_point")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep  # noqa: PTH120


def is_library(file: str) -> bool:
    """Return whether a file is part of Python or of an installed package."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)


class _Loader(SourceFileLoader):
    """Load a source file as Python does, and then show its namespace to ``look``."""

    look: Callable[[Namespace], None]

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.look(vars(module))


@change
def _on_submodules(undo: ExitStack, torch_modules: ModuleType, hook: Callable[..., None]) -> None:
    undo.callback(torch_modules.register_module_module_registration_hook(hook).remove)


class _Watcher:
    """Replaces the copies that it is shown, until it is closed. It is also a finder of modules."""

    def __init__(self) -> None:
        self._undo: ExitStack | None = ExitStack()

    def close(self) -> None:
        """Put the program's own code back."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def look(self, namespace: Namespace) -> None:
        """Replace what a module holds of yanx27's code."""
        if self._undo is None or namespace.keys().isdisjoint(_NAMES) or "torch" not in sys.modules:
            return
        copies = importlib.import_module(f"{__package__}._copies")
        with LOCK:
            if self._undo is not None and (rows := list(copies.changes(namespace))):
                self._undo.enter_context(together(rows))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Find a module as Python would, and give our loader to a file of the program that has one of the names."""
        spec = find_after(self, name, path, target)
        if spec and type(stock := spec.loader) is SourceFileLoader and not is_library(stock.path):
            try:
                source = b"" if name.startswith(("mps_ports", "mps_ops")) else stock.get_data(stock.path)
            except OSError:
                return spec
            if any(wanted.encode() in source for wanted in _NAMES):
                spec.loader = loader = _Loader(stock.name, stock.path)
                loader.look = self.look
        return spec

    def on_submodule(self, network: object, *_: object) -> None:
        """Look at the main script, and at the module of a network that is being built."""
        self.look(getattr(getattr(type(network), "forward", None), "__globals__", {}))
        self.look(getattr(sys.modules.get("__main__"), "__dict__", {}))

    def torch_changes(self) -> list[Change]:
        """Look at all modules so far, and return the change that watches networks."""
        for module in sys.modules.copy().values():
            if issubclass(type(module), ModuleType):
                # Unlike vars(), this does not make a lazily loaded module load.
                self.look(object.__getattribute__(module, "__dict__"))
        return [_on_submodules(importlib.import_module("torch.nn.modules.module"), self.on_submodule)]


@change
def watch_for_copies(undo: ExitStack) -> None:
    """Replace each copy of yanx27's code that the program has, or imports from now on."""
    watcher = _Watcher()
    undo.callback(watcher.close)
    undo.enter_context(add_finder(watcher))
    undo.enter_context(on_import(["torch"], watcher.torch_changes))
