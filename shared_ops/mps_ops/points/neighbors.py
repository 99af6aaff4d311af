"""Radius and nearest-neighbour search over batches of clouds of different sizes.

Small clouds are scanned, and large ones are searched in a k-d tree: our own on a GPU, and SciPy's on the CPU. Every way
gives the same indices.
"""

import dataclasses
import math
import operator

import torch
from torch import Tensor

from .._checks import same_device
from .._registration import registered, unknown_length
from ..runtime import KernelGate
from . import plain_neighbors, scipy_search, tree
from .clouds import MAX_TREE_DIM, ArgumentNames, Clouds, probe_clouds
from .limits import require_room_for_edges
from .plain_neighbors import Search
from .scan_search import MIN_POINTS_FOR_BOXES, ScanSearch
from .tree_search import TreeSearch

# On a GPU, a tree is slower than a scan for up to this many points in a cloud, queries, or pairs of the two.
_SCANNED_POINTS, _SCANNED_QUERIES, _SCANNED_PAIRS = 4096, 512, 2**27


def _reach(points: Clouds, queries: Clouds) -> int:
    """Return the most points that a query should scan on a GPU. If one needs more, a tree is faster."""
    if points.dim > MAX_TREE_DIM or queries.count <= _SCANNED_QUERIES or points.count > tree.MAX_POINTS:
        return points.count
    return min(points.count, max(_SCANNED_POINTS, _SCANNED_PAIRS // queries.count))


def _written(searcher: ScanSearch | TreeSearch, op: str, ends: Tensor, edges: int) -> Tensor:
    """Return the edges that were counted, of shape (2, edges)."""
    require_room_for_edges(op, edges, ends.device)
    out = ends.new_empty(2, edges)
    if edges:
        searcher.write(ends, out)
    return out


def _with_kernels(points: Clouds, queries: Clouds, search: Search, reach: int) -> Tensor:
    """Return the edges. The scan's first pass tells whether a cloud is large, so small ones cost no further wait."""
    scan = ScanSearch(points, queries, search, reach)
    ends, edges, out_of_reach = scan.count()
    if not (out_of_reach and search.max_neighbors):
        return _written(scan, points.op, ends, edges)
    if not TREE_GATE.is_open(ends.device):
        return _with_kernels(points, queries, search, points.count)
    if search.squared_radius is None:
        require_room_for_edges(points.op, edges, ends.device)
    in_tree = TreeSearch(points, queries, search)
    if search.squared_radius is not None:
        ends, edges = in_tree.count()
        # A tree is walked once for each 32 neighbours, and one scan finds them all.
        if 2 * (edges / queries.count) ** 2 > points.count:
            return _written(ScanSearch(points, queries, search, points.count), points.op, ends, edges)
    return _written(in_tree, points.op, ends, edges)


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both searches in both libraries, with boxes and without, and with more neighbours than one pass finds."""

    def find(points: Clouds, queries: Clouds, search: Search) -> Tensor:
        if kernel:
            return _with_kernels(points, queries, search, points.count)
        return plain_neighbors.find_edges(points, queries, search)

    results = []
    for sizes, dim in (([3, 0, MIN_POINTS_FOR_BOXES], 3), ([40, 5, 70], 4)):
        points, queries = probe_clouds(sizes, dim, device), probe_clouds([2, 2, 5], dim, device)
        results += [
            find(points, queries, Search(35)),
            find(points, queries, Search(20, squared_radius=0.17)),
            find(queries, queries, Search(3, skip_self=True, flip=True)),
        ]
    return results


def _probe_tree(device: torch.device, kernel: bool) -> list[Tensor]:
    """Run both searches in a tree of each library, with more neighbours than one walk finds."""
    results = []
    for sizes, dim in (([30, 0, 1100], 3), ([40, 5, 70], 4)):
        points, queries = probe_clouds(sizes, dim, device), probe_clouds([2, 2, 5], dim, device)
        for search in (Search(35), Search(35, squared_radius=0.17, flip=True)):
            if kernel:
                in_tree = TreeSearch(points, queries, search)
                counter = in_tree if search.squared_radius else ScanSearch(points, queries, search, points.count)
                results.append(_written(in_tree, points.op, *counter.count()[:2]))
            else:
                results.append(plain_neighbors.find_edges(points, queries, search))
    return results


GATE = KernelGate("radius, knn and nearest", _probe)
TREE_GATE = KernelGate("search in large clouds", _probe_tree)


def _search(points: Clouds, queries: Clouds, search: Search) -> Tensor:
    """Return the edges, found in the fastest way that can serve."""
    if search.max_neighbors > points.count:
        search = search._replace(max_neighbors=points.count)
    if points.count and queries.count:
        if points.points.dtype == torch.float32 and GATE.is_open(points.points.device):
            return _with_kernels(points, queries, search, _reach(points, queries))
        if search.max_neighbors and scipy_search.is_faster(points, queries, search):
            return scipy_search.find_edges(points, queries, search)
    return plain_neighbors.find_edges(points, queries, search)


def _in_cloud_zero(clouds: Clouds) -> Clouds:
    return dataclasses.replace(clouds, batch=clouds.points.new_zeros(clouds.count, dtype=torch.int64))


def _in_float64(clouds: Clouds) -> Clouds:
    return dataclasses.replace(clouds, points=clouds.points.double())


def _checked_pair(
    op: str, x: Tensor, y: Tensor | None, batch_x: Tensor | None, batch_y: Tensor | None
) -> tuple[Clouds, Clouds]:
    """Return both sides with one dtype, and both with a batch or neither. With no ``y``, both sides are ``x``."""
    if y is None:
        clouds = Clouds.checked(op, x, batch_x, ArgumentNames())
        return clouds, clouds
    clouds_x = Clouds.checked(op, x, batch_x, ArgumentNames("x", "batch_x"))
    clouds_y = Clouds.checked(op, y, batch_y, ArgumentNames("y", "batch_y"))
    if clouds_x.dim != clouds_y.dim:
        raise ValueError(f"{op}: the points of x have {clouds_x.dim} coordinates, but those of y have {clouds_y.dim}.")
    # As in torch-cluster, a side without a batch is cloud 0.
    if batch_x is None and batch_y is not None:
        clouds_x = _in_cloud_zero(clouds_x)
    if batch_y is None and batch_x is not None:
        clouds_y = _in_cloud_zero(clouds_y)
    if clouds_x.points.dtype != clouds_y.points.dtype:
        return _in_float64(clouds_x), _in_float64(clouds_y)
    return clouds_x, clouds_y


def _whole_number(op: str, name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{op}: {name} must be a whole number, 0 or more, not {value!r}.")
    return min(operator.index(value), 2**62)  # An operator takes 64 bits.


def _unit_vectors(clouds: Clouds, spare_axis: int) -> Clouds:
    """Return unit vectors, whose Euclidean distances are in the order of their cosine distances.

    They get two more axes. A zero vector points along number ``spare_axis`` of those, so its cosine to every vector of
    the other side is 0.
    """
    largest = clouds.points.abs().amax(1, keepdim=True)
    is_zero = largest == 0
    # Dividing by the largest coordinate first keeps the squares from overflowing or vanishing.
    scaled = clouds.points / (largest + is_zero)
    unit = scaled / (scaled.square().sum(1, keepdim=True) + is_zero).sqrt()
    spare = is_zero * (torch.arange(2, device=is_zero.device) == spare_axis)
    return dataclasses.replace(clouds, points=torch.cat([unit, spare.to(unit.dtype)], 1))


def _detached(op: str, x: Tensor, y: Tensor | None, **batches: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the points without their gradients, after checking that they and the batches are on one device."""
    same_device(op, x=x, **{name: tensor for name, tensor in ({"y": y} | batches).items() if tensor is not None})
    return x.detach(), None if y is None else y.detach()


def _empty_edges(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(2, unknown_length(), dtype=torch.int64)


@registered("radius", _empty_edges)
def _radius(
    x: Tensor, y: Tensor | None, batch_x: Tensor | None, batch_y: Tensor | None, r: float, limit: int, flip: bool
) -> Tensor:
    points, queries = _checked_pair("radius", x, y, batch_x, batch_y)
    if math.isnan(r) or r < 0:
        raise ValueError(f"radius: r must be 0 or more, not {r}.")
    squared_radius = r * r if r * r <= torch.finfo(points.points.dtype).max else math.inf
    return _search(points, queries, Search(limit, squared_radius, skip_self=y is None, flip=flip))


@registered("knn", _empty_edges)
def _knn(
    x: Tensor, y: Tensor | None, batch_x: Tensor | None, batch_y: Tensor | None, k: int, cosine: bool, flip: bool
) -> Tensor:
    points, queries = _checked_pair("knn", x, y, batch_x, batch_y)
    if cosine:
        points, queries = _unit_vectors(points, spare_axis=0), _unit_vectors(queries, spare_axis=1)
    return _search(points, queries, Search(k, skip_self=y is None, flip=flip))


@registered("nearest", lambda x, *_: x.new_empty(x.shape[0], dtype=torch.int64))
def _nearest(x: Tensor, y: Tensor | None, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    queries, points = _checked_pair("nearest", x, y, batch_x, batch_y)
    found = _search(points, queries, Search(1, flip=True))[0]
    missing = queries.count - found.shape[0]
    if missing:
        raise ValueError(f"nearest: {missing} points of x are in clouds for which y has no point.")
    return found


def radius(
    x: Tensor,
    y: Tensor | None,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    *,
    flip: bool = False,
) -> Tensor:
    """For each point of ``y``, find the points of ``x`` in the same cloud that are strictly nearer than ``r``.

    Args:
        x: The points to search among, of shape (n, dim).
        y: The queries, of shape (m, dim). With None, each point of ``x`` searches among the others.
        r: The radius.
        batch_x: The sorted cloud number of each point of ``x``, of shape (n,). None means cloud 0.
        batch_y: The same for ``y``, of shape (m,).
        max_num_neighbors: The most neighbours of one query. Those with the lowest indices are kept.
        flip: Whether to swap the two rows of the result. Swapping them afterwards would make ``mps`` compile a new
            graph for every number of edges.

    Returns:
        Indices into ``y`` and into ``x``, int64 of shape (2, edges), sorted by query and then by index.

    Raises:
        ValueError: If a coordinate is not finite, a batch is not sorted, ``r`` or ``max_num_neighbors`` is negative,
            the shapes or devices do not fit together, or there are more than 2 billion edges or than fit in memory.
        TypeError: If a batch does not hold integers.
    """
    x, y = _detached("radius", x, y, batch_x=batch_x, batch_y=batch_y)
    limit = _whole_number("radius", "max_num_neighbors", max_num_neighbors)
    return _radius(x, y, batch_x, batch_y, float(r), limit, bool(flip))


def knn(
    x: Tensor,
    y: Tensor | None,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    *,
    flip: bool = False,
) -> Tensor:
    """For each point of ``y``, find the ``k`` nearest points of ``x`` in the same cloud.

    Args:
        x: The points to search among, of shape (n, dim).
        y: The queries, of shape (m, dim). With None, each point of ``x`` searches among the others.
        k: The number of neighbours. A smaller cloud gives all its points.
        batch_x: The sorted cloud number of each point of ``x``, of shape (n,). None means cloud 0.
        batch_y: The same for ``y``, of shape (m,).
        cosine: Whether to use the cosine distance instead of the Euclidean one. A zero vector has cosine 0 to all.
        flip: Whether to swap the two rows of the result.

    Returns:
        Indices into ``y`` and into ``x``, int64 of shape (2, edges), sorted by query, then distance, then index.

    Raises:
        ValueError: If a coordinate is not finite, a batch is not sorted, ``k`` is negative, the shapes or devices do
            not fit together, or there are more than 2 billion edges or than fit in memory.
        TypeError: If a batch does not hold integers.
    """
    x, y = _detached("knn", x, y, batch_x=batch_x, batch_y=batch_y)
    return _knn(x, y, batch_x, batch_y, _whole_number("knn", "k", k), bool(cosine), bool(flip))


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each point of ``x``, find the nearest point of ``y`` in the same cloud.

    Args:
        x: The queries, of shape (n, dim).
        y: The points to search among, of shape (m, dim).
        batch_x: The sorted cloud number of each point of ``x``, of shape (n,). None means cloud 0.
        batch_y: The same for ``y``, of shape (m,).

    Returns:
        Indices into ``y``, int64 of shape (n,). A tie goes to the lowest index.

    Raises:
        ValueError: If a query's cloud has no point in ``y``, a coordinate is not finite, a batch is not sorted, or
            the shapes or devices do not fit together.
        TypeError: If a batch does not hold integers.
    """
    return _nearest(*_detached("nearest", x, y, batch_x=batch_x, batch_y=batch_y), batch_x, batch_y)
