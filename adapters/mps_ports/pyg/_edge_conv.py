"""A fast path for ``DynamicEdgeConv``, whose message is ``nn(cat([target, source - target]))``.

If ``nn`` starts with a linear layer whose weight is ``[A, B]``, that layer gives ``(A - B) target + B source``. Both
terms can be computed once for each point instead of once for each edge.
"""

import torch
from torch import Tensor
from torch_geometric.nn import DynamicEdgeConv

import mps_ops
from mps_ops.points import PaddedEdges, edge_terms, neighbor_max, pad_edges

from .._fallback import require_covered
from ._conv import check_precision, check_settings
from ._mlp import Layer, Linear, covered_layers, first_linear, max_of_layers


def _terms_by_point(linear: Linear, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return what each source and each target adds to the layer's output, both of shape (points, out_channels)."""
    of_target, of_difference = linear.weight.chunk(2, 1)
    by_target = mps_ops.matmul(targets, (of_target - of_difference).T)
    return mps_ops.matmul(sources, of_difference.T), by_target if linear.bias is None else by_target + linear.bias


def _max_of_linear(linear: Linear, sources: Tensor, targets: Tensor, edge_index: Tensor, k: int) -> Tensor:
    """With no further layer, a target's term is the same on all its edges, and can be added after the maximum."""
    by_source, by_target = _terms_by_point(linear, sources, targets)
    if edge_index.shape[1] < k * len(targets):
        # A target in a cloud that has no sources gets no message.
        is_alone = torch.ones_like(by_target[:, :1], dtype=torch.bool).index_fill_(0, edge_index[1], False)
        by_target = by_target.masked_fill(is_alone, 0)
    return neighbor_max(by_source, edge_index, len(targets)) + by_target


def _max_of_messages(layers: list[Layer], sources: Tensor, targets: Tensor, edges: PaddedEdges) -> Tensor:
    """Apply ``layers`` to each padded edge, and return the maximum at each target."""
    first = first_linear(layers)
    # For a layer that widens its input, gathering the wide terms would cost more than the product saves.
    if first is not None and len(first.weight) <= first.weight.shape[1]:
        x = edge_terms(edges, *_terms_by_point(first, sources, targets))
        return max_of_layers(layers[1:], x, edges, len(targets))
    own = targets.index_select(0, edges.target)
    x = torch.cat([own, sources.index_select(0, edges.source) - own], 1)
    return max_of_layers(layers, x, edges, len(targets))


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
    require_covered(conv.decomposed_layers == 1 and conv.node_dim in (0, -2), "it splits or transposes its features")
    check_precision(sources, targets)
    # BatchNorm needs two rows.
    require_covered(edge_index.shape[1] > 1, "it has fewer than two edges")
    layers = covered_layers(conv.nn, 2 * sources.shape[1], edge_index.shape[1], "nn", "the two ends of an edge")
    if len(layers) == 1 and (linear := first_linear(layers)) is not None:
        return _max_of_linear(linear, sources, targets, edge_index, conv.k)
    edges = pad_edges(edge_index, 0, len(sources), len(targets), sources.dtype)
    return _max_of_messages(layers, sources, targets, edges)
