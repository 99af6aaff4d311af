"""``pytorch3d.loss.chamfer_distance``, for clouds that are given as tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.points import check_clouds

from .pytorch3d_ops import is_padding, knn_gather, knn_points

__all__ = ["chamfer_distance"]


class _Side(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    normals: Tensor | None


def _terms(own: _Side, other: _Side, norm: int, abs_cosine: bool) -> list[Tensor]:
    """Return each point's distance to the other cloud and, with normals, their mismatch, each of shape (clouds, n)."""
    nearest = knn_points(own.points, other.points, own.lengths, other.lengths, norm)
    if own.normals is None or other.normals is None:
        return [nearest.dists.squeeze(2)]
    cosine = torch.cosine_similarity(
        own.normals, knn_gather(other.normals, nearest.idx, other.lengths)[:, :, 0], 2, 1e-6
    )
    mismatch = 1 - (cosine.abs() if abs_cosine else cosine)
    if own.lengths is not None:
        mismatch = mismatch.masked_fill(is_padding(own.lengths, mismatch.shape[1]), 0)
    return [nearest.dists.squeeze(2), mismatch]


def _over_points(term: Tensor, lengths: Tensor | None, reduction: str) -> Tensor:
    if reduction == "max":
        return term.max(1).values
    if reduction == "sum":
        return term.sum(1)
    return term.sum(1) / (max(term.shape[1], 1) if lengths is None else lengths.clamp(min=1))


def _check(
    sides: list[_Side], weights: Tensor | None, batch_reduction: str | None, point_reduction: str | None
) -> None:
    if batch_reduction not in ("mean", "sum", None) or point_reduction not in ("mean", "sum", "max", None):
        raise ValueError('chamfer_distance: a reduction must be "mean", "sum" or None, or over points also "max".')
    if point_reduction is None and batch_reduction is not None:
        raise ValueError("chamfer_distance: without a point_reduction, batch_reduction must be None too.")
    for points, lengths, normals in sides:
        if point_reduction == "max" and normals is not None:
            raise ValueError('chamfer_distance: point_reduction="max" takes no normals.')
        if lengths is not None and (lengths.shape != (len(points),) or (lengths > points.shape[1]).any()):
            raise ValueError(f"chamfer_distance: each cloud needs one length, of at most {points.shape[1]}.")
    if weights is not None and (len(weights) != len(sides[0].points) or not (weights >= 0).all()):
        raise ValueError("chamfer_distance: each cloud needs one weight, which is not negative.")


def chamfer_distance(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Any, Any]:
    """Return the Chamfer distance of two batches of clouds, and the loss of their normals or None.

    Without a ``point_reduction``, each of the two is a pair with a tensor for each direction.
    """
    check_clouds("chamfer_distance", x=x, y=y)
    sides = [_Side(x, x_lengths, x_normals), _Side(y, y_lengths, y_normals)]
    _check(sides, weights, batch_reduction, point_reduction)
    directions = []
    for own, other in [sides] if single_directional else [sides, sides[::-1]]:
        terms = _terms(own, other, norm, abs_cosine)
        if weights is not None:
            terms = [term * weights.view(-1, 1) for term in terms]
        directions.append(
            [_over_points(term, own.lengths, point_reduction) for term in terms] if point_reduction else terms
        )

    def combined(first: Tensor, second: Tensor | None = None) -> Any:
        if second is not None:
            if point_reduction is None:
                return first, second
            first = first.maximum(second) if point_reduction == "max" else first + second
        if batch_reduction != "mean":
            return first if batch_reduction is None else first.sum()
        if weights is None:
            return first.sum() / max(len(x), 1)
        return first.sum() / (weights.sum() + (weights.sum() == 0))

    distance, *of_normals = map(combined, *directions)
    return distance, of_normals[0] if of_normals else None
