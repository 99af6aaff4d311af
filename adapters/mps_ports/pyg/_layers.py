"""What the patch puts around PyG's layers."""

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
from .._core.wrapping import Method
from ._conv import Features, Positions, convolve
from ._edge_conv import check_search, convolve_edges, search
from ._operators import checked_index2ptr
from ._scriptable import around, ours_on_mps, wrap_method

# The modules of the convolutions that search for their own neighbours.
_SEARCHING_CONVOLUTIONS = ("edge_conv", "gravnet_conv", "x_conv")
# pyg-lib or, before PyG 2.8, torch-cluster.
HAS_OWN_SEARCH: bool = getattr(pyg_flags, "WITH_KNN", None) or getattr(pyg_flags, "WITH_TORCH_CLUSTER", False)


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
            return stock(conv, x, batch)
    edges = search(conv, sources, targets, batch)
    if not (sources.is_cpu or is_traced()):
        try:
            out = convolve_edges(conv, sources, targets, edges)
            report_fast_path("pyg", "DynamicEdgeConv", "fused layers over padded edges")
            return out
        except NotCovered as reason:
            report_fallback("pyg", "DynamicEdgeConv", reason)
    return conv.propagate(edges, x=(sources, targets))


def _point_net_forward(
    stock: Method, conv: geometric.PointNetConv, x: Features, pos: Positions, edge_index: Tensor
) -> Tensor:
    """On a GPU, run a stock ``PointNetConv`` as ``PointNetConvMPS``."""
    source_pos = pos if isinstance(pos, Tensor) else pos[0]
    if isinstance(source_pos, Tensor) and not source_pos.is_cpu:
        return convolve(stock, conv, x, pos, edge_index)
    return stock(conv, x, pos, edge_index)


def _spline_forward(stock: Method, conv: geometric.SplineConv, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    """PyG takes every device but CUDA for the CPU, and advises a GPU."""
    if torch.compiler.is_compiling() or not (isinstance(x[0], Tensor) and x[0].is_mps):
        return stock(conv, x, *args, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "We do not recommend using the non-optimized CPU version")
        return stock(conv, x, *args, **kwargs)


def layer_changes() -> Iterator[Change]:
    """Yield the rows for the convolutions that search, for ``PointNetConv`` and for ``SplineConv``."""
    for name in _SEARCHING_CONVOLUTIONS:
        # PyG 2.8 calls an operator with index2ptr's result.
        if hasattr(module := importlib.import_module(f"torch_geometric.nn.conv.{name}"), "index2ptr"):
            yield replace(module, "index2ptr", checked_index2ptr)
    # This wrapper restates PyG's forward, so it cannot stand in for a program's own.
    if is_original(geometric.DynamicEdgeConv, "forward", geometric.DynamicEdgeConv.forward):
        yield wrap_method(geometric.DynamicEdgeConv, "forward", _dynamic_edge_forward)
    else:
        report_fallback("pyg", "DynamicEdgeConv", "DynamicEdgeConv.forward has been replaced")
    yield wrap_method(geometric.PointNetConv, "forward", _point_net_forward)
    yield wrap_method(geometric.SplineConv, "forward", _spline_forward)
    for name in ("spline_basis", "spline_weighting"):
        ours, compiled = getattr(graphs, name), getattr(spline_conv, name)
        yield replace(spline_conv, name, ours if compiled is None else around(compiled, ours_on_mps(ours)))
