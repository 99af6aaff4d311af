"""Make a package that is not installed importable, with a stand-in that is built when a program first imports it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from .changes import change
from .on_import import add_finder, find_after

# What each module of a package holds, by its name within the package. The package itself is "". A submodule may also
# be a module of ours, so that a program which replaces one of its functions changes what the others call.
Modules = Mapping[str, Mapping[str, Any] | ModuleType]

_ORIGIN = "mps-ports"


def exported(*modules: ModuleType) -> dict[str, Any]:
    """Return all that the modules list in ``__all__``, by name."""
    return {name: getattr(module, name) for module in modules for name in module.__all__}


@dataclass(eq=False)
class _StandIn(Loader):
    """The finder and the loader of one package. See ``supply``."""

    name: str
    build: Callable[[], Modules]
    even_if_installed: bool
    is_wanted: Callable[[], bool] | None
    supplied: dict[str, ModuleType] = field(default_factory=dict)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or (self.is_wanted is not None and not self.is_wanted()):
            return None
        # A plain folder of that name, such as a checkout that was never built, has no origin.
        if not self.even_if_installed and (real := find_after(self, name, path, target)) and real.origin:
            return real
        return self._spec(name)

    def _spec(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self, origin=_ORIGIN, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """Make all submodules at once. One that came later would hide a function of its name, such as ``scatter``."""
        if module.__name__ != self.name:
            return  # A submodule is being reloaded.
        contents = {f"{self.name}.{inner}".rstrip("."): values for inner, values in self.build().items()}
        self.supplied[self.name] = module
        for name in sorted(contents.keys() - {self.name}):
            given, (parent, _, last) = contents[name], name.rpartition(".")
            submodule = given if isinstance(given, ModuleType) else module_from_spec(self._spec(name))
            self.supplied[name] = sys.modules[name] = vars(self.supplied[parent])[last] = submodule
        for name, values in contents.items():
            if not isinstance(values, ModuleType):
                vars(self.supplied[name]).update(values)

    def forget(self) -> None:
        """Remove the stand-in's modules from those that Python has imported."""
        for name, module in self.supplied.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]


@change
def supply(
    undo: ExitStack,
    name: str,
    build: Callable[[], Modules],
    *,
    even_if_installed: bool = False,
    is_wanted: Callable[[], bool] | None = None,
) -> None:
    """Stand in for a package, unless the real one can be found.

    Args:
        undo: See ``change``.
        name: Its full name. With a dot, it is the missing part of a package that is there, such as its compiled module.
        build: Returns its modules. It is called during the import, so it may import anything.
        even_if_installed: Whether to hide the real one, because that fails to import.
        is_wanted: Says whether the code that is looking for the package should find it.
    """
    stand_in = _StandIn(name, build, even_if_installed, is_wanted)
    undo.callback(stand_in.forget)
    undo.enter_context(add_finder(stand_in))
