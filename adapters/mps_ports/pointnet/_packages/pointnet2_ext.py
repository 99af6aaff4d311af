"""``pointnet2_ops._ext``, the compiled module. Its functions have no gradients, and their indices are int32.

Coordinates have the shape (clouds, points, 3), and features (clouds, channels, points).
"""

import functools
import math
import sys
from array import array

import torch
from torch import Tensor

from mps_ops.points import check_clouds, dense_fps, dense_neighbors, take_points

from ..._core.fallback import report_fast_path
from ..._core.supply import Modules, exported
from .._fused import PORT

__all__ = [
    "ball_query",
    "furthest_point_sampling",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
]

# The extension never samples a point whose squared distance from the origin is at most this.
_NEAR_ORIGIN = 1e-3
_MAX_THREADS = 512


def report_use() -> None:
    """Let ``status()`` list the stand-in."""
    report_fast_path(PORT, "pointnet2_ops", "our stand-in for the package's compiled module")


def modules() -> Modules:
    """Return the stand-in's one module."""
    report_use()
    return {"": exported(sys.modules[__name__])}


def as_float32(value: float) -> float:
    """Round a number as a CUDA kernel's ``float`` argument does."""
    return array("f", [value])[0]


@functools.lru_cache(maxsize=16)
def _tie_order(size: int) -> array:
    """Return a cloud's indices in the order in which they win a tie in the extension's sampling.

    It deals the points to its threads in turn, and halves the threads' results again and again. The lower thread of a
    pair wins a tie, so the threads rank by their numbers with the bits reversed.
    """
    threads = [0]
    while 2 * len(threads) <= min(size, _MAX_THREADS):
        threads = [2 * thread + last_bit for last_bit in (0, 1) for thread in threads]
    return array("q", [index for thread in threads for index in range(thread, size, len(threads))])


def furthest_point_sampling(points: Tensor, nsamples: int) -> Tensor:
    """Return the indices of farthest points, of shape (clouds, nsamples). The first is always 0."""
    check_clouds("furthest_point_sample", xyz=points)
    if not points.shape[1]:
        return dense_fps(points, nsamples).int()
    order = torch.frombuffer(_tie_order(points.shape[1]), dtype=torch.int64).to(points.device)
    ordered = points.detach().index_select(1, order)
    # A point that is NaN stays eligible, so that it is refused.
    chosen = dense_fps(ordered, nsamples, eligible=~(ordered.square().sum(2) <= _NEAR_ORIGIN))
    return order.int().index_select(0, chosen.flatten()).view_as(chosen)


def ball_query(new_xyz: Tensor, xyz: Tensor, radius: float, nsample: int) -> Tensor:
    """Return the first points strictly inside each ball, of shape (clouds, balls, nsample).

    The first of them fills the rest of a row. An empty ball gets point 0.
    """
    check_clouds("ball_query", xyz=xyz, new_xyz=new_xyz)
    index = dense_neighbors(xyz, new_xyz, nsample, abs(as_float32(radius)))
    return index.maximum(index[:, :, :1]).clamp_(min=0).int()


def three_nn(unknowns: Tensor, knows: Tensor) -> list[Tensor]:
    """Return the squared distances and the indices of the three nearest of ``knows``, each (clouds, unknowns, 3).

    If there are fewer than three, the rest are infinitely far and have the index 0.
    """
    check_clouds("three_nn", unknown=unknowns, known=knows)
    index = dense_neighbors(knows, unknowns, 3)
    is_missing, index = index < 0, index.clamp(min=0)
    distances = (take_points(knows.detach(), index) - unknowns.detach().unsqueeze(2)).square().sum(3)
    return [distances.masked_fill_(is_missing, math.inf), index.int()]


def _for_each_channel(idx: Tensor, features: Tensor) -> Tensor:
    """Return the indices as ``gather`` and ``scatter_add`` take them, of shape (clouds, channels, indices)."""
    if idx.is_floating_point() or idx.dim() < 2 or features.dim() < 3 or len(idx) != len(features):
        raise ValueError(
            "pointnet2_ops takes features of shape (clouds, channels, points) and integers of shape (clouds, ...), "
            f"not {tuple(features.shape)} and {idx.dtype} of shape {tuple(idx.shape)}."
        )
    return idx.long().flatten(1).unsqueeze(1).expand(-1, features.shape[1], -1)


def group_points(points: Tensor, idx: Tensor) -> Tensor:
    """Gather features by ``idx``, of shape (clouds, ...), into the shape (clouds, channels, ...)."""
    index = _for_each_channel(idx, points)
    # Callers change the result in place, which autograd forbids if a Function returns a view.
    out = points.new_empty(*points.shape[:2], *idx.shape[1:])
    torch.gather(points.detach(), 2, index, out=out.view(index.shape))
    return out


def group_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    """Return the gradient of the features that were gathered, of shape (clouds, channels, n)."""
    index = _for_each_channel(idx, grad_out)
    return grad_out.new_zeros(*grad_out.shape[:2], n).scatter_add_(2, index, grad_out.flatten(2))


gather_points, gather_points_grad = group_points, group_points_grad


def three_interpolate(points: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Return weighted sums of three points' features. ``idx`` and ``weight`` have the shape (clouds, n, 3)."""
    return (group_points(points, idx) * weight.detach().unsqueeze(1)).sum(3)


def three_interpolate_grad(grad_out: Tensor, idx: Tensor, weight: Tensor, m: int) -> Tensor:
    """Return the gradient of the features that were interpolated, of shape (clouds, channels, m)."""
    return group_points_grad(grad_out.unsqueeze(3) * weight.detach().unsqueeze(1), idx, m)
