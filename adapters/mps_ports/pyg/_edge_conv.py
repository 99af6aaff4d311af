"""A fast path for ``DynamicEdgeConv``, whose message is ``nn(cat([target, source - target]))``.

If ``nn`` starts with a linear layer whose weight is ``[A, B]``, that layer gives ``(A - B) target + B source``. Both
terms can be computed once for each point instead of once for each edge.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import DynamicEdgeConv

import mps_ops
from mps_ops.points import PaddedEdges, edge_terms, neighbor_max, pad_edges

from .._core.fallback import require_covered
from .._core.parity import check_once, require_parity
from .._core.wrapping import Method
from ._conv import EXAMPLE_POINTS, check_parity, check_precision, check_settings
from ._mlp import Layer, Linear, covered_layers, first_linear, max_of_layers


def _point_terms(linear: Linear, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return what each source and each target adds to the layer's output, both of shape (points, out_channels)."""
    target_weight, difference_weight = linear.weight.chunk(2, 1)
    target_terms = mps_ops.matmul(targets, (target_weight - difference_weight).T)
    return mps_ops.matmul(
        sources, difference_weight.T
    ), target_terms if linear.bias is None else target_terms + linear.bias


def _max_of_linear(linear: Linear, sources: Tensor, targets: Tensor, edge_index: Tensor, k: int) -> Tensor:
    """With no further layer, a target's term is the same on all its edges, and can be added after the maximum."""
    source_terms, target_terms = _point_terms(linear, sources, targets)
    if edge_index.shape[1] < k * len(targets):
        # A target in a cloud that has no sources gets no message.
        is_isolated = torch.ones_like(target_terms[:, :1], dtype=torch.bool).index_fill_(0, edge_index[1], False)
        target_terms = target_terms.masked_fill(is_isolated, 0)
    return neighbor_max(source_terms, edge_index, len(targets)) + target_terms


def _max_of_messages(layers: list[Layer], sources: Tensor, targets: Tensor, edges: PaddedEdges) -> Tensor:
    """Apply ``layers`` to each padded edge, and return the maximum at each target."""
    first = first_linear(layers)
    # For a layer that widens its input, gathering the wide terms would cost more than the product saves.
    if first is not None and len(first.weight) <= first.weight.shape[1]:
        x = edge_terms(edges, *_point_terms(first, sources, targets))
        return max_of_layers(layers[1:], x, edges, len(targets))
    centres = targets.index_select(0, edges.target)
    x = torch.cat([centres, sources.index_select(0, edges.source) - centres], 1)
    return max_of_layers(layers, x, edges, len(targets))


def search(conv: DynamicEdgeConv, sources: Tensor, targets: Tensor, batch: Any) -> Tensor:
    """Return the layer's edges. PyG turns the batches into pointers and back, which makes the host wait."""
    return mps_ops.knn(sources, targets, conv.k, *(batch if isinstance(batch, tuple) else (batch, batch)), flip=True)


def _example(channels: int) -> tuple[Tensor, ...]:
    return torch.randn(2, EXAMPLE_POINTS, channels).double().unbind()


def check_search(stock: Method, conv: DynamicEdgeConv) -> None:
    """Raise ``NotCovered`` unless all that PyG's ``forward`` does is to propagate along the edges of ``search``."""
    twin, batch = copy.copy(conv), torch.arange(EXAMPLE_POINTS, device="cpu") // 6
    # The order of a target's neighbours is left open.
    vars(twin).update(k=3, propagate=lambda edges, x, size=None: ((edges[0] * EXAMPLE_POINTS + edges[1]).sort()[0], x))

    def ours(x: tuple[Tensor, ...]) -> Any:
        return twin.propagate(search(twin, x[0], x[1], batch), x=x)

    require_parity(lambda: ours(_example(3)), lambda: stock(twin, _example(3), batch), 0, torch.device("cpu"))


def _fused(conv: DynamicEdgeConv, sources: Tensor, targets: Tensor, edge_index: Tensor, layers: list[Layer]) -> Tensor:
    if len(layers) == 1 and (linear := first_linear(layers)) is not None:
        return _max_of_linear(linear, sources, targets, edge_index, conv.k)
    edges = pad_edges(edge_index, 0, len(sources), len(targets), sources.dtype)
    return _max_of_messages(layers, sources, targets, edges)


def _covered_layers(conv: DynamicEdgeConv, sources: Tensor, edge_index: Tensor) -> list[Layer]:
    return covered_layers(conv.nn, 2 * sources.shape[1], edge_index.shape[1], "nn", "the two ends of an edge")


def _check_messages(conv: DynamicEdgeConv, channels: int) -> None:
    def ours(twin: DynamicEdgeConv, sources: Tensor, targets: Tensor) -> Tensor:
        edges = search(twin, sources, targets, None)
        return _fused(twin, sources, targets, edges, _covered_layers(twin, sources, edges))

    def upstream(twin: DynamicEdgeConv, sources: Tensor, targets: Tensor) -> Tensor:
        return twin.propagate(search(twin, sources, targets, None), x=(sources, targets))

    check_parity(conv, ours, upstream, lambda: _example(channels))


def convolve_edges(conv: DynamicEdgeConv, sources: Tensor, targets: Tensor, edge_index: Tensor) -> Tensor:
    """Return the maximum of the messages that reach each target, of shape (targets, out_channels).

    Args:
        conv: The layer.
        sources: The features of the edges' sources, of shape (sources, channels).
        targets: Those of their targets, of shape (targets, channels).
        edge_index: The result of the layer's search, of shape (2, edges), which is sorted by target.

    Raises:
        NotCovered: If only PyG's own code can run the call. Nothing has been changed then.
        ValueError: If ``conv.nn`` takes another number of channels.
    """
    check_settings(conv, DynamicEdgeConv)
    check_precision(sources, targets)
    # BatchNorm needs two rows.
    require_covered(edge_index.shape[1] > 1, "it has fewer than two edges")
    layers = _covered_layers(conv, sources, edge_index)
    check_once(conv, tuple(map(type, layers)), lambda: _check_messages(conv, sources.shape[1]))
    return _fused(conv, sources, targets, edge_index, layers)
