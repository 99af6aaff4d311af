"""Sampling and search on clouds that are stored as one tensor of shape (clouds, points, dim), as most programs do.

The work is that of ``fps``, ``radius`` and ``knn``. Here their results become indices within each cloud, in tables of
a fixed shape, so that ``mps`` compiles no new graph for each number of neighbours.
"""

import torch
from torch import Tensor

from .._checks import require_shapes, same_device
from ..runtime import KernelGate, Library
from .fps import fps
from .neighbors import knn, nearest, radius

_LIBRARY = Library.from_files("points/dense.metal")


def check_clouds(op: str, **clouds: Tensor) -> None:
    """Check that tensors are batches of equally many clouds, with equally many coordinates, on one device.

    Args:
        op: The function that the user called, for the message.
        **clouds: The tensors, by the names that the user knows them by.

    Raises:
        ValueError: If they are not.
        TypeError: If one is not a tensor.
    """
    same_device(op, **clouds)
    if any(each.dim() != 3 for each in clouds.values()) or len({each.shape[::2] for each in clouds.values()}) > 1:
        shapes = " and ".join(f"{name} has {tuple(each.shape)}" for name, each in clouds.items())
        raise ValueError(f"{op} takes the shape (clouds, points, dim), with the same clouds and dim, but {shapes}.")


def take_points(points: Tensor, index: Tensor) -> Tensor:
    """Gather points from each cloud, differentiably.

    Args:
        points: Of shape (clouds, n, channels).
        index: Indices within each cloud, of shape (clouds, ...).

    Returns:
        A tensor of shape (clouds, ..., channels).
    """
    flat = index.long().flatten(1).unsqueeze(2).expand(-1, -1, points.shape[2])
    return points.gather(1, flat).view(*index.shape, points.shape[2])


def _cloud_numbers(clouds: int, size: int, device: torch.device) -> Tensor:
    """Return each point's cloud number, of shape (clouds × size,)."""
    return torch.arange(clouds, device=device).unsqueeze(1).expand(clouds, size).flatten()


def dense_fps(points: Tensor, count: int, start: Tensor | None = None, eligible: Tensor | None = None) -> Tensor:
    """Sample each cloud by the usual loop, which takes the first point that is farthest from all samples so far.

    Unlike ``fps``, that loop repeats a point once every point coincides with a sample: the first that is eligible.

    Args:
        points: Of shape (clouds, n, dim).
        count: The samples of each cloud. It may exceed n.
        start: Each cloud's first sample, int64 of shape (clouds,). By default it is point 0.
        eligible: Which points may follow the first sample, of shape (clouds, n). By default, all may.

    Returns:
        Indices within each cloud, int64 of shape (clouds, count).

    Raises:
        ValueError: If an eligible point is not finite, ``count`` is negative, or the clouds are empty.
    """
    clouds, size, _ = points.shape
    if count < 0 or (count and not size):
        raise ValueError(f"Cannot sample {count} points from clouds of {size}.")
    if not clouds * count:
        return points.new_zeros(clouds, count, dtype=torch.int64)
    points, device, taken = points.detach().contiguous(), points.device, min(count, size)
    index = torch.arange(size, device=device)
    if eligible is not None:
        # A copy of the first sample is never the farthest point.
        first = points[:, :1].contiguous() if start is None else take_points(points, start.unsqueeze(1))
        points = torch.where(eligible.unsqueeze(2), points, first)
    if start is not None:
        # The start moves to the front. The others keep their order, which decides ties.
        order = index - (index <= start.unsqueeze(1)).long()
        order[:, 0] = start
        points = take_points(points, order)

    flat = points.flatten(0, 1)
    chosen = fps(flat, _cloud_numbers(clouds, size, device), random_start=False, num_points=taken)
    samples, batch = flat.index_select(0, chosen), _cloud_numbers(clouds, taken, device)
    is_new = nearest(samples, samples, batch, batch) == torch.arange(len(chosen), device=device)
    chosen = chosen.sub(batch, alpha=size).view(clouds, taken)
    if start is not None:
        chosen = order.gather(1, chosen)

    repeated = index.new_zeros(clouds, 1)
    if eligible is not None:
        repeated = torch.where(eligible, index, size).int().amin(1, keepdim=True).long() % size
    chosen = torch.where(is_new.view(clouds, taken), chosen, repeated)
    return chosen if taken == count else torch.cat([chosen, repeated.expand(-1, count - taken)], 1)


def _table(edges: Tensor, queries: int, width: int, cloud_size: int, kernel: bool) -> Tensor:
    """Turn edges that are sorted by query into a row of indices within the cloud for each query, padded with -1."""
    count = edges.shape[1]
    if kernel and count:
        table = edges.new_empty(queries, width)
        _LIBRARY.launch("neighbor_table", edges, table, count, queries, width, cloud_size, threads=table.numel())
        return table
    table = edges.new_full((queries * width,), -1)
    if count:
        query, point = edges.unbind()
        slot = torch.arange(count, device=edges.device) - torch.searchsorted(query, query)
        table.scatter_(0, query * width + slot, point % cloud_size)
    return table.view(queries, width)


def _probe(device: torch.device, kernel: bool) -> list[Tensor]:
    """Make a table with full, short and empty rows."""
    query = torch.arange(100).repeat_interleave(torch.arange(100) % 6)
    return [_table(torch.stack([query, torch.arange(len(query))]).to(device), 102, 5, 17, kernel)]


GATE = KernelGate("dense neighbour search", _probe)


def _flattened(points: Tensor, lengths: Tensor | None, padding_cloud: int) -> tuple[Tensor, Tensor]:
    """Return all points in rows, and their batch. Cloud i has number 3 i, and its padding 3 i + ``padding_cloud``."""
    clouds, size, _ = points.shape
    points, batch = points.detach().flatten(0, 1), 3 * _cloud_numbers(clouds, size, points.device)
    if lengths is None:
        return points, batch
    require_shapes("A search in padded clouds", lengths=(lengths, (clouds,)))
    is_padding = (torch.arange(size, device=points.device) >= lengths.unsqueeze(1)).flatten()
    return points.masked_fill(is_padding.unsqueeze(1), 0), batch + padding_cloud * is_padding


def dense_neighbors(
    points: Tensor,
    queries: Tensor,
    k: int,
    r: float | None = None,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
) -> Tensor:
    """Find each query's ``k`` nearest points or, with ``r``, its first ``k`` points that are strictly nearer than that.

    Args:
        points: Of shape (clouds, n, dim).
        queries: Of shape (clouds, m, dim).
        k: The most neighbours of one query.
        r: The radius.
        lengths: How many points of each cloud are not padding, of shape (clouds,).
        query_lengths: The same for the queries.

    Returns:
        Indices within each cloud, int64 of shape (clouds, m, k), with -1 after a query's last neighbour. They are
        sorted by distance and then by index or, with ``r``, by index alone.

    Raises:
        ValueError: If ``k`` or ``r`` is negative or, with ``r``, a coordinate is not finite.
    """
    (x, batch_x), (y, batch_y) = _flattened(points, lengths, 1), _flattened(queries, query_lengths, 2)
    if r is None:
        # A network's output may overflow. Its loss must then be NaN, by which a gradient scaler skips the step.
        edges = knn(x.nan_to_num(torch.finfo(x.dtype).max), y.nan_to_num(), k, batch_x, batch_y)
    else:
        edges = radius(x, y, r, batch_x, batch_y, k)
    return _table(edges, len(y), k, points.shape[1], GATE.is_open(x.device)).view(*queries.shape[:2], k)
