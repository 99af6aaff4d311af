"""A PointNetConv that fuses its layers and never makes the host wait.

It pads its edges to one of a few lengths, because ``mps`` compiles and keeps a graph for every shape that it meets.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import MaxAggregation, MessagePassing, PointNetConv
from torch_geometric.typing import Adj

import mps_ops
from mps_ops.points import PaddedEdges, edge_terms, pad_edges
from mps_ops.runtime import is_traced

from .._core.fallback import NotCovered, report_fallback, report_fast_path, require_covered
from .._core.guard import is_original, require_stock
from .._core.parity import check_once, require_parity
from .._core.products import SplitProducts
from .._core.wrapping import Method, unwrapped
from ._mlp import Layer, Linear, copy_for_parity, covered_layers, first_linear, max_of_layers
from ._upstream import require_stock_propagation

# One tensor that serves both ends of the edges, or one for their sources and one for their targets.
Features = Tensor | None | tuple[Tensor | None, Tensor | None]
Positions = Tensor | tuple[Tensor, Tensor]

# The points and the edges of the graph on which the parity check runs.
EXAMPLE_POINTS, _EXAMPLE_EDGES = 12, 40


def check_settings(conv: MessagePassing, kind: type) -> None:
    """Raise ``NotCovered`` unless ``conv`` sends the messages of PyG's class ``kind`` and takes their maximum."""
    require_covered(type(conv.aggr_module) is MaxAggregation, f"its aggregation is {conv.aggr}")
    require_stock(conv.aggr_module, methods=("forward", "reduce"))
    require_stock(conv, (kind,), ("message", "aggregate", "update"), hooks=False, subclasses=True)
    require_covered(conv.flow == "source_to_target", "its messages flow from target to source")
    require_covered(not conv.explain, "it is being explained")
    require_covered(conv.decomposed_layers == 1 and conv.node_dim in (0, -2), "it splits or transposes its features")
    require_stock_propagation(conv)


def check_parity(conv: nn.Module, ours: Method, upstream: Method, example: Callable[[], tuple[Any, ...]]) -> None:
    """Raise ``NotCovered`` unless two functions of a convolution and an example agree, in training and in eval mode."""
    global_nn = getattr(conv, "global_nn", None)
    # The global_nn may be any code of the user's, which must not run on the example.
    replaced: dict[int, object] = {} if global_nn is None else {id(global_nn): nn.Tanh()}

    @torch.no_grad()
    def run(forward: Method) -> list[Tensor]:
        twin, inputs = copy_for_parity(conv, replaced), example()
        return [*(forward(twin.train(training), *inputs) for training in (True, False)), *twin.buffers()]

    require_parity(lambda: run(ours), lambda: run(upstream), 1e-6, torch.device("cpu"), floor=1e-6)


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
    source_terms = mps_ops.matmul(x, feature_weight.T)
    return edge_terms(edges, source_terms, offsets=offsets, weight=offset_weight, bias=linear.bias)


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


def _fused(conv: PointNetConv, x: Features, pos: Positions, edge_index: Adj, stock: Method | None = None) -> Tensor:
    """Compute ``conv.forward``, or raise ``NotCovered``. If ``stock`` is given, the first use is compared with it."""
    source_x = x[0] if isinstance(x, tuple) else x
    source_pos, target_pos = (pos, pos) if isinstance(pos, Tensor) else pos
    num_self_loops = min(source_pos.shape[0], target_pos.shape[0]) if conv.add_self_loops else 0
    check_settings(conv, PointNetConv)
    _check_inputs(source_x, source_pos, target_pos, edge_index, num_self_loops)
    dims, channels = source_pos.shape[1], 0 if source_x is None else source_x.shape[1]
    num_edges = edge_index.shape[1] + num_self_loops
    layers = covered_layers(conv.local_nn, channels + dims, num_edges, "local_nn", "features and positions")

    def example() -> tuple[Any, ...]:
        features, *positions = (
            torch.randn(EXAMPLE_POINTS, channels + 2 * dims).double().split([channels, dims, dims], 1)
        )
        edges = torch.randint(EXAMPLE_POINTS - 1, (2, _EXAMPLE_EDGES))
        return (features if channels else None, None), (positions[0], positions[1][1:]), edges

    if stock is not None:
        key = stock, conv.add_self_loops, channels, *map(type, layers)
        check_once(conv, key, lambda: check_parity(conv, _fused, stock, example))
    if isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()
    out = _max_of_messages(layers, source_x, source_pos, target_pos, edge_index, num_self_loops)
    if conv.global_nn is None:
        return out
    with SplitProducts():
        return conv.global_nn(out)


def convolve(stock: Method, conv: PointNetConv, x: Features, pos: Positions, edge_index: Adj) -> Tensor:
    """Compute ``stock``, which is PyG's ``forward``, by the fast path if that covers the call."""
    if is_traced():
        # torch.compile and torch.func follow PyG's own code, whose maximum and linear layers are still safe.
        return stock(conv, x, pos, edge_index)
    try:
        require_covered(is_original(PointNetConv, "forward", stock), "PointNetConv.forward has been replaced")
        out = _fused(conv, x, pos, edge_index, stock)
    except NotCovered as reason:
        report_fallback("pyg", "PointNetConv", reason)
    else:
        report_fast_path("pyg", "PointNetConv", "fused layers over padded edges")
        return out
    # SplitProducts keeps matrix products clear of torch's bugs, with no patch in force.
    with SplitProducts():
        return stock(conv, x, pos, edge_index)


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
        return convolve(unwrapped(PointNetConv.forward), self, x, pos, edge_index)
