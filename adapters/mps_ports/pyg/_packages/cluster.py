"""The functions of ``torch_cluster``, with its arguments. Its searches have the same arguments as PyG's."""

from collections.abc import Sequence

import torch
from torch import Tensor

import mps_ops
from mps_ops import graphs
from mps_ops.graphs import grid_cluster

from .._functions import knn, knn_graph, nearest, radius, radius_graph
from .._operators import ptr_to_batch
from .._rows import checked_size

__all__ = [
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "radius",
    "radius_graph",
    "random_walk",
]


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: float | Tensor | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | Sequence[int] | None = None,
    *,
    num_points: int | Sequence[int] | Tensor | None = None,
) -> Tensor:
    """Sample as ``mps_ops.fps`` does. ``ptr``, each cloud's first point and then their number, overrules ``batch``."""
    if ptr is not None:
        batch = ptr_to_batch(torch.as_tensor(ptr, device=src.device), src)
    return mps_ops.fps(src, batch, 0.5 if ratio is None else ratio, random_start, num_points=num_points)


def graclus_cluster(row: Tensor, col: Tensor, weight: Tensor | None = None, num_nodes: int | None = None) -> Tensor:
    """Pair each node with a neighbour. The edges go from ``row`` to ``col``, and the result has shape (nodes,)."""
    return graphs.graclus(row, col, weight, checked_size(torch.cat([row, col]), num_nodes))


def random_walk(
    row: Tensor,
    col: Tensor,
    start: Tensor,
    walk_length: int,
    p: float = 1,
    q: float = 1,
    coalesced: bool = True,
    num_nodes: int | None = None,
    return_edge_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Walk from each node of ``start``. With ``coalesced``, the edges are sorted, and numbered in that order."""
    num_nodes = checked_size(torch.cat([row, col, start]), num_nodes)
    if coalesced:
        order = graphs.stable_sort(row * num_nodes + col)[1]
        row, col = row[order], col[order]
    else:
        row = graphs.stable_sort(row)[0]
    nodes, edges = graphs.random_walk(graphs.pointers_of_index(row, num_nodes), col, start, walk_length, p, q)
    return (nodes, edges) if return_edge_indices else nodes
