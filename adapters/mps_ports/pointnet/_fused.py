"""The shared network of a PointNet++ level and its maximum, run over edges with the layers fused.

The usual code copies each neighbour's features into its group, and then makes several passes over that large tensor for
each layer. Here the first layer is computed once for each point, BatchNorm and ReLU take few passes, and the
copies with which a ball is filled up are computed only once.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mps_ops
from mps_ops.points import (
    BatchNormState,
    edge_terms,
    fits_one_launch,
    group_edges,
    group_layer,
    has_group_kernels,
    take_points,
    without_repeats,
)

from .._core.batch_norm import begin_batch_norm
from .._core.fallback import require_covered
from .._core.guard import CONV_METHODS, require_stock

PORT = "pointnet"
# Up to this many channels, points are compared by their values.
_MAX_COMPARED_CHANNELS = 12


class Layer(NamedTuple):
    """A 1 × 1 convolution, and the BatchNorm between it and its ReLU, if there is one."""

    conv: Any
    norm: Any

    def uses_batch_stats(self) -> bool:
        """Return whether the norm subtracts the batch's own mean."""
        return self.norm is not None and (self.norm.training or self.norm.running_mean is None)

    def weight(self) -> Tensor:
        """Return the convolution's weight as a matrix."""
        return self.conv.weight.flatten(1)

    def bias(self) -> Tensor | None:
        """Return the convolution's bias. Where the norm cancels it, no pass is spent on its gradient."""
        bias = self.conv.bias
        return bias.detach() if bias is not None and self.uses_batch_stats() else bias

    def begin_norm(self, x: Tensor) -> BatchNormState | None:
        """Return the norm's state for this batch."""
        if self.norm is None:
            return None
        state = begin_batch_norm(self.norm, x)
        if self.conv.bias is None or not self.uses_batch_stats():
            return state
        # The cancelled bias must get a gradient of zero, since an optimizer does not decay a weight that has none.
        return state._replace(bias=state.bias.add(self.conv.bias, alpha=0))


def require_fusable(layers: Sequence[Layer], xyz: Tensor, features: Tensor | None, channels: int, edges: int) -> None:
    """Raise ``NotCovered`` unless ``max_over_groups`` can stand in for these layers.

    Args:
        layers: The level's layers.
        xyz: The coordinates.
        features: The features, if there are any.
        channels: The channels that the first layer gets.
        edges: The number of points in all groups together.
    """
    require_covered(layers and edges > 1, "it has no layers or no points")
    require_covered(not torch.is_autocast_enabled(xyz.device.type), "autocast is on")
    tensors = [xyz, features]
    for conv, norm in layers:
        require_stock(conv, [nn.Conv2d], CONV_METHODS)
        is_pointwise = (conv.weight.shape[1:], conv.stride, conv.padding) == ((channels, 1, 1), (1, 1), (0, 0))
        require_covered(is_pointwise and conv.groups == 1, "a convolution is not 1 × 1, or gets other channels")
        channels = len(conv.weight)
        require_covered(fits_one_launch(edges, channels), "its groups are too many for one launch")
        tensors += [conv.weight, conv.bias]
        if norm is not None:
            require_stock(norm, [nn.BatchNorm2d])
            vectors = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
            fits = all(each is None or each.shape == (channels,) for each in vectors)
            require_covered(fits, "a BatchNorm gets other channels than it has")
            tensors += vectors
    kinds = {(each.dtype, each.device) for each in tensors if each is not None}
    require_covered(kinds == {(torch.float32, xyz.device)}, "its tensors are not all float32 on one device")


def _repeats(index: Tensor, inputs: list[Tensor]) -> Tensor:
    """Return which places of each group hold the same as its first, of shape (groups of all clouds, group size)."""
    if any(each.requires_grad for each in inputs) or sum(each.shape[2] for each in inputs) > _MAX_COMPARED_CHANNELS:
        return (index == index[:, :, :1]).flatten(0, 1)
    # Where no gradient tells them apart, equal points count too. The usual dropout of points makes many of those.
    values = take_points(torch.cat(inputs, 2), index.clamp(0, inputs[0].shape[1] - 1))
    return (values == values[:, :, :1]).all(3).flatten(0, 1)


def max_over_groups(
    layers: Sequence[Layer],
    index: Tensor,
    xyz: Tensor | None,
    centres: Tensor | None,
    features: Tensor | None,
    xyz_first: bool = True,
) -> Tensor:
    """Run the layers on each group's points, and return each group's maximum.

    Args:
        layers: What ``require_fusable`` has accepted.
        index: Each group's points, of shape (clouds, groups, group size).
        xyz: The coordinates, of shape (clouds, n, dim), or None if the layers get only the features.
        centres: What is subtracted from each group's coordinates, of shape (clouds, groups, dim), if anything.
        features: Of shape (clouds, n, channels), or None.
        xyz_first: Whether the first layer takes the coordinates before the features, or after them.

    Returns:
        A contiguous tensor of shape (clouds, out_channels, groups).
    """
    weight = layers[0].weight()
    inputs = [each for each in (xyz, features) if each is not None]
    groups = group_edges(index, inputs[0].shape[1], weight.dtype)
    if centres is not None and has_group_kernels(groups, *(len(layer.conv.weight) for layer in layers)):
        groups = without_repeats(groups, _repeats(index, inputs))
    edges, dim = groups.edges, 0 if xyz is None else xyz.shape[2]
    if xyz_first:
        offset_weight, feature_weight = weight.tensor_split([dim], 1)
    else:
        feature_weight, offset_weight = weight.tensor_split([weight.shape[1] - dim], 1)

    terms = None if features is None else mps_ops.matmul(features.flatten(0, 1), feature_weight.T)
    if xyz is None:
        x = edge_terms(edges, terms, bias=layers[0].bias())
    else:
        offsets = xyz.flatten(0, 1).index_select(0, edges.source)
        if centres is not None:
            offsets = offsets - centres.flatten(0, 1).index_select(0, edges.target)
        x = edge_terms(edges, terms, offsets=offsets.to(weight.dtype), weight=offset_weight, bias=layers[0].bias())
    for before, layer in itertools.pairwise(layers):
        x = group_layer(x, groups, before.begin_norm(x), layer.weight(), layer.bias())
    out = group_layer(x, groups, layers[-1].begin_norm(x)) + edges.nan_if_out_of_range
    return out.view(*index.shape[:2], -1).transpose(1, 2).contiguous()


def whole_clouds(xyz: Tensor) -> Tensor:
    """Return the index that makes one group of each cloud in ``xyz``, of shape (clouds, 1, n)."""
    return torch.arange(xyz.shape[1], device=xyz.device).expand(len(xyz), 1, -1)
