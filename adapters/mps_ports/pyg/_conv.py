"""A PointNetConv that fuses its layers and never makes the host wait.

It pads its edges to one of a few lengths, because ``mps`` compiles and keeps a graph for every shape that it meets.
"""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MaxAggregation, MessagePassing, PointNetConv
from torch_geometric.typing import Adj

import mps_ops
from mps_ops.points import PaddedEdges, edge_terms, pad_edges
from mps_ops.runtime import is_traced

from .._fallback import NotCovered, report_fallback
from .._products import SplitProducts
from ._mlp import Layer, Linear, covered_layers, first_linear, max_of_layers

# One tensor that serves both ends of the edges, or one for their sources and one for their targets.
Features = Tensor | None | tuple[Tensor | None, Tensor | None]
Positions = Tensor | tuple[Tensor, Tensor]

# This is saved here because the patch replaces it.
stock_forward = PointNetConv.forward

_MESSAGE_METHODS = ("message", "aggregate", "update")
# The attributes in which PyG keeps the hooks of each stage of message passing.
_HOOK_ATTRIBUTES = [
    f"_{stage}_forward_{kind}" for stage in ("propagate", "message", "aggregate") for kind in ("hooks", "pre_hooks")
]


def check_settings(conv: MessagePassing, kind: type = PointNetConv) -> None:
    """Raise ``NotCovered`` unless ``conv`` sends the messages of PyG's class ``kind`` and takes their maximum."""
    if type(conv.aggr_module) is not MaxAggregation:
        raise NotCovered(f"its aggregation is {conv.aggr}")
    if any(getattr(type(conv), name) is not getattr(kind, name) for name in _MESSAGE_METHODS):
        raise NotCovered("a subclass changes its messages")
    if conv.flow != "source_to_target":
        raise NotCovered("its messages flow from target to source")
    if conv.explain:
        raise NotCovered("it is being explained")
    if any(getattr(conv, name) for name in _HOOK_ATTRIBUTES):
        raise NotCovered("it has message-passing hooks")


def check_precision(*inputs: Tensor) -> None:
    """Raise ``NotCovered`` unless the inputs are all float32 or all float64, and there is no autocast."""
    dtypes = {tensor.dtype for tensor in inputs}
    if dtypes not in ({torch.float32}, {torch.float64}) or torch.is_autocast_enabled(inputs[0].device.type):
        raise NotCovered("it runs in half or mixed precision")


def _check_inputs(
    x: Tensor | None, source_pos: Tensor, target_pos: Tensor, edge_index: Adj, num_self_loops: int
) -> None:
    """Raise ``NotCovered`` for inputs that only PyG's own code takes, and ``ValueError`` for wrong ones."""
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        raise NotCovered("its edges are a sparse matrix")
    matrices = [source_pos, target_pos] if x is None else [source_pos, target_pos, x]
    if any(matrix is None or matrix.dim() != 2 for matrix in matrices):
        raise NotCovered("its positions or features are not matrices")
    check_precision(*matrices)
    if edge_index.dim() != 2 or edge_index.shape[0] != 2 or edge_index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"edge_index must be 2 rows of integers, not {tuple(edge_index.shape)} of {edge_index.dtype}.")
    if x is not None and x.shape[0] != source_pos.shape[0]:
        raise ValueError(f"x has {x.shape[0]} rows, but there are {source_pos.shape[0]} source positions.")
    # BatchNorm needs two rows. New self-loops replace the given ones, so then only the new ones are sure to stay.
    fewest_edges = num_self_loops if num_self_loops else edge_index.shape[1]
    if fewest_edges < 2:
        raise NotCovered("it has fewer than two edges")
    if 0 in (source_pos.shape[0], target_pos.shape[0]):
        raise NotCovered("it has no points")


def _linear_of_edges(linear: Linear, x: Tensor | None, offsets: Tensor, edges: PaddedEdges) -> Tensor:
    """Return ``linear(cat([x[edges.source], offsets]))``, with one row for each padded edge.

    The features are multiplied once per point instead of once per edge. The positions cannot be: far from the origin,
    the difference of their products would lose most of its digits.
    """
    if x is None:
        return edge_terms(edges, offsets=offsets, weight=linear.weight, bias=linear.bias)
    feature_weight, offset_weight = linear.weight.split([x.shape[1], offsets.shape[1]], 1)
    by_source = mps_ops.matmul(x, feature_weight.T)
    return edge_terms(edges, by_source, offsets=offsets, weight=offset_weight, bias=linear.bias)


def _max_of_messages(
    layers: list[Layer],
    x: Tensor | None,
    source_pos: Tensor,
    target_pos: Tensor,
    edge_index: Tensor,
    num_self_loops: int,
) -> Tensor:
    """Run ``layers`` on each edge's features and offset, and return the maximum at each target."""
    num_sources, num_targets = source_pos.shape[0], target_pos.shape[0]
    edges = pad_edges(edge_index, num_self_loops, num_sources, num_targets, source_pos.dtype)
    # ``nan_if_out_of_range`` is a scalar: 0, or NaN if an index is bad. Reading it on a GPU would make the host wait,
    # so there it is added to the result instead.
    if source_pos.is_cpu and edges.nan_if_out_of_range.isnan():
        raise IndexError(f"edge_index points outside the {num_sources} sources or {num_targets} targets.")
    offsets = source_pos.index_select(0, edges.source) - target_pos.index_select(0, edges.target)
    if (first := first_linear(layers)) is not None:
        messages, layers = _linear_of_edges(first, x, offsets, edges), layers[1:]
    elif x is None:
        messages = offsets
    else:
        messages = torch.cat([x.index_select(0, edges.source), offsets], 1)
    return max_of_layers(layers, messages, edges, num_targets) + edges.nan_if_out_of_range


def convolve(conv: PointNetConv, x: Features, pos: Positions, edge_index: Adj) -> Tensor:
    """Compute ``conv.forward`` by the fast path or, if that does not cover the call, by PyG's own code."""
    if is_traced():
        # torch.compile and torch.func follow PyG's own code, whose maximum and linear layers are still safe.
        return stock_forward(conv, x, pos, edge_index)
    source_x = x[0] if isinstance(x, tuple) else x
    source_pos, target_pos = (pos, pos) if isinstance(pos, Tensor) else pos
    num_self_loops = min(source_pos.shape[0], target_pos.shape[0]) if conv.add_self_loops else 0
    try:
        check_settings(conv)
        _check_inputs(source_x, source_pos, target_pos, edge_index, num_self_loops)
        in_channels = source_pos.shape[1] + (0 if source_x is None else source_x.shape[1])
        num_edges = edge_index.shape[1] + num_self_loops
        layers = covered_layers(conv.local_nn, in_channels, num_edges, "local_nn", "features and positions")
    except NotCovered as reason:
        report_fallback("pyg", "PointNetConv", reason)
        # SplitProducts keeps long matrix products clear of a bug of the M1 and M2.
        with SplitProducts():
            return stock_forward(conv, x, pos, edge_index)
    if isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()
    out = _max_of_messages(layers, source_x, source_pos, target_pos, edge_index, num_self_loops)
    if conv.global_nn is None:
        return out
    with SplitProducts():
        return conv.global_nn(out)


# Pickles name this class by its module, so it must stay importable from here.
class PointNetConvMPS(PointNetConv):
    """``torch_geometric.nn.PointNetConv`` for Apple GPUs, with the same arguments, state dict and results.

    A call that the fast path does not cover runs PyG's own code. It then warns once, and ``mps_ports.status()`` gives
    the reason.

    Args:
        local_nn: The network that turns an edge's source features and offset, of shape (edges, channels + dim), into
            its message.
        global_nn: The network that is applied to each target's maximum.
        add_self_loops: Whether to give each point one edge to itself.
        **kwargs: Options of ``torch_geometric.nn.MessagePassing``.
    """

    def forward(self, x: Features, pos: Positions, edge_index: Adj) -> Tensor:
        """Return the maximum of the messages that reach each target.

        Args:
            x: The sources' features, of shape (sources, channels), or None. Of a pair, only the first is used.
            pos: The positions, of shape (points, dim), or a pair with those of the sources and of the targets.
            edge_index: The source and the target of each edge, of shape (2, edges), in any order.

        Returns:
            Features of shape (targets, out_channels). On a GPU they are all NaN if an edge's index is out of range.

        Raises:
            ValueError: If the shapes of the inputs and of ``local_nn`` do not fit together.
            IndexError: On the CPU, if an edge's index is out of range.
        """
        return convolve(self, x, pos, edge_index)
