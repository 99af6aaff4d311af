"""``pointnet2_ops.pointnet2_utils``: the compiled functions with their gradients, and the modules that group points."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from . import pointnet2_ext as _ext

__all__ = [
    "BallQuery",
    "FurthestPointSampling",
    "GatherOperation",
    "GroupAll",
    "GroupingOperation",
    "QueryAndGroup",
    "ThreeInterpolate",
    "ThreeNN",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]

# A pickle names the classes by this module, so that it also loads beside the real package.
_REAL_MODULE = "pointnet2_ops.pointnet2_utils"


class FurthestPointSampling(Function):
    """Takes ``xyz`` and ``npoint``. See ``furthest_point_sampling``."""

    @staticmethod
    def forward(ctx: Any, xyz: Tensor, npoint: int) -> Tensor:
        """Return int32 indices of shape (clouds, npoint)."""
        return _ext.furthest_point_sampling(xyz, npoint)


class BallQuery(Function):
    """Takes ``radius``, ``nsample``, ``xyz`` and ``new_xyz``. See the compiled module's ``ball_query``."""

    @staticmethod
    def forward(ctx: Any, radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
        """Return int32 indices of shape (clouds, balls, nsample)."""
        return _ext.ball_query(new_xyz, xyz, radius, nsample)


class ThreeNN(Function):
    """Takes the coordinates ``unknown`` and ``known``."""

    @staticmethod
    def forward(ctx: Any, unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distances, which are not squared and have no gradient, and the indices."""
        distances, index = _ext.three_nn(unknown, known)
        ctx.mark_non_differentiable(distances.sqrt_())
        return distances, index


class GroupingOperation(Function):
    """Takes ``features`` of shape (clouds, channels, points), and indices of shape (clouds, groups, group size)."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, idx: Tensor) -> Tensor:
        """Return the gathered features."""
        ctx.save_for_backward(idx)
        ctx.size = features.shape[-1]
        return _ext.group_points(features, idx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Add up the gradients of each point's copies."""
        return _ext.group_points_grad(grad, ctx.saved_tensors[0], ctx.size), None


class GatherOperation(GroupingOperation):
    """The same, for indices of shape (clouds, samples)."""


class ThreeInterpolate(Function):
    """Takes ``features``, ``idx`` and ``weight``. As in the real package, the weights' gradient is zero."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
        """Return features of shape (clouds, channels, n)."""
        ctx.save_for_backward(idx, weight)
        ctx.size = features.shape[-1]
        return _ext.three_interpolate(features, idx, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        """Share each gradient among its three points."""
        idx, weight = ctx.saved_tensors
        return _ext.three_interpolate_grad(grad, idx, weight, ctx.size), None, torch.zeros_like(weight)


furthest_point_sample, ball_query, three_nn = FurthestPointSampling.apply, BallQuery.apply, ThreeNN.apply
grouping_operation, gather_operation = GroupingOperation.apply, GatherOperation.apply
three_interpolate = ThreeInterpolate.apply


def _joined(xyz: Tensor, features: Tensor | None, use_xyz: bool) -> Tensor:
    if features is None:
        return xyz
    return torch.cat([xyz, features], 1) if use_xyz else features


class QueryAndGroup(nn.Module):
    """Groups the points in a ball around each centre."""

    __module__ = _REAL_MODULE

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """Return offsets from the centres and then features, of shape (clouds, 3 + channels, centres, nsample)."""
        if features is None and not self.use_xyz:
            raise AssertionError("QueryAndGroup has nothing to group: it needs features, or use_xyz=True.")
        index = ball_query(self.radius, self.nsample, xyz, new_xyz)
        offsets = grouping_operation(xyz.transpose(1, 2), index).sub_(new_xyz.transpose(1, 2).unsqueeze(3))
        return _joined(offsets, None if features is None else grouping_operation(features, index), self.use_xyz)


class GroupAll(nn.Module):
    """Makes one group of each cloud."""

    __module__ = _REAL_MODULE

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Return the coordinates and then the features, of shape (clouds, 3 + channels, 1, points)."""
        return _joined(xyz.transpose(1, 2), features, self.use_xyz).unsqueeze(2)
