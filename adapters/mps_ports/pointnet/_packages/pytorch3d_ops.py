"""The sampling, search and gathering of ``pytorch3d.ops``.

Clouds have the shape (clouds, points, dim). ``lengths``, of shape (clouds,), says how many points are not padding.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mps_ops.points import check_clouds, dense_fps, dense_neighbors, take_points

from .pointnet2_ext import as_float32

__all__ = ["_KNN", "ball_query", "knn_gather", "knn_points", "masked_gather", "sample_farthest_points"]

# The most coordinates' differences that the search by the L1 norm holds at once.
_TILE_SIZE = 2**24


class _KNN(NamedTuple):
    """The neighbours' distances and indices, each (clouds, queries, K), and their coordinates if those were wanted."""

    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def is_padding(lengths: Tensor, size: int) -> Tensor:
    """Return a mask of the places from each cloud's length on, of shape (clouds, size)."""
    return torch.arange(size, device=lengths.device) >= lengths.unsqueeze(1)


def _check_gather(op: str, points: Tensor, idx: Tensor, axes: tuple[int, ...]) -> None:
    if points.dim() != 3 or idx.dim() not in axes or len(idx) != len(points):
        raise ValueError(f"{op} cannot gather from the shape {tuple(points.shape)} by {tuple(idx.shape)}.")


def masked_gather(points: Tensor, idx: Tensor) -> Tensor:
    """Gather points by indices of shape (clouds, K) or (clouds, queries, K). An index of -1 gives zeros."""
    _check_gather("masked_gather", points, idx, (2, 3))
    is_missing = idx == -1
    return take_points(points, idx.masked_fill(is_missing, 0)).masked_fill(is_missing.unsqueeze(-1), 0)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Gather by the indices of ``knn_points``. Where a cloud has fewer than K points, the rest are zeros."""
    _check_gather("knn_gather", x, idx, (3,))
    if lengths is None:
        if idx.shape[2] <= x.shape[1]:
            return take_points(x, idx)
        lengths = idx.new_full((len(x),), x.shape[1])
    return take_points(x, idx).masked_fill(is_padding(lengths, idx.shape[2])[:, None, :, None], 0)


def _distances(p1: Tensor, p2: Tensor, index: Tensor, norm: int) -> Tensor:
    """Return the differentiable squared or L1 distance to each neighbour, and 0 where the index is -1."""
    if not p2.shape[1]:
        return p1.new_zeros(index.shape)
    offsets = (p1.unsqueeze(2) - take_points(p2, index.clamp(min=0))).masked_fill(index.unsqueeze(3) < 0, 0)
    # PyTorch3D gives the absolute value a slope of -1 at zero.
    return (offsets * (offsets if norm == 2 else 2 * (offsets > 0) - 1)).sum(3)


def _nearest_by_l1(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, k: int) -> Tensor:
    """Do the work of ``dense_neighbors`` for the L1 norm, in plain torch."""
    tiles = []
    for queries in p1.detach().split(max(1, _TILE_SIZE // max(1, p2.numel())), 1):
        distances = (queries.unsqueeze(2) - p2.detach().unsqueeze(1)).abs_().sum(3)
        if lengths2 is not None:
            distances.masked_fill_(is_padding(lengths2, p2.shape[1]).unsqueeze(1), math.inf)
        nearest, index = distances.contiguous().sort(dim=2, stable=True)
        tiles.append(index[:, :, :k].masked_fill(nearest[:, :, :k] == math.inf, -1))
    index = torch.nn.functional.pad(torch.cat(tiles, 1), (0, max(0, k - p2.shape[1])), value=-1)
    return index if lengths1 is None else index.masked_fill(is_padding(lengths1, p1.shape[1]).unsqueeze(2), -1)


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> _KNN:
    """Find the K nearest points of ``p2`` for each of ``p1``, always nearest first, and pad with zeros."""
    check_clouds("knn_points", p1=p1, p2=p2)
    if norm not in (1, 2):
        raise ValueError(f"knn_points: norm must be 1 or 2, not {norm}.")
    if norm == 1:
        index = _nearest_by_l1(p1, p2, lengths1, lengths2, K)
    else:
        index = dense_neighbors(p2, p1, K, None, lengths2, lengths1)
    idx = index.clamp(min=0)
    return _KNN(_distances(p1, p2, index, norm), idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> _KNN:
    """Find the first K points of ``p2`` strictly inside a ball around each of ``p1``. Indices are padded with -1."""
    check_clouds("ball_query", p1=p1, p2=p2)
    index = dense_neighbors(p2, p1, K, abs(as_float32(radius)), lengths2, lengths1)
    return _KNN(_distances(p1, p2, index, 2), index, masked_gather(p2, index) if return_nn else None)


def sample_farthest_points(
    points: Tensor, lengths: Tensor | None = None, K: int | list[int] | Tensor = 50, random_start_point: bool = False
) -> tuple[Tensor, Tensor]:
    """Return K farthest points of each cloud in float32, and their indices. Those are padded with 0 and with -1."""
    check_clouds("sample_farthest_points", points=points)
    (clouds, size, _), device, points = points.shape, points.device, points.float()
    counts = [K] * clouds if isinstance(K, int) else torch.as_tensor(K).long().tolist()
    sizes = [size] * clouds if lengths is None else lengths.long().tolist()
    if not (isinstance(counts, list) and len(counts) == clouds and (lengths is None or lengths.shape == (clouds,))):
        raise ValueError(f"sample_farthest_points: K and lengths need an entry for each of the {clouds} clouds.")
    if max(sizes, default=0) > size:
        raise ValueError(f"sample_farthest_points: a length is {max(sizes)}, but the clouds have {size} points.")
    start = None
    if random_start_point and lengths is not None:
        start = (torch.rand(clouds, device=device) * lengths).long()
    elif random_start_point:
        start = torch.randint(size, (clouds,), device=device)
    width = max(counts, default=0)
    index = dense_fps(points, width, start, None if lengths is None else ~is_padding(lengths, size))
    if min(taken := list(map(min, counts, sizes)), default=width) < width:
        index = index.masked_fill(is_padding(torch.tensor(taken, device=device), width), -1)
    return masked_gather(points, index), index
