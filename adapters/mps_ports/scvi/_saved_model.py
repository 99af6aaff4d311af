"""Read the ``model.pt`` of scvi-tools without running any code that the file names."""

import contextlib
import os
import pkgutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributions.constraints import Constraint

# What arrays and tables are pickled with. Some have one name in pandas 2 or NumPy 1, and another in later releases.
_PLAIN_DATA = {
    "builtins": "bytes dict frozenset list range slice",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "pandas": (
        "ArrowDtype Categorical CategoricalDtype CategoricalIndex DataFrame Float32Dtype Float64Dtype Index Int32Dtype "
        "Int64Dtype MultiIndex NA RangeIndex Series SparseDtype StringDtype"
    ),
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.missing": "NA",
    "pandas._libs.sparse": "IntIndex",
    "pandas.arrays": "ArrowExtensionArray ArrowStringArray FloatingArray IntegerArray SparseArray StringArray",
    "pandas.core.arrays.arrow.array": "ArrowExtensionArray",
    "pandas.core.arrays.categorical": "Categorical",
    "pandas.core.arrays.floating": "Float32Dtype Float64Dtype FloatingArray",
    "pandas.core.arrays.integer": "Int32Dtype Int64Dtype IntegerArray",
    "pandas.core.arrays.sparse.array": "SparseArray",
    "pandas.core.arrays.string_": "StringArray StringDtype",
    "pandas.core.arrays.string_arrow": "ArrowStringArray",
    "pandas.core.dtypes.dtypes": "ArrowDtype CategoricalDtype SparseDtype",
    "pandas.core.frame": "DataFrame",
    "pandas.core.indexes.base": "Index _new_Index",
    "pandas.core.indexes.category": "CategoricalIndex",
    "pandas.core.indexes.multi": "MultiIndex",
    "pandas.core.indexes.range": "RangeIndex",
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pandas.core.series": "Series",
    "pyarrow.lib": "_restore_array py_buffer type_for_alias",
}
_CONSTRAINT_MODULES = ("torch.distributions.constraints", "pyro.distributions.constraints")


class Unread(dict[Any, Any]):
    """Takes the place of any other class, function or object, such as a class among the model's arguments."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def _plain_dict(*_: object) -> dict[Any, Any]:
    return {}


def _what_serves_for(full_name: str) -> Any:
    """Return the class or function that a name in the file stands for."""
    module, _, name = full_name.rpartition(".")
    if name in _PLAIN_DATA.get(module, "").split():
        return pkgutil.resolve_name(f"{module}:{name}")
    if module in _CONSTRAINT_MODULES:
        found = getattr(pkgutil.resolve_name(module), name, None)
        if isinstance(found, type) and issubclass(found, Constraint):
            return found
    # The registry of scvi-tools holds a defaultdict, which torch's safe reader cannot fill.
    return _plain_dict if full_name == "collections.defaultdict" else Unread


@contextlib.contextmanager
def _only_torchs_own_types() -> Iterator[None]:
    """Start the block with nothing added to torch's allowed types. PyG, for one, adds ``defaultdict`` on import."""
    added = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(added)


def read_saved_model(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the content of a ``model.pt`` on the CPU: its tensors, arrays, tables, constraints and plain values.

    Any other object is an ``Unread``, and its code is neither imported nor run. A file that cannot be read in that way
    raises whichever error the zip reader, pickle or torch gives.
    """
    with _only_torchs_own_types():
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        allowed = [(_what_serves_for(name), name) for name in names]
        # A file does not name the class of each NumPy dtype, but torch checks it.
        dtypes = {type(np.dtype(code)) for code in np.typecodes["All"]}
        torch.serialization.add_safe_globals([*allowed, *dtypes])
        return dict(torch.load(path, map_location="cpu", weights_only=True))
