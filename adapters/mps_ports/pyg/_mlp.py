"""Run a convolution's network over padded edges, with BatchNorm, ReLU and Linear fused."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import torch
import torch_geometric.nn as geometric
from torch import Tensor, nn

from mps_ops.points import (
    PaddedEdges,
    edge_layer,
    edge_max,
    fits_one_launch,
    padded_length,
    segment_max,
)

from .._core.batch_norm import begin_batch_norm
from .._core.fallback import NotCovered, require_covered
from .._core.guard import require_stock
from .._core.parity import stock_copy

Layer = Callable[[Tensor], Tensor]


class Linear(Protocol):
    """What torch's ``Linear`` and PyG's have in common."""

    weight: Tensor
    bias: Tensor | None


_LINEAR_TYPES = (nn.Linear, geometric.Linear)
_FUSED_TYPES = (nn.BatchNorm1d, nn.ReLU, *_LINEAR_TYPES)
# These layers treat each row by itself, so padding rows cannot change the others' results.
_ROW_WISE_TYPES = (nn.Dropout, nn.ELU, nn.GELU, nn.LayerNorm, nn.LeakyReLU, nn.PReLU, nn.Sigmoid, nn.SiLU, nn.Tanh)
_CONTAINER_TYPES = (geometric.MLP, geometric.BatchNorm, nn.Sequential, nn.Identity)
_KNOWN_TYPES = {*_FUSED_TYPES, *_ROW_WISE_TYPES, *_CONTAINER_TYPES}


def _flatten_mlp(mlp: geometric.MLP) -> Iterator[Layer]:
    """Yield the layers of PyG's ``MLP``. With ``plain_last``, the last Linear has no norm or activation after it."""
    stages = [
        (linear, *((mlp.act, norm) if mlp.act_first else (norm, mlp.act)), mlp.dropout[position])
        for position, (linear, norm) in enumerate(zip(mlp.lins, mlp.norms, strict=False))
    ]
    if mlp.plain_last:
        stages.append((mlp.lins[-1], None, None, mlp.dropout[-1]))
    for *modules, dropout in stages:
        for module in modules:
            yield from _flatten_layers(module)
        if mlp.training and dropout > 0:
            yield functools.partial(nn.functional.dropout, p=dropout)


def _flatten_layers(module: Layer | None) -> Iterator[Layer]:
    """Yield the layers of ``module`` in the order in which it calls them.

    Raises:
        NotCovered: If a layer is not stock, or is of a type whose results the padding rows might change.
    """
    if module is None:
        return
    kind = type(module)
    if kind not in _KNOWN_TYPES:
        raise NotCovered(f"its network holds a {kind.__name__}")
    if kind in _LINEAR_TYPES and nn.parameter.is_lazy(cast(Linear, module).weight):
        raise NotCovered(f"its {kind.__name__} is lazy, which matters in the first call only")
    require_stock(module)
    if kind is geometric.MLP:
        yield from _flatten_mlp(module)
    elif kind is nn.Sequential:
        for child in cast(nn.Sequential, module):
            yield from _flatten_layers(child)
    elif kind is geometric.BatchNorm:
        yield from _flatten_layers(cast(geometric.BatchNorm, module).module)
    elif kind is not nn.Identity:
        yield module


def copy_for_parity(conv: nn.Module, replaced: dict[int, object]) -> Any:
    """Return ``stock_copy`` of a convolution in float64, without dropout, which draws other numbers for padded rows."""
    twin = stock_copy(conv, torch.float64, replaced)
    for module in twin.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        elif isinstance(module, geometric.MLP):
            module.dropout = [0] * len(module.dropout)
    return twin


def first_linear(layers: list[Layer]) -> Linear | None:
    """Return the first layer if it is a linear one."""
    return cast(Linear, layers[0]) if layers and type(layers[0]) in _LINEAR_TYPES else None


def covered_layers(network: Layer | None, in_channels: int, num_edges: int, name: str, inputs: str) -> list[Layer]:
    """Return the layers of a convolution's network, for ``max_of_layers``.

    Args:
        network: The network that turns an edge's channels into its message.
        in_channels: The number of those channels.
        num_edges: The number of edges, or a bound on it.
        name: The convolution's name for the network, for the error message.
        inputs: What the channels come from, for the error message.

    Raises:
        NotCovered: If ``_flatten_layers`` refuses the network, or a layer is too large for one launch.
        ValueError: If the first layer or a BatchNorm takes another number of channels.
    """
    layers = list(_flatten_layers(network))
    if (first := first_linear(layers)) is not None and first.weight.shape[1] != in_channels:
        raise ValueError(f"{name} takes {first.weight.shape[1]} channels, but {inputs} have {in_channels}.")
    widths = [in_channels]
    for layer in cast(list[Any], layers):
        if type(layer) in _LINEAR_TYPES:
            widths.append(layer.weight.shape[0])
        elif type(layer) is nn.BatchNorm1d and (mean := layer.running_mean) is not None and len(mean) != widths[-1]:
            raise ValueError(f"A BatchNorm of the convolution has {len(mean)} features, but gets {widths[-1]}.")
    fits = fits_one_launch(padded_length(num_edges), max(widths))
    require_covered(fits, "its messages are too many for one launch")
    return layers


def max_of_layers(layers: list[Layer], x: Tensor, edges: PaddedEdges, num_targets: int) -> Tensor:
    """Apply ``layers`` to ``x``, of shape (padded edges, channels), and return the maximum at each target.

    A BatchNorm, a ReLU and a Linear in that order, or any part of that sequence, run as one fused layer.
    """
    remaining = deque(layers)

    def pop_if(*kinds: type) -> Layer | None:
        return remaining.popleft() if remaining and type(remaining[0]) in kinds else None

    while remaining:
        if type(remaining[0]) not in _FUSED_TYPES:
            x = remaining.popleft()(x)
            continue
        batch_norm = cast("nn.BatchNorm1d | None", pop_if(nn.BatchNorm1d))
        relu = pop_if(nn.ReLU) is not None
        linear = cast("Linear | None", pop_if(*_LINEAR_TYPES))
        norm = None if batch_norm is None else begin_batch_norm(batch_norm, x)
        weight, bias = (None, None) if linear is None else (linear.weight, linear.bias)
        if not remaining:
            return edge_max(x, edges, num_targets, norm, relu, weight, bias)
        x = edge_layer(x, edges, norm, relu, weight, bias)
    return segment_max(x, edges.segments, num_targets)
