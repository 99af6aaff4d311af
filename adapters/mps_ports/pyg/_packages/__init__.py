"""Stand in for the compiled packages ``torch_cluster`` and ``torch_scatter``.

PyG has looked for both before any of this is applied, and its flags stay as it found them. So it never takes a path
that needs more of them than is here.
"""

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from ..._core.changes import Change, change
from ..._core.wrapping import Method
from .._rows import broadcast
from .._scriptable import ours_on_mps, wrap_function
from . import cluster, composite, scatter

# The releases whose functions these are.
_VERSIONS = {"torch_cluster": "1.6.3", "torch_scatter": "2.1.2"}


def _functions(*modules: ModuleType) -> dict[str, Method]:
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, None, origin="mps-ports", is_package="." not in name))
    vars(module).update(contents)
    return module


@change
def _supply(undo: ExitStack, name: str, functions: dict[str, Method], submodules: dict[str, dict[str, Method]]) -> None:
    """Make a missing package importable, along with some submodules."""
    inner = {last: _module(f"{name}.{last}", contents) for last, contents in submodules.items()}
    package = _module(name, {**inner, **functions, "__all__": list(functions), "__version__": _VERSIONS[name]})
    for module in (package, *inner.values()):
        sys.modules[module.__name__] = module
        undo.callback(sys.modules.pop, module.__name__, None)


def _changes(name: str, functions: dict[str, Method], submodules: dict[str, dict[str, Method]]) -> Iterator[Change]:
    try:
        installed = importlib.import_module(name)
    except (ImportError, OSError):  # The latter means that it was compiled for another release of torch.
        yield _supply(name, functions, submodules)
        return
    for function, ours in functions.items():
        # Older releases compile their functions with TorchScript, and scripted callers could not use a wrapper of one.
        if inspect.isfunction(stock := getattr(installed, function, None)):
            yield wrap_function(stock, ours_on_mps(ours))


def package_changes() -> Iterator[Change]:
    """Yield the rows that supply each package or, where it is installed, serve ``mps`` for it."""
    # Some programs import from the packages' files. Each of those gets all the functions of its kind.
    files = "fps", "graclus", "grid", "knn", "nearest", "radius", "rw"
    yield from _changes("torch_cluster", _functions(cluster), dict.fromkeys(files, _functions(cluster)))
    submodules = dict.fromkeys(("scatter", "segment_coo", "segment_csr"), _functions(scatter))
    submodules |= {"composite": _functions(composite), "utils": {"broadcast": broadcast}}
    yield from _changes("torch_scatter", _functions(scatter, composite), submodules)
