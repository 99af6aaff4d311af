"""What ``patch("pyg")`` changes."""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch_geometric.nn as geometric
import torch_geometric.typing as pyg_flags
from torch import Tensor

from .._core.changes import Change, replace
from .._core.safe_operators import safe_operators
from .._core.workers import in_spawned_processes
from .._core.wrapping import Method
from . import _functions
from ._examples import example_changes
from ._layers import HAS_OWN_SEARCH, layer_changes
from ._operators import OPERATORS, checked_index2ptr, register_operators
from ._packages import cluster, package_changes
from ._reductions import reduction_changes
from ._scriptable import wrap_function
from ._sparse import sparse_changes

_FUNCTIONS = ("fps", "knn", "radius", "nearest", "knn_graph", "radius_graph", "knn_interpolate")
# Before release 2.8, these modules of PyG's hold a function of torch-cluster's, or None if that is not installed.
_FROM_TORCH_CLUSTER = {
    "conv.edge_conv": "knn",
    "conv.gravnet_conv": "knn",
    "conv.x_conv": "knn_graph",
    "pool.graclus": "graclus_cluster",
    "pool.voxel_grid": "grid_cluster",
}


def _nn_module(name: str) -> ModuleType:
    return importlib.import_module(f"torch_geometric.nn.{name}")


def _by_device(ours: Method) -> Method:
    """Ours serves every device or, if pyg-lib is installed (torch-cluster before PyG 2.8), only ``mps``."""

    def by_device(stock: Method, /, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_ours = x.is_mps or not HAS_OWN_SEARCH or "num_points" in kwargs
        return (ours if is_ours else stock)(x, *args, **kwargs)

    return by_device


def _function_changes() -> Iterator[Change]:
    """Yield the rows that supply sampling, search and clustering, as functions and as the operators behind them."""
    yield register_operators()
    # The flag of pyg-lib as a whole promises more than we supply.
    for flag in [*(operator.flag for operator in OPERATORS.values()), "WITH_SPLINE"]:
        if flag != "WITH_PYG_LIB" and hasattr(pyg_flags, flag):
            yield replace(pyg_flags, flag, True)
    yield replace(_nn_module("models.node2vec"), "WITH_PYG_LIB", True)
    for name in _FUNCTIONS:
        yield wrap_function(getattr(geometric, name), _by_device(getattr(_functions, name)))
    if hasattr(pyg_flags, "WITH_FPS"):
        yield replace(_nn_module("pool"), "index2ptr", checked_index2ptr)
    elif not HAS_OWN_SEARCH:
        for module, name in _FROM_TORCH_CLUSTER.items():
            yield replace(_nn_module(module), name, getattr(cluster, name))


def table() -> list[Change]:
    """Return every change of the PyG port, none of them applied yet."""
    parts = _function_changes, layer_changes, reduction_changes, sparse_changes, package_changes, example_changes
    return [safe_operators(), *(change for part in parts for change in part()), in_spawned_processes("pyg")]
