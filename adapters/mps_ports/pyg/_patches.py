"""What ``patch("pyg")`` changes."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_geometric.nn as geometric
import torch_geometric.typing as flags
from torch import Tensor

from .._changes import Change, Rebind, Replace
from .._products import SplitProducts, linear
from .._workers import in_spawned_processes
from . import _functions
from ._conv import convolve, stock_forward
from ._maxima import scatter_for_aggregation, scatter_for_pooling
from ._operators import OPERATORS, Operators, checked_offsets

Function = Callable[..., Any]

# Each function, and the operator that it needs.
_FUNCTIONS = {name: name for name in OPERATORS} | {
    "knn_graph": "knn",
    "radius_graph": "radius",
    "knn_interpolate": "knn",
}
_SEARCHING = {"edge_conv": "DynamicEdgeConv", "gravnet_conv": "GravNetConv", "x_conv": "XConv"}


def _module(name: str) -> Any:
    return importlib.import_module(f"torch_geometric.nn.{name}")


def _function(name: str, stock: Any) -> Function:
    """Ours, except on the devices of an installed pyg-lib or, before PyG 2.8, torch-cluster."""
    ours = getattr(_functions, name)
    flag = f"WITH_{_FUNCTIONS[name].upper()}"
    extension = getattr(flags, flag) if hasattr(flags, flag) else flags.WITH_TORCH_CLUSTER

    @functools.wraps(stock or ours)
    def choose(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (stock if extension and not x.is_mps else ours)(x, *args, **kwargs)

    return choose


def _with_safe_products(stock: Function) -> Function:
    @functools.wraps(stock)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(parameter.is_mps for parameter in self.parameters()):
            return stock(self, *args, **kwargs)
        with SplitProducts():
            return stock(self, *args, **kwargs)

    return forward


def _linear_forward(self: Any, x: Tensor) -> Tensor:
    # TorchScript compiles only the branch that it takes.
    if not torch.jit.is_scripting():
        return linear(x, self.weight, self.bias)
    return torch.nn.functional.linear(x, self.weight, self.bias)


@functools.wraps(stock_forward)
def _point_net_forward(self: Any, x: Any, pos: Any, edge_index: Any) -> Tensor:
    on_cpu = (pos if isinstance(pos, Tensor) else pos[0]).is_cpu
    return (stock_forward if on_cpu else convolve)(self, x, pos, edge_index)


def _searching_convolutions() -> Iterator[Change]:
    for module_name, class_name in _SEARCHING.items():
        module = _module(f"conv.{module_name}")
        cls = getattr(module, class_name)
        yield Replace(cls, "forward", _with_safe_products(cls.forward))
        # PyG 2.8 passes offsets to an operator. Earlier releases bind a function of torch-cluster, or None.
        if hasattr(module, "index2ptr"):
            yield Replace(module, "index2ptr", checked_offsets)
        else:
            name = "knn_graph" if class_name == "XConv" else "knn"
            yield Replace(module, name, _function(name, getattr(module, name, None)))


def table() -> list[Change]:
    functions = {name: getattr(geometric, name) for name in _FUNCTIONS}
    return [
        Operators(),
        *(Replace(flags, flag, True) for name in OPERATORS if hasattr(flags, flag := f"WITH_{name.upper()}")),
        *(Rebind(stock, _function(name, stock)) for name, stock in functions.items()),
        *_searching_convolutions(),
        *([Replace(_module("pool"), "index2ptr", checked_offsets)] if hasattr(flags, "WITH_FPS") else []),
        Replace(geometric.PointNetConv, "forward", _point_net_forward),
        Replace(geometric.Linear, "forward", _linear_forward),
        Replace(_module("aggr.base"), "scatter", scatter_for_aggregation),
        *(Replace(_module(name), "scatter", scatter_for_pooling) for name in ("pool.glob", "pool.max_pool")),
        in_spawned_processes("pyg"),
    ]
