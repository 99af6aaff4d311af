"""Mend the import of cell2location, which needs a helper that Pyro dropped in 1.9.2, and waits long for umap."""

import builtins
import importlib.util
import operator
import sys
import types
from typing import Any

from .._core.changes import Change
from .._core.extras import import_framework, require
from .._core.on_import import on_import
from .._core.releases import warn_if_untested

require("scvi", "scvi")
warn_if_untested("scvi")

# This module imports one function of umap. Importing umap makes numba compile for a long time, and start its own
# threads, which overrides the user's limit on torch's.
_UMAP_USER = "cell2location.utils._spatial_knn"


def _deep_getattr(owner: object, path: str) -> object:
    return operator.attrgetter(path)(owner)


for _name in ("pyro.infer.autoguide.utils", "pyro.infer.autoguide.guides"):
    vars(import_framework(_name)).setdefault("deep_getattr", _deep_getattr)


def _fuzzy_simplicial_set(*args: Any, **kwargs: Any) -> Any:
    return importlib.import_module("umap.umap_").fuzzy_simplicial_set(*args, **kwargs)


def _import_all_but_umap(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> object:
    if (name, fromlist) == ("umap.umap_", ("fuzzy_simplicial_set",)):
        return types.SimpleNamespace(fuzzy_simplicial_set=_fuzzy_simplicial_set)
    return builtins.__import__(name, scope, local, fromlist, level)


def _load_without_umap() -> list[Change]:
    """Load umap's one user with an ``__import__`` of its own, so that no other module or thread meets the stand-in."""
    if _UMAP_USER not in sys.modules and (spec := importlib.util.find_spec(_UMAP_USER)) and spec.loader:
        module = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_all_but_umap}
        spec.loader.exec_module(module)
        sys.modules[_UMAP_USER] = module
    return []


# The hook removes itself once it has run.
on_import([_UMAP_USER], _load_without_umap).__enter__()
