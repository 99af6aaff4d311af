"""Stand in for the compiled packages ``torch_cluster`` and ``torch_scatter``.

PyG has looked for both before any of this is applied, and its flags stay as it found them. So it never takes a path
that needs more of them than is here.
"""

import importlib
import inspect
from collections.abc import Iterator

from ..._core.changes import Change
from ..._core.supply import exported, supply
from ..._core.wrapping import Method
from .._rows import broadcast
from .._scriptable import ours_on_mps, wrap_function
from . import cluster, composite, scatter

# The releases whose functions these are.
_VERSIONS = {"torch_cluster": "1.6.3", "torch_scatter": "2.1.2"}


def _changes(name: str, functions: dict[str, Method], submodules: dict[str, dict[str, Method]]) -> Iterator[Change]:
    try:
        installed = importlib.import_module(name)
    except (ImportError, OSError):  # The latter means that it was compiled for another release of torch.
        contents = {**functions, "__all__": list(functions), "__version__": _VERSIONS[name]}
        yield supply(name, lambda: {"": contents, **submodules}, even_if_installed=True)
        return
    for function, ours in functions.items():
        # Older releases compile their functions with TorchScript, and scripted callers could not use a wrapper of one.
        if inspect.isfunction(stock := getattr(installed, function, None)):
            yield wrap_function(stock, ours_on_mps(ours))


def package_changes() -> Iterator[Change]:
    """Yield the rows that supply each package or, where it is installed, serve ``mps`` for it."""
    # Some programs import from the packages' files. Each of those gets all the functions of its kind.
    files = "fps", "graclus", "grid", "knn", "nearest", "radius", "rw"
    yield from _changes("torch_cluster", exported(cluster), dict.fromkeys(files, exported(cluster)))
    submodules = dict.fromkeys(("scatter", "segment_coo", "segment_csr"), exported(scatter))
    composites = "composite", "composite.logsumexp", "composite.softmax", "composite.std"
    submodules |= dict.fromkeys(composites, exported(composite)) | {"utils": {"broadcast": broadcast}}
    yield from _changes("torch_scatter", exported(scatter, composite), submodules)
