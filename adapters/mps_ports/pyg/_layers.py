"""What the patch puts around PyG's layers."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.nn as geometric
import torch_geometric.typing as pyg_flags
from torch import Tensor
from torch_geometric.nn.conv import spline_conv

from mps_ops import graphs
from mps_ops.runtime import is_traced

from .._core.changes import Change, replace
from .._core.fallback import NotCovered, report_fallback, report_fast_path
from .._core.guard import is_original
from .._core.parity import check_once
from .._core.products import SplitProducts, linear
from .._core.wrapping import Method
from ._conv import Features, Positions, convolve
from ._edge_conv import check_search, convolve_edges, search
from ._operators import checked_index2ptr
from ._scriptable import around, ours_on_mps, wrap_method

# The convolutions that search for their own neighbours, by their modules.
_SEARCHING_CONVOLUTIONS = {"edge_conv": "DynamicEdgeConv", "gravnet_conv": "GravNetConv", "x_conv": "XConv"}
# pyg-lib or, before PyG 2.8, torch-cluster.
HAS_OWN_SEARCH: bool = getattr(pyg_flags, "WITH_KNN", None) or getattr(pyg_flags, "WITH_TORCH_CLUSTER", False)


def _split_products(module: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """On ``mps``, keep the module's matrix products clear of the M1 and M2 bug."""
    may_meet_bug = not torch.compiler.is_compiling() and any(parameter.is_mps for parameter in module.parameters())
    return SplitProducts() if may_meet_bug else contextlib.nullcontext()


def _forward_with_split_products(stock: Method, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    with _split_products(module):
        return stock(module, *args, **kwargs)


def _dynamic_edge_forward(stock: Method, conv: geometric.DynamicEdgeConv, x: Any, batch: Any = None) -> Tensor:
    """Search with the batches as they are, and on a GPU fuse the layers over the edges."""
    sources, targets = (x, x) if isinstance(x, Tensor) else x
    if not isinstance(sources, Tensor) or sources.dim() != 2 or (HAS_OWN_SEARCH and not sources.is_mps):
        return stock(conv, x, batch)
    # torch.compile and torch.func can follow neither a check nor the fused layers.
    if not is_traced():
        try:
            check_once(stock, None, lambda: check_search(stock, conv))
        except NotCovered as reason:
            report_fallback("pyg", "DynamicEdgeConv", reason)
            return _forward_with_split_products(stock, conv, x, batch)
    edges = search(conv, sources, targets, batch)
    if not (sources.is_cpu or is_traced()):
        try:
            out = convolve_edges(conv, sources, targets, edges)
            report_fast_path("pyg", "DynamicEdgeConv", "fused layers over padded edges")
            return out
        except NotCovered as reason:
            report_fallback("pyg", "DynamicEdgeConv", reason)
    with _split_products(conv):
        return conv.propagate(edges, x=(sources, targets))


def _point_net_forward(
    stock: Method, conv: geometric.PointNetConv, x: Features, pos: Positions, edge_index: Tensor
) -> Tensor:
    """On a GPU, run a stock ``PointNetConv`` as ``PointNetConvMPS``."""
    source_pos = pos if isinstance(pos, Tensor) else pos[0]
    if isinstance(source_pos, Tensor) and not source_pos.is_cpu:
        return convolve(stock, conv, x, pos, edge_index)
    return stock(conv, x, pos, edge_index)


def _linear_forward(_: Method, layer: geometric.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _spline_forward(stock: Method, conv: geometric.SplineConv, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    """PyG takes every device but CUDA for the CPU, and advises a GPU."""
    if torch.compiler.is_compiling() or not (isinstance(x[0], Tensor) and x[0].is_mps):
        return stock(conv, x, *args, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "We do not recommend using the non-optimized CPU version")
        return stock(conv, x, *args, **kwargs)


def _restating(cls: Any, wrapper: Method) -> Change:
    """Return the row for a wrapper that restates PyG's ``forward``, unless a program has replaced that."""
    if not is_original(cls, "forward", cls.forward):
        report_fallback("pyg", cls.__name__, f"{cls.__name__}.forward has been replaced")
        wrapper = _forward_with_split_products
    return wrap_method(cls, "forward", wrapper)


def layer_changes() -> Iterator[Change]:
    """Yield the rows for five convolutions and for PyG's ``Linear``."""
    for module_name, class_name in _SEARCHING_CONVOLUTIONS.items():
        module = importlib.import_module(f"torch_geometric.nn.conv.{module_name}")
        if (cls := getattr(module, class_name)) is geometric.DynamicEdgeConv:
            yield _restating(cls, _dynamic_edge_forward)
        else:
            yield wrap_method(cls, "forward", _forward_with_split_products)
        # PyG 2.8 calls an operator with index2ptr's result.
        if hasattr(module, "index2ptr"):
            yield replace(module, "index2ptr", checked_index2ptr)
    yield wrap_method(geometric.PointNetConv, "forward", _point_net_forward)
    yield _restating(geometric.Linear, _linear_forward)
    yield wrap_method(geometric.SplineConv, "forward", _spline_forward)
    for name in ("spline_basis", "spline_weighting"):
        ours, compiled = getattr(graphs, name), getattr(spline_conv, name)
        yield replace(spline_conv, name, ours if compiled is None else around(compiled, ours_on_mps(ours)))
