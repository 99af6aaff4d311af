"""PyG's signatures over ``mps_ops``. ``num_workers`` and ``batch_size`` are accepted, but not needed."""

import torch
from torch import Tensor

import mps_ops


def fps(
    x: Tensor, batch: Tensor | None = None, ratio: float = 0.5, random_start: bool = True, batch_size: int | None = None
) -> Tensor:
    """The indices of ``ceil(ratio * n)`` points of each cloud, by farthest point sampling."""
    return mps_ops.fps(x, batch, ratio, random_start)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Pairs of an index into ``y`` and one of its ``k`` nearest points in ``x``."""
    return mps_ops.knn(x, y, k, batch_x, batch_y, cosine)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Pairs of an index into ``y`` and a point of ``x`` that is nearer than ``r``."""
    return mps_ops.radius(x, y, r, batch_x, batch_y, max_num_neighbors)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each point of ``x``, the index of the nearest in ``y``."""
    return mps_ops.nearest(x, y, batch_x, batch_y)


def _flips(flow: str) -> bool:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', not {flow!r}.")
    return flow == "source_to_target"


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges between each point and its ``k`` nearest."""
    return mps_ops.knn(x, x if loop else None, k, batch, batch, cosine, flip=_flips(flow))


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges between each point and those nearer than ``r``."""
    return mps_ops.radius(x, x if loop else None, r, batch, batch, max_num_neighbors, flip=_flips(flow))


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """The features ``x`` at ``pos_y``, weighted by inverse squared distance. With no neighbour they are 0."""
    if x.dim() != 2 or x.shape[0] != pos_x.shape[0]:
        raise ValueError(f"knn_interpolate: x has shape {tuple(x.shape)}, but needs {pos_x.shape[0]} rows of features.")
    query, neighbor = mps_ops.knn(pos_x, pos_y, k, batch_x, batch_y)
    # The weights reach 1e16, which half precision cannot hold.
    dtype = torch.promote_types(pos_x.dtype, torch.float32)
    with torch.no_grad():
        steps = pos_x.to(dtype).index_select(0, neighbor) - pos_y.to(dtype).index_select(0, query)
        weights = steps.unsqueeze(-1).flatten(1).square().sum(1).clamp(min=1e-16).reciprocal()
        weights = weights / weights.new_zeros(pos_y.shape[0]).index_add_(0, query, weights).index_select(0, query)
    weighted = x.index_select(0, neighbor) * weights.unsqueeze(1)
    out = weighted.new_zeros(pos_y.shape[0], x.shape[1]).index_add_(0, query, weighted)
    return out.to(torch.promote_types(x.dtype, pos_x.dtype))
